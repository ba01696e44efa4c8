"""./dev bench [NAME...]: prints a table of results, each beside a peer measured in the same run.

With no NAME, those of docs/performance.md:
compile    shard a 24-layer transformer, file to file, against Shardy's and XLA's passes
start      shard, load and first step of 12 layers, against DTensor and MirroredStrategy
step       one step on 2 devices, and those peers', against the unsharded model
workers    one step on 2 worker processes against 1, each pinned to its own core
rewrites   passes on 100,000 nodes, file to file, against tf.import_graph_def
devices    sharding for 1,024 devices against 8
nodes      time and memory for ten times the nodes

Only by name:
gpus       copies, bytes, waits and memory of a step on 8 simulated GPUs, against MirroredStrategy
memory     2 GB of weights and Adam slots over 4 workers, against one process
leaks      resident memory over 2,000 training steps with --shard-weights
recompute  memory and time of a transformer's and a ResNet's step with --recompute
planning   --auto on 24 layers for 8 devices, and on 175 billion parameters for 1,024
estimates  estimated memory and time of many plans, against what TensorFlow takes
fit        Keras's `fit` on 2 devices, against plain Keras and MirroredStrategy
stablehlo  a step with --emit stablehlo, against JAX by hand and against TensorFlow's output
tokens     a token of distilgpt2's `generate` on 2 devices, against the original
weights    memory for sharding a Llama of 2 GB from safetensors, against an idle TensorFlow

Exits 1 if a target is missed.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import (
    estimates,
    fit,
    gpus,
    growth,
    memory,
    models,
    planning,
    recompute,
    speed,
    stablehlo,
    table,
)
from bench.inputs import REWRITES, Inputs

USUAL = {
    "compile": speed.compile_time,
    "start": speed.start_time,
    "step": speed.step_time,
    "workers": speed.worker_speed_up,
    "rewrites": speed.rewrite_time,
    "devices": growth.device_growth,
    "nodes": growth.node_growth,
}
BENCHMARKS = USUAL | {
    "gpus": gpus.traffic_and_memory,
    "memory": memory.peak_memory,
    "leaks": memory.memory_growth,
    "recompute": recompute.memory_for_time,
    "planning": planning.planning_time,
    "estimates": estimates.estimate_accuracy,
    "fit": fit.fit_time,
    "stablehlo": stablehlo.step_time,
    "tokens": models.token_time,
    "weights": models.import_memory,
}


def make_usual_inputs(inputs: Inputs) -> None:
    """On all cores, before anything is timed. The slowest come first."""
    models = [speed.COMPILED, speed.STARTED, speed.STEPPED, speed.OVER_WORKERS, growth.SPREAD]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = [
            *(
                pool.submit(inputs.rewriting, g, n)
                for n in growth.NODE_COUNTS[::-1]
                for g in REWRITES
            ),
            *(pool.submit(inputs.weightless_transformer, sizes) for sizes in growth.DEPTHS[::-1]),
            *(pool.submit(inputs.transformer, sizes) for sizes in models),
        ]
    for job in jobs:
        job.result()
    os.sync()  # Or the kernel would write them out during the first benchmark.


def main(names: list[str]) -> int:
    if not set(names) <= set(BENCHMARKS):
        print(__doc__, file=sys.stderr)
        return 2
    print(f"{table.machine()}\n\n{table.HEADER}", flush=True)
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder))
        if not names:
            make_usual_inputs(inputs)
        for name in names or USUAL:
            for row in BENCHMARKS[name](inputs, Path(tempfile.mkdtemp(dir=folder))):
                print(row, flush=True)
                missed |= not row.holds
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
