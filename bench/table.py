"""The benchmarks' results, as the Markdown table of docs/performance.md."""

import dataclasses
import os
import platform
import re
from importlib import metadata
from pathlib import Path

HEADER = "| What | Result | Measured | Target |\n|---|---|---|---|"


@dataclasses.dataclass(frozen=True)
class Row:
    what: str
    result: str
    measured: str
    target: str = ""
    holds: bool = True

    def __str__(self) -> str:
        target = self.target if self.holds else f"{self.target} **missed**".strip()
        return f"| {self.what} | {self.result} | {self.measured} | {target} |"


def not_measured(what: str, why: str) -> Row:
    return Row(what, "not measured", why, holds=False)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.0f} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def speed_up(what: str, ours: float, theirs: float, peer: str, target: float = 0) -> Row:
    return Row(
        what,
        f"{theirs / ours:.1f}x as fast",
        f"{duration(ours)} against {duration(theirs)} for {peer}",
        f"{target}x" if target else "",
        theirs >= target * ours,
    )


def ratio(what: str, value: float, measured: str, most: float | None = None) -> Row:
    if most is None:
        return Row(what, f"{value:.2f}x", measured)
    return Row(what, f"{value:.2f}x", measured, f"at most {most:g}x", value <= most)


def version_of(*names: str) -> str:
    """Of the first package that is installed."""
    found = (package.version for name in names for package in metadata.distributions(name=name))
    return next(found, "absent")


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    tensorflow = version_of("tensorflow", "tensorflow-cpu")
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {(names or [platform.machine()])[0]} "
        f"with {gigabytes:.0f} GiB of memory,\n"
        f"with TensorFlow {tensorflow} and JAX {version_of('jax')}."
    )
