"""The kinds of faults that random programs have found, each in its smallest form."""

import numpy as np
import pytest
import tensorflow as tf
from op_batch import open_session
from sharding import Loaded, assert_same, export_v1, floats, layouts, new_graph, shard, v1
from tensorflow.python.framework import meta_graph

raw = tf.raw_ops
DEVICES = "a=3"


@pytest.fixture
def agrees(graphshard, tmp_path):
    """agrees(function, "x=a", x=array) shards it, compares two calls, and gives the summary.

    An input is an array, or a pair of the shape that the graph states and an array. `calls` lists
    the outputs that each call fetches, if not all. Attrs that have their default are left out.
    """

    def results(graph, initializers, fetches, feeds):
        with open_session(graph) as session:
            session.run(initializers)
            return [session.run({name: name for name in names}, feeds) for names in fetches]

    def check(function, *rules, mesh=DEVICES, flags=(), calls=None, **inputs):
        inputs = {k: x if isinstance(x, tuple) else (np.shape(x), x) for k, x in inputs.items()}
        feeds = {f"{key}:0": x for key, (_, x) in inputs.items()}
        with tf.Graph().as_default() as graph:
            fed = {k: v1.placeholder(x.dtype, shape, k) for k, (shape, x) in inputs.items()}
            names = [tf.identity(y).name for y in tf.nest.flatten(function(**fed))]
            initializers = [w.initializer for w in v1.global_variables()]
        model, out = tmp_path / "in.pb", tmp_path / "out.pb"
        meta = v1.MetaGraphDef(graph_def=graph.as_graph_def())
        meta_graph.strip_graph_default_valued_attrs(meta)
        model.write_bytes(meta.graph_def.SerializeToString())
        ends = [f"--feed={key}={key}:0" for key in inputs] + [f"--fetch={name}" for name in names]
        plan = ["--mesh", mesh, *layouts(*rules), *flags]
        summary = graphshard("shard", model, "-o", out, "--force", *plan, *ends).stdout
        with tf.Graph().as_default() as sharded:
            tf.import_graph_def(v1.GraphDef.FromString(out.read_bytes()), name="")
        fetches = [[names[i] for i in call] for call in calls] if calls else [names] * 2
        wanted = results(graph, initializers, fetches, feeds)
        got = results(sharded, ["graphshard/init"] if initializers else [], fetches, feeds)
        for want, result in zip(wanted, got, strict=True):
            assert_same(want, result)
        return summary

    return check


def variable(value, name="w"):
    return v1.Variable(value, name=name, use_resource=True)


def after(effect, w):
    with tf.control_dependencies([effect]):
        return w.read_value()


def test_a_layout_may_name_a_variables_dimension_of_one(agrees):
    agrees(lambda x: variable(floats(1, 6)) * x, "w=a", x=floats(4, 6))


@pytest.mark.parametrize(("indices", "width"), [(4, 2), ([[4, 0]], 0)], ids=["one", "empty"])
def test_one_row_or_empty_rows_update_a_split_variable(agrees, indices, width):
    def update(i, row):
        w = variable(floats(7, width))
        return after(raw.ResourceScatterSub(resource=w.handle, indices=i, updates=row), w)

    agrees(update, "w=a", i=np.int32(indices), row=floats(*np.shape(indices), width))


def test_labels_of_unknown_rank_go_with_their_sequences(agrees):
    def loss(x, labels):
        places = np.argwhere(np.ones((3, 2)))
        return raw.CTCLoss(
            inputs=x, labels_indices=places, labels_values=labels, sequence_length=[6, 5, 6]
        )

    agrees(loss, "x=_,a", x=floats(6, 3, 4), labels=(None, np.int32([1, 0, 0, 1, 2, 1])))


@pytest.mark.parametrize("exchanges", [False, True])
def test_a_loop_may_change_a_shape_that_tensorflow_knows(agrees, exchanges):
    def loop(x, y):
        def body(i, _):
            return i + 1, y * tf.reduce_sum(y) if exchanges else y

        shapes = [tf.TensorShape([]), tf.TensorShape([None, None])]
        return tf.reshape(tf.while_loop(lambda i, _: i < 2, body, [0, x], shapes)[1], [5, 4])

    agrees(loop, "x=_", f"y={'a' if exchanges else '_'}", x=floats(2, 3), y=floats(5, 4))


@pytest.mark.parametrize("dtype", [tf.qint8, tf.qint32, tf.qint16], ids=lambda dtype: dtype.name)
def test_types_that_tensorflow_cannot_split_change_layout(agrees, dtype):
    def move(x):
        moved = tf.identity(tf.bitcast(x, dtype, "rows"), "columns")
        return tf.bitcast(moved, x.dtype)

    x = np.arange(20, dtype=dtype.name[1:]).reshape(4, 5)
    agrees(move, "rows:0=a", "columns:0=_,a", x=x)


