"""Attention as libraries write it is split, and gives the original's values."""

import numpy as np
import pytest
import tensorflow as tf
from api_models import assert_close
from sharding import assert_same, export, floats, layouts, shard, with_gradients

import graphshard as gs

HEADS, DEPTH, WIDTH, LENGTH = 4, 3, 12, 6
BY_HEADS = layouts("[qkv]=_,model", "o=model")
OPEN = tf.TensorSpec([None, LENGTH, WIDTH])


def weights(**shapes):
    return {name: tf.Variable(floats(*shape) / 4, name=name) for name, shape in shapes.items()}


def attention_weights():
    return weights(**dict.fromkeys("qkvo", (WIDTH, WIDTH)))


def split_heads(x, batch):
    return tf.transpose(tf.reshape(x, [batch, -1, HEADS, DEPTH]), [0, 2, 1, 3])


def join_heads(x, batch):
    return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [batch, -1, WIDTH])


def gathers(sharded):
    return sharded.exchanges("all-gather", "model") + sharded.exchanges("all-to-all", "model")


@pytest.mark.parametrize("mesh", ["model=4", "data=2,model=2"])
@pytest.mark.parametrize("trains", [False, True])
def test_heads_that_are_folded_into_the_batch_stay_split(graphshard, tmp_path, mesh, trains):
    w, bias = attention_weights(), floats(1, HEADS, LENGTH, LENGTH)

    def attend(x):
        batch = tf.shape(x)[0]
        q, k, v = (
            tf.reshape(split_heads(x @ w[n], batch), [batch * HEADS, -1, DEPTH]) for n in "qkv"
        )
        scores = (
            tf.reshape(tf.matmul(q, k, transpose_b=True), [batch, HEADS, LENGTH, LENGTH]) + bias
        )
        scores = tf.reshape(scores, [-1, LENGTH, LENGTH])
        scores -= tf.reduce_max(scores, -1, keepdims=True)
        kept = tf.nn.experimental.stateless_dropout(tf.nn.softmax(scores), 0.25, [1, 2], "philox")
        mixed = tf.transpose(tf.transpose(v, [0, 2, 1]) @ tf.transpose(kept, [0, 2, 1]), [0, 2, 1])
        return join_heads(tf.reshape(mixed, [batch, HEADS, LENGTH, DEPTH]), batch) @ w["o"]

    model = export(tmp_path / "model", with_gradients(attend) if trains else attend, {"x": OPEN}, w)
    sharded = shard(graphshard, model, mesh, *BY_HEADS)
    assert gathers(sharded) == 0
    sharded.assert_agrees(*({"x": floats(rows, LENGTH, WIDTH)} for rows in (4, 3, 1)))


def test_ops_without_a_form_for_unfolded_heads_get_the_folded_tensor(graphshard, tmp_path):
    w = attention_weights()

    def attend(x):
        q, k = (tf.reshape(split_heads(x @ w[n], 2), [2 * HEADS, LENGTH, DEPTH]) for n in "qk")
        scores = tf.matmul(tf.cumsum(q, 0), k, transpose_b=True) + tf.matmul(q, k, transpose_b=True)
        return scores, scores[1::3], tf.shape(scores), tf.reduce_sum(scores, 0)

    x = floats(2, LENGTH, WIDTH)
    model = export(tmp_path / "model", attend, {"x": x}, w)
    shard(graphshard, model, "model=2", *layouts("[qk]=_,model")).assert_agrees({"x": x})


def test_a_mask_with_an_open_batch_of_its_own_gathers_nothing(graphshard, tmp_path):
    w = attention_weights()

    def attend(x, mask):
        batch = tf.shape(x)[0]
        q, k, v = (split_heads(x @ w[n], batch) for n in "qkv")
        mixed = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) + mask[:, None, None]) @ v
        return join_heads(mixed, batch) @ w["o"]

    model = export(
        tmp_path / "model", attend, {"x": OPEN, "mask": tf.TensorSpec([None, LENGTH])}, w
    )
    sharded = shard(graphshard, model, "4")
    assert sharded.whole_ops() == []
    sizes = [(8, 8), (5, 5), (5, 1)]
    sharded.assert_agrees(
        *({"x": floats(a, LENGTH, WIDTH), "mask": floats(b, LENGTH)} for a, b in sizes)
    )


def test_grouped_queries_have_a_split_gradient(graphshard, tmp_path):
    w = weights(q=(WIDTH, 2 * HEADS, DEPTH), k=(WIDTH, HEADS, DEPTH))

    def scores(x):
        q, k = (tf.einsum("bsd,dhe->bshe", x, w[n]) for n in "qk")
        return tf.reduce_sum(tf.einsum("bshe,bthe->bhst", q, tf.repeat(k, 2, axis=2)) ** 2, 1)

    # Large scores would leave the gradient of their sine to rounding.
    x = floats(4, LENGTH, WIDTH) / 4
    model = export(tmp_path / "model", with_gradients(scores), {"x": x}, w)
    sharded = shard(graphshard, model, "model=4", *layouts("[qk]=_,model"))
    assert gathers(sharded) == 0
    sharded.assert_agrees({"x": x})


