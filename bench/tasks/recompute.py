"""Two training steps whose memory is mostly activations. bench/recompute.py has the rest."""

import functools
from contextlib import closing
from pathlib import Path

import numpy as np
import tensorflow as tf

from bench.tasks.estimates import growth_in
from bench.tasks.sessions import TrainingSession
from bench.tasks.timing import median_seconds
from examples import transformer
from examples.transformer import Tensor

TRANSFORMER = transformer.Sizes(layers=12, width=128, heads=4, batch=8, length=256)
# He et al.'s network for CIFAR-10: three stages of 18 blocks, each of two convolutions.
WIDTHS, BLOCKS, IMAGES, CLASSES = (16, 32, 64), 18, (32, 32, 32, 3), 10


def export_transformer(path: str) -> None:
    transformer.export(TRANSFORMER, Path(path))
    np.savez(f"{path}.npz", **transformer.batch(TRANSFORMER))


class ResNet(tf.Module):  # type: ignore[misc]
    """Its variables are made when it first runs."""

    def __init__(self) -> None:
        super().__init__()
        self.random = np.random.default_rng(0)
        self.weights: dict[str, Tensor] = {}
        self.statistics: dict[str, Tensor] = {}

    def weight(self, name: str, *shape: int, mean: float = 0) -> Tensor:
        if name not in self.weights:
            value = self.random.normal(mean, 0.05, shape).astype("f4")
            self.weights[name] = tf.Variable(value, name=name)
        return self.weights[name]

    def convolve(self, name: str, x: Tensor, width: int, size: int = 3) -> Tensor:
        """With batch normalisation. It halves the image where it doubles the channels."""
        kernel = self.weight(f"{name}_kernel", size, size, x.shape[-1], width)
        x = tf.nn.conv2d(x, kernel, 2 if width == 2 * x.shape[-1] else 1, "SAME")
        gain, bias = self.weight(f"{name}_gain", width, mean=1), self.weight(f"{name}_bias", width)
        x, *moments = tf.compat.v1.nn.fused_batch_norm(x, gain, bias)
        if name not in self.statistics:
            self.statistics[name] = tf.Variable(np.zeros((2, width), "f4"), name=f"{name}_moments")
        self.statistics[name].assign(0.9 * self.statistics[name] + 0.1 * tf.stack(moments))
        return x

    def logits(self, images: Tensor) -> Tensor:
        x = tf.nn.relu(self.convolve("stem", images, WIDTHS[0]))
        for block, width in enumerate(np.repeat(WIDTHS, BLOCKS).tolist()):
            y = tf.nn.relu(self.convolve(f"b{block}_first", x, width))
            if width != x.shape[-1]:
                x = self.convolve(f"b{block}_shortcut", x, width, size=1)
            x = tf.nn.relu(x + self.convolve(f"b{block}_second", y, width))
        return tf.reduce_mean(x, [1, 2]) @ self.weight("head", WIDTHS[-1], CLASSES)

    def step(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, self.logits(images))
            loss = tf.reduce_mean(losses)
        for name, gradient in tape.gradient(loss, self.weights).items():
            self.weights[name].assign_sub(1e-3 * gradient, read_value=False)
        return {"loss": loss}


def export_resnet(path: str) -> None:
    net = ResNet()
    inputs = {
        "images": net.random.standard_normal(IMAGES).astype("f4"),
        "labels": net.random.integers(0, CLASSES, IMAGES[0]).astype("i4"),
    }
    net.logits(tf.constant(inputs["images"][:2]))
    specs = {key: tf.TensorSpec(x.shape, x.dtype, key) for key, x in inputs.items()}
    step = tf.function(net.step, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(net, path, step)
    np.savez(f"{path}.npz", **inputs)


def growth(inputs: str, paths: list[str]) -> list[int]:
    """How far a step of each model raises resident memory, after one that builds the executor."""
    growths = []
    for path in paths:
        with closing(TrainingSession(path)) as session:
            step = functools.partial(session.step, dict(np.load(inputs)))
            step()
            growths.append(max(growth_in(step), growth_in(step)))
    return growths


def seconds(inputs: str, paths: list[str]) -> list[float]:
    batch = dict(np.load(inputs))
    return median_seconds([functools.partial(TrainingSession(path).step, batch) for path in paths])
