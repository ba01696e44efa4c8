"""The runner for a StableHLO folder."""

import json
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from graphshard import _core
from graphshard.errors import CallError, ModelError, UsageError
from graphshard.runtime.runner import Convention
from graphshard.xla.inputs import KeyedConvention, arrays_for
from graphshard.xla.manifest import Manifest, Module, Shape
from graphshard.xla.modules import Compiled, by_key
from graphshard.xla.shards import dtype_of, mesh_of
from graphshard.xla.state import State


def placed(value: Any, sharding: Any) -> Any:
    if isinstance(value, jax.Array) and not (
        value.is_fully_addressable and jax.process_count() > 1
    ):
        return jax.device_put(value, sharding)
    if jax.process_count() == 1:
        return value
    return jax.make_array_from_callback(value.shape, sharding, np.asarray(value).__getitem__)


class JaxRunner:
    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = Manifest(folder)
        self.mesh = mesh_of(manifest.mesh)
        self._compiled: dict[tuple[str, tuple[Shape, ...]], Compiled] = {}
        # A call gives its variables' buffers away, so none other may start from them.
        self._lock = threading.RLock()
        with jax.enable_x64(True):
            self._state: State | None = State(manifest, self.mesh)
            if manifest.checkpoint:
                self._state.restore(manifest.checkpoint)
            if manifest.initializer:
                self._run(self._compile(manifest.initializer), [])
                if manifest.is_saved_later:
                    self._state.restore(manifest.checkpoint)

    @property
    def has_saver(self) -> bool:
        return bool(self.manifest.stored)

    @property
    def state(self) -> State:
        if self._state is None:
            raise UsageError("the sharded model is closed")
        return self._state

    def read_conventions(self) -> Mapping[str, Convention]:
        return {key: KeyedConvention(each) for key, each in self.manifest.signatures.items()}

    def call(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        signature = self.manifest.signatures[key]
        with jax.enable_x64(True):
            arrays = arrays_for(signature, inputs)
            outputs = self._run(self.compiled_for(key, tuple(x.shape for x in arrays)), arrays)
        return {
            name: x for name, x in zip(signature.outputs, outputs, strict=True) if name is not None
        }

    def run(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: np.array(value) for name, value in self.call(key, inputs).items()}

    def save(self, prefix: str, files: int | None = None) -> None:
        with self._lock, jax.enable_x64(True):
            self.state.save(prefix, files or jax.process_count())

    def restore(self, prefix: str) -> None:
        with self._lock, jax.enable_x64(True):
            self.state.restore(prefix)

    def close(self) -> None:
        with self._lock:
            self._state = None
            self._compiled.clear()

    def compiled_for(self, key: str, shapes: tuple[Shape, ...]) -> Compiled:
        with self._lock:
            if (key, shapes) not in self._compiled:
                module = self.manifest.signatures[key].modules.get(shapes)
                self._compiled[key, shapes] = self._compile(
                    module or self._specialized(key, shapes)
                )
            return self._compiled[key, shapes]

    def export(self, key: str, shapes: tuple[Shape, ...], platforms: Sequence[str] | None) -> Any:
        with self._lock, jax.enable_x64(True):
            compiled = self.compiled_for(key, shapes)
            inputs = [
                jax.ShapeDtypeStruct(shape, dtype_of(port.dtype))
                for shape, port in zip(shapes, compiled.inputs, strict=True)
            ]
            state = [list(map(self.state.of, ports)) for ports in (compiled.read, compiled.written)]
            exported = jax.export.export(compiled.function, platforms=platforms)(inputs, *state)
            return exported, *jax.tree.map(jax.numpy.copy, state)

    def _specialized(self, key: str, shapes: tuple[Shape, ...]) -> Module:
        if not (program := self.manifest.program):
            raise ModelError(f"{self.manifest.folder}: it has no module for '{key}'")
        entry = self.manifest.signatures[key].entry
        fields = json.loads(_core.specialize(str(program), entry, shapes))
        if "failure" in fields:
            raise CallError(fields["failure"])
        return self.manifest.module_from(fields)

    def _compile(self, module: Module) -> Compiled:
        return Compiled(module, self.mesh, self.state.shards)

    def _run(self, compiled: Compiled, arrays: Sequence[Any]) -> Any:
        inputs = list(map(placed, arrays, compiled.input_shardings))
        with self._lock:
            state = self.state
            read, written = (
                list(map(state.of, ports)) for ports in (compiled.read, compiled.written)
            )
            outputs, written, failure = compiled.function(inputs, read, written)
            state.arrays |= by_key(compiled.written, written)
        if failure is not None and (check := int(failure)) < len(compiled.checks):
            raise CallError(compiled.checks[check])
        return outputs
