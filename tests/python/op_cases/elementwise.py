"""Element-wise ops, products, reductions and normalisation."""

import base64
import zlib

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from .language import B, C, Case, F, I, Positive, S, family, gradient, program, raw, row

PLAIN = {"... -> ...": ["n c"], "..., ... -> ...": ["n c", "n c"], "*, * -> *": ["n c", "c"]}
DOMAINS = {
    "Acosh": lambda dims: F(dims, 1.1, 3),
    "Polygamma Zeta": lambda dims: I(dims, 4, 2, "float32"),
    "Angle ComplexAbs Conj Imag Real": C,
    "BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift PopulationCount RightShift": I,
    "FloorMod Mod TruncateDiv TruncateMod": lambda dims: I(dims, 9, 1, "int64"),
    "Abs Ceil Elu EluGrad Floor LeakyRelu LeakyReluGrad Relu Relu6 ReluGrad Rint Round Sign": F,
    "DataFormatDimMap": lambda dims: I(dims, 4),
    "LogicalAnd LogicalNot LogicalOr": B,
    "EncodeBase64 StringLength StringLower StringStrip StringUpper": S,
    "StringToNumber": lambda dims: S(dims, ["1", "-2.5", "3e2"]),
    "DecodeBase64": lambda dims: S(dims, [base64.urlsafe_b64encode(x) for x in (b"a", b"bcd")]),
    "DecodeJSONExample": lambda dims: S(dims, ["{}", '{"features": {}}']),
    "UnicodeScript": lambda dims: I(dims, 2000),
}


def plain_cases(tables, have_rows):
    """An op that treats each element alone needs no row; at most an entry in DOMAINS."""
    domains = {op: domain for ops, domain in DOMAINS.items() for op in ops.split()}
    cases = []
    for entry in tables:
        op, shapes = entry["op"], PLAIN.get(entry["description"].split(";")[0])
        if shapes and entry["splits"] and op not in have_rows:
            assert len(op_def_registry.get(op).input_arg) == len(shapes), f"{op} needs a row"
            operands = tuple(map(domains.get(op, Positive), shapes))
            cases.append(Case([op], raw(op), operands, is_plain=True))
            cases[-1].family = "plain"
    return cases


X = F("n c")
family("elementwise")
row("AddV2 Sub Maximum", F("n 1 c"), F("k 1"))
row("Mul", F("n c", dtype="float16"), F("n 1", dtype="float16"))
row("AddN", X, X, X)
row("AccumulateNV2", F("k c"), F("k c"), shape=None)
row("Cast", X, DstT=tf.int64)
row("Bucketize", X, boundaries=[-1, 0.5])
row("CheckNumerics CheckNumericsV2", X, message="")
row("EnsureShape", F("n c 3"), shape=[None, None, 3])
program("EnsureShape", lambda x: tf.ensure_shape(x, x.shape), X)
row("Bitcast", X, type=tf.uint8)
row("Bitcast", I("n c 2"), type=tf.int64)
row("Equal NotEqual", S("n c"), S("c"))
row("Equal", I("k c", 2), I("k c", 2), incompatible_shape_error=False)
row("Select", B("n"), X, X)
row("Select", B("n c"), S("n c"), S("n c"))
row("Select", True, X, X)
row("SelectV2", B("n 1"), F("c"), X)
row("Betainc", Positive("n c"), 0.5, Positive("n c"))
row("ClipByValue", X, -1.0, 1.0)
row("StringJoin", S("n c"), "-", S("n c"))
row("AsString", X, precision=2)
row("StaticRegexFullMatch", S("n c"), pattern="a.*")
row("StaticRegexReplace", S("n c"), pattern="[a-c]", rewrite="x")
row("RegexFullMatch", S("n c"), "a.*")
row("RegexReplace", S("n c"), "[a-c]", "x")
row("StringToHashBucket StringToHashBucketFast", S("n c"), num_buckets=97)
row("StringToHashBucketStrong", S("n c"), num_buckets=97, key=[1, 2])
row("UnicodeTranscode", S("n c"), input_encoding="UTF-8", output_encoding="UTF-16-BE")
row("DecodeCompressed", S("n c", map(zlib.compress, [b"a", b"bc"])), compression_type="ZLIB")
row("BiasAdd BiasAddV1", F("n k c"), F("c"))
gradient("BiasAdd BiasAddGrad", raw("BiasAdd", data_format="NCHW"), F("n c h w"), F("c"))
gradient("Mul Sum", tf.multiply, F("n 1 c"), F("k 1"))
gradient("AddV2 Sum", tf.add, F("n c"), F("n 1"))
gradient(
    "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsGradient",
    lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -1, 1),
    X,
)
program("FakeQuantWithMinMaxVarsGradient", raw("FakeQuantWithMinMaxVarsGradient"), X, X, -1.0, 1.0)
RANGES = F("c", -1.5, -1), F("c", 1, 1.5)
row("FakeQuantWithMinMaxVarsPerChannel", X, *RANGES)
row("FakeQuantWithMinMaxVarsPerChannelGradient", X, X, *RANGES)

