"""A model in memory and its sharded copies never silently disagree."""

import concurrent.futures
import gc
import re
import tempfile

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras2
from api_models import MESH, assert_close, draw

import graphshard as gs
from graphshard.live.originals import Variable

ONES = np.ones(4, "f4")


class Counter(tf.Module):
    def __init__(self):
        self.total, self.rate = tf.Variable(0.0, name="total"), tf.Variable(1.0, name="rate")
        self.other = tf.Variable(0.0, name="other")

    def add(self, x):
        return self.total.assign_add(self.rate * tf.reduce_sum(x))


def test_closing_writes_back_what_was_written_and_nothing_else():
    counter = Counter()
    with pytest.raises(KeyError), gs.shard(counter.add, ONES, mesh=2) as step:
        step(ONES)
        counter.rate.assign(3), counter.other.assign(5)
        raise KeyError
    assert [float(v) for v in (counter.total, counter.rate, counter.other)] == [4, 3, 5]

    step = gs.shard(counter.add, ONES, mesh=2)
    step(ONES)
    del step
    gc.collect()
    assert float(counter.total) == 16


def test_assignments_reach_calls_and_files(tmp_path):
    counter = Counter()
    step = gs.shard(counter.add, ONES, mesh=2)
    counter.total.assign(10)
    step.save(tmp_path / "unloaded")
    assert gs.load(tmp_path / "unloaded")(ONES) == step(ONES) == 14
    counter.rate.assign(0)
    assert step(ONES) == 14
    step.write_back()
    counter.rate.assign(2), counter.add(ONES), counter.other.assign(7)
    prefix = step.save_checkpoint(tmp_path / "step")
    assert tf.train.load_variable(prefix, "other/.ATTRIBUTES/VARIABLE_VALUE") == 7
    assert step(ONES) == 30

    # A restore comes after the assignment, and a setting may be changed after a restore.
    counter.total.assign(-1), counter.rate.assign(5)
    step.restore(prefix)
    assert step(ONES) == 30
    counter.rate.assign(1)
    assert step(ONES) == 34


def test_where_both_changed_neither_value_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    counter = Counter()
    first = counter.total.read_value()
    step = gs.shard(counter.add, ONES, mesh=2)
    step(ONES)
    counter.total.assign(first)  # The very tensor that it held.
    for use in (lambda: step(ONES), step.write_back, lambda: step.save_checkpoint(tmp_path / "a")):
        with pytest.raises(gs.UsageError, match=r"both .* changed 'total'.*keep="):
            use()
    step.write_back(keep="original")
    assert step(ONES) == 4
    counter.total.assign(9)
    step.write_back(keep="sharded")
    assert float(counter.total) == 4 and step(ONES) == 8

    counter.total.assign(1)
    with pytest.raises(gs.UsageError, match="changed 'total'") as raised:
        step.close()
    prefix = re.search(r"checkpoint (\S+),", str(raised.value))[1]
    assert (float(counter.total), tf.train.load_variable(prefix, "total")) == (1, 8)
    assert not list(tmp_path.glob("graphshard-*"))


@pytest.mark.parametrize("stop", [KeyboardInterrupt, MemoryError])
def test_a_close_that_stops_halfway_loses_nothing(stop, monkeypatch):
    variables = [tf.Variable(0.0) for _ in range(3)]
    step = gs.shard(lambda: [v.assign_add(1.0) for v in variables], mesh=2)
    step()
    store = Variable.store

    def store_only_one(*arguments):
        if any(variables):
            raise stop
        store(*arguments)

    with monkeypatch.context() as patch, pytest.raises(stop):
        patch.setattr(Variable, "store", store_only_one)
        step.close()
    step()
    step.close()
    assert list(map(float, variables)) == [2, 2, 2]


def test_a_write_that_did_not_happen_is_no_conflict():
    total = tf.Variable(0.0)

    def step(x):
        if x[0] > 1:
            total.assign_add(1.0)
        return total + 0

    with gs.shard(step, ONES, mesh=2) as sharded:
        sharded(ONES)
        total.assign(5)
        assert sharded(2 * ONES) == 6


@pytest.mark.parametrize("layout", ["model", "_,data+model", "data,model"])
def test_shards_of_any_type_go_both_ways(layout):
    values = [draw(3, 5), draw(3, 5).astype(tf.bfloat16.as_numpy_dtype), draw(3, 5) > 0]
    values.append(np.array([[f"{r}{c}\0".encode() for c in range(5)] for r in range(3)], object))
    variables = [tf.Variable(value, name=f"v{n}") for n, value in enumerate(values)]

    def flip():
        return [v.assign(tf.reverse(v, [0])) for v in variables]

    with gs.shard(flip, mesh=MESH, layouts={"v*": layout}) as step:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value[:, ::-1])
        results = step()
    for variable, value, result in zip(variables, values, results, strict=True):
        assert variable.numpy().tolist() == result.numpy().tolist() == value[::-1, ::-1].tolist()


