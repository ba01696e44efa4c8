"""Runs one Keras script on a plain model and on a distributed one."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

import graphshard as gs

RNG = np.random.default_rng(0)
X = RNG.normal(size=(38, 12)).astype("f4")
Y = (X[:, :1] + X[:, 1:2] > 0).astype("f4")
FIT = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}
OPTIONS = {"mesh": 3, "shard_weights": True}

both_versions = pytest.mark.parametrize("version", ["keras", "tf_keras"])


def classifier(k):
    layers = [
        k.layers.Dense(32, "tanh"),
        k.layers.BatchNormalization(),
        k.layers.Dense(1, "sigmoid"),
    ]
    return k.Sequential([k.Input((12,)), *layers])


def compiled(k, make=classifier, optimizer=None, **compiling):
    k.backend.clear_session()
    k.utils.set_random_seed(0)
    model = make(k)
    optimizer = optimizer(k) if optimizer else k.optimizers.SGD(0.1, momentum=0.5)
    model.compile(optimizer, "binary_crossentropy", weighted_metrics=["accuracy"], **compiling)
    return model


def assert_alike(got, want, tolerance=2e-4):
    tf.nest.assert_same_structure(got, want, check_types=False)
    for ours, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
        ours, theirs = (np.asarray(x, "f8") for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def alike(version, script, options=OPTIONS, tolerance=2e-4, **compiling):
    """`script(keras, model)` must return the same, and leave the same weights."""
    k = importlib.import_module(version)
    plain = compiled(k, **compiling)
    want = script(k, plain), plain.get_weights()
    model = compiled(k, **compiling)
    with gs.distribute(model, **options) as distribution:
        assert_alike((script(k, model), model.get_weights()), want, tolerance)
        assert distribution.plan.devices[1:]
    assert_alike(model.get_weights(), want[1], tolerance)
    return distribution


def fits(k, model):
    return model.fit(X, Y, **FIT).history
