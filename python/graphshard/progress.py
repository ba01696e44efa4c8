"""A line on the terminal that says what long work is doing."""

import sys
import threading
import time

QUIET_SECONDS = 0.5
REFRESH_SECONDS = 0.1
ERASE_LINE = "\r\x1b[K"


class Progress:
    """Shows nothing for short work, or where standard error is not a terminal."""

    def __init__(self, step: str) -> None:
        self._step = step
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __call__(self, step: str) -> None:
        self._step = step

    def __enter__(self) -> "Progress":
        if sys.stderr is not None and sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *raised: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show(self) -> None:
        start = time.monotonic()
        if self._done.wait(QUIET_SECONDS):
            return
        while True:
            line = f"graphshard: {self._step} ({time.monotonic() - start:.0f} s)"
            print(ERASE_LINE + line, end="", file=sys.stderr, flush=True)
            if self._done.wait(REFRESH_SECONDS):
                break
        print(ERASE_LINE, end="", file=sys.stderr, flush=True)
