"""How graphshard's time and memory grow with devices and with nodes."""

from collections.abc import Iterator
from pathlib import Path

from bench.inputs import REWRITES, Input, Inputs
from bench.processes import Run, graphshard
from bench.speed import MESH, REWRITTEN_NODES, RUNS
from bench.table import Row, duration, ratio

# Its batch has a row for each of the larger mesh's replicas.
SPREAD = {"layers": 12, "batch": 128}
DEPTHS = [{"layers": 8}, {"layers": 80}]
NODE_COUNTS = [REWRITTEN_NODES // 10, REWRITTEN_NODES]


def device_growth(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    model, out = inputs.transformer(SPREAD), scratch / "out"
    before, each_megabyte = [], []
    for mesh in ("data=2,model=4", "data=128,model=8"):
        flags = ["--mesh", mesh, "--time-passes", *model.layouts]
        passes = graphshard("shard", model.path, "-o", out, *flags, runs=RUNS).passes
        before.append(sum(list(passes.values())[: list(passes).index("emit")]))
        megabytes = (out / "saved_model.pb").stat().st_size / 2**20
        each_megabyte.append((passes["emit"] + passes["write"]) / megabytes)
    for what, (few, many) in (
        ("all before emission", before),
        ("emission for each MB of output", each_megabyte),
    ):
        measured = f"{many * 1e3:.1f} ms against {few * 1e3:.1f} ms"
        yield ratio(f"1,024 devices against 8, {what}", many / few, measured, 1.25)


def tenfold(what: str, small: Run, large: Run) -> Iterator[Row]:
    what = f"Ten times the nodes, {what}"
    times = f"{duration(large.seconds)} against {duration(small.seconds)}"
    yield ratio(f"{what}, time", large.seconds / small.seconds, times, 13)
    sizes = f"{large.megabytes:.0f} MB against {small.megabytes:.0f} MB"
    yield ratio(f"{what}, memory", large.megabytes / small.megabytes, sizes, 13)


def node_growth(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    def run(command: str, source: Input, *flags: str) -> Run:
        flags = (*flags, *source.flags, *source.layouts)
        return graphshard(command, source.path, "-o", scratch / "out.pb", *flags, runs=RUNS)

    yield from tenfold(
        "`shard`", *(run("shard", inputs.weightless_transformer(sizes), *MESH) for sizes in DEPTHS)
    )
    for graph in REWRITES:
        yield from tenfold(
            f"`{graph}`", *(run("opt", inputs.rewriting(graph, nodes)) for nodes in NODE_COUNTS)
        )
