"""Loops, branches, collections and calls stay sharded."""

import pytest
import tensorflow as tf
from sharding import export, export_v1, floats, layouts, shard, v1, with_gradients

from graphshard.devices import all_nodes

ROWS = tf.TensorSpec([None, 4])


def repeat(count, body, start):
    return tf.while_loop(lambda i, _: i < count, lambda i, h: (i + 1, body(h)), (0, start))[1]


def nested_loops(x, w):
    return repeat(2, lambda h: repeat(3, lambda g: tf.tanh(g @ w), h) + x, x)


def branch_in_loop(x, w):
    def body(h):
        return tf.cond(tf.reduce_sum(h) > 0, lambda: -tf.abs(h @ w), lambda: tf.exp(h * 0.1))

    return repeat(3, body, x)


def loop_in_branch(x, w):
    def centre(h):
        return tf.tanh((h - tf.reduce_mean(h, 0)) @ w)

    return tf.cond(tf.shape(x)[0] > 3, lambda: repeat(2, centre, x), lambda: x @ w)


def three_ways(x, w):
    branches = [lambda: x @ w, lambda: x * tf.reduce_max(x), lambda: tf.cos(x + w[0])]
    return tf.switch_case(tf.shape(x)[0] - 2, branches)


def scan_over_columns(x, w):
    steps = tf.scan(lambda h, column: tf.tanh(h @ w + column[:, None]), tf.transpose(x), x)
    return tf.transpose(steps, [1, 0, 2])


@pytest.mark.parametrize(
    "function", [nested_loops, branch_in_loop, loop_in_branch, three_ways, scan_over_columns]
)
def test_control_flow_and_its_gradient(graphshard, tmp_path, function):
    specs = {"x": ROWS, "w": tf.TensorSpec([4, 4])}
    model = export(tmp_path / "model", with_gradients(function), specs)
    sharded = shard(graphshard, model, "data=3,model=2", *layouts("w=_,model"))
    assert sharded.exchanges("all-reduce", "data") and sharded.exchanges(axis="model")
    assert not {"MatMul", "Tanh", "TanhGrad", "Mul"} & set(sharded.whole_ops())
    sharded.assert_agrees(*({"x": floats(rows, 4), "w": floats(4, 4)} for rows in (7, 2, 3)))


@pytest.mark.parametrize("function", [nested_loops, branch_in_loop, scan_over_columns])
def test_the_same_in_tf1(graphshard, tmp_path, function):
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        w = v1.Variable(floats(4, 4), name="w", use_resource=False)
        y = function(x, w)
        return {"x": x}, {"y": y, "gradient": tf.gradients(tf.reduce_sum(tf.sin(y)), w)[0]}

    sharded = shard(graphshard, export_v1(tmp_path / "model", build), "3")
    assert sharded.exchanges("all-reduce")
    assert not {"MatMul", "Tanh", "TanhGrad"} & set(sharded.whole_ops())
    sharded.assert_agrees({"x": floats(7, 4)}, {"x": floats(2, 4)})


def test_a_gradient_is_summed_over_devices_after_its_loop(graphshard, tmp_path):
    function = with_gradients(lambda x, w: repeat(5, lambda h: tf.tanh(h @ w), x))
    inputs = {"x": floats(8, 4), "w": floats(4, 4)}
    sharded = shard(graphshard, export(tmp_path / "model", function, inputs), "4", *layouts("w=_"))
    assert sharded.exchanges("all-reduce") == 1
    _, loaded = sharded.assert_agrees(inputs)
    # A loop with an exchange would stand at the top level, for all devices.
    graph = loaded.meta.graph_def
    assert "While" in {node.op for node in all_nodes(graph)} - {node.op for node in graph.node}


def test_a_value_that_grows_in_a_loop(graphshard, tmp_path):
    def function(x):
        grown = tf.while_loop(
            lambda h: tf.shape(h)[0] < 20,
            lambda h: (tf.concat([h, h + tf.reduce_mean(h)], 0),),
            (x,),
            shape_invariants=(tf.TensorShape([None, 4]),),
        )[0]
        return grown, tf.shape(grown), tf.reduce_mean(grown, 0)

    inputs = {"x": floats(6, 4)}
    sharded = shard(graphshard, export(tmp_path / "model", function, inputs), "4")
    assert sharded.exchanges("all-reduce")
    sharded.assert_agrees(inputs)


def test_variables_change_in_order_within_loops_and_branches(graphshard, tmp_path):
    total, count = tf.Variable(floats(4), name="total"), tf.Variable(0)

    def body(h):
        total.assign_add(tf.reduce_sum(h, 0))
        tf.cond(total[0] > 0, lambda: count.assign_add(1), lambda: count.assign_add(10))
        return tf.tanh(h * total)

    def function(x):
        return repeat(3, body, x), total.read_value(), count.read_value()

    model = export(tmp_path / "model", function, {"x": ROWS}, [total, count])
    sharded = shard(graphshard, model, "data=2,model=3", *layouts("total=model"))
    sharded.assert_agrees(*({"x": floats(5, 4)} for _ in range(3)))


def doubling_calls(depth):
    """Function k calls function k - 1 twice."""
    text = "function f0(x: float32, w: float32) {\n p = MatMul(x, w)\n"
    text += " y = Tanh(p)\n return r: float32 = y\n}\n"
    for k in range(1, depth + 1):
        call = f"f=@f{k - 1} Tout=[float32]"
        text += f"function f{k}(x: float32, w: float32) {{\n a = PartitionedCall(x, w) {call}\n"
        text += f" b = PartitionedCall(a, w) {call}\n return r: float32 = b\n}}\n"
    text += "x = Placeholder() dtype=float32 shape=shape[?,4]\n"
    text += "w = Placeholder() dtype=float32 shape=shape[4,4]\n"
    return text + f"y = PartitionedCall(x, w) f=@f{depth} Tout=[float32]\n"


def test_cost_is_not_exponential_in_call_depth(graphshard, tmp_path):
    (tmp_path / "deep.gs").write_text(doubling_calls(60))
    ends = ["--feed", "x", "--feed", "w", "--fetch", "y"]
    sharded = shard(graphshard, tmp_path / "deep.gs", "4", *ends, *layouts("w=_"))
    assert sharded.whole_ops() == []
    assert sharded.exchanges() == sharded.exchanges("all-gather") == 1
    assert (sharded.path / "saved_model.pb").stat().st_size < 100_000


def test_a_loop_of_which_only_the_shape_is_used(graphshard, tmp_path):
    def function(x):
        y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.tanh(y) * y), (0, x))[1]
        return x + tf.cast(tf.size(y), tf.float32)

    model = export(tmp_path / "model", function, {"x": floats(8, 3)})
    shard(graphshard, model, 4).assert_agrees({"x": floats(8, 3)})


def test_a_layout_names_the_result_of_a_tf1_conditional(graphshard, tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [8, 4])
        return {"x": x}, {"y": tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: x - 1) + 1}

    model = export_v1(tmp_path / "model", build)
    sharded = shard(graphshard, model, "a=4", "--layout", "cond/Merge:0=_,a")
    sharded.assert_agrees({"x": floats(8, 4)})
