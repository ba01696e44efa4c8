"""Checkpoints that survive a failed save, that TensorFlow finds, and that must fit."""

import itertools
import os
import shutil

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras2
from api_models import draw

import graphshard as gs

KEY = "v0/.ATTRIBUTES/VARIABLE_VALUE"


def module_of(count, shape=(4,), dtype="f4"):
    module = tf.Module()
    for n in range(count):
        setattr(module, f"v{n}", tf.Variable(np.zeros(shape, dtype)))
    return module


@pytest.fixture
def counting():
    """A module, and a step that counts in its one variable."""
    module = module_of(1)
    checkpoint = tf.train.Checkpoint(module)
    with gs.shard(lambda: module.v0.assign_add(tf.ones(4))[0], mesh=2, checkpoint=checkpoint) as s:
        yield module, s


def test_the_prefix_is_whole_wherever_a_save_stops(counting, tmp_path, monkeypatch):
    module, step = counting
    folder, moments = tmp_path / "run", []
    prefix = tf.train.Checkpoint(module).write(str(folder / "last"))

    def watched(action):
        def act(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / f"killed{len(moments)}"))
            return action(*args, **kwargs)

        return act

    step()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", watched(os.replace))
        patch.setattr(os, "unlink", watched(os.unlink))
        step.save_checkpoint(prefix)
    values = [tf.train.load_variable(str(moment / "last"), KEY)[0] for moment in moments]
    assert values == sorted(values) and set(values) == {0, 1}

    # Each is what a kill would have left.
    step()
    for moment in (*moments, folder):
        step.save_checkpoint(moment / "last")
        names = sorted(path.name for path in moment.iterdir())
        assert names == ["checkpoint", "last.data-00000-of-00001", "last.index"]
        assert [key for key, _ in tf.train.list_variables(str(moment))][1:] == [KEY]
        assert tf.train.load_variable(str(moment), KEY)[0] == 2


def test_a_failed_save_leaves_a_whole_checkpoint_and_nothing_else(counting, tmp_path, monkeypatch):
    _, step = counting
    prefix, fsync = step.save_checkpoint(tmp_path / "last"), os.fsync
    step()
    for failing in range(20):
        calls = itertools.count()

        def sync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError("No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", sync)
        try:
            step.save_checkpoint(prefix)
            break
        except OSError:
            assert tf.train.load_variable(prefix, KEY)[0] in ((0,) if failing < 3 else (0, 1))
            assert not list(tmp_path.glob(".*"))
    assert 3 < failing < 19 and tf.train.load_variable(prefix, KEY)[0] == 1


def test_tensorflow_finds_the_latest_and_a_manager_keeps_its_own(counting, tmp_path):
    module, step = counting
    folder, checkpoint = tmp_path / "run", tf.train.Checkpoint(module)
    manager = tf.train.CheckpointManager(checkpoint, str(folder), max_to_keep=2)
    manager.save(), manager.save()
    step()
    step.save_checkpoint(folder / "époque 1")
    moved = folder.rename(tmp_path / "moved")
    assert tf.train.latest_checkpoint(moved) == str(moved / "époque 1")
    step()
    step.restore(moved)
    assert step() == 2
    manager = tf.train.CheckpointManager(checkpoint, str(moved), max_to_keep=2)
    assert manager.checkpoints == [str(moved / f"ckpt-{n}") for n in (1, 2)]
    manager.save(), manager.save()
    assert (moved / "époque 1.index").exists() and not (moved / "ckpt-1.index").exists()

    (tmp_path / "checkpoint").write_text("my notes")
    with pytest.raises(gs.UsageError, match="not TensorFlow's list"):
        step.save_checkpoint(tmp_path / "step")
    assert (tmp_path / "checkpoint").read_text() == "my notes"


