"""What the processes of `jax.distributed` must agree on. With one process it costs nothing."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from graphshard.errors import ModelError


def of_all(value: Any) -> list[Any]:
    """Each process's, through JSON. All must ask."""
    if jax.process_count() == 1:
        return [value]
    own = np.frombuffer(json.dumps(value).encode(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(own.size))
    texts = multihost_utils.process_allgather(np.pad(own, (0, sizes.max() - own.size)))
    return [json.loads(text[:size].tobytes()) for text, size in zip(texts, sizes, strict=True)]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the block fails in one process it does in all, and so none waits for another for ever."""
    try:
        yield
    except Exception as error:
        of_all(str(error))
        raise
    for number, message in enumerate(of_all(None)):
        if message is not None:
            raise ModelError(f"process {number} has failed: {message}")
