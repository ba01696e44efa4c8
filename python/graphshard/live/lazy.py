"""Lazy originals: any use of one first fetches what the shards have made of it.

Python reaches a variable through its handle, so each gets a class that watches that attribute. A
traced function has captured the handle, and is watched as it is called. A dataset reads it from
C++ at any time: `unwatched_among` finds those, which must be written back after each call.
"""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from graphshard.live.handles import held_by_datasets
from graphshard.live.originals import KNOWN, Original
from graphshard.live.replicas import bring_up_to_date
from graphshard.live.turns import had_to_wait_for, is_in_turn, turn

THREAD = threading.local()


class Traces:
    # How often code other than ours has put a lazy variable into a graph.
    count = 0


@contextlib.contextmanager
def only_naming() -> Iterator[None]:
    """For graphshard's own work on a model, which takes handles only to tell variables apart."""
    before, THREAD.is_naming = is_naming(), True
    try:
        yield
    finally:
        THREAD.is_naming = before


def is_naming() -> bool:
    return getattr(THREAD, "is_naming", False)


def stale_among(handles: Iterable[Any]) -> list[Original]:
    known = (KNOWN.get(id(handle)) for handle in handles)
    return [original for original in known if original and original.is_lazy and original.writer]


def fetch(handles: Iterable[Any]) -> None:
    if is_in_turn() or not tf.executing_eagerly() or not (stale := stale_among(handles)):
        return
    with turn():
        if len(stale) == 1 and (writer := stale[0].writer):
            stale = writer.home.read_with(writer)
        bring_up_to_date(stale)


@contextlib.contextmanager
def overwriting(handle: Any) -> Iterator[None]:
    """The shards' value is not needed, and so may also be lost."""
    with turn():
        original = KNOWN.get(id(handle))
        while original and original.writer and had_to_wait_for([original.writer.home.calls]):
            pass
        yield
        if original:
            original.look()
            original.take_back()
            original.version += 1


def handle_of(variable: Any) -> Any:
    """Fetches nothing."""
    return vars(variable)["_handle"]


@functools.cache
def lazy_class(base: Any) -> Any:
    class Lazy(base):  # type: ignore[misc]
        is_lazy = True

        @property
        def _handle(self) -> Any:
            if not tf.executing_eagerly():
                Traces.count += not is_naming()
            elif not is_naming() or tf.inside_function():
                fetch([handle_of(self)])
            return handle_of(self)

        @_handle.setter
        def _handle(self, handle: Any) -> None:
            self.__dict__["_handle"] = handle

        @property
        def device(self) -> Any:
            return handle_of(self).device

        def _read_variable_op(self, *args: Any, **kwargs: Any) -> Any:
            fetch([handle_of(self)])  # A hollow one is read without its handle.
            return super()._read_variable_op(*args, **kwargs)

        def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
            if is_in_turn() or not tf.executing_eagerly():
                return super().assign(value, *args, **kwargs)
            value = tf.convert_to_tensor(value, self.dtype)
            with overwriting(handle_of(self)):
                result = super().assign(value, *args, **kwargs)
            # TensorFlow's result stands for the variable, and would not be watched.
            return None if result is None else self

        def _restore_from_tensors(self, restored: Any) -> Any:
            if not tf.executing_eagerly():
                return super()._restore_from_tensors(restored)
            with overwriting(handle_of(self)):
                return super()._restore_from_tensors(restored)

    Lazy.__name__ = Lazy.__qualname__ = base.__name__
    return Lazy


@functools.cache
def watch_functions() -> None:
    """TensorFlow has no hook for the call of a function that was traced earlier."""
    plain = ConcreteFunction._call_flat

    @functools.wraps(plain)
    def call_flat(self: Any, tensor_inputs: Any, captured_inputs: Any, *rest: Any) -> Any:
        if tf.executing_eagerly():
            fetch([*tensor_inputs, *captured_inputs])
        elif not is_naming():
            known = (KNOWN.get(id(handle)) for handle in captured_inputs)
            Traces.count += any(original and original.is_lazy for original in known)
        return plain(self, tensor_inputs, captured_inputs, *rest)

    ConcreteFunction._call_flat = call_flat


def make_lazy(variables: Iterable[Any]) -> None:
    """A sharded model must know them. They stay lazy, which shows only while one does."""
    watch_functions()
    for variable in variables:
        if original := KNOWN.get(id(handle_of(variable))):
            original.is_lazy = True
        if not hasattr(variable, "is_lazy"):
            variable.__class__ = lazy_class(variable.__class__)


def unwatched_among(originals: Iterable[Original]) -> list[Original]:
    """Mutable tables, and variables that a dataset reads. It takes a search of the heap."""
    held = held_by_datasets()
    return [each for each in originals if not each.is_lazy or id(each.handle) in held]
