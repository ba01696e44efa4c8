"""A sharded model whose original is in memory."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from graphshard import _core
from graphshard.capture.export import Capture
from graphshard.capture.tracing import Trace
from graphshard.cluster import Cluster
from graphshard.errors import UsageError
from graphshard.live.compiler import Compiler
from graphshard.live.offloading import Offload
from graphshard.live.programs import Entry, FirstValues, Programs
from graphshard.live.sizes import Sizes
from graphshard.live.turns import when_free
from graphshard.origin import Origin
from graphshard.progress import Progress
from graphshard.runtime.additions import Addition
from graphshard.runtime.callers import refuse_keras_loop
from graphshard.runtime.runner import Devices
from graphshard.runtime.tensorflow_runner import TensorFlowRunner
from graphshard.scratch import Scratch
from graphshard.sharded_model import Running, ShardedModel
from graphshard.summaries import Summary


@dataclasses.dataclass(frozen=True)
class LiveRunning(Running):
    programs: Programs
    entries: Mapping[str, Entry]
    # For the signatures that have a Python function.
    sizes: Mapping[str, Sizes]


class LiveModel(ShardedModel):
    """It sees what is assigned to the original, and writes back what it has changed."""

    def __init__(
        self,
        path: Path,
        plan: Summary,
        origin: Origin,
        scratch: Scratch,
        options: _core.ShardOptions,
        cluster: Cluster | None,
        capture: Capture,
        first: FirstValues,
        offload: Offload,
    ) -> None:
        super().__init__(path, plan, origin, scratch, Devices(cluster))
        self._compiler = Compiler(options, plan, scratch.path)
        self._original: tuple[Capture, FirstValues] | None = capture, first
        self._offload = offload
        weakref.finalize(self, when_free, offload.end).atexit = False

    def write_back(self, *, keep: str | None = None) -> None:
        if keep not in (None, "original", "sharded"):
            raise UsageError(f"keep takes 'original' or 'sharded', not {keep!r}")
        self._require_open()
        if self._running:
            with Progress("write back"):
                self._live().programs.replicas.write_back(keep)

    def close(self) -> None:
        """Writes back, frees the variables and removes the temporary files. The plan stays.

        If writing back is interrupted or fails, the model stays open, unless a worker has died.
        """
        if isinstance(running := self._running, LiveRunning):
            with Progress("write back"):
                running.programs.replicas.prepare_to_close()
        super().close()

    @property
    def programs(self) -> Programs:
        """Loads the model."""
        return self._live().programs

    def first_entry(self, key: str) -> tuple[Entry, Trace]:
        assert self._original
        return self._live().entries[key], self._original[0].traces[key]

    def add_entry(
        self, key: str, trace: Trace, edit: Callable[[Addition], None] | None = None
    ) -> Entry:
        """Another program on the same variables. `edit` may change it before it is loaded."""
        programs, scope = self.programs, self.programs.new_scope()
        plan: Summary = self.plan
        if self._original and trace is self._original[0].traces.get(key):
            addition = Addition(self.path, scope)
        else:
            addition, plan = self._compiler.compile(key, trace, programs.state, scope)
        if edit:
            edit(addition)
        self._offload.add(programs.state.variables.values())
        with Progress("load"):
            return programs.added_entry(key, trace, addition, plan)

    @functools.cached_property
    def _endpoints(self) -> Sequence[Any]:
        return ()

    def _live(self) -> LiveRunning:
        running = self._running or self._start()
        assert isinstance(running, LiveRunning)
        return running

    def _call(self, key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        live = self._live()
        replicas, entry = live.programs.replicas, live.entries[key]
        refuse_keras_loop(self, entry.written)
        if key not in live.sizes:
            return entry.call(replicas, live.conventions[key].inputs_of(args, kwargs), self)
        build = functools.partial(self.add_entry, key)
        entry, convention, inputs = live.sizes[key].find(args, kwargs, build)
        return convention.result_of(entry.call(replicas, inputs, self))

    def _has_changed(self) -> bool:
        return bool(self._running or not self._original or not self._original[1].are_current)

    def _save(self, prefix: Path) -> None:
        self._live().programs.save(str(prefix))

    def _restore(self, prefix: str) -> None:
        self._live().programs.restore(prefix)

    def _free(self, running: Running | None) -> None:
        self._original = None
        try:
            if isinstance(running, LiveRunning):
                running.programs.replicas.close()
        finally:
            self._offload.end()

    def _loaded(self) -> Running:
        running = super()._loaded()
        assert self._original and isinstance(running.runner, TensorFlowRunner)
        capture, first = self._original
        programs = Programs(running.runner, self.plan, capture.state, first)
        entries, sizes, tracing = {}, {}, threading.RLock()
        for key, signature in running.runner.meta.signature_def.items():
            if (trace := capture.traces.get(key)) and trace.convention.describes(signature):
                entries[key] = programs.first_entry(key, [trace])
                sizes[key] = Sizes(capture.tracers[key], entries[key], tracing)
            else:  # `feeds` and `fetches` made it, from parts of any function.
                entries[key] = programs.first_entry(key, list(capture.traces.values()))
        # At exit nothing is left to read the original.
        weakref.finalize(self, programs.replicas.close_when_collected).atexit = False
        return LiveRunning(running.runner, running.conventions, programs, entries, sizes)
