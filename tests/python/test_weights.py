"""Weights from safetensors and Keras's files, and models whose variables hold no memory."""

import json
import subprocess
import sys

import keras as keras3
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras2
from api_models import assert_close
from safetensors.numpy import save_file
from sharding import Loaded, export, floats, layouts, tensors_of

import graphshard as gs

both = pytest.mark.parametrize("keras", [keras2, keras3], ids=["keras2", "keras3"])


def export_variables(path, dtype=tf.float32, **shapes):
    """The model gives its variables."""
    w = {name: tf.Variable(tf.zeros(shape, dtype), name=name) for name, shape in shapes.items()}
    return export(path, lambda x: [tf.identity(v) for v in w.values()], {"x": floats(2)}, w)


def imported(graphshard, model, weights, *flags):
    out = model.parent / "out"
    graphshard("shard", model, "-o", out, "--force", "--mesh", "2", "--checkpoint", weights, *flags)
    return [y for _, y in sorted(Loaded(out)(x=floats(2)).items())]


def test_an_index_is_mapped_transposed_and_regrouped(graphshard, tmp_path):
    model = export_variables(
        tmp_path / "model", l0_kernel=(1100, 2, 2100), l1_kernel=(3, 2, 2), gain=(5,)
    )
    stored = {"h.0.weight": floats(4200, 1100), "h.1.weight": floats(4, 3), "gain": floats(5)}
    files = {name: f"part{i}.safetensors" for i, name in enumerate(stored)}
    (folder := tmp_path / "weights").mkdir()
    for name, value in stored.items():
        save_file({name: value}, folder / files[name])
    (index := folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for weights in (index, folder):
        got = imported(
            graphshard,
            model,
            weights,
            "--weight-name",
            "l*_kernel=h.*.weight.T",
            *layouts("l0_kernel=data"),
        )
        np.testing.assert_array_equal(got[0], stored["h.0.weight"].T.reshape(1100, 2, 2100))
        np.testing.assert_array_equal(got[1], stored["h.1.weight"].T.reshape(3, 2, 2))
        np.testing.assert_array_equal(got[2], stored["gain"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out", "weights"]


@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(
    "wanted", [tf.float16, tf.bfloat16, tf.float32, tf.float64], ids=lambda t: t.name
)
def test_floats_are_rounded_as_numpy_rounds_them(graphshard, tmp_path, stored, wanted):
    every_half = np.arange(2**16, dtype="u2").view(np.float16).astype("f4")
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.concatenate(
            [every_half, every_half * np.float32(1.0004883), floats(999) * 1e5]
        ).astype(stored)
        want = values.astype("f8").astype(wanted.as_numpy_dtype)
    save_file({"w": values}, tmp_path / "w.safetensors")
    model = export_variables(tmp_path / "model", wanted, w=values.shape)
    (got,) = imported(graphshard, model, tmp_path / "w.safetensors")
    np.testing.assert_array_equal(got.astype("f8"), want.astype("f8"))


def test_all_that_does_not_match_is_listed_and_nothing_is_written(graphshard, tmp_path):
    model = export_variables(tmp_path / "model", a=(2, 3), b=(4,), c=(2,), moving_mean=(2,))
    stored = {"a": floats(3, 2), "bee": floats(4), "c": np.int32([1, 2])}
    save_file(stored, weights := tmp_path / "w.safetensors")
    flags = ["shard", model, "-o", tmp_path / "out", "--mesh", "2", "--checkpoint", weights]
    message = graphshard(*flags, "--weight-name", "z*=y", status=1).stderr
    for line in (
        "'a' is [3,2], and 'a' is [2,3]",
        "it has no tensor for 'b' [4]",
        "'c' is I32, and 'c' is float32",
        "it has no tensor for 'moving_mean'",
        "the name 'z*=y' matches no variable",
        "no variable takes 'bee' [4]",
    ):
        assert line in message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "w.safetensors"]
    rules = [
        word for rule in ("a=a.T", "b=bee", "c=", "moving*=") for word in ("--weight-name", rule)
    ]
    assert "the weights do not set 'c', 'moving_mean'" in graphshard(*flags, *rules).stdout


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-4], "cut short"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data.replace(b"[2,3]", b"[2,9]"), "do not fit its shape"),
        (lambda data: data.replace(b'"shape"', b'"shapy"'), "damaged"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_a_spoilt_file_is_refused(graphshard, tmp_path, spoil, message):
    model = export_variables(tmp_path / "model", a=(2, 3))
    save_file({"a": floats(2, 3)}, weights := tmp_path / "w.safetensors")
    weights.write_bytes(spoil(weights.read_bytes()))
    flags = ["-o", tmp_path / "out", "--mesh", "2", "--checkpoint", weights]
    assert message in graphshard("shard", model, *flags, status=1).stderr


def test_the_output_never_replaces_the_weights(graphshard, tmp_path):
    model, out = (
        export_variables(tmp_path / "model", a=(2,)),
        export_variables(tmp_path / "out", a=(2,)),
    )
    save_file({"a": floats(2)}, weights := out / "variables/w.safetensors")
    flags = ["-o", out, "--force", "--mesh", "2", "--checkpoint", weights]
    assert "over the weights" in graphshard("shard", model, *flags, status=2).stderr


def network(keras):
    def dense(units, name, seed):
        start = keras.initializers.GlorotUniform(seed)
        return keras.layers.Dense(units, "tanh", kernel_initializer=start, name=name)

    layers = [
        dense(64, "hidden", 1),
        keras.layers.BatchNormalization(name="norm"),
        dense(4, "head", 2),
    ]
    model = keras.Sequential([keras.Input([16]), *layers], name="net")
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    return model


def trained(keras):
    model = network(keras)
    model.set_weights([np.abs(floats(*w.shape)) / 8 for w in model.weights])
    return model


def a_batch():
    return tf.constant(floats(8, 16)), tf.constant(floats(8, 4))


def takes_memory(variable):
    return bool(tf.raw_ops.VarIsInitializedOp(resource=variable.handle))


def holds_values(model):
    return [takes_memory(getattr(w, "_value", w)) for w in model.weights if len(w.shape) > 1]


@both
def test_initialisers_run_on_the_shards_and_the_model_trains_and_saves(keras, tmp_path):
    with gs.shapes_only():
        model = network(keras)
    twin, batch = network(keras), a_batch()
    with gs.shard(
        model.train_step, (batch,), mesh=4, shard_weights=True, output=tmp_path / "out"
    ) as step:
        assert not list((tmp_path / "out/variables").iterdir())
        assert_close(step(batch), twin.train_step(batch))
        prefix = step.save_checkpoint(tmp_path / "checkpoint")
        step.save(tmp_path / "saved")
        want = twin.train_step(batch)
        assert_close(step(batch), want)
        step.restore(prefix)
        assert_close(step(batch), want)
    assert not any(holds_values(model))
    with gs.load(tmp_path / "saved") as saved, gs.load(tmp_path / "out") as fresh:
        assert_close(saved(batch), want)
        fresh.restore(prefix)
        assert_close(fresh(batch), want)
    stock = Loaded(tmp_path / "out")(
        **dict(zip(("data_0", "data_1"), map(np.asarray, batch), strict=True))
    )
    assert stock["loss"] == pytest.approx(float(network(keras).train_step(batch)["loss"]), 1e-4)


def test_what_unseeded_initialisers_drew_is_saved_and_verified(tmp_path):
    with gs.shapes_only():
        w = tf.Variable(lambda: tf.random.normal([8, 16]), name="w")
    x = floats(4, 8)
    with gs.shard(lambda x: x @ w, x, mesh={"model": 2}, layouts={"w": "_,model"}) as sharded:
        want = sharded(x)
        sharded.save(tmp_path / "saved")
        gs.verify(sharded)
    with gs.load(tmp_path / "saved") as saved:
        assert_close(saved(x), want)


@both
@pytest.mark.parametrize("ending", [".safetensors", ".weights.h5"])
def test_a_hollow_model_is_fine_tuned_from_a_file(keras, ending, tmp_path):
    twin, batch, path = trained(keras), a_batch(), tmp_path / f"net{ending}"
    if ending == ".safetensors":
        names = (
            getattr(w, "path", w.name).removesuffix(":0").removeprefix("net/") for w in twin.weights
        )
        save_file(
            {n.replace("/", "."): w.numpy() for n, w in zip(names, twin.weights, strict=True)}, path
        )
    else:
        twin.save_weights(str(path))
    with gs.shapes_only():
        model = network(keras)
    rules = {"net/*": "*"} if keras is keras3 and ending == ".safetensors" else {}
    with gs.shard(model.train_step, (batch,), mesh=2, weights=path, weight_names=rules) as step:
        for _ in range(2):
            assert_close(step(batch), twin.train_step(batch))
    assert not any(holds_values(model))


def test_a_plain_model_keeps_the_values_that_it_was_given(tmp_path):
    given, x = floats(8, 16), floats(4, 8)
    with gs.shapes_only():
        first = tf.Variable(given, name="first")
        second = tf.Variable(lambda: tf.random.normal([16, 8]), name="second")
        third = tf.Variable(tf.fill([8, 8], 0.5), name="third")

    def forward(x):
        return x @ first @ second @ third

    want = forward(x)
    assert_close(forward(x), want)
    with gs.shard(forward, x, mesh={"model": 2}, layouts={"first": "_,model"}) as sharded:
        assert_close(sharded(x), want)
        np.testing.assert_array_equal(
            next(
                v
                for k, v in tensors_of(sharded.path / "variables/variables").items()
                if "first" in k
            ),
            given,
        )
        gs.verify(sharded)
    assert not takes_memory(first)


def test_a_hollow_model_leaves_other_models_slots_ordinary():
    with gs.shapes_only():
        hollow = network(keras3)
    model, batch = network(keras3), a_batch()
    with gs.shard(model.train_step, (batch,), mesh=2) as step:
        step(batch)
    assert all(np.any(slot.numpy()) for slot in model.optimizer.variables)
    assert not any(holds_values(hollow))


def test_a_model_far_larger_than_the_process_may_grow_is_planned():
    script = """
import resource, keras, graphshard
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with graphshard.shapes_only():
    layers = [keras.layers.Dense(32768) for _ in range(8)]
    model = keras.Sequential([keras.Input([32768]), *layers])
plan = graphshard.shard(model, mesh=8, auto=True, memory="5GiB", dry_run=True).plan
growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(plan.variable_bytes >> 30, growth >> 20)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["32", "0"], done.stderr


def test_the_command_and_python_take_a_keras_file(graphshard, tmp_path):
    model, other, x = trained(keras3), trained(keras3), floats(6, 16)
    model.save(archive := tmp_path / "net.keras")
    other.save_weights(weights := tmp_path / "other.weights.h5")
    graphshard("shard", archive, "-o", tmp_path / "out", "--mesh", "2", "--checkpoint", weights)
    with gs.load(tmp_path / "out") as loaded, gs.shard(archive, mesh=2) as sharded:
        assert_close(loaded(x), other(x))
        assert_close(sharded(x), model(x))
    assert (
        "over the input"
        in graphshard("shard", archive, "-o", tmp_path, "--mesh", "2", status=2).stderr
    )


def test_the_model_in_a_save_pretrained_folder_is_found(graphshard, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "saved_model=True" in graphshard("inspect", tmp_path, status=1).stderr
    export_variables(tmp_path / "saved_model/1", a=(2,))
    assert "saved_model/1/saved_model.pb" in graphshard("inspect", tmp_path).stdout
