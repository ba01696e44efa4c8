"""Builds a program with TF1's reference variables in place of resources."""

import tensorflow as tf
from op_cases.language import raw

from .compiled import compiled_call
from .control import call
from .program import Variable


def reference_to(w: Variable):
    variable = tf.raw_ops.VariableV2(dtype=w.dtype, shape=w.initial.shape, name=w.name)
    tf.raw_ops.Assign(ref=variable, value=w.initial, name=f"{w.name}/Assign")
    return variable


def copy(variable, dtype):
    """An Identity would share the variable's buffer, and so see later writes."""
    return tf.raw_ops.DeepCopy(x=variable)


def gather(variable, indices, dtype):
    return tf.raw_ops.Gather(params=variable, indices=indices)


def gather_nd(variable, indices, dtype):
    return tf.raw_ops.GatherNd(params=variable, indices=indices)


READS = {"read": copy, "ResourceGather": gather, "ResourceGatherNd": gather_nd}


def twin(function):
    """What does the same to a reference; None if nothing does."""
    if function.__name__ in READS:
        return READS[function.__name__]
    op = function.__name__.removeprefix("Resource").removesuffix("VariableOp")
    if function.__qualname__.startswith("raw.") and hasattr(tf.raw_ops, op):
        return lambda *operands, **attrs: raw(op)(*operands, **attrs).op
    return None


def fit(program):
    """Whether references would do for its variables. A call cannot take one."""
    steps = list(program.walk())
    calls = [step for step in steps if step.function in (call, compiled_call)]
    called = [inner for step in calls for inner in step.blocks()[0].walk()]
    return all(
        twin(step.function) and step not in called for step in steps if step.takes_variable()
    )
