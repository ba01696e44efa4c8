"""Linear algebra, signals, images, quantisation, text and recurrent cells."""

import numpy as np
import tensorflow as tf

from .language import C, F, I, Positive, S, Tensor, family, gradient, program, raw, row


def definite(x):
    return x @ x.swapaxes(-1, -2).conj() + 2 * np.eye(x.shape[-1], dtype=x.dtype)


def first(count, function):
    """The op leaves its other results unset."""
    return lambda *inputs: function(*inputs)[:count]


family("linear_algebra")
SQUARE = F("n b 3 3").map(definite)
row("Cholesky MatrixInverse MatrixSquareRoot MatrixDeterminant LogMatrixDeterminant Lu", SQUARE)
row("MatrixLogarithm", C("n 3 3").map(definite))
row("CholeskyGrad", SQUARE, F("n b 3 3"))
row("MatrixSolve", SQUARE, F("n b 3 k"), adjoint=True)
row("MatrixTriangularSolve", F("n 1 3 3").map(definite), F("b 3 k"))
row("BandedTriangularSolve", F("3 2 4", 1, 2), F("3 4 k"))
row("MatrixSolveLs", F("n 4 3"), F("n 4 k"), np.float64(0.5))
row("TridiagonalMatMul", F("n 1 4"), F("n 1 4"), F("n 1 4"), F("n 4 k"))
row("TridiagonalSolve", F("n 3 4", 1, 2).map(lambda x: x * np.float32([[1], [5], [1]])), F("n 4 k"))
for full in (False, True):
    row("Qr Svd", F("n 4 2"), full_matrices=full)
    row("Qr Svd", F("n 2 3"), full_matrices=full)
program("Svd", first(1, raw("Svd", compute_uv=False)), F("n 4 2"))
row("SelfAdjointEigV2", SQUARE)
program("SelfAdjointEigV2", first(1, raw("SelfAdjointEigV2", compute_v=False)), SQUARE)
row("Eig", F("n 3 3"), Tout=tf.complex64)
row("MatrixBandPart", F("n b 4 5"), 1, -1)
row("MatrixDiag", F("n b 3"))
row("MatrixDiagPart", F("n b 3 4"))
row("MatrixSetDiag", F("n 3 4"), F("n 3"))
row("MatrixDiagV2 MatrixDiagV3", F("n 3"), 1, -1, -1, 0.5)
row("MatrixDiagV3", F("n 2 3"), [-1, 0], 4, -1, 0.5)
row("MatrixDiagV3", F("n 3"), -1, -1, 5, 0.5)
row("MatrixDiagPartV2 MatrixDiagPartV3", F("n 3 4"), [-1, 2], 0.5)
row("MatrixDiagPartV3", F("n 3 4"), 2, 0.5)
row("MatrixSetDiagV2 MatrixSetDiagV3", F("b 3 4"), F("b 2 3"), [0, 1])
row("MatrixSetDiagV3", F("n 3 4"), F("n 2"), -1)
row("DiagPart", F("k k"))
row("DiagPart", F("2 3 2 3"))

family("signals_and_images")
row("FFT IFFT", C("n b 4"))
row("FFT2D IFFT2D", C("n 3 4"))
row("FFT3D IFFT3D", C("n 2 3 4"))
row("RFFT", F("n b 7"), [6])
row("RFFT2D", F("n 3 5"), [2, 5])
row("RFFT3D", F("n 2 3 4"), [2, 3, 4])
row("IRFFT", C("n b 4"), [6])
row("IRFFT2D", C("n 3 3"), [3, 4])
row("IRFFT3D", C("n 2 3 3"), [2, 2, 4])
row("AudioSpectrogram", F("40 c"), window_size=12, stride=5)
row("Mfcc", Positive("n t 65"), 16000, dct_coefficient_count=5, filterbank_channel_count=8)
IMAGE = F("n 4 5 c")
row("ResizeArea", IMAGE, [3, 7])
for kind in ("Bicubic", "Bilinear", "NearestNeighbor"):
    gradient(
        f"Resize{kind} Resize{kind}Grad",
        raw(f"Resize{kind}", half_pixel_centers=True),
        IMAGE,
        [7, 3],
    )
