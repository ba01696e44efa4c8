"""Models that .venv's TensorFlow saved, sharded and then run by another version.

Only `./dev test-versions` collects this file. It also runs as the script that saves the models.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from conftest import ROOT
from sharding import assert_same, export, floats, layouts, shard, with_gradients

from examples import transformer

SIZES = transformer.Sizes(layers=2, width=16, vocabulary=32, batch=6, length=4)


def save_models(folder):
    transformer.export(SIZES, folder / "transformer")
    weight = tf.Variable(floats(8, 8) / 4, name="weight")

    def recurrence(x):
        return tf.while_loop(
            lambda i, h: i < 3, lambda i, h: (i + 1, tf.nn.softmax(h @ weight + x)), (0, x)
        )[1]

    specs = {"x": tf.TensorSpec([None, 8])}
    export(folder / "loop", with_gradients(recurrence), specs, [weight])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([ROOT / ".venv/bin/python", __file__, folder], check=True, env=environment)
    return folder


def test_training_with_split_weights(graphshard, saved):
    flags = ["--shard-weights", *transformer.layout_flags()]
    sharded = shard(graphshard, saved / "transformer", "data=2,model=2", *flags, name="trained")
    original, loaded = sharded.assert_agrees(*(transformer.batch(SIZES, step) for step in range(2)))
    assert original.meta.meta_info_def.tensorflow_version != tf.__version__
    assert_same(original.save(saved / "want"), loaded.save(saved / "got"))


def test_a_loop_with_exchanges(graphshard, saved):
    sharded = shard(graphshard, saved / "loop", "data=2,model=4", *layouts("weight=_,model"))
    assert sharded.exchanges(axis="model") > 0
    sharded.assert_agrees({"x": floats(5, 8)}, {"x": np.ones((1, 8), "f4")})


if __name__ == "__main__":
    save_models(Path(sys.argv[1]))
