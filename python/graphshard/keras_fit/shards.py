"""The sharded programs of a Keras model's steps. They run in one session, on the same variables."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from graphshard.capture.hollow import like_their_model
from graphshard.capture.state import handles_of, plain_of
from graphshard.capture.tracing import Trace, trace_with
from graphshard.keras_fit.steps import Form, arguments_of, function_of
from graphshard.live import lazy
from graphshard.live.model import LiveModel
from graphshard.live.originals import Original
from graphshard.live.programs import Entry
from graphshard.live.replicas import bring_up_to_date
from graphshard.live.turns import turn
from graphshard.runtime.staged_inputs import KEY_INPUT, read_inputs_from
from graphshard.sharding import shard
from graphshard.summaries import Summary


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """Keras asks for a new one after each `compile`."""

    kind: str


@dataclasses.dataclass(eq=False)
class Program:
    form: Form
    trace: Trace
    # By the stage on the workers that has the inputs; under "" they come with the call.
    entries: dict[str, Entry]


def shard_step(model: Any, kind: str, form: Form, example: Form, options: Mapping[str, Any]) -> Any:
    batch, sizes = form.planning_sizes(example)
    if options.get("batch") is None and not options.get("sizes"):
        options = {**options, "batch": batch, "sizes": sizes}
    with lazy.only_naming():
        return shard({kind: function_of(model, kind, form)}, **{"checkpoint": model, **options})


class Shards:
    """`step` decides the variables' layouts. The programs of other steps and forms follow them."""

    def __init__(
        self, model: Any, step: Step, form: Form, example: Form, options: Mapping[str, Any]
    ) -> None:
        self._model, self.step = model, step
        self.sharded: LiveModel = shard_step(model, step.kind, form, example, options)
        try:
            with lazy.only_naming():
                entry, trace = self.sharded.first_entry(step.kind)
        except BaseException:
            self.sharded.close()
            raise
        self._programs = {step: [Program(form, trace, {"": entry})]}
        # The originals that nothing watches, as of so many traces.
        self._unwatched: list[Original] = []
        self._traces_seen: int
        self._watch()

    @property
    def plan(self) -> Summary:
        return self.sharded.plan

    def program_for(self, step: Step, form: Form, example: Form) -> Program:
        """Its sizes are open where they have differed, or where `form` leaves them so."""
        programs = self._programs.setdefault(step, [])
        for program in programs:
            if program.form.covers(form):
                return program
        form = next(filter(None, (each.form.joined(form) for each in reversed(programs))), form)
        function, made = function_of(self._model, step.kind, form), list[Trace]()
        with lazy.only_naming(), like_their_model(lambda: handles_of(made[0].concrete)):
            made.append(trace_with(function, function.example))
        trace = dataclasses.replace(made[0], batch=form.planning_sizes(example)[0] or 0)
        programs.append(Program(form, trace, {}))
        return programs[-1]

    def run(self, step: Step, program: Program, data: Any) -> Any:
        inputs = program.trace.convention.inputs_of((), arguments_of(data))
        return self._call(step, program, "", inputs)

    def run_staged(self, step: Step, program: Program, stage: str, key: int) -> Any:
        return self._call(step, program, stage, {KEY_INPUT: tf.constant(key, tf.int64)})

    def gather(self) -> None:
        with turn():
            bring_up_to_date(self.sharded.programs.originals)

    def close(self) -> None:
        self.resume_after_failure()
        # If it fails they stay open, as the model must not go on with earlier weights.
        self.gather()
        self.sharded.close()

    def _call(self, step: Step, program: Program, stage: str, inputs: Mapping[str, Any]) -> Any:
        self.resume_after_failure()
        if stage not in program.entries:
            keys = program.trace.convention.input_keys
            edit = functools.partial(read_inputs_from, stage, keys) if stage else None
            with lazy.only_naming():
                program.entries[stage] = self.sharded.add_entry(step.kind, program.trace, edit)
            self._watch()
        outputs = program.entries[stage].call(self.sharded.programs.replicas, inputs, self.sharded)
        if self._traces_seen != lazy.Traces.count:
            self._traces_seen = lazy.Traces.count
            self._unwatched = lazy.unwatched_among(self.sharded.programs.originals)
        if self._unwatched:
            with turn():
                bring_up_to_date(self._unwatched)
        return program.trace.convention.result_of(outputs)

    def resume_after_failure(self) -> None:
        """Once the model and its optimizer have been given all their values again."""
        replicas = self.sharded.programs.replicas
        if not replicas.runner.has_failed:
            return
        state = getattr(self._model.optimizer, "variables", [])
        variables = [*self._model.weights, *(state() if callable(state) else state)]
        with lazy.only_naming():
            is_whole = not lazy.stale_among(plain_of(each).handle for each in variables)
        if is_whole:
            replicas.go_on_from_originals()

    def _watch(self) -> None:
        lazy.make_lazy(self.sharded.programs.state.own_variables)
        self._traces_seen = -1
