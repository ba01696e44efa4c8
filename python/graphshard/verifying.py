"""`graphshard.verify`."""

import argparse
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphshard import native
from graphshard.errors import UsageError, VerificationError
from graphshard.native import Names, PathLike, Tensors
from graphshard.progress import Progress
from graphshard.scratch import Scratch
from graphshard.sharded_model import ShardedModel
from graphshard.verifier.staging import stage_models

if TYPE_CHECKING:
    from graphshard.verifier.report import Report


@dataclasses.dataclass(frozen=True)
class NativeReader:
    tags: Names
    entries: Mapping[str, list[str]]

    def inspect(self, path: str) -> Any:
        return native.inspection_of(native.source_of(path, tags=self.tags))

    def convert(self, path: str, out: Path, checkpoint: str | None, function: str | None) -> None:
        source = native.source_of(path, checkpoint, self.tags)
        staged = native.destination_of(out, link=True, follow_links=True)
        native.convert(source, staged, function=function or "", **self.entries)

    def without_tensors(self) -> "NativeReader":
        return NativeReader(self.tags, {})


def verify(
    model: PathLike | ShardedModel,
    output: PathLike | ShardedModel | None = None,
    *,
    steps: int = 1,
    inputs: PathLike | Mapping[str, Any] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch: int = 8,
    seed: int = 0,
    tolerance: float | None = None,
    allow_unsafe_ops: bool = False,
    checkpoint: PathLike | None = None,
    tags: Names = (),
    signatures: Names = (),
    function: str = "",
    feeds: Tensors = (),
    fetches: Tensors = (),
    targets: Names = (),
) -> "Report":
    """Runs fresh copies of two models, and compares their outputs and variables.

    Give the original and the output, or only what `shard` returned. The keywords are the flags of
    `graphshard verify`. Raises VerificationError unless the two agree.
    """
    from graphshard.verifier.apart import verify_apart

    if steps < 1:
        raise UsageError(f"verify takes at least 1 step, not {steps}")
    reader = NativeReader(tags, native.entry_fields(feeds, fetches, targets))
    self_initializing = None
    if isinstance(model, ShardedModel) and output is None:
        output, origin = model.path, model.origin
        if origin is None:
            raise UsageError("give the original's path first: verify(original, sharded)")
        if origin.lacks_values:
            self_initializing = model
        model, checkpoint, function = origin.path, origin.checkpoint, origin.function
        reader = NativeReader(origin.tags, origin.entries)
    if output is None:
        raise UsageError("give two models, or one that shard returned")
    paths = [os.fspath(m.path if isinstance(m, ShardedModel) else m) for m in (model, output)]
    with Scratch() as scratch, Progress("verify"):
        out = paths[1]
        if self_initializing:  # Only the shards have values, which both copies must start from.
            checkpoint = self_initializing.save_checkpoint(scratch.path / "values/drawn")
            self_initializing.save(out := str(scratch.path / "saved"))
        options = argparse.Namespace(
            model=paths[0],
            out=out,
            checkpoint=native.path_text(checkpoint),
            function=function,
            signature=native.name_list(signatures),
            steps=steps,
            inputs=inputs,
            input_shape={key: tuple(sizes) for key, sizes in (input_shapes or {}).items()},
            batch=batch,
            seed=seed,
            tolerance=tolerance,
            allow_unsafe_ops=allow_unsafe_ops,
        )
        staged = stage_models(reader, options, scratch.path)
        report = verify_apart(staged, options, scratch.path)
    if failure := report.failure():
        raise VerificationError(f"{paths[1]}: {failure}", report)
    return report
