"""The memory of training, in one process and over workers."""

import os
import re
from contextlib import closing
from pathlib import Path

from bench.tasks.sessions import TrainingSession
from examples import transformer
from examples.local_cluster import Workers
from examples.transformer import Sizes
from graphshard.worker import keep_heap_compact

STEPS = 3


def megabytes(process: int, field: str) -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 1024


def peak_megabytes(process: int) -> float:
    return megabytes(process, "VmHWM")


def growth_over_steps(
    sizes: dict[str, int], path: str, devices: int, loader: str, steps: int
) -> dict[str, list[float]]:
    """The loss and the resident megabytes after each tenth of the steps."""
    transformer.use_virtual_cpus(devices)
    step = TrainingSession(path).step if loader == "session" else transformer.load_step(Path(path))
    losses, resident = [], []
    for done in range(1, steps + 1):
        loss = step(transformer.batch(Sizes(**sizes), done))
        if done % (steps // 10) == 0:
            losses.append(loss)
            resident.append(megabytes(os.getpid(), "VmRSS"))
    return {"losses": losses, "resident": resident}


def restore_train_and_save(sizes: dict[str, int], path: str, target: str) -> float:
    """Returns the last loss."""
    with closing(TrainingSession(path, target)) as session:
        losses = [session.step(transformer.batch(Sizes(**sizes), step)) for step in range(STEPS)]
        session.save(f"{path}-trained")
    return losses[-1]


def in_one_process(sizes: dict[str, int], path: str) -> dict[str, float]:
    keep_heap_compact()  # As the workers do.
    loss = restore_train_and_save(sizes, path, "")
    return {"loss": loss, "peak": peak_megabytes(os.getpid())}


def over_workers(sizes: dict[str, int], path: str, command: str, cluster: str) -> dict[str, object]:
    with Workers(command, Path(cluster), cpus=1) as workers:
        workers.wait_until_serving()
        idle = peak_megabytes(workers.processes[0].pid)
        loss = restore_train_and_save(sizes, path, workers.target)
        peaks = [peak_megabytes(process.pid) for process in workers.processes]
    return {"loss": loss, "idle": idle, "peaks": peaks, "client": peak_megabytes(os.getpid())}
