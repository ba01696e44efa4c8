"""The models and graphs that several benchmarks read. Each is made once in a run."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from bench.processes import task

Sizes = dict[str, int]

REWRITES = {
    "tpu_training": "encapsulate,build-replicate-ops,extract-outside-compilation,merge-variables",
    "resource_calls": "isolate-calls,place",
}


@dataclasses.dataclass(frozen=True)
class Input:
    path: Path
    flags: Sequence[str] = ()  # Those that it needs, such as entry points.
    layouts: Sequence[str] = ()  # Megatron's, for a transformer.


class Inputs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.made: dict[str, Input] = {}

    def make(self, name: str, function: str, *arguments: object) -> Input:
        path = self.folder / name
        if name not in self.made:
            self.made[name] = Input(path, **(task(function, *arguments, path) or {}))
        return self.made[name]

    def transformer(self, sizes: Sizes) -> Input:
        """A SavedModel of a training step."""
        return self.make(name_of(sizes), "steps.export", sizes)

    def weightless_transformer(self, sizes: Sizes) -> Input:
        """The same step as a GraphDef, without values or a saver."""
        return self.make(f"{name_of(sizes)}.pb", "steps.export_shapes", sizes)

    def rewriting(self, graph: str, nodes: int) -> Input:
        """One of `REWRITES`, with the flags of `opt` for it."""
        made = self.make(f"{graph}-{nodes}.pb", "large_graphs.write", graph, nodes)
        flags = ["--passes", REWRITES[graph], "--devices", "/device:CPU:0,/device:CPU:1"]
        return dataclasses.replace(made, flags=flags)


def name_of(sizes: Sizes) -> str:
    return "-".join(f"{key}{size}" for key, size in sizes.items())