def test_a_batch_of_variants_stays_whole(agrees):
    def through_variants(x):
        rows = tf.RaggedTensor.from_tensor(x)._to_variant(batched_input=True, name="rows")
        rows = tf.identity(tf.reshape(rows, [2, 2]), "square")
        return tf.RaggedTensor._from_variant(tf.reshape(rows, [4]), x.dtype, 1, 0).flat_values

    agrees(through_variants, "square:0=a", x=floats(4, 5))


def test_a_convolution_over_no_rows_splits_its_columns(agrees):
    def convolve(x):
        return tf.nn.conv2d(x, floats(4, 1, 3, 3), 1, "SAME")

    agrees(convolve, "x=_,_,a", x=floats(2, 0, 5, 3))


def test_a_norm_of_bytes_overflows_as_it_did(agrees):
    agrees(lambda x: tf.math.reduce_euclidean_norm(x), "x=a", x=np.uint8([200, 9, 130, 77]))


@pytest.mark.parametrize("rows", [12, 1])
def test_a_reshaped_batch_meets_an_operand_that_may_broadcast(agrees, rows):
    x, y = ([None, 3, 2], floats(4, 3, 2)), ([None, 2], floats(rows, 2))
    agrees(lambda x, y: tf.reshape(x, [-1, 2]) * y, "x=a", "y=a", x=x, y=y)


@pytest.mark.parametrize("shape", [(2, 4), (0, 4), (2, 0)])
def test_an_empty_shard_takes_an_open_size_from_the_whole(agrees, shape):
    def halve(x):
        rows = tf.reshape(x, [tf.shape(x)[0] * 3, tf.shape(x)[2]])
        # Grappler would merge two reshapes in a row, and so change the original's own result.
        return tf.reshape(rows + 1, [tf.shape(x)[0], 2, -1]) * 2

    agrees(halve, "x=a", x=([None, 3, None], floats(shape[0], 3, shape[1])))


def test_an_open_size_may_change_beside_a_zero(agrees):
    def flatten(x):
        return tf.reshape(x, [tf.shape(x)[0], -1])

    def merge(x):
        return tf.reshape(x, [tf.shape(x)[0] * 3, -1])

    agrees(flatten, "x=a", x=([None, 3, 4], floats(0, 3, 4)))
    agrees(flatten, "x=a", x=([None, None, 4], floats(0, 3, 4)))
    agrees(merge, "x=a", x=([None, 3, 4], floats(2, 3, 4)))
    for function, x in [(merge, floats(0, 3, 4)), (flatten, floats(0, 0, 4))]:
        agrees(function, "x=a", x=([None, x.shape[1] or None, 4], x))


def in_a_loop(draw):
    return lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, draw(y)), [0, x])[1]


def noisy(x):
    return x + tf.random.uniform(x.shape, seed=1)


@pytest.mark.parametrize(
    "draw",
    [noisy, lambda x: tf.random.shuffle(x, seed=1), in_a_loop(noisy)],
    ids=["split", "whole", "loop"],
)
@pytest.mark.parametrize("waits", [False, True])
def test_only_outputs_that_wait_for_a_seeded_op_move_it_on(agrees, draw, waits):
    def outputs(x):
        drawn = draw(x) * 2
        with tf.control_dependencies([drawn] * waits):
            return x * 3, drawn

    agrees(outputs, "x=a", x=floats(7, 2), calls=[[0], [1], [0], [0, 1]])


def test_an_output_brings_no_write_that_only_another_needs(agrees):
    def updates(x):
        w = variable(floats(7))
        first = w.assign_add(x) + 1  # One read, which the next write cannot overtake.
        second = w.assign(first * x)
        return first, w.assign(x * 0), second, w.assign_sub(x * 3), w * x

    calls = [[0], [3], [3], [2], [4], [1], [0, 2], [3], [4]]
    agrees(updates, "x=a", x=floats(7), calls=calls)


def test_writes_that_are_in_order_stay_so_in_any_fetch(agrees):
    def updates(x):
        w = variable(floats(7))
        first = w.assign_add(x) + 1
        return first, w.assign(first * x)

    agrees(updates, "x=a", x=floats(7), calls=[[0], [1], [0, 1]])


