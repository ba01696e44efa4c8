"""Makes a program take its inputs from a stage that each host has, in place of from its caller.

The first host slices the inputs and sends the others their rows. Here each host does the slicing
that its own devices need, on its own copy of the batch, so no row crosses the network.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graphshard.devices import host_of
from graphshard.runtime.additions import Addition

# The one input that is left: under which number the stage has the batch.
KEY_INPUT = "staged"
PURE_OPS = ("Const", "Identity", "PartitionedCall")


def node_name(tensor: str) -> str:
    return tensor.partition(":")[0]


class Rewrite:
    def __init__(self, graph: Any, stage: str, inputs: Sequence[str]) -> None:
        self._graph, self._stage = graph, stage
        self._nodes = {node.name: node for node in graph.node}
        self._inputs = [self._nodes[name] for name in inputs]
        self._types = [node.attr["dtype"].type for node in self._inputs]
        self._home = host_of(self._inputs[0].device)
        self._is_local: dict[str, bool] = dict.fromkeys(inputs, True)
        # Most segments are called by name.
        functions = (function.signature for function in graph.library.function)
        self._pure_ops = {*PURE_OPS, *(each.name for each in functions if not each.is_stateful)}
        self._copies: set[str] = set()
        self.key = graph.node.add(name="graphshard/staged", op="Placeholder", device=self._home)
        self.key.attr["dtype"].type = tf.int64.as_datatype_enum
        self.key.attr["shape"].shape.SetInParent()

    def run(self) -> None:
        for number, node in enumerate(self._inputs):
            self._read(node, number, self._home)
        for node in self._nodes.values():
            if node.device and (host := host_of(node.device)) != self._home:
                node.input[:] = [self._on(host, tensor) for tensor in node.input]

    def _read(self, node: Any, number: int, host: str) -> None:
        """Makes the node give one input, from the host's stage."""
        name = f"graphshard/stage{host.replace(':', '_')}"
        if name not in self._copies:
            self._copies.add(name)
            parts = self._graph.node.add(name=f"{name}/parts", op="Const", device=host)
            parts.attr["dtype"].type = tf.int32.as_datatype_enum
            parts.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([*range(len(self._types))]))
            peek = self._graph.node.add(name=name, op="MapPeek", device=host)
            peek.input[:] = [self.key.name, parts.name]
            peek.attr["dtypes"].list.type.extend(self._types)
            peek.attr["shared_name"].s = self._stage.encode()
        node.op, node.device, node.input[:] = "Identity", host, [f"{name}:{number}"]
        node.ClearField("attr")
        node.attr["T"].type = self._types[number]

    def _can_be_local(self, tensor: str) -> bool:
        """Whether the first host makes it of the inputs and constants alone."""
        if (name := node_name(tensor)) not in self._is_local:
            node, self._is_local[name] = self._nodes.get(name), False
            self._is_local[name] = (
                node is not None
                and node.op in self._pure_ops
                and node.device == self._home
                and all(self._can_be_local(x) for x in node.input if not x.startswith("^"))
            )
        return self._is_local[name]

    def _on(self, host: str, tensor: str) -> str:
        if tensor.startswith("^") or not self._can_be_local(tensor):
            return tensor
        source = self._nodes[node_name(tensor)]
        name = f"{source.name}/on{host.replace(':', '_')}"
        if name not in self._copies:
            self._copies.add(name)
            copy = self._graph.node.add()
            copy.CopyFrom(source)
            copy.name, copy.device = name, host
            if source in self._inputs:
                self._read(copy, self._inputs.index(source), host)
            else:
                copy.input[:] = [self._on(host, each) for each in source.input]
        return name + tensor.removeprefix(source.name)


def read_inputs_from(stage: str, keys: Sequence[str], addition: Addition) -> None:
    """The stage has the inputs in the order of `keys`. The addition has one signature."""
    (signature,) = (each for each in addition.meta.signature_def.values() if each.inputs)
    inputs = [node_name(signature.inputs[key].name) for key in keys]
    rewrite = Rewrite(addition.meta.graph_def, stage, inputs)
    rewrite.run()
    signature.ClearField("inputs")
    signature.inputs[KEY_INPUT].name = f"{rewrite.key.name}:0"