def test_shards_in_units_and_variables_of_the_first_device():
    w, count = tf.Variable(draw(4, 12), name="w"), tf.Variable(0, name="count")
    growing = tf.Variable([1.0], shape=[None])

    def step(x):
        growing.assign(tf.concat([growing, [2.0]], 0))
        heads = gs.constrain(tf.reshape(x @ w.assign(2 * w), [-1, 3, 4]), "_,model")
        return heads, tf.data.Dataset.range(1).reduce(0, lambda *_: count.assign_add(1) - 1)

    with gs.shard(step, draw(2, 4), mesh={"model": 2}) as sharded:
        planned = {variable["name"]: variable for variable in sharded.plan.variables}
        assert planned["w"]["units"] == [1, 4] and planned["count"]["first_device_only"]
        w.assign(draw(12, 4).T), count.assign(7), growing.assign([0.0, 1.0])
        heads, before = sharded(draw(2, 4))
    assert_close(tf.reshape(heads, [2, 12]), tf.constant(2 * draw(2, 4) @ draw(12, 4).T))
    assert_close(w.value(), tf.constant(2 * draw(12, 4).T))
    assert (before, int(count), growing.numpy().tolist()) == (7, 8, [0, 1, 2])


def test_an_embedding_that_the_original_reads_or_scatters_into():
    layer, ids = keras2.layers.Embedding(6, 2), np.arange(4)
    layer(ids)
    table, first = layer.embeddings, layer.embeddings.numpy()

    def step(ids):
        table.scatter_add(tf.IndexedSlices(tf.ones([tf.shape(ids)[0], 2]), ids))
        return layer(ids)

    with gs.shard(step, ids, mesh={"model": 2}, layouts={"*embeddings": "model"}) as sharded:
        sharded(ids)
        layer(ids)  # It moves the buffer, and changes nothing.
        assert_close(sharded(ids), tf.constant(first[:4] + 2))
        sharded.write_back()
        table.scatter_update(tf.IndexedSlices([[5.0, 5.0]], [3]))
        assert sharded(ids)[3].numpy().tolist() == [6, 6]


@pytest.mark.parametrize("kind", ["mutable", "dense", "loaded"])
def test_mutable_tables(kind, tmp_path):
    tables, module = tf.lookup.experimental, tf.Module()
    if kind == "dense":
        module.table = tables.DenseHashTable(tf.int64, tf.int64, 0, -1, -2)
    else:
        module.table = tables.MutableHashTable(tf.int64, tf.int64, 0)
    spec = [tf.TensorSpec([None], tf.int64)]
    table = module.table
    module.get = tf.function(table.lookup, input_signature=spec)
    module.count = tf.function(lambda k: table.insert(k, table.lookup(k) + 1) and None, spec)
    if kind == "loaded":
        tf.saved_model.save(module, str(tmp_path))
        module = tf.saved_model.load(str(tmp_path))
    keys = np.arange(3)
    with gs.shard({"get": module.get, "count": module.count}, keys, mesh=2) as sharded:
        sharded.get(keys)
        module.count(keys[:1])
        sharded.count(keys[:2])
        sharded.write_back()
        assert module.get(keys).numpy().tolist() == [2, 1, 0]
        sharded.count(keys), module.count(keys[:1])
        with pytest.raises(gs.UsageError, match="both the original and"):
            sharded.get(keys)
        sharded.write_back(keep="sharded")
    assert module.get(keys).numpy().tolist() == [3, 2, 1]


def test_two_sharded_models_see_each_others_writes():
    def steps():
        g, d = tf.Variable(draw(4, 4), name="g"), tf.Variable(draw(4), name="d")
        return lambda x: g.assign_add(0.1 * x * d * g), lambda x: d.assign_sub(0.1 * x * g[0]), g, d

    *functions, g, d = steps()
    *twins, twin_g, twin_d = steps()
    first = gs.shard(functions[0], ONES, mesh=MESH, layouts={"g": "model"})
    assert_close(first(ONES), twins[0](ONES).value())
    with first, gs.shard(functions[1], ONES, mesh=3) as second:
        for _ in range(2):
            assert_close(second(ONES), twins[1](ONES).value())
            assert_close(first(ONES), twins[0](ONES).value())
    assert_close([g.value(), d.value()], [twin_g.value(), twin_d.value()])


def test_threads_lose_no_update_between_models_and_sizes():
    total = tf.Variable(np.zeros(8, "f4"), name="total")

    def add(x):
        return total.assign_add(tf.ones(8) * x.shape[0])[0]

    models = [gs.shard(add, ONES, mesh=2, layouts={"total": spec}) for spec in ("data", "_")]

    def work(n):
        models[n % 2](ONES[: 4 - n % 4 // 2])
        if n % 7 == 0:
            models[0].write_back()

    with models[0], models[1], concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(200)))
    assert set(total.numpy()) == {100 * 4 + 100 * 3}


def test_a_callers_graph_cannot_share_what_changes():
    counter = Counter()
    step = gs.shard(counter.add, ONES, mesh=2)
    scaled = tf.function(lambda x: step(x) * counter.rate)
    assert scaled(ONES) == 4
    counter.rate.assign(2)
    assert scaled(ONES) == 24
    for name, caller in {
        "total": lambda x: step(x) + counter.total,
        "rate": lambda x: [counter.rate.assign(0.0), step(x)],
    }.items():
        with pytest.raises(gs.UsageError, match=f"this tf.function uses '{name}'"):
            tf.function(caller)(ONES)
    with pytest.raises(gs.UsageError, match="XLA cannot compile"):
        tf.function(step, jit_compile=True)(ONES)
