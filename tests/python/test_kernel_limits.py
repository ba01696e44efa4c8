"""The ops that sharding adds keep within their kernels' limits on rank and type."""

import numpy as np
import pytest
import tensorflow as tf
from sharding import assert_same, export, floats, layouts, shard
from small_graphs import Pair

raw = tf.raw_ops
INTEGERS = [tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64]
REALS = [tf.half, tf.bfloat16, tf.float64, *INTEGERS]
NUMBERS = [*REALS, tf.complex64, tf.complex128]
QUANTIZED = [tf.qint8, tf.quint8, tf.qint16, tf.quint16, tf.qint32]
FLOAT8 = [tf.dtypes.experimental.float8_e4m3fn, tf.dtypes.experimental.float8_e5m2]
PLAIN = [*NUMBERS, tf.bool, tf.string]
SLICED = [*PLAIN, tf.qint8, tf.quint8, tf.qint32]
TILED = [dtype for dtype in PLAIN if dtype != tf.uint16]
ALL = [*PLAIN, *QUANTIZED, *FLOAT8]
IDS = [4, 0, 4]
SEGMENTS = [0, 0, 2, 2, 2]


def typed(x, dtype):
    """From small whole numbers in float32."""
    if dtype == tf.string:
        return tf.strings.as_string(x)
    if dtype.is_quantized:
        return tf.bitcast(tf.cast(x, dtype.name[1:]), dtype)
    return tf.cast(x, dtype)


def comparable(y):
    if y.dtype.is_quantized:
        return tf.bitcast(y, y.dtype.name[1:])
    if y.dtype.is_complex:
        return tf.stack([tf.math.real(y), tf.math.imag(y)])
    if y.dtype in (*FLOAT8, tf.bfloat16):
        return tf.cast(tf.cast(y, tf.float32), tf.half)
    return y


def margins(x):
    return [[2, 1]] + [[0, 0]] * (x.shape.rank - 1)


# A name: an op on a tensor whose first dimension, of 5, is split; the types and the highest rank
# that TensorFlow's own kernel takes.
OPS = {
    "reshard": (tf.identity, ALL, 10),
    "concat": (lambda x: tf.concat([x, x], 0), ALL, 10),
    "split": (lambda x: tf.split(x, [1, 4])[1], [*PLAIN, tf.quint8, *FLOAT8], 10),
    "slice": (lambda x: x[1:4], [*SLICED, *FLOAT8], 8),
    "index": (lambda x: x[3], [*SLICED, *FLOAT8], 8),
    "pad": (lambda x: raw.Pad(input=x, paddings=margins(x)), SLICED, 8),
    "mirror_pad": (lambda x: tf.pad(x, margins(x), "REFLECT"), SLICED, 5),
    "reverse": (lambda x: tf.reverse(x, [0]), PLAIN, 8),
    "roll": (lambda x: tf.roll(x, 2, 0), PLAIN, 10),
    "tile": (lambda x: tf.tile(x, [2] + [1] * (x.shape.rank - 1)), TILED, 10),
    "transpose": (tf.transpose, [*PLAIN, *FLOAT8], 10),
    "gather": (lambda x: tf.gather(x, IDS), ALL, 10),
    "gather_nd": (lambda x: tf.gather_nd(x, [[4], [0]]), [*SLICED, *FLOAT8], 10),
    "scatter": (lambda x: tf.scatter_nd([[i] for i in SEGMENTS], x, x.shape), NUMBERS, 10),
    "sum": (lambda x: tf.reduce_sum(x, 0), NUMBERS, 10),
    "mean": (lambda x: tf.reduce_mean(x, 0), NUMBERS, 10),
    "prod": (lambda x: tf.reduce_prod(x, 0), NUMBERS, 10),
    "max": (lambda x: tf.reduce_max(x, 0), REALS, 10),
    "any": (lambda x: tf.reduce_any(x, 0), [tf.bool], 10),
    "norm": (lambda x: tf.math.reduce_euclidean_norm(x, 0), NUMBERS, 10),
    "argmax": (lambda x: tf.argmax(x, 0), [*REALS, tf.bool], 7),
    "top_k": (lambda x: tf.math.top_k(tf.transpose(x), 2)[1], REALS, 10),
    "cumsum": (lambda x: tf.cumsum(x, 0), NUMBERS, 10),
    "softmax": (lambda x: tf.nn.softmax(tf.transpose(x)), REALS[:3], 5),  # oneDNN's limit.
    "segment_mean": (lambda x: tf.math.segment_mean(x, SEGMENTS), NUMBERS, 10),
    "segment_prod": (lambda x: tf.math.segment_prod(x, SEGMENTS), NUMBERS, 10),
    "segment_max": (lambda x: tf.math.segment_max(x, SEGMENTS), REALS, 10),
    "unsorted_min": (lambda x: tf.math.unsorted_segment_min(x, SEGMENTS, 3), REALS, 10),
    "sparse_sum": (lambda x: tf.sparse.segment_sum(x, IDS, [0, 0, 1]), REALS, 10),
    "partial_sum": (
        lambda x: tf.add_n([tf.reduce_sum(x, 0)] * 2 + [tf.ones(x.shape[1:], x.dtype)]),
        NUMBERS,
        10,
    ),
    "high_indices": (lambda x: tf.gather(x, np.full([1, 2] * 5, 4)), [tf.float32], 3),
}


