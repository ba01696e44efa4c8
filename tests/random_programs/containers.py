"""Lists, arrays and optionals from loops and branches, and ops that run on one device."""

import numpy as np
import tensorflow as tf
from op_cases.language import raw
from tensorflow.python.ops import script_ops

from .control import grown, open_scope, shaped_as, successor
from .program import Block, feature
from .scope import is_float


class Array:
    """TensorArrayV3 and its kin in TF1's control flow, and a list in TF2's."""

    def __init__(self, example, count):
        self.example, self.count = example, count

    def new(self):
        return tf.TensorArray(self.example.dtype, self.count, infer_shape=False)

    def put(self, array, i, x):
        return array.write(i, x)

    def last(self, array):
        return array.read(self.count - 1)

    def stack(self, array):
        return array.stack()


class List(Array):
    def new(self):
        return raw("EmptyTensorList")(tf.shape(self.example), -1, element_dtype=self.example.dtype)

    def put(self, handle, i, x):
        return raw("TensorListPushBack")(handle, x)

    def last(self, handle):
        return raw("TensorListPopBack")(handle, -1, element_dtype=self.example.dtype)[1]

    def stack(self, handle):
        return raw("TensorListStack")(handle, -1, element_dtype=self.example.dtype)


class Optional(Array):
    def new(self):
        return raw("OptionalNone")()

    def put(self, handle, i, x):
        return raw("OptionalFromValue")(x)

    def last(self, handle):
        types, shapes = [self.example.dtype], [self.example.shape]
        return raw("OptionalGetValue")(handle, output_types=types, output_shapes=shapes)[0]

    def stack(self, handle):
        return self.last(handle)[None]


CONTAINERS = {"array": Array, "list": List, "optional": Optional}
# Ways for a container itself to pass through ops that do not know what it holds.
DETOURS = {
    None: lambda handle: handle,
    "stacked": lambda handle: tf.stack([handle, handle])[1],
    "dataset": lambda handle: tf.data.Dataset.from_tensors(handle).get_single_element(),
}


@feature("container")
def from_loop(body, initial, count, kind, detour, take):
    container = CONTAINERS[kind](initial, count)

    def iteration(i, x, held):
        y = shaped_as(x, body(x)[0])
        with tf.control_dependencies([y]):
            following = i + 1
        return following, y, container.put(held, i, y)

    carried = (tf.constant(0), initial, container.new())
    held = tf.while_loop(lambda i, *_: i < count, iteration, carried)[2]
    return getattr(container, take)(DETOURS[detour](held))


@feature("container")
def from_branch(condition, body, x, kind, detour, take):
    container = CONTAINERS[kind](x, 1)
    empty = container.new()
    held = tf.cond(
        condition,
        lambda: container.put(empty, 0, shaped_as(x, body(x)[0])),
        lambda: container.put(empty, 0, x),
    )
    return getattr(container, take)(DETOURS[detour](held))


def collect(s, least=1, most=3):
    x = s.pick(is_float, least, most)
    inner, (parameter,) = open_scope(s, [x])
    result = successor(inner, parameter, grown(inner, 2))
    body = Block([parameter], inner.steps, [result])
    kind = s.rng.choice(list(CONTAINERS))
    has_detour = kind != "array" and not s.generator.are_replicas and s.chance(0.3)
    attrs = {"kind": kind, "detour": s.rng.choice(list(DETOURS)) if has_detour else None}
    attrs["take"] = s.rng.choice(["last", "stack"])
    if s.chance(0.6):
        return s.add(from_loop, body, x, count=s.rng.randint(1, 3), **attrs)
    return s.add(from_branch, s.source([], tf.bool), body, x, **attrs)


def random_classes(logits):
    return raw("Multinomial")(logits, 2, seed=1, seed2=2)


def random_order(x):
    return raw("RandomShuffle")(x, seed=3, seed2=4)


def random_noise(x):
    return x + raw("RandomUniform")(tf.shape(x), dtype=x.dtype, seed=5, seed2=6)


def upside_down(x):
    return np.flip(x).copy()


# A graph's own functions go when the graph does, and the output outlives that.
UPSIDE_DOWN = script_ops._py_funcs.insert(upside_down)


def in_python(x):
    (y,) = tf.raw_ops.PyFunc(input=[x], token=UPSIDE_DOWN, Tout=[x.dtype])
    return shaped_as(x, y)


def through_dataset(x):
    return tf.data.Dataset.from_tensor_slices(x).skip(1).batch(99).get_single_element()


def serialized(x):
    return shaped_as(x, tf.io.parse_tensor(tf.io.serialize_tensor(x), x.dtype))


def on_one_device(s, x=None):
    """An op that has no rule, or that must run only once."""
    x = x or s.pick(is_float, 1)
    others = [random_order, in_python, through_dataset, serialized]
    function = s.rng.choice([random_classes] * 3 + others)
    if function is random_classes:
        s.require_finite_inputs()
        while x.rank > 2:
            x = s.add(tf.gather, x, 0)
    s.add(function, x)


def collect_for_one_device(s):
    on_one_device(s, collect(s, 2, 2))


def add_noise(s):
    s.add(random_noise, s.pick(is_float))


MAKERS = {collect: 0.5, on_one_device: 0.7, add_noise: 1}
