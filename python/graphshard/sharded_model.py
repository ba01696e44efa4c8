"""A sharded model, ready to be called."""

import dataclasses
import functools
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from graphshard.errors import Error, UsageError
from graphshard.file_names import local_path, refuse_folder_as_prefix, refuse_foreign_format
from graphshard.native import Names, PathLike, convert, destination_of, inspection_of, source_of
from graphshard.origin import DEFAULT_KEY, Origin
from graphshard.progress import Progress
from graphshard.runtime.checkpoint_files import replacing, sync
from graphshard.runtime.runner import Convention, Devices, Runner, open_runner
from graphshard.scratch import Scratch
from graphshard.summaries import Summary
from graphshard.xla.manifest import MANIFEST_FILE

if TYPE_CHECKING:
    from graphshard.runtime.endpoints import Endpoint


@dataclasses.dataclass(frozen=True)
class Running:
    runner: Runner
    conventions: Mapping[str, Convention]


def identity_of(path: Path | None) -> tuple[int, int] | None:
    """Changes when the model in that folder is replaced."""
    files = [path / name for name in ("saved_model.pb", MANIFEST_FILE)] if path else []
    return next(((f.stat().st_ino, f.stat().st_mtime_ns) for f in files if f.exists()), None)


class ShardedModel:
    """What `shard`, `lower` and `load` return. Call it as you would the original.

    It has variables of its own. Where the original is in memory, each call sees what was assigned
    to that, and `write_back` and `close` give it what the calls have changed. TensorFlow loads the
    model on the first call. Many threads may call it at once.
    """

    # AutoGraph leaves alone what has this attribute.
    autograph_info__ = None

    def __init__(
        self,
        path: Path | None,
        plan: Summary | None = None,
        origin: Origin | None = None,
        scratch: Scratch | None = None,
        devices: Devices | None = None,
        tags: Names = (),
        kept: object = None,
    ) -> None:
        self._kept = kept  # What its graph calls in Python.
        self._path, self._plan, self.origin = path, plan, origin
        self._scratch, self._devices, self._tags = scratch, devices or Devices(), tags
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
        self._require_open()
        if self._path is None:
            raise UsageError("a dry run makes only the plan")
        if identity_of(self._path) != self._identity:
            raise UsageError(f"{self._path} was replaced or removed after this model was made")
        return self._path

    @property
    def signatures(self) -> Mapping[str, Callable[..., Any]]:
        """Each function of the model, by key. They share its variables."""
        return MappingProxyType({key: functools.partial(self._enter, key) for key in self._keys})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key, endpoints = self._default_endpoints()
        # Where the original itself cannot be called, its signature comes before the function in it.
        if (
            key
            and not self._endpoints_named("__call__")
            and self._is_for_signature(key, args, kwargs)
        ):
            endpoints = []
        return self._call_endpoint(key, endpoints, *args, **kwargs)

    def _is_for_signature(self, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if len(args) != 1:
            return False
        if isinstance(args[0], Mapping):
            return {*args[0], *kwargs} <= self._input_keys[key]
        return len(self._input_keys[key]) == 1

    def _default_endpoints(self) -> tuple[str | None, list["Endpoint"]]:
        keys = self._keys
        key = DEFAULT_KEY if DEFAULT_KEY in keys else keys[0] if len(keys) == 1 else None
        own = self._endpoints_named("__call__")
        if key is None and not own:
            raise UsageError(
                f"call one of .signatures: {', '.join(keys)}"
                if keys
                else "the model has no signature; name its tensors with feeds= and fetches="
            )
        others = [each for each in self._endpoints if each.key == key]
        # A signature's own wrapper comes last.
        return key, own or sorted(others, key=lambda each: each.name.startswith("signatures"))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("_") and self._path and not self._is_closed:
            key = name if name in self._keys else None
            if (endpoints := self._endpoints_named(name)) or key:
                return functools.partial(self._call_endpoint, key, endpoints)
        return object.__getattribute__(self, name)  # type: ignore[no-any-return]

    def as_layer(self, endpoint: str = "", *, keras: Any = None, name: str | None = None) -> Any:
        """A frozen Keras layer that calls the model, or one of its endpoints.

        `keras` is the package to use, such as tf_keras; by default tf.keras.
        """
        import tensorflow as tf

        from graphshard.keras_layer import layer_class

        function = (
            getattr(self, endpoint)
            if endpoint
            else functools.partial(self._call_endpoint, *self._default_endpoints())
        )
        return layer_class((keras or tf.keras).layers.Layer)(function, name)

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else ", ".join(self._keys) if self._path else "dry run"
        return f"<graphshard.ShardedModel: {state}>"

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Writes the sharded model with its variables' present values."""
        refuse_foreign_format(local_path(path, "save"), "a SavedModel")
        if self.origin and self.origin.path.resolve().is_relative_to(Path(path).resolve()):
            raise UsageError(f"{os.fspath(path)} holds the original, which is never replaced")
        self._require_open()
        with Scratch() as scratch:
            checkpoint = None
            if self._has_changed() and self._start().runner.has_saver:
                with Progress("save"):
                    self._save(checkpoint := scratch.path / "variables")
            convert(source_of(self.path, checkpoint, self._found.tags), destination_of(path, force))
        if checkpoint:  # Nothing else may have these values.
            for written in (*Path(path).rglob("*"), Path(path), Path(path).absolute().parent):
                sync(written)

    def save_checkpoint(self, prefix: PathLike) -> str:
        """Writes the variables under the original's keys, and returns the prefix.

        It becomes the latest checkpoint of its folder. An earlier one of that prefix stays whole
        until the new one is.
        """
        full = local_path(prefix, "save_checkpoint")
        refuse_foreign_format(full, "a TensorFlow checkpoint")
        refuse_folder_as_prefix(os.fspath(prefix))
        self._require_saver()
        self._save_as_latest(full)
        return os.fspath(prefix)

    def restore(self, checkpoint: PathLike) -> None:
        """Reads a checkpoint of the original, of this model or of another mesh."""
        if checkpoint is None:
            raise UsageError(
                "restore takes a path, not None, which tf.train.latest_checkpoint gives where it "
                "finds no checkpoint"
            )
        prefix = local_path(checkpoint, "restore")
        self._require_saver()
        with Progress("restore"):
            self._restore(str(self._checkpoint_at(prefix)))

    def write_back(self, *, keep: str | None = None) -> None:
        """Gives the original the variables and tables that calls or `restore` have changed.

        Raises UsageError if the original has changed one of them too, unless `keep` says whose
        value stays: "original" or "sharded".
        """
        self._require_saver()
        raise UsageError("the original is not in memory; use save_checkpoint or save")

    def close(self) -> None:
        """Writes back, frees the variables and removes the temporary files. The plan stays."""
        with self._lock:
            running, self._running, self.origin, self._is_closed = self._running, None, None, True
        try:
            self._free(running)
        finally:
            if self._scratch:
                self._scratch.remove()

    def __enter__(self) -> "ShardedModel":
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Exception as error:
            if raised is None:
                raise
            # The block's own error is the one that its caller expects.
            warnings.warn(f"closing the sharded model failed too: {error}", stacklevel=2)

    @functools.cached_property
    def _found(self) -> Summary:
        return inspection_of(source_of(self.path, tags=self._tags))

    @functools.cached_property
    def _input_keys(self) -> dict[str, set[str]]:
        return {s["key"]: {x["key"] for x in s["inputs"]} for s in self._found.signatures}

    @property
    def _keys(self) -> list[str]:
        return list(self._input_keys)

    @functools.cached_property
    def _endpoints(self) -> Sequence["Endpoint"]:
        from graphshard.runtime.endpoints import read_endpoints

        return read_endpoints(self.path, self._found.tags) if self.path.is_dir() else ()

    def _endpoints_named(self, name: str) -> list["Endpoint"]:
        return [endpoint for endpoint in self._endpoints if endpoint.name == name]

    def _enter(self, key: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._call_endpoint(key, (), *args, **kwargs)

    def _call_endpoint(
        self, key: str | None, endpoints: Sequence["Endpoint"], /, *args: Any, **kwargs: Any
    ) -> Any:
        """As the first of them that takes the arguments, or else as the signature `key`."""
        try:
            refusals = []
            # A signature's own keywords get its dict.
            is_keyed = key and not args and set(kwargs) <= self._input_keys[key]
            for endpoint in () if is_keyed else endpoints:
                try:
                    inputs = endpoint.convention.inputs_of(args, kwargs)
                except (UsageError, TypeError) as error:
                    refusals.append(error)
                else:
                    return endpoint.convention.result_of(self._run(endpoint.key, inputs))
            if key is None or (refusals and len(args) + len(kwargs) > 1):
                raise UsageError(str(refusals[0]))
            return self._call(key, args, kwargs)
        except Error as error:
            vars(error)["ag_pass_through"] = True  # AutoGraph would give it another type.
            raise

    vars(_enter)["autograph_info__"] = vars(_call_endpoint)["autograph_info__"] = None

    def _call(self, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        convention = (self._running or self._start()).conventions[key]
        return convention.result_of(self._run(key, convention.inputs_of(args, kwargs)))

    def _run(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        from graphshard.runtime.callers import refuse_keras_loop

        refuse_keras_loop(self, ())
        return (self._running or self._start()).runner.call(key, inputs)

    def _has_changed(self) -> bool:
        """Whether the variables may have other values than the first."""
        return bool(self._running)

    def _checkpoint_at(self, path: Path) -> Path:
        """It may name a folder, or one of the files."""
        if Path(f"{path}.index").exists():
            return path
        return Path(inspection_of(source_of(self.path, path, self._found.tags)).checkpoint)

    def _save_as_latest(self, prefix: Path) -> None:
        with Progress("save"), replacing(prefix) as staged:
            self._save(staged)

    def _save(self, prefix: Path) -> None:
        self._start().runner.save(str(prefix))

    def _restore(self, prefix: str) -> None:
        self._start().runner.restore(prefix)

    def _free(self, running: Running | None) -> None:
        if running:
            running.runner.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError("the sharded model is closed")

    def _require_saver(self) -> None:
        if not self._start().runner.has_saver:
            raise UsageError("the model has no saver, and so no checkpoint")

    def _loaded(self) -> Running:
        runner = open_runner(self.path, self._found.tags, self._devices)
        return Running(runner, runner.read_conventions())

    def _start(self) -> Running:
        with self._lock:
            if not self._running:
                if not self.path.is_dir():
                    raise UsageError(
                        f"{self.path} is no SavedModel, and so cannot be called from here"
                    )
                with Progress("load"):
                    self._running = self._loaded()
            return self._running


class LoadedModel(ShardedModel):
    def __init__(self, found: Summary, devices: Devices, scratch: Scratch) -> None:
        super().__init__(Path(found.file).absolute().parent, scratch=scratch, devices=devices)
        self._found = found
        self._start()
