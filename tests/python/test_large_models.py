"""Initialising, restoring, saving and freeing variables, and constants too large for a graph."""

import numpy as np
import pytest
import tensorflow as tf
from outputs import FULL_TRACE, largest_tensor, put_on_local_cpus
from sharding import (
    Loaded,
    assert_same,
    export,
    export_v1,
    layouts,
    new_session,
    shard,
    tensors_of,
    v1,
)

from examples.local_cluster import write_cluster


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Large enough to be read in batches, and once for each process."""
    module = tf.Module()
    module.rows = tf.Variable(tf.random.uniform([4099, 4096]), name="rows")
    module.columns = tf.Variable(tf.random.uniform([4096, 4099]), name="columns")
    module.half = tf.Variable(tf.random.uniform([9, 7], dtype=tf.float16), name="half")
    module.whole = tf.Variable([1, 2, 3], name="whole")
    variables = {v.name[:-2]: v for v in module.variables}

    def double():
        return {name: v.assign(2 * v)[-1] for name, v in variables.items()}

    path = tmp_path_factory.mktemp("tables")
    tf.saved_model.save(module, path, tf.function(double, autograph=False).get_concrete_function())
    return path


@pytest.mark.parametrize("hosts", [0, 2])
def test_admin_signatures_save_and_free(graphshard, tables, tmp_path, hosts):
    flags = ["--mesh", "a=2,b=2", "--admin-signatures"]
    flags += layouts("rows=a+b", "columns=b,a", "half=_,a")
    if hosts:
        flags += ["--cluster", write_cluster(tmp_path / "cluster.json", hosts)]
    graphshard("shard", tables, "-o", tmp_path / "out", *flags)
    put_on_local_cpus(tmp_path / "out")
    model = tf.saved_model.load(str(tmp_path / "out"))
    model.signatures["serving_default"]()
    model.signatures["graphshard_save"](prefix=tf.constant(str(tmp_path / "saved")))

    before, after = tensors_of(tables / "variables/variables"), tensors_of(tmp_path / "saved")
    assert before.pop("_CHECKPOINTABLE_OBJECT_GRAPH") == after.pop("_CHECKPOINTABLE_OBJECT_GRAPH")
    assert before.keys() == after.keys()
    assert all(np.array_equal(after[key], 2 * value) for key, value in before.items())

    model.signatures["graphshard_free"]()
    with pytest.raises(tf.errors.FailedPreconditionError, match="uninitialized"):
        model.signatures["serving_default"]()


def test_admin_signatures_are_off_by_default(graphshard, tables, tmp_path):
    graphshard("shard", tables, "-o", tmp_path / "out", "--mesh", 2)
    assert b"graphshard_save" not in (tmp_path / "out/saved_model.pb").read_bytes()
    assert b"graphshard_free" not in (tmp_path / "out/saved_model.pb").read_bytes()


@pytest.mark.parametrize("layout", ["model", "_,model"])
def test_initialisers_draw_only_their_share(graphshard, tmp_path, layout):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        initial = tf.random.truncated_normal([1001, 803], stddev=0.1, seed=3)
        variable = v1.get_variable("w", initializer=initial, use_resource=True)
        tf.identity(variable, "value")
        (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
        session.run(variable.initializer)
        want = session.run(variable)
    flags = ["--mesh", "model=4", "--layout", f"w={layout}", "--fetch", "value:0"]
    graphshard("shard", tmp_path / "graph.pb", "-o", tmp_path / "out", *flags)
    with new_session(4) as session:
        meta = v1.saved_model.load(session, ["serve"], str(tmp_path / "out"))
        np.testing.assert_array_equal(session.run("value:0"), want)
        init, trace = meta.signature_def["__saved_model_init_op"], v1.RunMetadata()
        session.run(init.outputs["__saved_model_init_op"].name, None, FULL_TRACE, trace)
    assert want.size / 4 <= largest_tensor(trace) < want.size / 3


def counters(path, saver):
    """A model that adds to its variables in each call."""

    def count(x, variables):
        return sum(tf.reduce_sum(v.assign_add(x)) for v in variables)

    def build():
        x = v1.placeholder(tf.float32, [4])
        with tf.device("/cpu:1"):
            others = [v1.get_variable(name, [4], use_resource=True) for name in "ab"]
        own = [v1.get_variable(name, [4], use_resource=True) for name in "cd"]
        return {"x": x}, {"y0": count(x, own + others)}

    if saver == "tf1":
        return export_v1(path, build)
    variables = [tf.Variable(tf.range(4.0), name=name) for name in "abcd"]
    return export(path, lambda x: count(x, variables), {"x": tf.zeros(4)}, variables)


@pytest.mark.parametrize(
    ("saver", "rules"), [("tf2", []), ("tf2", ["[abcd]=model"]), ("tf1", ["[ac]=model"])]
)
def test_a_save_that_stops_among_its_renames_leaves_the_last_checkpoint_whole(
    graphshard, tmp_path, saver, rules
):
    original = counters(tmp_path / "model", saver)
    model = Loaded(shard(graphshard, original, "model=2,spare=2", *layouts(*rules)).path)
    prefix, x = tmp_path / "last", np.ones(4, "f4")

    def data_files():
        return set(prefix.parent.glob("last.data-*"))

    first = model.save(prefix)
    next_files = data_files()
    model(x=x)
    last = model.save(prefix)
    assert last.keys() == first.keys()
    assert data_files() > next_files
    model(x=x)
    for file in next_files:
        # No file can be renamed to this, so the save stops there.
        file.unlink()
        file.mkdir()
        with pytest.raises(tf.errors.FailedPreconditionError, match="Is a directory"):
            model.save(prefix)
        file.rmdir()
        file.touch()
        assert_same(last, tensors_of(prefix))

    model.save(prefix)
    restored = Loaded(original)
    restored.restore(prefix)
    assert_same(restored(x=x), model(x=x))


def test_saving_over_a_checkpoint_leaves_the_model_made_from_it_whole(graphshard, tmp_path):
    original, x = counters(tmp_path / "model", "tf2"), np.ones(4, "f4")
    model = Loaded(shard(graphshard, original, "model=2", *layouts("a=model")).path)
    model.save(tmp_path / "last")
    resumed = shard(graphshard, original, "model=4", "--checkpoint", tmp_path / "last", name="b")
    want = model(x=x)
    model.save(tmp_path / "last")
    assert_same(want, Loaded(resumed.path)(x=x))


def test_constants_that_would_pass_2_gib_move_into_a_checkpoint(graphshard, tmp_path):
    table = np.arange(2**23, dtype="f4").reshape(-1, 8)
    words = np.array([b"word %d" % i for i in range(10_001)], object)
    with tf.Graph().as_default(), v1.Session() as session:
        ids = v1.placeholder(tf.int32, [None])
        rows = tf.gather(tf.constant(table, name="table"), ids)
        rows += v1.get_variable("offset", initializer=0.5)
        word = tf.gather(tf.constant(words), ids)
        session.run(v1.global_variables_initializer())
        signatures = {
            f"times{k}": v1.saved_model.predict_signature_def(
                {"ids": ids}, {"y": rows * k, "word": word}
            )
            for k in range(65)
        }
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    out, ids = shard(graphshard, tmp_path / "model", 2).path, [7, 0, 99]
    assert (out / "saved_model.pb").stat().st_size < table.nbytes / 10
    assert np.array_equal(tensors_of(out / "assets/graphshard_constants_0")["table"], table)

    want = {"y": 2 * (table[ids] + 0.5), "word": words[ids]}
    got = tf.saved_model.load(str(out)).signatures["times2"](ids=tf.constant(ids))
    assert_same(want, {key: y.numpy() for key, y in got.items()})
    model = Loaded(out)
    model.restore(tmp_path / "model/variables/variables")
    assert_same(want, model("times2", ids=ids))
    assert model.save(tmp_path / "saved").keys() == {"offset"}
