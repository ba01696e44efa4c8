"""Traces a function into one that takes and returns flat tensors. Nothing of it runs."""

import collections
import dataclasses
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from graphshard.capture.datasets import with_own_datasets
from graphshard.capture.functions import Function
from graphshard.capture.state import is_variable, unique_names
from graphshard.runtime.conventions import FunctionConvention, nest, with_tensors

SHAPE_ADVICE = "; an example's tf.TensorSpec with None leaves a size open"
# A signature needs an output, by which callers run its effects.
NO_RESULT_KEY = "done"


@dataclasses.dataclass(frozen=True)
class Trace:
    concrete: Any
    convention: FunctionConvention
    # The example's size that it leaves open, if any.
    batch: int = 0


def is_tensor_value(leaf: Any) -> bool:
    kinds = (tf.Tensor, tf.__internal__.CompositeTensor, np.ndarray, np.generic)
    return isinstance(leaf, kinds) and not is_variable(leaf)


def spec_or_constant(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        is_text = leaf.dtype.kind in "OSU"
        return tf.TensorSpec(leaf.shape, tf.string if is_text else leaf.dtype)
    return tf.type_spec_from_value(leaf) if is_tensor_value(leaf) else leaf


def flat_specs(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The TensorSpecs within the structures, under keys such as `batch_image` and `inputs_0`."""
    names, specs = [], []
    for name, structure in named:
        paths = nest.yield_flat_paths(structure)
        for path, leaf in zip(paths, tf.nest.flatten(structure), strict=True):
            if isinstance(leaf, tf.TypeSpec):
                parts = tf.nest.flatten(leaf, expand_composites=True)
                key = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(map(str, (name, *path)))).strip("_")
                names += [key if key[:1].isalpha() else f"input_{key}"] * len(parts)
                specs += parts
    return dict(zip(unique_names(names), specs, strict=True))


def output_keys(result: Any) -> list[str]:
    """As tf.saved_model.save names them: a flat dict's keys, else output_0, output_1, ..."""
    if isinstance(result, Mapping) and all(
        isinstance(key, str) and isinstance(spec, tf.TensorSpec) for key, spec in result.items()
    ):
        return sorted(result)
    return [f"output_{i}" for i in range(len(flat_specs([("output", result)])))]


def trace_with(function: Function, example: Mapping[str, Any]) -> Trace:
    parameters = function.parameters
    arguments = {
        name: tf.nest.map_structure(
            spec_or_constant, example.get(name, parameters.defaults.get(name))
        )
        for name, _ in parameters.kinds
    }
    specs = flat_specs(arguments.items())
    passed = [
        name for name in arguments if name in example or flat_specs([(name, arguments[name])])
    ]
    results = []

    def flat_function(*tensors: Any) -> dict[str, Any]:
        values = with_tensors([arguments[name] for name in passed], tensors)
        bound = inspect.BoundArguments(
            parameters.signature, collections.OrderedDict(zip(passed, values, strict=True))
        )
        result = tf.nest.map_structure(
            lambda leaf: tf.convert_to_tensor(leaf) if is_variable(leaf) else leaf,
            function.call(*bound.args, **bound.kwargs),
        )
        results.append(tf.nest.map_structure(spec_or_constant, result))
        outputs = [x for x in tf.nest.flatten(result, expand_composites=True) if x is not None]
        keys = output_keys(results[-1])
        return dict(zip(keys, outputs, strict=True)) or {NO_RESULT_KEY: tf.constant(True)}

    named = [tf.TensorSpec(spec.shape, spec.dtype, key) for key, spec in specs.items()]
    concrete = tf.function(flat_function, autograph=False).get_concrete_function(*named)
    concrete = with_own_datasets(concrete, named)
    result = results[-1]
    convention = FunctionConvention(
        parameters, arguments, list(specs), result, output_keys(result), SHAPE_ADVICE
    )
    return Trace(concrete, convention)
