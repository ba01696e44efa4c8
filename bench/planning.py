"""The search's time."""

from collections.abc import Iterator
from pathlib import Path

from bench.inputs import Inputs
from bench.processes import graphshard
from bench.table import Row, duration

MEDIUM = {"layers": 24, "width": 1024, "heads": 16, "vocabulary": 50257, "length": 1024}
GPT3 = {"layers": 96, "width": 12288, "heads": 96, "vocabulary": 50257, "length": 2048}


def planning_time(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    for sizes, devices, hardware, target in (
        (MEDIUM | {"batch": 16}, 8, "a100", 2),
        (GPT3 | {"batch": 128}, 1024, "h100", 10),
    ):
        model, plan = inputs.weightless_transformer(sizes), scratch / "plan"
        flags = ["--mesh", devices, "--auto", "--hardware", hardware, "--save-layouts", plan]
        ours = graphshard("shard", model.path, *model.flags, *flags, "--dry-run", runs=3)
        lines = plan.read_text().splitlines()
        yield Row(
            f"Planning, {sizes['layers']} layers on {devices} {hardware}",
            duration(ours.seconds),
            f"{ours.megabytes:.0f} MB; {lines[1]}, {len(lines)} lines",
            f"{target} s",
            ours.seconds < target,
        )
