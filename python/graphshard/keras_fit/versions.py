"""Tells Keras 2 from Keras 3, and refuses the models whose steps cannot be sharded."""

import importlib
from typing import Any

import tensorflow as tf

from graphshard.errors import UsageError

KINDS = ("train", "test", "predict")


def keras_class(model: Any) -> Any:
    """Keras's own `Model` among its bases, or None."""
    bases = (kind for kind in reversed(type(model).__mro__) if kind.__name__ == "Model")
    return next((kind for kind in bases if "keras" in kind.__module__), None)


def keras_of(model: Any) -> Any:
    """The package: keras or tf_keras."""
    return importlib.import_module(keras_class(model).__module__.partition(".")[0])


def is_keras_2(model: Any) -> bool:
    return ".engine." in keras_class(model).__module__


def steps_per_execution(model: Any) -> int:
    # Keras 2 lowers its variable for the end of an epoch.
    count = model._steps_per_execution if is_keras_2(model) else model.steps_per_execution
    return 1 if count is None else int(count)


def require_shardable(model: Any) -> None:
    if keras_class(model) is None:
        raise UsageError(
            f"distribute takes a Keras model, not a {type(model).__name__}; graphshard.shard "
            "takes functions, modules and paths"
        )
    if (backend := keras_of(model).backend.backend()) != "tensorflow":
        raise UsageError(
            f"Keras runs on {backend}, and graphshard shards TensorFlow's graphs. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported"
        )
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise UsageError(
            "the model runs eagerly, and so has no graph to shard. Compile it with "
            "run_eagerly=False, leave tf.config.run_functions_eagerly off, and put what needs "
            "Python into tf.py_function"
        )
    own = "_distribution_strategy" if is_keras_2(model) else "_distribute_strategy"
    if tf.distribute.has_strategy() or getattr(model, own, None):
        raise UsageError(
            "graphshard takes the place of a distribution strategy. Make and compile the model "
            "outside strategy.scope(), and give the number of devices as mesh="
        )
    for kind in KINDS:
        name = f"make_{kind}_function"
        if getattr(type(model), name) is not getattr(keras_class(model), name):
            raise UsageError(
                f"the {type(model).__name__} has a {name} of its own, which would be passed over. "
                f"Put its work into {kind}_step"
            )
