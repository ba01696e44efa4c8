"""A sharded model, ready to be called."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from graphshard.errors import UsageError
from graphshard.native import (
    Names,
    PathLike,
    Scratch,
    convert,
    destination_of,
    inspection_of,
    source_of,
)
from graphshard.progress import Progress
from graphshard.summaries import Summary

if TYPE_CHECKING:
    from graphshard.capture.export import Export
    from graphshard.runtime.base import Runtime
    from graphshard.runtime.conventions import Convention

DEFAULT_KEY = "serving_default"


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a model was made from, and how that was read."""

    path: Path
    checkpoint: PathLike | None = None
    tags: Names = ()
    function: str = ""
    entries: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    export: "Export | None" = None


@dataclasses.dataclass(frozen=True)
class Running:
    runtime: "Runtime"
    conventions: Mapping[str, "Convention"]


def identity_of(path: Path | None) -> tuple[int, int] | None:
    """Changes when the model in that folder is replaced."""
    if path is None or not (file := path / "saved_model.pb").exists():
        return None
    return file.stat().st_ino, file.stat().st_mtime_ns


class ShardedModel:
    """What `shard`, `lower` and `load` return. Call it as you would the original.

    It has variables of its own, which start from the original's values. TensorFlow loads it on the
    first call. Many threads may call it at once.
    """

    def __init__(
        self,
        path: Path | None,
        plan: Summary | None = None,
        origin: Origin | None = None,
        scratch: Scratch | None = None,
        cluster_file: str = "",
        tags: Names = (),
    ) -> None:
        self._path, self._plan, self.origin = path, plan, origin
        self._scratch, self._cluster_file, self._tags = scratch, cluster_file, tags
        self._identity = identity_of(path)
        self._running: Running | None = None
        self._is_closed = False
        self._lock = threading.RLock()

    @property
    def plan(self) -> Summary:
        """How the model is split: a `Plan`, or after `lower` its summary."""
        if self._plan is None:
            raise AttributeError("a loaded model has no plan; shard(..., report=FILE) keeps one")
        return self._plan

    @property
    def path(self) -> Path:
        """Where it was written, with the variables' first values."""
        if self._is_closed:
            raise UsageError("the sharded model is closed")
        if self._path is None:
            raise UsageError("a dry run makes only the plan")
        if identity_of(self._path) != self._identity:
            raise UsageError(f"{self._path} was replaced or removed after this model was made")
        return self._path

    @property
    def signatures(self) -> Mapping[str, Callable[..., Any]]:
        """Each function of the model, by key. They share its variables."""
        return MappingProxyType({key: functools.partial(self._call, key) for key in self._keys})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        keys = self._keys
        if DEFAULT_KEY not in keys and len(keys) != 1:
            raise UsageError(
                f"call one of .signatures: {', '.join(keys)}"
                if keys
                else "the model has no signature; name its tensors with feeds= and fetches="
            )
        return self._call(DEFAULT_KEY if DEFAULT_KEY in keys else keys[0], *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("_") and self._path and not self._is_closed and name in self._keys:
            return self.signatures[name]
        return object.__getattribute__(self, name)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else ", ".join(self._keys) if self._path else "dry run"
        return f"<graphshard.ShardedModel: {state}>"

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Writes the sharded model with its variables' present values."""
        if self.origin and self.origin.path.resolve().is_relative_to(Path(path).resolve()):
            raise UsageError(f"{os.fspath(path)} holds the original, which is never replaced")
        with Scratch() as scratch:
            has_state = self._running and self._running.runtime.has_saver
            checkpoint = self.save_checkpoint(scratch.path / "variables") if has_state else None
            convert(source_of(self.path, checkpoint, self._found.tags), destination_of(path, force))

    def save_checkpoint(self, prefix: PathLike) -> str:
        """Writes the variables under the original's keys, and returns the prefix."""
        runtime, full = self._runtime_with_saver(), Path(prefix).absolute()
        full.parent.mkdir(parents=True, exist_ok=True)
        with Progress("save"):
            runtime.save(str(full))
        return os.fspath(prefix)

    def restore(self, checkpoint: PathLike) -> None:
        """Reads a checkpoint of the original, of this model or of another mesh."""
        runtime = self._runtime_with_saver()
        prefix = inspection_of(source_of(self.path, checkpoint, self._found.tags)).checkpoint
        with Progress("restore"):
            runtime.restore(str(Path(prefix).absolute()))

    def write_back(self) -> None:
        """Copies the variables, optimizer slots among them, into those of the original."""
        self._runtime_with_saver()
        if not self.origin or not self.origin.export:
            raise UsageError("the original is not in memory; use save_checkpoint or save")
        with Scratch() as scratch:
            prefix = self.save_checkpoint(scratch.path / "variables")
            self.origin.export.state.read_checkpoint(prefix)

    def close(self) -> None:
        """Frees the variables and removes the temporary files. The plan stays."""
        with self._lock:
            running, self._running, self.origin, self._is_closed = self._running, None, None, True
            if running:
                running.runtime.close()
            if self._scratch:
                self._scratch.remove()

    def __enter__(self) -> "ShardedModel":
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    @functools.cached_property
    def _found(self) -> Summary:
        return inspection_of(source_of(self.path, tags=self._tags))

    @functools.cached_property
    def _keys(self) -> list[str]:
        return [signature["key"] for signature in self._found.signatures]

    def _call(self, key: str, /, *args: Any, **kwargs: Any) -> Any:
        running = self._running or self._start()
        convention = running.conventions[key]
        return convention.result_of(running.runtime.call(key, convention.inputs_of(args, kwargs)))

    def _runtime_with_saver(self) -> "Runtime":
        runtime = self._start().runtime
        if not runtime.has_saver:
            raise UsageError("the model has no saver, and so no checkpoint")
        return runtime

    def _open(self) -> "Runtime":
        from graphshard.runtime.session import SessionRuntime

        return SessionRuntime(self.path, self._found.tags, self._cluster_file)

    def _start(self) -> Running:
        with self._lock, Progress("load"):
            if self._running:
                return self._running
            if not self.path.is_dir():
                raise UsageError(f"{self.path} is no SavedModel, and so cannot be called from here")
            from graphshard.runtime.conventions import read_conventions

            runtime = self._open()
            conventions = read_conventions(self.path, runtime.meta)
            if self.origin and self.origin.export:
                conventions |= {k: t.convention for k, t in self.origin.export.traces.items()}
            self._running = Running(runtime, conventions)
            return self._running


class LoadedModel(ShardedModel):
    def __init__(self, found: Summary) -> None:
        super().__init__(Path(found.file).absolute().parent)
        self._found = found
        self._start()

    def _open(self) -> "Runtime":
        from graphshard.runtime.eager import EagerRuntime

        return EagerRuntime(self.path, self._found.tags)
