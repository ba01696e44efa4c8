"""The memory of training."""

import math
from collections.abc import Iterator
from pathlib import Path

from bench.inputs import Inputs
from bench.processes import COMMAND, graphshard, task
from bench.table import Row, not_measured
from examples.local_cluster import why_no_private_network, write_cluster

LARGE = {"layers": 14, "width": 1024, "batch": 4, "length": 4}
TINY = {"layers": 1, "width": 16, "heads": 2, "vocabulary": 32, "batch": 8, "length": 4}
STEPS = 2000


def peak_memory(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    if why := why_no_private_network():
        yield not_measured("Memory", f"`unshare -rn` is not allowed: {why}")
        return
    model, out = inputs.transformer(LARGE).path, scratch / "out"
    cluster = write_cluster(scratch / "cluster", 4)
    state = sum(file.stat().st_size for file in (model / "variables").iterdir()) / 2**20
    flags = ["--mesh", "data=4", "--cluster", cluster, "--shard-weights"]
    own = graphshard("shard", model, "-o", out, *flags).megabytes
    yield Row("Memory, `shard`", f"{own:.0f} MB", f"{state:.0f} MB of state", "200 MB", own < 200)
    one = task("memory.in_one_process", LARGE, model)
    many = task("memory.over_workers", LARGE, out, COMMAND, cluster)
    idle, whole = many["idle"], one["peak"] - many["idle"]
    yield Row(
        "Memory, the client",
        f"{many['client']:.0f} MB",
        f"an idle process {idle:.0f} MB; loss {many['loss']:.5f} against {one['loss']:.5f}",
        "the same loss",
        math.isclose(many["loss"], one["loss"], rel_tol=1e-3),
    )
    for number, peak in enumerate(many["peaks"]):
        share = (peak - idle) / whole
        measured = f"{peak - idle:.0f} MB above idle against {whole:.0f} MB for one process"
        yield Row(f"Memory, worker {number}", f"{share:.0%}", measured, "40%", share <= 0.4)


def memory_growth(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    model, out = inputs.transformer(TINY), scratch / "out"
    flags = ["--mesh", "data=2,model=2", "--shard-weights", *model.layouts]
    graphshard("shard", model.path, "-o", out, *flags)
    for loader in ("session", "eager"):
        run = task("memory.growth_over_steps", TINY, out, 4, loader, STEPS)
        (first, *_, last), losses = run["resident"], run["losses"]
        yield Row(
            f"Leaks, {loader}",
            f"{last - first:+.1f} MB",
            f"{first:.1f} MB after {STEPS // 10} steps, {last:.1f} MB after {STEPS:,}; "
            f"loss {losses[0]:.3f}, then {losses[-1]:.3f}",
            "under 2 MB, and a falling loss",
            last - first < 2 and losses[-1] < losses[0],
        )
