"""Steps that fail if one row of an input is bad, and what the variables may hold afterwards."""

import numpy as np
import tensorflow as tf
from op_cases.language import raw

from . import control, state
from .comparison import distance
from .control import mixed, open_scope
from .program import Block, Evaluation, Samples, Value, eager_handle, feature, is_fixed, leaves
from .scope import is_float, read

ITERATIONS = 3


def column(rows, dtype):
    return tf.cast(rows, dtype)[:, None]


def asserted(x, rows):
    with tf.control_dependencies([tf.debugging.assert_non_negative(rows)]):
        return tf.identity(x)


def scattered(w, rows, dtype):
    updates = tf.ones([tf.size(rows), raw("VariableShape")(w)[1]], dtype)
    with tf.control_dependencies([raw("ResourceScatterAdd")(w, rows, updates)]):
        return tf.identity(updates)


# Each takes a matrix, and integers that are good from 0 up to some size.
BAD_INDEX = {
    "gather": tf.gather,
    "label": lambda x, rows: raw("SparseSoftmaxCrossEntropyWithLogits")(x, rows)[1],
    "scatter": lambda x, rows: tf.tensor_scatter_nd_add(x, rows[:, None], x),
}
# The same, with a variable for the matrix.
BAD_VARIABLE_INDEX = {
    "lookup": lambda w, rows: raw("ResourceGather")(w, rows, dtype=tf.float32),
    "update": lambda w, rows: scattered(w, rows, tf.float32),
}
# These fail on a -1.
BAD_NUMBER = {
    "assertion": asserted,
    "numerics": lambda x, rows: tf.debugging.check_numerics(x / column(rows + 1, x.dtype), "bad"),
    "division": lambda x, rows: x * column(6 // (rows + 1), x.dtype),
}
# These fail unless the matrix has a row for each integer.
BAD_BATCH = {
    "sum": lambda x, rows: x + column(rows, x.dtype),
    "join": lambda x, rows: tf.concat([x, column(rows, x.dtype)], 1),
    "product": lambda x, rows: tf.matmul(x, column(rows, x.dtype), transpose_a=True),
}
FAILURES = BAD_INDEX | BAD_VARIABLE_INDEX | BAD_NUMBER | BAD_BATCH


@feature("failure")
def may_fail(x, rows, counter, ordered, how):
    """The step only names the variables in `ordered`, which puts it in their order of accesses."""
    return FAILURES[how](x, rows if counter is None else rows[counter])


class Failure:
    """A maker of the failing step, the block around it, and writes before and after it."""

    rows = None  # The input that can be bad.
    bad = None  # What it then is.
    iteration = 0  # In which the step then fails.

    def __call__(self, s):
        place = s.rng.choice(["top", "top", "top", "loop", "loop", "call", "branch"])
        self.iteration = s.rng.randrange(1, ITERATIONS) if place == "loop" else 0
        if place == "top":
            s.generator.kept.append(self._fail_among_writes(s, None))
            return
        x = s.pick(is_float)
        inner, parameters = open_scope(s, [x] if place != "branch" else [])
        counter = None
        if place == "loop":
            counter = inner.parameter([tf.constant(0)] * s.generator.runs)
            inner.values.pop()
        result = inner.add(mixed, *parameters or [x], self._fail_among_writes(inner, counter))
        if place == "loop":
            body = Block([counter, *parameters], inner.steps, [result])
            result = s.add(control.loop, body, ITERATIONS, x, shapes="kept")
        elif place == "call":
            result = s.add(control.call, Block(parameters, inner.steps, [result]), x)
        else:
            taken = s.source([], tf.bool, lambda _, run: run == 0 or s.chance(0.5))
            result = s.add(
                control.cond, taken, Block([], inner.steps, [result]), Block([], [], [x])
            )
        s.generator.kept.append(result)

    def _fail_among_writes(self, s, counter):
        for _ in range(s.rng.randint(1, 2)):
            s.attempt(s.rng.choice([state.assign, state.assign, state.assign_part, state.train]))
        y = self._fail(s, counter)
        if s.chance(0.4) and all(map(is_fixed, y.shape)):
            # No exchange lies between the failing row and the other devices' part of this write.
            w = s.variable(s.generator.draw([size[0] for size in y.shape], y.dtype))
            s.add(raw("AssignAddVariableOp"), w, y)
        elif s.chance(0.7) and is_float(w := state.variable(s)):
            s.add(raw("AssignSubVariableOp"), w, s.add(mixed, s.like(w.shape, w.dtype), y))
        if s.chance(0.5):
            s.attempt(state.assign)
        return y

    def _fail(self, s, counter):
        how = s.rng.choice([k for k in FAILURES if counter is None or k not in BAD_BATCH])
        if how in BAD_VARIABLE_INDEX:
            x = s.variable(s.generator.draw([s.rng.randint(2, 7), 3], tf.float32))
        else:
            x = s.pick(is_float, 2, 2) if s.chance(0.6) else s.new([s.size(), s.size()], tf.float32)
        batch = s.size() if how in ("gather", *BAD_VARIABLE_INDEX) else x.shape[0]
        if batch[0] < 2 or x.shape[1][0] == 0:
            raise ValueError("too small to fail on one device only")
        bound = x.shape[how == "label"]
        self.rows = s.indices([ITERATIONS] * bool(counter) + [batch], bound)
        self.bad = self.rows.samples[0].numpy()
        if how in BAD_BATCH:
            self.rows.stated = [None]
            size = s.rng.choice(
                [n for n in (2, 3, 4, batch[0] - 1, 2 * batch[0]) if 1 < n != batch[0]]
            )
            self.bad = np.resize(self.bad, size)
        else:
            rows = self.bad[self.iteration] if counter else self.bad
            too_large = how not in BAD_NUMBER and s.chance(0.7)
            rows[s.rng.randrange(len(rows))] = bound[0] + s.rng.randrange(2) if too_large else -1
        ordered = [w for w in s.generator.variables if s.chance(0.3)]
        return s.add(may_fail, x, self.rows, counter, ordered, how=how)


class History(Evaluation):
    """Evaluates a good call, to learn what each variable may hold if that call fails instead.

    The accesses to one variable are in order, so it must hold a value that it has in the good call:
    none before the last write that the failing op waits for, and none that waits for that op.
    """

    def __init__(self, program, variables, iteration, finish):
        super().__init__(Samples(0, {w: eager_handle(w.initial) for w in variables}), finish)
        self.iteration = iteration
        self.values = {w: [w.initial] for w in variables}
        self.closed = set()  # The variables whose next write waits for the failing op.
        self.unspecified = set()  # Those that the failing op itself writes, in part.
        self.passes = []  # Of the step that may fail.
        self.failed = set()  # The values that are never computed.
        self.run(program)

    def nearest(self, w, value):
        """What the variable may hold that is most like this value."""
        if w in self.unspecified:
            return value
        return min(self.values[w], key=lambda x: distance(value, x))

    def _drop_earlier_values(self, variables):
        for w in variables:
            del self.values[w][:-1]

    def _call(self, block, *arguments):
        """Such a block starts after the earlier accesses, and the later ones wait for its end."""
        holds_step = any(step.function is may_fail for step in block.walk())
        fails = holds_step and len(self.passes) == self.iteration
        variables = [w for step in block.steps for w in step.variables()] if fails else []
        self._drop_earlier_values(variables)
        results = super()._call(block, *arguments)
        self.closed.update(variables)
        return results

    def _waits_for_failure(self, step):
        """Only of the steps that surely do. Others may need no more than an operand's shape."""
        operands = (x for x in leaves(step.operands) if isinstance(x, Value))
        is_sure = step.function is mixed or step.takes_variable()
        return is_sure and not self.failed.isdisjoint(operands)

    def apply(self, step):
        if step.function is may_fail:
            if len(self.passes) == self.iteration:
                self._drop_earlier_values(step.variables())
                self.closed.update(step.variables())
                self.failed.update(step.results)
                self.unspecified.update(step.operands[:1] if step.attrs["how"] == "update" else [])
            self.passes.append(step)
        elif self._waits_for_failure(step):
            self.failed.update(step.results)
            self.closed.update(step.variables())
        results = super().apply(step)
        for w in step.variables() if step.takes_variable() else []:
            if w not in self.closed:
                self.values[w].append(read(self.tensors[w], w.dtype).numpy())
        return results
