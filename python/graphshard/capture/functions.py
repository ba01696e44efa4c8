"""Finds the functions of a model in memory, and the arguments to trace each with."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from graphshard.errors import UsageError
from graphshard.origin import DEFAULT_KEY
from graphshard.runtime.conventions import Parameters

ConcreteFunction = tf.types.experimental.ConcreteFunction
PolymorphicFunction = tf.types.experimental.PolymorphicFunction
Trackable = tf.__internal__.tracking.Trackable


@dataclasses.dataclass(frozen=True)
class Function:
    call: Callable[..., Any]
    parameters: Parameters
    # By parameter, with values or TypeSpecs for tensors. Defaults are left out.
    example: Mapping[str, Any]
    # It is concrete, or has an input_signature.
    is_fixed: bool = False
    # The example's TypeSpecs describe a dataset, and so do not bind the caller to their sizes.
    has_dataset: bool = False
    # Its original follows the shards even if it is hollow, or is given weights from a file.
    is_always_live: bool = False
    # Makes its variables beforehand. A trace that makes any must be done twice.
    build: Callable[[], None] = lambda: None


def is_keras_layer(model: object) -> bool:
    """Of Keras 2 or 3, without importing either."""
    return any(
        kind.__name__ == "Layer" and "keras" in kind.__module__ for kind in type(model).__mro__
    )


def parameters_of(function: Callable[..., Any]) -> Parameters:
    parameters = inspect.signature(function).parameters.values()
    empty: dict[int, Any] = {
        inspect.Parameter.VAR_POSITIONAL: (),
        inspect.Parameter.VAR_KEYWORD: {},
    }
    defaults = {p.name: empty.get(p.kind, p.default) for p in parameters}
    return Parameters(
        [(p.name, int(p.kind)) for p in parameters],
        {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty},
    )


def bound_example(parameters: Parameters, example: Any, kwargs: Mapping[str, Any]) -> Any:
    """A tuple or a list is spread over the parameters where it fits them; so is a dataset's."""
    example = getattr(example, "element_spec", example)
    args = () if example is None else (example,)
    if type(example) in (tuple, list):
        with contextlib.suppress(TypeError):
            return parameters.bind(example, kwargs)
    try:
        return parameters.bind_or_spread(args, kwargs)
    except TypeError as error:
        problem = error
    if example is None:
        raise UsageError(f"give example_inputs for the parameters {parameters.signature}")
    raise UsageError(f"example_inputs do not fit the parameters {parameters.signature}: {problem}")


def from_keras(model: Any, example: Any, kwargs: Mapping[str, Any]) -> Function:
    parameters = parameters_of(model.call)
    defaults = dict(parameters.defaults)
    if defaults.get("training", True) is None:
        defaults["training"] = False
    if example is None and getattr(model, "inputs", None):
        inputs = getattr(model, "input", model.inputs[0])  # A Sequential may have no `input` yet.
        example = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
    example = getattr(example, "element_spec", example)
    # A model's several inputs are one argument, and not its `training` and `mask`.
    takes_one = len(parameters.kinds) - len(defaults) == 1
    if takes_one and type(example) in (tuple, list) and len(example) > 1:
        example = (example,)
    parameters = Parameters(parameters.kinds, defaults)
    positions = [
        n for n, kind in parameters.kinds if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]

    def call(*args: Any, **kwargs: Any) -> Any:
        # Keras 3 takes only tensors by position.
        if 1 < len(args) <= len(positions):
            return model(args[0], **dict(zip(positions[1:], args[1:], strict=False)), **kwargs)
        return model(*args, **kwargs)

    return Function(
        tf.function(call, autograph=False), parameters, bound_example(parameters, example, kwargs)
    )


def from_concrete(function: Any) -> Function:
    kinds = [(p.name, int(p.kind)) for p in function.function_type.parameters.values()]
    args, kwargs = function.structured_input_signature
    arguments = Parameters(kinds, {}).bind(args, kwargs)
    constants = {
        name: value
        for name, value in arguments.items()
        if not any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(value))
    }
    return Function(function, Parameters(kinds, constants), arguments, is_fixed=True)


