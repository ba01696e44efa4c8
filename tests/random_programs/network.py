"""A network of several layers, mostly with its step of training: what stages divide."""

import tensorflow as tf

from .control import open_scope
from .program import Block, feature, is_fixed
from .scope import is_float, read
from .state import descend


def centred(x):
    """Each row needs the whole batch."""
    return x - tf.reduce_mean(x, 0)


def dropped(x, layer):
    return tf.nn.experimental.stateless_dropout(x, 0.25, [layer, 3])


def random_dropout(x, layer):
    kept = tf.raw_ops.RandomUniform(shape=tf.shape(x), dtype=tf.float32, seed=layer + 1, seed2=5)
    return x * tf.cast(kept > 0.25, x.dtype)


def mean_square(y):
    return tf.reduce_mean(tf.square(y))


def masked_mean(y, mask):
    kept = tf.cast(mask, y.dtype)
    return tf.reduce_sum(tf.reduce_sum(tf.square(y), 1) * kept) / (tf.reduce_sum(kept) + 1)


def contrastive(y):
    return -tf.reduce_sum(tf.linalg.diag_part(tf.nn.log_softmax(tf.matmul(y, y, transpose_b=True))))


@feature("network")
def loss_and_gradients(body, *weights):
    weights = [tf.identity(w) for w in weights]
    with tf.GradientTape() as tape:
        tape.watch(weights)
        (loss,) = body(*weights)
    gradients = (
        tape.gradient(loss, weights) if tf.executing_eagerly() else tf.gradients(loss, weights)
    )
    if any(gradient is None for gradient in gradients):
        raise ValueError("a weight has no gradient")
    return [loss, *map(tf.convert_to_tensor, gradients)]


def clipped(*gradients):
    return tf.clip_by_global_norm(gradients, 0.5)[0]


def disturbed(s, x, layer):
    """What lies between two layers. It leaves rows of the same width."""
    kind = s.rng.randrange(10)
    if kind == 0:
        return s.add(centred, x)
    if kind == 1:
        return s.add(dropped, x, layer=layer)
    if kind == 2:
        return s.add(random_dropout, x, layer=layer)
    if kind < 5:
        s.grow(1)
        return s.recent(lambda y: y.shape == x.shape and y.dtype == x.dtype)
    return x


def forward(s, x, layers):
    """`layers` holds each one's kernel, and its bias if it has one."""
    earlier = []
    for number, (kernel, *bias) in enumerate(layers):
        if x.dtype.is_integer:
            x = s.add(tf.gather, kernel, x)
        else:
            x = s.add(tf.matmul, x, kernel, transpose_b=s.chance(0.2))
        if bias:
            x = s.add(tf.nn.bias_add, x, *bias)
        x = s.add(s.rng.choice([tf.tanh, tf.tanh, tf.sigmoid, tf.sin, tf.nn.softmax]), x)
        if earlier and s.chance(0.3):
            x = s.add(tf.add, x, s.rng.choice(earlier))
        earlier.append(x := disturbed(s, x, number))
    return x


def loss_of(s, y):
    if s.chance(0.6):
        return s.add(mean_square, y)
    if s.chance(0.6):
        return s.add(masked_mean, y, s.source(y.shape[:1], tf.bool))
    return s.add(contrastive, y)


def first_rows(s):
    """The network's input, and its width: what an earlier step made, new rows, or ids."""
    x = s.recent(lambda x: is_float(x) and x.rank == 2 and is_fixed(x.shape[1]))
    if x and x.shape[1][0] > 0 and s.chance(0.5):
        return x, x.shape[1][0]
    batch, width = s.generator.sizes[0], s.rng.choice([2, 3, 4, 8, 9])
    if s.chance(0.2):
        return s.indices([batch], width), width
    return s.new([batch, width], s.rng.choice([tf.float32] * 5 + [tf.float64])), width


def network(s):
    x, width = first_rows(s)
    dtype = x.dtype if is_float(x) else tf.float32

    def weight(*shape):
        return s.private_variable(s.generator.draw(shape, dtype) / 2)

    layers = []
    for _ in range(s.rng.randint(2, 6)):
        is_tied = layers and s.chance(0.12)
        kernel = s.rng.choice(layers)[0] if is_tied else weight(width, width)
        layers.append([kernel, weight(width)] if s.chance(0.4) else [kernel])
    variables = list(dict.fromkeys(w for layer in layers for w in layer))
    values = [s.add(read, w, dtype=dtype) for w in variables]
    if s.chance(0.2):
        forward(s, x, [[values[variables.index(w)] for w in layer] for layer in layers])
        return
    inner, parameters = open_scope(s, values, may_write=False)
    y = forward(inner, x, [[parameters[variables.index(w)] for w in layer] for layer in layers])
    loss = loss_of(inner, y)
    s.add(loss_and_gradients, Block(parameters, inner.steps, [loss]), *values)
    gradients = s.steps[-1].results[1:]
    if s.chance(0.2):
        s.add(clipped, *gradients)
        gradients = s.steps[-1].results
    for w, gradient in zip(variables, gradients, strict=True):
        descend(s, w, gradient)
