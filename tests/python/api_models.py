"""A model in memory and its inputs, for the tests of the Python package."""

import numpy as np
import tensorflow as tf

MESH = {"data": 2, "model": 2}


def draw(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


def assert_close(got, want):
    tf.nest.assert_same_structure(got, want, expand_composites=True)
    flat = [tf.nest.flatten(x, expand_composites=True) for x in (got, want)]
    for a, b in zip(*flat, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            assert a.dtype == b.dtype
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def layouts_of(model):
    return {v["name"]: v["layout"] for v in model.plan.variables}


class Net(tf.Module):
    """Its momentum is made by the first trace, as an optimizer's slots are."""

    def __init__(self):
        self.w, self.b = tf.Variable(draw(4, 6)), tf.Variable(draw(6), name="bias")
        self.momentum = None

    @tf.function
    def __call__(self, x):
        if tf.reduce_sum(self.b) > 100:  # Needs AutoGraph.
            x = -x
        return x @ self.w + self.b

    @tf.function
    def train(self, x, y):
        if self.momentum is None:
            self.momentum = tf.Variable(tf.zeros_like(draw(4, 6)))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((x @ self.w + self.b - y) ** 2)
        self.w.assign_sub(
            0.1 * self.momentum.assign(0.9 * self.momentum + tape.gradient(loss, self.w))
        )
        return loss
