"""Micro-batches, recomputation and stages, through the Python package and `verify`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import verdicts
from api_models import assert_close, draw
from sharding import floats
from verdicts import report_on

import graphshard as gs

models = verdicts.models
OVER_TIME = {"pipeline": "stage", "micro_batches": 4, "recompute": True}


class Trainer:
    def __init__(self, like=None):
        layers = [keras.layers.Dense(8, "tanh") for _ in range(4)]
        self.model = keras.Sequential([keras.Input([8]), *layers])
        self.optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
        if like:
            self.model.set_weights(like.model.get_weights())

    def step(self, x):
        """It reads the batch's size, so each size gets a program of its own."""
        weights = self.model.trainable_variables
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self.model(x) - x) ** 2) / x.shape[0]
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss


@pytest.mark.parametrize("mesh", ["stage=2,data=2", "data=2,stage=2"])
def test_a_model_in_stages_stays_in_step_with_its_original(mesh, tmp_path):
    twin = Trainer(like=(own := Trainer()))
    with gs.shard(own.step, x := draw(16, 8), mesh=mesh, **OVER_TIME) as step:
        stages = {v["name"]: v["stage"] for v in step.plan.variables}
        assert set(stages.values()) == {0, 1}
        assert "Stages: 2 along stage" in str(step.plan)
        assert_close(step(x), twin.step(x))
        step.write_back()
        assert_close(own.model.get_weights(), twin.model.get_weights())

        for each in (own, twin):
            each.model.set_weights([0.5 * w for w in each.model.get_weights()])
            each.optimizer.learning_rate = 0.05
        assert_close(step(x[:5]), twin.step(x[:5]))
        # Had a variable changed its stage, the new program would hold a second copy.
        places = step._live().programs._placed.values()
        assert len(places) == len(stages)

        prefix = step.save_checkpoint(tmp_path / "checkpoint")
        step(x)
        step.restore(prefix)
        assert_close(step(x), twin.step(x))
    assert_close(own.model.get_weights(), twin.model.get_weights())


@pytest.mark.parametrize("devices", ["cpu", "gpu"])
def test_verify_draws_the_same_dropout_in_every_micro_batch_and_stage(models, devices):
    tf.random.set_seed(None)
    weights = [tf.Variable(floats(6, 6) / 2, name=f"w{i}") for i in range(4)]

    def step(x, rate=0.3):
        with tf.GradientTape() as tape:
            for w in weights:
                x = tf.nn.dropout(tf.tanh(x @ w), rate)
            loss = tf.reduce_mean(x**2)
        for w, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            w.assign_sub(0.5 * gradient)
        return loss

    specs = {"x": np.zeros((16, 6), np.float32)}
    original = models.export(step, specs, weights)
    out = models.shard(original, "stage=2,data=2", devices=devices, **OVER_TIME)
    report = report_on(original, out)
    assert report.verdict() == "same" and report.unseeded_ops
    if devices == "cpu":
        other = models.export(lambda x: step(x, 0.4), specs, weights)
        assert report_on(other, out).verdict() == "different"
