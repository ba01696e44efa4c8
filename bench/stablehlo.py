"""A step as StableHLO, against the same step written in JAX, and against TensorFlow's output."""

from collections.abc import Iterator
from pathlib import Path

from bench.inputs import Inputs
from bench.processes import graphshard, task
from bench.speed import STEPPED
from bench.table import Row, ratio

MODELS = {"small": {"layers": 4, "batch": 8}, "large": STEPPED}
MOST_OF_JAX = 1.1


def step_time(inputs: Inputs, scratch: Path) -> Iterator[Row]:
    for name, sizes in MODELS.items():
        model, paths = inputs.transformer(sizes), []
        for emit in ("stablehlo", "tensorflow"):
            paths.append(out := scratch / f"{name}-{emit}")
            flags = ["--mesh", "data=2,model=2", "--emit", emit, *model.layouts]
            graphshard("shard", model.path, "-o", out, *flags)
        ours, *others = task("jax_peer.steady_steps", sizes, 2, 2, *paths)
        peers = {"JAX": MOST_OF_JAX, "the output for TensorFlow": None}
        for (peer, most), theirs in zip(peers.items(), others, strict=True):
            measured = f"{ours * 1e3:.3g} ms against {theirs * 1e3:.3g} ms for {peer}"
            yield ratio(f"A step as StableHLO, {name} model", ours / theirs, measured, most)
