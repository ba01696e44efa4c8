"""The form of a large output, on which TensorFlow's start-up depends."""

import collections

import pytest
import tensorflow as tf
from outputs import graph_of
from sharding import assert_same, export, floats, new_session, shard, v1

from examples import transformer

SIZES = transformer.Sizes(layers=3, width=16, vocabulary=32, batch=6, length=4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("transformer") / "model"
    transformer.export(SIZES, path)
    return path


def test_a_large_step_is_one_call_and_its_update_repeats_one_function(graphshard, model, tmp_path):
    sharded = shard(graphshard, model, "data=2,model=2", *transformer.layout_flags())
    original, loaded = sharded.assert_agrees(*(transformer.batch(SIZES, step) for step in range(3)))
    assert_same(original.save(tmp_path / "want"), loaded.save(tmp_path / "got"))

    graph = loaded.meta.graph_def
    # All that lies between the inputs and the loss is one call.
    nodes = {node.name: node for node in graph.node}
    signature = loaded.meta.signature_def["serving_default"]

    def operands(tensor):
        inputs = nodes[tensor.split(":")[0]].input
        return [name.split(":")[0] for name in inputs if not name.startswith("^")]

    (call,) = operands(signature.outputs["loss"].name)
    assert nodes[call].attr["f"].func.name == "graphshard_entry"
    assert {f"{name}:0" for name in operands(call)} == {x.name for x in signature.inputs.values()}
    assert not [name for name in nodes if name.startswith("sharded_serving_default")]
    ops = collections.Counter(node.op for f in graph.library.function for node in f.node_def)
    assert 0 < ops["AssignSubVariableOp"] < len(transformer.initial_weights(SIZES)) / 2

    refusal = pytest.raises(tf.errors.InvalidArgumentError, match="Cannot assign a device")
    with new_session(3) as session, refusal:
        v1.saved_model.load(session, ["serve"], str(sharded.path))


def test_an_enclosed_entry_may_ignore_an_input_and_give_one_back(graphshard, tmp_path):
    total = tf.Variable(0.0, name="total")

    def step(x, ignored, same):
        for _ in range(600):
            x = tf.sin(x)
        return total.assign_add(tf.reduce_sum(x)), same, same, tf.constant(7)

    inputs = {"x": floats(8, 3), "ignored": floats(8), "same": floats()}
    sharded = shard(graphshard, export(tmp_path / "model", step, inputs, [total]), "8")
    _, loaded = sharded.assert_agrees(inputs, inputs)
    functions = {f.signature.name: f for f in loaded.meta.graph_def.library.function}
    assert len(functions["graphshard_entry"].signature.input_arg) == 2


def test_the_local_programs_saver_does_not_grow_with_the_mesh(graphshard, model, tmp_path):
    sizes = []
    for shards in (2, 64):
        dumps = tmp_path / str(shards)
        flags = ["--dump-dir", dumps, "--layout", "l*_w1=_,model"]
        graphshard("shard", model, "-o", f"{dumps}-out", "--mesh", f"model={shards}", *flags)
        (local,) = dumps.glob("*-partition-after.gs")
        lines = local.read_text().splitlines()
        sizes.append(sum(len(line) for line in lines if "dtype=string" in line))
    assert 0 < sizes[1] < 1.02 * sizes[0]


def test_a_step_for_more_than_8_devices_is_not_one_call(graphshard, model):
    """With one inter-op thread, TensorFlow would hang as it instantiates that."""
    sharded = shard(graphshard, model, "data=3,model=4", *transformer.layout_flags(), name="many")
    assert "graphshard_entry" not in {
        f.signature.name for f in graph_of(sharded.path).library.function
    }
