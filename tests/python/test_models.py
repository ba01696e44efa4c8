"""Models that TensorFlow wrote go through `opt` and `inspect`, and TensorFlow runs the result."""

import json

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from outputs import graph_of, read_saved_model, write_saved_model
from sharding import Loaded, v1

VECTOR = tf.TensorSpec([None], tf.float32)


class Inner(tf.Module):
    def __init__(self):
        # Both are named "Variable".
        self.parts = {"a/b.c": tf.Variable(2.0), "d": tf.Variable(3.0)}
        self.offset = tf.constant([10.0])

    @tf.function(input_signature=[VECTOR, VECTOR], autograph=False)
    def mix(self, x, y):
        return {"sum": self.parts["d"] * x + self.parts["a/b.c"] * y + self.offset, "x": x}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A TF2 model with saved functions but no signature."""
    folder = tmp_path_factory.mktemp("tf2")
    (folder / "words.txt").write_text("red\ngreen\n")
    root = tf.Module()
    root.inner, root.file = Inner(), tf.saved_model.Asset(str(folder / "words.txt"))
    lines = tf.lookup.TextFileInitializer(root.file, tf.string, -2, tf.int64, -1)
    root.table = tf.lookup.StaticHashTable(lines, -1)
    root.counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    root.counts.insert(["red"], tf.constant([40], tf.int64))
    root.look_up = tf.function(
        lambda w: (root.table.lookup(w) + root.counts.lookup(w), tf.io.read_file(root.file)),
        input_signature=[tf.TensorSpec([None], tf.string)],
        autograph=False,
    )
    root.scale = tf.function(lambda x, training: x * (0.0 if training else 5.0), autograph=False)
    root.widen = tf.function(lambda x, by: x * by, autograph=False)
    for setting in (True, False):
        root.scale.get_concrete_function(VECTOR, setting)
        root.widen.get_concrete_function(VECTOR, 2 + setting)
    root.count = tf.function(
        lambda x: tf.while_loop(lambda i: i[0] < 3, lambda i: (i + 1,), (x,)),
        input_signature=[VECTOR],
        autograph=False,
    )
    options = tf.saved_model.SaveOptions(save_debug_info=True)
    tf.saved_model.save(root, str(folder / "model"), signatures={}, options=options)
    return folder / "model"


def as_lists(results):
    return {key: np.asarray(value).tolist() for key, value in results.items()}


def serve(path, **inputs):
    return as_lists(Loaded(path)(**inputs))


def same_message(a, b):
    return a.SerializeToString(deterministic=True) == b.SerializeToString(deterministic=True)


@pytest.mark.parametrize(
    ("name", "inputs", "outputs"),
    [
        ("inner.mix", {"x": [1.0], "y": [100.0]}, {"sum": [213.0], "x": [1.0]}),
        ("look_up", {"w": ["green", "red"]}, {"output_0": [1, 40], "output_1": b"red\ngreen\n"}),
        ("scale", {"x": [1.0]}, {"output_0": [5.0]}),
    ],
)
def test_a_saved_function_becomes_the_signature(graphshard, model, tmp_path, name, inputs, outputs):
    graphshard("opt", model, "--function", name, "--passes", "prune", "-o", tmp_path / "out")
    assert serve(tmp_path / "out", **inputs) == outputs
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    results = loaded.signatures["serving_default"](**{k: tf.constant(x) for k, x in inputs.items()})
    assert as_lists(results) == outputs


def test_a_wrong_function_name_lists_the_right_ones(graphshard, model, tmp_path):
    out = tmp_path / "out"
    assert (
        "'inner.mix'" in graphshard("opt", model, "--function", "mix", "-o", out, status=1).stderr
    )
    message = graphshard("opt", model, "--function", "widen", "-o", out, status=1).stderr
    choice = next(line.split()[0] for line in message.splitlines() if line.endswith(", 3)"))
    graphshard("opt", model, "--function", choice, "-o", out)
    assert serve(out, x=[1.0]) == {"output_0": [3.0]}


def test_a_text_saved_model_converts_without_loss(graphshard, model, tmp_path):
    graphshard("opt", model, "-o", tmp_path / "text")
    (tmp_path / "text/saved_model.pb").unlink()
    text = text_format.MessageToString(read_saved_model(model))
    (tmp_path / "text/saved_model.pbtxt").write_text(text)
    graphshard("opt", tmp_path / "text", "-o", tmp_path / "out")
    assert same_message(read_saved_model(tmp_path / "out"), read_saved_model(model))
    assert not (tmp_path / "out/fingerprint.pb").exists()
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    assert loaded.inner.mix([1.0], [0.0])["sum"] == 13


@pytest.mark.parametrize("ending", ["gs", "pbtxt", "meta"])
def test_a_graph_reads_back_exactly(graphshard, model, tmp_path, ending):
    graphshard("opt", model, "-o", tmp_path / f"graph.{ending}")
    graphshard("opt", tmp_path / f"graph.{ending}", "-o", tmp_path / "graph.pb")
    graph = v1.GraphDef.FromString((tmp_path / "graph.pb").read_bytes())
    assert same_message(graph, graph_of(model))


def test_an_error_gives_the_python_line(graphshard, model, tmp_path):
    graphshard("opt", model, "-o", tmp_path / "broken")
    saved = read_saved_model(model)
    mix = next(
        f for f in saved.meta_graphs[0].graph_def.library.function if "mix" in f.signature.name
    )
    next(node for node in mix.node_def if node.op == "Mul").input[0] = "nowhere"
    write_saved_model(tmp_path / "broken", saved)
    line = Inner.mix.python_function.__code__.co_firstlineno + 2
    assert f"test_models.py:{line}: " in graphshard("inspect", tmp_path / "broken", status=1).stderr


def test_a_tf1_checkpoint_survives_pruning(graphshard, tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        weight = v1.Variable(3.0, name="w")
        y = tf.multiply(v1.placeholder(tf.float32, [], "x"), weight, "y")
        v1.train.GradientDescentOptimizer(0.1).minimize(y)
        session.run(weight.initializer)
        v1.train.Saver().save(session, str(tmp_path / "run/model"), 7)
    ends = ["--feed", "x", "--fetch", "product=y", "--checkpoint", tmp_path / "run"]
    graphshard(
        "opt", tmp_path / "run/model-7.meta", *ends, "--passes", "prune", "-o", tmp_path / "out"
    )
    assert serve(tmp_path / "out", x=2.0) == {"product": 6.0}


def test_inspect(graphshard, model):
    found = json.loads(graphshard("inspect", model, "--json").stdout)
    assert (found["format"], found["tags"], found["assets"]) == (
        "SavedModel",
        ["serve"],
        ["words.txt"],
    )
    assert {"inner.mix", "look_up"} <= {function["name"] for function in found["saved_functions"]}
    assert found["variable_bytes"] == 8 and found["ops"]["ReadFile"] == 1
    assert [loop["kind"] for loop in found["loops"]] == ["While"]
    assert "inner.mix (float32[?], float32[?])" in graphshard("inspect", model).stdout


def test_inspect_lists_a_variable_once_for_each_device(graphshard, tmp_path):
    handle = 'VarHandleOp dtype=float32 shape=shape[2] shared_name="w"'
    lines = [f'{name} = {handle} on "/CPU:{name[0]}"' for name in ("0a", "0b", "1a")]
    (tmp_path / "model.gs").write_text("\n".join([*lines, "function f() {", f"w = {handle}", "}"]))
    found = json.loads(graphshard("inspect", tmp_path / "model.gs", "--json").stdout)
    assert [v["device"] for v in found["variables"]] == ["/CPU:0", "/CPU:1"]
    assert found["variable_bytes"] == 16


def test_a_bad_command_line_exits_with_2(graphshard, model, tmp_path):
    assert "'inspect'" in graphshard("inspekt", model, status=2).stderr
    assert "--output" in graphshard("opt", model, status=2).stderr
    assert (
        "'prune'"
        in graphshard("opt", model, "--passes", "prun", "-o", tmp_path / "o", status=2).stderr
    )
