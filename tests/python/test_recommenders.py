"""Large tables, hash tables and captured datasets."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from api_models import assert_close, layouts_of
from sharding import Loaded, assert_same, export, floats, ints, layouts, shard

import graphshard as gs
from graphshard.devices import all_nodes


def embedding_model(rows):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(rows, 32, name="items"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="int64"), *layers])
    model.compile("sgd", "mse")
    return model


def test_the_search_splits_a_large_table_and_no_step_reads_all_of_it():
    model, twin = embedding_model(300_000), embedding_model(300_000)
    batch = (ints(50, 64).astype("i8") * 6000, floats(64, 1))
    with gs.shard(model.train_step, (batch,), mesh=4, auto=True) as step:
        assert max(d["variable_bytes"] for d in step.plan.devices) < 0.3 * step.plan.variable_bytes
        nodes = all_nodes(Loaded(step.path).meta.graph_def)
        assert any(node.op == "ResourceGather" for node in nodes)
        for _ in range(3):
            assert_close(step(batch), twin.train_step(batch))
    assert_close([v.value.value() for v in model.weights], [v.value.value() for v in twin.weights])


def test_a_tied_table_is_never_put_in_the_mode_that_copies_each_read(graphshard, tmp_path):
    table, ids = tf.Variable(floats(9, 4), name="table"), ints(9, 5)

    def logits(ids):
        return tf.matmul(tf.gather(table, ids), table, transpose_b=True)

    model = export(tmp_path / "model", logits, {"ids": ids}, table)
    _, loaded = shard(graphshard, model, "model=2", *layouts("table=model")).assert_agrees(
        {"ids": ids}
    )
    assert "ResourceGather" not in {node.op for node in all_nodes(loaded.meta.graph_def)}


def test_a_gather_whose_indices_come_after_the_update_sees_the_old_rows(graphshard, tmp_path):
    table = tf.Variable(floats(8, 4), name="table")

    def step(ids):
        before = table.read_value()
        table.scatter_add(tf.IndexedSlices(tf.ones([2, 4]), ids))
        later = ids + tf.cast(0 * table.sparse_read(ids)[:, 0], tf.int32)
        return tf.gather(before, later), tf.gather(table.read_value(), ids)

    model = export(tmp_path / "model", step, {"ids": ints(8, 2)}, table)
    shard(graphshard, model, "2").assert_agrees(*[{"ids": np.int32([1, 6])}] * 3)


def test_dense_gradients_are_scattered_though_a_sparse_one_joins_the_norm(graphshard, tmp_path):
    w = {
        "table": tf.Variable(floats(64, 32), name="table"),
        "dense": tf.Variable(floats(32, 256), name="dense"),
    }

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(tf.gather(w["table"], ids) @ w["dense"]))
        clipped, _ = tf.clip_by_global_norm(tape.gradient(loss, list(w.values())), 0.01)
        for variable, gradient in zip(w.values(), clipped, strict=True):
            variable.assign_sub(tf.convert_to_tensor(gradient))
        return loss

    ids = ints(64, 8)
    sharded = shard(
        graphshard, export(tmp_path / "model", step, {"ids": ids}, w), "4", "--shard-weights"
    )
    summed = [e["bytes"] for e in sharded.summary["exchanges"] if e["kind"] == "all-reduce"]
    assert sum(summed) < 4 * 32 * 256 / 4
    sharded.assert_agrees({"ids": ids}, {"ids": ids})


class Counts(tf.Module):
    def __init__(self, key_type, rows=40, shape=(3,)):
        self.table = tf.lookup.experimental.MutableHashTable(key_type, tf.float32, -tf.ones(shape))
        self.key = (
            tf.strings.as_string if key_type == tf.string else lambda ids: tf.cast(ids, tf.int64)
        )
        self.table.insert(self.key(tf.range(-5, rows - 5)), tf.ones([rows, *shape]))

    def step(self, ids):
        keys = self.key(ids)
        for _ in tf.range(2):
            self.table.insert(keys, self.table.lookup(keys) + 1)
        self.table.remove(keys[0])
        return self.table.lookup(keys), self.table.size()


def by_key(checkpoint):
    keys, values = (
        next(x for k, x in checkpoint.items() if k.endswith(e)) for e in ("-keys", "-values")
    )
    return {"keys": np.sort(keys), "values": values[np.argsort(keys)]}


@pytest.mark.parametrize(("key_type", "shape"), [(tf.int64, (3,)), (tf.string, ())])
def test_a_mutable_table_is_split_by_key(graphshard, tmp_path, key_type, shape):
    counts = Counts(key_type, shape=shape)
    ids = tf.TensorSpec([None, 2], tf.int32)
    model = export(tmp_path / "model", tf.function(counts.step), {"ids": ids}, counts)
    sharded = shard(graphshard, model, "data=3,model=2", *layouts("table:held/table=data"))
    held = [device["variable_bytes"] > 0 for device in sharded.summary["devices"]]
    assert held == [True, False] * 3
    original, loaded = sharded.assert_agrees(
        *({"ids": ints(60, rows, 2) - 9} for rows in (5, 1, 8))
    )
    tables = [
        node for node in all_nodes(loaded.meta.graph_def) if node.op.startswith("MutableHashTable")
    ]
    assert (
        len({node.device for node in tables if "/part_" in node.attr["shared_name"].s.decode()})
        == 3
    )
    assert_same(by_key(original.save(tmp_path / "want")), by_key(loaded.save(tmp_path / "got")))


@pytest.mark.parametrize("key_type", [tf.int64, tf.string])
def test_a_split_table_goes_to_and_from_the_original_in_memory(key_type):
    counts, twin, ids = Counts(key_type), Counts(key_type), ints(60, 6, 2) - 9
    with gs.shard(counts.step, ids, mesh=3, layouts={"table:table": "data"}) as step:
        for each in (counts, twin):
            each.table.insert(each.key(ids[1]), tf.fill([2, 3], 7.0))
        assert_close(step(ids), tf.function(twin.step)(ids))
    every = twin.key(tf.range(-9, 60))
    assert_close(counts.table.lookup(every), twin.table.lookup(every))


def test_tables_and_strings_count_toward_memory(graphshard, tmp_path):
    counts = Counts(tf.int64, rows=100_000)
    words = tf.Variable(["x" * 1000] * 300, name="words")
    pairs = tf.lookup.KeyValueTensorInitializer(np.arange(10_000), np.arange(10_000))
    static = tf.lookup.StaticHashTable(pairs, 0)

    def look_up(ids):
        return counts.table.lookup(ids), tf.gather(words, static.lookup(ids))

    model = export(
        tmp_path / "model", look_up, {"ids": tf.TensorSpec([4], tf.int64)}, [counts, words, static]
    )
    flags = ["shard", model, "--dry-run", "--mesh", "4", "--memory", "1.2MiB"]
    assert "1.9 MiB  held/0/table" in graphshard(*flags, status=1).stderr
    plan = json.loads(graphshard(*flags, "--json", *layouts("table:held/0/table=data")).stdout)
    held = [device["variable_bytes"] for device in plan["devices"]]
    assert held == pytest.approx([800_000 + 160_000, *[800_000] * 3], rel=0.01)
    message = graphshard(*flags, *layouts("table:*=data"), status=1).stderr
    assert "only a MutableHashTable can be" in message


def test_a_captured_dataset_sees_its_variables_change():
    table = tf.Variable(floats(16, 4), name="table")
    codes = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(tf.range(16), tf.range(16)[::-1]), 0
    )
    ids = tf.data.Dataset.from_tensor_slices(tf.range(12)).batch(4).cache()
    candidates = ids.map(lambda each: tf.gather(table, codes.lookup(each)))

    def best(x):
        def improve(top, rows):
            return tf.maximum(top, tf.reduce_max(tf.matmul(x, rows, transpose_b=True), 1))

        return candidates.reduce(tf.fill(tf.shape(x)[:1], -1e9), improve)

    x = floats(6, 4)
    with gs.shard(best, x, mesh=2) as sharded:
        for _ in range(2):
            assert_close(sharded(x), best(x))
            table.assign(floats(16, 4))
        assert layouts_of(sharded) == {"table": "_"}


def test_a_table_that_a_dataset_reads_is_trained_with_its_slots():
    def make():
        table, slot = (
            tf.Variable(np.arange(32, dtype="f4").reshape(8, 4)),
            tf.Variable(tf.ones([8, 4])),
        )
        rows = tf.data.Dataset.range(8).batch(8).map(lambda ids: tf.gather(table, ids))

        def step(x):
            ends = {"var": table.handle, "accum": slot.handle}
            # TensorFlow does not know that the dataset reads the table.
            with tf.control_dependencies([tf.raw_ops.ResourceApplyAdagrad(**ends, lr=0.1, grad=x)]):
                return rows.get_single_element() * x

        return step

    x, twin = floats(8, 4), tf.function(make())
    with gs.shard(make(), x, mesh=2) as sharded:
        for _ in range(2):
            assert_close(sharded(x), twin(x))


def test_a_captured_dataset_that_shuffles_is_refused():
    shuffled = tf.data.Dataset.range(8).shuffle(8, seed=1).batch(8)
    with pytest.raises(gs.ModelError, match=r"ShuffleDataset\w* keeps state between calls"):
        gs.shard(lambda x: x + tf.cast(shuffled.get_single_element(), x.dtype), floats(8), mesh=2)
