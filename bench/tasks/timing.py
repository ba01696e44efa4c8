"""Wall-clock time."""

import statistics
import time
from collections.abc import Callable, Sequence


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def median_seconds(actions: Sequence[Callable[[], object]]) -> list[float]:
    """After two runs to warm up. They take turns, so that a busy machine slows all alike."""
    rounds = [[seconds(action) for action in actions] for _ in range(9)]
    return [statistics.median(times) for times in zip(*rounds[2:], strict=True)]
