"""What a step takes of a CPU's memory, by the records of TensorFlow's allocator."""

import itertools

import pytest
import tensorflow as tf
from sharding import Loaded, assert_same, export, floats, shard, v1

LAYERS = 8
ROWS, WIDTH = 2048, 64
ACTIVATION = 4 * ROWS * WIDTH


def peak_bytes(loaded, inputs):
    """The most that a call's own tensors hold at once, on all devices together."""
    ends, trace = loaded.meta.signature_def["serving_default"], v1.RunMetadata()
    loaded.session.run(
        [tensor.name for tensor in ends.outputs.values()],
        {ends.inputs[key].name: x for key, x in inputs.items()},
        options=v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE),
        run_metadata=trace,
    )
    changes = sorted(
        (record.alloc_micros, record.alloc_bytes)
        for device in trace.step_stats.dev_stats
        for node in device.node_stats
        for memory in node.memory
        for record in memory.allocation_records
    )
    return max(itertools.accumulate(change for _, change in changes))


def peak_of_training(graphshard, folder, layer, x, mesh, in_loop=False):
    """Of gradient descent on a stack of layers. Checks the results too."""
    width = x.shape[1]
    weights = [tf.Variable(floats(width, width) * width**-0.5) for _ in range(LAYERS)]

    def step(x):
        with tf.GradientTape() as tape:
            for w in weights:
                x = layer(x @ w)
            loss = tf.reduce_mean(x * x)
        for w, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            w.assign_sub(0.01 * gradient)
        return loss

    def steps(x):
        return tf.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, step(x)), (0, 0.0))[1]

    model = export(folder / "model", steps if in_loop else step, {"x": x}, weights)
    original, ours = Loaded(model), Loaded(shard(graphshard, model, mesh).path)
    for _ in range(2):
        assert_same(original(x=x), ours(x=x))
    return peak_bytes(ours, {"x": x})


def four_curves(x):
    """The terms of its derivative need only x, so they are ready in the forward pass."""
    return tf.sin(x) + tf.cos(x) + tf.atan(x) + tf.math.erf(x)


@pytest.mark.parametrize("in_loop", [False, True])
def test_derivatives_wait_for_the_backward_pass(graphshard, tmp_path, in_loop):
    peak = peak_of_training(graphshard, tmp_path, four_curves, floats(ROWS, WIDTH), "1", in_loop)
    # A layer keeps its product's operand and result.
    assert 2 * LAYERS - 2 <= peak / ACTIVATION <= 2 * LAYERS + 6


def test_derivatives_wait_across_the_sums_of_batch_statistics(graphshard, tmp_path):
    def normalised(x):
        mean, variance = tf.nn.moments(x, [0])
        return tf.nn.relu(tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3))

    peak = peak_of_training(graphshard, tmp_path, normalised, floats(ROWS, WIDTH), "2")
    assert 2 * LAYERS - 2 <= peak / ACTIVATION <= 2 * LAYERS + 5


def test_a_constant_factor_is_not_moved_into_the_forward_pass(graphshard, tmp_path):
    def attended(x):
        return tf.nn.softmax(x * 0.3)

    peak = peak_of_training(graphshard, tmp_path, attended, floats(ROWS, WIDTH), "1")
    assert LAYERS <= peak / ACTIVATION <= LAYERS + 5


def test_the_sums_of_large_gradients_overwrite_their_terms(graphshard, tmp_path):
    width = 512
    peak = peak_of_training(graphshard, tmp_path, tf.tanh, floats(4, width), "2")
    assert 2 <= peak / (LAYERS * 4 * width * width) <= 2.6
