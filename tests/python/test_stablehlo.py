"""Whole models as StableHLO, run by JAX, against the original in TensorFlow."""

import concurrent.futures
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from sharding import (
    Loaded,
    assert_same,
    export,
    export_v1,
    floats,
    layouts,
    new_graph,
    tensors_of,
    v1,
)
from step_models import IDS, LOSSES, STEPS, X, export_step, plain, tied

import graphshard as gs

EMIT = ["--emit", "stablehlo"]


@pytest.fixture
def emitted(graphshard, tmp_path):
    def load(model, mesh, *flags, name="out"):
        graphshard("shard", model, "-o", tmp_path / name, "--mesh", mesh, *EMIT, *flags)
        return gs.load(tmp_path / name)

    return load


@pytest.fixture
def refusal(graphshard, tmp_path):
    def message(model, *flags, status=1):
        words = ["shard", model, "-o", tmp_path / "out", "--mesh", "2", *EMIT, *flags]
        done = graphshard(*words, status=status)
        assert not (tmp_path / "out").exists()
        return done.stderr

    return message


def assert_agrees(model, sharded, *calls):
    original = Loaded(model)
    for inputs in calls:
        assert_same(original(**inputs), sharded(**inputs))
    if sharded._runner.manifest.variables:
        saved = sharded.save_checkpoint(model.parent / "got/step")
        assert_same(original.save(model.parent / "want"), tensors_of(saved))


@pytest.mark.parametrize(
    ("loss", "step", "flags"),
    [
        ("normalized", "clipped_step", "5 --shard-weights"),
        ("dropped", "guarded_step", "2 --micro-batches 4 --recompute"),
        ("tied", "repeated_step", "3 --shard-update"),
        ("across_rows", "twice_step", "5 --micro-batches 2"),
        ("recurrent", "clipped_step", "data=2,model=2 --auto"),
        ("barrier_in_loop", "clipped_step", "5 --micro-batches 3"),
    ],
)
def test_steps_train_alike(loss, step, flags, emitted, tmp_path):
    model, inputs = export_step(tmp_path, LOSSES[loss], STEPS[step])
    assert_agrees(model, emitted(model, *flags.split()), inputs, inputs)


def test_each_shape_gets_a_module_once(emitted, tmp_path, monkeypatch):
    model, _ = export_step(tmp_path, LOSSES["normalized"], any_batch=True)
    sharded, asked, specialize = emitted(model, "3", "--batch", "12"), [], gs._core.specialize
    monkeypatch.setattr(gs._core, "specialize", lambda *x: asked.append(x[2]) or specialize(*x))
    assert_agrees(model, sharded, *({"x": X[:rows]} for rows in (12, 2, 7, 2)))
    assert asked == [((2, 12),), ((7, 12),)]


def test_padding_reaches_no_result(emitted, tmp_path):
    def reduced(x, y):
        soft = tf.nn.softmax(x, 0)
        sums = tf.reduce_max(-x * x, 0), tf.reduce_prod(x, 0), tf.argmin(x * x, 0), tf.cumsum(x)
        return soft, sums, tf.math.top_k(x[:, 0], 3), tf.math.log(tf.abs(y)) @ tf.transpose(x)

    inputs = {"x": floats(7, 5), "y": floats(2, 5)}
    model = export(tmp_path / "model", reduced, inputs)
    assert_agrees(model, emitted(model, "a=4,b=2", *layouts("x=a,b", "y=a,b")), inputs)


def test_int64_and_unseeded_numbers(emitted, tmp_path):
    tf.random.set_seed(None)
    inputs = {"x": np.arange(6) + 2**40}
    model = export(tmp_path / "model", lambda x: (x * 3, tf.random.normal([6, 50])), inputs)
    sharded = emitted(model, "3")
    first, second = (sharded(**inputs) for _ in range(2))
    assert np.array_equal(first["y0"], inputs["x"] * 3) and first["y0"].dtype == np.int64
    drawn = np.concatenate([first["y1"], second["y1"], gs.load(sharded.path)(**inputs)["y1"]])
    assert len(np.unique(drawn)) > 890 and abs(drawn.std() - 1) < 0.15


