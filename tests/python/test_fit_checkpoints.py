"""A run that is stopped goes on from its last checkpoint, and ends as an unbroken one does."""

import importlib
import threading

import keras
import pytest
import tensorflow as tf
from fitting import FIT, OPTIONS, X, Y, assert_alike, both_versions, compiled

import graphshard as gs
from graphshard.runtime.snapshots import Snapshot

LONG = FIT | {"epochs": 4, "batch_size": 8}


def stopping_after(k, count):
    seen = []

    def note(batch, logs):
        seen.append(batch)
        if len(seen) > count:
            raise KeyboardInterrupt

    return k.callbacks.LambdaCallback(on_train_batch_begin=note)


def halving(k):
    return k.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)


def names_in(folder):
    return sorted(file.stem for file in folder.glob("*.index"))


@both_versions
@pytest.mark.parametrize("every", [None, 3])
def test_a_new_model_goes_on_from_the_folder(version, every, tmp_path):
    k = importlib.import_module(version)
    plain = compiled(k)
    want = plain.fit(X, Y, callbacks=[halving(k)], **LONG).history

    def run(mesh, *callbacks):
        model = compiled(k)
        distribution = gs.distribute(model, **OPTIONS | {"mesh": mesh})
        saving = distribution.checkpoints(tmp_path, every=every, keep=2)
        return model, model.fit(X, Y, callbacks=[saving, halving(k), *callbacks], **LONG).history

    with pytest.raises(KeyboardInterrupt):
        run(3, stopping_after(k, 14))
    kept = ["epoch-1-step-5", "epoch-2-step-3"] if every else ["epoch-1-step-0", "epoch-2-step-0"]
    assert names_in(tmp_path) == kept
    model, history = run(2)
    assert_alike([history["loss"], model.get_weights()], [want["loss"][2:], plain.get_weights()])
    finished, history = run(2)
    assert not history
    assert_alike(finished.get_weights(), plain.get_weights())
    fresh = compiled(k)
    tf.train.Checkpoint(fresh).restore(tf.train.latest_checkpoint(tmp_path)).expect_partial()
    assert_alike(fresh.get_weights(), plain.get_weights())


def test_an_endless_dataset_goes_on_where_it_was(tmp_path):
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).repeat().batch(8)
    options = {"epochs": 3, "steps_per_epoch": 2, "verbose": 0}
    (plain := compiled(keras)).fit(rows, **options)
    for epochs in (2, 3):
        saving = gs.distribute(model := compiled(keras), mesh=2).checkpoints(tmp_path)
        model.fit(rows, callbacks=[saving], **options | {"epochs": epochs})
    assert_alike(model.get_weights(), plain.get_weights())


def test_training_goes_on_while_a_checkpoint_is_written(tmp_path, monkeypatch):
    (plain := compiled(keras)).train_on_batch(X[:8], Y[:8])
    may_write, write = threading.Event(), Snapshot.write
    monkeypatch.setattr(Snapshot, "write", lambda *all: may_write.wait(60) and write(*all))

    def let_it_write(epoch, logs):
        assert not names_in(tmp_path)
        may_write.set()

    saving = gs.distribute(model := compiled(keras), **OPTIONS).checkpoints(tmp_path)
    callbacks = [saving, keras.callbacks.LambdaCallback(on_epoch_end=let_it_write)]
    model.fit(X, Y, callbacks=callbacks, **LONG | {"epochs": 1})
    first = compiled(keras)
    tf.train.Checkpoint(first).restore(str(tmp_path / "epoch-0-step-1")).expect_partial()
    assert_alike(first.get_weights(), plain.get_weights())


def test_faults_are_named(tmp_path):
    distribution = gs.distribute(model := compiled(keras), mesh=2)
    with pytest.raises(gs.UsageError, match="keep takes"):
        distribution.checkpoints(tmp_path, keep=0)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        model.fit(X, Y, callbacks=[distribution.checkpoints(tmp_path / "file")], **FIT)
    (tmp_path / "epoch-1-step-0.index").write_text("cut short")
    with pytest.raises(gs.ModelError, match="epoch-1-step-0: the run cannot go on"):
        model.fit(X, Y, callbacks=[distribution.checkpoints(tmp_path)], **FIT)
    with pytest.raises(gs.UsageError, match="another model"):
        compiled(keras).fit(X, Y, callbacks=[distribution.checkpoints(tmp_path / "new")], **FIT)
