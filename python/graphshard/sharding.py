"""`graphshard.shard`."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphshard import _core, native
from graphshard.cluster_options import cluster_file, cluster_of
from graphshard.errors import ModelError
from graphshard.file_names import local_path, refuse_foreign_format
from graphshard.layouts import Mesh, ModelNames, choose_mesh, is_layout_map, layout_rules
from graphshard.native import Names, PathLike, Tensors, filled, is_path, name_list, path_text
from graphshard.origin import Origin
from graphshard.progress import Progress
from graphshard.runtime.runner import Devices
from graphshard.scratch import Scratch
from graphshard.sharded_model import ShardedModel
from graphshard.summaries import Plan

if TYPE_CHECKING:
    from graphshard.capture.export import Capture

Shapes = Names | Mapping[str, Iterable[int | None]]


def shard(
    model: Any,
    example_inputs: Any = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    mesh: Any = None,
    layouts: Any = None,
    layouts_file: PathLike | None = None,
    auto: bool = False,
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
    output: PathLike | None = None,
    force: bool = False,
    link: bool = False,
    follow_links: bool = False,
    dry_run: bool = False,
    report: PathLike | Iterable[PathLike] = (),
    admin_signatures: bool = False,
    checkpoint: Any = None,
    tags: Names = (),
    signatures: Names = (),
    function: str = "",
    feeds: Tensors = (),
    fetches: Tensors = (),
    targets: Names = (),
    input_shapes: Shapes = (),
    batch: int | None = None,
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
    for `load`. The other keywords are the flags of `graphshard shard`.
    """
    if isinstance(model, ShardedModel):
        raise ModelError(
            "the model is already sharded or lowered. For another mesh, shard the original, and "
            "give the result this one's weights: new.restore(old.save_checkpoint(prefix)). To "
            "shard what `lower` returned, give its .path"
        )
    if output:
        refuse_foreign_format(local_path(output, "output="), "a SavedModel")
    # A layouts file may name the mesh itself.
    grid = Mesh("") if mesh is None and layouts_file else choose_mesh(mesh, layouts)
    entries = native.entry_fields(feeds, fetches, targets)
    options = filled(
        _core.ShardOptions(),
        mesh=grid.text,
        layouts_file=path_text(layouts_file),
        auto_plan=auto,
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
        capture = None
        if is_path(model):
            origin = Origin(Path(model).absolute(), checkpoint, tags, function, entries)
        else:
            from graphshard.capture.export import Capture, export
            from graphshard.live.model import LiveModel
            from graphshard.live.offloading import Offload
            from graphshard.live.programs import FirstValues

            progress("trace")
            offload = Offload(is_for_gpus="gpu" in options.devices.lower())
            undo.callback(offload.end)
            with offload.of_new_variables():
                capture = Capture(model, example_inputs, example_kwargs or {}, function, checkpoint)
            progress("export")
            offload.add(() if dry_run else capture.state.variables.values())
            first = None if dry_run else FirstValues(capture.state)
            export(capture.traces, capture.state, model := scratch.path / "original")
            origin = Origin(model, None, tags, "", entries)
            batch = capture.batch if batch is None else batch
        source = native.source_of(model, origin.checkpoint, tags)
        options.layouts = layout_rules(layouts, grid, names_in(source, capture, layouts, grid))
        options.entries = filled(
            _core.EntryOptions(),
            signatures=name_list(signatures),
            function=origin.function,
            input_shapes=shape_texts(input_shapes),
            batch="" if batch is None else str(batch),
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
        if not dry_run:
            undo.pop_all()
    plan = Plan(summary.to_json(), summary.to_text(), summary.to_html())
    if dry_run:
        scratch.remove()
        return ShardedModel(None, plan)
    if capture and first:
        original = capture, first, offload
        return LiveModel(path.absolute(), plan, origin, scratch, options, workers, *original)
    return ShardedModel(path.absolute(), plan, origin, scratch, Devices(workers))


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
