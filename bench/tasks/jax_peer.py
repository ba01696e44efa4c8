"""The training step of examples/transformer.py in JAX, for Shardy and XLA to partition."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import graphshard
from bench.tasks.steps import split_dimension
from bench.tasks.timing import median_seconds
from examples import transformer
from examples.transformer import Sizes, Tensor

Weights = dict[str, Tensor]
State = tuple[Weights, Weights, Weights, Tensor]


def loss_of(w: Weights, sizes: Sizes, tokens: Tensor, labels: Tensor) -> Tensor:
    def norm(x: Tensor, name: str) -> Tensor:
        x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * w[f"{name}_gain"] + w[f"{name}_bias"]

    x, mask = w["tokens"][tokens] + w["positions"], transformer.causal_mask(sizes)
    for layer in (f"l{i}" for i in range(sizes.layers)):
        y = norm(x, f"{layer}_n1")
        q, k, v = (jnp.einsum("bsd,dhe->bshe", y, w[f"{layer}_{name}"]) for name in "qkv")
        scores = jnp.einsum("bshe,bthe->bhst", q, k) * (sizes.width // sizes.heads) ** -0.5
        mixed = jnp.einsum("bhst,bthe->bshe", jax.nn.softmax(scores + mask), v)
        x += jnp.einsum("bshe,hed->bsd", mixed, w[f"{layer}_o"])
        y = norm(x, f"{layer}_n2") @ w[f"{layer}_w1"] + w[f"{layer}_b1"]
        x += jax.nn.gelu(y, approximate=False) @ w[f"{layer}_w2"] + w[f"{layer}_b2"]
    chances = jax.nn.log_softmax(norm(x, "final") @ w["head"])
    return -jnp.take_along_axis(chances, labels[..., None], -1).mean()


def step(sizes: Sizes, state: State, inputs: dict[str, Tensor]) -> tuple[State, Tensor]:
    w, means, squares, steps = state
    loss, gradients = jax.value_and_grad(loss_of)(w, sizes, inputs["tokens"], inputs["labels"])
    steps += 1
    rate = transformer.LEARNING_RATE * jnp.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
    means = {name: 0.9 * means[name] + 0.1 * g for name, g in gradients.items()}
    squares = {name: 0.999 * squares[name] + 0.001 * g * g for name, g in gradients.items()}
    w = {name: w[name] - rate * means[name] / (jnp.sqrt(squares[name]) + 1e-8) for name in w}
    return (w, means, squares, steps), loss


def compiled_step(given_sizes: dict[str, int], data: int, model: int) -> tuple[Tensor, State]:
    jax.config.update("jax_num_cpu_devices", data * model)
    mesh = Mesh(np.array(jax.devices()).reshape(data, model), ("data", "model"))

    def along(dimension: int | None, axis: str = "model") -> Tensor:
        return NamedSharding(
            mesh, PartitionSpec(*([] if dimension is None else [None] * dimension + [axis]))
        )

    sizes = Sizes(**given_sizes)
    weights = transformer.initial_weights(sizes)
    zeros = {name: np.zeros_like(value) for name, value in weights.items()}
    split = {name: along(split_dimension(name)) for name in weights}
    shardings = (split, split, split, along(None))
    state = jax.device_put((weights, zeros, zeros, np.float32(0)), shardings)
    inputs = jax.device_put(transformer.batch(sizes), along(0, "data"))
    jitted = jax.jit(
        functools.partial(step, sizes), out_shardings=(shardings, along(None)), donate_argnums=0
    )
    return jitted.lower(state, inputs).compile(), state


def compile_step(given_sizes: dict[str, int], data: int, model: int) -> None:
    """XLA logs the time of each of its passes."""
    compiled_step(given_sizes, data, model)


def steady_steps(
    given_sizes: dict[str, int], data: int, model: int, stablehlo: str, for_tensorflow: str
) -> list[float]:
    """Of our StableHLO, of this file's step, and of our output for TensorFlow. All take NumPy."""
    transformer.use_virtual_cpus(data * model)
    own, state = compiled_step(given_sizes, data, model)
    ours, inputs = graphshard.load(stablehlo), transformer.batch(Sizes(**given_sizes))

    def by_hand() -> float:
        nonlocal state
        state, loss = own(state, inputs)
        return float(loss)

    steps: list[Callable[[], float]] = [
        lambda: float(ours(**inputs)["loss"]),
        by_hand,
        functools.partial(transformer.load_step(Path(for_tensorflow)), inputs),
    ]
    seconds = median_seconds(steps)
    losses = [each() for each in steps]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-2)
    return seconds
