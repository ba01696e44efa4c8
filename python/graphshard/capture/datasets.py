"""A function may capture a dataset, as a retrieval metric does its candidates.

TensorFlow cannot save that. So the function is given the ops that make the dataset instead.
"""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.eager import wrap_function

from graphshard.errors import ModelError

IGNORE_STATE = 1


def living_functions() -> dict[str, Any]:
    """Those of all datasets, by name."""
    # An object refers to its class. One whose making failed has no function yet.
    holders = gc.get_referrers(StructuredFunctionWrapper)
    wrappers = (each for each in holders if type(each) is StructuredFunctionWrapper)
    functions = (each.function for each in wrappers if "_function" in vars(each))
    return {tf.compat.as_str(function.name): function for function in functions}


class Recipe:
    """The graph that TensorFlow gives for a dataset has copies of its variables and tables.

    Here it takes their handles, so that it goes on seeing their values.
    """

    def __init__(self, dataset: Any, functions: Mapping[str, Any]) -> None:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=dataset, external_state_policy=IGNORE_STATE, strip_device_assignment=True
        )
        self._graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
        self._nodes = {node.name: node for node in self._graph.node}
        self._functions = functions
        self._handles: dict[str, Any] = {}
        (result,) = (node for node in self._graph.node if node.op == "_Retval")
        result.op = "Identity"
        del result.attr["index"]
        self._take_handles(self._node(result.input[0]))
        feeds = [f"{name}:0" for name in self._handles]
        self._function = wrap_function.function_from_graph_def(
            self._graph, feeds, f"{result.name}:0"
        )

    def make(self) -> Any:
        return self._function(*self._handles.values())

    def _node(self, tensor: str) -> Any:
        return self._nodes[tensor.lstrip("^").partition(":")[0]]

    def _is_resource(self, tensor: str) -> bool:
        node = self._node(tensor)
        types = (node.attr[key].type for key in ("T", "dtype") if key in node.attr)
        return tf.resource.as_datatype_enum in types or "HashTable" in node.op

    def _take_handles(self, node: Any) -> bool:
        """Returns whether the dataset's elements depend on a variable or a table."""
        places = [i for i, tensor in enumerate(node.input) if self._is_resource(tensor)]
        others = [self._node(tensor) for i, tensor in enumerate(node.input) if i not in places]
        has_state = any(list(map(self._take_handles, others)))
        if node.op == "CacheDatasetV2" and not has_state:
            node.input[2] = self._graph.node.add(
                name=f"{node.name}_cache", op="DummyMemoryCache"
            ).name
            return False
        named = (self._functions.get(attr.func.name) for attr in node.attr.values())
        captured = [
            x for f in named if f is not None for x in f.captured_inputs if x.dtype == tf.resource
        ]
        if len(captured) != len(places):
            raise ModelError(
                f"the function captures a dataset whose {node.op} keeps state between calls: leave "
                "that step out, or pass the dataset's elements as an argument"
            )
        for place, handle in zip(places, captured, strict=True):
            fed = self._graph.node.add(name=f"{node.name}_handle_{place}", op="Placeholder")
            fed.attr["dtype"].type = tf.resource.as_datatype_enum
            node.input[place], self._handles[fed.name] = fed.name, handle
        return has_state or bool(places)


def with_own_datasets(concrete: Any, specs: Sequence[Any]) -> Any:
    """Its arguments are tensors of these specs."""
    datasets = [x for x in concrete.captured_inputs if x.dtype == tf.variant and x.shape.rank == 0]
    if not datasets:
        return concrete
    functions = living_functions()
    with tf.init_scope():
        recipes = {id(dataset): Recipe(dataset, functions) for dataset in datasets}

    def flat_function(*tensors: Any) -> Any:
        captured = [
            recipes[id(x)].make() if id(x) in recipes else x for x in concrete.captured_inputs
        ]
        return concrete._call_flat(list(tensors), captured)

    return tf.function(flat_function, autograph=False).get_concrete_function(*specs)
