"""Variables that hold no memory: each has only its initialiser, or a file with its value."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable

from graphshard.capture.value_file import ValueFile

# Smaller ones are ordinary variables, as Python often reads and changes them.
FEWEST_ELEMENTS = 64
CONSTANT_OPS = {"Const", "Fill", "Identity"}

LIVING: weakref.WeakValueDictionary[int, "HollowVariable"] = weakref.WeakValueDictionary()
THREAD = threading.local()


def traced(initializer: Callable[[], Any], dtype: Any) -> Any:
    function = tf.function(lambda: tf.convert_to_tensor(initializer(), dtype), autograph=False)
    return function.get_concrete_function()


class HollowVariable(UninitializedVariable):  # type: ignore[misc]
    """Eager reads and assignments work, with one variable's value in memory at a time."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # A concrete function or a ValueFile, until it has become an ordinary variable.
        self.source: Any = None
        LIVING[id(self.handle)] = self

    @property
    def is_hollow(self) -> bool:
        return self.source is not None

    @property
    def is_drawn(self) -> bool:
        """Whether its initialiser is more than constants."""
        return not isinstance(self.source, ValueFile) and any(
            op.type not in CONSTANT_OPS for op in self.source.graph.get_operations()
        )

    @property
    def is_filled_with_zeros(self) -> bool:
        if isinstance(self.source, ValueFile) or self.is_drawn:
            return False
        fills = [op for op in self.source.graph.get_operations() if op.type == "Fill"]
        return len(fills) == 1 and bool(tf.get_static_value(fills[0].inputs[1]) == 0)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_hollow_here():
            return super().assign(value, *args, **kwargs)
        array = np.asarray(tf.convert_to_tensor(value, self.dtype))
        self.shape.assert_is_compatible_with(array.shape)
        bits = array.reshape(-1).view(f"u{array.itemsize}")
        if bits.min() == bits.max():
            sizes, number = array.shape, array.flat[0]
            self.source = traced(lambda: tf.fill(sizes, number), self.dtype)
        else:
            self.source = ValueFile.of(array)
        return self

    def sparse_read(self, indices: Any, name: str | None = None) -> Any:
        if not self._is_hollow_here():
            return super().sparse_read(indices, name)
        return tf.gather(self._read_variable_op(), indices)

    def is_initialized(self, name: str | None = None) -> Any:
        """TensorFlow's checkpoints silently leave out a variable that is not."""
        return tf.constant(True) if self._is_hollow_here() else super().is_initialized(name)

    def _restore_from_tensors(self, restored: Any) -> Any:
        if not self._is_hollow_here():
            return super()._restore_from_tensors(restored)
        return self.assign(restored["VARIABLE_VALUE"])

    def fill(self) -> None:
        """Makes it an ordinary variable."""
        value, self.source = self._read_variable_op(), None
        self.assign(value)

    def _read_variable_op(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_hollow_here():
            return super()._read_variable_op(*args, **kwargs)
        if isinstance(self.source, ValueFile):
            return tf.constant(self.source.read())
        value = self.source()
        # Another run would draw other numbers.
        if any(op.op_def.is_stateful for op in self.source.graph.get_operations()):
            self.assign(value)
        return value

    def _is_hollow_here(self) -> bool:
        return self.is_hollow and bool(tf.executing_eagerly())


def create(next_creator: Callable[..., Any], **options: Any) -> Any:
    first, dtype = options.get("initial_value"), options.get("dtype")
    is_restored = hasattr(getattr(first, "func", first), "checkpoint_position")
    if first is None or is_restored or tf.is_symbolic_tensor(first):
        return next_creator(**options)
    with tf.init_scope():
        if not tf.executing_eagerly():
            return next_creator(**options)
        initializer = traced(first, dtype) if callable(first) else None
        if initializer is None or any(x.dtype == tf.resource for x in initializer.captured_inputs):
            first = options["initial_value"] = tf.convert_to_tensor(
                first() if initializer else first, dtype
            )
            initializer = None
        like = first if initializer is None else initializer.outputs[0]
        keeps_shape = options.get("shape") is None or tf.TensorShape(options["shape"]) == like.shape
        if (
            like.dtype.is_floating
            and keeps_shape
            and (like.shape.num_elements() or 0) >= FEWEST_ELEMENTS
        ):
            kept = ("trainable", "name", "constraint", "synchronization", "aggregation")
            variable = HollowVariable(
                shape=like.shape, dtype=like.dtype, **{key: options.get(key) for key in kept}
            )
            variable.source = initializer or first
            return variable if initializer else variable.assign(first)
    return next_creator(**options)


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Variables that are made within it hold no memory, and so a model of any size can be built.

    `shard` then takes the weights from `weights=`, or has the initialisers run on the shards.
    """
    before, THREAD.is_within = getattr(THREAD, "is_within", False), True
    try:
        with tf.variable_creator_scope(create):
            yield
    finally:
        THREAD.is_within = before


def hollow_among(handles: Any) -> list[HollowVariable]:
    """By the ids of their handles."""
    found = (LIVING.get(handle) for handle in handles)
    return [variable for variable in found if variable is not None and variable.is_hollow]


@contextlib.contextmanager
def like_their_model(used: Callable[[], Any]) -> Iterator[None]:
    """What a trace makes, such as an optimizer's slots, is hollow if anything it `used` was."""
    earlier = set(LIVING)
    if getattr(THREAD, "is_within", False) or not earlier:
        yield
        return
    handles = []
    try:
        with tf.variable_creator_scope(create):
            yield
        handles = used()
    finally:
        if not hollow_among(earlier.intersection(handles)):
            for variable in hollow_among(set(LIVING) - earlier):
                variable.fill()
