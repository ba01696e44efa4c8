"""Fused ops, batchers and inputs of unknown rank are split; what is not, the summary explains."""

import json

import pytest
import tensorflow as tf
from sharding import assert_same, export, floats, layouts, new_session, shard, v1
from tensorflow.dtensor.python import gen_dtensor_ops

IMAGES, KERNEL, CHANNELS = (
    floats(4, 6, 6, 3),
    floats(3, 3, 3, 2),
    [abs(floats(2)) for _ in range(4)],
)


def convolved():
    return tf.nn.conv2d(IMAGES, KERNEL, 2, "SAME")


def gelu_of_product(approximate):
    return tf.nn.gelu(IMAGES[:, 0, 0] @ KERNEL[0, 0] + CHANNELS[0], approximate)


WINDOW = {"strides": [1, 2, 2, 1], "padding": "SAME"}
# An op, its inputs, its attrs, and what it stands for.
FUSED = [
    (
        "_FusedMatMul",
        [IMAGES[:, 0, 0], KERNEL[0, 0].T, CHANNELS[0]],
        {"fused_ops": ["BiasAdd", "GeluExact"], "transpose_b": True},
        lambda: gelu_of_product(False),
    ),
    (
        "_FusedMatMul",
        [IMAGES[:, 0, 0], KERNEL[0, 0], CHANNELS[0]],
        {"fused_ops": ["BiasAdd", "GeluApproximate"]},
        lambda: gelu_of_product(True),
    ),
    (
        "_FusedConv2D",
        [IMAGES, KERNEL, CHANNELS[0]],
        {"fused_ops": ["BiasAdd", "LeakyRelu"], "leakyrelu_alpha": 0.3, **WINDOW},
        lambda: tf.nn.leaky_relu(convolved() + CHANNELS[0], 0.3),
    ),
    (
        "_FusedConv2D",
        [IMAGES, KERNEL, *CHANNELS],
        {"fused_ops": ["FusedBatchNorm", "Relu6"], "epsilon": 0.25, **WINDOW},
        lambda: tf.nn.relu6(
            tf.nn.batch_normalization(convolved(), *CHANNELS[2:], *CHANNELS[1::-1], 0.25)
        ),
    ),
    (
        "_FusedDepthwiseConv2dNative",
        [IMAGES, KERNEL[..., :1], KERNEL[0, 0, :, 1]],
        {"fused_ops": ["BiasAdd", "Elu"], **WINDOW},
        lambda: tf.nn.elu(
            tf.nn.depthwise_conv2d(IMAGES, KERNEL[..., :1], **WINDOW) + KERNEL[0, 0, :, 1]
        ),
    ),
]


def attr_value(value):
    if isinstance(value, list):
        items = {"s": map(str.encode, value)} if isinstance(value[0], str) else {"i": value}
        return v1.AttrValue(list=items)
    field = {bool: "b", int: "i", float: "f", str: "s"}[type(value)]
    return v1.AttrValue(**{field: value.encode() if field == "s" else value})


@pytest.mark.parametrize(("op", "inputs", "attrs", "meaning"), FUSED, ids=[row[0] for row in FUSED])
def test_a_fused_op_is_split(graphshard, tmp_path, op, inputs, attrs, meaning):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, inputs[0].shape, "x")
        names = [x.name, *(tf.constant(value).name for value in inputs[1:])]
    graph_def = graph.as_graph_def()
    node = graph_def.node.add(
        name="y", op=op, input=names, attr={k: attr_value(v) for k, v in attrs.items()}
    )
    node.attr["T"].type = tf.float32.as_datatype_enum
    node.attr["num_args"].i = len(inputs) - 2
    if op == "_FusedConv2D":
        node.attr["TArgs"].list.type[:] = [node.attr["T"].type] * (len(inputs) - 2)
    (tmp_path / "in.pb").write_bytes(graph_def.SerializeToString())
    sharded = shard(
        graphshard, tmp_path / "in.pb", "2", "--feed", "x", "--fetch", "y", name="out.pb"
    )
    assert sharded.whole_ops() == [] and not sharded.summary["unsplit"]
    with new_session() as session:
        tf.import_graph_def(v1.GraphDef.FromString(sharded.path.read_bytes()), name="")
        got = session.run("y:0", {"x:0": inputs[0]})
    assert_same({"y": meaning().numpy()}, {"y": got})


def test_a_batchers_body_is_split(graphshard, tmp_path):
    w = tf.Variable(floats(4, 6), name="w")
    batched = tf.nondifferentiable_batch_function(1, 16, 100, autograph=False)(
        lambda x: tf.tanh(x @ w)
    )
    model = export(tmp_path / "model", lambda x: batched(x), {"x": tf.TensorSpec([None, 4])}, w)
    sharded = shard(graphshard, model, "data=2,model=2", *layouts("w=_,model"))
    assert sharded.whole_ops() == [] and "no longer joined" in str(sharded.summary["notes"])
    sharded.assert_agrees({"x": floats(5, 4)})


