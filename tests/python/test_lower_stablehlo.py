"""`lower --emit stablehlo`: a TPU graph runs under JAX, with a device for each replica."""

import json

import numpy as np
import pytest
import tensorflow as tf
import test_lower_strategy
import tpu_models
from sharding import new_graph, tensors_of, v1
from strategies import (
    all_sum,
    copies_of,
    fed,
    mirrored,
    repeat,
    run_on_each,
    tpu_strategy,
)
from tensorflow.python.tpu.ops import tpu_ops
from test_lower_strategy import flat

import graphshard as gs

# The cases that XLA cannot run, and what the refusal says.
REFUSED = {
    "a_step_gives_a_variable_its_first_value": "DestroyResourceOp",
    "host_work_with_variables_loops_and_gradients": "XLA has no host",
    "strings_and_tables_go_to_the_host": "XLA has no string tensors",
    "batches_of_different_sizes": "tensors of different shapes",
    "a_dataset_whose_last_batch_is_short": "MakeIterator",
    "an_iterator_that_prefetches_to_the_devices": "IteratorGetNext",
    "compiled_functions_on_a_tpu_device": "XLA has no string tensors",
}


@pytest.fixture
def lower(graphshard, tmp_path):
    """Makes a signature of each list of fetches. Gives a function for each, or the refusal."""

    def lowered(graph, *calls, inputs=(), status=0):
        with graph.as_default():
            calls = [[ending(fetch) for fetch in tf.nest.flatten(call)] for call in calls]
            meta = v1.train.export_meta_graph()
        for number, call in enumerate(calls):
            signature = v1.saved_model.build_signature_def(
                {x.op.name: describe(x) for x in inputs},
                {f"y{i}": describe(y) for i, y in enumerate(call)},
            )
            meta.signature_def[f"call{number}"].CopyFrom(signature)
        (tmp_path / "in.meta").write_bytes(meta.SerializeToString())
        words = ["lower", tmp_path / "in.meta", "-o", tmp_path / "out", "--emit", "stablehlo"]
        done = graphshard(*words, status=status)
        if status:
            assert not (tmp_path / "out").exists()
            return done.stderr
        model = gs.load(tmp_path / "out")

        def runner(number):
            def run(**feeds):
                results = model.signatures[f"call{number}"](**feeds)
                return [np.array(results[f"y{i}"]) for i in range(len(results))]

            return run

        return [runner(number) for number in range(len(calls))]

    return lowered


def describe(tensor):
    shape, dtype = tensor.shape.as_proto(), tensor.dtype.as_datatype_enum
    return v1.TensorInfo(name=tensor.name, dtype=dtype, tensor_shape=shape)


def ending(fetch):
    if tf.is_tensor(fetch):
        return tf.identity(fetch)
    with tf.control_dependencies([fetch]):
        return tf.identity(0)


def replicate(computation, *inputs):
    return v1.tpu.replicate(computation, [[x] for x in inputs])


def placeholders(count, shape, dtype=tf.float32):
    return [v1.placeholder(dtype, shape, f"x{replica}") for replica in range(count)]


def feeds(*values):
    return {f"x{replica}": value for replica, value in enumerate(values)}


@pytest.mark.parametrize("build", test_lower_strategy.CASES)
def test_a_traced_program_gives_its_values(lower, build, request):
    with tf.Graph().as_default() as graph:
        steps = build()
    calls = [fetches for fetches, _ in steps]
    if words := REFUSED.get(request.node.callspec.id):
        assert words in lower(graph, *calls, status=1)
        return
    for run, (_, want) in zip(lower(graph, *calls), steps, strict=True):
        got = run()
        if want is not None:
            np.testing.assert_allclose(flat(got), flat(want), 1e-4, 1e-4, strict=True)


def test_eight_replicas_train_like_the_plain_model(tmp_path):
    ids, labels = tpu_models.batches(3)
    with new_graph(v2_flow=False), v1.Session() as session:
        tpu_models.build_plain()
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        saver.save(session, str(tmp_path / "start"))
        losses = [
            session.run("loss:0", {"ids:0": i, "labels:0": t})
            for i, t in zip(ids, labels, strict=True)
        ]
        weights = tensors_of(saver.save(session, str(tmp_path / "want")))
    with new_graph(v2_flow=False), v1.variable_scope("", use_resource=True):
        v1.train.create_global_step()
        batch = [v1.placeholder(tf.int32, ids[0].shape, name) for name in ("ids", "labels")]
        (each,) = v1.tpu.shard(
            lambda *rows: tpu_models.train_step(*rows, v1.tpu.CrossShardOptimizer, 1)[None],
            batch,
            tpu_models.REPLICAS,
        )
        tf.reduce_mean(each, name="loss")
        v1.train.export_meta_graph(str(tmp_path / "tpu.meta"), saver_def=v1.train.Saver().saver_def)

    model = gs.lower(
        tmp_path / "tpu.meta",
        tmp_path / "out",
        emit="stablehlo",
        checkpoint=tmp_path / "start",
        feeds=["ids", "labels"],
        fetches=["loss"],
    )
    got = [model(ids=i, labels=t)["loss"] for i, t in zip(ids, labels, strict=True)]
    np.testing.assert_allclose(got, losses, 1e-4)
    trained = tensors_of(model.save_checkpoint(tmp_path / "got"))
    for key, want in weights.items():
        np.testing.assert_allclose(trained[key], want, 1e-3, 1e-5, err_msg=key)
    assert model.mesh.shape["replica"] == tpu_models.REPLICAS
    # One copy of the step serves all replicas.
    manifest = json.loads((tmp_path / "out/graphshard_stablehlo.json").read_text())
    module = tmp_path / "out" / manifest["signatures"]["serving_default"]["module"]["file"]
    assert module.read_text().count("stablehlo.dot_general") < 40


