"""With too few devices, an output gives the original's numbers or says which devices it needs."""

import concurrent.futures
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from loaders import CLoader, call_signature, eagerly, in_session, session_with
from sharding import assert_same, export, floats, new_graph, shard, tensors_of, v1

from examples.local_cluster import write_cluster

X, W = floats(32, 4), floats(4, 32)
SPLIT = ["--layout", "w=_,model"]
NEEDS_FOUR = r"needs.4.CPU.devices.*set_logical_device_configuration.*device_count"


@pytest.fixture
def linear(tmp_path):
    w = tf.Variable(W, name="w")
    return export(tmp_path / "linear", lambda x: x @ w, {"x": X}, [w])


@pytest.fixture
def meta(tmp_path):
    """A TF1 model with the ops `init` and `y`, and its checkpoint."""
    with new_graph(), v1.Session() as session:
        w = v1.Variable(W, name="w")
        tf.matmul(v1.placeholder(tf.float32, [None, 4], "x"), w, name="y")
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(tmp_path / "model"))


@pytest.mark.parametrize("soft", [True, False])
@pytest.mark.parametrize("cpus", [1, 3])
def test_a_session_says_how_many_devices_are_needed(graphshard, linear, cpus, soft):
    out = shard(graphshard, linear, "model=4", *SPLIT).path
    with pytest.raises(tf.errors.InvalidArgumentError, match=NEEDS_FOUR):
        in_session(out, {"x": X}, cpus, soft)
    assert_same({"y0": X @ W}, in_session(out, {"x": X}, 4, soft))


@pytest.mark.parametrize("soft", [True, False])
def test_so_does_the_eager_loader(graphshard, linear, soft):
    out, before = (
        shard(graphshard, linear, "model=9", *SPLIT).path,
        tf.config.get_soft_device_placement(),
    )
    tf.config.set_soft_device_placement(soft)
    try:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"needs.9.CPU.devices"):
            tf.saved_model.load(str(out))
    finally:
        tf.config.set_soft_device_placement(before)


def test_so_does_the_c_loader(graphshard, linear):
    out = shard(graphshard, linear, "model=4", *SPLIT).path
    with pytest.raises(RuntimeError, match=NEEDS_FOUR):
        CLoader(out, 2)
    np.testing.assert_allclose(CLoader(out, 4)(X), (X @ W).ravel(), 1e-4, 1e-5)


