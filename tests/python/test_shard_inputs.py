"""The ways of naming a model's entry points and layouts, and the mistakes in them."""

import numpy as np
import pytest
import tensorflow as tf
from sharding import Loaded, assert_same, export, floats, layouts, shard, v1

ENDS = ["--feed", "x", "--fetch", "loss", "--target", "train"]


@pytest.fixture
def trainer(tmp_path):
    """A TF1 training graph as a `.meta` file, a `.pb` file and a checkpoint."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        w = v1.Variable(np.ones((3, 4), "f4"), name="w", use_resource=False)
        with tf.device("/job:gone/device:GPU:3"):
            hidden = tf.tanh(x @ w, "hidden")
        loss = tf.reduce_mean(hidden, name="loss")
        v1.train.GradientDescentOptimizer(0.5).minimize(loss, name="train")
        (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
        v1.train.export_meta_graph(
            str(tmp_path / "graph.meta"), saver_def=v1.train.Saver().saver_def
        )
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "checkpoint"),
        tensor_names=["w"],
        shape_and_slices=[""],
        tensors=[np.full((3, 4), 0.25, "f4")],
    )
    return tmp_path


@pytest.mark.parametrize("file", ["graph.meta", "graph.pb"])
@pytest.mark.parametrize("weight", [0.25, 1.0], ids=["checkpoint", "initialiser"])
def test_fetching_the_loss_alone_does_not_train(graphshard, trainer, file, weight):
    source = ["--checkpoint", trainer / "checkpoint"] if weight == 0.25 else []
    sharded = shard(
        graphshard, trainer / file, "data=2,model=2", *source, *ENDS, *layouts("w=_,model")
    )
    session, x = Loaded(sharded.path).session, floats(5, 3)
    before = np.tanh(x.sum(1) * weight).mean()
    for fetches in (["loss:0"], ["loss:0", "train"]):
        assert session.run(fetches, {"x:0": x})[0] == pytest.approx(before, abs=1e-5)
    assert session.run("loss:0", {"x:0": x}) < before - 1e-4


def test_a_meta_graph_comes_out_with_its_saver(graphshard, trainer):
    graphshard("shard", trainer / "graph.meta", "-o", trainer / "out.meta", "--mesh", "4", *ENDS)
    with v1.Session(graph=tf.Graph(), config=v1.ConfigProto(device_count={"CPU": 4})) as session:
        v1.train.import_meta_graph(str(trainer / "out.meta")).restore(
            session, str(trainer / "checkpoint")
        )
        assert session.run("loss:0", {"x:0": np.ones((2, 3))}) == pytest.approx(np.tanh(0.75))


def test_an_inner_tensor_may_be_fed(graphshard, trainer):
    sharded = shard(
        graphshard, trainer / "graph.pb", "4", "--feed", "h=hidden", "--fetch", "y=loss"
    )
    assert sharded.exchanges("all-reduce") == 1
    h = floats(6, 4)
    assert_same({"y": h.mean()}, Loaded(sharded.path)(h=h))


def test_signatures_and_saved_functions_are_picked(graphshard, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(2.0)
    spec = [tf.TensorSpec([None], name="x")]
    module.scale = tf.function(lambda x: {"y": x * module.w}, input_signature=spec)
    module.shift = tf.function(lambda x: {"y": x + module.w}, input_signature=spec)
    tf.saved_model.save(module, str(tmp_path / "model"), {"a": module.scale, "b": module.shift})
    x = floats(5)
    picked = Loaded(shard(graphshard, tmp_path / "model", "2", "--signature", "b").path)
    assert "a" not in picked.meta.signature_def
    assert_same({"y": x + 2}, picked("b", x=x))
    made = shard(graphshard, tmp_path / "model", "2", "--function", "scale", name="function")
    assert_same({"y": x * 2}, Loaded(made.path)(x=x))


def test_an_input_of_unknown_rank_is_split_once_pinned(graphshard, tmp_path):
    model = export(tmp_path / "model", lambda x: tf.reduce_sum(x, 0), {"x": tf.TensorSpec(None)})
    unpinned = shard(graphshard, model, "4")
    assert unpinned.exchanges() == 0
    assert any("--input-shape" in note for note in unpinned.summary["notes"])
    pinned = shard(graphshard, model, "4", "--input-shape", "x=?,3", name="pinned")
    assert pinned.exchanges("all-reduce") == 1
    for sharded in (unpinned, pinned):
        sharded.assert_agrees({"x": floats(6, 3)})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_layouts_file_reads_alike_however_it_was_saved(graphshard, trainer, encoding):
    text = (
        "graphshard layouts 1\r\n# Columns.\r\n\r\nw = model\r\n w = _, model  # The last wins.\r\n"
    )
    (trainer / "layouts.txt").write_bytes(text.encode(encoding))
    sharded = shard(
        graphshard, trainer / "graph.pb", "model=2", *ENDS, "--layouts", trainer / "layouts.txt"
    )
    assert sharded.layout_of("w") == "_,model"


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--mesh", "data=0"], 2, "the mesh axis 'data' has size 0"),
        (["--mesh", "a=2,a=2"], 2, "names 'a' twice"),
        (["--mesh", "2", "--devices", "/cpu:0"], 2, "has 2 devices, but --devices names 1"),
        (["--mesh", "2", *layouts("w=modle")], 2, "the axis 'modle'"),
        (
            ["--mesh", "2", *layouts("w=_,_,data")],
            1,
            "dimension 2 of 'w', which has the shape [3,4]",
        ),
        (["--mesh", "2", *layouts("ww=data")], 1, "did you mean 'w'"),
        (["--mesh", "2", *layouts("hiden:0=data")], 1, "did you mean 'hidden:0'"),
        (["--mesh", "2", "--input-shape", "x=8,4"], 1, "[?,3], which cannot be [8,4]"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_output(graphshard, trainer, flags, status, message):
    done = graphshard(
        "shard", trainer / "graph.pb", "-o", trainer / "out", *ENDS, *flags, status=status
    )
    assert message in done.stderr
    assert not (trainer / "out").exists()


def test_an_unknown_op_matters_only_where_it_is_needed(graphshard, tmp_path):
    graph = tmp_path / "graph.gs"
    graph.write_text(
        "x = Placeholder() dtype=float32 shape=shape[4]\nodd = Mystery(x)\ny = Neg(x)\n"
    )
    assert shard(graphshard, graph, "2", "--feed", "x", "--fetch", "y").exchanges() == 1
    command = ["shard", graph, "-o", tmp_path / "no", "--mesh", "2"]
    needed = shard(graphshard, graph, "2", "--feed", "x", "--fetch", "odd", name="odd")
    assert needed.whole_ops() == ["Mystery"]
    done = graphshard(*command, "--fetch", "y", status=1)
    assert "'x' (Placeholder): it is needed, but nothing feeds it" in done.stderr
