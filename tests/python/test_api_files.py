"""The Python package on model files, and in processes of its own."""

import inspect
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from api_models import MESH, Net, assert_close, draw, layouts_of
from conftest import COMMAND, PACKAGE_PATH
from private_network import needs_private_network, run_privately

import graphshard as gs

# Flags whose keyword is not their own name. What --json prints is each result's .to_json().
KEYWORDS = {
    "layout": "layouts",
    "layouts": "layouts_file",
    "signature": "signatures",
    "feed": "feeds",
    "fetch": "fetches",
    "target": "targets",
    "input-shape": "input_shapes",
    "print": "prints",
    "weight-name": "weight_names",
}
NOT_OPTIONS = {"help", "json", "list-passes"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    net, path = Net(), tmp_path_factory.mktemp("saved") / "net"
    specs = tf.TensorSpec([None, 4]), tf.TensorSpec([None, 6])
    signatures = {
        "serving_default": net.__call__.get_concrete_function(specs[0]),
        "train": net.train.get_concrete_function(*specs),
    }
    tf.saved_model.save(net, str(path), signatures)
    return path


def python(code, *arguments, **streams):
    streams = streams or {"capture_output": True}
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], text=True, **streams)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("command", ["shard", "lower", "opt", "inspect", "verify"])
def test_every_flag_is_a_keyword(graphshard, command):
    help_text = graphshard(command, "--help").stdout
    flags = set(re.findall(r"^ {2}(?:-\w, ?)?--([\w-]+)", help_text, re.M)) - NOT_OPTIONS
    function = getattr(gs, "run_passes" if command == "opt" else command)
    keywords = {KEYWORDS.get(flag, flag.replace("-", "_")) for flag in flags}
    assert "checkpoint" in keywords
    assert keywords <= inspect.signature(function).parameters.keys()


def test_the_stub_matches_the_module():
    from graphshard import _core

    stub = {}
    exec(Path(gs.__file__).with_name("_core.pyi").read_text(), stub)
    classes = inspect.getmembers(_core, inspect.isclass)
    assert classes
    for name, kind in classes:
        declared = {*dir(stub[name]), *inspect.get_annotations(stub[name])}
        assert {n for n in dir(kind) if n[0] != "_"} == {n for n in declared if n[0] != "_"}, name


def test_a_path_gives_what_the_command_gives(graphshard, saved, tmp_path):
    flags = ["--mesh", "data=2,model=2", "--layout", "w=_,model", "--shard-update"]
    done = graphshard(
        "shard", saved, "-o", tmp_path / "a", *flags, "--input-shape", "x=?,4", "--json"
    )
    options = {"layouts": {"w": "_,model"}, "shard_update": True, "input_shapes": {"x": (None, 4)}}
    model = gs.shard(saved, mesh=MESH, output=tmp_path / "b", **options)
    want, got = (tmp_path / name / "saved_model.pb" for name in "ab")
    assert want.read_bytes() == got.read_bytes()
    assert model.plan.variables == json.loads(done.stdout)["variables"]

    twin, x, y = Net(), draw(5, 4), draw(5, 6)
    assert_close(model.signatures["train"]({"x": x, "y": y}), {"output_0": twin.train(x, y)})
    assert_close(model(x), {"output_0": twin(x)})
    with pytest.raises(gs.UsageError, match="by keyword or in a dict: x, y"):
        model.train(x, y)
    with pytest.raises(gs.UsageError, match="not in memory"):
        model.write_back()
    with pytest.raises(gs.UsageError, match="never replaced"):
        model.save(saved, force=True)


def test_inspect_run_passes_and_verify(saved, tmp_path):
    found = gs.inspect(saved)
    assert sorted(variable["shape"] for variable in found.variables) == ["[4,6]", "[4,6]", "[6]"]
    assert "serving_default" in str(found)
    passes = gs.run_passes(saved, tmp_path / "inlined", "inline,prune")
    assert passes.passes == ["inline", "prune"]
    assert passes.after["functions"] < passes.before["functions"]
    report = gs.verify(saved, tmp_path / "inlined", inputs={"x": draw(8, 4)})
    assert report.outputs.compared == 2

    with gs.shard(saved, mesh=2) as model:
        model.train(x=draw(2, 4), y=draw(2, 6))
        model.save(tmp_path / "trained")
    with pytest.raises(gs.VerificationError, match="differs from the original") as raised:
        gs.verify(saved, tmp_path / "trained")
    assert raised.value.report.verdict() == "different"


