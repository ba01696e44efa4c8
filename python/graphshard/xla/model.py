"""A StableHLO folder, ready to be called."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphshard.errors import UsageError
from graphshard.file_names import local_path
from graphshard.native import PathLike
from graphshard.progress import Progress
from graphshard.runtime import checkpoint_files
from graphshard.runtime.runner import open_jax_runner
from graphshard.sharded_model import Running, ShardedModel
from graphshard.xla.manifest import MANIFEST_FILE, Manifest, is_stablehlo_folder

if TYPE_CHECKING:
    from graphshard.xla.runner import JaxRunner


class StablehloModel(ShardedModel):
    """Its calls take NumPy's or JAX's arrays, and give JAX's."""

    def started(self) -> "StablehloModel":
        self._start()
        return self

    @property
    def mesh(self) -> Any:
        """The jax.sharding.Mesh that it runs on."""
        return self._runner.mesh

    def export(
        self,
        signature: str | None = None,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        *,
        platforms: Sequence[str] | None = None,
    ) -> tuple[Any, list[Any], list[Any]]:
        """A jax.export.Exported, and copies of the state that it reads and of what it changes.

        `exported.call(inputs, read, changed)` gives `(outputs, changed, failure)`. The inputs and
        the outputs are lists, in the order of their keys.
        """
        signatures = self._manifest.signatures
        key = signature or (next(iter(signatures)) if len(signatures) == 1 else "serving_default")
        if key not in signatures:
            raise UsageError(f"name one of the signatures: {', '.join(signatures)}")
        shapes = []
        for spec in (spec for spec in signatures[key].inputs if spec.dtype):
            shape = (input_shapes or {}).get(spec.key, spec.shape)
            if shape is None or -1 in shape:
                raise UsageError(f"the input '{spec.key}' has an open size: give input_shapes=")
            shapes.append(tuple(shape))
        return self._runner.export(key, tuple(shapes), platforms)  # type: ignore[no-any-return]

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Writes the folder with the variables' present values."""
        from graphshard.xla.processes import of_all, together

        goal, runner = local_path(path, "save"), self._runner
        staged = goal.with_name(f".{goal.name}.saving-{of_all(os.getpid())[0]}")
        try:
            with together():
                if self._is_first_process:
                    self._require_room(goal, force)
                    shutil.copytree(self.path, staged, ignore=self._variables_folder)
                    (staged / "variables").mkdir()
            if runner.has_saver:
                runner.save(str(staged / "variables/variables"))
            with together():
                if self._is_first_process:
                    self._put_in_place(staged, goal)
        finally:
            if self._is_first_process:
                shutil.rmtree(staged, ignore_errors=True)

    def _variables_folder(self, folder: str, names: list[str]) -> list[str]:
        return ["variables"] if Path(folder) == self.path else []

    def _require_room(self, goal: Path, force: bool) -> None:
        kept = [self.path, *([self.origin.path] if self.origin else [])]
        if any(
            goal.resolve().is_relative_to(own.resolve())
            or own.resolve().is_relative_to(goal.resolve())
            for own in kept
        ):
            raise UsageError(
                f"{goal} holds or lies in the model or its original; give another path"
            )
        if goal.exists() and not force:
            raise UsageError(f"{goal} exists; force=True replaces it")
        if goal.exists() and not is_stablehlo_folder(goal):
            raise UsageError(f"{goal} exists and holds no StableHLO; give another path")

    def _put_in_place(self, staged: Path, goal: Path) -> None:
        if self._runner.has_saver:
            fields = self._manifest.fields | {
                "checkpoint": "variables/variables",
                "saved_later": True,
            }
            (staged / MANIFEST_FILE).write_text(json.dumps(fields, indent=1), encoding="utf-8")
        for written in (*staged.rglob("*"), staged):
            checkpoint_files.sync(written)
        if goal.exists():
            earlier = goal.rename(staged.with_name(f"{staged.name}-earlier"))
            # The user's own files stay.
            for own in (*earlier.iterdir(), *earlier.glob("variables/*")):
                twin = staged / own.relative_to(earlier)
                if not twin.exists() and not own.name.startswith("variables."):
                    own.rename(twin)
            staged.rename(goal)
            shutil.rmtree(earlier)
        else:
            staged.rename(goal)
        checkpoint_files.sync(goal.absolute().parent)

    @property
    def _is_first_process(self) -> bool:
        return bool(sys.modules["jax"].process_index() == 0)

    @property
    def _runner(self) -> "JaxRunner":
        return self._start().runner  # type: ignore[return-value]

    @functools.cached_property
    def _manifest(self) -> Manifest:
        return Manifest(self.path)

    @functools.cached_property
    def _input_keys(self) -> dict[str, set[str]]:
        return {key: {x.key for x in s.inputs} for key, s in self._manifest.signatures.items()}

    @functools.cached_property
    def _endpoints(self) -> Sequence[Any]:
        return ()

    def _loaded(self) -> Running:
        runner = open_jax_runner(self.path)
        # A function that was sharded in this process is called as it was.
        traces = getattr(self._kept, "traces", {})
        own = {
            key: trace.convention
            for key, trace in traces.items()
            if set(trace.convention.input_keys) == self._input_keys.get(key)
        }
        return Running(runner, {**runner.read_conventions(), **own})

    def _run(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._runner.call(key, inputs)

    def _save_as_latest(self, prefix: Path) -> None:
        import jax

        from graphshard.xla.processes import of_all, together

        with Progress("save"), contextlib.ExitStack() as stack:
            place = None
            with together():
                if self._is_first_process:
                    staged = stack.enter_context(checkpoint_files.replacing(prefix))
                    counts = itertools.count(jax.process_count())
                    place = (
                        str(staged),
                        next(n for n in counts if checkpoint_files.is_free(prefix, n)),
                    )
            self._runner.save(*of_all(place)[0])
            with together():
                stack.close()

    def _checkpoint_at(self, path: Path) -> Path:
        return path
