"""Reads a cluster in the form of TF_CONFIG."""

import json
import os
import re
from pathlib import Path

from graphshard.errors import Error

Jobs = dict[str, dict[int, str]]


def read_cluster(path: str | None) -> tuple[Jobs, tuple[str, int] | None]:
    """Each job's addresses by task number, and the task that the file names, if any."""
    source = path or "$TF_CONFIG"
    try:
        text = Path(path).read_bytes() if path else os.environ.get("TF_CONFIG")
        if text is None:
            raise Error("name the cluster with --cluster FILE, or set TF_CONFIG")
        config = json.loads(text)
    except OSError as error:
        raise Error(f"cannot read {source}: {error.strerror}") from error
    except ValueError as error:
        raise Error(f"{source} is not JSON: {error}") from error
    try:
        jobs: Jobs = {}
        for job, tasks in config.get("cluster", config).items():
            numbered = enumerate(tasks) if isinstance(tasks, list) else tasks.items()
            jobs[job] = {int(number): address for number, address in numbered}
            if not all(re.fullmatch(r".+:\d+", address) for address in jobs[job].values()):
                raise Error(f'{source}: each address of "{job}" must be "host:port"')
        task = config.get("task")
        return jobs, (task["type"], int(task["index"])) if task else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        form = '{"cluster": {"worker": ["host:port", ...]}, "task": {"type": "worker", "index": 0}}'
        raise Error(f"{source} is not of the form {form}") from error
