"""The order of a GPU's work, its buckets, and the estimate of its memory, on simulated GPUs."""

import json

import numpy as np
import pytest
import tensorflow as tf
from gpus import LoadedOnGpus, assert_agrees_on_gpus
from outputs import read_saved_model
from sharding import Loaded, assert_same, estimate, export, floats, layouts, shard, v1

ON_GPUS = ("--devices", "gpu")
BY_COPIES = ("--collectives", "dataflow")
STAGES = ("--pipeline", "stage")
MEBIBYTE = 2**20


def weights_of(**shapes):
    return {name: tf.Variable(floats(*shape) / 32, name=name) for name, shape in shapes.items()}


def mlp():
    w = weights_of(**{f"w{i}": (512, 512) for i in range(6)})

    def loss(x):
        for weight in w.values():
            x = tf.tanh(x @ weight)
        return tf.reduce_mean(x * x)

    return w, loss, floats(64, 512)


def attention():
    shapes = {"q": (128, 4, 32), "k": (128, 4, 32), "v": (128, 4, 32), "o": (4, 32, 128)}
    w = weights_of(**{f"{name}{i}": shape for i in range(3) for name, shape in shapes.items()})

    def loss(x):
        for i in range(3):
            q, k, v = (tf.einsum("bsd,dhe->bshe", x, w[f"{name}{i}"]) for name in "qkv")
            scores = tf.nn.softmax(tf.einsum("bshe,bthe->bhst", q, k) * 0.2)
            x += tf.einsum("bshe,hed->bsd", tf.einsum("bhst,bthe->bshe", scores, v), w[f"o{i}"])
        return tf.reduce_mean(x * x)

    return w, loss, floats(16, 64, 128)


def convolutions():
    w = weights_of(**{f"k{i}": (3, 3, 16, 16) for i in range(3)})

    def loss(x):
        for kernel in w.values():
            x = tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME"))
        return tf.reduce_mean(x * x)

    return w, loss, floats(32, 16, 16, 16)


def export_training(path, make, steps=1):
    """Steps of SGD with momentum, in a loop if they are several. Returns the inputs too."""
    w, loss_of, x = make()
    momenta = [tf.Variable(tf.zeros_like(weight), name=f"m_{name}") for name, weight in w.items()]

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x)
        gradients = tape.gradient(loss, list(w.values()))
        for weight, momentum, gradient in zip(w.values(), momenta, gradients, strict=True):
            speed = 0.9 * momentum + gradient
            momentum.assign(speed, read_value=False)
            weight.assign_sub(0.01 * speed, read_value=False)
        return loss

    def loop(x):
        return tf.while_loop(lambda i, _: i < steps, lambda i, _: (i + 1, step(x)), (0, 0.0))[1]

    return export(path, step if steps == 1 else loop, {"x": x}, [w, momenta]), {"x": x}


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    makers = {"mlp": [mlp], "attention": [attention], "conv": [convolutions], "loop": [mlp, 2]}
    made = {}

    def get(name):
        if name not in made:
            made[name] = export_training(folder / name / "model", *makers[name])
        return made[name]

    return get


def run_steps(graphshard, trainer, mesh, *flags, name):
    """Holds some steps against the original's. Returns the estimate, and each one's activity."""
    model, inputs = trainer
    sharded = shard(graphshard, model, mesh, *ON_GPUS, "--hardware", "a100", *flags, name=name)
    original, loaded = Loaded(model), LoadedOnGpus(sharded.path)
    activities = []
    for _ in range(3):
        assert_same(original(**inputs), loaded(**inputs))
        activities.append(loaded.activity)
    return sharded.summary["estimates"][0], activities


PLANS = {
    "one": [1],
    "data": [4, *BY_COPIES],
    "update": [4, "--shard-update", *BY_COPIES],
    "weights": [4, "--shard-weights", *BY_COPIES],
    "nccl": [4, "--collectives", "nccl"],
    "heads": ["data=2,model=2", *BY_COPIES, *layouts("[qkv]?=_,model", "o?=model")],
}


@pytest.mark.parametrize(
    "case",
    [
        *(f"mlp-{plan}" for plan in ("one", "data", "update", "weights", "nccl")),
        *(f"attention-{plan}" for plan in ("one", "weights", "heads")),
        *("conv-one", "conv-data", "loop-one", "loop-data"),
    ],
)
def test_the_estimate_bounds_the_peak_closely(graphshard, trainers, case):
    model, plan = case.split("-")
    told, activities = run_steps(graphshard, trainers(model), *PLANS[plan], name=plan)
    peaks = [activity.peak / told["peak_bytes"] for activity in activities]
    # When copies are made is up to the threads, and the estimate counts on the worst.
    assert min(peaks) <= 1
    assert (0.98 if plan == "one" else 0.7) <= max(peaks) <= 1.1


