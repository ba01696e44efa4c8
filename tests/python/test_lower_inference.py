"""`lower` makes an inference model of a training graph with its batch and its dropouts baked in."""

import json

import numpy as np
import pytest
import tensorflow as tf
from sharding import Loaded, ints, new_graph, v1
from tensorflow.python.tpu import training_loop
from tensorflow.python.tpu.ops import tpu_ops
from tpu_models import weight

BATCH, LENGTH, WIDTH, HEADS, WORDS, PICKS = 6, 6, 12, 2, 20, 2


def old_dropout(x, rate):
    with tf.name_scope("dropout"):
        return v1.div(x, 1 - rate) * tf.floor(1 - rate + tf.random.uniform(x.shape))


def masked_dropout(x, rate):
    with tf.name_scope("dropout"):
        return x * (1 / (1 - rate)) * tf.cast(tf.random.uniform(x.shape) >= rate, x.dtype)


def encoder(ids, mask, positions, drop):
    """As BERT's own code, it takes all sizes from the static shapes. Some equal the batch's."""
    batch = ids.shape[0]
    flat = tf.one_hot(tf.reshape(ids, [-1]), WORDS) @ weight("words", WORDS, WIDTH)
    x = tf.reshape(flat, [batch, LENGTH, WIDTH]) + weight("places", 1, LENGTH, WIDTH)
    x = tf.reshape(drop[0](x, 0.5), [batch * LENGTH, WIDTH])
    seen = tf.ones([batch, LENGTH, 1]) * tf.cast(tf.reshape(mask, [batch, 1, LENGTH]), tf.float32)
    q, k, v = (
        tf.transpose(
            tf.reshape(x @ weight(name, WIDTH, WIDTH), [batch, LENGTH, HEADS, -1]), [0, 2, 1, 3]
        )
        for name in "qkv"
    )
    scores = tf.matmul(q, k, transpose_b=True) - 1e4 * (1 - seen[:, None])
    mixed = tf.transpose(drop[1](tf.nn.softmax(scores), 0.5) @ v, [0, 2, 1, 3])
    x += drop[2](tf.reshape(mixed, [batch * LENGTH, WIDTH]), 0.5)
    offsets = tf.reshape(tf.range(0, batch) * LENGTH, [-1, 1])
    picked = tf.gather(x, tf.reshape(positions + offsets, [-1]))
    first = tf.squeeze(tf.reshape(x, [batch, LENGTH, WIDTH])[:, 0:1, :], 1)
    pooled = tf.tanh(first + tf.tile(weight("token", 1, WIDTH), [batch, 1]), name="pooled")
    return tf.matmul(picked, weight("head", WIDTH, WORDS), name="logits"), pooled


SHAPES = [[LENGTH], [LENGTH], [PICKS]]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("albert") / "model.ckpt"

    def step(_):
        fed = tpu_ops.infeed_dequeue_tuple([tf.int32] * 3, [[BATCH, *shape] for shape in SHAPES])
        logits, pooled = encoder(*fed, [old_dropout, masked_dropout, tf.nn.dropout])
        total = tf.reduce_sum(pooled) - tf.reduce_sum(tf.nn.log_softmax(logits)[:, 0])
        loss = tf.divide(total, BATCH, name="loss")
        with tf.control_dependencies([v1.train.GradientDescentOptimizer(0.1).minimize(loss)]):
            return tf.identity(loss)

    with new_graph(v2_flow=False), v1.variable_scope("", use_resource=True):
        v1.tpu.shard(lambda: training_loop.repeat(2, step, [0.0]), num_shards=2)
        v1.train.Saver().export_meta_graph(f"{prefix}.meta")
    plain(inputs_of(1), prefix)
    return prefix


def inputs_of(rows):
    return (
        ints(WORDS, rows, LENGTH),
        ints(2, rows, LENGTH) | np.eye(1, LENGTH, dtype="i4"),
        ints(LENGTH, rows, PICKS),
    )


def plain(inputs, prefix=None):
    with new_graph(), v1.Session() as session:
        results = encoder(*map(tf.constant, inputs), [lambda x, _: x] * 3)
        session.run(v1.global_variables_initializer())
        if prefix:
            v1.train.Saver().save(session, str(prefix), write_meta_graph=False)
        return session.run(results)


def lower(graphshard, checkpoint, out, *flags, status=0):
    return graphshard(
        "lower", f"{checkpoint}.meta", "--checkpoint", checkpoint, "-o", out, *flags, status=status
    )


def test_inspect_shows_the_infeed_and_the_likely_outputs(graphshard, checkpoint):
    found = json.loads(graphshard("inspect", f"{checkpoint}.meta", "--json").stdout)
    assert [x["shape"] for x in found["infeed"]] == ["[6,6]", "[6,6]", "[6,2]"]
    likely = [(x["key"], x["name"], x["shape"]) for x in found["likely_outputs"]]
    assert likely[0] == ("logits", "logits:0", "[12,20]")
    assert [key for key, _, _ in likely] == ["logits", "features"]
    assert (
        "2: int32[6,2]  (InfeedDequeueTuple:2)"
        in graphshard("inspect", f"{checkpoint}.meta").stdout
    )


@pytest.mark.parametrize(("batch", "calls"), [("4", [4]), ("1", [1]), ("any", [1, 3, 7])])
def test_the_batch_changes_and_dropout_is_off(graphshard, checkpoint, tmp_path, batch, calls):
    ends = [f"--feed={key}=InfeedDequeueTuple:{i}" for i, key in enumerate("abc")]
    ends += ["--fetch=logits=logits", "--fetch=pooled=pooled"]
    done = lower(graphshard, checkpoint, tmp_path / "out", *ends, "--batch", batch, "--no-dropout")
    assert "3 dropout(s) are turned off" in done.stdout
    graphshard("shard", tmp_path / "out", "-o", tmp_path / "sharded", "--mesh", "2")
    for model in map(Loaded, (tmp_path / "out", tmp_path / "sharded")):
        for inputs in map(inputs_of, calls):
            got = model(**dict(zip("abc", inputs, strict=True)))
            for key, want in zip(("logits", "pooled"), plain(inputs), strict=True):
                np.testing.assert_allclose(got[key], want, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--batch", "4"], 2, "they need --fetch"),
        (["--fetch", "logits", "--batch", "0"], 2, "a size such as 8"),
        (["--fetch", "loss", "--batch", "4"], 1, "stands for the old batch of 6"),
        (
            ["--fetch", "gradients/dropout/mul_grad/Mul", "--no-dropout"],
            1,
            "needs the mask",
        ),
    ],
)
def test_what_would_be_wrong_is_refused(graphshard, checkpoint, tmp_path, flags, status, message):
    assert message in lower(graphshard, checkpoint, tmp_path / "out", *flags, status=status).stderr
