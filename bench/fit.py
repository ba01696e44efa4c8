"""Keras's `fit` after `distribute`, against plain Keras and MirroredStrategy."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from bench.inputs import Inputs
from bench.processes import task
from bench.table import Row, ratio

MOST_LARGE_STEP = 1.1
STARTS = 3


def rows_for(size: str) -> Iterator[Row]:
    ours, plain, mirrored = task(
        "fit.seconds_for_a_step", size, ["graphshard", "plain", "mirrored"]
    )
    what = f"A step of `fit`, {size} model"
    for peer, theirs, most in (
        ("plain Keras", plain, MOST_LARGE_STEP if size == "large" else None),
        ("MirroredStrategy", mirrored, 1),
    ):
        measured = f"{ours * 1e3:.3g} ms against {theirs * 1e3:.3g} ms for {peer}"
        yield ratio(what, ours / theirs, measured, most)
    starts = [
        [task("fit.seconds_to_start", size, way) for way in ("graphshard", "mirrored")]
        for _ in range(STARTS)
    ]
    ours, mirrored = map(statistics.median, zip(*starts, strict=True))
    measured = f"{ours:.2f} s against {mirrored:.2f} s for MirroredStrategy"
    yield ratio(f"Until the first step is done, {size} model", ours / mirrored, measured, 1)


def fit_time(_: Inputs, scratch: Path) -> Iterator[Row]:
    for size in ("small", "large"):
        yield from rows_for(size)