class FusedAttention(tf.Module):
    def __init__(self):
        rng = np.random.default_rng(0)
        shapes = {"qkv": (WIDTH, 3 * WIDTH), "bias": (3 * WIDTH,), "o": (WIDTH, WIDTH)}
        self.w = {
            n: tf.Variable(rng.normal(0, 0.3, s).astype("f4"), name=n) for n, s in shapes.items()
        }
        self.moments = {
            n: tf.Variable(tf.zeros_like(v), name=f"{n}_moment") for n, v in self.w.items()
        }

    def step(self, x):
        with tf.GradientTape() as tape:
            q, k, v = (
                split_heads(part, 4) for part in tf.split(x @ self.w["qkv"] + self.w["bias"], 3, -1)
            )
            mixed = join_heads(tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v, 4)
            loss = tf.reduce_mean((mixed @ self.w["o"]) ** 2)
        for name, gradient in tape.gradient(loss, self.w).items():
            self.w[name].assign_sub(
                0.1 * self.moments[name].assign(0.5 * self.moments[name] + gradient)
            )
        return loss


@pytest.mark.parametrize("flags", [[], ["--shard-weights"], ["--micro-batches", "2"]], ids=str)
def test_a_fused_kernel_is_split_by_heads_and_keeps_its_checkpoint(graphshard, tmp_path, flags):
    net, x = FusedAttention(), floats(4, LENGTH, WIDTH)
    model = export(tmp_path / "model", net.step, {"x": x}, net)
    sharded = shard(graphshard, model, "data=2,model=2", *layouts("qkv=_,model", "o=model"), *flags)
    assert sharded.exchanges(axis="model") == sharded.exchanges("all-reduce", "model")
    original, loaded = sharded.assert_agrees({"x": x}, {"x": x})
    assert_same(original.save(tmp_path / "want"), loaded.save(tmp_path / "got"))
    original(x=x)
    original.save(tmp_path / "later")
    loaded.restore(tmp_path / "later")
    assert_same(original(x=x), loaded(x=x))


def test_a_fused_kernel_goes_to_and_from_the_original_in_memory():
    net, twin, x = FusedAttention(), FusedAttention(), floats(4, LENGTH, WIDTH)
    with gs.shard(net.step, x, mesh={"model": 4}, layouts={"qkv": "_,model", "o": "model"}) as step:
        assert next(v for v in step.plan.variables if v["name"] == "qkv")["parts"] == [1, 3]
        for each in (net, twin):
            each.w["qkv"].assign(each.w["qkv"][::-1])
        assert_close(step(x), twin.step(x))
    assert_close([v.value() for v in net.variables], [v.value() for v in twin.variables])


@pytest.mark.parametrize("mesh", ["model=4", "model=3", "data=2,model=3"])
@pytest.mark.parametrize("draw", ["stateless", "seeded", "truncated"])
def test_a_shard_of_a_later_dimension_draws_only_its_own_numbers(graphshard, tmp_path, mesh, draw):
    def noisy(x):
        shape = tf.shape(x)
        if draw == "seeded":
            return x + tf.random.normal(shape, seed=3)
        kind = (
            tf.random.stateless_uniform
            if draw == "stateless"
            else tf.random.stateless_truncated_normal
        )
        return x + kind(shape, [1, 2])

    model = export(tmp_path / "model", noisy, {"x": tf.TensorSpec([None, 4, 16385])})
    sharded = shard(
        graphshard, model, mesh, *layouts(f"x={'data' if 'data' in mesh else '_'},model")
    )
    assert b"TensorListStack" in (sharded.path / "saved_model.pb").read_bytes()
    sharded.assert_agrees(*({"x": floats(rows, 4, 16385)} for rows in (3, 1, 0, 2)))


def test_windows_whose_size_comes_of_a_condition_and_a_quotient_stay_split(graphshard, tmp_path):
    w = weights(w=(WIDTH, WIDTH))

    def windows(x):
        least = tf.reduce_min(x.shape[1:3].as_list())
        size = tf.cond(least <= 4, lambda: least, lambda: tf.constant(4))
        x = tf.pad(x, [[0, 0], [0, -7 % size], [0, -7 % size], [0, 0]])
        batch, rows, columns, _ = tf.unstack(tf.shape(x))
        x = tf.reshape(x, [batch, rows // size, size, columns // size, size, WIDTH])
        x = tf.reshape(tf.transpose(x, [0, 1, 3, 2, 4, 5]), [-1, size * size, WIDTH]) @ w["w"]
        count = tf.cast(rows * columns / (size * size), tf.int32)
        return tf.reshape(x, [tf.shape(x)[0] // count, rows, columns, -1]) @ w["w"]

    model = export(tmp_path / "model", windows, {"x": tf.TensorSpec([None, 7, 7, WIDTH])}, w)
    sharded = shard(graphshard, model, "4")
    assert sharded.whole_ops() == []
    sharded.assert_agrees({"x": floats(8, 7, 7, WIDTH)}, {"x": floats(3, 7, 7, WIDTH)})


def test_a_decided_conditional_keeps_the_effects_of_its_branch(graphshard, tmp_path):
    count = tf.Variable(0.0, name="count")

    def step(x):
        is_wide = tf.shape(x)[1] > 2
        return x * tf.cond(is_wide, lambda: count.assign_add(1.0), lambda: count.assign_sub(5.0))

    model = export(tmp_path / "model", step, {"x": tf.TensorSpec([None, 3])}, count)
    shard(graphshard, model, "2").assert_agrees(*[{"x": floats(4, 3)}] * 3)


def test_constants_tiles_and_slices_of_replicated_operands_need_no_collective(graphshard, tmp_path):
    w = weights(row=(1, 1024), table=(16, 1024))

    def add(x):
        ones = tf.constant(np.ones((8, 1024), "f4"))
        return tf.reduce_sum(x * ones + tf.tile(w["row"], [8, 1]) + w["table"][3:11])

    x = floats(8, 1024)
    sharded = shard(graphshard, export(tmp_path / "model", add, {"x": x}, w), "4")
    assert sharded.exchanges() == sharded.exchanges("all-reduce") == 1
    sharded.assert_agrees({"x": x})