gradient(
    "ScaleAndTranslate ScaleAndTranslateGrad",
    raw("ScaleAndTranslate"),
    IMAGE,
    [6, 4],
    [1.5, 0.8],
    [0.0, 1.0],
)
row("AdjustContrastv2", IMAGE, 1.5)
row("AdjustHue AdjustSaturation", Positive("n h w 3"), 0.3)
row("RGBToHSV HSVToRGB", Positive("n h 3"))
gradient(
    "CropAndResize CropAndResizeGradImage CropAndResizeGradBoxes",
    raw("CropAndResize"),
    F("2 4 5 c"),
    Positive("n 4"),
    I("n", 2),
    [3, 2],
)
WARP = {"interpolation": "BILINEAR"}
row("ImageProjectiveTransformV2", IMAGE, F("n 8", 0, 0.5), [3, 6], **WARP)
row("ImageProjectiveTransformV3", IMAGE, F("1 8", 0, 0.5), [3, 6], 0.5, **WARP)
row("DrawBoundingBoxes", F("n 6 6 3"), Positive("n 2 4").map(np.sort))
row("DrawBoundingBoxesV2", F("n 6 6 3"), Positive("n 2 4").map(np.sort), [[1.0, 0.0, 1.0]])
row("EncodePng", I("n 2 2 3", 255, dtype="uint8"))
row(
    "CombinedNonMaxSuppression", Positive("n 5 1 4").map(np.sort), Positive("n 5 2"), 2, 3, 0.5, 0.2
)
row("NearestNeighbors", F("n 3"), F("4 3"), np.int64(2))
row("IsotonicRegression", F("n b 5"))


def quantized(op, **attrs):
    """Bytes stand for the op's quantised operands."""

    def build(*inputs):
        kinds = {tf.uint8: tf.quint8, tf.int8: tf.qint8, tf.int32: tf.qint32}
        marked = [
            tf.bitcast(x, kinds[x.dtype]) if tf.is_tensor(x) and x.dtype in kinds else x
            for x in inputs
        ]
        return raw(op, **attrs)(*marked)

    return op, build


family("quantisation_and_text")
X, BYTES, RANGES = F("n c"), I("n c", 255, dtype="uint8"), (F("c", -1.5, -1), F("c", 1, 1.5))
row("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", X, -1.0, 1.0, range_given=True)
row("QuantizeAndDequantizeV4", F("5 c"), *RANGES, axis=1)
row("QuantizeAndDequantizeV4", F("5 4"), 0.0, 0.0)
row("QuantizeAndDequantizeV3", X, -1.0, 1.0, 4)
row("QuantizeAndDequantizeV4Grad", X, X, -1.0, 1.0)
row("QuantizeAndDequantizeV4Grad", X, X, *RANGES, axis=1)
row("QuantizeV2", X, -1.0, 1.0, T=tf.quint8)
row("QuantizeV2", F("n 4"), F("4", -2, -1), F("4", 1, 2), T=tf.qint8, mode="SCALED", axis=1)
program(*quantized("Dequantize"), BYTES, -1.0, 1.0)
program(*quantized("Dequantize", mode="SCALED", axis=1), BYTES, *RANGES)
program(*quantized("Requantize", out_type=tf.quint8), I("n c", 2**30), -9.0, 9.0, 0.0, 4.0)
program(*quantized("QuantizedRelu"), BYTES, -9.0, 9.0)
program(*quantized("QuantizedRelu6"), BYTES, -9.0, 9.0)
program(
    *quantized("QuantizedMatMul"),
    I("n 3", 255, dtype="uint8"),
    I("3 c", 255, dtype="uint8"),
    -1.0,
    1.0,
    0.0,
    2.0,
)
IMAGES, LIMITS = I("n 4 4 c", 255, dtype="uint8"), (-1.0, 1.0, 0.0, 2.0)
WINDOW = {"strides": [1, 2, 2, 1], "padding": "SAME"}
for pool in ("QuantizedAvgPool", "QuantizedMaxPool"):
    program(*quantized(pool, ksize=[1, 2, 2, 1], **WINDOW), IMAGES, -1.0, 1.0)
program(
    *quantized("QuantizedConv2D", **WINDOW),
    I("n 4 4 2", 255, dtype="uint8"),
    I("3 3 2 c", 255, dtype="uint8"),
    *LIMITS,
)
program(
    *quantized("QuantizedBiasAdd", out_type=tf.qint32), BYTES, I("c", 255, dtype="uint8"), *LIMITS
)
for op in ("QuantizedAdd", "QuantizedMul"):
    # One input gives both operands: of two inputs with open sizes, one might be broadcast.
    program(op, lambda x, *limits, op=op: quantized(op)[1](x, ~x, *limits), BYTES, *LIMITS)
    program(*quantized(op), I("n 5", 255, dtype="uint8"), I("5", 255, dtype="uint8"), *LIMITS)
