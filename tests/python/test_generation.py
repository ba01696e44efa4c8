"""A cache stays split through decoding, and plans know the sizes and the goal of serving."""

import functools
import json

import keras
import pytest
import tensorflow as tf
from sharding import export, floats, ints, layouts, shard
from tensorflow.compiler.tf2xla.python import xla

import graphshard as gs

HEADS, DEPTH, WIDTH, PLACES = 4, 2, 8, 6
BY_HEADS = layouts("[qkv]=_,model", "o=model")


def by_update_slice(cache, new, place):
    # XLA moves a window that does not fit, so the 7s stand for 0.
    return tf.ensure_shape(
        xla.dynamic_update_slice(cache, new, tf.stack([7, place, 7, 0])), cache.shape
    )


def by_strided_update(cache, new, place):
    begin, end = tf.stack([0, place]), tf.stack([0, place + 1])
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=cache, begin=begin, end=end, strides=[1, 1], value=new, begin_mask=1, end_mask=1
    )


def export_decoder(path, write):
    w = {name: tf.Variable(floats(WIDTH, WIDTH) / 3, name=name) for name in "qkvo"}

    def heads(x, name):
        return tf.reshape(x @ w[name], [4, -1, HEADS, DEPTH])

    def step(place, x, keys, values):
        keys, values = write(keys, heads(x, "k"), place), write(values, heads(x, "v"), place)
        last = xla.dynamic_slice(keys, tf.stack([0, place - 1, 0, 0]), [4, 1, HEADS, DEPTH])
        scores = tf.einsum("bqhe,bshe->bhqs", heads(x, "q") + last, keys)
        mixed = tf.einsum("bhqs,bshe->bqhe", tf.nn.softmax(scores), values)
        return place + 1, tf.tanh(tf.reshape(mixed, [4, WIDTH]) @ w["o"]), keys, values

    def generate(prompt):
        rest = tf.scatter_nd([[1, 1]], [PLACES - 2], [4, 2])
        keys, values = (tf.pad(heads(prompt, name), rest) for name in "kv")
        first = tf.reshape(heads(prompt[:, -1], "q"), [4, WIDTH]) @ w["o"]
        caches = (tf.ensure_shape(x, [4, PLACES, HEADS, DEPTH]) for x in (keys, values))
        return tf.while_loop(lambda place, *_: place < PLACES, step, (2, first, *caches))[1]

    return export(path, generate, {"prompt": floats(4, 2, WIDTH)}, w)


@pytest.mark.parametrize("write", [by_update_slice, by_strided_update])
def test_a_cache_split_by_heads_costs_one_sum_for_each_token(graphshard, tmp_path, write):
    model = export_decoder(tmp_path / "model", write)
    sharded = shard(graphshard, model, "model=4", *BY_HEADS)
    found = [(e["kind"], e["count"], e["in_loop"]) for e in sharded.summary["exchanges"]]
    assert found == [("all-reduce", 1, False), ("all-reduce", 1, True)]
    sharded.assert_agrees({"prompt": floats(4, 2, WIDTH)})
    text = graphshard("shard", model, "--dry-run", "--mesh", "model=4", *BY_HEADS).stdout
    assert "such as for each token:\n    1 all-reduce over model" in text


@pytest.mark.parametrize("write", [by_update_slice, by_strided_update])
def test_a_cache_split_by_rows_costs_nothing_for_a_token(graphshard, tmp_path, write):
    sharded = shard(graphshard, export_decoder(tmp_path / "model", write), "3")
    assert not [e for e in sharded.summary["exchanges"] if e["in_loop"]]
    sharded.assert_agrees({"prompt": floats(4, 2, WIDTH)})


def test_beams_change_places_while_the_heads_stay_split(graphshard, tmp_path):
    def reorder(cache, beams):
        return tf.reduce_sum(keras.ops.take_along_axis(cache, beams[:, :, None, None, None], 1), 3)

    inputs = {"cache": floats(2, 3, PLACES, HEADS, DEPTH), "beams": ints(3, 2, 3)}
    model = export(tmp_path / "model", reorder, inputs)
    sharded = shard(graphshard, model, "model=4", *layouts("cache=_,_,_,model"))
    assert sharded.exchanges() == sharded.exchanges("all-reduce") == 1
    sharded.assert_agrees(inputs)


