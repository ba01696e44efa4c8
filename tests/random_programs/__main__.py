"""Runs random programs, and prints each fault with its seed. The status is 1 if there is one."""

import argparse
import collections
import ctypes
import gc
import multiprocessing
import os
import random
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

os.environ.update(
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    CUDA_VISIBLE_DEVICES="",
    TF_CPP_MIN_LOG_LEVEL="3",
    TF_RUN_EAGER_OP_AS_FUNCTION="0",
    GRAPHSHARD_VERIFY_EACH="1",
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="16",
    XLA_FLAGS="--xla_backend_optimization_level=0",
)

import tensorflow as tf

from .failure_trial import FailureTrial
from .lower_trial import LowerTrial
from .over_time import SHARES, NetworkTrial, over_time
from .reshard_trial import ReshardTrial
from .shard_trial import MOST_DEVICES, ShardTrial
from .shrink import shrink, symptom
from .threads_trial import ThreadsTrial
from .trial import AGREED, FAULT, Compiler, Verdict

COMMAND = Path(os.environ.get("GRAPHSHARD", Path(__file__).parents[2] / "build/release/graphshard"))
# The trials of each kind of run, and their shares.
KINDS = {
    "shard": {ShardTrial: 80, FailureTrial: 14, ThreadsTrial: 6},
    "failure": {FailureTrial: 1},
    "threads": {ThreadsTrial: 1},
    "network": {NetworkTrial: 1},
    "lower": {LowerTrial: 1},
    "reshard": {ReshardTrial: 1},
}
# TensorFlow keeps every kernel that has run eagerly, so a worker does not live long.
SEEDS_FOR_A_WORKER = 500
SECONDS_FOR_A_STEP = 150  # Longer than a compile or a call may take.


def work(options, seeds, symptoms, compiler, pipe):
    """Sends the verdict that holds if TensorFlow crashes next, and each seed's final one."""
    libc, perturb, no_huge_pages = ctypes.CDLL(None), -6, 41
    libc.mallopt(perturb, 0x81)  # A result left unset must not be zero by luck.
    libc.prctl(no_huge_pages, 1, 0, 0, 0)  # Clearing them would be most of a tiny compile.
    gc.freeze()
    tf.debugging.disable_traceback_filtering()
    warnings.simplefilter("ignore")
    tf.get_logger().setLevel("CRITICAL")
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    devices = [tf.config.LogicalDeviceConfiguration()] * MOST_DEVICES
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    shares, tables = KINDS[options.kind], compiler.tables()
    if options.stablehlo:
        tables = [entry for entry in tables if entry["stablehlo"]]
    makers = {kind: kind.makers(tables) for kind in shares}
    for seed in seeds:
        (kind,) = random.Random(f"kind {seed}").choices(list(shares), list(shares.values()))
        trial = kind.generate(seed, makers[kind])
        if options.kind not in ("lower", "reshard"):
            trial = over_time(trial, seed, makers[kind], SHARES[options.over_time])
        if options.stablehlo:
            trial = trial.on_xla()
        if options.gpus:
            trial = trial.on_gpus(random.Random(f"gpus {seed}"))
        crash = Verdict(FAULT, f"TensorFlow crashes or hangs on the output\n{trial}")
        compiler.announce = lambda crash=crash: pipe.send((False, crash))
        verdict = trial.judge(compiler)
        if verdict.kind == FAULT and symptoms[symptom(verdict.message)] < options.shrink:
            symptoms[symptom(verdict.message)] += 1
            unshrunk = Verdict(FAULT, f"{verdict.message}\n{trial}")
            compiler.announce = lambda unshrunk=unshrunk: pipe.send((False, unshrunk))
            compiler.announce()
            trial, verdict = shrink(trial, verdict, compiler)
            verdict.message += f"\n{trial}"
        pipe.send((True, verdict))


def verdicts(options, seeds, compiler):
    """Each seed with its verdict. Some kernels crash or hang, so a child does the work."""
    seeds, symptoms = collections.deque(seeds), collections.Counter()
    while seeds:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        batch = list(seeds)[:SEEDS_FOR_A_WORKER]
        arguments = (options, batch, symptoms, compiler, sender)
        worker = multiprocessing.get_context("fork").Process(
            target=work, args=arguments, daemon=True
        )
        worker.start()
        sender.close()
        for _ in batch:
            is_final, verdict = False, Verdict("crashing or hanging TensorFlow unsharded")
            try:
                while not is_final:
                    if not receiver.poll(SECONDS_FOR_A_STEP):
                        worker.kill()
                    is_final, verdict = receiver.recv()
            except EOFError:
                worker.join()
                if worker.exitcode > 0:
                    sys.exit(f"the generator failed at seed {seeds[0]}")
            symptoms[symptom(verdict.message.split("\n")[0])] += verdict.kind == FAULT
            yield seeds.popleft(), verdict
            if not is_final:
                break
        worker.join()


def main():
    parser = argparse.ArgumentParser("./dev random", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=1000, help="how many seeds")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("--kind", choices=KINDS, default="shard", help="what to try")
    parser.add_argument("--seeds", type=int, nargs="+", help="just these seeds")
    parser.add_argument("--gpus", action="store_true", help="run the outputs on simulated GPUs")
    parser.add_argument(
        "--stablehlo", action="store_true", help="emit StableHLO, and run it by JAX"
    )
    parser.add_argument(
        "--over-time",
        choices=SHARES,
        default="sometimes",
        help="when to draw --micro-batches, --recompute and --pipeline",
    )
    parser.add_argument("--shrink", type=int, default=5, help="how many faults of a kind to shrink")
    parser.add_argument("--verbose", action="store_true", help="print every verdict")
    options = parser.parse_args()
    if options.stablehlo and (options.gpus or options.kind == "reshard"):
        parser.error("--stablehlo goes with the outputs of shard and lower, on CPUs")
    seeds = options.seeds or range(options.first, options.first + options.count)
    counts, features, ops = collections.Counter(), collections.Counter(), set()
    with tempfile.TemporaryDirectory() as folder:
        compiler = Compiler(COMMAND, Path(folder))
        for seed, verdict in verdicts(options, seeds, compiler):
            counts[verdict.kind] += 1
            ops |= verdict.ops
            features.update(verdict.features)
            if verdict.kind == FAULT or options.verbose:
                text = textwrap.indent(verdict.message, "    ")
                print(f"Seed {seed}: {verdict.kind}\n{text}".strip(), flush=True)
    with_rules = {entry["op"] for entry in compiler.tables() if entry["splits"]}
    covered = f"{len(ops & with_rules)} of the {len(with_rules)} ops that have rules"
    print(f"{counts.pop(AGREED, 0)} agreed, with {covered}")
    print("Among them:", ", ".join(f"{n} {name}" for name, n in features.most_common()))
    print(f"{counts[FAULT]} faults")
    print("Not compared:", ", ".join(f"{n} {kind}" for kind, n in counts.items() if kind != FAULT))
    print(f"{sum(os.times()[:4]):.0f} CPU seconds")
    sys.exit(counts[FAULT] > 0)


main()