def test_an_input_of_unknown_rank_is_split_once_its_batch_is_known(graphshard, tmp_path):
    w = tf.Variable(floats(4, 6), name="w")
    model = export(
        tmp_path / "model", lambda x: tf.reshape(x, [-1, 4]) @ w, {"x": tf.TensorSpec(None)}, w
    )
    sharded = shard(graphshard, model, "2")
    assert not sharded.summary["unsplit"]
    sharded.assert_agrees({"x": floats(5, 4)}, {"x": floats(3, 2, 2)})


def first_line(graphshard, model, *flags):
    return graphshard("shard", model, "--dry-run", *flags).stdout.partition("\n")[0]


def test_the_first_line_says_when_and_why_little_is_split(graphshard, tmp_path):
    w = tf.Variable(floats(4, 4), name="w")
    plain = export(tmp_path / "plain", lambda x: x @ w, {"x": floats(8, 4)}, w)
    assert "but" not in first_line(graphshard, plain, "--mesh", "2")
    assert "but nothing is split: no axis is called 'data'" in first_line(
        graphshard, plain, "--mesh", "model=2"
    )
    single = export(tmp_path / "single", lambda x: x @ w, {"x": floats(1, 4)}, w)
    assert "but nothing is split: the work has no batch" in first_line(
        graphshard, single, "--mesh", "2"
    )
    text = tmp_path / "jax.gs"
    text.write_text(
        "x = Placeholder dtype=float32 shape=shape[8,4]\ny = Tanh(x)\n"
        'z = XlaCallModule(y) Tin=[float32] Tout=[float32] Sout=[shape[8,4]] version=9 module=""\n'
    )
    line = first_line(graphshard, text, "--mesh", "2", "--feed", "x", "--fetch", "z")
    assert "little of the work is split: the model is inside the XlaCallModule 'z'" in line


def test_an_op_that_gathers_has_a_cause_and_a_remedy(graphshard, tmp_path):
    w = tf.Variable(floats(4, 4), name="w")
    model = export(tmp_path / "model", lambda x: tf.linalg.inv(x @ w), {"x": floats(8, 4, 4)}, w)
    flags = ["shard", model, "--dry-run", "--mesh", "model=2", *layouts("w=_,model")]
    (op,) = json.loads(graphshard(*flags, "--json").stdout)["whole_ops"]
    assert (
        op["cause"]
        == "dimension 2 of its input 0 is split along 'model', by the layout 'w=_,model'"
    )
    assert op["remedy"] == "have the layouts split dimension 0 of that input instead"
    assert f"Cause: {op['cause']}. Remedy: {op['remedy']}." in graphshard(*flags).stdout


def test_a_pattern_passes_over_slots_of_another_rank_but_not_over_weights(graphshard, tmp_path):
    w, bias = (
        tf.Variable(floats(4, 6), name="dense/kernel"),
        tf.Variable(floats(6), name="dense/bias"),
    )
    rows = tf.Variable(tf.ones(4), name="dense/kernel/rows")

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(x @ w + bias))
        gradient = tape.gradient(loss, w)
        w.assign_sub(0.1 * gradient / rows.assign_add(tf.reduce_mean(gradient**2, 1))[:, None])
        return loss

    x = floats(3, 4)
    model = export(tmp_path / "model", step, {"x": x}, [w, bias, rows])
    shard(graphshard, model, "model=2", *layouts("dense/kernel*=_,model")).assert_agrees(
        {"x": x}, {"x": x}
    )
    flags = ["--dry-run", "--mesh", "model=2", *layouts("dense/*=_,model")]
    assert (
        "splits dimension 1 of 'dense/bias'" in graphshard("shard", model, *flags, status=1).stderr
    )


def test_relayout_like_follows_a_layout_from_a_flag(graphshard, tmp_path):
    def function(x, like):
        return tf.reduce_sum(tf.sin(gen_dtensor_ops.relayout_like(x, like)))

    x = floats(4, 6)
    model = export(tmp_path / "model", function, {"x": x, "like": x})
    sharded = shard(graphshard, model, "model=2", *layouts("x=_", "like=_,model"))
    assert sharded.exchanges() == sharded.exchanges("all-reduce") == 1
    call = tf.saved_model.load(str(sharded.path)).signatures["serving_default"]
    assert_same(
        {"y0": tf.reduce_sum(tf.sin(x)).numpy()}, call(x=tf.constant(x), like=tf.constant(x))
    )
