"""The memory that recomputation saves, and the time that it takes."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from bench.inputs import Inputs
from bench.processes import COMMAND, FREEING_AT_ONCE, task
from bench.table import Row, duration, not_measured

MODELS = {"transformer": "transformer", "ResNet-110": "resnet"}
MOST_MEMORY, MOST_TIME = 0.2, 1.25
# Of the original's activations, what the plan with `--memory` may keep.
LOOSE_SHARE = 0.5


def growth_of(inputs: Path, *paths: Path) -> list[float]:
    return list(task("recompute.growth", inputs, paths, **FREEING_AT_ONCE))


def rows_for(name: str, model: Path) -> Iterator[Row]:
    inputs = model.with_suffix(".npz")
    (whole,) = growth_of(inputs, model)
    state = sum(file.stat().st_size for file in (model / "variables").iterdir())
    limit = ["--memory", f"{(state + LOOSE_SHARE * whole) / 2**20:.1f}MiB"]
    outputs = {}
    for flags in (["--recompute", *limit], ["--recompute"], ["--micro-batches", "8"]):
        what, out = f"{name}, `{' '.join(flags)}`", Path(f"{model}{len(flags)}{flags[0]}")
        command = [COMMAND, "shard", str(model), "-o", str(out), "--mesh", "1", *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode == 0:
            outputs[what] = out
        else:
            yield not_measured(what, done.stderr.strip().partition("\n")[0])
    growths = growth_of(inputs, *outputs.values())
    original, *times = task("recompute.seconds", inputs, [model, *outputs.values()])
    for what, growth, seconds in zip(outputs, growths, times, strict=True):
        memory, time = growth / whole, seconds / original
        has_target = what.endswith("`--recompute`")
        yield Row(
            what,
            f"{memory:.2f}x the memory, {time:.2f}x the time",
            f"{growth / 2**20:.0f} MiB and {duration(seconds)}, against "
            f"{whole / 2**20:.0f} MiB and {duration(original)} for the original",
            f"at most {MOST_MEMORY}x and {MOST_TIME}x" if has_target else "",
            not has_target or (memory <= MOST_MEMORY and time <= MOST_TIME),
        )


def memory_for_time(_: Inputs, scratch: Path) -> Iterator[Row]:
    for name, kind in MODELS.items():
        task(f"recompute.export_{kind}", scratch / kind)
        yield from rows_for(name, scratch / kind)
