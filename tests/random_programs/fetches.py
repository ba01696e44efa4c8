"""Steps whose results bring different side effects, for calls that fetch only some."""

import numpy as np
import tensorflow as tf
from op_cases.language import raw

from . import containers, state
from .control import cond, grown, mixed, open_scope, shaped_as, successor
from .program import Block, feature
from .scope import is_float, read


@feature("separable_effect")
def separable_cond(condition, first, second):
    return cond(condition, first, second)


@feature("separable_effect")
def separable_loop(body, count, *initial):
    """The counter waits for no result, so TF1 prunes what the fetched ones do not need."""

    def iteration(i, *carried):
        return [i + 1, *map(shaped_as, carried, body(*carried))]

    carried = [tf.constant(0), *initial]
    return tf.while_loop(lambda i, *_: i < count, iteration, carried, parallel_iterations=1)[1:]


def block_with_effect(s, x, carries):
    """Two results like `x`. Only the second waits for the block's last write or draw."""
    inner, parameters = open_scope(s, [x, x] * carries)
    early, late = parameters or [x, x]
    early = successor(inner, early, grown(inner, 2))
    if s.chance(0.7):
        s.rng.choice([state.assign, state.assign, state.assign_part])(inner)
    else:
        late = inner.add(containers.random_noise, late)
    return Block(parameters, inner.steps, [early, inner.add(mixed, late, early)], early=1)


def separable_effect(s):
    x = s.pick(is_float, 1)
    if s.chance(0.5):
        count = s.rng.choice([1, 2, 3, s.indices([], 4, 1, tf.int32)])
        early = s.add(separable_loop, block_with_effect(s, x, True), count, x, x)
    else:
        plain = Block([], [], [x, x])
        blocks = [block_with_effect(s, x, False), plain if s.chance(0.5) else None]
        blocks[1] = blocks[1] or block_with_effect(s, x, False)
        early = s.add(separable_cond, s.source([], tf.bool), *s.rng.sample(blocks, 2))
    s.generator.kept.append(early)


@feature("many_results")
def counted(x, *counters, count):
    """So many results. Among the last, every other one adds to a counter of its own."""
    total = tf.reduce_sum(x)
    results = [total + float(i) for i in range(count - len(counters))]
    for i, counter in enumerate(counters):
        with tf.control_dependencies([raw("AssignAddVariableOp")(counter, total)]):
            results.insert(max(len(results) - 2 * i, 0), read(counter, x.dtype))
    return results


def many_results(s):
    """More results than a word has bits. Rarely, each has a side effect of its own."""
    count = s.rng.choice([62, 64, 66, 70, 130])
    writes = 66 if count > 64 and s.chance(0.15) else s.rng.randint(2, 6)
    counters = [s.private_variable(np.zeros([], np.float32)) for _ in range(writes)]
    x = s.indices([s.size()], 9, 1, tf.float32)
    values = len(s.values)
    s.add(counted, x, *counters, count=count)
    del s.values[values:]
    results = s.steps[-1].results
    s.generator.kept += s.rng.sample(results[-2 * writes :], 2)