@pytest.mark.parametrize("flags", [[], ["--micro-batches", "2"]], ids=str)
def test_rows_are_sampled_where_they_lie(graphshard, tmp_path, flags):
    def sample(logits):
        return tf.random.stateless_categorical(tf.tanh(logits), 1, [1, 2])

    # So many classes that the kernel uses several threads.
    model = export(tmp_path / "model", sample, {"logits": tf.TensorSpec([None, 30_000])})
    sharded = shard(graphshard, model, "data=3,model=2", *flags)
    assert sum(e["bytes"] for e in sharded.summary["exchanges"]) < 1000
    sharded.assert_agrees(*({"logits": floats(rows, 30_000)} for rows in (16, 7, 1)))


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    w = [tf.Variable(tf.zeros([256, 256]), name=f"w{i}") for i in range(8)]

    def forward(x):
        for each in w:
            x = tf.tanh(x @ each)
        return x

    return export(
        tmp_path_factory.mktemp("deep") / "model",
        forward,
        {"x": tf.TensorSpec([None, None, 256])},
        w,
    )


def plan_of(graphshard, model, *flags):
    return json.loads(graphshard("shard", model, "--dry-run", "--json", *flags).stdout)


def test_each_open_dimension_is_planned_at_a_size_of_its_own(graphshard, deep_model, tmp_path):
    def estimate(*flags):
        return plan_of(graphshard, deep_model, "--mesh", "2", *flags)["estimates"][0]

    pinned = estimate("--input-shape", "x=8,2048,256")
    for sizes in ("8,2048", "x=8,2048"):
        assert estimate("--sizes", sizes)["peak_bytes"] == pytest.approx(pinned["peak_bytes"], 0.05)
    assert estimate()["peak_bytes"] < pinned["peak_bytes"] / 2
    graphshard("shard", deep_model, "-o", tmp_path / "out", "--mesh", "2", "--sizes", "8,2048")
    call = tf.saved_model.load(str(tmp_path / "out")).signatures["serving_default"]
    assert call(x=tf.zeros([3, 5, 256]))["y0"].shape == (3, 5, 256)


def test_a_refusal_says_which_sizes_were_assumed(graphshard, deep_model):
    flags = ["--mesh", "2", "--memory", "3MiB", "--sizes", "8,2048", "--dry-run"]
    assert (
        "assumed to be 'x' [8,2048,256]" in graphshard("shard", deep_model, *flags, status=1).stderr
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sizes", "8,0"], "--sizes takes sizes"),
        (["--sizes", "y=8"], "'y', which is no input"),
        (["--sizes", "8,8,8"], "at most 2 open"),
        (["--goal", "speed"], "latency or throughput"),
    ],
)
def test_bad_sizes_and_goals_are_refused(graphshard, deep_model, flags, message):
    assert (
        message
        in graphshard("shard", deep_model, "--mesh", "2", "--dry-run", *flags, status=2).stderr
    )


def test_each_goal_gets_the_plan_that_is_best_for_it():
    with gs.shapes_only():
        w = [tf.Variable(lambda: tf.zeros([8192, 8192]), name=f"w{i}") for i in range(8)]

    def forward(x):
        return functools.reduce(lambda x, each: tf.tanh(x @ each), w, x)

    options = {"mesh": 4, "auto": True, "hardware": "t4", "devices": "gpu", "memory": "1GiB"}
    latency, throughput = (
        gs.shard(forward, floats(512, 8192), goal=goal, dry_run=True, **options).plan
        for goal in ("latency", "throughput")
    )
    first, second = latency.estimates[0], throughput.estimates[0]
    assert first["seconds"] < second["seconds"]
    assert second["seconds_between_calls"] < first["seconds_between_calls"]