def shape_of(rank):
    return [5, 3, 1, 2, 2, 1, 2, 2, 2, 2][:rank]


def check(graphshard, folder, cases, **options):
    """A case is an op, a type and a rank. Its result is split along another dimension."""
    ranks = sorted({rank for _, _, rank in cases})

    def run(**inputs):
        results = []
        for number, (op, dtype, rank) in enumerate(cases):
            y = op(typed(inputs[f"x{rank}"], dtype))
            name = "matrix" if y.shape.rank > 1 else "vector"
            results.append(comparable(tf.identity(y, f"{name}{number}")))
        return results

    specs = {f"x{rank}": shape_of(rank) for rank in ranks}
    pair = Pair(graphshard, folder, run, specs, "x*=a", "matrix*:0=_,a", mesh="a=6", **options)
    draw = np.random.default_rng(0).integers
    pair.assert_agrees(**{key: draw(0, 3, shape).astype("f4") for key, shape in specs.items()})


@pytest.mark.parametrize("name", OPS)
def test_every_type_and_the_highest_rank(graphshard, tmp_path, name):
    op, types, highest = OPS[name]
    cases = [(op, dtype, 3) for dtype in types]
    usual = tf.float32 if tf.half in types else types[0]
    check(graphshard, tmp_path, [*cases, (op, usual, highest), (op, types[-1], highest)])


def test_collective_ops_take_every_type_and_a_high_rank(graphshard, tmp_path):
    cases = [(OPS[name][0], t, 10) for name in ("reshard", "sum") for t in OPS[name][1]]
    check(graphshard, tmp_path, cases, flags=["--collectives", "nccl"])


def test_a_high_rank_broadcasts_at_run_time_and_has_a_gradient(graphshard, tmp_path):
    def scaled(x, y):
        return tf.gradients(tf.reduce_sum(tf.sin(x * y)), [x, y])

    shape = [None, *shape_of(10)[1:]]
    pair = Pair(graphshard, tmp_path, scaled, {"x": shape, "y": shape}, "x=a", "y=a")
    for rows in (5, 1):
        pair.assert_agrees(x=floats(5, *shape[1:]), y=floats(rows, *shape[1:]))


def test_variables_of_any_rank_and_type_are_restored_and_saved(graphshard, tmp_path):
    kinds = [(dtype, 2) for dtype in PLAIN] + [(tf.float32, rank) for rank in (8, 9, 10)]
    held = [
        tf.Variable(typed(np.abs(floats(*shape_of(rank))) * 9, dtype), name=f"w{i}")
        for i, (dtype, rank) in enumerate(kinds)
    ]
    inputs = {"x": floats(2)}
    model = export(
        tmp_path / "model", lambda x: [x, *(comparable(w.read_value()) for w in held)], inputs, held
    )
    original, loaded = shard(graphshard, model, "a=2", *layouts("w*=a")).assert_agrees(inputs)
    assert_same(original.save(tmp_path / "want"), loaded.save(tmp_path / "got"))


def test_grouped_query_attention_trains(graphshard, tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    layer = keras.layers.GroupQueryAttention(4, num_query_heads=4, num_key_value_heads=2)
    x = floats(8, 5, 16)
    layer(x, x)
    weights = [w.value for w in layer.trainable_weights]

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(x, x) - x))
        for w, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            w.assign_sub(0.5 * gradient)
        return loss

    model = export(tmp_path / "model", step, {"x": tf.TensorSpec([None, 5, 16])}, weights)
    sharded = shard(graphshard, model, "4")
    original, loaded = sharded.assert_agrees({"x": x}, {"x": x[:5]}, {"x": x})
    assert_same(original.save(tmp_path / "want"), loaded.save(tmp_path / "got"))
