"""Runs the command, and the functions of bench/tasks, in processes of their own.

This process never imports a framework: a child's peak memory starts from its parent's.
"""

import dataclasses
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from examples.local_cluster import LOOPBACK_ONLY

COMMAND = os.environ.get("GRAPHSHARD", str(Path(sys.executable).with_name("graphshard")))
# Freed tensors go back to the system at once, so resident memory is what is in use. Where
# TensorFlow uses oneDNN, it also brings an allocator that keeps all that it has had.
FREEING_AT_ONCE = {"MALLOC_MMAP_THRESHOLD_": "16384", "TF_ENABLE_ONEDNN_OPTS": "0"}


def task_and_log(name: str, *arguments: object, **variables: str) -> tuple[Any, str]:
    """Calls `module.function` in a new Python, with these environment variables."""
    module, function = name.split(".")
    wrapper = LOOPBACK_ONLY if function.startswith("over_workers") else []
    call = "import json, os, sys; sys.path.append('python'); "
    call += f"from bench.tasks.{module} import {function} as f; "
    # Freeing large graphs would take seconds.
    call += "print(json.dumps(f(*json.loads(sys.argv[1]))), flush=True); os._exit(0)"
    command = [*wrapper, sys.executable, "-c", call, json.dumps(arguments, default=str)]
    environment = {"GRAPHSHARD_PYTHON": sys.executable} | os.environ | variables
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode != 0:
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def task(name: str, *arguments: object, **variables: str) -> Any:
    return task_and_log(name, *arguments, **variables)[0]


@dataclasses.dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float
    passes: dict[str, float]  # Seconds by name, with --time-passes.


def run_once(arguments: tuple[object, ...]) -> Run:
    command = [COMMAND, *map(str, arguments), "--force"]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    log = child.stderr.read() if child.stderr else ""
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        sys.exit(f"graphshard {arguments[0]} failed:\n{log}")
    passes = {name: float(ms) / 1e3 for ms, name in re.findall(r"([\d.]+) ms  (\S+)", log)}
    return Run(seconds, usage.ru_maxrss / 1024, passes)


def graphshard(*arguments: object, runs: int = 1) -> Run:
    """The command's median times, and its peak memory."""
    each = [run_once(arguments) for _ in range(runs)]
    return Run(
        statistics.median(run.seconds for run in each),
        max(run.megabytes for run in each),
        {name: statistics.median(run.passes[name] for run in each) for name in each[0].passes},
    )
