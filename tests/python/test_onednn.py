"""Where TensorFlow has oneDNN's kernels on, the output's heavy work gets them too."""

import os
import platform
import subprocess
import sys

import pytest
import tensorflow as tf
from sharding import export, floats

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is x86's here")

RUN = """
import sys
import numpy as np
import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
models = [tf.saved_model.load(path) for path in sys.argv[1:]]
for batch in (4, 1):
    x = tf.random.stateless_normal([batch, 32, 32, 64], [batch, 0])
    results = []
    for path, model in zip(sys.argv[1:], models):
        print("running", path, flush=True)
        results.append(model.signatures["serving_default"](x=x))
    for key, want in results[0].items():
        np.testing.assert_allclose(results[1][key], want, atol=1e-4 * np.abs(want).max())
"""


def test_large_convolutions_use_onednn_even_beside_empty_shards(graphshard, tmp_path):
    w = tf.Variable(floats(3, 3, 64, 96) / 24)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.avg_pool2d(tf.nn.conv2d(x, w, 1, "VALID"), 2, 2, "SAME")
        return y, tape.gradient(y, [x, w])

    model = export(tmp_path / "model", step, {"x": tf.TensorSpec([None, 32, 32, 64])}, w)
    out = tmp_path / "out"
    graphshard("shard", model, "-o", out, "--mesh", "data=3")
    done = subprocess.run(
        [sys.executable, "-c", RUN, model, out],
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_VERBOSE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert ",convolution," in done.stdout.split(f"running {out}")[-1]
