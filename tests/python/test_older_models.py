"""Hub modules, V1 checkpoints, custom ops in frozen graphs, Defuns and mirrored variables."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from loaders import CLoader, eagerly
from outputs import read_saved_model, write_saved_model
from sharding import Loaded, assert_same, floats, ints, new_graph, tensors_of, v1
from tensorflow.python.framework.function import Defun
from tf1_files import placeholder, signature_of, variable, write

import graphshard as api

X, W, IDS = floats(8, 6), floats(6, 6) / 2, ints(50, 8)


def dense():
    x = placeholder()
    return {"x": x}, {"y": tf.tanh(x @ variable(W, "w"))}


def partitioned_table():
    return v1.get_variable("table", (50, 6), partitioner=v1.fixed_size_partitioner(3))


def embedding():
    ids = placeholder(shape=[None], dtype=tf.int32)
    return {"x": ids}, {"y": v1.nn.embedding_lookup(partitioned_table(), ids, "div") @ W}


@pytest.fixture(scope="module")
def hub_module(tmp_path_factory):
    """Without tags, a saver or an init op; with a second graph, and a vocabulary in assets/."""
    folder = tmp_path_factory.mktemp("hub")
    (folder / "words").write_text("ant\nbee\ncat\n")
    with new_graph(v2_flow=False), v1.Session() as session:
        x, file = placeholder(shape=[None], dtype=tf.string), tf.constant(str(folder / "words"))
        words = tf.lookup.TextFileInitializer(file, tf.string, -2, tf.int64, -1)
        ids = v1.lookup.StaticHashTable(words, 49).lookup(x)
        y = v1.nn.embedding_lookup(partitioned_table(), ids)
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder / "module"))
        signatures = {"serving_default": signature_of({"x": x}, {"y": y})}
        builder.add_meta_graph_and_variables(session, ["train"], signatures, [file])
        builder.save()
    (folder / "words").unlink()
    saved = read_saved_model(folder / "module")
    meta = saved.meta_graphs[0]
    meta.ClearField("saver_def")
    kept = [node for node in meta.graph_def.node if not node.name.startswith("save")]
    meta.graph_def.ClearField("node")
    meta.graph_def.node.extend(kept)
    saved.meta_graphs.add().CopyFrom(meta)
    saved.meta_graphs[1].meta_info_def.ClearField("tags")
    meta.ClearField("signature_def")
    write_saved_model(folder / "module", saved)
    return folder / "module"


@pytest.mark.parametrize("flags", [[], ["--tags", ""], ["--shard-weights"]])
def test_a_hub_module(graphshard, hub_module, tmp_path, flags):
    inputs = {"x": np.array([b"cat", b"dog", b"ant", b"bee", b"cat"], object)}
    graphshard("shard", hub_module, "-o", tmp_path / "out", "--mesh", 4, *flags)
    want, loaded = eagerly(hub_module, inputs, tags=[]), Loaded(tmp_path / "out")
    assert_same(want, eagerly(tmp_path / "out", inputs))
    assert_same(want, loaded(**inputs))
    assert_same(tensors_of(hub_module / "variables/variables"), loaded.save(tmp_path / "saved"))


def test_python_names_the_untagged_graph_with_an_empty_string(hub_module):
    assert api.inspect(hub_module, tags="").signatures
    assert not api.inspect(hub_module, tags="train").signatures


def test_a_graph_def_with_partitioned_variables(graphshard, tmp_path):
    model = write(tmp_path, "graph", embedding, {"x": IDS})
    assert_same(model.results[0], Loaded(model.shard(graphshard))(x=IDS))


def v1_saver():
    return v1.train.Saver(write_version=1, sharded=True)


def test_a_v1_checkpoint_in_shards_is_converted(graphshard, tmp_path):
    values = {
        "double": np.float64([1.5, -2]),
        "half": np.float16([[0.5, -3]]),
        "short": np.int16([-7, 300]),
        "long": np.int64(-(2**40)),
        "flags": np.array([True, False]),
        "complex": np.complex64([1 + 2j]),
        "text": np.array([b"", b"x" * 300], object),
    }
    config = v1.ConfigProto(device_count={"CPU": 2})
    with new_graph(), v1.Session(config=config) as session:
        inputs, outputs = embedding()
        with tf.device("/cpu:1"):
            for name, value in values.items():
                variable(value, name)
        session.run(v1.global_variables_initializer())
        want = session.run(outputs, {inputs["x"]: IDS})
        values["table"] = np.concatenate(session.run(v1.global_variables("table")))
        pattern = v1_saver().save(session, str(tmp_path / "model"))
    ends = [tmp_path / "model.meta", "--feed", "x", "--fetch", f"y={outputs['y'].name}", "--force"]
    names = pattern, tmp_path / "model", tmp_path / "model-00001-of-00002", tmp_path
    outs = [tmp_path / f"out{i}" for i in range(len(names))]
    for name, out in zip(names, outs, strict=True):
        graphshard("shard", *ends, "--checkpoint", name, "-o", out, "--mesh", 4)
        assert_same(values, tensors_of(out / "variables/variables"))
    assert_same(want, Loaded(outs[0])(x=IDS))
    assert_same(want, eagerly(outs[0], {"x": IDS}))

    (tmp_path / "model-00001-of-00002").unlink()
    done = graphshard("shard", *ends, "--checkpoint", pattern, "--dry-run", "--mesh", 4, status=1)
    assert "must have 2 file(s), but 1 are there" in done.stderr


def test_the_c_loader_finds_a_v1_checkpoint_that_old_ops_restore(graphshard, tmp_path):
    model = write(tmp_path, "meta", dense, {"x": X}, make_saver=v1_saver)
    meta = v1.MetaGraphDef.FromString(model.arguments[0].read_bytes())
    nodes = {node.name: node for node in meta.graph_def.node}
    restore = nodes["save/RestoreV2"]
    restore.op = "RestoreSlice"
    restore.attr["dt"].type = restore.attr.pop("dtypes").list.type[0]
    for name in restore.input[1:]:
        nodes[name].attr["value"].tensor.tensor_shape.ClearField("dim")
        del nodes[name].attr["_output_shapes"]
    model.arguments[0].write_bytes(meta.SerializeToString())
    out = model.shard(graphshard, "--shard-weights")
    np.testing.assert_allclose(CLoader(out, 4)(X), model.results[0]["y"].ravel(), 1e-4, 1e-5)
    graphshard("opt", *model.arguments, "-o", tmp_path / "converted")
    assert_same(model.results[0], Loaded(tmp_path / "converted")(x=X))


@pytest.mark.parametrize(
    ("version", "written"),
    [("0.12.head", "0.12"), ("unknown", ""), ("1.head", "1"), ("1.15.0-rc2", "1.15.0-rc2")],
)
def test_a_version_that_tensorflow_cannot_parse(graphshard, tmp_path, version, written):
    model = write(tmp_path, "meta", dense, {"x": X})
    meta = v1.MetaGraphDef.FromString(model.arguments[0].read_bytes())
    meta.meta_info_def.tensorflow_version = version
    model.arguments[0].write_bytes(meta.SerializeToString())
    loaded = Loaded(model.shard(graphshard))
    assert loaded.meta.meta_info_def.tensorflow_version == written
    assert_same(model.results[0], loaded(x=X))


def with_ops_renamed(path, names):
    graph = v1.GraphDef.FromString(path.read_bytes())
    for node in graph.node:
        node.op = names.get(node.op, node.op)
    path.write_bytes(graph.SerializeToString())
    return graph


CUSTOM = {"UniqueWithCounts": "MyUnique", "Atan2": "MyAngle", "Erf": "MyErf"}


def test_custom_ops_in_a_frozen_graph(graphshard, tmp_path):
    """TensorFlow's own ops stand in for them, under other names while graphshard looks."""

    def build():
        x = placeholder()
        angles = tf.atan2(tf.math.erf(x @ W), x)
        values, places, counts = tf.unique_with_counts(tf.cast(tf.reshape(angles, [-1]), tf.int64))
        doubles = tf.math.erf(tf.cast(x, tf.float64))
        return {"x": x}, {
            "y": angles @ W,
            "sum": tf.reduce_sum(counts * 2),
            "values": values,
            "places": places,
            "doubles": doubles,
        }

    model = write(tmp_path, "graph", build, {"x": X})
    with_ops_renamed(model.arguments[0], CUSTOM)
    out = model.shard(graphshard, name="out.pb")
    graph = with_ops_renamed(out, {new: old for old, new in CUSTOM.items()})
    assert [node.op for node in graph.node].count("Erf") == 2
    fetches = dict(word.split("=")[1:] for word in model.arguments[1:] if "--fetch" in word)
    with v1.Session(graph=tf.Graph(), config=v1.ConfigProto(device_count={"CPU": 4})) as session:
        tf.import_graph_def(graph, name="")
        assert_same(model.results[0], session.run(fetches, {"x:0": X}))


