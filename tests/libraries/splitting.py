"""Shards a function of one argument, and checks its values and its collectives."""

import numpy as np
import tensorflow as tf

import graphshard

WORDS, COLUMNS, ROWS = 96, "_,model", "model"
SMALL_BYTES = 1024
rng = np.random.default_rng(0)


def token_ids(*shape):
    return rng.integers(3, WORDS, shape).astype("i4")


def agreeing_plan(function, inputs, layouts=None):
    """By heads if there are layouts, and else by rows."""
    options = {"mesh": {"model": 2}, "layouts": layouts} if layouts else {"mesh": 4}
    with graphshard.shard(function, (inputs,), **options) as sharded:
        got = sharded(inputs)
    for a, b in zip(*map(tf.nest.flatten, (got, tf.function(function)(inputs))), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-4)
    assert not sharded.plan.unsplit
    return sharded.plan


def gathering_ops(plan):
    return {op["op"] for op in plan.whole_ops if op["gathered_bytes"] > SMALL_BYTES}


def for_each_token(plan):
    """The numbers of collectives by kind, and their bytes."""
    found = [each for each in plan.exchanges if each["in_loop"]]
    return {each["kind"]: each["count"] for each in found}, sum(each["bytes"] for each in found)


def with_gradients(logits_of, model):
    def step(inputs):
        with tf.GradientTape() as tape:
            logits = logits_of(inputs)
            loss = tf.reduce_mean(logits**2)
        gradients = tape.gradient(loss, model.trainable_variables)
        return logits, [
            tf.reduce_sum(tf.convert_to_tensor(g) ** 2) for g in gradients if g is not None
        ]

    return step
