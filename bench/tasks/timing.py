"""Wall-clock time."""

import statistics
import time
from collections.abc import Callable, Sequence

LEAST_ROUNDS = 7
# A few runs of a short action are mostly noise.
LEAST_SECONDS = 5


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def median_seconds(actions: Sequence[Callable[[], object]]) -> list[float]:
    """After two runs to warm up. They take turns, so that a busy machine slows all alike."""
    rounds: list[list[float]] = []
    while len(rounds) < 2 + LEAST_ROUNDS or sum(map(sum, rounds[2:])) < LEAST_SECONDS:
        rounds.append([seconds(action) for action in actions])
    return [statistics.median(times) for times in zip(*rounds[2:], strict=True)]
