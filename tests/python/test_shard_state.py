"""Variables, checkpoints, tables and other side effects."""

import numpy as np
import pytest
import tensorflow as tf
from sharding import Loaded, assert_same, export, export_v1, floats, ints, layouts, shard, v1


def test_checkpoints_pass_between_meshes_and_the_original(graphshard, tmp_path):
    held = {
        "even": tf.Variable(floats(8, 6)),
        "uneven": tf.Variable(floats(7, 5)),
        "short": tf.Variable(floats(2, 6)),
        "half": tf.Variable(floats(8, 6).astype("f2")),
        "unused": tf.Variable(floats(128, 64)),
        "step": tf.Variable(0, dtype=tf.int64),
    }

    def step(x):
        used = [v for name, v in held.items() if name != "unused"]
        return [v.assign_add(tf.cast(x, v.dtype) + tf.zeros_like(v)) for v in used]

    inputs = {"x": np.float32(2)}
    model = export(tmp_path / "model", step, inputs, held)
    first = shard(
        graphshard, model, "a=4,b=2", *layouts("held/[esh]*=a,b", "held/uneven=b+a", "held/step=_")
    )
    original, sharded = first.assert_agrees(inputs, inputs)
    want = original.save(tmp_path / "want")
    assert_same(want, sharded.save(tmp_path / "got"))

    other_mesh = shard(graphshard, model, "c=3", *layouts("held/*even=_,c"), name="other")
    for index, path in enumerate((model, other_mesh.path)):
        loaded = Loaded(path)
        loaded.restore(tmp_path / "got")
        assert_same(want, loaded.save(tmp_path / f"again{index}"))
    tf.train.Checkpoint(held=held).read(str(tmp_path / "got")).assert_consumed()
    assert held["step"].numpy() == 4


def test_partitioned_reference_variables_train(graphshard, tmp_path):
    def build():
        ids = v1.placeholder(tf.int32, [None, 2])
        parts = v1.fixed_size_partitioner(3)
        table = v1.get_variable("table", [20, 6], partitioner=parts, use_resource=False)
        loss = tf.reduce_mean(tf.square(v1.nn.embedding_lookup(table, ids)))
        with tf.control_dependencies([v1.train.AdagradOptimizer(0.5).minimize(loss)]):
            return {"ids": ids}, {"loss": tf.identity(loss)}

    model = export_v1(tmp_path / "model", build)
    sharded = shard(graphshard, model, "data=2,model=2", *layouts("table=model"))
    assert sharded.layout_of("table/part_1/Adagrad") == "model"
    original, loaded = sharded.assert_agrees(*({"ids": ints(20, 5, 2)} for _ in range(3)))
    assert_same(original.save(tmp_path / "want"), loaded.save(tmp_path / "got"))


def test_an_update_that_no_layout_suits_is_made_on_a_copy(graphshard, tmp_path):
    w, slot = tf.Variable(floats(6, 4), name="w"), tf.Variable(floats(6, 4), name="slot")

    def step(g):
        tf.raw_ops.ResourceApplyMomentum(
            var=w.handle, accum=slot.handle, lr=0.1, grad=g, momentum=0.9
        )
        w.scatter_nd_add([[5, 1], [0, 3]], [1.0, 2.0])
        return w.read_value(), slot.read_value()

    inputs = {"g": floats(6, 4)}
    model = export(tmp_path / "model", step, inputs, [w, slot])
    shard(graphshard, model, "m=4", *layouts("w=m", "slot=_,m")).assert_agrees(inputs, inputs)


def test_a_variables_shape_is_that_of_the_whole(graphshard, tmp_path):
    w = tf.Variable(floats(6, 4), name="w")

    def step(x):
        before = tf.raw_ops.VariableShape(input=w.handle)
        return before, w.assign_add(x)

    inputs = {"x": floats(6, 4)}
    model = export(tmp_path / "model", step, inputs, [w])
    shard(graphshard, model, "4", *layouts("w=data")).assert_agrees(inputs)


