"""A call's arguments as a signature's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from graphshard.errors import UsageError
from graphshard.runtime.runner import keyed_arguments
from graphshard.xla.manifest import Input, Signature
from graphshard.xla.shards import dtype_of


def converted(value: Any, dtype: Any) -> Any:
    """To a type of its own kind or a wider one. An integer must keep its value."""
    if not isinstance(value, jax.Array):
        value = np.array(value)  # A copy, as JAX may read it after the call has returned.
    if value.dtype == dtype:
        return value
    kinds = ["b", "iu", "fV", "c"]
    own, wanted = (
        next((n for n, k in enumerate(kinds) if t.kind in k), 9) for t in (value.dtype, dtype)
    )
    if value.size and (
        own > wanted or (own == wanted == 1 and (value.astype(dtype) != value).any())
    ):
        raise TypeError(f"its {value.dtype} values would change")
    return value.astype(dtype)


def fitted(value: Any, spec: Input) -> Any:
    assert spec.dtype
    try:
        value = converted(value, dtype_of(spec.dtype))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"the argument '{spec.key}' must be {spec.dtype}: {error}") from error
    if spec.shape is not None and (
        len(spec.shape) != value.ndim
        or any(size not in (-1, own) for size, own in zip(spec.shape, value.shape, strict=True))
    ):
        stated = tuple(None if size < 0 else size for size in spec.shape)
        raise UsageError(
            f"the argument '{spec.key}' has the shape {value.shape}, and the model was sharded "
            f"for {stated}"
        )
    return value


def arrays_for(signature: Signature, inputs: Mapping[str, Any]) -> list[Any]:
    """In the order of the module's arguments."""

    def given(spec: Input) -> Any:
        if spec.key in inputs or not (spec.default and spec.dtype):
            return inputs[spec.key]
        values = np.frombuffer(bytes.fromhex(spec.default["bytes"]), dtype_of(spec.dtype))
        return np.resize(values, spec.default["shape"])

    return [fitted(given(spec), spec) for spec in signature.inputs if spec.dtype]


class KeyedConvention:
    def __init__(self, signature: Signature) -> None:
        self._keys = [spec.key for spec in signature.inputs]
        self._required = [spec.key for spec in signature.inputs if spec.dtype and not spec.default]

    def inputs_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return keyed_arguments(self._keys, self._required, args, kwargs)

    def result_of(self, outputs: dict[str, Any]) -> Any:
        return outputs