program(
    "QuantizedConcat",
    lambda *pieces: tf.raw_ops.QuantizedConcat(
        concat_dim=1,
        values=[tf.bitcast(x, tf.quint8) for x in pieces],
        input_mins=[-1.0, 0.0],
        input_maxes=[1.0, 2.0],
    ),
    I("n 2 c", 255, dtype="uint8"),
    I("n 3 c", 255, dtype="uint8"),
)
program(*quantized("RequantizationRange"), I("n c", 2**30, -(2**30)), -9.0, 9.0)
LEVELS = {"quantization_min_val": -128, "quantization_max_val": 127}
row("UniformQuantize", X, 0.05, 3, Tout=tf.qint8, **LEVELS)
row("UniformQuantize", X, Positive("c"), I("c"), Tout=tf.qint8, quantization_axis=1, **LEVELS)
program(
    *quantized("UniformDequantize", Tout=tf.float32, **LEVELS), I("n c", 99, dtype="int8"), 0.05, 3
)

WORDS = S("n c", ["abc", "defgh", "ijkl"])
row("Substr", WORDS, 1, 2)
row("Substr", S("k c", ["abc", "defg"]), I("k c", 3), I("k c", 3))
row("Substr", S("4 5", ["abc", "defg"]), I("5", 3), I("5", 3))
row("DecodePaddedRaw", WORDS, 4, out_type=tf.int16)
program("DecodeCSV", lambda x: tf.io.decode_csv(x, [[0], ["z"]]), S("n c", ["1,a", ",b", "3,"]))
row("Fingerprint", F("n 3"), "farmhash64")
row("StringSplit StringSplitV2", S("n"), " ")


def example(number):
    record = tf.train.Example()
    record.features.feature["ids"].int64_list.value.extend(range(number))
    if number:
        record.features.feature["dense"].float_list.value.extend([number, 1])
    return record.SerializeToString()


EXAMPLES = [example(number) for number in range(4)]
DENSE = {"dense": tf.io.FixedLenFeature([2], tf.float32, [7, 8])}


def parsed(features):
    return lambda x: tf.nest.flatten(tf.io.parse_example(x, features), expand_composites=True)


program("ParseExampleV2", parsed(DENSE), S("n", EXAMPLES))
program("ParseExampleV2", parsed(DENSE | {"ids": tf.io.VarLenFeature(tf.int64)}), S("n", EXAMPLES))
program(
    "ParseExampleV2",
    parsed({"ids": tf.io.FixedLenSequenceFeature([], tf.int64, True)}),
    S("5", EXAMPLES),
)
program("ParseExampleV2", parsed(DENSE | {"ids": tf.io.RaggedFeature(tf.int64)}), S("5", EXAMPLES))
program(
    "ParseExample",
    lambda x, names: tf.raw_ops.ParseExample(
        serialized=x,
        names=names,
        sparse_keys=["ids"],
        dense_keys=["dense"],
        dense_defaults=[[7.0, 8.0]],
        sparse_types=[tf.int64],
        dense_shapes=[[2]],
    ),
    S("k", EXAMPLES),
    S("k"),
)

family("recurrent")
STATE, GATES = F("n 2"), (F("5 8"), F("2"), F("2"), F("2"), F("8"))
row("LSTMBlockCell", F("n 3"), STATE, STATE, *GATES, use_peephole=True)
row("LSTMBlockCellGrad", F("n 3"), STATE, STATE, *GATES, *[STATE] * 8, use_peephole=True)
row("BlockLSTM BlockLSTMV2", np.int64(3), F("3 n 3"), STATE, STATE, *GATES, use_peephole=True)
row(
    "BlockLSTMGrad BlockLSTMGradV2",
    np.int64(3),
    F("3 n 3"),
    STATE,
    STATE,
    *GATES,
    *[F("3 n 2")] * 9,
    use_peephole=True,
)
GRU = F("n 3"), STATE, F("5 4"), F("5 2"), F("4"), F("2")
row("GRUBlockCell", *GRU)
row("GRUBlockCellGrad", *GRU, *[STATE] * 4)
LABEL_PLACES = Tensor("2*n 2", lambda rng, shape, sizes: np.argwhere(np.ones((sizes["n"], 2))))
row("CTCLoss", F("6 n 4"), LABEL_PLACES, I("2*n", 3), I("n", 7, 4))
row("CTCGreedyDecoder", F("6 n 4"), I("n", 7, 2))
