"""The one interface through which `shard`, `lower`, `load` and `verify` run a model.

It imports no framework, so that an output in another form can have a runner of its own.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from graphshard.cluster import Cluster
from graphshard.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Devices:
    """Where a runner gets them. By default it makes the CPU devices that the model names."""

    cluster: Cluster | None = None
    # Without a cluster: those that the process has already, which its other code shares.
    of_process: bool = False
    # None of the process's settings, and only so many GPUs.
    is_isolated: bool = False
    gpus: int = 0
    soft_placement: bool = False


class Convention(Protocol):
    """Maps a call's arguments to a signature's inputs, and its outputs to the call's result."""

    def inputs_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]: ...
    def result_of(self, outputs: dict[str, Any]) -> Any: ...


class Runner(Protocol):
    """A model on its devices, with variables of its own. Many threads may call it at once."""

    @property
    def has_saver(self) -> bool: ...

    def read_conventions(self) -> Mapping[str, Convention]:
        """By the signatures' keys."""

    def call(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes what the signature's convention gives, and returns the framework's tensors."""

    def run(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The same on NumPy arrays. A sparse or ragged tensor has one for each component."""

    def save(self, prefix: str) -> None:
        """Writes a TensorFlow checkpoint."""

    def restore(self, prefix: str) -> None:
        """Raises ModelError, before anything changes, unless the checkpoint fits."""

    def close(self) -> None:
        """Frees the variables."""


def open_runner(folder: Path, tags: list[str], devices: Devices) -> Runner:
    from graphshard.runtime.tensorflow_runner import TensorFlowRunner

    return TensorFlowRunner(folder, tags, devices)


def open_jax_runner(folder: Path) -> Runner:
    try:
        from graphshard.xla.runner import JaxRunner
    except ImportError as error:
        raise UsageError(f"StableHLO needs graphshard[jax] in this Python: {error}") from error
    return JaxRunner(folder)


def keyed_arguments(
    keys: Sequence[str], required: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A signature takes keywords or a dict, and its only input also by position."""
    given = dict(kwargs)
    if len(args) == 1 and isinstance(args[0], Mapping):
        given, args = {**args[0], **kwargs}, ()
    elif len(args) == len(keys) == 1 and not kwargs:
        given, args = {keys[0]: args[0]}, ()
    elif len(args) == len(required) == 1 and required[0] not in kwargs:
        given, args = {required[0]: args[0], **kwargs}, ()
    if args or not set(required) <= given.keys() <= set(keys):
        raise UsageError(f"give these inputs, by keyword or in a dict: {', '.join(keys)}")
    return given
