"""The commands beside `shard` and `verify`, as functions; and `load`."""

import os
from pathlib import Path
from typing import Any

from graphshard import _core, native
from graphshard.cluster_options import cluster_file, cluster_of
from graphshard.errors import UsageError
from graphshard.file_names import local_path, refuse_foreign_format
from graphshard.native import Names, PathLike, Tensors, filled, name_list
from graphshard.origin import Origin
from graphshard.progress import Progress
from graphshard.runtime.runner import Devices
from graphshard.scratch import Scratch
from graphshard.sharded_model import LoadedModel, ShardedModel
from graphshard.summaries import Summary
from graphshard.xla.manifest import is_stablehlo_folder
from graphshard.xla.model import StablehloModel


def load(
    path: PathLike,
    *,
    tags: Names = (),
    cluster: Any = None,
    key: PathLike | None = None,
    timeout: float | None = None,
) -> ShardedModel:
    """Loads a sharded SavedModel onto the devices of this process, or onto a cluster's workers.

    A folder of StableHLO goes onto JAX's devices, and needs no TensorFlow.

    `key` is the file of `graphshard keygen`. `timeout` is the seconds for which a worker may give
    no sign of life, by default 30. Raises DeviceError if the devices are too few.
    """
    if is_stablehlo_folder(path):
        if cluster or key or timeout or tags:
            raise UsageError(
                "StableHLO takes no tags, cluster, key or timeout: jax.distributed joins hosts"
            )
        return StablehloModel(Path(path).absolute()).started()
    found = inspect(path, tags=tags)
    if found.format != "SavedModel":
        raise UsageError(f"{os.fspath(path)} is a {found.format}, and load takes a SavedModel")
    with Scratch.kept_unless_error() as scratch:
        workers = cluster_of(cluster_file(cluster, scratch), key, timeout)
        return LoadedModel(found, Devices(workers, of_process=True), scratch)


def lower(
    model: PathLike,
    output: PathLike | None = None,
    *,
    force: bool = False,
    link: bool = False,
    follow_links: bool = False,
    devices: Names = "cpu",
    emit: str = "tensorflow",
    float32: bool = False,
    batch: int | str | None = None,
    no_dropout: bool = False,
    shard_update: bool = False,
    checkpoint: PathLike | None = None,
    tags: Names = (),
    feeds: Tensors = (),
    fetches: Tensors = (),
    targets: Names = (),
    time_passes: bool = False,
    dump_dir: PathLike | None = None,
    verify_each: bool = False,
) -> ShardedModel:
    """Makes a TPU model run on CPUs or GPUs. The keywords are the flags of `graphshard lower`."""
    if output:
        refuse_foreign_format(local_path(output, "output="), "a SavedModel")
    options = filled(
        _core.LowerOptions(),
        devices=",".join(name_list(devices)),
        emit=emit,
        float32=float32,
        batch="" if batch is None else str(batch),
        no_dropout=no_dropout,
        shard_update=shard_update,
        instrumentation=native.instrumentation_of(time_passes, dump_dir, verify_each),
        **native.entry_fields(feeds, fetches, targets),
    )
    source = native.source_of(model, checkpoint, tags)
    with Scratch.kept_unless_error() as scratch, Progress("read") as progress:
        path = Path(output or scratch.path / "lowered")
        summary = _core.lower(
            source, native.destination_of(path, force, link, follow_links), options, progress
        )
    plan = Summary(summary.to_json(), summary.to_text())
    # The output keeps the other meta graphs, as they were.
    origin = Origin(Path(model).absolute())
    if emit == "stablehlo":
        return StablehloModel(path.absolute(), plan, origin, scratch)
    return ShardedModel(path.absolute(), plan, origin, scratch, tags=source.tags)


def run_passes(
    model: PathLike,
    output: PathLike,
    passes: Names = (),
    *,
    force: bool = False,
    link: bool = False,
    follow_links: bool = False,
    devices: Names = "cpu",
    soft_placement: bool = False,
    checkpoint: PathLike | None = None,
    tags: Names = (),
    function: str = "",
    feeds: Tensors = (),
    fetches: Tensors = (),
    targets: Names = (),
    time_passes: bool = False,
    dump_dir: PathLike | None = None,
    verify_each: bool = False,
) -> Summary:
    """Runs single passes, or with none converts the format, as `graphshard opt` does."""
    options = filled(
        _core.OptOptions(),
        passes=native.comma_list(passes),
        devices=",".join(name_list(devices)),
        soft_placement=soft_placement,
        function=function,
        instrumentation=native.instrumentation_of(time_passes, dump_dir, verify_each),
        **native.entry_fields(feeds, fetches, targets),
    )
    source = native.source_of(model, checkpoint, tags)
    destination = native.destination_of(output, force, link, follow_links)
    with Progress("read") as progress:
        return Summary(_core.opt(source, destination, options, progress).to_json())


def inspect(model: PathLike, *, checkpoint: PathLike | None = None, tags: Names = ()) -> Summary:
    """A model's signatures, variables, ops, loops and TPU clusters."""
    return native.inspection_of(native.source_of(model, checkpoint, tags))