def test_groups_and_open_sizes(lower):
    def step(x):
        groups = [[3, 0], [1, 2]]
        return (
            tpu_ops.cross_replica_sum(x, groups),
            tpu_ops.all_to_all(x, 0, 0, 2, groups),
            tpu_ops.collective_permute(x, [[0, 1], [1, 3]]),
        )

    with tf.Graph().as_default() as graph:
        xs = placeholders(4, [None])
        ends = v1.tpu.replicate(step, [[x] for x in xs])
    (run,) = lower(graph, ends, inputs=xs)
    for size in (2, 6):
        x = np.arange(4 * size, dtype="f4").reshape(4, size)
        got = run(**feeds(*x))
        first, second = np.split(x, 2, 1)
        np.testing.assert_array_equal(
            got[0::3], [x[0] + x[3], x[1] + x[2], x[1] + x[2], x[0] + x[3]]
        )
        np.testing.assert_array_equal(got[1], [*second[3], *second[0]])
        np.testing.assert_array_equal(got[4], [*first[1], *first[2]])
        np.testing.assert_array_equal(got[2::3], [0 * x[0], x[0], 0 * x[0], x[1]])
    with pytest.raises(gs.CallError, match="cannot share a dimension of size 3"):
        run(**feeds(*np.ones((4, 3), "f4")))


def test_replicas_loop_on_their_own_unless_they_exchange_values(lower):
    def doubling(add):
        return lambda x: tf.while_loop(lambda y: y < 10, lambda y: [add(y)], [x])

    with tf.Graph().as_default() as graph:
        xs = placeholders(2, [])
        alone = replicate(doubling(lambda y: y + y), *xs)
        together = replicate(doubling(tpu_ops.cross_replica_sum), *xs)
    run_alone, run_together = lower(graph, alone, together, inputs=xs)
    assert run_alone(**feeds(1.0, 7.0)) == [16, 14]
    assert run_together(**feeds(1.0, 2.0)) == [12, 12]
    with pytest.raises(gs.CallError, match="disagree on its condition"):
        run_together(**feeds(1.0, 20.0))


def test_a_cluster_that_fails_on_one_replica_stores_nothing(lower):
    with tf.Graph().as_default() as graph:
        s = tpu_strategy()
        total, places = mirrored(s, 1.0), placeholders(2, [], tf.int32)

        def step(place):
            with tf.control_dependencies([total.assign_add(1.0)]):
                y = tf.while_loop(
                    lambda y: y < 3, lambda y: [y + tf.gather([1.0, 1.0], place)], [fed(0.0)]
                )[0]
            return tf.cond(y > 2, lambda: all_sum(y), lambda: y)

        calls = run_on_each(s, step, places), copies_of(total)
    run, read = lower(graph, *calls, inputs=places)
    assert run(**feeds(0, 1)) == [6, 6]
    with pytest.raises(gs.CallError, match="Gather"):
        run(**feeds(0, 5))
    assert read(**feeds(0, 0)) == [2, 2]


def test_replicas_draw_their_own_numbers(lower):
    with tf.Graph().as_default() as graph:

        def step():
            in_loop = repeat(2, lambda y: y + tf.random.normal([], seed=2))
            return tf.random.uniform([2], seed=1), tf.random.truncated_normal([2]), in_loop

        ends = run_on_each(tpu_strategy(4), step)
    (run,) = lower(graph, ends)
    numbers = flat([run(), run()])
    assert len(set(numbers)) == len(numbers) == 2 * 4 * 5


def test_clusters_of_two_sizes_are_refused(lower):
    with tf.Graph().as_default() as graph:
        ends = [replicate(tf.square, *[fed(1.0)] * count) for count in (2, 3)]
    assert "have 2 and 3 replicas" in lower(graph, ends, status=1)


@pytest.mark.parametrize("flag", ["--shard-update", "--devices=gpu"])
def test_flags_for_tensorflow_are_refused(graphshard, tmp_path, flag):
    words = ["lower", tmp_path / "in.pb", "-o", tmp_path / "out", "--emit=stablehlo", flag]
    assert f"takes no {flag.split('=')[0]}" in graphshard(*words, status=2).stderr
