"""Refuses a gradient through a call of a sharded model, which would silently be left out."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.python.eager import record, tape

from graphshard.runtime.callers import graphs_being_traced, refusal


def fail(*gradients: Any) -> NoReturn:
    raise refusal(
        "no gradient flows through a call of a sharded model. Put the tape "
        "inside the function that you shard, or pass the result through tf.stop_gradient"
    )


def fail_in_forward_mode(*gradients: Any) -> NoReturn:
    raise refusal(
        "no gradient flows through a call of a sharded model. Put the ForwardAccumulator "
        "inside the function that you shard, or pass the inputs through tf.stop_gradient"
    )


def refuse_gradients(inputs: Sequence[Any], outputs: Sequence[Any], weights: Sequence[Any]) -> None:
    """Makes a GradientTape raise, should it be asked for a gradient through this call."""
    if not record.could_possibly_record():
        return
    tensors = [x for x in inputs if isinstance(x, tf.Tensor)]
    has_watched_input = record.should_record_backprop(tensors)
    for weight in weights:
        tape.variable_accessed(weight)
    handles = [weight.handle for weight in weights]

    def backward(*gradients: Any) -> list[None]:
        # A tape visits every op that the target depends on, and only its frame knows the sources.
        sources = sys._getframe(1).f_locals.get("sources", ())
        if has_watched_input or not set(map(id, sources)).isdisjoint(map(id, handles)):
            fail()
        return [None] * (len(tensors) + len(handles))

    recorded = "graphshard", outputs, tensors + handles
    record.record_operation_backprop_only(*recorded, backward)
    record.record_operation_forwardprop_only(*recorded, fail_in_forward_mode, None)


def stand_in_for(weights: Sequence[Any]) -> Any:
    """A scalar that depends on the weights, for tapes in and around the functions being traced.

    A tape around a tf.function sees only its inputs, and the weights are none of them. So each
    call of that function gets a new stand-in as a further input.
    """
    functions = [graph for graph in graphs_being_traced() if not graph.is_control_flow_graph]
    if not functions:
        refuse_gradients([], [stand_in := tf.constant(0.0)], weights)
        return stand_in
    graph, key, closure = functions[0], object(), functools.partial(stand_in_for, weights)
    with graph.as_default():
        stand_in = graph.capture_call_time_value(closure, tf.TensorSpec([]), key)
        # TensorFlow's wrapper would hide it from a tape in a function that calls this one.
        graph._function_captures.by_ref_external[key] = closure
        refuse_gradients([], [stand_in], weights)
    return stand_in


def call_undifferentiated(
    function: Callable[..., list[Any]], inputs: Sequence[Any], weights: Sequence[Any]
) -> list[Any]:
    """Hides a sharded graph from TensorFlow's differentiation, which fails or crashes on it."""
    with record.stop_recording():
        results = function(*inputs)
    if results and not tf.executing_eagerly():
        results = with_failing_gradient(results, inputs, [stand_in_for(weights)] if weights else [])
    refuse_gradients(inputs, results, weights)
    return results


def with_failing_gradient(
    results: Sequence[Any], inputs: Sequence[Any], stand_ins: Sequence[Any]
) -> list[Any]:
    """A tape around a tf.function builds its gradient at once: that may fail only as it runs."""
    sources = [x for x in inputs if x.dtype.is_floating or x.dtype.is_complex]

    def backward(*gradients: Any) -> list[Any]:
        given = next(gradient for gradient in gradients if gradient is not None)
        failures = (tf.numpy_function(fail, [given], x.dtype, stateful=False) for x in sources)
        shaped = [tf.reshape(y, tf.shape(x)) for x, y in zip(sources, failures, strict=True)]
        return [*shaped, *(tf.zeros([]) for _ in stand_ins)]

    with record.stop_recording():
        constants = list(map(tf.stop_gradient, results))
        return list(tf.custom_gradient(lambda *_: (constants, backward))(*sources, *stand_ins))
