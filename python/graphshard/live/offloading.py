"""While a model is sharded over GPUs, the original's variables wait in the host's memory."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import EagerTensor

from graphshard.capture.hollow import hollow_among
from graphshard.live import handles
from graphshard.live.originals import moving
from graphshard.live.turns import turn

# Smaller ones are not worth a move.
FEWEST_ELEMENTS = 256


@dataclasses.dataclass(eq=False)
class Offloaded:
    handle: Any
    dtype: Any
    shape: Any
    # The resource that the variable is not in: its own on the GPU, until it has gone back.
    spare: Any
    users: int = 0

    def move(self) -> None:
        with moving(self.handle):
            handles.move(self.handle, self.spare, self.dtype)


# By the id of the handle.
OFFLOADED: dict[int, Offloaded] = {}


def is_large(variable: Any) -> bool:
    return bool((variable.shape.num_elements() or 0) >= FEWEST_ELEMENTS)


class Offload:
    """The variables that one sharded model keeps off the GPUs."""

    def __init__(self, is_for_gpus: bool) -> None:
        self._is_on = bool(
            is_for_gpus and tf.config.list_logical_devices("GPU") and handles.pointer_reader()
        )
        self._own: dict[int, Offloaded] = {}

    def add(self, variables: Iterable[Any]) -> None:
        if not self._is_on:
            return
        with turn():
            pinned = handles.held_by_datasets()
            for variable in variables:
                if known := OFFLOADED.get(id(variable.handle)):
                    self._hold(known)
                elif id(variable.handle) not in pinned and not hollow_among([id(variable.handle)]):
                    self._take_off_gpu(variable)

    @contextlib.contextmanager
    def of_new_variables(self) -> Iterator[None]:
        """Those that are made within begin on the host, as one GPU may have no room for all."""
        with tf.variable_creator_scope(self._create) if self._is_on else contextlib.nullcontext():
            yield

    def end(self) -> None:
        """What no other sharded model uses goes back to its GPU: all of it, or none."""
        with turn():
            own, self._own = self._own.values(), {}
            for each in own:
                each.users -= 1
            unused = [OFFLOADED.pop(id(each.handle)) for each in own if not each.users]
            pinned, moved = handles.held_by_datasets() if unused else set(), []
            try:
                for each in [each for each in unused if id(each.handle) not in pinned]:
                    each.move()
                    moved.append(each)
            except (tf.errors.ResourceExhaustedError, tf.errors.InternalError):
                for each in moved:
                    each.move()
                warnings.warn("the original stays on the host: its GPU is too full", stacklevel=1)

    def _take_off_gpu(self, variable: Any) -> None:
        if handles.is_on_gpu(variable.handle) and is_large(variable):
            with tf.device(handles.HOST):
                spare = handles.new_handle(variable)
            new = Offloaded(variable.handle, variable.dtype, variable.shape, spare)
            new.move()
            self._hold(new)

    def _hold(self, offloaded: Offloaded) -> None:
        key = id(offloaded.handle)
        offloaded.users += key not in self._own
        OFFLOADED[key] = self._own[key] = offloaded

    def _create(self, create: Callable[..., Any], **arguments: Any) -> Any:
        with tf.device(handles.HOST):
            variable = create(**arguments)
        with tf.init_scope(), turn():
            if not isinstance(getattr(variable, "_handle", None), EagerTensor):
                return variable
            # Within a tf.function, the scope above places only the work on its first value.
            if handles.is_on_gpu(variable.handle):
                self._take_off_gpu(variable)
            elif (home := self._home_of(variable)) is not None:
                new = Offloaded(variable.handle, variable.dtype, variable.shape, home)
                self._hold(new) if is_large(variable) else new.move()
        return variable

    def _home_of(self, variable: Any) -> Any:
        """A resource on the GPU where the variable would have been made, if any."""
        if handles.is_on_gpu(home := handles.new_handle(variable)):
            return home
        # An older optimizer makes a slot beside its weight, and needs it there later too.
        for weight in () if variable.trainable else self._own.values():
            if weight.shape == variable.shape:
                with tf.device(weight.spare.device):
                    return handles.new_handle(variable)
        return None