@pytest.mark.parametrize("mesh", ["1", "3"])
def test_a_bad_index_is_an_error_and_writes_nothing(mesh, emitted, tmp_path):
    model, inputs = export_step(tmp_path, tied)
    sharded = emitted(model, mesh, *layouts("table=data"))
    with pytest.raises(gs.CallError, match=r"'Gather' .*: an index is out of range"):
        sharded(ids=np.append(IDS[1:], 20))
    got, first = map(
        tensors_of, (sharded.save_checkpoint(tmp_path / "c"), model / "variables/variables")
    )
    assert_same(*({k: x for k, x in each.items() if "steps" not in k} for each in (first, got)))
    assert np.isfinite(sharded(**inputs)["y0"])


def test_an_assertion_fails_where_its_branch_or_iteration_runs(emitted, tmp_path):
    def halved(x):
        def body(y):
            with tf.control_dependencies([tf.debugging.assert_all_finite(y, "not finite")]):
                return [y / 2]

        check = tf.debugging.assert_positive(tf.reduce_sum(x), "no weight")
        with tf.control_dependencies([check]):
            return tf.while_loop(lambda y: tf.reduce_max(y) > 1, body, [tf.identity(x)])

    good = {"x": np.float32([8, 1, 3])}
    model = export(tmp_path / "model", halved, good)
    sharded = emitted(model, "2")
    for bad, message in (
        (-good["x"], "assertion failed"),
        (np.float32([1, 1, np.inf]), "not finite"),
    ):
        with pytest.raises(gs.CallError, match=message):
            sharded(x=bad)
    assert_agrees(model, sharded, good)


def test_no_device_writes_after_another_has_failed_for_another_result(emitted, tmp_path):
    w = tf.Variable(np.zeros((4, 2), "f4"))

    def step(x, ids):
        w.scatter_update(tf.IndexedSlices(tf.ones([2, 2]), ids))
        return tf.debugging.check_numerics(x, "not finite")

    def scattered_then_counted(x, ids):
        with tf.control_dependencies([w.scatter_add(tf.IndexedSlices(x[:2], ids))]):
            return w.assign_add(tf.ones([4, 2]))

    good = {"x": floats(4, 2), "ids": np.int32([0, 3])}
    nan_on_one_device = np.float32([[1, 1], [1, 1], [1, 1], [np.nan, 1]])
    for function, bad in (
        (step, {"x": nan_on_one_device}),
        (scattered_then_counted, {"ids": np.int32([0, -1])}),
    ):
        model = export(tmp_path / function.__name__, function, good, [w])
        sharded = emitted(model, "2", name=f"{function.__name__}_out")
        with pytest.raises(gs.CallError):
            sharded(**good | bad)
        held = sharded._runner._state.arrays["variable/0"]
        first, second = (np.array(shard.data) for shard in held.addressable_shards)
        np.testing.assert_array_equal(first, second)
        assert not first[1].any()


def test_empty_inputs_and_a_compiled_gather_out_of_range(emitted, tmp_path):
    def depthwise(x, kernel):
        return tf.nn.depthwise_conv2d(x, kernel, [1, 1, 1, 1], "SAME"), tf.shape(x)

    empty = {"x": floats(2, 3, 3, 0), "kernel": floats(2, 2, 0, 1)}
    specs = {key: tf.TensorSpec([*x.shape[:2], None, None]) for key, x in empty.items()}
    got = emitted(export(tmp_path / "empty", depthwise, specs), "2", name="first")(**empty)
    assert sorted(np.shape(y) for y in got.values()) == [(2, 3, 3, 0), (4,)]

    gather = tf.function(tf.gather, jit_compile=True)
    inputs = {"x": floats(3, 2), "ids": np.int32([7, -2, 1])}
    model = export(tmp_path / "gather", lambda x, ids: gather(x, ids), inputs)
    assert_agrees(model, emitted(model, "1"), inputs)


def test_nan_passes_a_mask_and_never_wins_a_scatter(emitted, tmp_path):
    def step(x, y):
        rows = [[0], [1], [1], [3]]
        extremes = tf.tensor_scatter_nd_min(y, rows, x), tf.tensor_scatter_nd_max(y, rows, x)
        return x * tf.cast(y > 1, tf.float32), *extremes

    inputs = {"x": np.float32([np.nan, np.nan, 0, 5]), "y": np.float32([1, 2, 3, np.nan])}
    got = emitted(export(tmp_path / "model", step, inputs), "2")(**inputs)
    expected = [[np.nan, np.nan, 0, 0], [1, 0, 3, np.nan], [1, 2, 3, np.nan]]
    np.testing.assert_array_equal([got[key] for key in sorted(got)], expected)


