"""While a model in memory is sharded over GPUs, its original keeps off them, and stays usable."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from gpus import in_child_with_gpus, take_activity

import graphshard

X = np.random.default_rng(0).standard_normal((8, 256)).astype("f4")
ON_GPUS = {"mesh": 4, "shard_weights": True, "devices": "gpu"}


def places_of(variables):
    """The kinds of device that hold the large ones."""
    return {
        tf.DeviceSpec.from_string(v.handle.device).device_type
        for v in variables
        if len(v.shape) > 1
    }


def keras_training(kind):
    keras = __import__("keras" if kind == "keras3" else "tf_keras")
    first = keras.initializers.GlorotUniform
    model = keras.Sequential(
        [keras.layers.Dense(n, kernel_initializer=first(seed=n)) for n in (512, 256)]
    )
    if kind == "keras3":
        optimizer = keras.optimizers.Adam()
    else:
        legacy = kind == "legacy"
        optimizer = (
            keras.optimizers.legacy.Adam() if legacy else keras.optimizers.Adam(jit_compile=False)
        )

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    def variables():
        slots = optimizer.variables() if kind == "legacy" else optimizer.variables
        return [*model.variables, *slots]

    return step, variables


def train_with_and_without_shards(kind, is_built):
    with tf.device("CPU:0"):
        step = keras_training(kind)[0]
        want = [step(tf.constant(X)).numpy() for _ in range(5)]
    step, variables = keras_training(kind)
    own = tf.function(step, autograph=False)
    losses = [own(X).numpy()] if is_built else []
    take_activity()
    with graphshard.shard(step, X, **ON_GPUS) as sharded:
        kernel_bytes = 256 * 512 * 4
        assert is_built or take_activity().peaks.get(0, 0) < kernel_bytes
        losses += [sharded(X).numpy() for _ in range(2 - is_built)]
        sharded.write_back()
        held = take_activity().held
        assert held[0] - held[1] < kernel_bytes / 4, held
        assert places_of(variables()) == {"CPU"}
        # Where the model was built, this function had captured the variables on their GPU.
        losses += [own(X).numpy(), sharded(X).numpy()]
    assert places_of(variables()) == {"GPU"}
    np.testing.assert_allclose([*losses, own(X).numpy()], want, 1e-3)


@pytest.mark.parametrize(
    "kind, is_built", [("keras3", False), ("keras3", True), ("keras2", True), ("legacy", False)]
)
def test_no_gpu_keeps_a_keras_model_or_its_slots(kind, is_built):
    in_child_with_gpus(train_with_and_without_shards, kind, is_built, gpus=4)


def share_assign_and_drop():
    with tf.device("GPU:1"):
        w = tf.Variable(tf.ones([256, 8]), name="w")
    with tf.device("CPU:0"):
        pinned = tf.Variable(tf.ones([256, 8]), name="pinned")

    def add(x):
        return x @ w.assign_add(pinned)

    def read(x):
        return x @ w

    def value():
        return float(w[0, 0])

    graphshard.shard(add, X, dry_run=True, **ON_GPUS)
    with pytest.raises(graphshard.Error):
        graphshard.shard(add, X, layouts={"w": "no_such_axis"}, **ON_GPUS)
    assert w.device.endswith("GPU:1")

    on_cpus = graphshard.shard(add, X, mesh=2)
    on_cpus(X)
    assert w.device.endswith("GPU:1")
    adder, reader = (graphshard.shard(f, X, **ON_GPUS) for f in (add, read))
    assert places_of([w]) == {"CPU"} and value() == 2
    on_cpus(X)
    adder(X)
    adder.close()
    assert places_of([w]) == {"CPU"} and value() == 4
    w.assign(tf.fill([256, 8], 7.0))
    np.testing.assert_allclose(reader(X), X @ np.full((256, 8), 7), 1e-3)
    on_cpus(X)
    del reader
    gc.collect()
    assert w.device.endswith("GPU:1") and places_of([pinned]) == {"CPU"}
    # The move was no change of the user's, which would clash with this model's write.
    on_cpus.close()
    assert value() == 8


def test_a_variable_goes_back_when_its_last_sharded_model_ends():
    in_child_with_gpus(share_assign_and_drop, gpus=4)


def read_through_datasets():
    early, late = (tf.Variable(tf.ones([256, 8]), name=name) for name in ("early", "late"))

    def sums_of(w):
        return tf.data.Dataset.range(9).map(lambda _: tf.reduce_sum(w))

    def first(dataset):
        return float(next(iter(dataset)))

    with tf.device("CPU:0"):
        made_before = sums_of(early)
    with graphshard.shard(lambda x: x @ early + x @ late, X, **ON_GPUS):
        assert places_of([early]) == {"GPU"} and places_of([late]) == {"CPU"}
        made_within = sums_of(late)
        early.assign(early * 2)
        assert first(made_before) == 2 * first(made_within) == 2 * 256 * 8
    late.assign(late * 3)
    assert first(made_within) == 3 * 256 * 8


def test_a_variable_stays_where_a_dataset_reads_it():
    in_child_with_gpus(read_through_datasets, gpus=4)


def errors_of_bad_labels():
    weights = tf.Variable(tf.ones([256, 4]))

    def step(x, labels):
        with tf.GradientTape() as tape:
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ weights)
        weights.assign_sub(tape.gradient(loss, weights))

    labels, messages = np.zeros(len(X), "i4"), []
    with graphshard.shard(step, (X, labels), mesh=2, devices="gpu") as sharded:
        for _ in range(10):
            with pytest.raises(tf.errors.OpError) as raised:
                sharded(X, labels + 9)
            messages.append(raised.value.message)
    return messages


def test_a_failed_call_gives_its_cause_or_says_where_that_is():
    for message in in_child_with_gpus(errors_of_bad_labels):
        assert "label value of 9" in message or "TensorFlow's log" in message
