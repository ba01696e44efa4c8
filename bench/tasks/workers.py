"""Real speed-up: a training step on one worker process and on two, each pinned to its own core."""

import os
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import tensorflow as tf

from bench.tasks.sessions import TrainingSession
from bench.tasks.timing import median_seconds
from examples import transformer
from examples.local_cluster import Workers
from examples.transformer import Sizes


class PinnedWorkers(Workers):
    def start(self, task: int) -> "subprocess.Popen[str]":
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {sorted(cores)[task]})
        try:
            return super().start(task)
        finally:
            os.sched_setaffinity(0, cores)


def over_workers(
    sizes: dict[str, int], paths: list[str], command: str, cluster: str
) -> dict[str, list[float]]:
    """A model that names no devices runs on the first worker."""
    config, batch = (
        tf.compat.v1.ConfigProto(isolate_session_state=True),
        transformer.batch(Sizes(**sizes)),
    )
    with PinnedWorkers(command, Path(cluster), cpus=1) as workers, ExitStack() as sessions:
        workers.wait_until_serving()
        steps = []
        for path in paths:
            session = sessions.enter_context(closing(TrainingSession(path, workers.target, config)))
            steps.append(partial(session.step, batch))
        return {"seconds": median_seconds(steps), "losses": [step() for step in steps]}