family("products")
row("MatMul SparseMatMul", F("n k"), F("k c"))
row("MatMul", F("k n"), F("c k"), transpose_a=True, transpose_b=True)
row("MatMul", I("n k", dtype="int64"), I("k c", dtype="int64"))
row("BatchMatMul", F("n k i"), F("n k j"), adj_x=True)
row("BatchMatMulV2", C("n 1 i k"), C("b j k"), adj_y=True)
row("BatchMatMulV3", F("n i k"), F("k j"), Tout=tf.float32)
row("Einsum", F("n i h"), F("n j h"), equation="nih,njh->nji")
row("Einsum", F("n 3 3 k"), equation="niik->n")
gradient("Einsum", lambda a, b: tf.einsum("...ij,jk->...ki", a, b), F("n i j"), F("j k"))
row("Cross", F("n c 3"), F("n c 3"))

family("reductions")
row("Sum Prod Min Max Mean EuclideanNorm", F("n k c"), [0, -1])
row("Sum Min Mean", I("n c", 50, -50, "int64"), [0], keep_dims=True)
row("Sum Max Mean", F("n c", dtype="float16"), 0)
row("Mean EuclideanNorm", I("n c", 50, -50), [0, 1])
row("Sum Mean Prod EuclideanNorm", C("n c"), [0])
row("All", B("n c", 0.85), 0)
row("Any", B("n c", 0.15), -2)
gradient("Mean", lambda x: tf.reduce_mean(x, 0), X)
gradient("Max", lambda x: tf.reduce_max(x, 0), I("n c", 3, dtype="float32"))
gradient("Prod", lambda x: tf.reduce_prod(x, 1), X)
row("ReduceJoin", S("n 3 c"), 1, separator=",")
row("L2Loss", X)
row("BiasAddGrad", F("n k c"))
row("ArgMax ArgMin", I("n c", 2), 0)
row("ArgMax ArgMin", X, -1, output_type=tf.int32)
row("ArgMax", B("n c"), 1)
row("TopKV2", I("n c", 3), 1)
row("TopKV2", F("n c+2"), 3)
row("TopKV2", F("n 5"), 5)
row("Cumsum Cumprod CumulativeLogsumexp", X, 0)
row("Cumsum Cumprod CumulativeLogsumexp", X, -1, exclusive=True, reverse=True)
row("Cumsum", I("n c", dtype="int64"), 0, reverse=True)
row("NthElement", F("n c 5"), 2)
row("InTopK", F("n 5"), I("n", 5), k=2)
row("InTopKV2", F("n 5"), I("n", 5), 2)
row(
    "LowerBound UpperBound", F("n 5").map(lambda x: x * 0 + np.arange(5, dtype="f")), F("n c", 0, 5)
)
row("Softmax LogSoftmax", F("n k c", -50, 50))
row("Softmax", F("n c", dtype="float16"))
row("SparseSoftmaxCrossEntropyWithLogits", X, I("n", "c", dtype="int64"))
row("SoftmaxCrossEntropyWithLogits", X, Positive("n c"))
row("SoftmaxCrossEntropyWithLogits", F("n 1"), Positive("n c"))
gradient("LRN LRNGrad", tf.nn.lrn, F("n h w 5"))


def batch_norm(version, **attrs):
    """With its gradient. The reserved results mean what each kernel likes."""

    def build(x, scale, offset, mean, variance):
        forward = raw(f"FusedBatchNorm{version}", **attrs)(x, scale, offset, mean, variance)
        reserved = forward[3:] if attrs["is_training"] else [mean, variance, *forward[5:]]
        kept = {k: v for k, v in attrs.items() if k != "exponential_avg_factor"}
        backward = raw(f"FusedBatchNormGrad{version}", **kept)
        return forward[:3], backward(tf.cos(forward[0]), x, scale, *reserved)[:3]

    return f"FusedBatchNorm{version} FusedBatchNormGrad{version}", build


STATISTICS = F("c"), F("c"), F("c"), Positive("c")
program(*batch_norm("", is_training=True), F("n h 2 c"), *STATISTICS)
program(*batch_norm("V2", is_training=False), F("n h 2 c"), *STATISTICS)
program(
    *batch_norm("V3", is_training=True, exponential_avg_factor=0.3, data_format="NCHW"),
    F("n c h 3"),
    *STATISTICS,
)
program(
    *batch_norm("V3", is_training=True, data_format="NDHWC"),
    F("n 2 h 2 c", dtype="float16"),
    *STATISTICS,
)

family("deprecated")
row(
    "BatchNormWithGlobalNormalization",
    F("n h 2 c"),
    F("c"),
    Positive("c"),
    F("c"),
    F("c"),
    variance_epsilon=0.01,
    scale_after_normalization=True,
)
VOLUME = F("n d 2 2 c"), F("3 1 2 c k"), F("n d 2 2 k")
row("Conv3DBackpropInput Conv3DBackpropFilter", *VOLUME, strides=[1] * 5, padding="SAME")
