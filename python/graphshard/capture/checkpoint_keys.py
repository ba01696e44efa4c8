"""What a checkpoint of a model in memory holds, found without reading a variable."""

import dataclasses
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import graph_view, save_util

from graphshard.capture.state import State
from graphshard.runtime.checkpoints import OBJECT_GRAPH_KEY, Entry


@dataclasses.dataclass(frozen=True)
class CheckpointContents:
    variables: dict[str, Any]
    # The tables' keys and values as the original has them, and the object graph.
    tensors: dict[str, Any]

    @classmethod
    def of(cls, state: State) -> "CheckpointContents":
        saved, _, _, graph = save_util.serialize_graph_view(graph_view.ObjectGraphView(state.root))
        variables, tensors = {}, {OBJECT_GRAPH_KEY: tf.constant(graph.SerializeToString())}
        for owner, by_key in saved.items():
            for key, value in by_key.items():
                if isinstance(owner, tf.Variable):
                    variables[key] = owner
                else:
                    tensors[key] = value
        return cls(variables, tensors)

    @property
    def entries(self) -> dict[str, Entry]:
        def shape_of(value: Any) -> list[int]:
            is_known = value.shape.is_fully_defined()
            return list(value.shape if is_known else tf.convert_to_tensor(value).shape)

        values = (self.variables | self.tensors).items()
        return {k: Entry(x.dtype.name, shape_of(x)) for k, x in values if k != OBJECT_GRAPH_KEY}
