"""Steps that move elements: reshaping, slicing, joining, gathering and scattering."""

import numpy as np
import tensorflow as tf
from op_cases.language import raw

from .program import is_fixed
from .scope import is_number, product


def reshape(s):
    x = s.pick()
    pieces = []
    for size in x.shape:
        factors = [k for k in (2, 3, 4) if all(n % k == 0 for n in size)]
        k = s.rng.choice(factors) if factors and s.chance(0.5) else 1
        both = [s.fixed(k), tuple(n // k for n in size)]
        pieces += s.rng.sample(both, 2) if k > 1 or s.chance(0.1) else [size]
    if s.chance(0.2):
        s.rng.shuffle(pieces)
    shape = []
    for size in pieces:
        shape.append(product([shape.pop(), size]) if shape and s.chance(0.4) else size)
    if shape and s.chance(0.5):
        d = s.rng.randrange(len(shape))
        sizes = [-1 if i == d else s.number(size) for i, size in enumerate(shape)]
        s.add(tf.reshape, x, sizes)
    else:
        s.add(tf.reshape, x, s.numbers(shape))


def change_rank(s):
    x = s.pick()
    ones = [d for d, size in enumerate(x.shape) if set(size) == {1}]
    if ones and s.chance(0.7):
        s.add(tf.squeeze, x, axis=s.rng.choice([None, [s.rng.choice(ones)]]))
    else:
        s.add(tf.expand_dims, x, axis=s.axis(x.rank + 1))


def transpose(s):
    x = s.pick(least=2)
    s.add(tf.transpose, x, perm=s.rng.sample(range(x.rank), x.rank))


def repeat(s):
    x = s.pick(least=1)
    if s.chance(0.5):
        counts = [s.rng.choice([1, 1, 1, 2, 3, s.size()]) for _ in x.shape]
        s.add(tf.tile, x, [s.number(count) for count in counts])
    else:
        shape = [s.size() if set(size) == {1} else size for size in x.shape]
        s.add(tf.broadcast_to, x, s.numbers([s.size()] * s.chance(0.5) + shape))


def from_sizes(s):
    shape = s.pick(least=1).shape
    kind = s.rng.randrange(4)
    if kind == 0:
        s.add(tf.fill, s.numbers(shape), s.like([], s.generator.dtype))
    elif kind == 1:
        s.add(tf.range, s.rng.choice([0, 0, 1]), s.number(shape[0]), s.rng.choice([1, 1, 2]))
    elif kind == 2:
        s.add(
            tf.one_hot, s.indices(shape[:2], 9, -1), s.number(s.size()), axis=s.rng.randint(-1, 1)
        )
    else:
        s.add(tf.random.stateless_uniform, s.numbers(shape), s.indices([2], 99))


def size_arithmetic(s):
    """Integers that the compiler may follow, and then a use of them as a size or a bound."""
    x = s.pick(least=1)
    d = s.rng.randrange(x.rank)
    size = s.add(tf.size, x) if s.chance(0.2) else s.add(tf.gather, s.add(tf.shape, x), d)
    functions = [tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum]
    for _ in range(s.rng.randint(1, 2)):
        other = s.rng.choice([-1, 0, 1, 1, 2, 2, 3, size, s.number(s.size())])
        function = s.rng.choice([*functions, tf.math.floordiv, tf.math.floormod])
        size = s.add(function, *s.rng.sample([size, other], 2))
    kind = s.rng.randrange(4)
    if kind == 0:
        s.add(tf.strided_slice, x, [0] * (d + 1), [0] * d + [size], end_mask=2**d - 1)
    elif kind == 1:
        s.add(tf.strided_slice, x, [0] * d + [size], [0] * (d + 1), end_mask=2 ** (d + 1) - 1)
    elif kind == 2 and all(n != 0 for n in size.samples):
        s.add(tf.reshape, x, s.rng.sample([size, -1], 2))
    else:
        s.add(tf.range, size)


def slice_spec(s, x):
    """The bounds and masks of a StridedSlice."""
    bounds, masks = [], dict.fromkeys(["begin", "end", "ellipsis", "new_axis", "shrink_axis"], 0)
    count = s.rng.randint(1, x.rank)
    for i in range(count):
        kind = s.rng.choice(["all", "all", "range", "range", "range", *list(masks)[2:]])
        begin, end = s.rng.randint(-5, 4), s.rng.choice([-1, -2, 0, 1, 2, 3, 5, 99])
        stride = s.rng.choice([1, 1, 1, 1, 2, 3, -1, -2]) if kind == "range" else 1
        if kind in masks:
            masks[kind] |= 1 << i
            begin = s.rng.choice([0, -1, 1, s.indices([], 2, -1, tf.int32)])
        elif kind == "range" and s.chance(0.2):
            end = s.number(s.size())
        for side in ("begin", "end"):
            masks[side] |= (kind == "all" or (kind == "range" and s.chance(0.45))) << i
        bounds.append((begin, end, stride))
    lists = [list(column) for column in zip(*bounds, strict=True)]
    return lists, {f"{key}_mask": mask for key, mask in masks.items() if mask}


def strided_slice(s):
    x = s.pick(least=1)
    bounds, masks = slice_spec(s, x)
    part = s.add(raw("StridedSlice"), x, *bounds, **masks)
    if s.chance(0.15):
        s.add(raw("TensorStridedSliceUpdate"), x, *bounds, s.new(part.shape, x.dtype), **masks)


def plain_slice(s):
    x = s.pick(least=1)
    begins = [s.rng.choice([0, s.rng.randint(0, min(size))]) for size in x.shape]
    rests = [tuple(n - begin for n in size) for size, begin in zip(x.shape, begins, strict=True)]
    lengths = [s.rng.choice([-1, rest, s.rng.randint(0, min(rest))]) for rest in rests]
    s.add(tf.slice, x, [s.number(n) for n in begins], [s.number(n) for n in lengths])


def pad(s):
    x = s.pick(least=1)
    margins = [[s.rng.choice([0, 0, 0, 1, 2, 3]) for _ in range(2)] for _ in x.shape]
    margins[0][1] = s.number(margins[0][1])
    if s.chance(0.3):
        s.add(raw("PadV2"), x, margins, s.like([], x.dtype))
    else:
        s.add(tf.pad, x, margins, mode=s.rng.choice(["CONSTANT"] * 2 + ["REFLECT", "SYMMETRIC"]))


def join(s):
    x = s.pick(least=1)
    d, parts = s.axis(x.rank), [x]
    stacks = s.chance(0.25)
    for _ in range(s.rng.randint(1, 2)):
        shape = list(x.shape)
        shape[d] = shape[d] if stacks or s.chance(0.4) else s.size()
        parts.insert(s.rng.randint(0, len(parts)), s.like(shape, x.dtype))
    s.add(tf.stack if stacks else tf.concat, parts, axis=d)


def cut(s):
    x = s.pick(least=1)
    d = s.axis(x.rank)
    if is_fixed(x.shape[d]) and 0 < x.shape[d][0] < 4 and s.chance(0.5):
        s.add(tf.unstack, x, num=x.shape[d][0], axis=d)
    elif s.chance(0.4):
        s.add(tf.split, x, s.rng.randint(1, 3), axis=d)
    else:
        lengths = [s.number(s.rng.randint(0, min(x.shape[d]))), -1, *[0] * s.chance(0.2)]
        s.add(raw("SplitV"), x, s.rng.sample(lengths, len(lengths)), d, num_split=len(lengths))


def permute(s):
    x = s.pick(least=1)
    axes = [s.axis(x.rank) for _ in range(s.rng.randint(1, 2))]
    if s.chance(0.5):
        s.add(tf.reverse, x, axes)
    else:
        s.add(tf.roll, x, [s.number(s.rng.randint(-9, 9)) for _ in axes], axes)


def some_sizes(s):
    return [s.size() for _ in range(s.rng.choice([0, 1, 1, 1, 2]))]


def places(s, shape, bounds):
    """Indices as GatherNd takes them."""

    def draw(sizes, run):
        return s.generator.numbers.integers(0, [size[run] for size in bounds], sizes)

    return s.source([*shape, len(bounds)], s.rng.choice([tf.int32, tf.int64]), draw)


def gather(s):
    x = s.pick(least=1)
    d = s.rng.randrange(x.rank)
    batch = s.rng.randint(0, d) if s.chance(0.4) else 0
    if s.chance(0.25):
        s.add(tf.gather_nd, x, places(s, some_sizes(s), x.shape[: d + 1]))
        return
    ids = s.indices(x.shape[:batch] + some_sizes(s), x.shape[d])
    computed = s.recent(lambda value: value.dtype == tf.int64)
    if computed and batch == 0 and s.chance(0.5):
        ids = s.add(tf.math.floormod, computed, min(x.shape[d]))
    s.add(raw("GatherV2"), x, ids, d - x.rank * s.chance(0.3), batch_dims=batch)


def scatter(s):
    x = s.pick(is_number, 1)
    depth, shape = s.rng.randint(1, x.rank), some_sizes(s)
    if s.chance(0.4):
        bounds = [s.size() for _ in range(s.rng.randint(1, 2))]
        ids = s.add(tf.cast, places(s, x.shape[:depth], bounds), dtype=tf.int32)
        s.add(tf.scatter_nd, ids, x, s.numbers(bounds + x.shape[depth:]))
    else:
        op = "TensorScatter" + s.rng.choice(["Add", "Sub", "Max", "Min", "Update"])
        updates = s.like(shape + x.shape[depth:], x.dtype)
        s.add(raw(op), x, places(s, shape, x.shape[:depth]), updates)


def segments(s):
    s.require_finite_inputs()
    x = s.pick(is_number, 1)
    kind, count = s.rng.choice(["Sum", "Sum", "Max", "Min", "Prod", "Mean"]), s.size()
    if kind != "Mean" and s.chance(0.6):
        ids = s.indices(x.shape[: s.rng.randint(0, x.rank)], count, -1)
        s.add(raw(f"UnsortedSegment{kind}"), x, ids, s.number(count))
    else:
        draw = s.generator.numbers.integers
        ids = s.source(x.shape[:1], tf.int32, lambda shape, _: np.sort(draw(0, 5, shape)))
        s.add(raw(f"Segment{kind}"), x, ids)


def sized_by_values(s):
    x = s.pick(least=1)
    kind = s.rng.randrange(4)
    if kind == 0:
        s.add(tf.boolean_mask, x, s.like(x.shape[: s.rng.randint(1, x.rank)], tf.bool))
    elif kind == 1:
        s.add(tf.where, x)
    elif kind == 2:
        s.add(tf.unique, s.add(tf.reshape, x, [-1]))
    else:
        s.add(tf.dynamic_partition, x, s.indices(x.shape[:1], 2, dtype=tf.int32), 2)


MAKERS = {
    reshape: 6,
    change_rank: 1.5,
    transpose: 2,
    repeat: 1.5,
    from_sizes: 1.5,
    size_arithmetic: 1.5,
    strided_slice: 3,
    plain_slice: 1,
    pad: 1.5,
    join: 2,
    cut: 1.5,
    permute: 1,
    gather: 2.5,
    scatter: 1.5,
    segments: 1.5,
    sized_by_values: 1,
}
