"""Gathering, scattering, segments, counts and sparse tensors."""

import numpy as np
import tensorflow as tf

from .language import (
    B,
    Calc,
    F,
    I,
    S,
    Sorted,
    Tensor,
    evaluate,
    family,
    gradient,
    program,
    raw,
    row,
)


def Places(count, dims, distinct=False, dtype="int64"):
    """`count` indices into a tensor of these dimensions; distinct ones are in order."""

    def draw(rng, shape, sizes):
        bounds = [max(evaluate(d, sizes), 1) for d in dims.split()]
        flat = rng.choice(np.prod(bounds), shape[:-1], replace=not distinct)
        flat = np.sort(flat) if distinct else flat
        return np.stack(np.unravel_index(flat, bounds), -1).astype(dtype)

    return Tensor(f"{count} {len(dims.split())}", draw)


X = F("n c")
family("indexing")
row("Gather", F("k c"), I("n", "k"))
gradient(
    "GatherV2 UnsortedSegmentSum", lambda x, i: tf.gather(x, i, axis=1), F("c k 2"), I("n", "k")
)
row("GatherV2", I("k c", dtype="int64"), I("n j", "k", dtype="int64"), -2)
row("GatherV2", F("n c k"), I("n j", "k"), 2, batch_dims=1)
row("GatherV2", F("k c", dtype="float16"), 1, 0)
row("GatherV2", S("5 c"), I("n", 5), 0)
row("GatherNd", F("k j c"), Places("n", "k j"))
row("GatherNd", F("k c"), [1])
row("GatherNd", S("4 c"), Places("n 2", "4"))
row("ScatterNd", Places("n", "k j", dtype="int32"), X, Calc("[k, j, c]"), result="k j c")
row("ScatterNd", Places("5", "k"), B("5 c"), Calc("[k, c]", tf.int64), result="k c")
row(
    "TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub ScatterNdNonAliasingAdd",
    F("k j c"),
    Places("5", "k j"),
    F("5 c"),
)
row("TensorScatterUpdate", S("k j"), Places("3", "k j", True), S("3"))
row(
    "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMin UnsortedSegmentMax",
    X,
    I("n", "s", -1),
    Calc("s"),
    result="s c",
)
row("UnsortedSegmentSum", I("n k"), I("n k", 3, dtype="int64"), 4)
row("UnsortedSegmentJoin", S("5 c"), I("5", 3), 3)
row("SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum", X, Sorted("n", 6))
row("SegmentMax SegmentSum", I("n", 9, -9), Sorted("n", 6))
row("SegmentMean", I("5 c"), Sorted("5", 3))
PICKS = I("6", "k"), Sorted("6", 4)
row("SparseSegmentMean SparseSegmentSqrtN SparseSegmentSum", F("k c"), *PICKS)
row(
    "SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments "
    "SparseSegmentSumWithNumSegments",
    F("k c"),
    *PICKS,
    5,
)
for kind in ("Mean", "SqrtN", "Sum"):
    row(
        f"SparseSegment{kind}Grad SparseSegment{kind}GradV2",
        F("4 c"),
        I("6", 5),
        [0, 0, 1, 3, 3, 3],
        5,
    )
row("DynamicPartition", F("5 c"), I("5", 3), num_partitions=3)
for stitch in ("DynamicStitch", "ParallelDynamicStitch"):
    program(
        stitch,
        lambda a, b, op=stitch: getattr(tf.raw_ops, op)(indices=[[3, 0], [1, 2, 4]], data=[a, b]),
        F("2 c"),
        F("3 c"),
    )
row("Where", B("n 4"))
row("UnravelIndex", I("n", 12), [3, 4])
row("Bincount", I("k", 6), 5, F("k"))
row("Bincount", I("n c", 6), 5, np.zeros(0, "i"))
row("DenseBincount", I("k c", 6), 5, F("k c"))
row("DenseBincount", I("n", 6), 5, np.zeros(0, "f"), binary_output=True)
row("HistogramFixedWidth", X, [-1.0, 1.0], 4)

SHAPE = Calc("[k, c]", tf.int64)
row("SparseToDense", Places("3", "k c", True), SHAPE, F("3"), -1.0, result="k c")
row("SparseToDense", Places("3", "k c", True), SHAPE, "x", "", result="k c")
row("SparseToDense", [1, 3], [5], 1, 0)
row("SparseTensorDenseMatMul", Places("n", "3 4"), F("n"), np.int64([3, 4]), F("4 c"))
row(
    "SparseTensorDenseMatMul",
    Places("n", "4 3"),
    F("n"),
    np.int64([4, 3]),
    F("c 4"),
    adjoint_a=True,
    adjoint_b=True,
)
row(
    "SparseDenseCwiseAdd SparseDenseCwiseDiv SparseDenseCwiseMul",
    Places("n", "3 4"),
    F("n"),
    np.int64([3, 4]),
    F("4"),
)
row("SparseReshape", Places("n", "3 4"), np.int64([3, 4]), np.int64([2, -1, 2]))
program("GatherV2", lambda x: tf.boolean_mask(x, x[:, 0] > 0), F("5 c"))
program(
    "ScatterNd", lambda i, x: raw("ScatterNd")(i, x, [4]), Places("n", "4", dtype="int32"), I("n")
)
