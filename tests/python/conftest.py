"""Keeps TensorFlow on 8 virtual CPU devices and off the network, and offers the command."""

import os
import subprocess
import sys
from pathlib import Path

os.environ.update(
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    CUDA_VISIBLE_DEVICES="",
    TF_CPP_MIN_LOG_LEVEL="3",
    GRAPHSHARD_VERIFY_EACH="1",
)

import pytest
import tensorflow as tf

ROOT = Path(__file__).resolve().parents[2]
COMMAND = Path(os.environ.get("GRAPHSHARD", ROOT / "build/release/graphshard")).absolute()
DEVICES = 8

# The package, and the `_core` that was built with the command; for child processes too.
PACKAGE_PATH = [str(ROOT / "python"), str(COMMAND.parent / "python")]
sys.path[:0] = PACKAGE_PATH
os.environ["PYTHONPATH"] = os.pathsep.join(PACKAGE_PATH)

tf.get_logger().setLevel("ERROR")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * DEVICES
)


@pytest.fixture(scope="session")
def graphshard():
    """graphshard("opt", model, "-o", out) runs the command; `status` is asserted unless None."""

    def run(*arguments, status=0):
        done = subprocess.run(
            [COMMAND, *map(str, arguments)], capture_output=True, text=True, errors="replace"
        )
        assert status in (None, done.returncode), (
            f"exit {done.returncode}: {done.stdout}{done.stderr}"
        )
        return done

    return run


@pytest.fixture
def rewrite(graphshard, tmp_path):
    """rewrite(graph_def, passes) gives the graph after `opt`; with `status=1`, the message."""

    def run(graph, passes, *flags, status=0):
        source, out = tmp_path / "in.pb", tmp_path / "out.pb"
        source.write_bytes(graph.SerializeToString(deterministic=True))
        flags = ["--force", "--passes", passes, *flags]
        done = graphshard("opt", source, "-o", out, *flags, status=status)
        return done.stderr if status else tf.compat.v1.GraphDef.FromString(out.read_bytes())

    return run
