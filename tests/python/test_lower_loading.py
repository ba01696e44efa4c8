"""What `graphshard lower` writes can be loaded and run, with whatever devices there are."""

import loaders
import numpy as np
import pytest
import tensorflow as tf
from lowering import lower_graph
from sharding import new_graph
from strategies import all_sum, floats, mirrored, run_on_each, tpu_strategy
from tensorflow.python.framework import function

v1 = tf.compat.v1
X = floats(4, 3)


def on_tpu(step, *inputs):
    return tf.identity(v1.tpu.rewrite(step, list(inputs))[0], "y")


@pytest.fixture
def export(graphshard, tmp_path):
    """Lowers the default graph, as a `.meta` file, to a SavedModel that gives `y`."""

    def run(*flags, status=0):
        v1.train.export_meta_graph(str(tmp_path / "in.meta"))
        out = tmp_path / "out"
        return graphshard(
            "lower", tmp_path / "in.meta", "-o", out, "--fetch", "y=y", *flags, status=status
        )

    return run


def test_variables_without_a_checkpoint_get_their_initial_values(export, tmp_path):
    with new_graph():
        w = v1.Variable(X.T, name="w", use_resource=True)
        on_tpu(lambda x: x @ w, v1.placeholder(tf.float32, X.shape, "x"))
        v1.train.Saver()
        assert "no checkpoint" in export("--feed", "x=x").stdout
    for load in (loaders.eagerly, loaders.in_session):
        np.testing.assert_allclose(load(tmp_path / "out", {"x": X})["y"], X @ X.T, 1e-5)


def test_the_iterator_and_the_table_of_a_fetch_are_started(export, tmp_path):
    with new_graph():
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], [3, 4])
        table = v1.lookup.StaticHashTable(pairs, 0)
        words = v1.data.Dataset.from_tensors(["b", "a"]).map(table.lookup)
        on_tpu(lambda x: x * 2, v1.data.make_initializable_iterator(words).get_next())
        export()
    for load in (loaders.eagerly, loaders.in_session):
        np.testing.assert_array_equal(load(tmp_path / "out", {})["y"], [8, 6])


def test_an_iterator_that_a_loader_cannot_start_is_refused(export, tmp_path):
    with new_graph():
        data = v1.data.Dataset.from_tensors(v1.placeholder(tf.int32, [], "source"))
        batch = v1.data.make_initializable_iterator(data).get_next()
        on_tpu(lambda x: x * 2, batch)
        assert "needs the placeholder 'source'" in export(status=1).stderr
        export("--feed", f"x={batch.name}")
    assert loaders.eagerly(tmp_path / "out", {"x": 4})["y"] == 8


@pytest.mark.parametrize("flags", [(), ("--fetch", "y")])
def test_a_functions_own_gradient_holds_within_another_function(graphshard, tmp_path, flags):
    with new_graph() as graph:
        flip = function.Defun(tf.float32, tf.float32, func_name="flip")(lambda x, dy: -dy)
        inner = function.Defun(tf.float32, func_name="inner", grad_func=flip)(lambda x: x * 1)
        outer = function.Defun(tf.float32, func_name="outer")(lambda x: 3 * inner(x))
        on_tpu(lambda x: tf.gradients(outer(x), x), tf.constant(2.0))
    assert lower_graph(graphshard, tmp_path, graph, *flags)("y:0") == -3


class OldGraph:
    """The default graph, with ops renamed to those that TensorFlow 1.12 wrote."""

    def __init__(self, **old_names):
        self.graph_def = v1.get_default_graph().as_graph_def()
        functions = self.graph_def.library.function
        for node in [*self.graph_def.node, *(n for f in functions for n in f.node_def)]:
            if node.op in old_names:
                node.op = old_names[node.op]
                for key in {"preserve_cardinality", "metadata", "drop_remainder"} & set(node.attr):
                    del node.attr[key]

    def as_graph_def(self):
        return self.graph_def


@pytest.mark.parametrize("make", ["make_one_shot_iterator", "make_initializable_iterator"])
def test_dropped_ops_become_their_successors(graphshard, tmp_path, make):
    with new_graph():
        batching = tf.data.experimental.map_and_batch(
            lambda x: tf.cast(x, tf.int32) + 1, 2, 1, True
        )
        batches = getattr(v1.data, make)(v1.data.Dataset.range(4).apply(batching))
        on_tpu(lambda x: x * 2, batches.get_next())
        old = OldGraph(MapAndBatchDataset="MapAndBatchDatasetV2")
        assert b"MapAndBatchDatasetV2" in old.graph_def.SerializeToString()
        lowered = lower_graph(graphshard, tmp_path, old)
        if make == "make_initializable_iterator":
            lowered(batches.initializer)
        np.testing.assert_array_equal([lowered("y:0"), lowered("y:0")], [[2, 4], [6, 8]])
        old = OldGraph(MapAndBatchDataset="PrependFromQueueAndPaddedBatchDataset")
        assert "has dropped this op" in lower_graph(graphshard, tmp_path, old, status=1)


