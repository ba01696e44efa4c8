"""Steps that compute: element by element, products, reductions and windows."""

import tensorflow as tf
from op_batch import garbles_empty
from op_cases.language import raw

from .scope import RARE_TYPES, is_float, is_number


def broadcastable(s, shape):
    """A shape that broadcasts against this one, in some runs or in all."""

    def partner(size):
        if s.chance(0.6):
            return s.size() if set(size) == {1} and s.chance(0.5) else size
        if s.chance(0.7) or len(set(s.generator.sizes[0])) == 1:
            return 1
        return tuple(s.rng.choice([1, n]) if n != 1 else s.rng.randrange(4) for n in size)

    if s.chance(0.3):
        shape = shape[s.rng.randint(0, len(shape)) :]
    elif s.chance(0.1):
        shape = [s.size(), *shape]
    return [partner(size) for size in shape]


def unary(s):
    smooth = [tf.tanh, tf.sin, tf.sigmoid, tf.negative, tf.square, tf.abs, tf.nn.relu, tf.identity]
    others = [tf.floor, tf.sign, tf.zeros_like, tf.ones_like, tf.stop_gradient]
    s.add(s.rng.choice(smooth * 2 + others), s.pick(is_number))


def cast(s):
    x, dtype = s.pick(), s.rng.choice(RARE_TYPES + [tf.float32] * 8)
    may_not_fit = dtype.is_unsigned or (dtype.is_integer and s.generator.has_infinities)
    if may_not_fit and not x.dtype.is_integer:
        raise ValueError("a number out of range becomes anything")
    s.add(tf.cast, x, dtype=dtype)


def binary(s):
    x = s.pick(is_number)
    others = [tf.maximum, tf.minimum, tf.math.squared_difference, tf.math.divide_no_nan, tf.less]
    function = s.rng.choice([tf.add, tf.subtract, tf.multiply] * 4 + others + [tf.equal])
    if s.chance(0.2):
        y = s.rng.choice([value for value in s.values if value.dtype == x.dtype])
    else:
        y = s.like(broadcastable(s, x.shape), x.dtype)
    s.add(function, *s.rng.sample([x, y], 2))


def scale(s):
    s.add(s.rng.choice([tf.multiply, tf.truediv, tf.add]), s.pick(is_float), 0.5)


def add_many(s):
    x = s.pick(is_number)
    s.add(tf.add_n, [x, *(s.like(x.shape, x.dtype) for _ in range(s.rng.randint(1, 3)))])


def select(s):
    x = s.pick()
    if s.chance(0.3):
        rows = s.like(x.shape[: s.rng.choice([0, 1, x.rank])], tf.bool)
        s.add(raw("Select"), rows, x, s.like(x.shape, x.dtype))
    else:
        condition = s.like(broadcastable(s, x.shape), tf.bool)
        s.add(tf.where, condition, x, s.like(broadcastable(s, x.shape), x.dtype))


def bias(s):
    x = s.pick(is_float, 2)
    d, order = (1, "NCHW") if x.rank > 2 and s.chance(0.5) else (-1, "NHWC")
    s.add(raw("BiasAdd"), x, s.like([x.shape[d]], x.dtype), data_format=order)


def matmul(s):
    x = s.pick(is_number, 2)
    flips = {"transpose_a": s.chance(0.3), "transpose_b": s.chance(0.3)}
    matrix = [x.shape[-2 if flips["transpose_a"] else -1], s.size()]
    batch = broadcastable(s, x.shape[:-2]) if x.rank > 2 else []
    y = s.like(batch + matrix[:: -1 if flips["transpose_b"] else 1], x.dtype)
    s.add(tf.matmul, x, y, **flips)


def einsum(s):
    s.require_finite_inputs()
    x = s.pick(is_float, 1)
    first = "abcde"[: x.rank]
    sizes = dict(zip(first, x.shape, strict=True)) | {"y": s.size(), "z": s.size()}
    second = "".join(s.rng.sample(list(sizes), s.rng.randint(0, 3)))
    letters = sorted(set(first + second))
    result = "".join(s.rng.sample(letters, s.rng.randint(0, min(len(letters), 3))))
    shape = [sizes[letter] for letter in second]
    equation = f"{first},{second}->{result}"
    if "a" in result and "a" not in second[1:] and s.chance(0.3):
        equation = equation.replace("a", "...")
        shape[:1] = broadcastable(s, shape[:1]) if second[:1] == "a" else shape[:1]
    s.add(raw("Einsum"), x, s.like(shape, x.dtype), equation=equation)


