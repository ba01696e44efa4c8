"""The user's own variables and tables, and how their changes are seen.

TensorFlow writes a variable in place only while nothing else holds its buffer. So while a read
of it is held, which costs no memory, any change moves it to another address.
"""

import abc
import collections
import contextlib
import copy
import ctypes
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from graphshard.capture.hollow import HollowVariable, hollow_among
from graphshard.devices import all_nodes
from graphshard.errors import ModelError
from graphshard.runtime.places import Place, Places, Value
from graphshard.runtime.steps import as_array

ADDRESSABLE_TYPES = {
    *(tf.bool, tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128),
    *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
}
capsule_pointer = ctypes.PYFUNCTYPE(
    ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))


def address_of(tensor: Any) -> int | None:
    """On any device. It is the first field of DLPack's struct."""
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return capsule_pointer(capsule, b"dltensor")[0]  # type: ignore[no-any-return]


def are_equal(first: Value, second: Value) -> bool:
    """Bit for bit, so that NaN equals itself."""

    def bits(array: Any) -> Any:
        return array if array.dtype == object else np.ravel(array).view(np.uint8)

    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and np.array_equal(bits(a), bits(b)) for a, b in pairs)


class Original(abc.ABC):
    """One for each variable or table, however many sharded models use it."""

    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.handle = name, handle
        # Counts its changes.
        self.version = 0
        # The replica that may have a newer value.
        self.writer: Any = None
        self.is_in_checkpoints = True
        # Whether any use of it first fetches the writer's value: see lazy.py.
        self.is_lazy = False
        self._lent: Any = None

    @abc.abstractmethod
    def place_in(self, places: Places, name: str) -> Place | None: ...

    @abc.abstractmethod
    def look(self) -> None:
        """Counts a change that the user has made since the last look."""

    @abc.abstractmethod
    def value(self) -> Value:
        """As of the last look."""

    @abc.abstractmethod
    def store(self, value: Value) -> None: ...

    @abc.abstractmethod
    def lend(self, writer: Any) -> None:
        """From now, that replica may change the value."""

    @abc.abstractmethod
    def lent_value(self) -> Value: ...

    def take_back(self) -> None:
        self.writer = self._lent = None

    def is_same(self, first: Value, second: Value) -> bool:
        return are_equal(first, second)

    def has(self, value: Value) -> bool:
        return self.is_same(value, self.value())

    @property
    def size(self) -> int:
        """In bytes, where that is known."""
        return 0

    @property
    def is_trainable(self) -> bool:
        return False


class Variable(Original):
    # Counts the times that any of them has gone to another device.
    moves = 0

    def __init__(self, name: str, variable: Any) -> None:
        super().__init__(name, variable.handle)
        self.variable = variable
        # The others are compared by value.
        self.is_addressable = (
            variable.dtype in ADDRESSABLE_TYPES and variable.shape.is_fully_defined()
        )
        self._hold()

    @property
    def size(self) -> int:
        return int(self._held.shape.num_elements() * self._held.dtype.size)

    @property
    def is_trainable(self) -> bool:
        return bool(self.variable.trainable)

    def place_in(self, places: Places, name: str) -> Place:
        return places.of_variable(name, self.variable)

    def look(self) -> None:
        before, read = self._held, self._read()
        if self.is_addressable and address_of(read) == self.address:
            return
        # A sparse access moves it too, even one that only reads, and has later reads copy it. Any
        # other move is an assignment, which counts even if it gives the same value.
        is_assigned = self.is_addressable and address_of(read) == address_of(self._read())
        del read
        self._hold()
        if is_assigned or not are_equal((as_array(before),), self.value()):
            self.version += 1

    def value(self) -> Value:
        return (as_array(self._held),)

    def store(self, value: Value) -> None:
        with tf.device(self.handle.device):
            self._assign(tf.constant(value[0], self.variable.dtype))

    def lend(self, writer: Any) -> None:
        # Assigning it the buffer that it has would not show, and the user may hold that one: as a
        # read to roll back to, or as the 0.0 that TensorFlow keeps and gives out again.
        self.look()
        if self.is_addressable:
            with tf.device(self.handle.device):
                self._assign(tf.raw_ops.DeepCopy(x=self._held))
        self.writer, self._lent = writer, self._held

    def lent_value(self) -> Value:
        return (as_array(self._lent),)

    def follow(self) -> None:
        """After it has gone to another device, which is no change of its value."""
        was_lent = self._lent is self._held
        self._hold()
        if was_lent:
            self._lent = self._held
        Variable.moves += 1

    def _read(self) -> Any:
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.variable.dtype)

    def _assign(self, tensor: Any) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=tensor)
        self._hold()

    def _hold(self) -> None:
        tf.raw_ops.DisableCopyOnRead(resource=self.handle)
        self._held = self._read()
        self.address = address_of(self._held) if self.is_addressable else None


