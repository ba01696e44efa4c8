"""A call that the original refuses for its shapes or indices is an error after sharding too."""

import pytest
import tensorflow as tf
from sharding import floats, v1
from small_graphs import Pair

raw = tf.raw_ops
ROWS, SIZE = [None, 6], ([], tf.int32)
IDS = ([None], tf.int32)


def rows(*counts):
    return {key: floats(count, 6) for key, count in zip("xyz", counts, strict=False)}


def first_rows(x, n):
    """Its number of rows comes from the data."""
    return tf.gather(x, tf.range(n + 1)[1:] - 1)


def in_a_loop(function):
    def run(x, y):
        body = lambda i, total: (i + 1, total + tf.reduce_sum(function(x, y)))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 2, body, (0, 0.0))[1]

    return run


def grown(x, y):
    shapes = [tf.TensorShape([]), tf.TensorShape(ROWS)]
    body = lambda i, h: (i + 1, tf.concat([h, h], 0))  # noqa: E731
    return tf.add_n([y, tf.while_loop(lambda i, _: i < 1, body, [0, x], shapes)[1]])


def gradient_alone(x, y):
    return tf.gradients(tf.reduce_sum(x + y), x)


def cross_entropy(x, y):
    return raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=tf.argmax(y, 1))[0]


def sized(count, *sizes):
    return [{"x": floats(count, 6), "n": n} for n in sizes]