def test_a_variable_that_changes_its_shape(graphshard, tmp_path):
    seen = tf.Variable(floats(1, 2), shape=[None, 2], name="seen")
    spec = {"x": tf.TensorSpec([None, 2])}
    model = export(tmp_path / "model", lambda x: seen.assign(tf.concat([seen, x], 0)), spec, [seen])
    shard(graphshard, model, "4").assert_agrees({"x": floats(5, 2)}, {"x": floats(3, 2)})
    refused = graphshard(
        "shard", model, "-o", tmp_path / "no", "--mesh", "4", *layouts("seen=data"), status=1
    )
    assert "'seen' cannot be split: its shape may change" in refused.stderr


def test_a_failed_assertion_stops_the_update(graphshard, tmp_path):
    total = tf.Variable(0.0)

    def step(x):
        with tf.control_dependencies([tf.debugging.assert_positive(x, "not positive")]):
            return total.assign_add(1.0)

    model = export(tmp_path / "model", step, {"x": floats(8)}, [total])
    sharded = Loaded(shard(graphshard, model, "4").path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        sharded(x=[1.0] * 7 + [-1.0])
    assert sharded(x=[1.0] * 8) == {"y0": 1.0}


def test_the_model_prints_once_and_print_shows_each_shard(graphshard, tmp_path, capfd):
    def function(x):
        tf.print("sum is", tf.reduce_sum(x))
        return tf.multiply(x, 2, name="doubled")

    inputs = {"x": np.arange(6, dtype="i4")}
    model = export(tmp_path / "model", function, inputs)
    Loaded(shard(graphshard, model, "data=2,other=2", "--print", "doubled").path)(**inputs)
    printed = capfd.readouterr().err
    assert printed.count("sum is 15") == 1
    assert printed.count("doubled:0 on") == 4
    assert "on /device:CPU:2 (data=1,other=0), layout data: shape [3]\n[6 8 10]" in printed


@pytest.mark.parametrize("style", ["tf1", "tf2"])
def test_a_table_is_filled_from_its_asset(graphshard, tmp_path, style):
    vocabulary = tmp_path / "words.txt"
    vocabulary.write_text("a\nb\nc\n")
    held = []

    def make():
        columns = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER
        lines = tf.lookup.TextFileInitializer(
            str(vocabulary), tf.string, columns[0], tf.int64, columns[1]
        )
        held.extend([tf.lookup.StaticHashTable(lines, 3), tf.Variable(floats(4, 2))])

    def embed(words):
        return tf.gather(held[1], held[0].lookup(words))

    def build():
        make()
        words = v1.placeholder(tf.string, [None])
        return {"words": words}, {"y": embed(words)}

    if style == "tf1":
        model = export_v1(tmp_path / "model", build)
    else:
        make()
        model = export(tmp_path / "model", embed, {"words": tf.TensorSpec([None], tf.string)}, held)
    vocabulary.unlink()
    shard(graphshard, model, "4").assert_agrees({"words": np.array([b"c", b"z", b"a"], object)})


def test_a_mutable_table_is_written_once_and_saved(graphshard, tmp_path):
    counts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def count(keys):
        counts.insert(keys, counts.lookup(keys) + 1)
        return counts.lookup(keys)

    inputs = {"keys": np.arange(5)}
    model = export(tmp_path / "model", count, inputs, [counts])
    sharded = shard(graphshard, model, "4")
    sharded.assert_agrees(inputs, inputs)[1].save(tmp_path / "saved")
    resumed = Loaded(sharded.path)
    resumed.restore(tmp_path / "saved")
    assert resumed(**inputs)["y0"].tolist() == [3] * 5


def test_seeded_dropout_follows_the_original_through_a_loop(graphshard, tmp_path):
    def function(x):
        def body(i, h):
            return i + 1, tf.nn.dropout(h, 0.3, seed=5) + 1

        return tf.while_loop(lambda i, _: i < 3, body, (0, x), parallel_iterations=1)[1]

    model = export(tmp_path / "model", function, {"x": tf.TensorSpec([None, 3])})
    sharded = shard(graphshard, model, "data=3,copies=2")
    assert sharded.exchanges(axis="data") and sharded.whole_ops() == []
    sharded.assert_agrees(*({"x": floats(rows, 3)} for rows in (7, 2, 7)))
