"""Where oneDNN's kernels differ from TensorFlow's own, the output gets those of the original."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from sharding import floats
from small_graphs import Pair

raw = tf.raw_ops
IMAGES = {"x": [None, 6, 6, 4]}
FILTER = floats(3, 3, 4, 5)


def spoiled(x, value):
    x = x.copy()
    x.ravel()[::37] = value
    return x


def convolve(x):
    infinite = spoiled(FILTER, np.inf)
    return [
        tf.nn.conv2d(x, infinite, 1, "SAME"),
        tf.nn.depthwise_conv2d(x, infinite, [1] * 4, "SAME"),
    ]


def quantize(x):
    ranges = {"min_range": -2.0, "max_range": 2.0, "mode": "SCALED"}
    y = raw.QuantizeV2(input=x, T=tf.qint8, round_mode="HALF_TO_EVEN", **ranges)[0]
    return raw.Dequantize(input=y, **ranges)


def pool_gradient(x):
    y = tf.nn.max_pool2d(x, 2, 2, "SAME")
    return tf.gradients(y, x, tf.ones_like(y))


def compare_all(folder):
    def graphshard(*arguments):
        command = [os.environ["GRAPHSHARD"], *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    calls = [floats(5, 6, 6, 4), floats(1, 6, 6, 4)]
    for function, images in [
        (convolve, [*calls, floats(0, 6, 6, 4)]),
        (quantize, calls),
        (pool_gradient, [*calls, np.ones_like(calls[0])]),
        (
            lambda x: tf.nn.softmax(x),
            [spoiled(calls[0], value) for value in (np.nan, np.inf, -np.inf)],
        ),
    ]:
        pair = Pair(graphshard, Path(folder), function, IMAGES, "x=a")
        for x in images:
            pair.assert_agrees(x=x)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is x86's here")
def test_small_ops_give_onednns_results_even_beside_empty_shards(tmp_path):
    from conftest import COMMAND

    done = subprocess.run(
        [sys.executable, __file__, tmp_path],
        env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "GRAPHSHARD": str(COMMAND)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_convolution_over_a_split_image_refuses_infinite_weights(graphshard, tmp_path):
    def convolution(x, w):
        return tf.nn.conv2d(x, w, 1, "SAME")

    pair = Pair(graphshard, tmp_path, convolution, IMAGES | {"w": list(FILTER.shape)}, "x=_,a")
    x = floats(2, 6, 6, 4)
    pair.assert_agrees(x=x, w=FILTER)
    with pytest.raises(tf.errors.InvalidArgumentError, match="a weight is infinite or NaN"):
        pair.run(pair.sharded, {"x": x, "w": spoiled(FILTER, np.inf)})


if __name__ == "__main__":
    compare_all(sys.argv[1])
