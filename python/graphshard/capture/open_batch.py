"""Traces a function for the sizes of a call, with the batch size open where that is the same."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from graphshard.capture.comparison import fingerprint, has_seeded_ops, looks_alike
from graphshard.capture.functions import Function
from graphshard.capture.shape_reads import Read, recorded_reads
from graphshard.capture.tracing import Trace, is_tensor_value, spec_or_constant, trace_with

FIXED_BATCH_ADVICE = (
    "; its batch size could not be left open, as {}. Use tf.shape(x)[0] in place of x.shape[0], "
    "or state that any size will do with an example such as tf.TensorSpec([None, ...])"
)


def is_input(leaf: Any) -> bool:
    return isinstance(leaf, tf.TypeSpec) or is_tensor_value(leaf)


def leading_size(leaf: Any) -> int | None:
    return leaf.shape[0] if is_tensor_value(leaf) and len(leaf.shape) > 0 else None


def batch_sizes(example: Mapping[str, Any]) -> set[int]:
    """The first sizes that most of the example's tensors share."""
    sizes = map(leading_size, tf.nest.flatten(example))
    counts = collections.Counter(size for size in sizes if size is not None)
    return {size for size, count in counts.items() if count == max(counts.values())}


def with_open_batch(spec: Any) -> Any:
    return spec._unbatch()._batch(None) if spec.shape.rank else spec


def with_inputs(arguments: Mapping[str, Any], specs: Sequence[Any]) -> dict[str, Any]:
    remaining = iter(specs)
    return {
        name: tf.nest.map_structure(lambda x: next(remaining) if is_input(x) else x, value)
        for name, value in arguments.items()
    }


@dataclasses.dataclass(frozen=True)
class Input:
    """A tensor among the example's arguments."""

    spec: Any
    # The user gave its TypeSpec, and so has said which sizes it takes.
    is_stated: bool
    has_batch: bool

    @property
    def accepted(self) -> Any:
        if self.is_stated or not isinstance(self.spec, tf.TensorSpec):
            return self.opened(self.spec)
        return tf.TensorSpec(None, self.spec.dtype)

    def opened(self, spec: Any) -> Any:
        return with_open_batch(spec) if self.has_batch else spec

    def spec_for(self, value: Any) -> Any:
        if self.is_stated or not isinstance(self.spec, tf.TensorSpec):
            return spec_or_constant(value) if self.has_batch else self.spec
        shape, usual = tf.TensorShape(value.shape), self.opened(self.spec).shape
        # What a caller's graph does not know is taken from the example, and checked as it runs.
        if usual.rank is not None and shape.is_compatible_with(usual):
            shape = shape.merge_with(usual)
        if self.spec.shape.rank is None:
            return self.spec
        if shape.rank == self.spec.shape.rank:
            pairs = zip(shape.as_list(), self.spec.shape.as_list(), strict=True)
            shape = [None if stated is None else size for size, stated in pairs]
        return tf.TensorSpec(shape, self.spec.dtype)


@dataclasses.dataclass(frozen=True)
class Traces:
    exact: Trace
    # Made with None for the batch size, if that was possible.
    opened: Trace | None = None
    # Why `opened` may not do what `exact` does.
    doubt: str = ""


class Tracer:
    """`first` is the trace for the example. Its batch size is open only if any size is the same."""

    def __init__(self, function: Function) -> None:
        self._function = function
        given = {**function.parameters.defaults, **function.example}
        self._example = {
            name: given[name]
            for name, _ in function.parameters.kinds
            if name in function.example or any(map(is_input, tf.nest.flatten(given.get(name))))
        }
        batches = set() if function.is_fixed else batch_sizes(function.example)
        leaves = [x for value in self._example.values() for x in tf.nest.flatten(value)]
        self.inputs = [
            Input(
                spec_or_constant(leaf),
                function.is_fixed or (isinstance(leaf, tf.TypeSpec) and not function.has_dataset),
                leading_size(leaf) in batches,
            )
            for leaf in filter(is_input, leaves)
        ]
        function.build()
        traces = self._traces([x.spec for x in self.inputs])
        self.first = traces.exact
        if traces.doubt:
            advice = FIXED_BATCH_ADVICE.format(traces.doubt)
            convention = dataclasses.replace(self.first.convention, shape_advice=advice)
            self.first = Trace(self.first.concrete, convention)
        elif traces.opened:
            self.first = dataclasses.replace(traces.opened, batch=max(batches))

    def trace_for(self, specs: Sequence[Any]) -> Trace:
        """What tf.function would run for these inputs, as open as is known to be the same."""
        traces = self._traces(specs, parts_streams=True)
        if traces.opened and (
            not traces.doubt or fingerprint(traces.opened) == fingerprint(traces.exact)
        ):
            return traces.opened
        return traces.exact

    def _trace(self, specs: Sequence[Any]) -> tuple[Trace, list[Read]]:
        example = with_inputs(self._example, specs)
        if all(x.is_stated for x in self.inputs):
            return trace_with(self._function, example), []
        with recorded_reads() as reads:
            return trace_with(self._function, example), reads

    def _traces(self, specs: Sequence[Any], parts_streams: bool = False) -> Traces:
        # This comes first as it makes the variables, which a failed trace would leave half made.
        exact, exact_reads = self._trace(specs)
        open_specs = [x.opened(spec) for x, spec in zip(self.inputs, specs, strict=True)]
        if open_specs == list(specs) or (parts_streams and has_seeded_ops(exact)):
            return Traces(exact)
        try:
            opened, reads = self._trace(open_specs)
        except Exception as error:  # The user's code may raise anything at a size of None.
            text = (str(error).strip().splitlines() or [repr(error)])[-1].strip()[:200]
            return Traces(exact, None, f"tracing then fails ({text})")
        # Some sizes are unknown in any trace. One that makes variables runs the code twice.
        unknown = [read for read in reads if None in read.sizes]
        if unknown and reads != exact_reads and reads != self._trace(specs)[1]:
            reader = next((read for read in unknown if read not in exact_reads), unknown[0])
            return Traces(exact, opened, f"'{reader.function}' reads it in Python")
        if not looks_alike(opened, exact):
            return Traces(exact, opened, "the function then computes something else")
        return Traces(exact, opened)
