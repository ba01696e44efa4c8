"""The output's heavy work gets oneDNN's kernels where they are on, and is right without them."""

import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from conftest import ROOT
from op_batch import garbles_empty
from sharding import export, export_v1, floats, v1

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is x86's here")

IMAGES = [None, 32, 32, 64]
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


@pytest.fixture
def run_both(graphshard, tmp_path):
    """Holds the sharded model against the original, and gives oneDNN's log of its last call."""

    def run(model):
        out = tmp_path / "out"
        graphshard("shard", model, "-o", out, "--mesh", "data=3")
        done = subprocess.run(
            [sys.executable, "-c", RUN, model, out],
            env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "ONEDNN_VERBOSE": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout.split(f"running {out}")[-1]

    return run


def test_large_convolutions_use_onednn_even_beside_empty_shards(run_both, tmp_path):
    w = tf.Variable(floats(3, 3, 64, 96) / 24)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.avg_pool2d(tf.nn.conv2d(x, w, 1, "VALID"), 2, 2, "SAME")
        return y, tape.gradient(y, [x, w])

    model = export(tmp_path / "model", step, {"x": tf.TensorSpec(IMAGES)}, w)
    assert ",convolution," in run_both(model)


@pytest.mark.parametrize("layers", [1, 700])
def test_a_batch_normalisation_runs_fused_beside_a_tensor_array(run_both, tmp_path, layers):
    def build():
        x = v1.placeholder(tf.float32, IMAGES)
        y = tf.scan(tf.add, tf.stack([x, x]))[-1]
        for _ in range(layers):
            y = tf.sin(y) * 0.9
        scale, offset, mean, variance = np.abs(floats(4, 64))
        y, _, _ = v1.nn.fused_batch_norm(y, scale, offset, mean, variance, is_training=False)
        return {"x": x}, {"y": tf.nn.relu(y) + 1}

    export_v1(tmp_path / "model", build)
    assert ",batch_normalization," in run_both(tmp_path / "model")


@pytest.mark.skipif(not garbles_empty(["Conv2D"]), reason="test_ops.py has tried them itself")
def test_windows_over_an_empty_batch_agree_with_tensorflows_own_kernels():
    """oneDNN's garble the originals, so test_ops.py leaves these cases out where it is on."""
    cases = "unknown_batch and (convolutions or pooling)"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/python/test_ops.py", "-k", cases],
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:]
