"""Loading runs the initialisers that the signatures need, and no others."""

import numpy as np
import pytest
import tensorflow as tf
from loaders import eagerly
from outputs import read_saved_model, write_saved_model
from sharding import Loaded, assert_same, floats, new_graph, shard, v1
from tf1_files import FORMS, placeholder, signature_of, variable, write

X, W = floats(8, 6), floats(6, 6)
WORDS = np.array([b"ant", b"bee", b"cat", b"dog"] * 2, object)
LOCAL = {"collections": [v1.GraphKeys.LOCAL_VARIABLES], "trainable": False}


def assert_agrees(graphshard, model, *calls):
    out = model.shard(graphshard)
    loaded = Loaded(out)
    for inputs, want in zip(calls, model.results, strict=True):
        assert_same(want, loaded(**inputs))
    assert_same(model.results[0], eagerly(out, calls[0]))


def table_of(keys, values):
    return v1.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), 0)


def table_from(path):
    return v1.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(path), tf.string, -2, tf.int64, -1), 0
    )


@pytest.mark.parametrize("form", FORMS)
def test_only_the_tables_in_use_are_filled(graphshard, tmp_path, form):
    (tmp_path / "words").write_text("dog\nbee\n")

    def build():
        table_from(tmp_path / "left-behind")
        table_of(placeholder("keys", [2], tf.string), [1, 2])
        tables = table_from(tmp_path / "words"), table_of(["ant", "cat"], [3, 4])
        x = placeholder(shape=[None], dtype=tf.string)
        outputs = {f"y{i}": tf.gather(W, table.lookup(x)) for i, table in enumerate(tables)}
        return {"x": x}, outputs, [table.initializer for table in tables]

    assert_agrees(graphshard, write(tmp_path, form, build, {"x": WORDS}), {"x": WORDS})


@pytest.mark.parametrize("form", FORMS)
def test_a_metric_starts_from_zero(graphshard, tmp_path, form):
    def build():
        x = placeholder()
        v1.Variable(placeholder("unfed", []), name="unused", **LOCAL)
        _, update = v1.metrics.mean(x @ variable(W, "w"))
        return {"x": x}, {"mean": update}, [v.initializer for v in v1.local_variables()[1:]]

    calls = {"x": X}, {"x": X[:3] + 1}
    assert_agrees(graphshard, write(tmp_path, form, build, *calls), *calls)


@pytest.mark.parametrize("form", ["saved_model", "meta"])
def test_initialisers_follow_those_that_they_read(graphshard, tmp_path, form):
    def build():
        x, w = placeholder(), variable(W, "w")
        first = table_of(["ant", "bee"], [2, 5])
        rows = v1.Variable(first.lookup(tf.constant(["bee", "ant"])), name="rows", **LOCAL)
        second = table_of(tf.constant([0, 1], tf.int64), tf.gather(w[0], rows))
        y = x * second.lookup(tf.constant(0, tf.int64)) * tf.cast(rows[1], tf.float32)
        return {"x": x}, {"y": y}, first.initializer, rows.initializer, second.initializer

    assert_agrees(graphshard, write(tmp_path, form, build, {"x": X}), {"x": X})


@pytest.mark.parametrize("form", ["meta", "graph"])
def test_an_iterator_starts_once(graphshard, tmp_path, form):
    def build():
        iterator = v1.data.make_initializable_iterator(
            v1.data.Dataset.from_tensor_slices(X).batch(4)
        )
        return {}, {"y": iterator.get_next() @ variable(W, "w")}, iterator.initializer

    assert_agrees(graphshard, write(tmp_path, form, build, {}, {}), {}, {})


def test_signatures_share_a_one_shot_iterator(graphshard, tmp_path):
    with new_graph(), v1.Session() as session:
        rows = v1.data.make_one_shot_iterator(v1.data.Dataset.from_tensor_slices(X).batch(4))
        signatures = {key: signature_of({}, {"y": rows.get_next() @ W}) for key in "ab"}
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    loaded = Loaded(shard(graphshard, tmp_path / "model", "2").path)
    assert_same({"y": X[:4] @ W}, loaded("a"))
    assert_same({"y": X[4:] @ W}, loaded("b"))


def test_an_iterator_that_loading_cannot_start_is_refused(graphshard, tmp_path):
    def build():
        rows = v1.data.Dataset.from_tensor_slices(placeholder("rows")).batch(4)
        iterator = v1.data.make_initializable_iterator(rows)
        return {}, {"y": tf.identity(iterator.get_next(), "batch") @ W}

    model = write(tmp_path, "meta", build)
    assert "needs the placeholder 'rows'" in model.shard(graphshard, status=1)
    out = model.shard(graphshard, "--feed", "x=batch")
    assert_same({"y": X @ W}, Loaded(out)(x=X))


def test_slots_that_came_after_the_saver_are_initialised(graphshard, tmp_path):
    def build():
        x, w = placeholder(), variable(W, "w")
        loss = tf.reduce_sum(tf.tanh(x @ w))
        with tf.control_dependencies([loss]):
            step = v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
        with tf.control_dependencies([step]):
            return {"x": x}, {"loss": tf.identity(loss)}

    def make_saver():
        return v1.train.Saver(v1.trainable_variables())

    calls = [{"x": X}] * 3
    assert_agrees(graphshard, write(tmp_path, "meta", build, *calls, make_saver=make_saver), *calls)


def two_weights():
    x = placeholder()
    return {"x": x}, {"y": x @ variable(W, "w") @ variable(tf.random.normal([6, 6]), "head")}


def test_a_weight_that_the_checkpoint_lacks_is_not_made_up(graphshard, tmp_path):
    def make_saver():
        return v1.train.Saver(v1.global_variables()[:1])

    model = write(tmp_path, "graph", two_weights, make_saver=make_saver)
    assert "has no tensor 'head'" in model.shard(graphshard, status=1)


def test_a_weight_that_the_first_saver_skips_is_restored(graphshard, tmp_path):
    def build():
        ends = two_weights()
        v1.train.Saver(v1.global_variables()[:1])
        return ends

    assert_agrees(graphshard, write(tmp_path, "graph", build, {"x": X}), {"x": X})


@pytest.mark.parametrize("key", ["legacy_init_op", "saved_model_main_op"])
def test_a_saved_models_own_init_op_runs_once(graphshard, tmp_path, key):
    def build():
        x, w = placeholder(), variable(W, "w")
        return {"x": x}, {"y": x @ w}, tf.group(w.assign_add(tf.ones_like(W)), name="start")

    model = write(tmp_path, "saved_model", build, {"x": X})
    saved = read_saved_model(model.arguments[0])
    saved.meta_graphs[0].collection_def[key].node_list.value.append("start")
    write_saved_model(model.arguments[0], saved)
    assert_agrees(graphshard, model, {"x": X})
