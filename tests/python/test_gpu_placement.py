"""What runs on a GPU, what stays on the host, and how seldom the host waits for a GPU."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from gpus import LoadedOnGpus, assert_agrees_on_gpus
from outputs import graph_of, read_saved_model, write_saved_model
from sharding import assert_same, export, export_v1, floats, shard, v1
from tensorflow.python.framework import op_def_registry

X = floats(8, 4)
WORDS = np.array([str(n).encode() for n in range(8)], object)
IDS = np.arange(24).reshape(8, 3) % 10
ROWS = 20_000


@pytest.fixture
def on_gpus(graphshard, tmp_path):
    def make(function, inputs, held=(), *flags, mesh=2):
        model = export(tmp_path / "model", function, inputs, held)
        return shard(graphshard, model, mesh, "--devices", "gpu", *flags)

    return make


def gpus_of(activity, op):
    return {kernel.gpu for kernel in activity.kernels if kernel.op == op}


def nodes_in(graph):
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def repeat(times, step, *values):
    return tf.while_loop(
        lambda i, *_: i < times, lambda i, *v: (i + 1, *step(i, *v)), (0, *values)
    )[1:]


@pytest.mark.parametrize(("pin", "gpus"), [("", {0}), ("CPU", set())])
def test_sampling_runs_on_the_first_gpu_unless_it_is_pinned(on_gpus, pin, gpus):
    w = tf.Variable(floats(4, 16) * 1e6)

    def sample(x):
        logits = x @ w
        with tf.device(pin):
            drawn = tf.random.categorical(logits, 1)
        return x * tf.cast(drawn, tf.float32)

    activity = assert_agrees_on_gpus(on_gpus(sample, {"x": X}, [w]), {"x": X}, eager=False)
    assert gpus_of(activity, "Multinomial") == gpus
    assert gpus or sum(copy.bytes for copy in activity.to_host) > 8 * 16 * 4
    assert not gpus or all(copy.dtype == "float" for copy in activity.to_host)


def test_a_batch_function_keeps_its_variable_and_is_split(on_gpus):
    w = tf.Variable(floats(4, 4))
    batched = tf.nondifferentiable_batch_function(1, 8, 10)(lambda x: x @ w)
    activity = assert_agrees_on_gpus(on_gpus(lambda x: batched(x), {"x": X}, [w]), {"x": X})
    assert gpus_of(activity, "MatMul") == {0, 1}


def rename_ops(path, names):
    saved = read_saved_model(path)
    for node in nodes_in(saved.meta_graphs[0].graph_def):
        node.op = names.get(node.op, node.op)
    for old, new in names.items():
        if definition := op_def_registry.get(old):
            listed = saved.meta_graphs[0].meta_info_def.stripped_op_list.op.add()
            listed.CopyFrom(definition)
            listed.name = new
    write_saved_model(path, saved)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_custom_op_takes_the_first_gpu_if_it_has_a_kernel_there(graphshard, tmp_path, in_loop):
    def step(_, x):
        return [tf.math.erf(x) - tf.raw_ops.NthElement(input=x, n=1)[:, None]]

    model = export(
        tmp_path / "model", lambda x: repeat(2, step, x) if in_loop else step(0, x), {"x": X}
    )
    # NthElement has no kernel for GPUs.
    custom = {"Erf": "MyErf", "NthElement": "MyNthElement"}
    rename_ops(model, custom)
    sharded = shard(graphshard, model, 2, "--devices", "gpu")
    for path in model, sharded.path:
        rename_ops(path, {new: old for old, new in custom.items()})
    assert gpus_of(assert_agrees_on_gpus(sharded, {"x": X}), "Erf") == {0}


def label(x):
    return tf.strings.as_string(tf.argmax(x, 1))


def a_lookup_in_a_map(x, words):
    ids = tf.map_fn(lambda word: tf.strings.to_hash_bucket_fast(word, 4), words, tf.int64)
    return tf.gather(x, ids, batch_dims=1)


def a_list_across_an_exchange(x, words):
    texts = tf.TensorArray(tf.string, 2).write(0, words)
    centred = x - tf.reduce_mean(x, 0)
    return texts.write(1, label(centred - tf.reduce_max(centred, 0) * 0.5)).stack()


def a_list_in_a_loop_that_spans_devices(x, words):
    def step(i, x, texts):
        x -= 0.5 * tf.reduce_mean(x, 0)
        return x, tf.cond(i > 0, lambda: texts.write(i, label(x)), lambda: texts.write(i, words))

    return repeat(3, step, x, tf.TensorArray(tf.string, 3))[1].stack()


def a_list_in_nested_loops(x, words):
    def step(i, y, texts):
        y = tf.tanh(y)
        return y, tf.cond(i > 0, lambda: texts.write(i, words), lambda: texts.write(i, label(y)))

    texts = tf.TensorArray(tf.string, 2)
    y, texts = repeat(2, lambda _, *values: repeat(2, step, *values), x, texts)
    return y, texts.stack()


def an_optional_of_strings(x, words):
    empty = tf.experimental.Optional.empty
    maybe = tf.cond(
        tf.reduce_sum(x * x) > 0,
        lambda: tf.experimental.Optional.from_value(words),
        lambda: empty(tf.TensorSpec([8], tf.string)),
    )
    return maybe.get_value()


def a_dataset_from_a_conditional(x, words):
    rows = tf.data.Dataset.from_tensor_slices((tf.tanh(x), words))
    some = tf.cond(tf.reduce_sum(x * x) > 0, lambda: rows.take(3), lambda: rows.skip(1))
    return some.reduce(0.0, lambda total, row: total + row[0][0] * tf.strings.to_number(row[1]))


def an_iterator_in_a_loop(x, words):
    batches = iter(tf.data.Dataset.from_tensor_slices((x, words)).batch(4, drop_remainder=True))

    def step(_, total):
        rows, texts = batches.get_next_as_optional().get_value()
        return [total + tf.reduce_sum(tf.tanh(rows)) + tf.strings.to_number(texts[0])]

    return repeat(2, step, 0.0)


@pytest.mark.parametrize(
    "function",
    [
        a_lookup_in_a_map,
        a_list_across_an_exchange,
        a_list_in_a_loop_that_spans_devices,
        a_list_in_nested_loops,
        an_optional_of_strings,
        a_dataset_from_a_conditional,
        an_iterator_in_a_loop,
    ],
)
def test_strings_and_datasets_stay_on_the_host(on_gpus, function):
    inputs = {"x": X, "words": WORDS}
    activity = assert_agrees_on_gpus(on_gpus(function, inputs), inputs)
    assert activity.kernels, "the arithmetic has followed the strings to the host"


def test_each_gpu_of_a_cluster_uses_its_own_host(graphshard, tmp_path):
    (tmp_path / "cluster").write_text('{"worker": ["a:1", "b:1"]}')
    model = export(tmp_path / "model", a_list_in_nested_loops, {"x": X, "words": WORDS})
    flags = ["--devices", "gpu", "--cluster", tmp_path / "cluster"]
    graph = graph_of(shard(graphshard, model, 4, *flags).path)
    functions = {f.signature.name: f.node_def for f in graph.library.function}

    def devices_within(node):
        for attr in node.attr.values():
            for named in [attr.func, *attr.list.func]:
                for inner in functions.get(named.name, []):
                    yield from filter(None, [inner.device, *devices_within(inner)])

    second = {d for node in graph.node if "task:1" in node.device for d in devices_within(node)}
    assert {device.removeprefix("/job:worker/task:1/device:") for device in second} == {
        "CPU:0",
        "GPU:0",
        "GPU:1",
    }


def pinned_trainer(optimizer):
    with tf.device("CPU"):
        table = tf.Variable(floats(ROWS, 16), name="table")
    w = tf.Variable(floats(16, 16), name="w")

    def step(ids):
        with tf.GradientTape() as tape:
            with tf.device("CPU"):
                rows = tf.nn.embedding_lookup(table, ids)
            with tf.device("GPU:1"):
                hidden = tf.matmul(rows, w, name="hidden")
            loss = tf.reduce_mean(tf.tanh(hidden) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, [table, w]), [table, w], strict=True))
        return loss

    return step, {"ids": IDS}, [table, w, optimizer]


def soft_results(path, calls):
    """Of a model that names a GPU."""
    with v1.Session(graph=tf.Graph(), config=v1.ConfigProto(allow_soft_placement=True)) as session:
        ends = v1.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
        feeds = {ends.inputs["ids"].name: IDS}
        return [{"y0": session.run(ends.outputs["y0"].name, feeds)} for _ in range(calls)]


@pytest.mark.parametrize("flags", [[], ["--shard-update"]])
@pytest.mark.parametrize("optimizer", [tf_keras.optimizers.Adam, tf_keras.optimizers.Adagrad])
def test_a_pinned_table_and_its_slots_never_reach_a_gpu(on_gpus, tmp_path, optimizer, flags):
    sharded = on_gpus(*pinned_trainer(optimizer(0.1)), *flags)
    loaded = LoadedOnGpus(sharded.path)
    peaks = []
    for want in soft_results(sharded.original, 3):
        assert_same(want, loaded(ids=IDS))
        peaks.append(loaded.activity.peak)
    assert gpus_of(loaded.activity, "BatchMatMulV2") == {0, 1}
    loaded.save(tmp_path / "saved")
    peaks.append(loaded.activity.peak)
    loaded.restore(tmp_path / "saved")
    assert max(*peaks, loaded.activity.peak) < ROWS
    assert all(device["variable_bytes"] < ROWS for device in sharded.summary["devices"])
    kept, dropped = (note for note in sharded.summary["notes"] if "pins" in note)
    assert "table" in kept
    assert "dropped" in dropped and "hidden" in dropped


def test_a_layout_wins_over_a_pin(on_gpus):
    sharded = on_gpus(*pinned_trainer(tf_keras.optimizers.SGD(0.1)), "--layout", "table=data")
    assert all(device["variable_bytes"] > ROWS * 32 for device in sharded.summary["devices"])


def test_a_graph_pins_a_variable_by_its_handle(graphshard, tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [8, 4])
        with tf.device("/cpu:0"):
            pinned = v1.get_variable("pinned", [4, 4], use_resource=False)
        return {"x": x}, {"y": x @ pinned @ v1.get_variable("free", [4, 4])}

    sharded = shard(graphshard, export_v1(tmp_path / "model", build), 2, "--devices", "gpu")
    assert gpus_of(assert_agrees_on_gpus(sharded, {"x": X}, eager=False), "MatMul") == {0, 1}
    assert [device["variable_bytes"] for device in sharded.summary["devices"]] == [64, 64]


def test_a_model_that_is_wholly_on_the_cpu_pins_nothing(on_gpus):
    table = tf.Variable(floats(10, 4), name="table")

    def predict(ids):
        with tf.device("CPU"):
            return tf.gather(table, ids) @ tf.transpose(X)

    sharded = on_gpus(predict, {"ids": IDS}, [table])
    assert [device["variable_bytes"] for device in sharded.summary["devices"]] == [160, 160]
    assert any("dropped" in note for note in sharded.summary["notes"])


@pytest.mark.parametrize("spans_devices", [False, True])
@pytest.mark.parametrize("start", [np.int32(0), np.int64(2**40)])
def test_a_loop_counts_in_host_memory(on_gpus, start, spans_devices):
    w = tf.Variable(floats(4, 4))

    def step(i, x):
        x = tf.cond(i % 2 == 0, lambda: tf.tanh(x @ w), lambda: x * 0.5)
        x = tf.reshape(x, tf.shape(x, tf.int64))
        return i + 1, x - tf.reduce_mean(x, 0) if spans_devices else x

    def loop(x):
        return tf.while_loop(lambda i, _: i < start + 20, step, (start, x), maximum_iterations=30)

    activity = assert_agrees_on_gpus(on_gpus(loop, {"x": X}, [w]), {"x": X})
    # TensorFlow tells the host of a loop's end with a few empty tensors.
    assert [copy.bytes for copy in activity.to_host if copy.bytes] == [X.nbytes]
    assert len(activity.to_host) < 10


@pytest.mark.parametrize("flags", [[], ["--shard-weights"], ["--collectives", "nccl"]])
def test_a_training_step_copies_only_its_result_to_the_host(on_gpus, flags):
    weights = [tf.Variable(floats(4, 513)), tf.Variable(floats(513, 7))]

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.tanh(x @ weights[0]) @ weights[1]) ** 2)
        for w, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            w.assign_sub(1e-3 * gradient)
        return loss

    sharded = on_gpus(step, {"x": tf.TensorSpec([None, 4])}, weights, *flags, mesh=4)
    activity = assert_agrees_on_gpus(sharded, {"x": X}, {"x": X[:5]}, eager=False)
    assert [(copy.dtype, copy.bytes) for copy in activity.to_host] == [("float", 4)]
