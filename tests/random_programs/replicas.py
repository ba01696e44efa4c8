"""Steps that only a TPU cluster has, and what they mean: each replica evaluated plainly."""

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.tpu.ops import tpu_ops

from .control import grown, open_scope
from .program import Block, Variable, is_fixed

tpu = tf.compat.v1.tpu


class Waiting(Exception):
    """A replica has come to an exchange that the others have yet to reach."""


class Replica:
    """Evaluates from the start up to the first exchange whose result it has not been given."""

    running = None

    def __init__(self, number):
        self.number, self.received, self.offer = number, [], None

    def run(self, evaluate):
        self.unread, Replica.running = list(self.received), self
        try:
            return evaluate(self.number)
        except Waiting:
            return None
        finally:
            Replica.running = None

    def exchange(self, site, combine, x):
        if self.unread:
            return self.unread.pop(0)
        self.offer = site, combine, x.numpy()
        raise Waiting


def in_lockstep(count, evaluate):
    """`evaluate(replica)` for each."""
    replicas = [Replica(number) for number in range(count)]
    while True:
        results = [replica.run(evaluate) for replica in replicas]
        if None not in results:
            return results
        sites = {r.offer[0] if y is None else None for r, y in zip(replicas, results, strict=True)}
        if len(sites) > 1:
            raise ValueError("the replicas take different ways to an exchange")
        offers = [replica.offer[2] for replica in replicas]
        if len({x.shape for x in offers}) > 1:
            raise ValueError("the replicas exchange different shapes")
        for replica in replicas:
            replica.received.append(tf.constant(replica.offer[1](offers, replica.number)))


def exchanged(x, site, combine, backward):
    """`combine(offers, replica)` is the result; `backward` is the exchange of the gradient."""

    @tf.custom_gradient
    def forward(x):
        if Replica.running is None:  # The program is being made, and only the shape matters.
            return tf.constant(combine([x.numpy()] * 8, 0)), backward
        return Replica.running.exchange(site, combine, x), backward

    return forward(x)


def group_of(replica, groups):
    return next(group for group in groups if replica in group)


def cross_replica_sum(x, site, groups):
    if not tf.executing_eagerly():
        return tpu_ops.cross_replica_sum(x, groups)

    def combine(offers, replica):
        return sum(offers[other] for other in group_of(replica, groups)).astype(offers[0].dtype)

    return exchanged(x, site, combine, lambda g: cross_replica_sum(g, f"{site}'", groups))


def all_to_all(x, site, groups, cut, joined):
    if not tf.executing_eagerly():
        return tpu_ops.all_to_all(x, joined, cut, len(groups[0]), groups)

    def combine(offers, replica):
        group = group_of(replica, groups)
        pieces = [np.split(offers[other], len(group), cut)[group.index(replica)] for other in group]
        return np.concatenate(pieces, joined)

    return exchanged(x, site, combine, lambda g: all_to_all(g, f"{site}'", groups, joined, cut))


def collective_permute(x, site, pairs):
    if not tf.executing_eagerly():
        return tpu_ops.collective_permute(x, pairs)

    def combine(offers, replica):
        sent = (offers[source] for source, target in pairs if target == replica)
        return next(sent, np.zeros_like(offers[0]))

    back = [pair[::-1] for pair in pairs]
    return exchanged(x, site, combine, lambda g: collective_permute(g, f"{site}'", back))


EXCHANGES = (cross_replica_sum, all_to_all, collective_permute)


def replica_id():
    if not tf.executing_eagerly():
        return xla.replica_id()
    return tf.constant(Replica.running.number if Replica.running else 0)


def exchange(s):
    x = s.pick(lambda value: value.dtype in (tf.float32, tf.int32, tf.bfloat16, tf.float16))
    if not all(map(is_fixed, x.shape)):
        raise ValueError("the replicas have different shapes")
    count, site = s.generator.runs, s.generator.name("exchange")
    order = s.rng.sample(range(count), count)
    length = s.rng.choice([count, *(n for n in range(1, count + 1) if count % n == 0)])
    groups = [order[i : i + length] for i in range(0, count, length)]
    cuts = [d for d, size in enumerate(x.shape) if size[0] % length == 0]
    if cuts and s.chance(0.4):
        cut, joined = s.rng.choice(cuts), s.rng.randrange(x.rank)
        s.add(all_to_all, x, site=site, groups=groups, cut=cut, joined=joined)
    elif s.chance(0.3):
        pairs = [list(pair) for pair in enumerate(order)][: s.rng.randint(1, count)]
        s.add(collective_permute, x, site=site, pairs=pairs)
    else:
        s.add(cross_replica_sum, x, site=site, groups=groups)


def add_own_number(s):
    x = s.pick(lambda value: value.dtype in (tf.float32, tf.int32))
    s.add(tf.add, x, s.add(tf.cast, s.add(replica_id), dtype=x.dtype))


def on_host(body, x):
    return body(x) if tf.executing_eagerly() else tpu.outside_compilation(body, x)


def outside_compilation(s):
    x = s.pick()
    inner, parameters = open_scope(s, [x], may_write=False)
    last = grown(inner, 2)
    block = Block(parameters, inner.steps, [last])
    of_a_tpu = (*EXCHANGES, replica_id, on_host)
    if any(step.function in of_a_tpu for step in block.walk()):
        raise ValueError("the host is no replica")
    if any(isinstance(source, Variable) for source in block.sources()):
        raise ValueError("a variable on the host is not a replica's own copy")
    s.add(on_host, block, x)


MAKERS = {exchange: 35, add_own_number: 2, outside_compilation: 6}