@pytest.mark.parametrize(
    "plan", [[1], ["stage=2", *STAGES], ["stage=2,data=2", *STAGES, "--recompute", *BY_COPIES]]
)
def test_the_estimate_follows_each_stage_and_its_micro_batches(graphshard, trainers, plan):
    model, inputs = trainers("attention")
    flags = [*plan, *ON_GPUS, "--micro-batches", "8"]
    sharded = shard(graphshard, model, *flags, name=f"in_time_{plan[0]}")
    (loaded := LoadedOnGpus(sharded.path))(**inputs)
    for gpu, device in enumerate(sharded.summary["devices"]):
        assert 0.65 <= loaded.activity.peaks[gpu] / device["peak_bytes"] <= 1.3


def test_one_gpu_updates_each_weight_as_its_gradient_comes(graphshard, trainers):
    _, activities = run_steps(graphshard, trainers("mlp"), 1, name="alone")
    # Six weights, their momenta, the activations, and the work on one weight.
    assert activities[-1].peak < (12 + 1 + 2.5) * MEBIBYTE


@pytest.mark.parametrize("plan", ["data", "update", "weights"])
def test_buckets_travel_during_the_backward_pass(graphshard, trainers, plan):
    told, activities = run_steps(graphshard, trainers("mlp"), *PLANS[plan], name=f"early_{plan}")
    events = activities[-1].events
    parts = {copy for copy in activities[-1].between_gpus if copy.bytes >= MEBIBYTE / 8}
    last_product = max(i for i, event in enumerate(events) if getattr(event, "op", "") == "MatMul")
    # The 12 pairs of GPUs have exchanged three gradients at least.
    assert sum(event in parts for event in events[:last_product]) >= 3 * 12
    assert max(copy.bytes for copy in parts) < MEBIBYTE / 2
    assert told["compute_seconds"] < told["seconds"]
    assert told["seconds"] < told["compute_seconds"] + told["exchange_seconds"]


def test_a_report_has_the_whole_time(graphshard, trainers, tmp_path):
    model, _ = trainers("mlp")
    told = estimate(graphshard, model, 4, *ON_GPUS, "--report", tmp_path / "r.json", hardware="t4")
    (signature,) = json.loads((tmp_path / "r.json").read_text())["signatures"]
    assert signature["seconds"] == told["seconds"] >= signature["timeline"][-1]["seconds"]
    on_cpus = estimate(graphshard, model, 4)
    in_turn = on_cpus["compute_seconds"] + on_cpus["exchange_seconds"]
    assert on_cpus["seconds"] == pytest.approx(in_turn)


def test_equal_layers_share_their_functions(graphshard, tmp_path):
    def count_functions(layers):
        w = weights_of(**{f"w{i}": (64, 64) for i in range(layers)})

        def forward(x):
            for weight in w.values():
                x = tf.tanh(x @ weight) * tf.sigmoid(x) + tf.exp(-x * x)
            return x

        model = export(tmp_path / str(layers) / "model", forward, {"x": floats(32, 64)}, [w])
        sharded = shard(graphshard, model, "model=2", *ON_GPUS, *layouts("w*=model"))
        functions = read_saved_model(sharded.path).meta_graphs[0].graph_def.library.function
        return sum(
            function.signature.name.startswith("graphshard_segment") for function in functions
        )

    assert count_functions(8) == count_functions(4)


def test_the_order_brings_no_other_outputs_effects(graphshard, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = {key: v1.placeholder(tf.float32, [8, 64]) for key in "xy"}
        outputs = {
            key: tf.identity(tf.Variable(tf.zeros(64)).assign_add(tf.reduce_sum(tf.tanh(rows), 0)))
            for key, rows in zip("ab", inputs.values(), strict=True)
        }
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "model"), inputs, outputs)
    loaded = LoadedOnGpus(shard(graphshard, tmp_path / "model", 2, *ON_GPUS).path)
    ends = loaded.meta.signature_def["serving_default"]
    rows = floats(8, 64)
    for output, fed in ("by", "ax"):
        got = loaded.session.run(ends.outputs[output].name, {ends.inputs[fed].name: rows})
        np.testing.assert_allclose(got, np.tanh(rows).sum(0), atol=1e-5)


def test_buckets_in_a_branch_give_the_originals_results(graphshard, tmp_path):
    w, loss_of, x = mlp()

    def train(x):
        with tf.GradientTape() as tape:
            loss = loss_of(x)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, list(w.values())), 1e-3)
        for weight, gradient in zip(w.values(), gradients, strict=True):
            weight.assign_sub(100 * gradient, read_value=False)
        return loss

    def step(x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: train(x), lambda: loss_of(x))

    sharded = shard(graphshard, export(tmp_path / "model", step, {"x": x}, [w]), 2, *ON_GPUS)
    assert_agrees_on_gpus(sharded, *({"x": x + shift} for shift in (1, -1, 1, 1)), eager=False)