def test_so_do_keras_and_saved_model_cli_in_a_fresh_process(graphshard, linear):
    out = shard(graphshard, linear, "model=4", *SPLIT).path
    script = f"""
import keras, sys, tensorflow as tf
from tensorflow.python.tools import saved_model_cli as cli
x = {{"x": tf.ones([32, 4]).numpy()}}
for load in (
    lambda: keras.layers.TFSMLayer({str(out)!r}, call_endpoint="serving_default"),
    lambda: cli.run_saved_model_with_feed_dict({str(out)!r}, "serve", "serving_default", x, None, False),
):
    try:
        load()
    except tf.errors.InvalidArgumentError as error:
        print("needs 4 CPU devices" in error.message.replace("-", " "))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True"], done.stderr


def test_a_replicated_variable_that_is_written_needs_its_devices(graphshard, tmp_path):
    count = tf.Variable(1.0)
    model = export(tmp_path / "model", lambda x: x + count.assign_add(1.0), {"x": X}, [count])
    with pytest.raises(tf.errors.InvalidArgumentError, match=NEEDS_FOUR):
        in_session(shard(graphshard, model, "4").path, {"x": X}, 1, soft=True)


@pytest.mark.parametrize("flags", [[], ["--devices", "gpu"]])
def test_replicated_weights_that_are_only_read_run_anywhere(graphshard, linear, flags):
    out = shard(graphshard, linear, "16", *flags).path
    assert_same({"y0": X @ W}, eagerly(out, {"x": X}))
    assert_same({"y0": X @ W}, in_session(out, {"x": X}, 1, soft=True))


def test_a_model_for_gpus_asks_for_them(graphshard, linear):
    out = shard(graphshard, linear, "model=2", *SPLIT, "--devices", "gpu").path
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs 2 GPU devices"):
        eagerly(out, {"x": X})
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs-2-GPU-devices"):
        in_session(out, {"x": X})


@pytest.mark.parametrize("has_variables", [True, False])
def test_a_model_for_a_cluster_asks_for_one(graphshard, linear, tmp_path, has_variables):
    model = linear if has_variables else export(tmp_path / "plain", lambda x: x @ W, {"x": X})
    out = shard(graphshard, model, "4", "--cluster", write_cluster(tmp_path / "cluster", 2)).path
    for load in (eagerly, in_session, lambda *given: in_session(*given, soft=True)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="needs-4-devices-in-a-cluster"):
            load(out, {"x": X})


def import_file(path):
    if path.suffix == ".meta":
        v1.train.import_meta_graph(str(path))
    else:
        tf.import_graph_def(v1.GraphDef.FromString(path.read_bytes()), name="")


@pytest.mark.parametrize("name", ["out.meta", "out.pb"])
def test_a_single_file_gives_its_variables_no_values(graphshard, meta, tmp_path, name):
    ends = ["--target", "init", "--checkpoint", meta]
    graphshard("shard", f"{meta}.meta", "-o", tmp_path / name, "--mesh", "model=4", *SPLIT, *ends)
    save = "save/control_dependency:0", {"save/Const:0": str(tmp_path / "saved")}
    for start in ("save/restore_all", {"save/Const:0": meta}), ("init", {}):
        with session_with(2) as session:
            import_file(tmp_path / name)
            with pytest.raises(tf.errors.InvalidArgumentError, match=NEEDS_FOUR):
                session.run(*start)
            with pytest.raises(tf.errors.FailedPreconditionError):
                session.run(*save)
        with session_with(4) as session:
            import_file(tmp_path / name)
            session.run(*start)
            session.run(*save)
        assert_same({"w": W}, tensors_of(tmp_path / "saved"))


@pytest.mark.parametrize("cpus", [1, 2])
def test_restores_from_many_threads_all_see_the_same_devices(graphshard, meta, tmp_path, cpus):
    ends = ["--feed", "x", "--fetch", "y", "--checkpoint", meta]
    graphshard(
        "shard", f"{meta}.meta", "-o", tmp_path / "out.pb", "--mesh", "model=2", *SPLIT, *ends
    )
    with session_with(cpus) as session, concurrent.futures.ThreadPoolExecutor(8) as pool:
        import_file(tmp_path / "out.pb")
        runs = [
            pool.submit(session.run, "save/restore_all", {"save/Const:0": meta}) for _ in range(400)
        ]
        assert {run.exception() is None for run in runs} == {cpus == 2}


def test_collectives_fail_rather_than_hang(graphshard, tmp_path):
    model = export(tmp_path / "model", lambda x: tf.reduce_sum(x, 0), {"x": X})
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"needs.9.CPU devices"):
        eagerly(shard(graphshard, model, "9", "--collectives", "nccl").path, {"x": X})
    graphshard("shard", model, "-o", tmp_path / "out.meta", "--mesh", 4, "--collectives", "nccl")
    saved = v1.MetaGraphDef.FromString((tmp_path / "out.meta").read_bytes())
    with session_with(2) as session, pytest.raises(tf.errors.OpError, match=NEEDS_FOUR):
        import_file(tmp_path / "out.meta")
        call_signature(session, saved, {"x": X})
    with session_with(4) as session:
        import_file(tmp_path / "out.meta")
        assert_same({"y0": X.sum(0)}, call_signature(session, saved, {"x": X}))


def test_calls_of_a_saved_model_do_not_run_the_check(graphshard, linear):
    with session_with(4) as session:
        out = shard(graphshard, linear, "model=4", *SPLIT).path
        saved = v1.saved_model.load(session, ["serve"], str(out))
    output = saved.signature_def["serving_default"].outputs["y0"].name.split(":")[0]
    called = v1.graph_util.extract_sub_graph(saved.graph_def, [output])
    assert [node for node in saved.graph_def.node if "device_check" in node.name]
    assert not [node for node in called.node if "device_check" in node.name]
