"""Ops that run whole. Splitting their results shows that the shapes given for them are right."""

import numpy as np
import tensorflow as tf

from .indexing import Places
from .language import F, I, Positive, S, family, program, raw, row

family("unsplit")
SPARSE = Places("5", "4 3", True), F("5"), np.int64([4, 3])
row("Range", 2, 19, 3)
row("Range", 5, -2, -2)
row("Diag", F("5"))
row("LinSpace", 0.0, 1.0, 7)
row("Unique UniqueWithCounts", I("7", 4))
row("UniqueV2 UniqueWithCountsV2", I("7 2", 2), [0])
row("ListDiff", I("7"), I("3"))
row("InvertPermutation", [2, 0, 1, 3])
row("SparseFillEmptyRows", *SPARSE, 0.5)
row("SparseFillEmptyRowsGrad", np.int64([0, 2, 3]), F("5"))
row("SparseReorder SparseSoftmax", *SPARSE)
row("SparseAdd", *SPARSE, *SPARSE, 0.0)
row("SparseSparseMaximum SparseSparseMinimum", *SPARSE, *SPARSE)
row("SparseSlice", *SPARSE, np.int64([1, 0]), np.int64([3, 2]))
row("SparseTensorDenseAdd", *SPARSE, F("4 3"))
row("SparseReduceSum SparseReduceMax", *SPARSE, [1])
row("DenseToDenseSetOperation", I("4 3", 4), I("4 2", 4), set_operation="union")
row("RaggedRange", I("4", 3), I("4", 9, 3), 1)
program(
    "RaggedTensorToTensor",
    lambda x: tf.RaggedTensor.from_row_splits(x, [0, 1, 4, 4], validate=False).to_tensor(),
    F("4 2"),
)
program("RaggedTensorToSparse", lambda x: raw("RaggedTensorToSparse")([0, 1, 4], x), F("4"))
program(
    "RaggedGather",
    lambda x: raw("RaggedGather", OUTPUT_RAGGED_RANK=1)([0, 1, 4], x, [1, 1, 0]),
    F("4 2"),
)
row(
    "StringNGrams",
    S("5"),
    [0, 2, 5],
    separator=" ",
    ngram_widths=[2],
    left_pad="",
    right_pad="",
    pad_width=0,
    preserve_short_sequences=False,
)
row("UnicodeDecode UnicodeDecodeWithOffsets", S("5"), input_encoding="UTF-8")
row("UnicodeEncode", I("5", 99, 65), np.int64([0, 2, 5]), output_encoding="UTF-8")
row("DecodeRaw", S("5", ["abcd", "efgh"]), out_type=tf.int16)
program("DecodeWav", lambda x: tf.audio.decode_wav(tf.audio.encode_wav(x, 8000), 2, 7), F("9 2"))
program("DecodePng", lambda x: tf.io.decode_png(tf.io.encode_png(x), 3), I("4 5 3", dtype="uint8"))
row("NonMaxSuppressionV3 NonMaxSuppressionV4", Positive("6 4"), F("6"), 4, 0.5, -1.0)
row("Multinomial", F("4 3"), 5, seed=1, seed2=2)
row("RandomShuffle", F("4 3"), seed=1, seed2=2)
row("RandomGamma RandomPoissonV2", [4], Positive("3"), seed=1, seed2=2)
row("StatelessRandomGammaV2", [4, 3], [1, 2], Positive("3"))
row(
    "LogUniformCandidateSampler",
    I("4 1", dtype="int64"),
    num_true=1,
    num_sampled=5,
    unique=True,
    range_max=9,
    seed=1,
    seed2=2,
)
