"""Compiles a further trace of a model in memory, to run beside the first."""

import dataclasses
import fnmatch
import shutil
from pathlib import Path

from graphshard import _core, native
from graphshard.capture.export import export_program
from graphshard.capture.state import State, handles_of
from graphshard.capture.tracing import Trace
from graphshard.layouts import exactly
from graphshard.progress import Progress
from graphshard.runtime.additions import Addition
from graphshard.summaries import Summary


def escaped(name: str) -> str:
    """A pattern for a layouts file that matches only `name`."""
    return "".join(f"\\x{byte:02x}" for byte in name.encode())


@dataclasses.dataclass(frozen=True)
class Compiler:
    """Holds the options and the plan of the first trace, and a folder that lasts."""

    options: _core.ShardOptions
    plan: Summary
    folder: Path

    def compile(self, key: str, trace: Trace, state: State, scope: str) -> tuple[Addition, Summary]:
        (folder := self.folder / scope).mkdir()
        original, sharded = folder / "original", folder / "sharded"
        try:
            with Progress("export") as progress:
                state.include(handles_of(trace.concrete))
                export_program({key: trace}, state, original)
                ends = native.source_of(original), native.destination_of(sharded)
                summary = _core.shard(*ends, self._options_for(trace, folder), progress)
            return Addition(sharded, scope), Summary(summary.to_json())
        finally:
            shutil.rmtree(original, ignore_errors=True)

    def _stage_lines(self) -> list[str]:
        staged = [v for v in self.plan.variables if "stage" in v]
        pins = [f"stage {escaped(v['name'])} = {v['stage']}" for v in staged]
        return [f"interleave {self.plan.interleaving}", *pins] if pins else []

    def _options_for(self, trace: Trace, folder: Path) -> _core.ShardOptions:
        """They keep the variables' layouts and stages and the inputs' layouts. All else follows."""
        lines = ["graphshard layouts 3", "keep *", *self._stage_lines()]
        (layouts_file := folder / "layouts").write_text("".join(f"{line}\n" for line in lines))
        first, keys = self.options, trace.convention.input_keys
        rules = ((rule, rule.rpartition("=")[0].removeprefix("input:")) for rule in first.layouts)
        inputs = [
            f"input:{rule.removeprefix('input:')}"
            for rule, pattern in rules
            if fnmatch.filter(keys, pattern)
        ]
        tables = [rule for rule in first.layouts if rule.startswith("table:")]
        variables = [f"variable:{exactly(v['name'])}={v['layout']}" for v in self.plan.variables]
        # Collective ops are left out, as their keys would meet those of the first program.
        return native.filled(
            _core.ShardOptions(),
            mesh=self.plan.mesh,
            devices=first.devices,
            cluster_file=first.cluster_file,
            xla=first.xla,
            shard_update=first.shard_update,
            shard_weights=first.shard_weights,
            micro_batches=self.plan.micro_batches,
            recompute=self.plan.recomputes,
            pipeline=self.plan.pipeline or "",
            layouts_file=str(layouts_file) if variables else "",
            layouts=inputs + tables + variables,
            entries=native.filled(_core.EntryOptions(), batch=str(trace.batch or "")),
        )
