"""A loaded output is called as the original's saved functions were."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from fitting import X, Y, assert_alike, both_versions, classifier

import graphshard as gs

ROWS = tf.TensorSpec([None, 12])


@pytest.fixture
def through_the_command(graphshard, tmp_path):
    def both(*flags):
        graphshard("shard", tmp_path / "model", "-o", tmp_path / "out", "--mesh", "2", *flags)
        return tf.saved_model.load(str(tmp_path / "model")), gs.load(tmp_path / "out")

    return both


class Codec(tf.Module):
    def __init__(self):
        self.w, self.calls = tf.Variable(X[:12]), tf.Variable(0)

    @tf.function(input_signature=[ROWS])
    def __call__(self, x):
        return x @ self.w

    @tf.function(input_signature=[ROWS, {"scale": ROWS, "bias": ROWS}])
    def encode(self, z, by):
        return self(z) * by["scale"] + by["bias"], z - 1

    @tf.function(input_signature=[ROWS])
    def counting(self, x):
        self.calls.assign_add(1)
        return self(x)


def test_a_module_has_its_functions(through_the_command, tmp_path):
    codec = Codec()
    signatures = {"serving_default": codec.counting, "plain": codec.__call__, "pair": codec.encode}
    tf.saved_model.save(codec, str(tmp_path / "model"), signatures)
    original, loaded = through_the_command()
    by = {"scale": X + 1, "bias": X - 3}
    for call in (lambda m: m(X), lambda m: m.encode(X, by), lambda m: m.encode(by=by, z=X)):
        assert_alike(call(loaded), call(original))
    prefix = loaded.save_checkpoint(tmp_path / "after")
    assert tf.train.load_variable(prefix, "calls/.ATTRIBUTES/VARIABLE_VALUE") == 0
    assert loaded(x=X).keys() == loaded.signatures["plain"](X).keys() == {"output_0"}
    with pytest.raises(gs.UsageError, match="'by' must be built as"):
        loaded.encode(X, X)
    loaded.save(tmp_path / "again")
    assert_alike(gs.load(tmp_path / "again").encode(X, by), original.encode(X, by))


def two_heads(k, arrange):
    inputs = {"b": k.Input((12,), name="b"), "a": k.Input((12,), name="a")}
    heads = [
        k.layers.Dense(2, name=name)(inputs[key]) for name, key in zip("zy", "ab", strict=True)
    ]
    return k.Model(inputs, arrange(*heads))


@pytest.mark.parametrize("arrange", [lambda p, q: [p, q], lambda p, q: {"p": p, "q": q}])
@both_versions
def test_a_keras_model_has_its_structure(version, arrange, through_the_command, tmp_path):
    model = two_heads(importlib.import_module(version), arrange)
    (model.export if version == "keras" else model.save)(str(tmp_path / "model"))
    _, loaded = through_the_command()
    inputs = {"a": X, "b": -X}
    if version == "keras":
        # An export has no `__call__`.
        assert loaded(inputs).keys() == loaded.signatures["serve"](inputs).keys()
        assert_alike(loaded.serve(inputs), model(inputs))
    else:
        assert_alike(loaded(inputs), model(inputs))
        assert_alike(loaded(inputs, training=False), model(inputs))
        with pytest.raises(gs.UsageError, match="'training' was False"):
            loaded(inputs, training=True)


def test_a_subclass_of_keras_2_with_many_results(through_the_command, tmp_path):
    class Many(tf_keras.Model):
        def call(self, x):
            return [x + n for n in range(11)], {"last": -x}

    model = Many()
    want = model(X)
    model.save(str(tmp_path / "model"))
    assert_alike(through_the_command()[1](X), want)


def test_a_chosen_function(through_the_command, tmp_path):
    tf.saved_model.save(Codec(), str(tmp_path / "model"))
    original, loaded = through_the_command("--function", "encode")
    by = {"scale": X + 1, "bias": X - 3}
    assert_alike([loaded(X, by), loaded.encode(X, by)], [original.encode(X, by)] * 2)


@both_versions
def test_a_layer_wraps_it(version, through_the_command, tmp_path):
    k, base = importlib.import_module(version), classifier(keras)
    base.export(str(tmp_path / "model"))
    head = k.layers.Dense(1)
    model = k.Sequential([k.Input((12,)), through_the_command()[1].as_layer(keras=k), head])
    model.compile("sgd", "mse")
    first, last = model.fit(X, Y, epochs=2, verbose=0).history["loss"]
    assert last < first and len(model.weights) == 2
    assert_alike(model.predict(X, verbose=0), head(np.asarray(base(X))))
