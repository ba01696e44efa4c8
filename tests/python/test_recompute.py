"""--recompute: the same results, with fewer activations kept."""

import json

import numpy as np
import pytest
import tensorflow as tf
from sharding import Loaded, assert_same, estimate, export, floats, ints, layouts, new_session, shard, v1

ROWS, WIDTH, LAYERS = 256, 16, 16
X = floats(ROWS, WIDTH)


def weights(count=LAYERS, name="w"):
    return [tf.Variable(floats(WIDTH, WIDTH) / 4, name=f"{name}{i}") for i in range(count)]


def layer(x, w):
    return x + tf.sin(tf.tanh(x @ w)) / 2


def stack(ws, x, each=layer):
    for w in ws:
        x = each(x, w)
    return x


def descend(ws, forward):
    """One step on the mean square of `forward()`. Returns the loss and the gradients' norm."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(forward()))
    gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, ws)]
    for w, gradient in zip(ws, gradients, strict=True):
        w.assign_sub(0.01 * gradient)
    return loss, tf.linalg.global_norm(gradients)


def residual(ws, x):
    return descend(ws, lambda: stack(ws, x))


def u_shaped(ws, x):
    def forward():
        y, skipped = x, []
        for w in ws[: LAYERS // 2]:
            skipped.append(y := layer(y, w))
        return stack(ws[LAYERS // 2 :], y, lambda y, w: layer((y + skipped.pop()) / 2, w))

    return descend(ws, forward)


def attending(ws, x):
    def attend(y, w):
        return y + tf.nn.softmax(tf.matmul(y @ w, y, transpose_b=True) / 8) @ y / 4

    return descend(ws, lambda: stack(ws, tf.reshape(x, [-1, 32, WIDTH]), attend))


def with_dropout(ws, x):
    seeds = iter(range(1, 99))

    def drop(y, w):
        stateless = tf.nn.experimental.stateless_dropout(layer(y, w), 0.1, [next(seeds), 5])
        return tf.nn.dropout(stateless, 0.1, seed=next(seeds))

    return descend(ws[:8], lambda: stack(ws[:8], x, drop))


def with_penalties(ws, x):
    """The loss takes every layer's result at the end of the forward pass."""

    def forward():
        y, penalties = x, []
        for w in ws:
            penalties.append(tf.reduce_mean(tf.square(y := layer(y, w))))
        return y + tf.add_n(penalties) / 100

    return descend(ws, forward)


def normalised(ws, x):
    def normalise(y, w):
        mean, variance = tf.nn.moments(y := layer(y, w), 0)
        return (y - mean) * tf.math.rsqrt(variance + 0.1)

    return descend(ws[:8], lambda: stack(ws[:8], x, normalise))


def partly_by_hand(ws, x):
    def forward():
        return stack(ws[4:], tf.recompute_grad(lambda y: stack(ws[:4], y))(x))

    return descend(ws, forward)


def in_a_loop(ws, x):
    def body(i, *_):
        return i + 1, *residual(ws, x)

    return tf.while_loop(lambda i, *_: i < 2, body, (0, 0.0, 0.0))[1:]


def in_a_conditional(ws, x):
    return tf.cond(tf.reduce_max(x) > 0, lambda: residual(ws, x), lambda: (0.0, 0.0))


def twice(ws, x):
    return residual(ws, x), residual(ws, -x)


def adversarial(ws, x):
    maker, judge = ws[: LAYERS // 2], ws[LAYERS // 2 :]
    first = descend(judge, lambda: stack(judge, x) - stack(judge, stack(maker, x)))
    return first, descend(maker, lambda: stack(judge, stack(maker, -x)))


def recurrent(ws, x):
    """The body needs an invariant, a variable and the counter, which no list has."""

    def forward():
        def body(i, y):
            shift = tf.cast(i, tf.float32) / 10 + tf.reduce_mean(ws[2])
            return i + 1, layer(layer(y / 2 + x + shift, ws[0]), ws[1])

        return tf.while_loop(lambda i, _: i < LAYERS, body, (0, x), maximum_iterations=LAYERS)[1]

    return descend(ws[:2], forward)


def model_of(path, step, rows=ROWS):
    ws = weights()
    # tf.recompute_grad has no second derivative to save.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    return export(path / "model", lambda x: step(ws, x), {"x": tf.TensorSpec([rows, WIDTH])}, ws, options)


def peak(graphshard, model, mesh, *flags):
    return estimate(graphshard, model, mesh, "--devices", "gpu", *flags)["peak_bytes"]


STEPS = [
    *(residual, u_shaped, attending, with_dropout, with_penalties, normalised, partly_by_hand),
    *(in_a_loop, in_a_conditional, twice, adversarial, recurrent),
]


@pytest.mark.parametrize("step", STEPS)
def test_a_step_gives_the_same_with_less_memory(graphshard, tmp_path, step):
    model = model_of(tmp_path, step)
    sharded = shard(graphshard, model, "2", "--recompute")
    original, loaded = Loaded(model), Loaded(sharded.path)
    for x in (X, -X):
        assert_same(original(x=x), loaded(x=x))
    share = peak(graphshard, model, "1", "--recompute") / peak(graphshard, model, "1")
    print(step.__name__, share)
    assert share < 0.6
