"""graphshard beside its peers."""

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.inputs import REWRITES, Inputs
from bench.processes import COMMAND, graphshard, task, task_and_log
from bench.table import Row, duration, not_measured, ratio, speed_up
from examples.local_cluster import why_no_private_network, write_cluster

MESH = ["--mesh", "data=2,model=4"]
RUNS = 11
COMPILED = {"layers": 24}
STARTED = {"layers": 12}
STEPPED = {"layers": 4, "width": 512, "batch": 16, "length": 64}
OVER_WORKERS = {"layers": 2, "width": 256, "batch": 64, "length": 64}
REWRITTEN_NODES = 100_000


def compile_time(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    model = inputs.transformer(COMPILED)
    ours = graphshard("shard", model.path, "-o", scratch / "out", *MESH, *model.layouts, runs=RUNS)
    logging = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "hlo_pass_pipeline=1"}
    _, log = task_and_log("jax_peer.compile_step", COMPILED, 2, 4, **logging)
    passes = re.findall(r"HLO pass: (?:shardy-xla|spmd-partitioning) time: .*?\((\d+) us\)", log)
    if not passes:
        sys.exit("XLA's log names neither shardy-xla nor spmd-partitioning")
    theirs = sum(map(int, passes)) / 1e6
    yield speed_up("Compile", ours.seconds, theirs, "Shardy and XLA's partitioner", 20)
    yield Row(
        "Compile, peak memory", f"{ours.megabytes:.0f} MB", "", "150 MB", ours.megabytes < 150
    )


def start_time(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    model, out = inputs.transformer(STARTED), scratch / "out"
    ours = graphshard("shard", model.path, "-o", out, *MESH, *model.layouts).seconds
    ours += task("steps.load_and_first_step", STARTED, out, 8)
    for peer, target in (("DTensor", 5), ("MirroredStrategy", 0)):
        theirs = task("steps.peer_first_step", peer, STARTED, 2, 4)
        yield speed_up("Start", ours, theirs, peer, target)
    whole = task("steps.load_and_first_step", STARTED, model.path, 1)
    yield speed_up("Start", ours, whole, "the unsharded model")


def step_time(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    model = inputs.transformer(STEPPED)
    plans = {
        "data parallel": ["--mesh", "data=2", "--shard-update"],
        "tensor parallel": ["--mesh", "model=2", *model.layouts],
    }
    peers = {
        "data parallel, DTensor": ("DTensor", 2, 1),
        "data parallel, MirroredStrategy": ("MirroredStrategy", 2, 1),
        "tensor parallel, DTensor": ("DTensor", 1, 2),
    }
    for name, flags in plans.items():
        graphshard("shard", model.path, "-o", scratch / name, *flags)
    paths = [model.path, *(scratch / name for name in plans)]
    whole, *others = task("steps.steady_steps", STEPPED, 2, paths, list(peers.values()))
    for name, seconds in zip([*plans, *peers], others, strict=True):
        measured = f"{duration(seconds)} against {duration(whole)} unsharded"
        yield ratio(f"Step, {name}", seconds / whole, measured, 1.1 if name in plans else None)


def worker_speed_up(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    what = "Step on 2 workers"
    if why := why_no_private_network():
        yield not_measured(what, f"`unshare -rn` is not allowed: {why}")
    elif len(os.sched_getaffinity(0)) < 2:
        yield not_measured(what, "there is one core")
    else:
        whole, out = inputs.transformer(OVER_WORKERS).path, scratch / "out"
        cluster = write_cluster(scratch / "cluster", 2)
        graphshard("shard", whole, "-o", out, "--mesh", "data=2", "--cluster", cluster)
        staged = scratch / "staged"
        stages = ("--mesh", "stage=2", "--pipeline", "stage", "--micro-batches", "8")
        graphshard("shard", whole, "-o", staged, *stages, "--cluster", cluster)
        seen = task("workers.over_workers", OVER_WORKERS, [whole, out, staged], COMMAND, cluster)
        (one, two, in_stages), (want, *others) = seen["seconds"], seen["losses"]
        if not all(math.isclose(got, want, rel_tol=1e-3) for got in others):
            sys.exit(f"two workers reach the losses {others}, and one {want}")
        yield speed_up(what, two, one, "1 worker", 1.3)
        yield speed_up(f"{what}, in 2 stages", in_stages, one, "1 worker", 1.45)
        seen = task("workers.over_workers_with_key", OVER_WORKERS, out, COMMAND, scratch)
        (plain, with_key), (want, got) = seen["seconds"], seen["losses"]
        if not math.isclose(got, want, rel_tol=1e-3):
            sys.exit(f"workers with a key reach the loss {got}, and those without {want}")
        measured = f"{duration(with_key)} against {duration(plain)} without one"
        yield ratio(f"{what}, with a key", with_key / plain, measured)


def rewrite_time(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    for graph in REWRITES:
        source = inputs.rewriting(graph, REWRITTEN_NODES)
        ours = graphshard("opt", source.path, "-o", scratch / "out.pb", *source.flags, runs=RUNS)
        theirs = task("large_graphs.time_import", source.path)
        yield speed_up(f"Rewrites, `{graph}`", ours.seconds, theirs, "`tf.import_graph_def`", 30)