def test_a_fourier_transform_is_gathered_along_a_later_dimension(emitted, tmp_path):
    inputs = {"x": floats(3, 6, 4).astype("c8")}
    model = export(tmp_path / "model", lambda x: tf.signal.fft(x), inputs)
    assert_agrees(model, emitted(model, "a=2", "--layout", "x=_,a"), inputs)


def test_micro_batches_do_not_share_a_tensor_array(refusal, tmp_path):
    with new_graph(v2_flow=False), v1.Session() as session:
        x, w = v1.placeholder(tf.float32, [4, 2]), tf.Variable(floats(4, 2))

        def iteration(i, array):
            with tf.control_dependencies([w.assign_sub(x)]):  # It needs the whole batch.
                return i + 1, array.write(i, x)

        _, array = tf.while_loop(lambda i, _: i < 3, iteration, (0, tf.TensorArray(tf.float32, 3)))
        session.run(w.initializer)
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": array.read(2)})
    assert "outlive the micro-batch" in refusal(tmp_path / "model", "--micro-batches", "2")


def test_an_empty_micro_batch_does_not_hide_a_failure(emitted, tmp_path):
    def checked(ids):
        with tf.control_dependencies([tf.Assert(tf.reduce_all(ids >= 0), ["negative"])]):
            return ids + 1

    model = export(tmp_path / "model", checked, {"ids": tf.TensorSpec([None], tf.int32)})
    with pytest.raises(gs.CallError, match="negative"):
        emitted(model, "2", "--micro-batches", "5")(np.int32([0, -1]))