def test_a_custom_op_in_a_loop_needs_its_signature(graphshard, tmp_path):
    def build():
        x = placeholder()
        _, y = v1.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.math.erf(h) @ W), (0, x))
        return {"x": x}, {"y": y}

    model = write(tmp_path, "graph", build)
    with_ops_renamed(model.arguments[0], CUSTOM)
    assert "lists its custom ops" in model.shard(graphshard, status=1)


def reversal():
    backward = Defun(tf.float32, tf.float32, func_name="backward")(lambda a, slope: -3 * slope)
    return Defun(tf.float32, func_name="forward", grad_func=backward)(lambda a: a * a)


def nested_reversal():
    inner = reversal()
    return Defun(tf.float32, func_name="outer")(lambda a: tf.sin(inner(a)))


def reversal_in_a_loop():
    inner = reversal()

    def step(i, h):
        return i + 1, tf.ensure_shape(tf.tanh(inner(h)), h.shape)

    return lambda a: v1.while_loop(lambda i, _: i < 2, step, (0, a))[1]


@pytest.mark.parametrize("make", [reversal, nested_reversal, reversal_in_a_loop])
@pytest.mark.parametrize("form", ["saved_model", "graph"])
def test_a_functions_own_gradient(graphshard, tmp_path, make, form):
    def build():
        x, w = placeholder(), variable(W, "w")
        y = make()(x @ w) @ W
        return {"x": x}, {"y": y, "slope": tf.gradients(tf.reduce_sum(y * y), w)[0]}

    model = write(tmp_path, form, build, {"x": X})
    assert_same(model.results[0], Loaded(model.shard(graphshard))(x=X))
    graphshard("opt", *model.arguments, "-o", tmp_path / "pruned", "--passes", "prune")
    if form == "saved_model":
        assert_same(model.results[0], Loaded(tmp_path / "pruned")(x=X))


@pytest.mark.parametrize("flags", [[], ["--function", "serve"]])
def test_mirrored_variables_that_were_saved_expanded(graphshard, tmp_path, flags):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        layers = tf_keras.layers.BatchNormalization(), tf_keras.layers.Dense(3)
        module = tf.Module()
        module.net = tf_keras.Sequential([tf_keras.Input((6,)), *layers])
    module.net.set_weights([np.abs(floats(*w.shape)) for w in module.net.weights])
    module.serve = tf.function(
        lambda x: {"y": module.net(x)}, [tf.TensorSpec([None, 6], name="x")], autograph=False
    )
    options = tf.saved_model.SaveOptions(
        experimental_variable_policy="expand_distributed_variables"
    )
    tf.saved_model.save(module, str(tmp_path / "model"), module.serve, options)
    graphshard("shard", tmp_path / "model", "-o", tmp_path / "out", "--mesh", 4, *flags)
    assert_same({"y": module.net(X).numpy()}, Loaded(tmp_path / "out")(x=X))