def reduce(s):
    x = s.pick(least=1)
    sums = [tf.reduce_sum] * 5 + [tf.reduce_mean] * 3
    others = [tf.reduce_max, tf.reduce_min, tf.reduce_prod, tf.math.reduce_euclidean_norm]
    function = s.rng.choice([tf.reduce_all, tf.reduce_any] if x.dtype.is_bool else sums + others)
    axes = [s.axis(x.rank) for _ in range(s.rng.choice([0, 1, 1, 1, 1, 1, 2, 2]))]
    s.add(function, x, axis=None if s.chance(0.1) else axes, keepdims=s.chance(0.4))


def along_an_axis(s):
    x = s.pick(is_number, 1)
    if s.chance(0.5):
        function = s.rng.choice([tf.argmax, tf.argmin, tf.nn.softmax, tf.nn.log_softmax])
        s.add(function, x, axis=s.rng.choice([-1, s.axis(x.rank)]))
    elif s.chance(0.5):
        s.add(tf.math.top_k, x, s.number(s.rng.randint(0, min(x.shape[-1]))))
    else:
        function = s.rng.choice([tf.cumsum, tf.cumsum, tf.math.cumprod])
        s.add(function, x, axis=s.axis(x.rank), exclusive=s.chance(0.5), reverse=s.chance(0.5))


def cross_entropy(s):
    x = s.pick(is_float, 2, 2)
    if s.chance(0.6):
        s.add(raw("SparseSoftmaxCrossEntropyWithLogits"), x, s.indices(x.shape[:1], x.shape[1]))
    else:
        s.add(raw("SoftmaxCrossEntropyWithLogits"), x, s.like(x.shape, x.dtype))


def window(s):
    x = s.pick(is_float, 4, 4)
    attrs = {"strides": [1, s.rng.randint(1, 3), s.rng.randint(1, 3), 1]}
    attrs["padding"] = s.rng.choice(["SAME", "SAME", "VALID", "EXPLICIT"])
    sizes = [
        s.rng.randint(1, 4 if attrs["padding"] == "SAME" else min(4, *n)) for n in x.shape[1:3]
    ]
    if attrs["padding"] == "EXPLICIT":
        margins = [s.rng.randrange(size) for size in sizes for _ in range(2)]
        attrs["explicit_paddings"] = [0, 0, *margins, 0, 0]
    op = s.rng.choice(["Conv2D", "Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool"])
    if garbles_empty([op]) and x.may_be_empty():
        raise ValueError("TensorFlow's own results are wrong")
    if op.endswith("Pool"):
        s.add(raw(op), x, ksize=[1, *sizes, 1], **attrs)
        return
    if op != "Conv2D":
        attrs["strides"][2] = attrs["strides"][1]
    elif s.chance(0.2):
        attrs |= {"strides": [1] * 4, "dilations": [1, 2, s.rng.randint(1, 2), 1]}
    s.add(raw(op), x, s.like([*sizes, x.shape[3], s.rng.randint(1, 3)], x.dtype), **attrs)


def normalize(x, scale, offset, **attrs):
    return tf.compat.v1.nn.fused_batch_norm(x, scale, offset, offset, scale * scale, **attrs)[:3]


def batch_norm(s):
    x = s.pick(lambda value: value.dtype == tf.float32, 4, 4)
    if x.may_be_empty():
        raise ValueError("TensorFlow leaves some statistics of an empty batch unset")
    d, order = s.rng.choice([(-1, "NHWC"), (1, "NCHW")])
    scale, offset = (s.like([x.shape[d]], x.dtype) for _ in range(2))
    attrs = {"is_training": s.chance(0.7), "exponential_avg_factor": s.rng.choice([1.0, 0.25])}
    s.add(normalize, x, scale, offset, data_format=order, epsilon=0.1, **attrs)


MAKERS = {
    unary: 4,
    cast: 1.5,
    binary: 8,
    scale: 1,
    add_many: 1,
    select: 1.5,
    bias: 0.7,
    matmul: 4,
    einsum: 2,
    reduce: 6,
    along_an_axis: 3,
    cross_entropy: 0.7,
    window: 2,
    batch_norm: 0.4,
}
