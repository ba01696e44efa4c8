"""A model's step as a function to shard, and the forms of the batches that it takes."""

import contextlib
import dataclasses
import inspect
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from graphshard.capture.functions import Function
from graphshard.capture.tracing import flat_specs, spec_or_constant
from graphshard.keras_fit.versions import is_keras_2, keras_class
from graphshard.runtime.conventions import Parameters, nest

# The inputs' names, for layouts and in the plan.
PARTS = ("x", "y", "sample_weight")


def without_optionals(data: Any) -> Any:
    """A dataset has an Optional or a NoneTensorSpec where the model gets None."""
    kinds = tf.experimental.Optional, tf.OptionalSpec

    def plain(leaf: Any) -> Any:
        return None if isinstance(leaf, kinds) or type(leaf).__name__ == "NoneTensorSpec" else leaf

    return tf.nest.map_structure(plain, data)


def has_parts(data: Any) -> bool:
    return type(data) is tuple and 0 < len(data) <= len(PARTS)


def arguments_of(data: Any) -> dict[str, Any]:
    return dict(zip(PARTS, data if has_parts(data) else (data,), strict=False))


@dataclasses.dataclass(frozen=True)
class Form:
    """A batch's structure, with a TypeSpec for each tensor."""

    specs: Any

    @classmethod
    def of(cls, data: Any) -> "Form":
        return cls(tf.nest.map_structure(spec_or_constant, data))

    def joined(self, other: "Form") -> "Form | None":
        """What covers both. So tf.function widens its traces, as Keras asks it to."""
        if list(nest.yield_flat_paths(self.specs)) != list(nest.yield_flat_paths(other.specs)):
            return None
        leaves = []
        for own, new in zip(*map(tf.nest.flatten, (self.specs, other.specs)), strict=True):
            if isinstance(own, tf.TypeSpec) and isinstance(new, tf.TypeSpec):
                wider = own if new.is_subtype_of(own) else own.most_specific_common_supertype([new])
                if wider is None or wider.shape.rank != new.shape.rank:
                    return None
                leaves.append(wider)
            elif type(own) is type(new) and own == new:
                leaves.append(own)
            else:
                return None
        return Form(tf.nest.pack_sequence_as(self.specs, leaves))

    def covers(self, other: "Form") -> bool:
        return self == other or self.joined(other) == self

    def planning_sizes(self, example: "Form") -> tuple[int | None, dict[str, list[int]]]:
        """The batch size, and all of `example`'s sizes for the inputs that leave others open."""
        own, known = (flat_specs(arguments_of(form.specs).items()) for form in (self, example))
        batches = [x.shape[0] for x in tf.nest.flatten(example.specs) if has_rows(x)]
        sizes = {}
        for key in own.keys() & known.keys():
            shape, seen = own[key].shape, known[key].shape
            if shape.rank and seen.is_fully_defined() and None in shape.as_list()[1:]:
                pairs = zip(seen.as_list(), shape.as_list(), strict=True)
                sizes[key] = [max(size, 1) for size, stated in pairs if stated is None]
        return next(filter(None, batches), None), sizes


def has_rows(spec: Any) -> bool:
    return isinstance(spec, tf.TypeSpec) and bool(spec.shape.rank)


def build_training_state(model: Any, form: Form) -> None:
    """The optimizer's and the metrics', where the step is sure to make just the same."""
    # Another `call` may give other results in training than Keras builds the metrics for.
    has_layer_graph = hasattr(getattr(model, "_functional", None) or model, "_nodes_by_depth")
    has_stock_call = type(model).call.__module__.startswith("keras.")
    is_stock = all(
        getattr(getattr(model, name, None), "__func__", None) is getattr(keras_class(model), name)
        for name in ("train_step", "compute_loss", "compute_metrics")
    )
    is_dense = all(
        spec is None or (isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None)
        for spec in tf.nest.flatten(form.specs)
    )
    if has_layer_graph and has_stock_call and is_stock and is_dense and model.trainable_weights:
        # The trace will meet any error too, and word it as plain Keras does.
        with contextlib.suppress(Exception):
            model._symbolic_build(data_batch=form.specs)


def function_of(model: Any, kind: str, form: Form) -> Function:
    """It is traced as Keras would: by the strategy, and with AutoGraph only in Keras 2."""
    step, is_tuple = getattr(model, f"{kind}_step"), has_parts(form.specs)
    if not is_keras_2(model):
        step = tf.autograph.experimental.do_not_convert(step)
    if model.jit_compile:
        step = tf.function(step, jit_compile=True)

    def run(*parts: Any) -> Any:
        converting = tf.__internal__.autograph.tf_convert(
            step, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
        )
        return model.distribute_strategy.run(converting, args=(parts if is_tuple else parts[0],))

    example = arguments_of(form.specs)
    kinds = [(name, int(inspect.Parameter.POSITIONAL_OR_KEYWORD)) for name in example]
    function = Function(run, Parameters(kinds, {}), example, is_fixed=True, is_always_live=True)
    if kind != "train" or is_keras_2(model):
        return function
    return dataclasses.replace(function, build=lambda: build_training_state(model, form))
