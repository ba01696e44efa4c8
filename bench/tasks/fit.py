"""Keras's `fit`: plain, under MirroredStrategy, and distributed, each on 2 devices."""

import contextlib
import statistics
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import graphshard
from bench.tasks.timing import seconds
from graphshard import distribute  # Like the peers, it is imported before any clock starts.

# The layers' number and width, the batch size, and the steps of an epoch.
SIZES = {"small": (3, 64, 64, 200), "large": (6, 1024, 1024, 6)}
ROUNDS = 7


def compiled(size: str, way: str) -> Any:
    layers, width, _, _ = SIZES[size]
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]) if way == "mirrored" else None
    with strategy.scope() if strategy else contextlib.nullcontext():
        hidden = [keras.layers.Dense(width, "relu") for _ in range(layers)]
        model = keras.Sequential([keras.Input([width]), *hidden, keras.layers.Dense(10)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])
    if way == "graphshard":
        distribute(model, mesh=2, auto=True)
    return model


def batches(size: str) -> Any:
    _, width, batch, steps = SIZES[size]
    rng = np.random.default_rng(0)
    rows = (
        rng.normal(size=(batch * steps, width)).astype("f4"),
        rng.integers(10, size=batch * steps),
    )
    return tf.data.Dataset.from_tensor_slices(rows).batch(batch).cache()


def seconds_to_start(size: str, way: str) -> float:
    """From before the model is made until its first step is done."""
    graphshard.use_cpu_devices(2)
    rows, ends = batches(size).take(1), []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    start = time.perf_counter()
    compiled(size, way).fit(rows, verbose=0, shuffle=False, callbacks=[note])
    return ends[0] - start


def seconds_for_a_step(size: str, ways: list[str]) -> list[float]:
    """Whole epochs over their steps. They take turns, so that a busy machine slows all alike."""
    graphshard.use_cpu_devices(2)
    rows, models = batches(size), [compiled(size, way) for way in ways]

    def epoch(model: Any) -> None:
        model.fit(rows, verbose=0, shuffle=False)

    rounds = [[seconds(epoch, model) for model in models] for _ in range(ROUNDS + 1)]
    return [statistics.median(times) / SIZES[size][3] for times in zip(*rounds[1:], strict=True)]
