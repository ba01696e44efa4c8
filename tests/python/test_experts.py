"""Rows go to the devices that hold their experts."""

import json

import numpy as np
import pytest
import tensorflow as tf
from sharding import assert_same, export, floats, layouts, shard

EXPERTS, WIDTH = 4, 8


def by_partition(x, scores, expert):
    choice = tf.argmax(scores, -1, tf.int32)
    places = tf.dynamic_partition(tf.range(tf.shape(x)[0]), choice, EXPERTS)
    parts = tf.dynamic_partition(x, choice, EXPERTS)
    return tf.dynamic_stitch(places, [expert(part, e) for e, part in enumerate(parts)])


def by_gather(x, scores, expert):
    choice = tf.argmax(scores, -1, tf.int32)
    places = [tf.where(tf.equal(choice, e)) for e in range(EXPERTS)]
    shape = tf.shape(x, tf.int64)
    return tf.add_n(
        [tf.scatter_nd(p, expert(tf.gather(x, p[:, 0]), e), shape) for e, p in enumerate(places)]
    )


def by_top_k(x, scores, expert):
    gates, choices = tf.math.top_k(tf.nn.softmax(scores), 2)
    total = tf.zeros_like(x)
    for e in range(EXPERTS):
        places = tf.where(tf.equal(choices, e))
        rows = expert(tf.gather(x, places[:, 0]), e) * tf.gather_nd(gates, places)[:, None]
        total = tf.tensor_scatter_nd_add(total, places[:, :1], rows)
    return total


def export_mixture(path, route, trains, hidden=16, rows=None, width=WIDTH):
    shapes = {
        "router": (width, EXPERTS),
        "up": (EXPERTS, width, hidden),
        "down": (EXPERTS, hidden, width),
    }
    w = {name: tf.Variable(floats(*shape) / 3, name=name) for name, shape in shapes.items()}

    def forward(x):
        return route(
            x, x @ w["router"], lambda part, e: tf.nn.relu(part @ w["up"][e]) @ w["down"][e]
        )

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(forward(x)))
        for name, gradient in tape.gradient(loss, w).items():
            if gradient is not None:
                w[name].assign_sub(0.01 * tf.convert_to_tensor(gradient))
        return loss

    return export(path, step if trains else forward, {"x": tf.TensorSpec([rows, width])}, w)


@pytest.mark.parametrize("route", [by_partition, by_gather, by_top_k])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("devices", [4, 3])
def test_rows_travel_and_experts_stay(graphshard, tmp_path, route, trains, devices):
    model = export_mixture(tmp_path / "model", route, trains, hidden=512)
    sharded = shard(graphshard, model, str(devices), *layouts("up=data", "down=data"))
    assert sharded.exchanges("all-to-all") > 0
    one_expert = 4 * WIDTH * 512
    assert all(
        e["bytes"] < one_expert for e in sharded.summary["exchanges"] if e["kind"] != "all-to-all"
    )
    one_choice = np.tile(floats(1, WIDTH), (6, 1))
    calls = [
        {"x": x / 4} for x in (floats(16, WIDTH), floats(5, WIDTH), floats(1, WIDTH), one_choice)
    ]
    original, loaded = sharded.assert_agrees(*calls)
    assert_same(original.save(tmp_path / "want"), loaded.save(tmp_path / "got"))


def test_experts_have_an_axis_beside_the_batch(graphshard, tmp_path):
    model = export_mixture(tmp_path / "model", by_partition, trains=True)
    sharded = shard(graphshard, model, "data=2,experts=2", *layouts("up=experts", "down=experts"))
    sharded.assert_agrees({"x": floats(9, WIDTH)}, {"x": floats(2, WIDTH)})


@pytest.mark.parametrize(
    "flags", [["--micro-batches", "2"], ["--recompute"], ["--shard-weights"]], ids=str
)
def test_a_routed_step_takes_the_other_flags(graphshard, tmp_path, flags):
    model = export_mixture(tmp_path / "model", by_top_k, trains=True)
    sharded = shard(graphshard, model, "2", *layouts("up=data", "down=data"), *flags)
    sharded.assert_agrees({"x": floats(9, WIDTH)}, {"x": floats(4, WIDTH)})


@pytest.mark.parametrize("route", [by_partition, by_top_k])
def test_the_search_gives_each_device_its_experts(graphshard, tmp_path, route):
    model = export_mixture(tmp_path / "model", route, True, hidden=4096, rows=4096, width=512)
    flags = ["--mesh", "4", "--auto", "--dry-run", "--json", "--hardware", "t4", "--devices", "gpu"]
    plan = json.loads(graphshard("shard", model, *flags).stdout)
    assert {v["layout"] for v in plan["variables"] if v["name"] != "router"} <= {"data", "model"}
    seconds = {each["name"]: each["seconds"] for each in plan["compared"]}
    assert seconds["this plan"] < 0.9 * seconds["data parallel"]
