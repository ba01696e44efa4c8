"""A program is a list of steps, each a call of TensorFlow. It runs eagerly or builds a graph."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import tensorflow as tf


@dataclass(eq=False)
class Value:
    """A tensor. One that no step makes is an input, or a constant."""

    name: str
    samples: list  # What it is in each run.
    is_constant: bool = False
    stated: list | None = None  # Its shape as a placeholder would give it.

    def __post_init__(self):
        self.dtype = self.samples[0].dtype
        # A size is a tuple, with a number for each run.
        self.shape = list(zip(*(x.shape.as_list() for x in self.samples), strict=True))
        self.rank = len(self.shape)
        self.stated = [size[0] if is_fixed(size) else None for size in self.shape]

    def may_be_empty(self):
        return any(0 in size for size in self.shape)

    def __repr__(self):
        return self.name


@dataclass(eq=False)
class Variable:
    name: str
    initial: np.ndarray
    runs: int

    def __post_init__(self):
        self.dtype = tf.as_dtype(self.initial.dtype)
        self.shape = [(size,) * self.runs for size in self.initial.shape]
        self.rank = len(self.shape)
        self.samples = [eager_handle(self.initial) for _ in range(self.runs)]

    def __repr__(self):
        return self.name


def is_fixed(size):
    return len(set(size)) == 1


def eager_handle(value):
    anonymous = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow frees such a variable.
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=anonymous)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def leaves(nested):
    if isinstance(nested, list | tuple):
        for item in nested:
            yield from leaves(item)
    else:
        yield nested


@dataclass(eq=False)
class Block:
    """As an operand of a step, it is a function from its parameters to its results."""

    parameters: list
    steps: list
    results: list
    early: int = 0  # So many of the first results do not wait for the block's writes.

    def __repr__(self):
        return "block"

    def walk(self):
        for step in self.steps:
            yield step
            for block in step.blocks():
                yield from block.walk()

    def replacing(self, old, new):
        """A copy with the steps `new` for the step `old`, however deep that lies."""

        def within(operand):
            return operand.replacing(old, new) if isinstance(operand, Block) else operand

        steps = []
        for step in self.steps:
            changed = step
            if step is not old and any(old in b.walk() for b in step.blocks()):
                changed = replace(step, operands=[within(x) for x in step.operands])
            steps += new if step is old else [changed]
        return replace(self, steps=steps)

    def uses(self):
        return [x for step in self.steps for x in step.uses()] + self.results

    def made(self):
        inner = [x for step in self.walk() for x in step.parameters()]
        return self.parameters + inner + [x for step in self.walk() for x in step.results]

    def sources(self):
        """The inputs, constants and variables that it uses."""
        made = set(self.made())
        return [x for x in dict.fromkeys(self.uses()) if x not in made]

    def lines(self):
        for step in self.steps:
            attrs = [f"{key}={value!r}" for key, value in step.attrs.items()]
            arguments = " ".join(", ".join([*map(repr, step.operands), *attrs]).split())
            yield f"{step.results} = {step.function.__name__}({arguments})"
            for block in step.blocks():
                yield f"  block{block.parameters}:"
                yield from (f"    {line}" for line in block.lines())
        yield f"return {self.results}" + f", {self.early} of them early" * bool(self.early)


@dataclass(eq=False)
class Step:
    function: Callable
    operands: list  # Values, variables, blocks, constants and lists of those.
    attrs: dict
    results: list = field(default_factory=list)

    def blocks(self):
        return [x for x in self.operands if isinstance(x, Block)]

    def takes_variable(self):
        return any(isinstance(x, Variable) for x in self.operands)

    def variables(self):
        return list(dict.fromkeys(x for x in self.uses() if isinstance(x, Variable)))

    def parameters(self):
        """Those of its blocks, but not an operand that stands for itself in there."""
        inner = [x for block in self.blocks() for x in block.parameters]
        return [x for x in inner if not any(x is operand for operand in self.operands)]

    def uses(self):
        own = [x for x in leaves(self.operands) if isinstance(x, Value | Variable)]
        return own + [x for block in self.blocks() for x in block.uses()]


class Samples(dict):
    """Gives a value's sample in one run, unless it has been given another tensor."""

    def __init__(self, run, given=()):
        super().__init__(given)
        self.run = run

    def __missing__(self, value):
        return value.samples[self.run]

    def copy(self):
        return Samples(self.run, self)


def feature(name):
    """Marks a step's function, so that a run says how many programs with it agreed."""

    def mark(function):
        function.feature = name
        return function

    return mark


def unchanged(value, tensor):
    return tensor


class Evaluation:
    """Runs steps. In a graph, those that use one variable are put in order."""

    def __init__(self, tensors, finish=unchanged, twin=None):
        self.tensors = tensors
        self.finish = finish  # It may change each tensor that is made.
        self.twin = twin  # It gives the functions to use in place of those that take variables.
        self.pending = {}

    def _operand(self, x):
        if isinstance(x, Value | Variable):
            return self.tensors[x]
        if isinstance(x, Block):
            return partial(self._call, x)
        return [self._operand(item) for item in x] if isinstance(x, list) else x

    def _call(self, block, *arguments):
        inner = copy.copy(self)
        inner.tensors, inner.pending = self.tensors.copy(), {}
        for parameter, argument in zip(block.parameters, arguments, strict=True):
            inner.tensors[parameter] = self.finish(parameter, argument)
        results = inner.run(block)
        if not inner.pending:
            return results
        with tf.control_dependencies(inner.effects()):
            return results[: block.early] + [tf.identity(x) for x in results[block.early :]]

    def effects(self):
        return [op for ops in self.pending.values() for op in ops]

    def apply(self, step):
        operands = [self._operand(x) for x in step.operands]
        variables = step.variables()
        function = (
            self.twin(step.function) if self.twin and step.takes_variable() else step.function
        )
        if tf.executing_eagerly() or not variables:
            made = tf.nest.flatten(function(*operands, **step.attrs))
        else:
            with tf.control_dependencies([op for x in variables for op in self.pending.get(x, [])]):
                made = tf.nest.flatten(function(*operands, **step.attrs))
            self.pending |= dict.fromkeys(variables, tuple(x for x in made if x is not None))
        return [x for x in made if isinstance(x, tf.Tensor)]

    def run(self, block):
        for step in block.steps:
            for value, tensor in zip(step.results, self.apply(step), strict=True):
                self.tensors[value] = self.finish(value, tensor)
        return [self.tensors[x] for x in block.results]
