"""Holds graphshard's estimates against TensorFlow. docs/planning.md has the method."""

import ctypes
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bench.tasks.estimate_models import DEVICES, EXPORTERS, WORKER_PLANS, small_transformer
from bench.tasks.sessions import TrainingSession
from bench.tasks.timing import median_seconds
from bench.tasks.workers import PinnedWorkers

Summary = dict[str, Any]
Step = Callable[[], object]
WARM_STEPS = 2
WATCHED_STEPS = 4
TIMED_STEPS = 7


def calibrate(command: str, hardware: str) -> None:
    subprocess.run([command, "calibrate", "-o", hardware], check=True, stdout=subprocess.DEVNULL)


def shard(command: str, source: Path, number: int, flags: list[str]) -> Summary:
    out = f"{source}-{number}"
    arguments = [command, "shard", str(source), "-o", out, "--json", "--force", *flags]
    summary: Summary = json.loads(subprocess.check_output(arguments))
    return summary


def has_exact_variables(session: Any, summary: Summary) -> bool:
    """Asks each device for the shapes of those that it holds. All of them are float32."""
    shapes = []
    with session.graph.as_default():
        for device in range(DEVICES):
            stages = [i for i, s in enumerate(summary["stages"]) if device in s["devices"]]
            names = [v["name"] for v in summary["variables"] if v.get("stage") in [None, *stages]]
            with tf.device(f"/device:CPU:{device}"):
                handle = partial(tf.raw_ops.VarHandleOp, dtype="float32", shape=None)
                shapes.append(
                    [tf.raw_ops.VariableShape(input=handle(shared_name=n)) for n in names]
                )
    held = [sum(4 * int(np.prod(shape)) for shape in each) for each in session.run(shapes)]
    return held == [device["variable_bytes"] for device in summary["devices"]]


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def growth_in(step: Step) -> int:
    """How far the process's resident memory rises during the step."""
    Path("/proc/self/clear_refs").write_text("5")  # Starts the high-water mark anew.
    before = resident_bytes("VmRSS")
    step()
    return resident_bytes("VmHWM") - before


def processor_seconds(step: Step) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def keep_freed_memory() -> None:
    """As a worker does. Page faults would take longer than many kernels."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    for option, size in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
        ctypes.CDLL(None).mallopt(option, size)


def in_one_process(name: str, command: str, hardware: str, scratch: str) -> list[dict[str, Any]]:
    """For each plan of a model: its estimated and measured bytes, and seconds of work."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        raise RuntimeError("freed tensors must go back to the system, or their memory is reused")
    # A thread for each device lets all work at once, as they would on cores of their own.
    config = tf.compat.v1.ConfigProto(
        device_count={"CPU": DEVICES},
        inter_op_parallelism_threads=DEVICES,
        intra_op_parallelism_threads=1,
    )
    source = Path(scratch, name)
    model, steps = EXPORTERS[name](source), []
    plans: list[dict[str, Any]] = []
    with ExitStack() as sessions:
        for number, (plan, flags) in enumerate(model.plans.items()):
            summary = shard(command, source, number, [*flags, "--hardware", hardware])
            loaded = sessions.enter_context(closing(TrainingSession(summary["output"], "", config)))
            steps.append(partial(loaded.step, model.inputs))
            growths = [growth_in(steps[-1]) for _ in range(WARM_STEPS + WATCHED_STEPS)]
            (estimate,), devices = summary["estimates"], summary["devices"]
            busy = [stage["busy_seconds"] for stage in estimate["stages"]] or [estimate["seconds"]]
            variables = sum(device["variable_bytes"] for device in devices)
            measured = variables + max(growths[WARM_STEPS:])
            plans.append(
                {
                    "plan": plan,
                    "is_exact": has_exact_variables(loaded.session, summary),
                    "variables": variables,
                    "bytes": [sum(device["peak_bytes"] for device in devices), measured],
                    "seconds": [statistics.mean(busy)],
                }
            )
        keep_freed_memory()
        # They take turns, and the shortest counts: others grew the heap, or were disturbed.
        rounds = [[processor_seconds(step) for step in steps] for _ in range(TIMED_STEPS)]
    for each, times in zip(plans, zip(*rounds, strict=True), strict=True):
        each["seconds"].append(min(times) / DEVICES)
    return plans


def over_workers(command: str, hardware: str, scratch: str, cluster: str) -> list[dict[str, Any]]:
    """For each plan on two workers with a core each: a step's estimated and measured seconds."""
    source = Path(scratch, "over workers")
    inputs = small_transformer(source).inputs
    config = tf.compat.v1.ConfigProto(isolate_session_state=True)
    estimates, steps = [], []
    with PinnedWorkers(command, Path(cluster), cpus=1) as workers, ExitStack() as sessions:
        workers.wait_until_serving()
        for number, flags in enumerate(WORKER_PLANS.values()):
            target = ["--cluster", cluster, "--hardware", hardware]
            summary = shard(command, source, number, [*flags, *target])
            loaded = TrainingSession(summary["output"], workers.target, config)
            steps.append(partial(sessions.enter_context(closing(loaded)).step, inputs))
            estimates.append(summary["estimates"][0]["seconds"])
        pairs = zip(WORKER_PLANS, estimates, median_seconds(steps), strict=True)
        return [{"plan": plan, "seconds": seconds} for plan, *seconds in pairs]
