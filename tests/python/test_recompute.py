"""--recompute: the same results, with fewer activations kept."""

import collections

import gpus
import numpy as np
import pytest
import tensorflow as tf
from sharding import Loaded, assert_same, estimate, export, export_v1, floats, layouts, shard, v1

ROWS, WIDTH, LAYERS = 256, 16, 16
X = floats(ROWS, WIDTH)


def weights(count=LAYERS, name="w"):
    return [tf.Variable(floats(WIDTH, WIDTH) / 4, name=f"{name}{i}") for i in range(count)]


def layer(x, w):
    return x + tf.sin(tf.tanh(x @ w)) / 2


def stack(ws, x, each=layer):
    for w in ws:
        x = each(x, w)
    return x


def descend(ws, forward, penalties=()):
    """One step on the mean square of `forward()`. Returns the loss and the gradients' norm."""
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(forward())) + sum(penalties)
    gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, ws)]
    for w, gradient in zip(ws, gradients, strict=True):
        w.assign_sub(0.01 * gradient)
    return loss, tf.linalg.global_norm(gradients)


def residual(ws, x):
    return descend(ws, lambda: stack(ws, x))


def u_shaped(ws, x):
    def forward():
        y, skipped = x, []
        for w in ws[: LAYERS // 2]:
            skipped.append(y := layer(y, w))
        return stack(ws[LAYERS // 2 :], y, lambda y, w: layer((y + skipped.pop()) / 2, w))

    return descend(ws, forward)


def attending(ws, x):
    def attend(y, w):
        return y + tf.nn.softmax(tf.matmul(y @ w, y, transpose_b=True) / 8) @ y / 4

    return descend(ws, lambda: stack(ws, tf.reshape(x, [-1, 32, WIDTH]), attend))


def with_dropout(ws, x):
    seeds = iter(range(1, 99))

    def drop(y, w):
        stateless = tf.nn.experimental.stateless_dropout(layer(y, w), 0.1, [next(seeds), 5])
        return tf.nn.dropout(stateless, 0.1, seed=next(seeds))

    return descend(ws[:8], lambda: stack(ws[:8], x, drop))


def with_penalties(ws, x):
    """The loss takes every layer's result at the end of the forward pass."""
    penalties = []

    def penalised(y, w):
        penalties.append(tf.reduce_mean(tf.square(y)) / 100)
        return layer(y, w)

    return descend(ws, lambda: stack(ws, x, penalised), penalties)


def normalised(ws, x):
    def normalise(y, w):
        mean, variance = tf.nn.moments(y := layer(y, w), 0)
        return (y - mean) * tf.math.rsqrt(variance + 0.1)

    return descend(ws[:8], lambda: stack(ws[:8], x, normalise))


def partly_by_hand(ws, x):
    def forward():
        return stack(ws[4:], tf.recompute_grad(lambda y: stack(ws[:4], y))(x))

    return descend(ws, forward)


def in_a_loop(ws, x):
    def body(i, *_):
        return i + 1, *residual(ws, x)

    return tf.while_loop(lambda i, *_: i < 2, body, (0, 0.0, 0.0))[1:]


def in_a_conditional(ws, x):
    return tf.cond(tf.reduce_max(x) > 0, lambda: residual(ws, x), lambda: (0.0, 0.0))


def twice(ws, x):
    return residual(ws[:8], x), residual(ws[:8], -x)


def adversarial(ws, x):
    maker, judge = ws[:4], ws[4:12]
    first = descend(judge, lambda: stack(judge, x) - stack(judge, stack(maker, x)))
    return first, descend(maker, lambda: stack(judge, stack(maker, -x)))


def recurrent(ws, x):
    """The body needs an invariant, a variable and the counter, which no list has."""

    def forward():
        def body(i, y):
            shift = tf.cast(i, tf.float32) / 10 + tf.reduce_mean(ws[2])
            return i + 1, layer(layer(y / 2 + x + shift, ws[0]), ws[1])

        return tf.while_loop(lambda i, _: i < LAYERS, body, (0, x), maximum_iterations=LAYERS)[1]

    return descend(ws[:2], forward)


def model_of(path, step, rows=ROWS):
    ws = weights()
    # tf.recompute_grad has no second derivative to save.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    return export(
        path / "model", lambda x: step(ws, x), {"x": tf.TensorSpec([rows, WIDTH])}, ws, options
    )


def peak(graphshard, model, mesh, *flags):
    return estimate(graphshard, model, mesh, "--devices", "gpu", *flags)["peak_bytes"]


def products_run(path, x=X):
    """How often TensorFlow runs a MatMul in one call."""
    loaded, run = Loaded(path), v1.RunMetadata()
    ends = loaded.meta.signature_def["serving_default"]
    traced = v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE)
    fetches = [tensor.name for tensor in ends.outputs.values()]
    loaded.session.run(fetches, {ends.inputs["x"].name: x}, traced, run)
    labels = [node.timeline_label for d in run.step_stats.dev_stats for node in d.node_stats]
    return sum("MatMul(" in label for label in labels)


def copied_ops(graphshard, model, *flags):
    dumps = model.parent / "dumps"
    graphshard("shard", model, "--mesh", "1", "--dry-run", "--dump-dir", dumps, *flags)
    lines = next(dumps.glob("*-recompute-after.gs")).read_text().splitlines()
    copies = [line for line in lines if "_recomputed=true" in line]
    return collections.Counter(line.split(" = ")[1].split("(")[0] for line in copies)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return model_of(tmp_path_factory.mktemp("plain"), residual)


# The skip connections stay, and short networks have less to gain.
SHARES = {
    residual: 0.45,
    u_shaped: 0.7,
    attending: 0.45,
    with_dropout: 0.6,
    with_penalties: 0.5,
    normalised: 0.6,
    partly_by_hand: 0.55,
    in_a_loop: 0.45,
    in_a_conditional: 0.45,
    twice: 0.65,
    adversarial: 0.7,
    recurrent: 0.45,
}


@pytest.mark.parametrize("step", SHARES)
def test_a_step_gives_the_same_with_less_memory(graphshard, tmp_path, step):
    model = model_of(tmp_path, step)
    original, loaded = Loaded(model), Loaded(shard(graphshard, model, "2", "--recompute").path)
    for x in (X, -X):
        assert_same(original(x=x), loaded(x=x))
    share = peak(graphshard, model, "1", "--recompute") / peak(graphshard, model, "1")
    assert share < SHARES[step]


@pytest.mark.parametrize("step", [residual, recurrent])
def test_the_batch_may_be_open(graphshard, tmp_path, step):
    """The shapes that the backward pass reads keep no tensor alive."""
    model = model_of(tmp_path, step, rows=None)
    shard(graphshard, model, "2", "--recompute").assert_agrees({"x": X}, {"x": X[:1]})
    flags = ["--batch", ROWS]
    assert peak(graphshard, model, "1", *flags, "--recompute") < 0.5 * peak(
        graphshard, model, "1", *flags
    )


def test_it_combines_with_split_weights(graphshard, plain):
    flags = [*layouts("w*[02468]=_,model", "w*[13579]=model"), "--shard-weights", "--recompute"]
    sharded = shard(graphshard, plain, "data=2,model=2", *flags, name="split")
    sharded.assert_agrees({"x": X}, {"x": X})


def test_tensorflow_runs_each_copy_once(graphshard, plain):
    copies = copied_ops(graphshard, plain, "--recompute")["MatMul"]
    sharded = shard(graphshard, plain, "1", "--recompute", name="once")
    assert LAYERS / 2 < copies < LAYERS
    assert products_run(sharded.path) == 3 * LAYERS - 1 + copies


@pytest.mark.skipif(not gpus.can_simulate(), reason="no simulated GPUs")
def test_a_gpu_holds_less(graphshard, plain):
    peaks = []
    for flags in ([], ["--recompute"]):
        sharded = shard(graphshard, plain, "1", *gpus.ON_GPUS, *flags, name=f"gpu{len(flags)}")
        activity = gpus.assert_agrees_on_gpus(sharded, {"x": X}, {"x": X}, eager=False)
        peaks.append(activity.peak)
    assert peaks[1] < 0.5 * peaks[0]


def test_effects_happen_once(graphshard, tmp_path):
    count = tf.Variable(0.0, name="count")

    def counted(y, w):
        return layer(y, w) * (1 + count.assign_add(1.0) / 100)

    ws = weights(8)
    model = export(
        tmp_path / "model",
        lambda x: (descend(ws, lambda: stack(ws, x, counted)), count + 0),
        {"x": X},
        [ws, count],
    )
    _, sharded = shard(graphshard, model, "2", "--recompute").assert_agrees({"x": X})
    assert sharded(x=X)["y2"] == 2 * len(ws)
    assert copied_ops(graphshard, model, "--recompute")["Tanh"] > 0


def test_a_fetch_runs_no_more_than_it_did(graphshard, tmp_path):
    """Two heads share a body. One gradient needs neither the other's input nor its effect."""

    def build():
        x, scale = v1.placeholder("float32", X.shape), v1.placeholder("float32", [])
        ws, count = weights(8), tf.Variable(0.0, name="count")
        y = stack(ws, x)
        heads = {
            "counted": y * (scale + count.assign_add(1.0)),
            "later": stack(range(8), y, lambda y, _: tf.sin(y)),
        }
        gradients = {
            key: tf.gradients(tf.reduce_mean(tf.square(head)), ws[0])[0]
            for key, head in heads.items()
        }
        return {"x": x, "scale": scale}, gradients

    model = export_v1(tmp_path / "model", build)
    results = []
    for path in (model, shard(graphshard, model, "2", "--recompute").path):
        loaded = Loaded(path)
        ends = loaded.meta.signature_def["serving_default"]
        later = loaded.session.run(ends.outputs["later"].name, {ends.inputs["x"].name: X})
        results.append(loaded(x=X, scale=np.float32(1)) | {"alone": later})
    assert_same(*results)
    assert copied_ops(graphshard, model, "--recompute")["Tanh"] > 0


def test_a_frozen_network_is_not_run_again(graphshard, tmp_path):
    def step(ws, x):
        return descend(ws[8:], lambda: stack(ws[8:], stack(ws[:8], x)))

    assert 0 < copied_ops(graphshard, model_of(tmp_path, step), "--recompute")["MatMul"] < 8


def test_what_only_infers_stays_as_it_is(graphshard, tmp_path):
    assert not copied_ops(graphshard, model_of(tmp_path, stack), "--recompute")


@pytest.mark.parametrize("version", ["tf_keras", "keras"])
def test_keras_layers_with_state(graphshard, tmp_path, version):
    keras = pytest.importorskip(version)
    layers = [keras.Input((8, 8, 3))]
    for seed in range(1, 5):
        layers += [keras.layers.Conv2D(4, 3, padding="same"), keras.layers.BatchNormalization()]
        layers += [keras.layers.ReLU(), keras.layers.Dropout(0.2, seed=seed)]
    net = keras.Sequential([*layers, keras.layers.Reshape((8, 32)), keras.layers.LSTM(8)])
    held, ws = (
        [v if version == "tf_keras" else v.value for v in vs]
        for vs in (net.variables, net.trainable_variables)
    )
    x = floats(32, 8, 8, 3)
    model = export(
        tmp_path / "model", lambda x: descend(ws, lambda: net(x, training=True)), {"x": x}, held
    )
    original, loaded = Loaded(model), Loaded(shard(graphshard, model, "2", "--recompute").path)
    for _ in range(2):
        assert_same(original(x=x), loaded(x=x))
    assert_same(original.save(tmp_path / "original"), loaded.save(tmp_path / "sharded-state"))
    assert {"Relu", "Sigmoid"} <= copied_ops(graphshard, model, "--recompute").keys()
