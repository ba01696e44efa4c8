"""Writes a model in memory as a SavedModel."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphshard.capture.functions import find_functions
from graphshard.capture.state import State
from graphshard.capture.tracing import Trace, trace_all
from graphshard.errors import ModelError, UsageError
from graphshard.native import is_path
from graphshard.runtime.base import SAVE_REFUSAL
from graphshard.runtime.conventions import write_conventions


@dataclasses.dataclass(frozen=True)
class Export:
    # They also keep alive the Python functions that the graph calls.
    traces: Mapping[str, Trace]
    state: State

    @property
    def batch(self) -> int | None:
        """The largest size in the examples that was left open."""
        return max((trace.batch for trace in self.traces.values()), default=0) or None


@dataclasses.dataclass(frozen=True)
class LiveModel:
    model: Any
    example_inputs: Any
    example_kwargs: Mapping[str, Any]
    function: str
    # Gives the checkpoint its keys, in place of the model.
    checkpoint: Any

    def export(self, folder: Path, progress: Callable[[str], None]) -> Export:
        if not tf.executing_eagerly():
            raise UsageError("shard a model in memory outside any tf.function or tf.Graph")
        if is_path(self.checkpoint):
            raise UsageError(
                "a model in memory starts from its own values, and checkpoint= takes its "
                "tf.train.Checkpoint; call .restore(prefix) on the result"
            )
        progress("trace")
        functions, owner = find_functions(
            self.model, self.example_inputs, self.example_kwargs, self.function
        )
        traces = trace_all(functions)
        if any(SAVE_REFUSAL in trace.concrete.graph.saving_errors for trace in traces.values()):
            raise ModelError(SAVE_REFUSAL.removeprefix("graphshard: "))
        progress("export")
        signatures = {key: trace.concrete for key, trace in traces.items()}
        state = State(owner if self.checkpoint is None else self.checkpoint, signatures.values())
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(state.root, str(folder), signatures, options)
        write_conventions(folder, {key: trace.convention for key, trace in traces.items()})
        return Export(traces, state)