def test_a_model_with_only_local_variables_needs_no_checkpoint(graphshard, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [7])
        total = v1.Variable(floats(7), name="total", collections=[v1.GraphKeys.LOCAL_VARIABLES])
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": total.assign_add(x) * 2})
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(
            session, ["serve"], {"serving_default": signature}, main_op=total.initializer
        )
        builder.save()
    assert not list((tmp_path / "model/variables").iterdir())
    sharded = shard(graphshard, tmp_path / "model", DEVICES, *layouts("total=a"))
    assert sharded.layout_of("total") == "a"
    sharded.assert_agrees({"x": floats(7)}, {"x": floats(7)})


@pytest.mark.parametrize("rule", ["w=a", "x=_"])
def test_a_write_waits_for_the_reads_in_a_branch(agrees, rule):
    def read_then_write(x, rows):
        w = v1.Variable(floats(6, 3), name="w", use_resource=True)

        def read_late():
            late = x
            for _ in range(30):
                late = tf.sin(late)
            return tf.gather(w, rows + tf.cast(tf.reduce_sum(late) * 0, tf.int32))

        before = tf.cond(rows[0] > 0, read_late, lambda: x[:1])
        with tf.control_dependencies([before]):
            write = w.assign_add(tf.ones([6, 3]), read_value=False)
        with tf.control_dependencies([write]):
            return tf.identity(before)

    agrees(read_then_write, rule, x=floats(2, 3), rows=np.int32([3]), calls=[[0]] * 20)


def test_an_output_brings_no_check_that_only_another_needs(agrees):
    def checked(x):
        with tf.control_dependencies([raw.Assert(condition=False, data=[0])]):
            failing = tf.identity(x)
        return failing, variable(floats(7)).assign_add(x * 2)

    agrees(checked, "x=a", x=floats(7), calls=[[1], [1]])


def test_quantisation_without_an_axis_has_one_range(agrees):
    def round_trip(x):
        return tf.quantization.dequantize(*tf.quantization.quantize(x, -2, 2, tf.quint8))

    agrees(round_trip, "x=a", x=floats(7, 2))


def test_unsorted_best_elements_come_in_the_kernels_order(agrees):
    agrees(lambda x: tf.math.top_k(x, 5, sorted=False), "x=_,a", x=floats(4, 20))


def test_a_table_may_have_vectors_for_keys(agrees):
    def look_up(keys):
        marks = {"empty_key": np.int64([-1, -1]), "deleted_key": np.int64([-2, -2])}
        table = raw.MutableDenseHashTableV2(**marks, value_dtype=tf.float32)
        found = raw.LookupTableFindV2(table_handle=table, keys=keys, default_value=0.5)
        return found * 2, raw.Shape(input=found)

    agrees(look_up, "keys=a", keys=np.int64([[1, 2], [3, 4], [5, 6]]))


def test_an_input_is_cut_by_no_size_of_a_later_one(agrees):
    def choose(mask, x):
        flat = tf.reshape(x, [-1])
        return raw.Select(condition=mask, x=flat, y=-flat)

    mask, x = ([None], floats(27) > 0), ([3, None, 3], floats(3, 3, 3))
    agrees(choose, "x=a,b", mesh="a=2,b=2", mask=mask, x=x)


def test_a_loop_cuts_a_value_from_outside_by_its_own_sizes(agrees):
    def stack_flat(x, flat):
        def body(i, y):
            return i + 1, tf.stack([tf.reshape(y, [-1]), flat])

        shapes = [tf.TensorShape([]), tf.TensorShape(None)]
        return tf.while_loop(lambda i, _: i < 1, body, [0, x], shapes)[1]

    agrees(stack_flat, "flat=a+b", mesh="a=2,b=2", x=floats(7, 6), flat=floats(42))


def test_the_rank_that_tensorflow_notes_for_volume_patches_is_not_believed(agrees):
    def patches(x):
        found = tf.extract_volume_patches(x, [1, 3, 1, 2, 1], [1, 2, 1, 1, 1], "VALID")
        noted = v1.AttrValue(list={"shape": [found.shape.as_proto()]})
        found.op._set_attr("_output_shapes", noted)
        return tf.identity(found, "patches") * 2

    agrees(patches, "patches:0=_,_,_,a", x=(None, floats(6, 6, 2, 3, 2)))


def test_a_loop_with_large_products_writes_only_after_its_last_read(agrees):
    def count_and_read(x):
        count = variable(np.zeros([1], np.float32))

        def body(i, total):
            with tf.control_dependencies([count.assign_add([1], read_value=False)]):
                rows = tf.cast(tf.matmul(total, tf.ones([512, 512])) * 0, tf.int32)
                return i + 1, total + tf.gather(count, rows)

        return tf.while_loop(lambda i, _: i < 6, body, [0, x * 0], parallel_iterations=1)[1]

    with new_graph(v2_flow=False):
        agrees(count_and_read, "x=a", x=floats(300, 512))


