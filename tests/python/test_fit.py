"""`distribute`: Keras's own loops give plain Keras's history and weights."""

import importlib

import gpus
import keras
import numpy as np
import pytest
import tensorflow as tf
from fitting import FIT, X, Y, alike, assert_alike, both_versions, classifier, compiled, fits

import graphshard as gs
from graphshard.simulator.activity import HOST


@both_versions
def test_fit_evaluate_and_predict(version):
    def script(k, model):
        before = model.predict(X[:5], verbose=0)
        weights = np.abs(X[:, 0])
        history = model.fit(X, Y, sample_weight=weights, validation_split=0.2, **FIT).history
        more = model.fit(X, Y, class_weight={0: 1.0, 1: 3.0}, **FIT).history
        return before, history, more, model.evaluate(X, Y, verbose=0), model(X[:2])

    plan = alike(version, script).plan
    assert plan.signatures == ["train"]
    assert any("data" in variable["layout"] for variable in plan.variables)


def test_a_graph_of_layers_is_traced_once_for_training():
    traces = []

    class Noting(keras.layers.Layer):
        def call(self, x, training=False):
            traces.append(training)
            return x

    def make(k):
        return k.Sequential([k.Input((12,)), Noting(), k.layers.Dense(1, "sigmoid")])

    model = compiled(keras, make)
    with gs.distribute(model, mesh=2):
        model.train_on_batch(X, Y)
    assert traces.count(True) == 1


@both_versions
def test_single_batches(version):
    def script(k, model):
        losses = [model.train_on_batch(X[:n], Y[:n]) for n in (8, 8, 2, 5)]
        return losses, model.test_on_batch(X, Y), model.predict_on_batch(X[:1])

    alike(version, script)


@both_versions
def test_a_generator_of_sequences_of_many_lengths(version):
    def reader(k):
        layers = [k.layers.Embedding(30, 8), k.layers.GlobalAveragePooling1D()]
        return k.Sequential(
            [k.Input((None,), dtype="int32"), *layers, k.layers.Dense(1, "sigmoid")]
        )

    def batches():
        for length in (3, 5, 4, 9, 3):
            yield np.arange(6 * length, dtype="i4").reshape(6, length) % 30, Y[:6]

    alike(version, lambda k, model: model.fit(batches(), verbose=0).history, make=reader)


@both_versions
def test_sparse_and_ragged_inputs_in_a_dict(version):
    def make(k):
        class Mixed(k.Model):
            def __init__(self):
                super().__init__()
                self.table = self.add_weight(shape=(30, 4), initializer="uniform", name="table")
                self.wide = self.add_weight(shape=(12, 4), initializer="uniform", name="wide")
                self.head = k.layers.Dense(1, "sigmoid")

            def call(self, inputs):
                words = tf.ragged.map_flat_values(lambda i: tf.gather(self.table, i), inputs["ids"])
                wide = tf.sparse.sparse_dense_matmul(
                    inputs["wide"], tf.convert_to_tensor(self.wide)
                )
                return self.head(tf.reduce_sum(words, 1) + wide + inputs["a"][:, :4])

        return Mixed()

    def script(k, model):
        ids = tf.ragged.constant([[*range(row % 4 + 1)] for row in range(len(X))])
        inputs = {"a": X, "ids": ids, "wide": tf.sparse.from_dense(X * (X > 1))}
        rows = tf.data.Dataset.from_tensor_slices((inputs, Y)).batch(16)
        return model.fit(rows, epochs=2, verbose=0).history, model.predict(rows, verbose=0)

    alike(version, script, make=make)


@both_versions
def test_a_step_of_its_own_on_unlabelled_data(version):
    def make(k):
        class Autoencoder(k.Sequential):
            metrics = ()

            def train_step(self, x):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(x, training=True) - x) ** 2)
                weights = self.trainable_weights
                self.optimizer.apply_gradients(
                    zip(tape.gradient(loss, weights), weights, strict=True)
                )
                return {"error": loss, "rows": tf.shape(x)[0]}

        return Autoencoder([k.Input((12,)), k.layers.Dense(4), k.layers.Dense(12)])

    alike(version, lambda k, model: model.fit(X, **FIT).history, make=make)


@both_versions
def test_several_steps_for_each_execution(version):
    def script(k, model):
        ends = []
        note = k.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(batch))
        history = model.fit(X, Y, **FIT | {"batch_size": 8}, callbacks=[note]).history
        return history, ends, model.predict(X, batch_size=8, verbose=0)

    alike(version, script, steps_per_execution=3)


@both_versions
def test_compiled_by_xla(version):
    alike(version, fits, jit_compile=True)


@both_versions
def test_mixed_precision_with_a_loss_scale(version):
    def make(k):
        k.mixed_precision.set_global_policy("mixed_float16")
        try:
            head = k.layers.Dense(1, "sigmoid", dtype="float32")
            return k.Sequential([k.Input((12,)), k.layers.Dense(32, "tanh"), head])
        finally:
            k.mixed_precision.set_global_policy("float32")

    alike(version, fits, make=make, tolerance=5e-3)


