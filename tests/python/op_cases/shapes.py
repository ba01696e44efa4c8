"""Ops that rearrange, cut and join."""

import tensorflow as tf

from .language import B, C, Calc, F, I, S, family, gradient, program, raw, row

X = F("n c")
family("shapes")
row("Shape Size Rank", X)
row("ShapeN", X, F("c"))
row("Reshape", F("n 3 c"), Calc("[-1, c]"))
row("Reshape", F("n 2*c"), Calc("[n, c, 2]"))
row("Reshape", S("n c 2 3"), Calc("[n, 1, c, -1]"))
row("Reshape", F("3*k c"), Calc("[-1, 3, c]"))
row("Reshape", F("10 6"), [4, 15])
row("Reshape", F("6 4"), [2, 3, 2, 2])
row("ExpandDims", X, -2)
row("Squeeze", F("n 1 c"), axis=[-2])
row("Squeeze", F("k 1 c 1"))
row("Transpose", S("n k c"), [2, 0, 1])
row("ConjugateTranspose", C("n c"), [1, 0])
row("Fill", Calc("[n, c]"), 2.5, result="n c")
row("Empty", Calc("[n, c]"), dtype=tf.int32, init=True, result="n c")
row("BroadcastTo", F("n 1"), Calc("[k, n, c]"), result="k n c")
row("Tile", F("n 1 c"), Calc("[1, k, 1]"), result="n k c")
row("Tile", S("n c"), [1, 3])
gradient("Tile", lambda x: tf.tile(x, [2, 3]), F("k c"))
row("Pack", X, X, axis=-2)
row("Unpack", F("n 3 c"), num=3, axis=1)
row("OneHot", I("n k", "c", -1), Calc("c"), 2.0, -1.0, result="n k c")
row("OneHot", I("n", "c", dtype="uint8"), Calc("c"), "on", "off", axis=0, result="c n")
row("SpaceToDepth", F("n 2*h 2*w 3"), block_size=2)
row("DepthToSpace", F("n h w 8"), block_size=2)
row("SpaceToBatch", F("k 3 4 c"), [[1, 0], [0, 2]], block_size=2)
row("BatchToSpace", F("4*k 3 4 c"), [[1, 0], [0, 2]], block_size=2)
gradient("SpaceToBatchND BatchToSpaceND", raw("SpaceToBatchND"), F("k 5 c"), [3], [[1, 0]])
row("SpaceToBatchND", F("k 2*h 3 c"), [2, 1], [[0, 0], [0, 0]])
row("BatchToSpaceND", F("2*k h 3 c"), [2, 1], [[0, 0], [1, 0]])

family("slices")
gradient("Slice Pad", raw("Slice"), F("n c+2"), [0, 1], Calc("[-1, c]"))
row("Slice", S("n k+1"), [0, 1], Calc("[n, -1]"))
row("Slice", F("5 7"), I("2", 3), [-1, 3])
for index in (
    (slice(None), slice(None, None, -1)),
    (..., slice(1, None, 2)),
    (slice(None), None, slice(-1, 0, -3)),
    (slice(0, None), -2),
    (slice(None), 1, None),
):
    gradient("StridedSlice StridedSliceGrad", lambda x, index=index: x[index], F("n c"))
gradient("StridedSlice StridedSliceGrad", lambda x: x[1, ::-2, 1:], F("k h c"))
program("StridedSlice", lambda x: x[: tf.shape(x)[0], 1:], S("n c"))
program("StridedSlice", lambda x: (x[1], x[3:1], x[:, 9:]), B("4 5"))
row(
    "TensorStridedSliceUpdate", F("n 5"), [0, 1], [0, 4], [1, 2], F("n 2"), begin_mask=1, end_mask=1
)
row("TensorStridedSliceUpdate", F("5 c"), [1], [2], [1], F("c"), shrink_axis_mask=1)
gradient("Pad Slice", raw("Pad"), F("n h c"), [[0, 0], [3, 1], [0, 4]])
row("PadV2", S("n c"), [[0, 0], [1, 2]], "pad")
row("MirrorPad", F("n h+1 c"), [[0, 0], [2, 1], [0, 1]], mode="REFLECT")
row("MirrorPad", I("n c"), [[0, 0], [2, 2]], mode="SYMMETRIC")
row("MirrorPadGrad", F("n 7 c"), [[0, 0], [2, 1], [0, 0]], mode="REFLECT")
gradient("ConcatV2", lambda *xs: tf.concat(xs, -1), X, F("n 2*c"), F("n 1"))
row("ConcatV2", S("k c"), S("0 c"), S("k+1 c"), 0)
row("Concat", 1, X, X)
row("Split", -1, F("n 3*c"), num_split=3)
row("SplitV", I("n c+3"), [1, -1, 2], 1, num_split=3)
row("SplitV", F("n 4"), [0, 4], 1, num_split=2)
row("ReverseV2", F("n k c"), [1, -1])
row("Reverse", S("n c"), [False, True])
row("Roll", F("n k c"), [2, -3, 1], [1, -1, 1])
row("ReverseSequence", F("4 n c"), I("n", 5, dtype="int64"), seq_dim=0, batch_dim=1)
