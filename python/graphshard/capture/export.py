"""Traces a model in memory, and writes it as a SavedModel."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import loader_impl, save

from graphshard.capture.functions import find_functions
from graphshard.capture.hollow import like_their_model
from graphshard.capture.open_batch import Tracer
from graphshard.capture.state import State, handles_of
from graphshard.capture.tracing import Trace
from graphshard.errors import ModelError, UsageError
from graphshard.runtime.callers import SAVE_REFUSAL
from graphshard.runtime.checkpoints import SAVER_COLLECTION
from graphshard.runtime.conventions import write_conventions


class Capture:
    """`checkpoint` gives the checkpoint its keys, in place of the model."""

    def __init__(
        self, model: Any, example: Any, kwargs: Mapping[str, Any], method: str, checkpoint: Any
    ) -> None:
        if not tf.executing_eagerly():
            raise UsageError("shard a model in memory outside any tf.function or tf.Graph")
        if isinstance(checkpoint, str | os.PathLike):
            raise UsageError(
                "a model in memory starts from its own values, and checkpoint= takes its "
                "tf.train.Checkpoint; call .restore(prefix) on the result, or give weights="
            )
        functions, owner = find_functions(model, example, kwargs, method)
        # A function without arguments, such as reset_metrics, comes after those that make state.
        order = sorted(functions, key=lambda key: not functions[key].example)
        with like_their_model(self._handles):
            self.tracers = {key: Tracer(functions[key]) for key in order}
        # They also keep alive the Python functions that the graph calls.
        self.traces = {key: tracer.first for key, tracer in self.tracers.items()}
        concrete = [trace.concrete for trace in self.traces.values()]
        self.state = State(owner if checkpoint is None else checkpoint, concrete)
        self.owner = owner
        self.is_always_live = any(function.is_always_live for function in functions.values())

    def _handles(self) -> list[int]:
        return [h for tracer in self.tracers.values() for h in handles_of(tracer.first.concrete)]

    @property
    def batch(self) -> int | None:
        """The largest size in the examples that was left open."""
        return max((trace.batch for trace in self.traces.values()), default=0) or None


def export(
    traces: Mapping[str, Trace],
    state: State,
    folder: Path,
    others: Mapping[str, Any] | None = None,
    with_values: bool = True,
) -> None:
    """`others` are further signatures, which no caller sees."""
    if any(SAVE_REFUSAL in trace.concrete.graph.saving_errors for trace in traces.values()):
        raise ModelError(SAVE_REFUSAL.removeprefix("graphshard: "))
    signatures = {key: trace.concrete for key, trace in traces.items()}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    folder.mkdir(parents=True, exist_ok=True)
    save.save_and_return_nodes(
        state.root,
        str(folder),
        {**signatures, **(others or {})},
        options,
        experimental_skip_checkpoint=not with_values,
    )
    write_conventions(folder, {key: trace.convention for key, trace in traces.items()})


@contextlib.contextmanager
def without_restore(folder: Path) -> Iterator[Any]:
    """Sets the saver of an export without values aside. Gives its meta graph to change further."""
    saved = loader_impl.parse_saved_model(str(folder))
    (meta,) = saved.meta_graphs
    yield meta
    meta.collection_def[SAVER_COLLECTION].bytes_list.value.append(
        meta.saver_def.SerializeToString()
    )
    meta.ClearField("saver_def")
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())
    (folder / "fingerprint.pb").unlink(missing_ok=True)


def export_program(traces: Mapping[str, Trace], state: State, folder: Path) -> None:
    """For a session that has the variables already."""
    export(traces, state, folder, with_values=False)
    with without_restore(folder):
        pass
