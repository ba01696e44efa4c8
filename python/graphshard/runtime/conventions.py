"""The calling conventions of a SavedModel's signatures: by key, or as a Python function."""

import base64
import dataclasses
import functools
import inspect
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.saved_model import nested_structure_coder

from graphshard.errors import ModelError, UsageError
from graphshard.runtime.casts import converted
from graphshard.runtime.runner import Convention, keyed_arguments

CALLS_FILE = "assets.extra/graphshard_calls.json"
CALLS_VERSION = 1
nest = tf.__internal__.nest


def fitted(value: Any, spec: Any, name: str, advice: str = "") -> Any:
    """`value` as an array or a tensor of the spec's type."""
    try:
        if not isinstance(spec, tf.TensorSpec):
            if spec is None or spec.is_compatible_with(value):
                return value
            raise ValueError(f"it is {tf.type_spec_from_value(value)}")
        if isinstance(value, np.ndarray) and value.dtype == spec.dtype.as_numpy_dtype:
            # A variable that is assigned an input may keep the input's own memory.
            value = value.copy()
        elif not (isinstance(value, tf.Tensor) and value.dtype == spec.dtype):
            value = converted(value, spec.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"the argument '{name}' must fit {spec}: {error}") from error
    if not spec.shape.is_compatible_with(value.shape):
        raise UsageError(
            f"the argument '{name}' has the shape {tuple(value.shape)}, and the model was sharded "
            f"for {spec.shape}{advice}"
        )
    return value


def spec_of(info: Any) -> Any:
    """None for a sparse or ragged input, which TensorFlow checks."""
    return tf.TensorSpec(info.tensor_shape, tf.as_dtype(info.dtype)) if info.name else None


class KeyedConvention:
    """A saved signature's: tensors by key, in and out."""

    def __init__(self, definition: Any, with_defaults: Collection[str]) -> None:
        inputs = sorted(definition.inputs.items())
        self.specs = {key: spec_of(info) for key, info in inputs}
        self.required = [key for key, info in inputs if info.name not in with_defaults]

    def inputs_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = keyed_arguments(list(self.specs), self.required, args, kwargs)
        return {
            key: fitted(given[key], spec, key) for key, spec in self.specs.items() if key in given
        }

    def result_of(self, outputs: dict[str, Any]) -> Any:
        return outputs


def is_same_constant(given: Any, traced: Any) -> bool:
    plain = (bool, int, float, complex, str, bytes, tf.DType)
    return given is traced or (isinstance(given, plain) and bool(given == traced))


@dataclasses.dataclass(frozen=True)
class Parameters:
    """A function's parameters. Unlike in Python, any of them may have a default."""

    # Each name, with the number of its inspect.Parameter.kind.
    kinds: Sequence[tuple[str, Any]]
    defaults: Mapping[str, Any]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.Signature([inspect.Parameter(name, kind) for name, kind in self.kinds])

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that are given, by name. Raises TypeError."""
        given = dict(self.signature.bind_partial(*args, **kwargs).arguments)
        for name, _ in self.kinds:
            if name not in given and name not in self.defaults:
                raise TypeError(f"missing a required argument: '{name}'")
        return given

    def bind_or_spread(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """One tuple or dict may stand for several arguments, and several for one tuple."""
        try:
            return self.bind(args, kwargs)
        except TypeError:
            if len(args) == 1 and isinstance(args[0], tuple | list):
                return self.bind(args[0], kwargs)
            if len(args) == 1 and isinstance(args[0], Mapping):
                return self.bind((), {**args[0], **kwargs})
            if len(args) > 1 and len(self.kinds) == 1:
                return self.bind((tuple(args),), kwargs)
            raise


@dataclasses.dataclass(frozen=True)
class FunctionConvention:
    """A Python function's. In the structures, a TypeSpec stands for each tensor."""

    parameters: Parameters
    arguments: Mapping[str, Any]
    input_keys: Sequence[str]
    result: Any
    output_keys: Sequence[str]
    # Ends the message about a wrong shape.
    shape_advice: str

    def inputs_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return self.keyed(self.tensors_of(args, kwargs))

    def keyed(self, tensors: Sequence[Any]) -> dict[str, Any]:
        parts = tf.nest.flatten(tensors, expand_composites=True)
        return dict(zip(self.input_keys, parts, strict=True))

    def tensors_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """One for each TypeSpec of the arguments."""
        given = {**self.parameters.defaults, **self.parameters.bind_or_spread(args, kwargs)}
        tensors = []
        for name, structure in self.arguments.items():
            try:
                leaves = nest.flatten_up_to(structure, given[name], check_types=False)
            except (TypeError, ValueError) as error:
                raise UsageError(f"the argument '{name}' must be built as {structure}") from error
            for leaf, traced in zip(leaves, tf.nest.flatten(structure), strict=True):
                if isinstance(traced, tf.TypeSpec):
                    tensors.append(fitted(leaf, traced, name, self.shape_advice))
                elif not is_same_constant(leaf, traced):
                    raise UsageError(
                        f"the argument '{name}' was {traced!r} when the model was sharded, and "
                        f"cannot become {leaf!r}: only what was a tensor in the example can change"
                    )
        return tensors

    def result_of(self, outputs: dict[str, Any]) -> Any:
        return with_tensors(self.result, [outputs[key] for key in self.output_keys])

    def describes(self, signature: Any) -> bool:
        """The signature may have been made anew since, with --feed and --fetch."""
        has_outputs = set(signature.outputs) >= set(self.output_keys)
        return has_outputs and set(signature.inputs) == set(self.input_keys)


