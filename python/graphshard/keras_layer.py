"""A sharded model as a Keras layer."""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def layer_class(base: Any) -> Any:
    class ShardedLayer(base):  # type: ignore[misc]
        """It has no weights of Keras's, and no gradient flows through it."""

        def __init__(self, function: Callable[..., Any], name: str | None) -> None:
            super().__init__(trainable=False, name=name, autocast=False)
            self.supports_jit = False
            self.__dict__["_function"] = function  # Keras would look into an attribute.

        def call(self, inputs: Any) -> Any:
            return self._function(inputs)

        def get_config(self) -> Any:
            raise NotImplementedError(
                "graphshard: a file of Keras's cannot hold a sharded model. Save the layers around "
                "it, and the sharded model with its own save"
            )

    return ShardedLayer
