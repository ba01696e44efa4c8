"""Three training steps for `./dev bench estimates`, each with the plans that it is tried under."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from examples import transformer
from examples.transformer import Array, Tensor

DEVICES = 4
Weights = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Model:
    inputs: dict[str, Array]
    # The flags of `graphshard shard`, by the plan's name.
    plans: dict[str, list[str]]


def plans_with(tensor_layouts: list[str]) -> dict[str, list[str]]:
    mixed = ["--mesh", f"data=2,model={DEVICES // 2}"]
    return {
        "data": DATA,
        "data, sharded update": [*DATA, "--shard-update"],
        "data, sharded weights": [*DATA, "--shard-weights"],
        "tensor": ["--mesh", f"model={DEVICES}", *tensor_layouts],
        "data and tensor": [*mixed, *tensor_layouts],
        **STEP_PLANS,
    }


def micro_batches(count: int) -> list[str]:
    return ["--micro-batches", str(count)]


def stages(mesh: str, count: int) -> list[str]:
    return ["--mesh", mesh, "--pipeline", "stage", *micro_batches(count)]


DATA = ["--mesh", f"data={DEVICES}"]
# Those that spread a step over time.
STEP_PLANS = {
    "data, 4 micro-batches": [*DATA, *micro_batches(4)],
    "data, recomputed": [*DATA, "--recompute"],
    "data, 2 micro-batches, recomputed": [*DATA, *micro_batches(2), "--recompute"],
    "4 stages, 8 micro-batches": stages(f"stage={DEVICES}", 8),
    "2 stages and data, 4 micro-batches": stages("stage=2,data=2", 4),
    "4 stages, 4 micro-batches, recomputed": [*stages(f"stage={DEVICES}", 4), "--recompute"],
}
# Of the transformer, on two workers.
WORKER_PLANS = {
    "data": ["--mesh", "data=2"],
    "data, recomputed": ["--mesh", "data=2", "--recompute"],
    "tensor": ["--mesh", "model=2", *transformer.layout_flags()],
    "2 stages, 1 micro-batch": stages("stage=2", 1),
    "2 stages, 2 micro-batches": stages("stage=2", 2),
    "2 stages, 8 micro-batches": stages("stage=2", 8),
    "2 stages, 2 micro-batches, recomputed": [*stages("stage=2", 2), "--recompute"],
}


def layout_flags(*layouts: str) -> list[str]:
    return [word for layout in layouts for word in ("--layout", layout)]


def export_classifier(
    path: Path,
    shapes: dict[str, tuple[int, ...]],
    logits_of: Callable[[Weights, Tensor], Tensor],
    batch: tuple[int, ...],
) -> dict[str, Array]:
    """A step of TensorFlow's fused momentum optimizer. Returns inputs for it."""
    random, module = np.random.default_rng(0), tf.Module()
    module.weights = {
        name: tf.Variable(random.normal(0, 0.02, shape).astype("f4"), name=name)
        for name, shape in shapes.items()
    }
    module.momenta = {
        name: tf.Variable(tf.zeros(shape), name=f"momentum/{name}")
        for name, shape in shapes.items()
    }

    def step(x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with tf.GradientTape() as tape:
            logits = logits_of(module.weights, x)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        for name, gradient in tape.gradient(loss, dict(module.weights)).items():
            tf.raw_ops.ResourceApplyMomentum(
                var=module.weights[name].handle,
                accum=module.momenta[name].handle,
                lr=1e-3,
                grad=gradient,
                momentum=0.9,
            )
        return {"loss": loss}

    inputs = {
        "x": random.normal(size=batch).astype("f4"),
        "labels": random.integers(0, 10, batch[0]).astype("i4"),
    }
    specs = {key: tf.TensorSpec(x.shape, x.dtype, key) for key, x in inputs.items()}
    signature = tf.function(step, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(module, str(path), signature)
    return inputs


def small_transformer(path: Path) -> Model:
    sizes = transformer.Sizes(layers=4, width=128, vocabulary=512, batch=32, length=64)
    transformer.export(sizes, path)
    return Model(transformer.batch(sizes), plans_with(transformer.layout_flags()))


def mlp(path: Path) -> Model:
    layers, width = 6, 1024
    shapes: dict[str, tuple[int, ...]] = {"head": (width, 10)}
    for i in range(layers):
        shapes |= {f"w{i}": (width, width), f"b{i}": (width,)}

    def logits_of(w: Weights, x: Tensor) -> Tensor:
        for i in range(layers):
            x = tf.nn.relu(tf.nn.bias_add(x @ w[f"w{i}"], w[f"b{i}"]))
        return x @ w["head"]

    inputs = export_classifier(path, shapes, logits_of, (128, width))
    return Model(inputs, plans_with(layout_flags("w[024]=_,model", "w[135]=model")))


def convolutional_net(path: Path) -> Model:
    channels = [3, 32, 32, 64, 64]
    shapes: dict[str, tuple[int, ...]] = {"head": (channels[-1], 10)}
    for i in range(4):
        shapes |= {
            f"k{i}": (3, 3, *channels[i : i + 2]),
            f"b{i}": (channels[i + 1],),
            f"g{i}": (channels[i + 1],),
        }

    def logits_of(w: Weights, x: Tensor) -> Tensor:
        for i in range(4):
            x = tf.nn.conv2d(x, w[f"k{i}"], 1, "SAME")
            x = tf.nn.relu(tf.compat.v1.nn.fused_batch_norm(x, w[f"g{i}"], w[f"b{i}"])[0])
            x = tf.nn.max_pool2d(x, 2, 2, "VALID") if i % 2 == 1 else x
        return tf.reduce_mean(x, (1, 2)) @ w["head"]

    inputs = export_classifier(path, shapes, logits_of, (32, 48, 48, 3))
    plans = plans_with(layout_flags("k[02]=_,_,_,model", "k[13]=_,_,model"))
    del plans["data, sharded update"]
    plans["spatial"] = ["--mesh", f"rows={DEVICES}", *layout_flags("x=_,rows")]
    return Model(inputs, plans)


EXPORTERS: dict[str, Callable[[Path], Model]] = {
    "transformer": small_transformer,
    "MLP": mlp,
    "convolutional": convolutional_net,
}
