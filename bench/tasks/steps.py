"""Exports the transformer, and times its training steps."""

import fnmatch
from functools import partial
from pathlib import Path

from bench.tasks import peers
from bench.tasks.timing import median_seconds, seconds
from examples import transformer
from examples.transformer import Sizes


def export(sizes: dict[str, int], path: str) -> dict[str, list[str]]:
    transformer.export(Sizes(**sizes), Path(path))
    return {"layouts": transformer.layout_flags()}


def export_shapes(sizes: dict[str, int], path: str) -> dict[str, list[str]]:
    flags = transformer.export_shapes(Sizes(**sizes), Path(path))
    return {"flags": flags, "layouts": transformer.layout_flags()}


def split_dimension(weight: str) -> int | None:
    """For peers, which must be told of the bias that graphshard splits by propagation."""
    patterns = transformer.SPLIT_DIMENSIONS | {"l*_b1": 0}
    return next(
        (d for pattern, d in patterns.items() if fnmatch.fnmatchcase(weight, pattern)), None
    )


def load_and_first_step(sizes: dict[str, int], path: str, devices: int) -> float:
    transformer.use_virtual_cpus(devices)
    inputs = transformer.batch(Sizes(**sizes))
    return seconds(lambda: transformer.load_step(Path(path))(inputs))


def peer_step(peer: str, sizes: dict[str, int], data: int, model: int) -> peers.Step:
    if peer == "DTensor":
        return peers.dtensor_step(Sizes(**sizes), data, model, split_dimension)
    return peers.mirrored_step(Sizes(**sizes), data * model)


def peer_first_step(peer: str, sizes: dict[str, int], data: int, model: int) -> float:
    """Without the time to make the variables and to trace the step."""
    transformer.use_virtual_cpus(data * model)
    return seconds(peer_step(peer, sizes, data, model))


def steady_steps(
    sizes: dict[str, int], devices: int, paths: list[str], others: list[tuple[str, int, int]]
) -> list[float]:
    """The median step of each model, and then of each peer on its mesh."""
    transformer.use_virtual_cpus(devices)
    inputs = transformer.batch(Sizes(**sizes))
    return median_seconds(
        [partial(transformer.load_step(Path(path)), inputs) for path in paths]
        + [peer_step(peer, sizes, data, model) for peer, data, model in others]
    )