def from_callable(function: Any, example: Any, kwargs: Mapping[str, Any]) -> Function:
    if isinstance(function, Function):
        return function
    if isinstance(function, ConcreteFunction):
        return from_concrete(function)
    if is_keras_layer(function):
        return from_keras(function, example, kwargs)
    if not callable(function):
        raise UsageError(
            f"cannot shard a {type(function).__name__}: give a path, a function, a tf.Module or a "
            "Keras model"
        )
    if not isinstance(function, PolymorphicFunction):
        call, parameters = tf.function(function), parameters_of(function)
    elif hasattr(function, "concrete_functions"):  # It was loaded, and has no Python code.
        call, parameters = function, parameters_of(function)
    else:
        # A copy, so that the user's own calls do not go to the traces that are made here.
        call = tf.function(
            function.python_function,
            autograph=function._autograph,
            jit_compile=function._jit_compile,
        )
        parameters = parameters_of(function.python_function)
    if isinstance(function, PolymorphicFunction) and function.input_signature is not None:
        specs = parameters.bind(function.input_signature, {})
        return Function(function, parameters, specs, is_fixed=True)
    if len(parameters.kinds) == 0:
        return Function(call, parameters, {})
    return Function(call, parameters, bound_example(parameters, example, kwargs))


def module_functions(module: Any, has_example: bool) -> Mapping[str, Any]:
    """Its __call__ if there is an example for it, else all that can be traced without one."""
    if has_example and callable(module):
        return {DEFAULT_KEY: module.__call__}
    if not has_example and (signatures := getattr(module, "signatures", None)):
        return dict(signatures)
    names = [n for n in dir(module) if n == "__call__" or not n.startswith("_")]
    found = {
        DEFAULT_KEY if name == "__call__" else name: getattr(module, name)
        for name in names
        if isinstance(inspect.getattr_static(module, name, None), PolymorphicFunction)
    }
    if not has_example:
        found = {name: f for name, f in found.items() if f.input_signature is not None}
    if not found or (has_example and len(found) > 1):
        raise UsageError(
            f"say which function of the {type(module).__name__} to shard: give one of its methods "
            "and example_inputs, or give its tf.functions an input_signature"
        )
    return found


def owner_of(function: Any) -> Any:
    """The module or the model that `function` is, or is a method of; else None."""
    if isinstance(function, PolymorphicFunction):
        function = function.python_function
    elif isinstance(function, Trackable):
        return None if isinstance(function, ConcreteFunction) else function
    function = inspect.unwrap(function, stop=lambda f: hasattr(f, "__self__"))
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, Trackable):
        # A tf.function holds its `self` through a weak wrapper.
        owner = getattr(owner, "target", None)
    return owner if isinstance(owner, Trackable) else None


def find_functions(
    model: Any, example: Any, kwargs: Mapping[str, Any], method: str
) -> tuple[dict[str, Function], Any]:
    """The functions by signature key, and the object whose checkpoint names their variables."""
    if isinstance(model, Mapping):
        owners = [owner for owner in map(owner_of, model.values()) if owner is not None]
        callables, owner = model, owners[0] if owners else None
    else:
        owner = owner_of(model)
        if method:
            if not hasattr(model, method):
                raise UsageError(f"the {type(model).__name__} has no function '{method}'")
            callables = {DEFAULT_KEY: getattr(model, method)}
        elif owner is model and not is_keras_layer(model):
            callables = module_functions(model, example is not None or bool(kwargs))
        else:
            callables = {DEFAULT_KEY: model}
    if not callables:
        raise UsageError("there is no function to shard")
    examples = dict.fromkeys(callables, example)
    if isinstance(model, Mapping) and isinstance(example, Mapping) and set(example) <= set(model):
        examples = dict(example)
    functions = {
        key: dataclasses.replace(
            from_callable(f, examples.get(key), kwargs),
            has_dataset=hasattr(examples.get(key), "element_spec"),
        )
        for key, f in callables.items()
    }
    return functions, owner
