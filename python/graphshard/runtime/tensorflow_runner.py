"""Runs a SavedModel in TensorFlow: in a Session of its own, on a cluster, or in the process."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from graphshard.devices import local_count, needed_devices, process_config, require_devices
from graphshard.errors import ModelError, UsageError
from graphshard.runtime import checkpoints
from graphshard.runtime.additions import Addition
from graphshard.runtime.callers import forbid_saving_caller, refuse_xla
from graphshard.runtime.conventions import read_conventions
from graphshard.runtime.eager import EagerSession
from graphshard.runtime.gradients import call_undifferentiated
from graphshard.runtime.places import Place, Value
from graphshard.runtime.runner import Convention, Devices
from graphshard.runtime.sessions import Run, open_session
from graphshard.runtime.steps import (
    Signature,
    Step,
    as_array,
    components,
    fitted_array,
    tensor_names,
)
from graphshard.runtime.transfers import Transfers
from graphshard.scratch import Scratch

# What a restore raises for a data file that is spoilt, cut short or missing.
UNREADABLE = (tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.NotFoundError)


def on_tensors(run: Run, outputs: Sequence[Any], *values: Any) -> list[Any]:
    """Calls a function of arrays, eagerly or from the graph that is being traced."""
    types = [output.dtype for output in outputs]
    if tf.executing_eagerly():
        return list(map(tf.constant, run(*values), types))
    forbid_saving_caller()
    refuse_xla()
    # The caller's graph holds `run`, and so keeps the session open.
    results: list[Any] = tf.numpy_function(run, values, types)
    for result, output in zip(results, outputs, strict=True):
        result.set_shape(output.shape)
    return results


class TensorFlowRunner:
    """A `Runner`. Its other methods serve a model in memory, and what `verify` adds to a graph."""

    def __init__(self, folder: Path, tags: list[str], devices: Devices) -> None:
        self._folder, self._tags, self._devices = folder, tags, devices
        self._loader = loader_impl.SavedModelLoader(str(folder))
        self.meta = self._loader.get_meta_graph_def_from_tags(tags)
        self._needed = needed_devices(self.meta.graph_def)
        self._saver, self._definitions = (
            checkpoints.saver_of(self.meta),
            dict(self.meta.signature_def),
        )
        self._entries = checkpoints.first_entries(folder, self.meta)
        self._additions: list[Addition] = []
        self._has_lost_values = False
        # Held while the graph grows.
        self._lock = threading.RLock()
        self._load(self._new_session())

    @property
    def has_saver(self) -> bool:
        return bool(self._saver.save_tensor_name)

    def read_conventions(self) -> Mapping[str, Convention]:
        return read_conventions(self._folder, self.meta)

    def call(
        self,
        key: str,
        inputs: Mapping[str, Any],
        turn: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        weights: Sequence[Any] = (),
    ) -> dict[str, Any]:
        """The graph runs within `turn()`. `weights` are the user's variables that it stands for."""
        self._make_ready()
        names, values = sorted(inputs), components(dict(inputs))
        signature = self._signature(key, names)

        def run(*arrays: Any) -> list[Any]:
            with turn():
                self._require_values()
                return self._signature(key, names)(*map(np.asarray, arrays))

        function: Run = functools.partial(on_tensors, run, signature.outputs)
        if isinstance(self._session, EagerSession):
            function = signature
            if self._session.has_state:
                forbid_saving_caller()
        results = call_undifferentiated(function, list(map(tf.convert_to_tensor, values)), weights)
        outputs = tf.nest.pack_sequence_as(signature.structure, results, expand_composites=True)
        for name, tensor in () if tf.executing_eagerly() else outputs.items():
            # Keras builds the next layer from it, and none is inferred through a sharded graph.
            if (info := self._definitions[key].outputs[name]).name and info.tensor_shape.dim:
                tensor.set_shape(info.tensor_shape)
        return dict(outputs)

    def run(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self._make_ready()
        definition = self._definitions[key]
        feeds, fetches = tensor_names(definition.inputs), tensor_names(definition.outputs)
        results = self.evaluate(list(fetches.values()), {feeds[k]: x for k, x in inputs.items()})
        return {name: x for name, x in zip(fetches, results, strict=True) if x is not None}

    def evaluate(self, fetches: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        """Takes names in the graph. Gives an array for each tensor, and None for each op."""
        form, element = (tuple(feeds), tuple(fetches)), self._session.graph.as_graph_element
        with self._lock:
            if form not in self._steps:
                self._steps[form] = Step(self._session, *form)
            step = self._steps[form]
        results = step(*(fitted_array(value, element(name)) for name, value in feeds.items()))
        # A fetched array may share its memory with a variable, which the next call writes.
        return [None if result is None else as_array(result).copy() for result in results]

    def save(self, prefix: str) -> None:
        self._require_values()
        self._run_saver(self._saver.save_tensor_name, prefix)

    def restore(self, prefix: str) -> None:
        missing = checkpoints.untracked_keys_missing(prefix, self._wanted_entries())
        self.recover()
        self.restore_checked(prefix, missing)

    def restore_checked(self, prefix: str, missing: Sequence[str]) -> None:
        """`missing` are the keys that it lacks and can do without."""
        with Scratch() as scratch:
            source = prefix
            if missing:
                warnings.warn(
                    f"{prefix} lacks {len(missing)} value(s) that the model does not track, such "
                    f"as '{missing[0]}'; they stay as they are",
                    stacklevel=2,
                )
                self._run_saver(self._saver.save_tensor_name, own := str(scratch.path / "own"))
                source = checkpoints.completed(prefix, own, missing, scratch.path)
            try:
                self._run_saver(self._saver.restore_op_name, source)
            except UNREADABLE as error:
                raise ModelError(f"{prefix}: the checkpoint is damaged: {error.message}") from error
        self._has_lost_values = False

    @property
    def has_failed(self) -> bool:
        """On a cluster. A call that was cancelled may yet change variables, and spoil a restore."""
        return bool(
            self._devices.cluster and (self._is_half_loaded or self._session.has_lost_touch)
        )

    def expect_values(self) -> None:
        """After `recover`, in place of a restore: the caller will write every variable."""
        self._has_lost_values = False

    @contextlib.contextmanager
    def growing(self) -> Iterator[Any]:
        """Gives the session, with its graph as the default. `recover` makes another."""
        with self._lock, self._session.graph.as_default():
            yield self._session

    def has_lost_a_worker(self) -> bool:
        """Whether one has died, with its variables. Raises WorkerError if one is frozen."""
        return bool(self._devices.cluster and self._session.is_lost())

    def recover(self) -> bool:
        """Loads the model anew if a cluster has failed it. A restore must then follow."""
        with self._lock:
            if not (self._devices.cluster and (self.has_failed or self.has_lost_a_worker())):
                return False
            # It waits for the workers, and until they are there nothing is given up.
            session = self._new_session()
            self._has_lost_values = self._has_values
            self.close()
            self._load(session)
            return True

    def add(self, addition: Addition, with_saver: bool) -> None:
        """Its signatures get the keys SCOPE/KEY. With `with_saver`, its saver serves from now."""
        with self._lock:
            addition.load(self._session)
            self._additions.append(addition)
            self._definitions |= addition.definitions
            if with_saver:
                self._saver = addition.saver

    def read(self, places: Sequence[Place]) -> list[Value]:
        """The value of each variable or table, gathered. No call may be changing them."""
        with self._lock:
            self._require_values()
            return self._transfers.read(places)

    def write(self, values: Mapping[Place, Value]) -> None:
        """No call may be using them."""
        with self._lock:
            self._transfers.write(values)

    def close(self) -> None:
        self._close()

    @property
    def _has_values(self) -> bool:
        return self.has_saver and self._entries != {}

    def _new_session(self) -> Any:
        devices = self._devices
        # Of a model with objects, which no output is, tf.saved_model.load offers no graph.
        if devices.of_process and not (devices.cluster or self.meta.HasField("object_graph_def")):
            return EagerSession(self._folder, self.meta, self._needed)
        isolated = tf.compat.v1.ConfigProto(device_count={"GPU": devices.gpus})
        config = isolated if devices.is_isolated else process_config()
        config.device_count["CPU"] = max(local_count(self._needed, "CPU"), 1)
        config.allow_soft_placement = devices.soft_placement
        # Workers would otherwise share variables of one name among their sessions.
        config.isolate_session_state = True
        return open_session(devices.cluster, config)

    def _load(self, session: Any) -> None:
        self._session, self._is_half_loaded = session, True
        self._signatures: dict[tuple[str, ...], Signature] = {}
        self._steps: dict[tuple[tuple[str, ...], ...], Step] = {}
        self._transfers = Transfers(session)
        if isinstance(session, EagerSession):
            # Not on collection: a caller's graph may still use the variables.
            self._close: Callable[[], object] = session.close
            return
        # Also at exit, before TensorFlow's modules are gone.
        self._close = weakref.finalize(self, session.close)
        try:
            require_devices(self._needed, [device.name for device in session.list_devices()])
            with session.graph.as_default():
                self._loader.load(session, self._tags)
            for addition in self._additions:
                addition.load(session)
        except BaseException:
            self._close()
            raise
        self._is_half_loaded = False

    def _signature(self, key: str, names: Sequence[str]) -> Signature:
        form = key, *names
        if form not in self._signatures:
            with self._lock:
                if form not in self._signatures:
                    self._signatures[form] = Signature(self._session, self._definitions[key], names)
        return self._signatures[form]

    def _wanted_entries(self) -> dict[str, checkpoints.Entry]:
        if self._entries is None:
            self.recover()
            with Scratch() as scratch:
                self._run_saver(self._saver.save_tensor_name, own := str(scratch.path / "own"))
                self._entries = checkpoints.entries_of(own)
        return self._entries

    def _run_saver(self, name: str, prefix: str) -> None:
        self.evaluate([name], {self._saver.filename_tensor_name: prefix})

    def _make_ready(self) -> None:
        if self.has_failed and not self._has_values:
            self.recover()
        self._require_values()

    def _require_values(self) -> None:
        if self._has_lost_values:
            raise UsageError("the model was loaded anew and lost its values; restore a checkpoint")
