"""Puts simulated GPUs in the place of a process's real ones, for the rest of its life."""

import ctypes
from typing import Any

from graphshard.devices import all_nodes
from graphshard.simulator.activity import Activity, parse_log
from graphshard.simulator.library import load_library

XLA_MARKS = ("_XlaMustCompile", "_XlaCompile")


class SimulatedGpus:
    """All instances are the same GPUs. UnavailableError says why there can be none.

    A Session then gets as many as its `device_count` asks for, even if TensorFlow has started.
    Eager code, and a Session that does not ask, get `listed`; that must be set before the start.
    """

    def __init__(self, listed: int = 0) -> None:
        self._library = load_library()
        self._library.graphshard_take_log.restype = ctypes.c_char_p
        self._library.graphshard_install_gpus(listed)

    def take_activity(self) -> Activity:
        """All since the last call."""
        return parse_log(self._library.graphshard_take_log().decode(errors="replace"))

    def forget(self) -> None:
        """Drops the activity so far. The memory of earlier models counts no more."""
        self._library.graphshard_forget()


def uses_xla(graph: Any) -> bool:
    """Such a GraphDef cannot be simulated, as XLA compiles for the real GPU."""
    parts = (*all_nodes(graph), *graph.library.function)
    if any(node.op.startswith("XlaDynamic") for node in all_nodes(graph)):
        return True
    return any(mark in part.attr and part.attr[mark].b for part in parts for mark in XLA_MARKS)