def test_what_does_not_fit_changes_nothing(tmp_path):
    module = module_of(8)
    checkpoint = tf.train.Checkpoint(module)
    step = gs.shard(
        lambda: [v.assign_add(tf.ones(4))[0] for v in module.variables],
        mesh=2,
        checkpoint=checkpoint,
    )
    step()

    def written(name, other):
        return tf.train.Checkpoint(other).write(str(tmp_path / name))

    (tmp_path / "w.safetensors").write_bytes(b"\2" + bytes(7) + b"{}")
    os.truncate(written("cut", module_of(8)) + ".data-00000-of-00001", 100)
    for path, message in {
        written("shapes", module_of(8, [5])): r"(\n.*float32\[5\] there.*){5}\n  and 3 more",
        written("types", module_of(7, dtype="f8")): r"float64\[4\] there, and float32\[4\] here",
        written("few", module_of(6)): r"lacks 'v6/.*\n.*lacks 'v7/",
        tmp_path / "w.safetensors": "is a safetensors file",
        tmp_path / "cut": "checkpoint",
        tmp_path / "absent": "no checkpoint",
        None: "latest_checkpoint",
        "": "takes a path",
    }.items():
        with pytest.raises(gs.Error, match=message):
            step.restore(path)
    assert [int(value) for value in step()] == [2] * 8


def test_a_folder_is_no_prefix(counting, tmp_path):
    for ending in ("/", "/."):
        with pytest.raises(gs.UsageError, match=r"names a folder.*run/step-100"):
            counting[1].save_checkpoint(f"{tmp_path}/run{ending}")
    assert not list(tmp_path.iterdir())


def test_no_file_is_named_for_a_format_that_it_has_not(counting, tmp_path):
    _, step = counting
    for name in ("model.keras", "model.weights.H5", "model.safetensors"):
        for write in (step.save, step.save_checkpoint, lambda p: gs.shard(abs, mesh=2, output=p)):
            with pytest.raises(gs.UsageError, match=r"no file of that format.*write_back"):
                write(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("keras", [keras2, keras3], ids=["keras2", "keras3"])
def test_kerass_loops_run_a_sharded_step_rightly_or_not_at_all(keras, tmp_path):
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    x, y = draw(8, 4), draw(8, 1)
    functions = {"train": model.train_step, "test": model.test_step, "predict": model.predict_step}
    sharded = gs.shard(functions, {"train": (x, y), "test": (x, y), "predict": x}, mesh=2)
    for name, step, loop in [
        ("train_step", sharded.train, model.fit),
        ("train_step", lambda data: sharded.train(data), model.train_on_batch),
        ("test_step", sharded.test, model.evaluate),
        ("train_function", sharded.train, model.fit),
    ]:
        setattr(model, name, step)
        with pytest.raises(gs.UsageError, match="cannot run a sharded step"):
            loop(x, y)

    model.predict_step = sharded.predict
    model.save_weights(file := str(tmp_path / "first.weights.h5"))
    first = model(x)
    sharded.train((x, y))
    trained = model.predict(x, batch_size=3, verbose=0)
    sharded.write_back()
    np.testing.assert_allclose(trained, model(x), atol=1e-5)
    model.load_weights(file)
    model.optimizer.learning_rate = 0.0
    sharded.train((x, y))
    np.testing.assert_allclose(sharded.predict(x), first, atol=1e-5)


def test_a_saver_of_the_first_format(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, total = v1.placeholder(tf.float32, []), tf.Variable(0.0)
        ends = v1.saved_model.predict_signature_def({"x": x}, {"y": total.assign_add(x) + 0})
        session.run(total.initializer)
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        saver = v1.train.Saver(write_version=1)
        builder.add_meta_graph_and_variables(session, ["serve"], {"add": ends}, saver=saver)
    builder.save()
    with gs.shard(tmp_path / "model", mesh=2) as model:
        model(1.0)
        model.save_checkpoint(tmp_path / "run/last")
        model(1.0)
        model.restore(tf.train.latest_checkpoint(tmp_path / "run"))
        assert model(0.0)["y"] == 1