def test_a_graph_def_with_named_ends(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.square(tf.compat.v1.placeholder(tf.float32, [None], "x"), "y")
    (tmp_path / "g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    fetches = {"same": "x:0", "square": "y:0", "again": "y:0"}
    model = gs.shard(tmp_path / "g.pb", mesh=2, feeds="x", fetches=fetches)
    got = {key: value.numpy().tolist() for key, value in model([1, 2, 3]).items()}
    assert got == {"same": [1, 2, 3], "square": [1, 4, 9], "again": [1, 4, 9]}
    assert gs.verify(model).outputs.compared == 3


def test_lower_calls_and_loads_the_meta_graph_that_it_lowered(tmp_path):
    v1 = tf.compat.v1
    builder = v1.saved_model.Builder(str(tmp_path / "model"))
    for tags in (["serve"], ["serve", "tpu"]):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [])
            (y,) = v1.tpu.rewrite(lambda x: 2 * x, [x]) if "tpu" in tags else [-x]
            ends = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
            if "tpu" in tags:
                builder.add_meta_graph(tags, ends)
            else:
                builder.add_meta_graph_and_variables(session, tags, ends)
    builder.save()
    with gs.lower(tmp_path / "model", tags="serve,tpu") as lowered:
        assert lowered(3.0)["y"] == 6
        exec(lowered.plan.loading_code, names := {})
        assert names["call"](x=tf.constant(3.0))["y"] == 6


def test_the_code_that_loads_calls_one_of_the_models_own_signatures(saved):
    with gs.shard(saved, mesh=1, signatures="train", admin_signatures=True) as sharded:
        assert 'signatures["train"]' in sharded.plan.loading_code
    with pytest.raises(gs.ModelError, match="there is no signature"):
        gs.shard(saved, mesh=1, signatures="__saved_model_init_op")


def test_errors_have_types(saved, tmp_path):
    with pytest.raises(gs.ModelError, match="no such file"):
        gs.shard(tmp_path / "absent", mesh=2)
    for options in ({}, {"mesh": {"data": 0}}, {"mesh": 2.5}, {"mesh": 2, "layouts": {"w": 3}}):
        with pytest.raises(gs.UsageError):
            gs.shard(saved, **options)
    with pytest.raises(gs.UsageError, match="cannot shard a int"):
        gs.shard(3, mesh=2)
    with pytest.raises(gs.DeviceError, match="needs GPU:0"):
        gs.shard(saved, mesh=2, devices="gpu")(draw(2, 4))
    replaced = gs.shard(saved, mesh=2, output=tmp_path / "out")
    gs.shard(saved, mesh=4, output=tmp_path / "out", force=True)
    with pytest.raises(gs.UsageError, match="was replaced"):
        replaced(draw(2, 4))
    with pytest.raises(gs.UsageError, match="no SavedModel"):
        gs.shard(saved, mesh=2, output=tmp_path / "out.meta")(draw(2, 4))


def test_closing_a_loaded_model_frees_its_variables(saved, tmp_path):
    gs.shard(saved, mesh=MESH, layouts={"w": "_,model"}, output=tmp_path / "out")
    first, second, x = gs.load(tmp_path / "out"), gs.load(tmp_path / "out"), draw(2, 4)
    graph_function = tf.function(first).get_concrete_function(x)
    first.close()
    with pytest.raises(tf.errors.OpError, match="Could not find variable"):
        graph_function(x)
    assert_close(second(x)["output_0"], Net()(x))


def test_a_gradient_through_a_loaded_model_is_refused(saved, tmp_path):
    gs.shard(saved, mesh=MESH, layouts={"w": "_,model"}, output=tmp_path / "out")
    model, x, scale = gs.load(tmp_path / "out"), tf.constant(draw(2, 4)), tf.Variable(1.0)

    def loss(x, last=tf.identity):
        return tf.reduce_sum(last(model(x)["output_0"]) * scale)

    def taped(function, source=None):
        with tf.GradientTape() as tape:
            tape.watch([x] if source is not scale else [])
            y = function(x)
        return y if source is None else tape.gradient(y, source)

    want, traced = tf.reduce_sum(Net()(x)), tf.function(loss)
    for function in (loss, traced):
        assert_close(taped(function), want)
    assert_close(taped(loss, scale), want)
    assert_close(tf.function(lambda: taped(traced, scale))(), want)
    assert_close(taped(lambda x: traced(x, tf.stop_gradient), scale), want)
    for differentiate in (lambda: taped(loss, x), tf.function(lambda: taped(loss, x))):
        with pytest.raises(gs.UsageError, match="no gradient flows"):
            differentiate()
    with pytest.raises(tf.errors.OpError, match="no gradient flows"):
        taped(traced, x)


def test_constrain_marks_a_tensor_and_changes_no_value(tmp_path):
    w, x = tf.Variable(draw(4, 8), name="w"), tf.constant(draw(6, 4))
    assert gs.constrain(x, "data") is x

    @tf.function
    def inner(x):
        return tf.tanh(gs.constrain(x @ w, (None, "model")))

    def gradient(x):
        with tf.GradientTape() as tape:
            y = inner(x)
        return tape.gradient(y, w)

    model = gs.shard(gradient, x, mesh={"model": 2})
    assert layouts_of(model) == {"w": "_,model"}
    assert_close(model(x), gradient(x))
    stock = tf.saved_model.load(str(model.origin.path))
    assert_close(stock.signatures["serving_default"](x)["output_0"], gradient(x))


WITHOUT_TENSORFLOW = """
import signal, sys, time, graphshard
from graphshard import progress
saved, out = sys.argv[1:]
graphshard.shard(saved, mesh=4, output=out).save(out + "-copy")
assert graphshard.inspect(out).format == "SavedModel" and graphshard.__version__
assert "tensorflow" not in sys.modules

def slow(self, step):
    self._step = step
    if step == "partition":
        time.sleep(progress.QUIET_SECONDS + 3 * progress.REFRESH_SECONDS)
    if step == "emit":
        signal.raise_signal(signal.SIGINT)
progress.Progress.__call__ = slow
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    graphshard.shard(saved, mesh=4, output=out + "-interrupted")
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("is_terminal", [True, False])
def test_files_need_no_tensorflow_and_show_progress_until_ctrl_c(saved, tmp_path, is_terminal):
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    done = python(
        WITHOUT_TENSORFLOW, saved, tmp_path / "out", stdout=subprocess.PIPE, stderr=writer
    )
    os.write(writer, b".")
    shown = b""
    while not shown.endswith(b"."):
        shown += os.read(reader, 4096)
    os.close(reader), os.close(writer)
    assert done.stdout == "interrupted\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out-copy"]
    if is_terminal:
        assert b"graphshard: partition (" in shown and shown.endswith(b" \r.")
    else:
        assert shown == b"."


# The compiler waits at a pipe, which only Python code in another thread fills.
WAITS_FOR_PYTHON = """
import os, sys, threading, graphshard
saved, folder = sys.argv[1:]
os.mkfifo(pipe := f"{folder}/cluster.json")
options = {"mesh": 2, "cluster": pipe, "output": f"{folder}/out"}
threading.Thread(target=graphshard.shard, args=[saved], kwargs=options).start()
with open(pipe, "w") as cluster:
    cluster.write('{"cluster": {"worker": ["localhost:1", "localhost:2"]}}')
"""


def test_the_compiler_releases_the_gil(saved, tmp_path):
    done = python(WAITS_FOR_PYTHON, saved, tmp_path, capture_output=True, timeout=120)
    assert (tmp_path / "out/saved_model.pb").exists() and not done.stderr


FRESH_PROCESS = """
import sys, graphshard, pytest
graphshard.inspect(sys.argv[1])
import tensorflow as tf
with pytest.raises(graphshard.DeviceError, match=r"needs 4 CPU .* has 1.*use_cpu_devices.4"):
    graphshard.load(sys.argv[1])
graphshard.use_cpu_devices(4)
graphshard.load(sys.argv[1])(tf.ones([2, 4]))
graphshard.use_cpu_devices(2)
with pytest.raises(graphshard.DeviceError, match="too late for 8 CPU devices"):
    graphshard.use_cpu_devices(8)

w = tf.Variable(tf.ones([4, 8]), name="w")
model = graphshard.shard(lambda x: x @ w, tf.ones([2, 4]), mesh={"data": 2, "model": 4},
                         layouts={"w": "_,model"}, prints="matmul")
model(tf.ones([2, 4]))
"""


def test_devices_in_a_fresh_process(saved, tmp_path):
    gs.shard(saved, mesh=4, output=tmp_path / "out")
    done = python(FRESH_PROCESS, tmp_path / "out")
    shards = re.findall(r"matmul:0 on /device:CPU:(\d).*shape \[1 2\]", done.stdout + done.stderr)
    assert sorted(shards) == list("01234567")


CLUSTER = """
import sys, pathlib, numpy as np, tensorflow as tf, graphshard
from examples.local_cluster import Workers, write_cluster
cluster = write_cluster(pathlib.Path(sys.argv[2], "cluster.json"), 2)
with Workers(sys.argv[1], cluster, cpus=1) as workers:
    w = tf.Variable(tf.ones([4, 2]), name="w")
    other = tf.Variable(tf.ones([4, 2]), name="w")
    def step_of(w):
        return lambda x: x @ w.assign_add(tf.ones([4, 2]) * x.shape[0])
    options = {"mesh": {"model": 2}, "layouts": {"w": "_,model"}}
    first = graphshard.shard(step_of(w), tf.ones([1, 4]), cluster=cluster, **options)
    spec = tf.train.ClusterSpec({"worker": workers.addresses})
    second = graphshard.shard(step_of(other), tf.ones([1, 4]), cluster=spec, **options)
    workers.wait_until_serving()
    with first, second:
        sums = [int(model(tf.ones([1, 4]))[0, 1]) for model in (first, second, first)]
        first.write_back()
        w.assign(2 * w)
        sums.append(int(first(tf.ones([2, 4]))[0, 1]))
        first.save_checkpoint(pathlib.Path(sys.argv[2], "step"))
        print(sums, int(w[0, 0]), second.plan.devices[1]["name"])
"""


@needs_private_network
def test_workers_keep_each_models_variables_apart(tmp_path):
    done = run_privately(sys.executable, "-c", CLUSTER, COMMAND, tmp_path, python_path=PACKAGE_PATH)
    assert done.stdout == "[8, 8, 12, 32] 6 /job:worker/task:1/device:CPU:0\n", done.stderr