@both_versions
def test_averaged_weights_and_compiling_again(version):
    def script(k, model):
        first = fits(k, model)
        model.layers[0].trainable = False
        model.compile(k.optimizers.SGD(0.1), "mse")
        return first, model.evaluate(X, Y, verbose=0), fits(k, model)

    alike(version, script, optimizer=lambda k: k.optimizers.SGD(0.1, use_ema=True))


def test_dropout_draws_the_same_numbers():
    def make(k):
        layers = [k.layers.Dense(32), k.layers.Dropout(0.5), k.layers.Dense(1, "sigmoid")]
        return k.Sequential([k.Input((12,)), *layers])

    alike("keras", fits, make=make)


def deep(k):
    layers = [k.layers.Dense(32, "tanh", name=f"layer{n}") for n in range(4)]
    return k.Sequential([k.Input((12,)), *layers, k.layers.Dense(1, "sigmoid")])


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": 4, "auto": True, "memory": "1GiB"},
        {"mesh": {"data": 2, "model": 2}, "layouts": {"*layer1/kernel": "_,model", "x": "data"}},
        {"mesh": {"stage": 2, "data": 2}, "pipeline": "stage", "micro_batches": 2},
        {"mesh": 2, "recompute": True, "micro_batches": 4, "shard_update": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_keywords_of_shard(options):
    def script(k, model):
        history = model.fit(X, Y, validation_data=(X[:7], Y[:7]), **FIT).history
        return history, model.predict(X, verbose=0)

    alike("keras", script, options, make=deep)


def test_the_plan_before_the_first_batch(tmp_path):
    model = compiled(keras)
    assert gs.distribute(model, mesh=2).plan.signatures == ["predict"]
    plan = gs.distribute(model, (X, Y), mesh=4, dry_run=True).plan
    assert plan.signatures == ["train"] and len(plan.devices) == 4
    distribution = gs.distribute(model, (X[:16], Y[:16]), mesh=3, report=tmp_path / "plan.html")
    assert distribution.plan.signatures == ["train"] and (tmp_path / "plan.html").exists()
    assert_alike(fits(keras, model), fits(keras, compiled(keras)))


def test_the_progress_bar_is_keras_own(capsys):
    model = compiled(keras)
    gs.distribute(model, mesh=2)
    model.fit(X, Y, **FIT | {"verbose": 1})
    assert "Epoch 2/2" in (shown := capsys.readouterr().out) and "3/3" in shown


@both_versions
def test_what_cannot_be_sharded_is_refused_at_once(version):
    k = importlib.import_module(version)
    with pytest.raises(gs.UsageError, match="run_eagerly=False"):
        gs.distribute(compiled(k, run_eagerly=True), mesh=2)
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        mirrored = classifier(k)
    with pytest.raises(gs.UsageError, match=r"outside strategy\.scope"):
        gs.distribute(mirrored, mesh=2)

    class OwnLoop(k.Model):
        def make_train_function(self, force=False):
            return super().make_train_function(force)

    with pytest.raises(gs.UsageError, match="into train_step"):
        gs.distribute(OwnLoop(), mesh=2)
    model = compiled(k)
    for wrong, message in [
        ({"mesh": 2, "mesch": 2}, "mesch"),
        ({}, "mesh="),
        ({"mesh": "data=x"}, "data=x"),
        ({"mesh": 2, "memory": "lots"}, "lots"),
        ({"mesh": 2, "fetches": "x"}, "goes with shard"),
    ]:
        with pytest.raises(gs.UsageError, match=message):
            gs.distribute(model, **wrong)
    with pytest.raises(gs.UsageError, match="takes a Keras model"):
        gs.distribute(tf.Module(), mesh=2)
    gs.distribute(model, mesh=2)
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(gs.UsageError, match="run_eagerly=False"):
        fits(k, model)


def test_another_backend_is_refused(monkeypatch):
    model = classifier(keras)
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(gs.UsageError, match="KERAS_BACKEND=tensorflow"):
        gs.distribute(model, mesh=2)


def a_later_step_on_gpus():
    k, steps = keras, []
    model = k.Sequential([k.Input((256,)), k.layers.Dense(1024), k.layers.Dense(256)])
    model.compile("adam", "mse", jit_compile=False)
    gs.distribute(model, mesh=4, shard_weights=True, devices="gpu")
    note = k.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: steps.append(gpus.take_activity())
    )
    x = np.ones((32, 256), "f4")
    model.fit(x, x, batch_size=8, verbose=0, callbacks=[note])
    return steps[2]


def test_on_gpus_no_weight_passes_through_the_host():
    activity = gpus.in_child_with_gpus(a_later_step_on_gpus, gpus=4)
    assert {kernel.gpu for kernel in activity.kernels if "MatMul" in kernel.op} == {0, 1, 2, 3}
    assert sum(copy[2] for copy in activity.copies if HOST in copy[:2]) < 100_000
    assert activity.peaks[0] < 2 * activity.peaks[1]
