"""Under `distribute`, callbacks and other code see and change the state that the shards have."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from fitting import FIT, OPTIONS, X, Y, alike, assert_alike, both_versions, compiled, fits
from safetensors.numpy import save_file

import graphshard as gs
from graphshard.capture.state import plain_of
from graphshard.runtime.transfers import Transfers


def after_each_batch(k, action):
    return [k.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: action())]


@both_versions
def test_callbacks_change_rates_and_stop(version):
    def script(k, model):
        callbacks = [
            k.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2),
            k.callbacks.ReduceLROnPlateau("loss", 0.1, patience=1, min_delta=9),
            k.callbacks.EarlyStopping("loss", patience=2, mode="max", restore_best_weights=True),
        ]
        return model.fit(X, Y, callbacks=callbacks, **FIT | {"epochs": 5}).history

    alike(version, script)


@both_versions
def test_every_way_to_a_variable_has_the_newest_value(version):
    def script(k, model):
        kernel, seen = plain_of(model.layers[0].kernel), []
        traced = tf.function(lambda: model(X[:2]))
        shrink = tf.function(lambda: kernel.assign(kernel * 0.9))
        ways = [
            lambda: traced().numpy(),
            lambda: tf.matmul(X[:1], kernel).numpy(),
            lambda: tf.gather(kernel, [3]).numpy(),
            lambda: shrink().numpy(),
            lambda: kernel.assign_add(tf.ones_like(kernel.numpy()) / 50).numpy(),
            lambda: kernel[0, 0].assign(0.5).numpy(),
            lambda: tf.function(lambda v: v + 1)(kernel).numpy(),
            lambda: model.layers[0].kernel.assign(np.full(kernel.shape, 0.1, "f4")) * 1,
        ]
        traced(), shrink()
        callbacks = after_each_batch(k, lambda: seen.append(ways[len(seen) % len(ways)]()))
        model.fit(X, Y, callbacks=callbacks, **FIT | {"epochs": 6})
        return seen

    alike(version, script)


def test_a_function_that_was_traced_before_and_a_dataset_see_the_training():
    model = compiled(keras)
    traced = tf.function(lambda: model(X[:2]))
    earlier = tf.data.Dataset.from_tensors(X[:2]).map(model.layers[0])
    traced()
    gs.distribute(model, **OPTIONS)
    fits(keras, model)
    assert_alike(next(iter(earlier)), model.layers[0](X[:2]))
    later = tf.data.Dataset.from_tensors(X[:2]).map(model)
    fits(keras, model)
    assert_alike([next(iter(later)), traced()], [model.predict(X[:2], verbose=0)] * 2)


@both_versions
def test_no_weight_moves_unless_it_is_used(version, monkeypatch):
    k = importlib.import_module(version)

    def wide(k):
        layers = [k.layers.Dense(200, use_bias=False) for _ in range(3)]
        return k.Sequential([k.Input((12,)), *layers, k.layers.Dense(1, "sigmoid")])

    model, moved = compiled(k, wide), []
    plan = gs.distribute(model, (X[:16], Y[:16]), **OPTIONS).plan
    large = {v["name"] for v in plan.variables if v["bytes"] > 4096}
    for way in ("read", "write"):

        def noting(self, places, way=way, plain=getattr(Transfers, way)):  # noqa: B008
            moved.extend((way, place.name) for place in places if place.name in large)
            return plain(self, places)

        monkeypatch.setattr(Transfers, way, noting)
    model.fit(X, Y, validation_data=(X, Y), **FIT)
    model.predict(X, verbose=0)
    assert moved == []
    model.layers[1].kernel.numpy()
    model.layers[2].kernel.assign(np.zeros((200, 200), "f4"))
    fits(k, model)
    assert [way for way, _ in moved] == ["read", "write"]


@both_versions
def test_saved_files_open_in_plain_keras(version, tmp_path):
    def script(k, model):
        folder = tmp_path / str(len([*tmp_path.iterdir()]))
        callbacks = [
            k.callbacks.TensorBoard(str(folder / "logs"), histogram_freq=1),
            k.callbacks.ModelCheckpoint(str(folder / "{epoch}.keras")),
        ]
        model.fit(X, Y, callbacks=callbacks, **FIT)
        assert [*folder.rglob("events.*")]
        first = k.models.load_model(str(folder / "1.keras"))
        model.train_on_batch(X, Y)
        prefix = tf.train.Checkpoint(model).write(str(folder / "checkpoint"))
        model.train_on_batch(X, Y)
        model.export(str(folder / "exported"))
        model.train_on_batch(X, Y)
        tf.train.Checkpoint(model).read(prefix).expect_partial()
        exported = tf.saved_model.load(str(folder / "exported"))
        return fits(k, first), exported.serve(X), fits(k, model)

    alike(version, script)


@both_versions
def test_backup_and_restore(version, tmp_path):
    def script(k, model):
        def interrupt(epoch, logs):
            if epoch == 1:
                raise KeyboardInterrupt

        backup = lambda: k.callbacks.BackupAndRestore(str(tmp_path / "backup"))  # noqa: E731
        stop = k.callbacks.LambdaCallback(on_epoch_end=interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, Y, callbacks=[stop, backup()], **FIT)
        return model.fit(X, Y, callbacks=[backup()], **FIT | {"epochs": 3}).history

    alike(version, script)


def test_two_models_share_layers():
    def script(k, model):
        outer = k.Sequential([k.Input((12,)), k.layers.Dense(12), model])
        outer.compile(k.optimizers.SGD(0.1), "mse")
        if "fit" in vars(model):
            gs.distribute(outer, mesh=2)
        losses = [
            each.train_on_batch(X, Y, return_dict=True)["loss"] for each in [model, outer] * 3
        ]
        return losses, gs.shard(model, X, mesh=2)(X)

    alike("keras", script)


def wide_twins(k):
    def wide(k):
        first = k.initializers.RandomNormal(stddev=0.1, seed=1)
        layers = [k.layers.Dense(size, "tanh", kernel_initializer=first) for size in (64, 64)]
        head = k.layers.Dense(1, "sigmoid", kernel_initializer=first)
        return k.Sequential([k.Input((12,)), *layers, head])

    def hollow(k):
        with gs.shapes_only():
            return wide(k)

    return compiled(k, wide), compiled(k, hollow)


@both_versions
def test_a_hollow_model_trains_and_is_never_whole(version, tmp_path):
    k = importlib.import_module(version)
    plain, hollow = wide_twins(k)
    gs.distribute(hollow, **OPTIONS)

    def script(model):
        before = model.predict(X, verbose=0)
        history = model.fit(X, Y, validation_data=(X, Y), **FIT).history
        prefix = tf.train.Checkpoint(model).write(str(tmp_path / "checkpoint"))
        model.layers[1].kernel.assign(model.layers[1].kernel / 2)
        halved = fits(k, model)
        model.save(str(tmp_path / "model.keras"))
        tf.train.Checkpoint(model).read(prefix).expect_partial()
        saved = k.models.load_model(str(tmp_path / "model.keras")).get_weights()
        return before, history, halved, saved, fits(k, model), model.get_weights()

    assert_alike(script(hollow), script(plain))
    state = hollow.optimizer.variables
    large = [plain_of(v) for v in (*hollow.weights, *state) if np.prod(v.shape) >= 64]
    assert len(large) == 10
    assert not any(tf.raw_ops.VarIsInitializedOp(resource=v.handle) for v in large)


def test_weights_come_from_safetensors(tmp_path):
    plain, hollow = wide_twins(keras)
    plain.set_weights([weight + 0.01 for weight in plain.get_weights()])
    save_file({v.path: v.numpy() for v in plain.weights}, tmp_path / "model.safetensors")
    gs.distribute(hollow, weights=tmp_path / "model.safetensors", **OPTIONS)
    assert_alike(hollow.layers[0].bias.numpy(), plain.layers[0].bias.numpy())
    assert_alike(*([fits(keras, model), model.get_weights()] for model in (hollow, plain)))
