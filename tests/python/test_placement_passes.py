"""merge-variables, isolate-calls and place, held against TensorFlow."""

import random

import numpy as np
import pytest
import tensorflow as tf
from sharding import new_session, v1

CPUS = [f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in range(3)]
DEVICES = ["--devices", ",".join(CPUS)]


def plain_session(graph, soft):
    """A session on three CPUs that rewrites nothing, so that each node stays to be looked at."""
    config = v1.ConfigProto(device_count={"CPU": len(CPUS)}, allow_soft_placement=soft)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(graph, name="")
    return v1.Session(graph=imported, config=config)


def tensorflow_placement(graph, soft):
    with plain_session(graph, soft) as session:
        metadata = v1.RunMetadata()
        options = v1.RunOptions(output_partition_graphs=True)
        session.run([node.name for node in graph.node], options=options, run_metadata=metadata)
    return {node.name: node.device for part in metadata.partition_graphs for node in part.node}


def random_graph(seed):
    """Requests, colocations, resources, and calls that swap two handles."""
    rng = random.Random(seed)
    swap = tf.function(lambda a, b: (tf.identity(b), tf.identity(a)), autograph=False)
    requests = ["", "", "", "", "/cpu:1", "/device:CPU:2", "/job:localhost", CPUS[0]]
    with tf.Graph().as_default() as graph:
        values, handles = [tf.constant(1)], []
        # The call's variables are pinned: between rival requests, TensorFlow would pick by chance.
        for i in range(4):
            with tf.device(rng.choice(CPUS if i < 2 else requests)):
                handles.append(
                    tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=f"v{i}")
                )
        steps = [
            lambda: values.append(tf.constant(2)),
            lambda: values.append(tf.identity(rng.choice(values))),
            lambda: values.append(tf.raw_ops.Rank(input=rng.choice(values))),
            lambda: values.append(rng.choice(values) + rng.choice(values)),
            lambda: handles.append(tf.identity(rng.choice(handles))),
            lambda: tf.raw_ops.AssignVariableOp(
                resource=rng.choice(handles), value=rng.choice(values)
            ),
        ]
        for i in range(24):
            if i % 12 == 5:
                handles.extend(swap(rng.choice(handles[:2]), rng.choice(handles[:2])))
            with tf.device(rng.choice(requests + ["/gpu:0"] * (seed % 4 == 3))):
                rng.choice(steps)()
    result = graph.as_graph_def()
    loose = [node for node in result.node if not node.device and node.op != "PartitionedCall"]
    for node in rng.sample(loose, 2):
        other = rng.choice(result.node[:4])
        node.attr["_class"].list.s.append(f"loc:@{other.name}".encode())
    # Python's import would turn a colocation into a request before the placer sees it.
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(result, name="")
    return imported.as_graph_def()


@pytest.mark.parametrize("seed", range(24))
def test_place_agrees_with_tensorflow(rewrite, seed):
    graph, soft = random_graph(seed), seed % 2 == 1
    flags = DEVICES + ["--soft-placement"] * soft
    try:
        want = tensorflow_placement(graph, soft)
    except tf.errors.InvalidArgumentError:
        assert "cannot" in rewrite(graph, "isolate-calls,place", *flags, status=1)
        return
    placed = rewrite(graph, "isolate-calls,place", *flags)
    got = {node.name: node.device for node in placed.node}
    # TensorFlow drops constants and identities that nothing uses.
    shown = got.keys() & want.keys()
    assert shown >= {node.name for node in graph.node if node.op not in ("Const", "Identity")}
    assert {name: got[name] for name in shown} == {name: want[name] for name in shown}


def build_layers():
    """Variables on two devices, read before and after an update, and through a call."""
    swap = tf.function(lambda a, b: (tf.identity(b), tf.identity(a)), autograph=False)
    x = y = v1.placeholder(tf.float32, [2], "x")
    weights = []
    for i in range(4):
        with tf.device(CPUS[i % 2]):
            weights.append(v1.Variable([i + 1.0, -i], use_resource=True))
        y = tf.tanh(y * weights[-1])
    with tf.control_dependencies([y]):
        step = weights[0].assign_add(x, read_value=False)
    with tf.control_dependencies([step]):
        y += weights[0].read_value() * weights[2].read_value()
        handle = swap(weights[0].handle, weights[1].handle)[0]
    y += tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)
    return x, tf.identity(y, "y"), v1.global_variables_initializer()


def two_steps(session):
    return [session.run("y:0", {"x:0": [0.5, 0.25]}) for _ in range(2)]


@pytest.mark.parametrize("passes", ["merge-variables", "isolate-calls,place,merge-variables"])
def test_rewritten_graph_gives_the_same_results(rewrite, passes):
    with tf.Graph().as_default() as original:
        build_layers()
    merged = rewrite(original.as_graph_def(), passes, *DEVICES)
    assert [node.op for node in merged.node].count("_VarHandlesOp") == 2
    results = []
    for graph in original.as_graph_def(), merged:
        with new_session(len(CPUS)) as session:
            tf.import_graph_def(graph, name="")
            session.run("init")
            results.append(two_steps(session))
    np.testing.assert_array_equal(*results)


def test_a_saved_model_keeps_its_handles(graphshard, tmp_path):
    config = v1.ConfigProto(device_count={"CPU": 2})
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        x, y, init = build_layers()
        session.run(init)
        v1.saved_model.simple_save(session, str(tmp_path / "in"), {"x": x}, {"y": y})
        want = two_steps(session)
    graphshard("opt", tmp_path / "in", "-o", tmp_path / "out", "--passes", "merge-variables")
    with v1.Session(graph=tf.Graph(), config=config) as session:
        meta = v1.saved_model.load(session, ["serve"], str(tmp_path / "out"))
        ops = {node.op for node in meta.graph_def.node}
        assert "_ReadVariablesOp" in ops
        assert "_VarHandlesOp" not in ops
        np.testing.assert_array_equal(two_steps(session), want)
    for _ in range(2):  # Each load has variables of its own.
        loaded = tf.saved_model.load(str(tmp_path / "out"))
        got = [loaded.signatures["serving_default"](x=tf.constant([0.5, 0.25]))["y"] for _ in want]
        np.testing.assert_allclose(got, want, rtol=1e-6)
