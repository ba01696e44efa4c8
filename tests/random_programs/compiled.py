"""Steps that XLA compiles: functions with `jit_compile=True`."""

import tensorflow as tf

from .control import grown, open_scope
from .program import Block, feature
from .scope import is_float, is_number


@feature("compiled")
def compiled_call(body, *operands):
    """While the program is made only shapes matter, so TensorFlow's own kernels will do."""
    if tf.executing_eagerly():
        return body(*operands)
    return tf.function(lambda *inputs: body(*inputs), autograph=False, jit_compile=True)(*operands)


def saturating_cast(x):
    return tf.cast(tf.cast(tf.round(x) * 200, tf.uint8), x.dtype)


def clamped_gather(x, ids):
    if tf.executing_eagerly():
        ids = tf.clip_by_value(ids, 0, len(x) - 1)
    return tf.gather(x, ids)


def channels_first_conv(x, kernel):
    if tf.executing_eagerly():
        y = tf.nn.conv2d(tf.transpose(x, [0, 2, 3, 1]), kernel, 1, "SAME")
        return tf.transpose(y, [0, 3, 1, 2])
    return tf.nn.conv2d(x, kernel, 1, "SAME", "NCHW")


def stateless_categorical(logits):
    return tf.random.stateless_categorical(logits, 3, [1, 2])


def xla_only(s):
    """A step to which TensorFlow's own kernels give another result, or none."""
    s.require_finite_inputs()
    kind = s.rng.randrange(4)
    if kind == 0:
        s.add(saturating_cast, s.pick(is_float, 1))
    elif kind == 1:
        s.add(clamped_gather, s.pick(is_float, 1), s.indices([s.size()], 12, dtype=tf.int32))
    elif kind == 2:
        x = s.pick(is_float, 4, 4)
        if x.may_be_empty():
            raise ValueError("oneDNN would give the step's sample a wrong shape")
        s.add(channels_first_conv, x, s.like([2, 2, x.shape[1], 3], x.dtype))
    else:
        s.add(stateless_categorical, s.pick(is_float, 2, 2))


def add_function(s, may_differ):
    operands = [s.pick(is_number, 1) for _ in range(s.rng.randint(1, 2))]
    inner, parameters = open_scope(s, operands)
    inner.may_draw = False  # XLA ignores their seeds.
    if may_differ and s.chance(0.5):
        xla_only(inner)
    results = [*inner.values[-1:] * bool(inner.steps), grown(inner)]
    s.add(compiled_call, Block(parameters, inner.steps, results), *operands)


def function(s):
    add_function(s, may_differ=True)


def portable_function(s):
    """One that means the same whether it is compiled or not."""
    add_function(s, may_differ=False)
