"""Lists, arrays and optionals of shards that reach ops which run once or have no rule."""

import pytest
import tensorflow as tf
from sharding import floats, new_graph, v1
from small_graphs import Pair

raw = tf.raw_ops
W = floats(6, 6)


def from_a_loop(x):
    def body(t, h, out):
        return t + 1, tf.tanh(h @ W), out.write(t, h)

    return v1.while_loop(lambda t, *_: t < 3, body, (0, x, tf.TensorArray(tf.float32, 3)))[2]


def from_a_branch(x):
    def filled(h):
        return lambda: tf.TensorArray(tf.float32, 2).write(0, h @ W).write(1, h)

    return tf.cond(tf.reduce_sum(x * x) > 0, filled(x), filled(-x))


def sampled(logits):
    return raw.Multinomial(logits=logits * 1e4, num_samples=1, seed=1, seed2=2)


READERS = {
    "sampled": lambda array: sampled(array.stack()[-1]),
    "shuffled": lambda array: tf.random.shuffle(array.read(1), seed=1),
    "gamma": lambda array: tf.random.gamma([], tf.abs(array.gather([0, 1])) + 1, seed=1),
    "python": lambda array: tf.numpy_function(lambda y: y[::-1], [array.read(1)], tf.float32),
    "joined": lambda array: array.concat(),
}


@pytest.mark.parametrize("v2_flow", [True, False], ids=["list", "array"])
@pytest.mark.parametrize("source", [from_a_loop, from_a_branch])
@pytest.mark.parametrize("reader", READERS)
def test_a_container_is_read_from_all_devices(graphshard, tmp_path, v2_flow, source, reader):
    with new_graph(v2_flow):
        pair = Pair(
            graphshard, tmp_path, lambda x: READERS[reader](source(x)), {"x": [8, 6]}, "x=a"
        )
    pair.assert_agrees(x=floats(8, 6))


@pytest.mark.parametrize("rule", ["x=a", "x=_,a"])
def test_optionals_and_lists_of_lists_are_read_from_all_devices(graphshard, tmp_path, rule):
    def read(x):
        def either(h):
            return lambda: raw.OptionalFromValue(components=[h])

        optional = tf.cond(tf.reduce_sum(x * x) > 0, either(x), either(-x))
        (held,) = raw.OptionalGetValue(
            optional=optional, output_types=[tf.float32], output_shapes=[x.shape]
        )
        empty = raw.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=tf.variant)
        outer = raw.TensorListPushBack(input_handle=empty, tensor=from_a_loop(x).flow)
        _, inner = raw.TensorListPopBack(
            input_handle=outer, element_shape=-1, element_dtype=tf.variant
        )
        steps = raw.TensorListStack(input_handle=inner, element_shape=-1, element_dtype=tf.float32)
        return sampled(held), sampled(steps[2])

    Pair(graphshard, tmp_path, read, {"x": [None, 6]}, rule).assert_agrees(x=floats(8, 6))
