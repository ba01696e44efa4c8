"""The variables and tables that traced functions use, as one object for TensorFlow to save.

Saving the user's own model would trace all its other functions. So it is mirrored by bare objects,
which give its variables the same checkpoint keys.
"""

import collections
import contextlib
import gc
import itertools
import re
import sys
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable
from tensorflow.python.trackable.resource import CapturableResource

from graphshard.errors import ModelError
from graphshard.runtime.checkpoints import UNTRACKED_FOLDER

Trackable = tf.__internal__.tracking.Trackable
INVALID_IN_NAME = re.compile(r"^[^A-Za-z0-9.]|[^A-Za-z0-9_./-]")


def keras_variable_types() -> tuple[type, ...]:
    kind = getattr(sys.modules.get("keras"), "Variable", None)
    return (kind,) if isinstance(kind, type) else ()


def is_variable(value: object) -> bool:
    return isinstance(value, (tf.Variable, *keras_variable_types()))


def handles_of(concrete: Any) -> list[int]:
    """The ids of the handles of the variables and tables that a concrete function uses."""
    return [id(x) for x in concrete.captured_inputs if x.dtype == tf.resource]


def unique_names(names: Iterable[str]) -> list[str]:
    """Repeated names get _1, _2, ...; like TensorFlow, it ignores case."""
    names = list(names)
    reserved, taken, unique = {name.lower() for name in names}, set(), []
    repeats = collections.Counter[str]()
    for name in names:
        candidate = name
        while candidate.lower() in taken or (candidate != name and candidate.lower() in reserved):
            repeats[name] += 1
            candidate = f"{name}_{repeats[name]}"
        taken.add(candidate.lower())
        unique.append(candidate)
    return unique


def living_owners() -> dict[int, Any]:
    """Tables and variables by their handle's id, as nothing leads from a handle to its owner."""
    keras_types, objects = keras_variable_types(), gc.get_objects()
    kinds = (CapturableResource, BaseResourceVariable, *keras_types)
    # The base class itself is that of the variables which `renamed` makes.
    wanted = {k for k in set(map(type, objects)) if issubclass(k, kinds)} - {BaseResourceVariable}
    owners = {}
    for owner in (o for o in objects if type(o) in wanted):
        if isinstance(owner, CapturableResource):
            owners[id(getattr(owner, "_resource_handle_value", None))] = owner
        elif not isinstance(owner, keras_types):
            # An assignment's result is a variable too, and shares the handle.
            if not hasattr(owner, "_parent_op"):
                owners.setdefault(id(getattr(owner, "_handle", None)), owner)
        elif isinstance(value := getattr(owner, "_value", None), BaseResourceVariable):
            owners[id(value.handle)] = owner
    return owners


def known_name(variable: Any, attribute_path: str) -> str:
    """A Keras 3 variable's path, another's name, or for one without a name its attributes."""
    name = str(getattr(variable, "path", None) or variable.name.removesuffix(":0"))
    return attribute_path if attribute_path and name.rpartition("/")[2] == "Variable" else name


def plain_of(variable: Any) -> Any:
    """TensorFlow's variable within Keras's."""
    plain = getattr(variable, "_value", variable)
    return getattr(plain, "_variable", plain)  # Within Keras 2's mixed precision.


def renamed(variable: Any, name: str) -> Any:
    """A plain variable of another name that shares the storage of `variable`."""
    if not isinstance(plain := plain_of(variable), BaseResourceVariable):
        raise ModelError(
            f"the variable '{name}' is a {type(plain).__name__}: make the model outside any "
            "distribution strategy"
        )
    return BaseResourceVariable(
        trainable=plain.trainable,
        shape=plain.shape,
        dtype=plain.dtype,
        handle=plain.handle,
        name=name,
        handle_name=name,
        unique_id=name,
    )


class OptimizerMirror(Trackable):  # type: ignore[misc, valid-type]
    """An optimizer of the older kind, whose slots a checkpoint files under their weights."""

    def __init__(self) -> None:
        self.slots: dict[tuple[int, str], Any] = {}

    def get_slot_names(self) -> list[str]:
        return sorted({name for _, name in self.slots})

    def get_slot(self, variable: Any, name: str) -> Any:
        return self.slots.get((id(variable), name))

    def _create_or_restore_slot_variable(self, variable: Any, slot_name: str, **_: Any) -> Any:
        return self.get_slot(variable, slot_name)


