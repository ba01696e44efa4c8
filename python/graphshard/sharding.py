"""`graphshard.shard`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphshard import _core, native
from graphshard.cluster_options import cluster_file, cluster_of
from graphshard.errors import ModelError, UsageError
from graphshard.file_names import local_path, refuse_foreign_format
from graphshard.keras_archive import (
    KERAS_WEIGHTS,
    is_keras_archive,
    load_keras_archive,
    load_keras_weights,
)
from graphshard.layouts import Mesh, ModelNames, choose_mesh, is_layout_map, layout_rules
from graphshard.native import Names, PathLike, Tensors, filled, is_path, name_list, path_text
from graphshard.origin import Origin
from graphshard.progress import Progress
from graphshard.runtime.runner import Devices
from graphshard.scratch import Scratch
from graphshard.sharded_model import ShardedModel
from graphshard.summaries import Plan
from graphshard.xla.model import StablehloModel

if TYPE_CHECKING:
    from graphshard.capture.export import Capture

Shapes = Names | Mapping[str, Iterable[int | None]]
Sizes = str | Iterable[int] | Mapping[str, Iterable[int]]


def shard(
    model: Any,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    mesh: Any = None,
    layouts: Any = None,
    layouts_file: PathLike | None = None,
    auto: bool = False,
    goal: str = "latency",
    memory: str | int | None = None,
    save_layouts: PathLike | None = None,
    hardware: PathLike | None = None,
    shard_update: bool = False,
    shard_weights: bool = False,
    micro_batches: int | None = None,
    recompute: bool = False,
    pipeline: str | None = None,
    devices: Names | None = None,
    cluster: Any = None,
    key: PathLike | None = None,
    timeout: float | None = None,
    collectives: str = "auto",
    xla: bool = False,
    emit: str = "tensorflow",
    output: PathLike | None = None,
    force: bool = False,
    link: bool = False,
    follow_links: bool = False,
    dry_run: bool = False,
    report: PathLike | Iterable[PathLike] = (),
    admin_signatures: bool = False,
    checkpoint: Any = None,
    weights: PathLike | None = None,
    weight_names: Names | Mapping[str, str | None] = (),
    tags: Names = (),
    signatures: Names = (),
    function: str = "",
    feeds: Tensors = (),
    fetches: Tensors = (),
    targets: Names = (),
    input_shapes: Shapes = (),
    batch: int | None = None,
    sizes: Sizes = (),
    prints: Names = (),
    time_passes: bool = False,
    dump_dir: PathLike | None = None,
    verify_each: bool = False,
) -> ShardedModel:
    """Makes a model run across a mesh of devices, and returns it as a callable.

    `model` is a path, a function, a tf.Module, a Keras model, or a dict of functions that share
    variables. `example_inputs` are the arguments of one call, as values or tf.TensorSpecs, or a
    tf.data.Dataset of them. `mesh` is such as {"data": 2, "model": 4}, and `layouts` such as
    {"dense*/kernel": "_,model"}; Keras's and DTensor's forms serve too. `key` and `timeout` are as
    for `load`. `weights` is a file of safetensors, their index, or a Keras model's .weights.h5.
    The other keywords are the flags of `graphshard shard`.
    """
    if isinstance(model, ShardedModel):
        raise ModelError(
            "the model is already sharded or lowered. For another mesh, shard the original, and "
            "give the result this one's weights: new.restore(old.save_checkpoint(prefix)). To "
            "shard what `lower` returned, give its .path"
        )
    if output:
        refuse_foreign_format(local_path(output, "output="), "a SavedModel")
    if weights and is_path(checkpoint):
        raise UsageError("give weights= or a checkpoint's path, not both")
    if is_path(model) and is_keras_archive(model):
        if output and Path(model).resolve().is_relative_to(Path(output).resolve()):
            raise UsageError(f"the output {output} would be written over the input")
        model = load_keras_archive(model)
        weights, checkpoint = (checkpoint, None) if is_path(checkpoint) else (weights, checkpoint)
    # A layouts file may name the mesh itself.
    grid = Mesh("") if mesh is None and layouts_file else choose_mesh(mesh, layouts)
    entries = native.entry_fields(feeds, fetches, targets)
    options = filled(
        _core.ShardOptions(),
        mesh=grid.text,
        layouts_file=path_text(layouts_file),
        auto_plan=auto,
        goal=goal,
        weight_names=weight_rules(weight_names),
        memory="" if memory is None else str(memory),
        save_layouts=path_text(save_layouts),
        hardware=path_text(hardware),
        shard_update=shard_update,
        shard_weights=shard_weights,
        micro_batches=micro_batches,
        recompute=recompute,
        pipeline=pipeline or "",
        devices=",".join(name_list(devices or grid.devices or "cpu")),
        collectives=collectives,
        xla=xla,
        emit=emit,
        dry_run=dry_run,
        reports=native.path_list(report),
        keep_report=True,
        admin_signatures=admin_signatures,
        prints=name_list(prints),
        instrumentation=native.instrumentation_of(time_passes, dump_dir, verify_each),
    )
    with (
        Scratch.kept_unless_error() as scratch,
        Progress("read") as progress,
        contextlib.ExitStack() as undo,
    ):
        options.cluster_file = cluster_file(cluster, scratch)
        workers = cluster_of(options.cluster_file, key, timeout)
        capture, first = None, None
        if is_path(model):
            origin = Origin(Path(model).absolute(), weights or checkpoint, tags, function, entries)
        else:
            from graphshard.capture.export import Capture, export
            from graphshard.capture.functions import owner_of
            from graphshard.capture.hollow_export import (
                export_for_weights,
                export_hollow,
                hollow_variables,
            )
            from graphshard.live.model import LiveModel
            from graphshard.live.offloading import Offload
            from graphshard.live.programs import FirstValues

            keras_weights = ""
            if path_text(weights).endswith(KERAS_WEIGHTS):
                keras_weights, weights = path_text(weights), None
                # A step's trace makes metrics, which Keras would look for in the file.
                if getattr(owner := owner_of(model), "built", False):
                    load_keras_weights(owner, keras_weights)
                    keras_weights = ""
            progress("trace")
            offload = Offload(is_for_gpus="gpu" in options.devices.lower())
            undo.callback(offload.end)
            with offload.of_new_variables():
                capture = Capture(model, example_inputs, example_kwargs or {}, function, checkpoint)
            if keras_weights:
                load_keras_weights(capture.owner, keras_weights)
            progress("export")
            has_values = not (weights or hollow_variables(capture))
            is_live = (
                not dry_run and emit == "tensorflow" and (capture.is_always_live or has_values)
            )
            if is_live:
                offload.add(capture.state.variables.values())
                first = FirstValues(capture.state, takes_weights=bool(weights))
            model = scratch.path / "original"
            if weights:
                export_for_weights(capture, model, options.weight_names)
            elif hollow_variables(capture):
                export_hollow(capture, model, dry_run)
            else:
                export(capture.traces, capture.state, model)
            origin = Origin(model, weights, tags, "", entries)
            batch = capture.batch if batch is None else batch
        source = native.source_of(model, origin.checkpoint, tags)
        names = names_in(native.source_of(model, tags=tags), capture, layouts, grid)
        options.layouts = layout_rules(layouts, grid, names)
        options.entries = filled(
            _core.EntryOptions(),
            signatures=name_list(signatures),
            function=origin.function,
            input_shapes=shape_texts(input_shapes),
            batch="" if batch is None else str(batch),
            sizes=size_texts(sizes),
            **entries,
        )
        path = Path(output or scratch.path / "sharded")
        # Two folders of our own may share their weights.
        link = link or bool(capture and not output)
        destination = native.destination_of(path, force, link, follow_links)
        try:
            summary = _core.shard(source, destination, options, progress)
        except ModelError as error:
            # The name of a temporary folder tells the user nothing.
            raise ModelError(str(error).removeprefix(f"{scratch.path}/original: ")) from None
        if first:
            undo.pop_all()
    plan = Plan(summary.to_json(), summary.to_text(), summary.to_html())
    if dry_run:
        scratch.remove()
        return ShardedModel(None, plan)
    if capture and first:
        original = capture, first, offload
        return LiveModel(path.absolute(), plan, origin, scratch, options, workers, *original)
    if (
        (capture and not has_values)
        or ".safetensors" in Path(origin.checkpoint or "").name
        or weights
    ):
        # The original has no values that TensorFlow could read, but the output has its keys.
        prefix = path.absolute() / "variables/variables"
        lacks_values = not prefix.with_suffix(".index").exists()
        origin = dataclasses.replace(origin, checkpoint=prefix, lacks_values=lacks_values)
    kind = StablehloModel if emit == "stablehlo" else ShardedModel
    return kind(path.absolute(), plan, origin, scratch, Devices(workers), kept=capture)


def weight_rules(names: Names | Mapping[str, str | None]) -> list[str]:
    if isinstance(names, Mapping):
        return [f"{variable}={tensor or ''}" for variable, tensor in names.items()]
    return name_list(names)


def size_texts(sizes: Sizes) -> list[str]:
    if isinstance(sizes, str | Mapping):
        return shape_texts(sizes)
    return [text] if (text := ",".join(map(str, sizes))) else []


def shape_texts(shapes: Shapes) -> list[str]:
    if not isinstance(shapes, Mapping):
        return name_list(shapes)
    return [
        f"{key}={','.join('?' if size is None else str(size) for size in sizes)}"
        for key, sizes in shapes.items()
    ]


def names_in(
    source: _core.ModelSource, capture: "Capture | None", layouts: Any, mesh: Mesh
) -> ModelNames:
    """Empty where the layouts need no names, which spares reading the model twice."""
    if not (capture and layouts) and not is_layout_map(layouts) and not mesh.batch_axis:
        return ModelNames({}, {})
    found = native.inspection_of(source)
    shapes = {x["key"]: x["shape"] for signature in found.signatures for x in signature["inputs"]}
    inputs = {key: shape not in ("[]", "[*]") for key, shape in shapes.items()}
    if capture:
        return ModelNames(inputs, capture.state.variable_names)
    return ModelNames(inputs, {variable["name"]: variable["name"] for variable in found.variables})