@pytest.mark.parametrize(
    "optimizer", [tf_keras.optimizers.Adam, tf_keras.optimizers.legacy.Adagrad]
)
def test_sparse_updates_of_keras_2(optimizer, emitted, tmp_path):
    table = tf_keras.layers.Embedding(20, 4, name="words")
    kind = optimizer(0.1)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(table(ids)))
        kind.apply_gradients(zip(tape.gradient(loss, table.weights), table.weights, strict=True))
        return loss

    ids = np.int32([3, 7, 3, 19, 0, 3])
    model = export(tmp_path / "model", step, {"ids": ids}, [table, kind])
    sharded = emitted(model, "3", *layouts("words/embeddings=data"))
    assert_agrees(model, sharded, {"ids": ids}, {"ids": ids[::-1] // 2})


def test_a_loop_of_tensorflow_1_with_its_gradient_and_a_default(emitted, tmp_path):
    def build():
        x, scale = v1.placeholder(tf.float32, [3, 5, 4]), v1.placeholder_with_default(2.0, [])
        w = v1.get_variable("w", [4, 4], partitioner=v1.fixed_size_partitioner(2)).as_tensor()
        y = tf.scan(lambda h, row: tf.tanh(h @ w + row * scale), x)
        return {"x": x, "scale": scale}, dict(enumerate_keys(y, *tf.gradients(y**2, [x, w])))

    def enumerate_keys(*tensors):
        return ((f"y{n}", tensor) for n, tensor in enumerate(tensors))

    model, x = export_v1(tmp_path / "model", build), floats(3, 5, 4)
    sharded = emitted(model, "2", *layouts("x=_,data"))
    assert_agrees(model, sharded, {"x": x}, {"x": x, "scale": np.float32(3)})


def test_checkpoints_pass_between_meshes_and_back_ends(emitted, tmp_path):
    model, inputs = export_step(tmp_path, plain)
    first, second = emitted(model, "5", "--shard-weights"), emitted(model, "2", name="other")
    first(**inputs)
    for _ in range(3):
        prefix = first.save_checkpoint(tmp_path / "run/step")
    assert tf.train.latest_checkpoint(tmp_path / "run") == prefix
    second.restore(tmp_path / "run")
    (original := Loaded(model)).restore(prefix)
    first.save(tmp_path / "saved")
    want = original(**inputs)
    for each in (first, second, gs.load(tmp_path / "saved")):
        assert_same(want, each(**inputs))

    (data,) = (file for file in (tmp_path / "run").glob("step.data-00000-*"))
    data.write_bytes(data.read_bytes()[:-1] + b"!")
    other = tf.train.Checkpoint(w=tf.Variable(0.0)).write(str(tmp_path / "strange"))
    for bad, message in ((prefix, "checksum"), (other, "does not fit the model: it lacks")):
        with pytest.raises(gs.ModelError, match=message):
            second.restore(bad)
    assert_same(original(**inputs), second(**inputs))


def test_threads_take_turns_and_buffers_are_donated(emitted, tmp_path):
    model, inputs = export_step(tmp_path, plain)
    sharded, original = emitted(model, "2", "--shard-weights"), Loaded(model)
    before = list(sharded._runner.state.arrays.values())
    rows = jax.device_put(X, jax.NamedSharding(sharded.mesh, jax.P(None, "data")))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        losses = pool.map(lambda x: float(sharded(x)["y0"]), [X, rows] * 4)
    want = [original(**inputs)["y0"] for _ in range(8)]
    np.testing.assert_allclose(sorted(losses), sorted(want), rtol=1e-4)
    assert sum(array.is_deleted() for array in before) == 9


def test_the_folder_does_not_grow_with_the_mesh(graphshard, tmp_path):
    inputs = {"x": tf.TensorSpec([1024, 12])}
    model, sizes = export(tmp_path / "model", lambda x: tf.reduce_mean(x * x, 0), inputs), []
    for mesh in ("2", "64"):
        graphshard("shard", model, "-o", out := tmp_path / mesh, "--mesh", mesh, *EMIT)
        sizes.append(sum(file.stat().st_size for file in out.rglob("*.*") if file.is_file()))
        assert "all_gather" not in next(out.rglob("*.mlir")).read_text()
    assert sizes[1] < sizes[0] + 400


def test_it_runs_and_freezes_without_tensorflow(graphshard, tmp_path):
    model, inputs = export_step(tmp_path, plain)
    graphshard("shard", model, "-o", tmp_path / "out", "--mesh", "3", "--shard-update", *EMIT)
    np.save(tmp_path / "x", X)
    script = """if True:
        import sys; sys.modules["tensorflow"] = None
        import graphshard, jax, numpy as np
        model, x = graphshard.load("out"), np.load("x.npy")
        exported, read, changed = model.export()
        frozen = jax.export.deserialize(exported.serialize())
        for _ in range(2):
            (loss,), changed, _ = frozen.call([x], read, changed)
            print(float(loss), float(model(x)["y0"]))
        model.save_checkpoint("run/step")
    """
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, env=environment
    )
    assert done.returncode == 0, done.stderr.decode()
    original = Loaded(model)
    want = np.repeat([original(**inputs)["y0"] for _ in range(2)], 2)
    np.testing.assert_allclose(list(map(float, done.stdout.split())), want, rtol=1e-4)


def test_a_function_in_memory_and_verify(graphshard, tmp_path):
    w = tf.Variable(floats(12, 3))

    def step(x, scale):
        return {"y": x @ w.assign(w * 0.5), "same": [scale]}

    sharded = gs.shard(step, (X, np.float32(2)), mesh=5, emit="stablehlo", output=tmp_path / "out")
    got = sharded(X, np.float32(3))
    np.testing.assert_allclose(got["y"], X @ w.numpy() / 2, rtol=1e-4, atol=1e-5)
    assert isinstance(got["y"], jax.Array) and got["same"] == [3]
    assert gs.verify(sharded, steps=2).variables.compared == 1
    w.assign(w + 1)
    other = gs.shard(step, (X, np.float32(2)), mesh=1, output=tmp_path / "other")
    assert "differ" in graphshard("verify", other.origin.path, tmp_path / "out", status=1).stdout


def test_what_xla_cannot_run_is_listed(refusal, tmp_path):
    def build():
        text, x = v1.placeholder(tf.string, [2]), v1.placeholder(tf.float32, [4])
        outputs = tf.strings.length(text, name="length"), tf.unique(x, name="kinds").y
        return {"text": text, "x": x}, {"n": outputs[0] + 1, "y": outputs[1] * 2}

    model = export_v1(tmp_path / "model", build)
    message = refusal(model)
    assert "'length' (StringLength): XLA has no string tensors; --feed length:0 cuts" in message
    assert "'kinds' (Unique): its result's shape depends on the values" in message
    assert "--pipeline" in refusal(model, "--pipeline", "data", status=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "needs a newer graphshard"),
        ({"checkpoint": "../model/variables/variables"}, "lies outside the folder"),
        ({"variables": 3}, "cannot be read"),
        ({"mesh": [{"name": "data", "size": 64}]}, "needs 64 devices, and JAX has 8"),
    ],
)
def test_a_manifest_that_cannot_be_followed(change, message, emitted, tmp_path):
    file = emitted(export_step(tmp_path, plain)[0], "2").path / "graphshard_stablehlo.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(gs.Error, match=message):
        gs.load(file.parent)
