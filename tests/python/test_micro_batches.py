"""--micro-batches: the whole batch's results, from a loop over its parts."""

import numpy as np
import pytest
import tensorflow as tf
from outputs import graph_of
from sharding import Loaded, assert_same, export, export_v1, layouts, shard, v1
from step_models import (
    IDS,
    LOSSES,
    STEPS,
    WIDTH,
    Net,
    X,
    assert_trains_alike,
    export_step,
    plain,
    tied,
)

from graphshard.devices import all_nodes

MICRO = ("--micro-batches", "3")


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_is_that_of_the_whole_batch(graphshard, tmp_path, loss):
    model, inputs = export_step(tmp_path, LOSSES[loss])
    assert_trains_alike(shard(graphshard, model, "2", *MICRO), inputs, inputs)


@pytest.mark.parametrize("step", STEPS)
def test_the_update_happens_as_the_model_has_it(graphshard, tmp_path, step):
    model, inputs = export_step(tmp_path, plain, STEPS[step])
    assert_trains_alike(shard(graphshard, model, "2", *MICRO), inputs, inputs)


@pytest.mark.parametrize("loss", ["masked", "contrastive", "normalized"])
def test_a_batch_may_be_uneven_or_smaller_than_the_count(graphshard, tmp_path, loss):
    model, inputs = export_step(tmp_path, LOSSES[loss], any_batch=True)
    calls = [{key: x[:rows] for key, x in inputs.items()} for rows in (12, 7, 2, 1)]
    assert_trains_alike(shard(graphshard, model, "2", "--micro-batches", "5"), *calls)


@pytest.mark.parametrize(
    ("mesh", "flags"),
    [
        ("1", []),
        ("2", ["--xla"]),
        ("4", ["--shard-update"]),
        ("2", ["--shard-weights", "--recompute"]),
        ("data=2,m=2", layouts("w0=_,m", "w1=m", "table=m")),
    ],
)
def test_it_combines_with_other_plans(graphshard, tmp_path, mesh, flags):
    model, inputs = export_step(tmp_path, tied)
    assert_trains_alike(shard(graphshard, model, mesh, *MICRO, *flags), inputs, inputs)


def test_inference_gives_the_rows_in_order(graphshard, tmp_path):
    net = Net()

    def serve(x):
        y = net.layers(x)
        return y, tf.transpose(y), tf.argmax(y, 0), tf.strings.as_string(y > 0), tf.where(y > 0.9)

    model = export(tmp_path / "model", serve, {"x": tf.TensorSpec((None, WIDTH))}, net)
    shard(graphshard, model, "2", *MICRO).assert_agrees(*({"x": X[:n]} for n in (12, 5, 1)))


def test_quantized_rows_are_joined_along_any_dimension(graphshard, tmp_path):
    def quantize(x):
        marked = tf.bitcast(tf.cast(tf.transpose(x) * 9, tf.int8), tf.qint8)
        return marked

    model = export(tmp_path / "model", quantize, {"x": X})
    assert_same(Loaded(model)(x=X), Loaded(shard(graphshard, model, "1", *MICRO).path)(x=X))


def test_the_output_does_not_grow_with_the_count(graphshard, tmp_path):
    model, _ = export_step(tmp_path, LOSSES["masked"], any_batch=True)

    def nodes(count):
        out = shard(graphshard, model, "2", "--micro-batches", count, name=count).path
        return len(list(all_nodes(graph_of(out))))

    assert nodes("4000") < 1.02 * nodes("4")


@pytest.mark.parametrize("flags", [[], ["--shard-update"]])
def test_gradients_cross_the_devices_once(graphshard, tmp_path, flags):
    model, _ = export_step(tmp_path, plain)

    def sent(*more):
        sharded = shard(graphshard, model, "2", *flags, *more, "--force")
        return sum(group["bytes"] for group in sharded.summary["exchanges"])

    assert sent(*MICRO) == sent()


@pytest.mark.parametrize("mesh", ["1", "2"])
def test_a_bad_index_in_a_late_micro_batch_changes_no_variable(graphshard, tmp_path, mesh):
    model, _ = export_step(tmp_path, tied)
    loaded = Loaded(shard(graphshard, model, mesh, *MICRO).path)
    before = loaded.save(tmp_path / "before")
    with pytest.raises(tf.errors.InvalidArgumentError):
        loaded(ids=np.append(IDS[:-1], 1000).astype("i4"))
    assert_same(before, loaded.save(tmp_path / "after"))
    assert_same(Loaded(model)(ids=IDS), loaded(ids=IDS))


def test_a_tf1_loop_keeps_its_stacks_across_a_barrier(graphshard, tmp_path):
    def build():
        x = v1.placeholder(tf.float32, X.shape)
        w = v1.get_variable("w", initializer=X * 0.3, use_resource=True)
        h = tf.scan(lambda h, x: tf.tanh(h @ w + x), tf.stack([x, -x]), tf.zeros_like(x))[-1]
        loss = tf.sqrt(tf.reduce_mean(h**2))
        with tf.control_dependencies([v1.train.GradientDescentOptimizer(0.5).minimize(loss)]):
            return {"x": x}, {"loss": tf.identity(loss)}

    sharded = shard(graphshard, export_v1(tmp_path / "model", build), "2", *MICRO)
    original, copy = Loaded(sharded.original), Loaded(sharded.path)
    for _ in range(3):
        assert_same(original(x=X), copy(x=X))


def test_a_fetch_needs_only_its_own_inputs(graphshard, tmp_path):
    def build():
        x, y = (v1.placeholder(tf.float32, X.shape) for _ in "xy")
        h = tf.tanh(x @ v1.get_variable("w", initializer=X, use_resource=True))
        return {"x": x, "y": y}, {"h": h, "loss": tf.reduce_mean((h - y) ** 2)}

    sharded = shard(graphshard, export_v1(tmp_path / "model", build), "2", *MICRO)
    want, loaded = Loaded(sharded.original)(x=X, y=-X), Loaded(sharded.path)
    assert_same(want, loaded(x=X, y=-X))
    ends = loaded.meta.signature_def["serving_default"]
    got = loaded.session.run(ends.outputs["h"].name, {ends.inputs["x"].name: X})
    assert_same({"h": want["h"]}, {"h": got})


@pytest.mark.parametrize("count", ["0", "-2", "100000", "few"])
def test_a_bad_count_is_refused_by_name(graphshard, tmp_path, count):
    done = graphshard(
        "shard", tmp_path, "--dry-run", "--mesh", "2", f"--micro-batches={count}", status=None
    )
    assert done.returncode == 2
    assert "--micro-batches" in done.stderr
