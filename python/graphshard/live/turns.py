"""The one lock under which values move between originals and replicas. Calls run without it."""

import collections
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator

from tensorflow.python.eager import context

CHANGED = threading.Condition()
THREAD = threading.local()
POSTPONED = collections.deque[Callable[[], None]]()


@contextlib.contextmanager
def turn() -> Iterator[None]:
    was_inside, THREAD.is_inside = is_in_turn(), True
    try:
        with CHANGED, context.eager_mode():
            yield
    finally:
        THREAD.is_inside = was_inside
        run_postponed()


def is_in_turn() -> bool:
    return getattr(THREAD, "is_inside", False)


def when_free(work: Callable[[], None]) -> None:
    """For the garbage collector, which may interrupt anything and so must not wait."""
    POSTPONED.append(work)
    run_postponed()


def run_postponed() -> None:
    while POSTPONED and not is_in_turn() and CHANGED.acquire(False):
        try:
            with turn():
                if POSTPONED:
                    POSTPONED.popleft()()
        finally:
            CHANGED.release()


class Calls:
    """Those that one session is running. Use it within a turn."""

    def __init__(self) -> None:
        # The thread and the program of each.
        self.running: dict[object, tuple[int, str]] = {}
        # While a thread waits for them to end, no other starts.
        self.waiters = 0

    @property
    def are_own(self) -> bool:
        """Whether this thread is within one of them."""
        return any(thread == threading.get_ident() for thread, _ in self.running.values())

    @property
    def are_over(self) -> bool:
        """A thread's own call, as under a signal handler, could not end while it waits."""
        return all(thread == threading.get_ident() for thread, _ in self.running.values())


def had_to_wait_for(all_calls: Collection[Calls]) -> bool:
    """Waits until they are over. Others take turns meanwhile, so all must then be seen anew."""
    if all(calls.are_over for calls in all_calls):
        return False
    for calls in all_calls:
        calls.waiters += 1
    try:
        return CHANGED.wait_for(lambda: all(calls.are_over for calls in all_calls))
    finally:
        for calls in all_calls:
            calls.waiters -= 1
        CHANGED.notify_all()