def test_an_op_without_a_kernel_is_compiled_in_a_cluster_and_refused_outside(graphshard, tmp_path):
    with new_graph() as graph:
        on_tpu(lambda x: tf.raw_ops.Mod(x=x, y=x * 0 + 4), v1.placeholder(tf.half, [2], "x"))
        lowered = lower_graph(graphshard, tmp_path, graph)
        np.testing.assert_array_equal(lowered("y:0", {"x:0": [3, 9]}), [3, 1])
        tf.raw_ops.NcclBroadcast(input=tf.ones([2]), shape=[2])
        assert "no kernel" in lower_graph(graphshard, tmp_path, graph, status=1)


def test_namesakes_on_two_hosts_stay_apart(graphshard, tmp_path):
    with new_graph() as graph:
        handles = []
        for task in range(2):
            with tf.device(f"/job:worker/task:{task}/device:CPU:0"):
                handles.append(tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="v"))
        fills = [tf.raw_ops.AssignVariableOp(resource=h, value=i) for i, h in enumerate(handles)]
        reads = [tf.raw_ops.ReadVariableOp(resource=h, dtype=tf.int32) for h in handles]
    lowered = lower_graph(graphshard, tmp_path, graph)
    lowered(fills)
    assert lowered(reads) == [0, 1]


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """A step that changes one variable alike and another differently, and its first results."""
    folder = tmp_path_factory.mktemp("training")
    with tf.Graph().as_default():
        s = tpu_strategy(4)
        w, own = mirrored(s, np.ones(128, "f4"), name="w"), mirrored(s, 0.0, name="own")

        def step(row):
            return tf.reduce_mean(w.assign_add(all_sum(tf.fill([128], row[0])))) + own.assign_add(
                row[1]
            )

        tf.stack(
            run_on_each(s, step, tf.unstack(v1.placeholder(tf.float32, X.shape, "x"))), name="y"
        )
        v1.variables_initializer([*w.values, *own.values], "start")
        v1.train.export_meta_graph(str(folder / "in.meta"), collection_list=["none"])
    return folder / "in.meta", [1 + k * (X[:, 0].sum() + X[:, 1]) for k in (1, 2)]


SIXTEEN = "--devices", ",".join(f"/device:CPU:{i}" for i in range(12, 16))
TARGETS = [SIXTEEN, (*SIXTEEN, "--shard-update"), ("--devices", "gpu")]


@pytest.mark.parametrize("flags", TARGETS)
def test_soft_placement_on_too_few_devices_changes_no_result(graphshard, tmp_path, training, flags):
    source, want = training
    out = tmp_path / "out"
    graphshard("lower", source, "-o", out, "--feed", "x=x", "--fetch", "y=y", *flags)
    loaded = tf.saved_model.load(str(out))
    session = loaders.session_with(1)
    meta = v1.saved_model.load(session, ["serve"], str(out))
    for call in (
        lambda x: loaded.signatures["serving_default"](x=tf.constant(x))["y"],
        lambda x: loaders.call_signature(session, meta, {"x": x})["y"],
        loaders.CLoader(out, 1),
    ):
        np.testing.assert_allclose([call(X), call(X)], want, 1e-5)


@pytest.mark.parametrize("name", ["out", "out.meta", "out.pb"])
@pytest.mark.parametrize(("flags", "need"), [((), "4-CPU"), (("--devices", "gpu"), "4-GPU")])
def test_without_soft_placement_the_error_says_what_is_needed(
    graphshard, tmp_path, training, name, flags, need
):
    source, want = training
    out = tmp_path / name
    graphshard("lower", source, "-o", out, *flags)

    def run(soft):
        with loaders.session_with(1, soft) as session:
            if name == "out":
                v1.saved_model.load(session, ["serve"], str(out))
            elif name == "out.meta":
                v1.train.import_meta_graph(str(out))
            else:
                tf.import_graph_def(v1.GraphDef.FromString(out.read_bytes()), name="")
            session.run("start")
            return [session.run("y:0", {"x:0": X}) for _ in want]

    np.testing.assert_allclose(run(soft=True), want, 1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"needs-{need}-devices"):
        run(soft=False)


def test_gathers_for_gpus_clamp_their_indices(graphshard, tmp_path):
    with tf.Graph().as_default() as graph:
        s = tpu_strategy()
        table = mirrored(s, X)

        def step(ids):
            pairs = tf.stack([ids, ids], 1)
            return tf.gather(table, ids), tf.gather(X, ids, axis=-1), tf.gather_nd(X, pairs)

        results = run_on_each(s, step, [[-2, 1, 9]] * 2)[1]
    (tmp_path / "in.pb").write_bytes(graph.as_graph_def().SerializeToString())
    graphshard("lower", tmp_path / "in.pb", "-o", tmp_path / "out.pb", "--devices", "gpu")
    with loaders.session_with(1) as session:
        tf.import_graph_def(v1.GraphDef.FromString((tmp_path / "out.pb").read_bytes()), name="")
        session.run([copy.initializer.name for copy in table.values])
        got = session.run([result.name for result in results])
    for ours, want in zip(got, (X[[0, 1, 3]], X, X[[0, 1, 3], [0, 1, 2]]), strict=True):
        np.testing.assert_array_equal(ours, want)