def with_tensors(structure: Any, tensors: Sequence[Any]) -> Any:
    """Puts the tensors in the places of the TypeSpecs."""
    remaining = iter(tensors)

    def value_for(leaf: Any) -> Any:
        if not isinstance(leaf, tf.TypeSpec):
            return leaf
        parts = [next(remaining) for _ in tf.nest.flatten(leaf, expand_composites=True)]
        return tf.nest.pack_sequence_as(leaf, parts, expand_composites=True)

    return tf.nest.map_structure(value_for, structure)


def as_plain_value(leaf: Any) -> Any:
    is_dense = isinstance(leaf, np.ndarray | np.generic | tf.Tensor)
    return np.asarray(leaf).tolist() if is_dense else leaf


def write_conventions(folder: Path, conventions: Mapping[str, FunctionConvention]) -> None:
    """One that holds an arbitrary Python object is left out, and is then called by key."""
    calls = {}
    for key, c in conventions.items():
        defaults = tf.nest.map_structure(as_plain_value, c.parameters.defaults)
        fields = [c.parameters.kinds, defaults, list(c.arguments.items())]
        fields += [c.input_keys, c.result, c.output_keys, c.shape_advice]
        if nested_structure_coder.can_encode(fields):
            encoded = nested_structure_coder.encode_structure(fields)
            calls[key] = base64.b64encode(encoded.SerializeToString(deterministic=True)).decode()
    file = folder / CALLS_FILE
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"version": CALLS_VERSION, "calls": calls}), encoding="utf-8")


def decoded_convention(text: str) -> FunctionConvention:
    encoded = struct_pb2.StructuredValue.FromString(base64.b64decode(text))
    kinds, defaults, arguments, *rest = nested_structure_coder.decode_proto(encoded)
    return FunctionConvention(Parameters(kinds, defaults), dict(arguments), *rest)


def read_conventions(folder: Path, meta: Any) -> dict[str, Convention]:
    signatures, nodes = meta.signature_def, meta.graph_def.node
    with_defaults = {f"{node.name}:0" for node in nodes if node.op == "PlaceholderWithDefault"}
    conventions: dict[str, Convention] = {
        key: KeyedConvention(signature, with_defaults) for key, signature in signatures.items()
    }
    file = folder / CALLS_FILE
    if not file.exists():
        return conventions
    try:
        stored = json.loads(file.read_bytes())
        if (version := stored["version"]) != CALLS_VERSION:
            raise ValueError(f"version {version} of the format needs a newer graphshard")
        calls = {key: decoded_convention(text) for key, text in stored["calls"].items()}
    except Exception as error:  # Each layer of the decoding has errors of its own.
        raise ModelError(f"{file}: it cannot be read: {error}") from error
    for key, call in calls.items():
        if key in signatures and call.describes(signatures[key]):
            conventions[key] = call
    return conventions