XY, XN = {"x": ROWS, "y": ROWS}, {"x": ROWS, "n": SIZE}
BROADCASTS = [rows(8, 8), rows(8, 1), rows(1, 5), rows(1, 1), rows(0, 1)]
MISFITS = [rows(8, 4), rows(4, 8), rows(8, 7), rows(2, 3)]
BOTH = ["x=a", "y=a"]
X8 = floats(8, 6)
# A name: the function, its inputs, their layouts, calls that work and calls that do not.
CASES = {
    "broadcast": (lambda x, y: tf.reduce_sum(x * y), XY, BOTH, BROADCASTS, MISFITS),
    "broadcast_in_a_loop": (in_a_loop(tf.multiply), XY, BOTH, BROADCASTS, MISFITS),
    "broadcast_to_a_fixed_size": (
        lambda x: x * X8,
        {"x": ROWS},
        ["x=a"],
        [rows(8), rows(1)],
        [rows(4), rows(7)],
    ),
    "broadcast_of_multiples": (
        in_a_loop(lambda x, y: tf.reshape(x, [-1, 3]) * tf.reshape(y, [-1, 2, 1, 3])[:, 0, 0]),
        XY,
        BOTH,
        [rows(4, 8)],
        [rows(4, 4), rows(8, 4)],
    ),
    "broadcast_then_sum_of_equals": (
        lambda x, y, z: tf.add_n([z, x + y]),
        {"z": ROWS, "x": ROWS, "y": ROWS},
        [*BOTH, "z=a"],
        [rows(4, 1, 4), rows(1, 1, 1)],
        [rows(1, 1, 4), rows(8, 8, 4)],
    ),
    "gradient_of_a_broadcast": (gradient_alone, XY, BOTH, BROADCASTS[:3], MISFITS),
    "batched_product": (
        lambda x, y: x[:, None] @ y[:, :, None],
        XY,
        BOTH,
        BROADCASTS[:4],
        MISFITS,
    ),
    "labels": (cross_entropy, XY, BOTH, [rows(5, 5)], [rows(8, 4), rows(8, 1)]),
    "labels_of_split_classes_in_a_loop": (
        in_a_loop(cross_entropy),
        XY,
        ["x=_,a"],
        [rows(5, 5)],
        [rows(8, 1), rows(1, 8)],
    ),
    "size_from_data": (
        lambda x, n: tf.add_n([x, first_rows(tf.concat([x, x], 0), n)]),
        XN,
        ["x=a"],
        sized(8, 8),
        sized(8, 9, 7, 1),
    ),
    "size_from_a_loop": (grown, XY, BOTH, [rows(4, 8)], [rows(5, 8), rows(4, 4)]),
    "fill": (
        lambda x, n: tf.add_n([x, tf.fill([n, 6], 1.0)]),
        XN,
        ["x=a"],
        sized(8, 8),
        sized(8, 9, 4, -1),
    ),
    "random_numbers": (
        lambda x, n: tf.add_n([x, tf.random.stateless_uniform([n, 6], [1, 2])]),
        XN,
        ["x=a"],
        sized(8, 8),
        sized(8, 9, 4),
    ),
    "broadcast_to": (
        lambda x, n: tf.identity(tf.broadcast_to(x, [n, 6]), "wide"),
        XN,
        ["x=a", "wide:0=a"],
        sized(1, 8) + sized(8, 8),
        sized(4, 8),
    ),
    "fixed_size_broadcast_to": (
        lambda x, n: tf.broadcast_to(x, [n, 6]),
        {"x": [4, 6], "n": SIZE},
        ["x=a"],
        sized(4, 4),
        sized(4, 8),
    ),
    "reshape": (
        lambda x, n: tf.reshape(x, [8, n]),
        {"x": [8, 6], "n": SIZE},
        ["x=a"],
        sized(8, 6, -1),
        sized(8, 5, 0),
    ),
    "reshape_of_a_replicated_tensor": (
        lambda x, n: tf.reshape(x, [8, n]),
        {"x": [8, 6], "n": SIZE},
        [],
        sized(8, 6, -1),
        sized(8, 5),
    ),
    "reshape_into_groups": (
        lambda x: tf.reshape(x, [-1, 2, 6]),
        {"x": ROWS},
        ["x=a"],
        [rows(8), rows(6)],
        [rows(7)],
    ),
    "slice": (
        lambda x, n: tf.slice(x, [n, 0], [8, 6]),
        {"x": [8, 6], "n": SIZE},
        ["x=a"],
        sized(8, 0),
        sized(8, 1),
    ),
    "empty_argmax": (lambda x: tf.argmax(x, 0), {"x": ROWS}, ["x=a"], [rows(2)], [rows(0)]),
    "top_k": (
        lambda x: tf.math.top_k(tf.transpose(x), 3),
        {"x": ROWS},
        ["x=a"],
        [rows(3)],
        [rows(2)],
    ),
    "empty_mirror_pad": (
        lambda x: tf.pad(x, [[0, 0], [1, 1]], "REFLECT"),
        {"x": ROWS},
        ["x=a"],
        [rows(2)],
        [rows(0)],
    ),
    "segment_ids_in_a_loop": (
        in_a_loop(lambda x, y: tf.math.segment_sum(x, tf.zeros_like(y[:, 0], tf.int32))),
        XY,
        ["x=a"],
        [rows(5, 5)],
        [rows(5, 8)],
    ),
    "index": (
        lambda x, n: tf.gather(x, n),
        {"x": ROWS, "n": IDS},
        ["x=a"],
        sized(3, [0, 2]),
        sized(3, [3], [-1]) + sized(0, [0]),
    ),
    "scattered_index": (
        lambda x, n: tf.tensor_scatter_nd_add(x, n[:, None], tf.ones([2, 6])),
        {"x": ROWS, "n": IDS},
        ["x=a"],
        sized(5, [0, 4]),
        sized(5, [0, 5], [0, -1], [0, 1, 2]),
    ),
    "segment": (
        lambda x, n: tf.identity(tf.math.unsorted_segment_sum(x, n, 5), "sums"),
        {"x": ROWS, "n": IDS},
        ["sums:0=a"],
        sized(2, [4, -1]),
        sized(2, [0, 5], [0]),
    ),
    "label": (
        lambda x, n: raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=n)[0],
        {"x": ROWS, "n": IDS},
        ["x=_,a"],
        sized(2, [0, 5]),
        sized(2, [0, 6], [0, -1], [0]),
    ),
    "update": (
        lambda x, n: v1.Variable(X8, name="w", use_resource=True).assign_add(first_rows(x, n)),
        XN,
        ["w=a"],
        sized(9, 8),
        sized(9, 9, 7),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_the_original_refuses_is_still_an_error(graphshard, tmp_path, name):
    function, specs, rules, good, bad = CASES[name]
    pair = Pair(graphshard, tmp_path, function, specs, *rules)
    for inputs in bad:
        pair.assert_both_fail(**inputs)
    for inputs in good:
        pair.assert_agrees(**inputs)


def test_the_error_names_the_op_and_the_sizes(graphshard, tmp_path):
    pair = Pair(graphshard, tmp_path, lambda x, y: tf.multiply(x, y, "scaled"), XY, *BOTH)
    message = pair.assert_both_fail(**rows(8, 4))
    assert "scaled: the shapes are incompatible" in message
    assert "[4] [and not] [8]" in message


@pytest.mark.parametrize("order", [("x", "y"), ("y", "x")])
def test_an_output_needs_no_input_just_to_check_a_size(graphshard, tmp_path, order):
    def both(x, y):
        return tf.tanh(x), tf.add_n([x, y])

    pair = Pair(graphshard, tmp_path, both, dict.fromkeys(order, ROWS), *BOTH)
    assert pair.sharded.run(pair.names[0], {"x:0": X8}) == pytest.approx(tf.tanh(X8).numpy())
    pair.assert_both_fail(**rows(8, 4))


def test_a_false_stated_size_fails_the_call_and_loses_no_columns(graphshard, tmp_path):
    def narrowed(x, n):
        part = tf.gather(x, tf.range(n + 1)[1:] - 1, axis=1)
        found = raw.UniqueV2(x=part, axis=[1], name="found")[0]
        found.set_shape([None, 4])
        return found * 2

    pair = Pair(graphshard, tmp_path, narrowed, XN, "found:0=_,a")
    pair.assert_agrees(x=X8, n=4)
    message = pair.error_of(pair.sharded, {"x": X8, "n": 6})
    assert "dimension 1 of found does not have the size that the model states" in message