class State:
    def __init__(self, owner: Any, concrete_functions: Iterable[Any]) -> None:
        self.root, self._model = Trackable(), owner
        # By the id of the handle: the user's variable or table, and a variable's known name.
        self._owners: dict[int, Any] = {}
        self._names: dict[int, str] = {}
        # What each mirror tracks: under a name, or as a slot of a weight.
        self._edges: list[tuple[Any, str, int]] = []
        self._slots: list[tuple[OptimizerMirror, int, str, int]] = []
        # By the same id: a variable's name in the saved model, and what is saved for it.
        self._unique: dict[int, str] = {}
        self._saved: dict[int, Any] = {}
        self._untracked: list[int] = []
        used = dict.fromkeys(h for function in concrete_functions for h in handles_of(function))
        if owner is not None:
            self._mirror(owner, used)
        self.include(used)
        for parent, name, handle in self._edges:
            parent._track_trackable(self._saved[handle], name)
        for mirror, weight, name, handle in self._slots:
            mirror.slots[id(self._saved[weight]), name] = self._saved[handle]

    @property
    def variable_names(self) -> dict[str, str]:
        """For each variable's name in the saved model, the one that its user knows."""
        return {name: self._names[handle] for handle, name in self._unique.items()}

    @property
    def variables(self) -> dict[str, Any]:
        """By their names in the saved model. They share the storage of the user's own."""
        return {name: self._saved[handle] for handle, name in self._unique.items()}

    @property
    def own_variables(self) -> list[Any]:
        """The user's, without Keras's wrappers."""
        return [plain_of(self._owners[handle]) for handle in self._unique]

    @property
    def resources(self) -> list[Any]:
        """Those that are no variables, such as tables."""
        return [owner for handle, owner in self._owners.items() if handle not in self._names]

    @property
    def untracked(self) -> set[int]:
        """The ids of the handles that the model's own checkpoints lack."""
        return set(self._untracked)

    def include(self, handles: Iterable[int]) -> None:
        """Adds what the model does not track. Names that were given before stay."""
        if loose := [handle for handle in handles if handle not in self._owners]:
            self._adopt(loose)
        new = [handle for handle in self._names if handle not in self._unique]
        valid = [INVALID_IN_NAME.sub(".", self._names[handle]) for handle in new]
        unique = unique_names([*self._unique.values(), *valid])[len(self._unique) :]
        for handle, name in zip(new, unique, strict=True):
            self._unique[handle], self._saved[handle] = name, renamed(self._owners[handle], name)
        self._saved = self._owners | self._saved
        if loose and not self._untracked:
            self._folder = self.root._track_trackable(Trackable(), UNTRACKED_FOLDER)
        for handle in loose:
            name = self._unique.get(handle, f"table {len(self._untracked)}")
            self._folder._track_trackable(self._saved[handle], name)
            self._untracked.append(handle)

    def _add(self, handle: int, owner: Any, attribute_path: str = "") -> None:
        self._owners.setdefault(handle, owner)
        if is_variable(owner):
            self._names.setdefault(handle, known_name(owner, attribute_path))

    def _mirror(self, owner: Any, used: Iterable[int]) -> None:
        children_of = tf.train.TrackableView.children
        if isinstance(owner, tf.train.Checkpoint):
            # Checkpoint(model) files the model at the top, and all else that it has beside it.
            view = owner._saver._graph_view
            owner, children_of = view.root, view.children
        # The originals stay in the list, so that no id is used again.
        queue, mirrors = [(owner, "")], {id(owner): self.root}
        for original, path in queue:
            parent = mirrors[id(original)]
            for name, child in children_of(original).items():
                if is_variable(child):
                    self._add(id(child.handle), child, path + name)
                    self._edges.append((parent, name, id(child.handle)))
                elif isinstance(child, CapturableResource):
                    if (handle := id(child.resource_handle)) in used:
                        self._add(handle, child)
                        self._edges.append((parent, name, handle))
                elif original is not owner or name != "signatures":
                    if id(child) not in mirrors:
                        has_slots = "get_slot_names" in dir(child)
                        mirrors[id(child)] = OptimizerMirror() if has_slots else Trackable()
                        queue.append((child, f"{path}{name}/"))
                    parent._track_trackable(mirrors[id(child)], name)

        for original, _ in queue:
            if isinstance(mirror := mirrors[id(original)], OptimizerMirror):
                self._mirror_slots(original, mirror)

    def _mirror_slots(self, optimizer: Any, mirror: OptimizerMirror) -> None:
        weights = [(handle, self._owners[handle]) for handle in self._names]
        for name, (handle, weight) in itertools.product(optimizer.get_slot_names(), weights):
            with contextlib.suppress(AttributeError, KeyError):
                if (slot := optimizer.get_slot(weight, name)) is not None:
                    self._add(id(slot.handle), slot)
                    self._slots.append((mirror, handle, name, id(slot.handle)))

    def _adopt(self, handles: Collection[int]) -> None:
        # These are most of what Keras leaves out of a checkpoint, and spare a search of the heap.
        listed = getattr(self._model, "metrics_variables", ()) if keras_variable_types() else ()
        owners = {id(each.handle): each for each in listed}
        if not owners.keys() >= set(handles):
            owners = living_owners()
        for handle in handles:
            if handle not in owners:
                raise ModelError(
                    "the function uses a resource that cannot be saved, such as an iterator or a "
                    "summary writer: pass what it gives as an argument, or return what it takes"
                )
            self._add(handle, owners[handle])
