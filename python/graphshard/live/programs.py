"""The compiled programs of a model in memory, which run in one session on the same variables."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from graphshard.capture.checkpoint_keys import CheckpointContents
from graphshard.capture.state import State, handles_of
from graphshard.capture.tracing import Trace
from graphshard.live.originals import (
    Hollow,
    Original,
    Table,
    Variable,
    original_of_resource,
    original_of_variable,
)
from graphshard.live.replicas import Access, Replica, Replicas, bring_up_to_date
from graphshard.live.turns import turn
from graphshard.runtime.additions import Addition
from graphshard.runtime.callers import refuse_shared_state, written_handles
from graphshard.runtime.checkpoints import untracked_keys_missing
from graphshard.runtime.places import Place, Places
from graphshard.runtime.snapshots import Snapshot, Snapshots
from graphshard.runtime.tensorflow_runner import TensorFlowRunner
from graphshard.summaries import Summary

# Replicas, by the id of the original's handle.
Program = Mapping[int, Replica]


def originals_of(state: State) -> dict[str, Original]:
    """By their names in the saved model."""
    known = state.variable_names
    with turn():
        variables = {n: original_of_variable(known[n], v) for n, v in state.variables.items()}
        tables = filter(None, map(original_of_resource, state.resources))
        return {table.name: table for table in tables} | variables


def is_scalar(original: Original) -> bool:
    return isinstance(original, Variable) and original.variable.shape.rank == 0


class FirstValues:
    """The versions of the originals that a model is about to be exported with."""

    def __init__(self, state: State, takes_weights: bool = False) -> None:
        self.originals, self._takes_weights = originals_of(state), takes_weights
        with turn():
            bring_up_to_date(self.originals.values())
            self.versions = {original: original.version for original in self.originals.values()}

    def is_replaced(self, original: Original) -> bool:
        """Whether the output may begin with another value: from a file, or drawn on the shards."""
        return self._takes_weights or (isinstance(original, Hollow) and original.is_drawn)

    @property
    def are_current(self) -> bool:
        with turn():
            bring_up_to_date(self.originals.values())
            return all(original.version == first for original, first in self.versions.items())


class Entry:
    """One signature of one program."""

    def __init__(self, key: str, scope: str, program: Program, traces: list[Trace]) -> None:
        self.key, self._traces = key, traces  # They keep alive what the graph calls in Python.
        self._tables = {h for h, replica in program.items() if isinstance(replica.original, Table)}
        graphs = [trace.concrete.graph for trace in traces]
        self.written = program.keys() & {
            h for g in graphs for h in written_handles(g, self._tables)
        }
        used = {h: program[h] for t in traces for h in handles_of(t.concrete) if h in program}
        self._names = {handle: replica.original.name for handle, replica in used.items()}
        self._access = Access(scope, used.values(), (program[h] for h in used if h in self.written))
        variables = (r.original.variable for r in used.values() if isinstance(r.original, Variable))
        self._weights = [variable for variable in variables if variable.trainable]

    def call(self, replicas: Replicas, inputs: Mapping[str, Any], model: object) -> dict[str, Any]:
        """A graph that calls it holds `model`, which would otherwise be collected and closed."""
        refuse_shared_state(self._names, self.written, self._tables)

        def using(kept: object = model) -> Any:
            return replicas.using(self._access)

        return replicas.runner.call(self.key, inputs, using, self._weights)


class Programs:
    def __init__(
        self, runner: TensorFlowRunner, plan: Summary, state: State, first: FirstValues
    ) -> None:
        self.replicas, self.state = Replicas(runner), state
        # For each place that a program gives a variable, the replica that serves for it.
        self._placed: dict[Place, Replica] = {}
        self._numbers = itertools.count(1)
        self._written: set[int] = set()
        self._first = self._program(first.originals, Places(plan, runner.meta.graph_def), "")
        for replica in self._first.values():
            if replica.original.is_in_checkpoints:
                replica.version = first.versions[replica.original]
                if first.is_replaced(replica.original):
                    with turn():
                        replica.original.lend(replica)
        # The program whose saver serves, and its scope.
        self._saved, self._saver_scope = self._first, ""
        self._snapshots = Snapshots(runner)

    @property
    def originals(self) -> list[Original]:
        return [replica.original for replica in self._saved.values()]

    def new_scope(self) -> str:
        return f"sizes_{next(self._numbers)}"

    def first_entry(self, key: str, traces: list[Trace]) -> Entry:
        entry = Entry(key, "", self._first, traces)
        self._written |= entry.written
        return entry

    def added_entry(self, key: str, trace: Trace, addition: Addition, plan: Summary) -> Entry:
        originals, scope = originals_of(self.state), addition.scope
        program = self._program(originals, Places(plan, addition.meta.graph_def), scope)
        replicas = ((name, program.get(id(each.handle))) for name, each in originals.items())
        addition.share({name: replica.place.name for name, replica in replicas if replica})
        has_more_state = not program.keys() <= self._saved.keys()
        with self.replicas.alone():
            self.replicas.runner.add(addition, with_saver=has_more_state)
            if has_more_state:
                self._saved, self._saver_scope = program, scope
        entry = Entry(f"{scope}/{key}", scope, program, [trace])
        self._written |= entry.written
        return entry

    def save(self, prefix: str) -> None:
        with self.replicas.using(Access(self._saver_scope, self._saved.values())):
            self.replicas.runner.save(prefix)

    def snapshot(self) -> Snapshot:
        """What `save` would write now. The original's tables must be up to date."""
        with self.replicas.using(Access(self._saver_scope, self._saved.values())):
            contents = CheckpointContents.of(self.state)
            variables = {
                key: (self._saved[id(variable.handle)].place, variable.shape)
                for key, variable in contents.variables.items()
            }
            return self._snapshots.take(variables, contents.tensors)

    def restore(self, prefix: str) -> None:
        runner, saved = self.replicas.runner, self._saved
        missing = untracked_keys_missing(prefix, CheckpointContents.of(self.state).entries)
        self.replicas.recover()
        unsure = self.state.untracked if missing else set()
        kept = [r for h, r in saved.items() if h in unsure or not r.original.is_in_checkpoints]
        with self.replicas.replacing(list(saved.values()), kept):
            runner.restore_checked(prefix, missing)
        # Settings such as a learning rate go back at once, so that the user may change them next.
        unwritten = (replica for handle, replica in saved.items() if handle not in self._written)
        self.replicas.write_back(only={r for r in unwritten if is_scalar(r.original)})

    def _program(self, originals: Mapping[str, Original], places: Places, scope: str) -> Program:
        """A variable that it lays out in a new way gets a further replica."""
        program = {}
        for name, original in originals.items():
            if (place := original.place_in(places, name)) is None:
                continue
            if place not in self._placed:
                is_new_variable = scope and not isinstance(original, Table)
                own = f"graphshard:{scope}/{name}" if is_new_variable else name
                renamed = dataclasses.replace(place, name=own)
                self._placed[place] = self.replicas.add(original, renamed)
            program[id(original.handle)] = self._placed[place]
        return program
