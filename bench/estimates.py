"""The accuracy of the estimates that the search goes by."""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.inputs import Inputs
from bench.processes import COMMAND, FREEING_AT_ONCE, task
from bench.table import Row, not_measured
from examples.local_cluster import why_no_private_network, write_cluster

MODELS = ("transformer", "MLP", "convolutional")
MOST_ERROR = 0.2
LEAST_CORRELATION = 0.8
# Freed tensors go back to the system at once, so resident memory is what is in use.
ONE_HEAP = FREEING_AT_ONCE | {"MALLOC_ARENA_MAX": "1"}

# Its "bytes" and its "seconds" are each a pair: the estimate, and then what was measured.
Plan = dict[str, Any]


def times_of(plan: Plan) -> str:
    return "{:.0f} ms against {:.0f}".format(*(1e3 * seconds for seconds in plan["seconds"]))


def peak_row(model: str, plan: Plan) -> Row:
    estimated, measured = plan["bytes"]
    error = estimated / measured - 1
    text = (
        f"{estimated / 2**20:.0f} MiB against {measured / 2**20:.0f}; "
        f"{plan['variables'] / 2**20:.0f} of variables, "
        f"{'exact' if plan['is_exact'] else 'WRONG'}; {times_of(plan)}"
    )
    holds = plan["is_exact"] and abs(error) <= MOST_ERROR
    return Row(f"Peak, {model}, {plan['plan']}", f"{error:+.0%}", text, f"{MOST_ERROR:.0%}", holds)


def correlation_row(what: str, plans: list[Plan]) -> Row:
    """Spearman's."""
    estimated, measured = zip(*(plan["seconds"] for plan in plans), strict=True)
    ranks = ([sorted(times).index(time) for time in times] for times in (estimated, measured))
    correlation = statistics.correlation(*ranks)
    ratios = [taken / estimate for estimate, taken in zip(estimated, measured, strict=True)]
    text = f"{len(plans)} plans take {min(ratios):.2f} to {max(ratios):.2f} times their estimates"
    holds = correlation >= LEAST_CORRELATION
    return Row(
        f"Rank correlation, {what}", f"{correlation:.2f}", text, f"{LEAST_CORRELATION}", holds
    )


def estimate_accuracy(_: Inputs, scratch: Path) -> Iterator[Row]:
    hardware = scratch / "measured.hardware"
    task("estimates.calibrate", COMMAND, hardware)
    for model in MODELS:
        plans = task("estimates.in_one_process", model, COMMAND, hardware, scratch, **ONE_HEAP)
        yield from (peak_row(model, plan) for plan in plans)
        yield correlation_row(f"work, {model}", plans)
    what = "transformer on 2 workers"
    if why := why_no_private_network():
        yield not_measured(f"Steps, {what}", f"`unshare -rn` is not allowed: {why}")
    elif len(os.sched_getaffinity(0)) < 2:
        yield not_measured(f"Steps, {what}", "there is one core")
    else:
        cluster = write_cluster(scratch / "cluster", 2)
        plans = task("estimates.over_workers", COMMAND, hardware, scratch, cluster)
        for plan in plans:
            estimated, measured = plan["seconds"]
            error = f"{estimated / measured - 1:+.0%}"
            yield Row(f"Step, {what}, {plan['plan']}", error, times_of(plan))
        yield correlation_row(f"steps, {what}", plans)
