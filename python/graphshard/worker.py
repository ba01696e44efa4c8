"""`graphshard worker`: TensorFlow's gRPC server, for one task of a cluster."""

import argparse
import ctypes
import os
import platform
import re
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from graphshard.cluster import Jobs, read_cluster
from graphshard.console import at_least, complain, import_tensorflow, new_parser
from graphshard.errors import Error

WARNING = (
    "it listens on every network interface and has no authentication: "
    "whoever reaches the port can run code and read files as this user"
)
EXAMPLES = """Examples:
  # Serve the second worker of a cluster, with 4 CPU devices.
  graphshard worker --cluster cluster.json --task 1 --cpus 4
"""


def job_and_index(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(?:(\w+):)?(\d+)", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form 1, worker:1 or chief:0")
    return match[1] or "worker", int(match[2])


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    description = f"Serve one task of a TensorFlow cluster until it is stopped; {WARNING}."
    parser = new_parser("worker", textwrap.fill(description), EXAMPLES)
    add = parser.add_argument
    add("--cluster", metavar="FILE", help="a file in TF_CONFIG's form (default: $TF_CONFIG)")
    add("--task", metavar="[JOB:]N", type=job_and_index, help="default: the file's `task`")
    add(
        "--cpus",
        metavar="N",
        type=at_least(int, 1),
        default=1,
        help="how many CPU devices to offer",
    )
    return parser.parse_args(arguments)


def keep_heap_compact() -> None:
    """Must come before TensorFlow starts its threads.

    By default glibc gives each thread a heap that keeps all it ever held, tensors of up to 32 MiB
    among it. For a worker that comes to more than its variables.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(arena_max, (os.cpu_count() or 1) // 8 + 1)
    mallopt(mmap_threshold, 8 << 20)
    mallopt(trim_threshold, 64 << 20)


def threads_for_ops() -> int:
    """0 leaves the number to TensorFlow.

    These threads also answer other workers' requests for tensors. With one for each core, as by
    default, a worker that computes keeps the others waiting.
    """
    spare = 2
    return 0 if "TF_NUM_INTEROP_THREADS" in os.environ else len(os.sched_getaffinity(0)) + spare


def start_server(jobs: Jobs, job: str, index: int, cpus: int) -> Any:
    keep_heap_compact()
    tf = import_tensorflow("worker")
    config = tf.compat.v1.ConfigProto(
        device_count={"CPU": cpus}, inter_op_parallelism_threads=threads_for_ops()
    )
    # Without a leader, collective ops between processes never start.
    first = next((name for name in ("chief", "worker") if jobs.get(name)), job)
    config.experimental.collective_group_leader = f"/job:{first}/replica:0/task:{min(jobs[first])}"
    try:
        return tf.distribute.Server(jobs, job, index, protocol="grpc", config=config)
    except tf.errors.OpError as error:
        address = jobs[job][index]
        raise Error(f"cannot serve {address}; is its port in use? {error.message}") from error


def main(command: str, arguments: Sequence[str]) -> int:
    options = parse_arguments(arguments)
    # Python's own handler cannot run while the server is waited for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        jobs, own_task = read_cluster(options.cluster)
        if not (task := options.task or own_task):
            raise Error("say which task to serve with --task")
        job, index = task
        if index not in jobs.get(job, {}):
            raise Error(f"the cluster has no task {job}:{index}")
        server = start_server(jobs, job, index, options.cpus)
    except Error as error:
        return complain(error)
    print(f"graphshard: warning: {WARNING}", file=sys.stderr)
    print(f"serving /job:{job}/task:{index} at {jobs[job][index]}", flush=True)
    server.join()
    return 0