def test_a_size_may_be_fed_with_an_unknown_rank(agrees):
    def spread(ids, size):
        return tf.one_hot(ids, size), tf.math.unsorted_segment_sum(ids, ids, size)

    agrees(spread, "ids=a", ids=np.int32([3, 0, 1, 3]), size=(None, np.int32(5)))


@pytest.mark.parametrize(
    ("op", "image", "weights", "padding", "layout"),
    [
        (raw.Conv2D, (3, 4, 2, 5), (1, 3, 5, 3), "SAME", "x=_,_,_,a"),
        (raw.Conv2D, (3, 4, 2, 3), (1, 3, 1, 6), "SAME", "x=_,_,_,a"),
        (raw.Conv2D, (3, 4, 8, 1), (1, 2, 1, 3), "VALID", "x=_,_,a"),
        (raw.Conv3D, (3, 2, 4, 2, 3), (1, 1, 3, 3, 2), "SAME", "x=_,_,_,_,a"),
    ],
    ids=["channels", "groups", "width", "volume"],
)
def test_no_shard_is_a_strided_column_of_one_channel(agrees, op, image, weights, padding, layout):
    """oneDNN's kernel is wrong for those."""
    strides = [1] * (len(image) - 2) + [3, 1]

    def convolve(x, w):
        return op(input=x, filter=w, strides=strides, padding=padding)

    agrees(convolve, layout, x=floats(*image), w=floats(*weights))


def test_a_write_waits_for_the_sizes_of_another_outputs_op(graphshard, tmp_path):
    def build():
        w = v1.get_variable("w", initializer=0.0, use_resource=True)
        x, rows = v1.placeholder(tf.float32, [5, 4]), v1.placeholder(tf.float32, [None, 1])
        product = tf.matmul(x, rows, transpose_a=True)
        with tf.control_dependencies([product]):
            count = w.assign_add(1.0)
        return {"x": x, "rows": rows}, {"product": product, "count": tf.identity(count)}

    loaded = Loaded(shard(graphshard, export_v1(tmp_path / "model", build), "2").path)
    for _ in range(20):  # The write would race with the check.
        with pytest.raises(tf.errors.InvalidArgumentError):
            loaded(x=floats(5, 4), rows=floats(10, 1))
    assert loaded(x=floats(5, 4), rows=floats(5, 1))["count"] == 1


def test_a_seeded_draw_that_outlasts_its_tf1_loop_is_refused(graphshard, tmp_path):
    def build():
        x, index = v1.placeholder(tf.float32, [2, 9]), v1.placeholder(tf.int32, [])

        def noisy(row):
            noise = lambda: row + raw.RandomUniform(shape=[9], dtype=tf.float32, seed=5)  # noqa: E731
            return tf.switch_case(index, [lambda: row, noise])

        y = tf.map_fn(noisy, x)
        return {"x": x, "index": index}, {"y": y}

    model = export_v1(tmp_path / "model", build)
    done = graphshard("shard", model, "--dry-run", "--mesh", "2", status=1)
    assert "runs whatever its loop's condition says" in done.stderr


def test_a_loop_reads_a_quantized_tensor(graphshard, tmp_path):
    def build():
        x, w = v1.placeholder(tf.float32, [4, 6], "x"), v1.placeholder(tf.uint8, [6, 6], "w")
        stored = tf.bitcast(w, tf.quint8)

        def layer(i, y):
            weights = tf.quantization.dequantize(stored, tf.reduce_min(y), 9.0)
            return i + 1, tf.tanh(y @ weights / 50)

        return {"x": x, "w": w}, {"y": tf.while_loop(lambda i, _: i < 2, layer, (0, x))[1]}

    model = export_v1(tmp_path / "model", build)
    inputs = {"x": floats(4, 6), "w": np.arange(36, dtype="u1").reshape(6, 6)}
    sharded = Loaded(shard(graphshard, model, "2", *layouts("w=data")).path)
    assert_same(Loaded(model)(**inputs), sharded(**inputs))


def test_two_reshapes_of_an_empty_tensor_stay_two(graphshard, tmp_path):
    def build():
        x, size = v1.placeholder(tf.float32, [None, 0, 9]), v1.placeholder(tf.int32, [])
        first = tf.reshape(x, [0, 3, size])
        y = tf.reshape(first, [0, tf.shape(first)[1], -1, size // 3])
        return {"x": x, "size": size}, {"y": y}

    sharded = Loaded(shard(graphshard, export_v1(tmp_path / "model", build), "1").path)
    assert sharded(x=floats(64, 0, 9), size=np.int32(24))["y"].shape == (0, 3, 3, 8)
