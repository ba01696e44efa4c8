"""Training steps whose result changes if a part of the batch is taken for the whole."""

import numpy as np
import tensorflow as tf
from sharding import assert_same, export

WIDTH, LAYERS, ROWS, WORDS = 12, 4, 12, 20
rng = np.random.default_rng(0)
X = rng.standard_normal((ROWS, WIDTH)).astype("f4")
IDS = rng.integers(0, WORDS, ROWS).astype("i4")
KEEP = np.array([1, 0, 0, 0, 1, 1, 1, 1, 0, 1, 0, 0], "f4")


class Net(tf.Module):
    def __init__(self):
        shapes = {f"w{i}": (WIDTH, WIDTH) for i in range(LAYERS)} | {"table": (WORDS, WIDTH)}
        self.w = {
            name: tf.Variable((rng.standard_normal(shape) * 0.4).astype("f4"), name=name)
            for name, shape in shapes.items()
        }
        self.m = {
            name: tf.Variable(tf.zeros_like(w), name=f"m_{name}") for name, w in self.w.items()
        }
        self.mean = tf.Variable(tf.zeros(WIDTH), name="mean")
        self.steps = tf.Variable(0, name="steps")

    def layers(self, x, after=lambda i, x: x):
        for i in range(LAYERS):
            x = after(i, tf.tanh(x @ self.w[f"w{i}"]))
        return x

    def gradients(self, loss_of, **inputs):
        with tf.GradientTape() as tape:
            loss = loss_of(self, **inputs)
        found = tape.gradient(loss, self.w).items()
        return loss, {name: tf.convert_to_tensor(g) for name, g in found if g is not None}

    def apply(self, gradients):
        rate = 0.5 / tf.cast(self.steps.assign_add(1), tf.float32)
        for name, gradient in gradients.items():
            self.w[name].assign_sub(rate * self.m[name].assign(0.9 * self.m[name] + gradient))

    def step(self, loss_of, **inputs):
        loss, gradients = self.gradients(loss_of, **inputs)
        self.apply(gradients)
        return loss


def plain(net, x):
    return tf.reduce_mean(net.layers(x) ** 2)


def masked(net, x, keep):
    return tf.reduce_sum(tf.reduce_sum(net.layers(x) ** 2, 1) * keep) / tf.reduce_sum(keep)


def contrastive(net, x):
    y = net.layers(x)
    return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(y @ tf.transpose(y))))


def normalized(net, x):
    def normalize(i, x):
        mean, variance = tf.nn.moments(x, [0])
        if i == 1:
            net.mean.assign(0.9 * net.mean + 0.1 * mean)
        return (x - mean) * tf.math.rsqrt(variance + 0.1)

    return tf.reduce_mean(tf.sin(net.layers(x, normalize)))


def dropped(net, x):
    return plain(net, x) + tf.reduce_mean(
        net.layers(x, lambda i, x: tf.nn.dropout(x, 0.3, seed=i + 1))
    )


def tied(net, ids):
    logits = tf.matmul(net.layers(tf.gather(net.w["table"], ids)), net.w["table"], transpose_b=True)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits))


def skipping(net, x):
    kept = []

    def skip(i, x):
        if i < LAYERS // 2:
            kept.append(x)
            return x
        return x * kept.pop()

    return tf.reduce_mean(net.layers(x, skip) ** 2)


def across_rows(net, x):
    """Each op here moves rows from one micro-batch to another."""
    y = net.layers(x)
    shifted = tf.concat([y[1:], y[:1]], 0)
    return tf.reduce_mean(tf.cumsum(y) * shifted) + tf.reduce_max(y) - tf.reduce_min(y[::-1] * x)


def recurrent(net, x):
    def layer(x, w):
        steps = tf.stack([x, -x, x * x])
        return tf.scan(lambda h, x: tf.tanh(h @ w + x), steps, tf.zeros_like(x))[-1]

    for i in range(LAYERS):
        x = layer(x, net.w[f"w{i}"])
    return tf.reduce_mean(x**2)


def barrier_in_loop(net, x):
    body = lambda i, h: (i + 1, tf.tanh(h @ net.w["table"][:WIDTH]) - tf.reduce_mean(h, 0))  # noqa: E731
    return tf.reduce_mean(tf.while_loop(lambda i, _: i < 2, body, (0, net.layers(x)))[1] ** 2)


def half(net, x):
    x = tf.cast(x, tf.bfloat16)
    for i in range(LAYERS):
        x = tf.tanh(x @ tf.cast(net.w[f"w{i}"], tf.bfloat16))
    return 0.002 * tf.reduce_mean(tf.cast(x, tf.float32) ** 2)


LOSSES = {
    f.__name__: f
    for f in (
        plain,
        masked,
        contrastive,
        normalized,
        dropped,
        tied,
        skipping,
        across_rows,
        recurrent,
        barrier_in_loop,
        half,
    )
}


def inputs_for(loss_of):
    names = loss_of.__code__.co_varnames[1 : loss_of.__code__.co_argcount]
    return {name: {"x": X, "keep": KEEP, "ids": IDS}[name] for name in names}


def export_step(path, loss_of, step=Net.step, any_batch=False):
    net, inputs = Net(), inputs_for(loss_of)
    specs = {
        key: tf.TensorSpec((None, *x.shape[1:]), x.dtype) if any_batch else x
        for key, x in inputs.items()
    }
    return export(path / "model", lambda **given: step(net, loss_of, **given), specs, net), inputs


def clipped_step(net, loss_of, **inputs):
    loss, gradients = net.gradients(loss_of, **inputs)
    clipped, norm = tf.clip_by_global_norm(list(gradients.values()), 0.05)
    net.apply(dict(zip(gradients, clipped, strict=True)))
    return loss, norm


def guarded_step(net, loss_of, **inputs):
    """As a loss scale's optimizer does."""
    loss, gradients = net.gradients(loss_of, **inputs)
    is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in gradients.values()])
    tf.cond(is_finite, lambda: net.apply(gradients), lambda: None)
    return loss


def repeated_step(net, loss_of, **inputs):
    body = lambda i, _: (i + 1, net.step(loss_of, **inputs))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 3, body, (0, 0.0))[1]


def twice_step(net, loss_of, **inputs):
    return net.step(loss_of, **inputs), net.step(loss_of, **inputs)


STEPS = {f.__name__: f for f in (clipped_step, guarded_step, repeated_step, twice_step)}


def assert_trains_alike(sharded, *calls):
    original, copy = sharded.assert_agrees(*calls)
    folder = sharded.path.parent
    assert_same(original.save(folder / "want"), copy.save(folder / "got"))
