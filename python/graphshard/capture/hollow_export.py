"""Exports a model whose variables are hollow. TensorFlow leaves those out of its checkpoint."""

import fnmatch
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.training.saving import saveable_object_util

from graphshard.capture.export import Capture, export, without_restore
from graphshard.capture.hollow import LIVING, HollowVariable
from graphshard.capture.value_file import ValueFile

INITIALIZER_KEY = "graphshard_initializer"
# The values of ordinary variables join the initialiser as constants, up to so many bytes.
MOST_CONSTANT_BYTES = 64 << 20


def hollow_variables(capture: Capture) -> dict[str, HollowVariable]:
    """By their names in the saved model."""
    found = {name: LIVING.get(id(each.handle)) for name, each in capture.state.variables.items()}
    return {name: each for name, each in found.items() if each is not None and each.is_hollow}


def file_of(variable: HollowVariable) -> ValueFile:
    if isinstance(variable.source, ValueFile):
        return variable.source
    if variable.is_filled_with_zeros:
        return ValueFile(tuple(variable.shape), variable.dtype.as_numpy_dtype)
    value = np.asarray(variable.read_value())
    return variable.source if isinstance(variable.source, ValueFile) else ValueFile.of(value)


def write_values_apart(variables: Mapping[str, HollowVariable], folder: Path) -> None:
    """The compiler streams them into the output's checkpoint: see model/edits/weight_import.h."""
    files = {name: f"value_{number}.safetensors" for number, name in enumerate(variables)}
    for name, variable in variables.items():
        file_of(variable).place(folder / "variables" / files[name], name)
    (folder / "variables/values.safetensors.index.json").write_text(
        json.dumps({"weight_map": files})
    )


def export_for_weights(capture: Capture, folder: Path, names: Sequence[str]) -> None:
    """Only what the weights may leave unset gets a value, so no random initialiser runs in vain."""
    export(capture.traces, capture.state, folder)
    kept = [rule.removesuffix("=") for rule in names if rule.endswith("=")]
    needed = {
        name: variable
        for name, variable in hollow_variables(capture).items()
        if not variable.is_drawn or any(fnmatch.fnmatchcase(name, pattern) for pattern in kept)
    }
    write_values_apart(needed, folder)


def initializer_of(capture: Capture) -> Any:
    """A loader runs it after any restore, so it does nothing where the variables have values."""
    variables, hollow = capture.state.variables, hollow_variables(capture)
    values = {name: each.numpy() for name, each in variables.items() if name not in hollow}

    def assign_all() -> Any:
        for name, variable in variables.items():
            variable.assign(
                hollow[name].source() if name in hollow else values[name], read_value=False
            )
        return tf.constant(True)

    def initialize() -> Any:
        return tf.cond(
            variables[next(iter(hollow))].is_initialized(), lambda: tf.constant(True), assign_all
        )

    return tf.function(initialize, autograph=False).get_concrete_function()


def is_mutable_table(resource: Any) -> bool:
    """Unlike a static one, it has contents that only a checkpoint holds."""
    return bool(saveable_object_util.trackable_has_serialize_to_tensor(resource))


def can_initialize_itself(capture: Capture) -> bool:
    hollow = hollow_variables(capture)
    others = [each for name, each in capture.state.variables.items() if name not in hollow]
    return (
        not any(isinstance(each.source, ValueFile) for each in hollow.values())
        and not any(map(is_mutable_table, capture.state.resources))
        and sum(np.asarray(each).nbytes for each in others) <= MOST_CONSTANT_BYTES
    )


def export_hollow(capture: Capture, folder: Path, is_dry_run: bool) -> None:
    """Without weights."""
    if is_dry_run:
        export(capture.traces, capture.state, folder, with_values=False)
    elif can_initialize_itself(capture):
        initializer = {INITIALIZER_KEY: initializer_of(capture)}
        export(capture.traces, capture.state, folder, initializer, with_values=False)
        with without_restore(folder) as meta:
            run_initializer_on_load(meta)
    else:
        export(capture.traces, capture.state, folder)
        write_values_apart(hollow_variables(capture), folder)


def run_initializer_on_load(meta: Any) -> None:
    (result,) = meta.signature_def.pop(INITIALIZER_KEY).outputs.values()
    (init_op,) = meta.signature_def["__saved_model_init_op"].outputs.values()
    (node,) = (node for node in meta.graph_def.node if node.name == init_op.name)
    node.input.append("^" + result.name.partition(":")[0])
