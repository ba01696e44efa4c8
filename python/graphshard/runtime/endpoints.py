"""Calls of a signature in the manner of the original's saved function that it stands for.

The compiler's model/endpoints.cc describes those functions.
"""

import base64
import dataclasses
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_object_graph_pb2 as saved
from tensorflow.python.saved_model import loader_impl
from tensorflow.python.saved_model.nested_structure_coder import decode_proto

from graphshard.errors import ModelError
from graphshard.runtime.conventions import FunctionConvention, Parameters, nest

COLLECTION = "graphshard_endpoints"
VERSION = 1


@dataclasses.dataclass(frozen=True)
class Endpoint:
    name: str
    key: str
    convention: FunctionConvention


def parts_of(structure: Any) -> list[Any]:
    specs = [leaf for leaf in tf.nest.flatten(structure) if isinstance(leaf, tf.TypeSpec)]
    return list(tf.nest.flatten(specs, expand_composites=True))


def convention_of(function: Mapping[str, str], inputs: Any, outputs: Any) -> FunctionConvention:
    trace = saved.SavedConcreteFunction.FromString(base64.b64decode(function["trace"]))
    spec = saved.FunctionSpec.FromString(base64.b64decode(function["spec"]))
    args, kwargs = decode_proto(trace.canonicalized_input_signature)
    declared = decode_proto(spec.fullargspec) if spec.HasField("fullargspec") else None
    names, defaults = [], {}
    if declared:
        names = list(declared.args[spec.is_method :])
        defaults = dict(zip(reversed(names), reversed(declared.defaults or ()), strict=False))
        defaults |= declared.kwonlydefaults or {}
    names += [f"args_{n}" for n in range(len(names), len(args))]
    arguments = {**dict(zip(names, args, strict=False)), **dict(sorted(kwargs.items()))}
    kind = inspect.Parameter
    kinds = [
        (name, int(kind.KEYWORD_ONLY if name in kwargs else kind.POSITIONAL_OR_KEYWORD))
        for name in arguments
    ]
    result = decode_proto(trace.output_signature)
    return FunctionConvention(Parameters(kinds, defaults), arguments, inputs, result, outputs, "")


def keras_output_names(result: Any, layers: Any) -> list[str]:
    """In the order of the result: the layers' names, or else ones made of its structure."""

    def names_in(item: Any) -> list[str]:
        if isinstance(item, Mapping):
            return [name for key in sorted(item) for name in names_in(item[key])]
        return item[:1] if isinstance(item[0], str) else [n for x in item for n in names_in(x)]

    if layers:
        names = names_in(layers)
        return [f"{n}_{k}" if (k := names[:at].count(n)) else n for at, n in enumerate(names)]
    paths = [[p + 1 if isinstance(p, int) else p for p in x] for x in nest.yield_flat_paths(result)]
    starts = ["output_" if not path or isinstance(path[0], int) else "" for path in paths]
    return [
        start + "_".join(map(str, path or [1])) for start, path in zip(starts, paths, strict=True)
    ]


def keras_call(described: Mapping[str, Any]) -> FunctionConvention:
    """Keras 2's signature computes what `__call__` does in inference, and returns it by name."""
    keys = described["outputs"]
    call = convention_of(described["keras_call"], described["inputs"], keys)
    if len(keys) > 1:
        keys = keras_output_names(call.result, described["keras_output_layers"])
    constants = {name: value for name, value in call.arguments.items() if not parts_of(value)}
    parameters = Parameters(call.parameters.kinds, constants)
    return dataclasses.replace(call, parameters=parameters, output_keys=keys)


def fits(convention: FunctionConvention, signature: Any) -> bool:
    return (
        set(convention.output_keys) == set(signature.outputs)
        and set(convention.input_keys) == set(signature.inputs)
        and len(parts_of(list(convention.arguments.values()))) == len(signature.inputs)
        and len(parts_of(convention.result)) == len(signature.outputs)
    )


def endpoint_of(described: Mapping[str, Any]) -> Endpoint:
    if (version := described["version"]) != VERSION:
        raise ValueError(f"version {version} of the format needs a newer graphshard")
    if "keras_call" in described:
        return Endpoint("__call__", described["signature"], keras_call(described))
    convention = convention_of(described["function"], described["inputs"], described["outputs"])
    return Endpoint(described["name"], described["signature"], convention)


def read_endpoints(folder: Path, tags: list[str]) -> Sequence[Endpoint]:
    meta = loader_impl.SavedModelLoader(str(folder)).get_meta_graph_def_from_tags(tags)
    try:
        found = [
            endpoint_of(json.loads(x)) for x in meta.collection_def[COLLECTION].bytes_list.value
        ]
    except Exception as error:  # Each layer of the decoding has errors of its own.
        raise ModelError(f"{folder}: its endpoints cannot be read: {error}") from error
    signatures = meta.signature_def
    return [e for e in found if e.key in signatures and fits(e.convention, signatures[e.key])]