class Hollow(Original):
    """Its value is an initialiser or a file. It is always lazy, so both sides never change."""

    def __init__(self, name: str, variable: Any, hollow: HollowVariable) -> None:
        super().__init__(name, variable.handle)
        self._variable, self._hollow, self._source = variable, hollow, hollow.source

    @property
    def size(self) -> int:
        return int(self._variable.shape.num_elements() * self._variable.dtype.size)

    @property
    def is_trainable(self) -> bool:
        return bool(self._variable.trainable)

    @property
    def is_drawn(self) -> bool:
        return self._hollow.is_drawn

    def place_in(self, places: Places, name: str) -> Place:
        return places.of_variable(name, self._variable)

    def look(self) -> None:
        self.version += self._source is not self._hollow.source
        self._source = self._hollow.source

    def value(self) -> Value:
        value = as_array(self._hollow.read_value())
        self._source = self._hollow.source  # Drawing may fix the value, which is no change.
        return (value,)

    def has(self, value: Value) -> bool:
        """To know would cost as much as to store it."""
        return False

    def store(self, value: Value) -> None:
        self._hollow.assign(value[0])
        self._source = self._hollow.source

    def lend(self, writer: Any) -> None:
        self.look()
        self.writer = writer

    def lent_value(self) -> Value:
        return self.value()


class Table(Original):
    """A mutable table shows no sign of a change, so each look compares all of it."""

    def __init__(self, table: Any, node: Any) -> None:
        super().__init__(node.attr["shared_name"].s.decode(), table.resource_handle)
        self._types = [tf.as_dtype(node.attr[key].type) for key in ("key_dtype", "value_dtype")]
        # A dense table is made with two keys. One that was loaded exists already, from its saver.
        nothing = tf.zeros([], self._types[0])
        keys = [getattr(table, name, nothing) for name in ("_empty_key", "_deleted_key")]
        self._operands = [np.asarray(key) for key in keys] if "Dense" in node.op else []
        self.is_in_checkpoints = getattr(table, "_checkpoint", True)
        self._held = self._read()

    def place_in(self, places: Places, name: str) -> Place | None:
        return places.of_table(name, self._operands)

    def look(self) -> None:
        if not are_equal(value := self._read(), self._held):
            self._held = value
            self.version += 1

    def value(self) -> Value:
        return self._held

    def store(self, value: Value) -> None:
        keys, values = map(tf.constant, value, self._types)
        tf.raw_ops.LookupTableImportV2(table_handle=self.handle, keys=keys, values=values)
        self._held = self._read()

    def lend(self, writer: Any) -> None:
        self.writer, self._lent = writer, self._held

    def lent_value(self) -> Value:
        return self._lent  # type: ignore[no-any-return]

    def is_same(self, first: Value, second: Value) -> bool:
        def by_key(value: Value) -> Value:
            order = np.argsort(value[0]) if value[0].ndim == 1 else ...
            return tuple(array[order] for array in value)

        return are_equal(by_key(first), by_key(second))

    def _read(self) -> Value:
        keys, values = self._types
        parts = tf.raw_ops.LookupTableExportV2(table_handle=self.handle, Tkeys=keys, Tvalues=values)
        return tuple(map(as_array, parts))


# By the id of the handle, which each keeps alive.
KNOWN: weakref.WeakValueDictionary[int, Original] = weakref.WeakValueDictionary()


def original_of_variable(name: str, variable: Any) -> Original:
    if known := KNOWN.get(key := id(variable.handle)):
        return known
    hollow = hollow_among([key])
    new = Hollow(name, variable, hollow[0]) if hollow else Variable(name, variable)
    return KNOWN.setdefault(key, new)


@contextlib.contextmanager
def moving(handle: Any) -> Iterator[None]:
    """Within a turn, around the move of a variable to another device."""
    if isinstance(known := KNOWN.get(id(handle)), Variable):
        known.look()
    yield
    if isinstance(known, Variable):
        known.follow()


def original_of_resource(resource: Any) -> Original | None:
    """None unless it is a mutable table."""
    if known := KNOWN.get(key := id(resource.resource_handle)):
        return known
    # This is how saving learns the op, and the one way that serves for a loaded table too.
    create = tf.function(lambda: copy.copy(resource)._create_resource(), autograph=False)
    graph = create.get_concrete_function().graph.as_graph_def()
    for node in all_nodes(graph):
        if node.op.startswith("AnonymousMutable"):
            raise ModelError(
                "a mutable table with experimental_is_anonymous=True would be empty in each call "
                "of the sharded model; make it without"
            )
        if node.op.startswith("Mutable"):
            return KNOWN.setdefault(key, Table(resource, node))
    return None


class Watch:
    """Looks at many originals, with one op for all the variables of a device."""

    def __init__(self, originals: Iterable[Original]) -> None:
        self._all = list(originals)
        self._group()

    def _group(self) -> None:
        self._moves = Variable.moves
        by_device, self._others = collections.defaultdict(list), []
        for original in self._all:
            if isinstance(original, Variable) and original.is_addressable:
                by_device[original.handle.device].append(original)
            else:
                self._others.append(original)
        self._groups = [
            (
                group,
                [each.handle for each in group],
                ("N", len(group), "dtypes", [v.variable.dtype.as_datatype_enum for v in group]),
            )
            for group in by_device.values()
        ]

    def look(self) -> None:
        if self._moves != Variable.moves:
            self._group()
        for group, handles, attrs in self._groups:
            reads = execute.execute(
                "_ReadVariablesOp", len(group), handles, attrs, context.context()
            )
            for variable, read in zip(group, reads, strict=True):
                if address_of(read) != variable.address:
                    variable.look()
        for original in self._others:
            original.look()
