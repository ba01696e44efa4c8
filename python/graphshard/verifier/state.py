"""Reads a loaded model's state: what its saver writes, and what lies on each device."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphshard.devices import all_nodes
from graphshard.runtime.checkpoints import OBJECT_GRAPH_KEY
from graphshard.runtime.steps import as_array
from graphshard.runtime.tensorflow_runner import TensorFlowRunner
from graphshard.verifier.comparison import deviation, is_inexact, typical_sizes, ulp, widened
from graphshard.verifier.editing import Adder
from graphshard.verifier.flow import TABLES, VARIABLES, resource_name
from graphshard.verifier.kernels import has_kernel
from graphshard.verifier.model import Model

Array = np.ndarray[Any, Any]
# A kernel with threads may add in any order, and so leave copies this many ulps apart.
ULPS_BETWEEN_COPIES = 4


def order_of_keys(keys: Array) -> Array:
    """A hash table lists its rows in any order."""
    return np.lexsort(keys.T) if keys.ndim == 2 else np.argsort(keys, axis=None, kind="stable")


class State(Mapping[str, Array]):
    """A checkpoint, read one tensor at a time, and what the saver leaves out."""

    def __init__(self, prefix: Path | None, unsaved: Mapping[str, Array]) -> None:
        self.unsaved = unsaved
        self.reader: Any = tf.train.load_checkpoint(str(prefix)) if prefix else None
        types = self.reader.get_variable_to_dtype_map() if self.reader else {}
        self.names = {name for name, dtype in types.items() if dtype != tf.variant} | {*unsaved}
        self.names.discard(OBJECT_GRAPH_KEY)

    def stored(self, name: str) -> Array:
        return (
            self.unsaved[name] if name in self.unsaved else as_array(self.reader.get_tensor(name))
        )

    def is_of_table(self, name: str) -> bool:
        table, _, part = name.rpartition("-")
        return part in ("keys", "values") and {f"{table}-keys", f"{table}-values"} <= self.names

    def __getitem__(self, name: str) -> Array:
        value = self.stored(name)
        if self.is_of_table(name):
            order = order_of_keys(self.stored(f"{name.rpartition('-')[0]}-keys"))
            if value.shape[:1] == order.shape:
                return np.asarray(value[order])
        return value

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


@dataclasses.dataclass(frozen=True)
class Probe:
    """The nodes that reach one variable on one device."""

    name: str
    exists: str
    value: str
    new_value: str
    assign: str


class Probes:
    """Adds nodes that read variables and tables by name, since an output has no handles to them."""

    def __init__(self, graph: Any, model: Model, names: Collection[str], assigns: bool) -> None:
        self.variables: list[Probe] = []
        self.tables: dict[str, str] = {}
        top_level = {node.name for node in graph.node}
        nodes = {
            resource_name(node): node
            for node in reversed(all_nodes(graph))
            if node.op in VARIABLES or TABLES.fullmatch(node.op)
        }
        for number, name in enumerate(sorted(nodes.keys() & names)):
            node = nodes[name]
            adder = Adder(graph.node, f"graphshard_verify/{number}", node.device)
            if node.op == "VarHandleOp":
                homes = [f"/device:CPU:{i}" for i in range(model.cpus)]
                homes += [f"/device:GPU:{i}" for i in range(model.gpus) if has_kernel(node, "GPU")]
                for device in homes if node.attr["dtype"].type != tf.variant else ():
                    adder.device = device
                    self.variables.append(self.probe_resource(adder, node, name, assigns))
            elif node.name not in top_level:
                continue
            elif node.op in VARIABLES:
                dtype = node.attr["dtype"]
                exists = adder.add("IsVariableInitialized", [node.name], dtype=dtype)
                new_value = adder.add("Placeholder", [], dtype=dtype)
                assign = adder.add("Assign", [node.name, new_value], T=dtype)
                self.variables.append(Probe(name, exists, f"{node.name}:0", new_value, assign))
            else:
                types = {"Tkeys": node.attr["key_dtype"], "Tvalues": node.attr["value_dtype"]}
                keys = adder.add("LookupTableExportV2", [node.name], **types)
                self.tables |= {f"{name}-keys": keys, f"{name}-values": f"{keys[:-1]}1"}

    @staticmethod
    def probe_resource(adder: Adder, node: Any, name: str, assigns: bool) -> Probe:
        dtype = node.attr["dtype"]
        container = node.attr["container"].s if "container" in node.attr else b""
        named = {"shared_name": name.encode(), "container": container}
        handle = adder.add("VarHandleOp", [], dtype=dtype, shape=tf.TensorShape(None), **named)
        exists = adder.add("VarIsInitializedOp", [handle])
        value = adder.add("ReadVariableOp", [handle], dtype=dtype)
        if not assigns:
            return Probe(name, exists, value, "", "")
        new_value = adder.add("Placeholder", [], dtype=dtype)
        assign = adder.add("AssignVariableOp", [handle, new_value], dtype=dtype)
        return Probe(name, exists, value, new_value, assign.removesuffix(":0"))

    def read_variables(
        self, runner: TensorFlowRunner, names: Collection[str]
    ) -> list[tuple[Probe, Array]]:
        if not any(probe.name in names for probe in self.variables):
            return []
        exist = runner.evaluate([probe.exists for probe in self.variables], {})
        present = [p for p in itertools.compress(self.variables, exist) if p.name in names]
        return list(zip(present, runner.evaluate([p.value for p in present], {}), strict=True))

    def read(self, runner: TensorFlowRunner, names: Collection[str]) -> dict[str, list[Array]]:
        """The different pieces that the devices hold of each, in the devices' order."""
        pieces: dict[str, list[Array]] = {}
        for probe, value in self.read_variables(runner, names):
            known = pieces.setdefault(probe.name, [])
            if not any(are_copies(value, other) for other in known):
                known.append(value)
        tables = {k: tensor for k, tensor in self.tables.items() if k.rpartition("-")[0] in names}
        contents = runner.evaluate(list(tables.values()), {}) if tables else []
        return pieces | {name: [part] for name, part in zip(tables, contents, strict=True)}


def assign(runner: TensorFlowRunner, values: list[tuple[Probe, Array]]) -> None:
    # A variable may take over the memory that it is fed.
    feeds = {probe.new_value: value.copy() for probe, value in values}
    runner.evaluate([probe.assign for probe, _ in values], feeds)


def are_copies(a: Array, b: Array) -> bool:
    if a.shape != b.shape or np.array_equal(a, b) or not is_inexact(a.dtype):
        return bool(np.array_equal(a, b))
    sizes = np.nan_to_num(np.abs(widened(a)), posinf=0)
    allowed = ULPS_BETWEEN_COPIES * ulp(np.maximum(sizes, typical_sizes(sizes)), a.dtype)
    return bool(np.all(deviation(a, b) <= allowed))


def joined(pieces: list[Array], shape: tuple[int, ...]) -> Array | None:
    """The tensor of this shape that they are the shards of, if they were cut in one dimension."""
    if len(pieces) == 1 and pieces[0].shape == shape:
        return pieces[0]
    for axis in range(len(shape)):
        others = {(*piece.shape[:axis], *piece.shape[axis + 1 :]) for piece in pieces}
        is_cut_here = others == {(*shape[:axis], *shape[axis + 1 :])}
        if is_cut_here and sum(piece.shape[axis] for piece in pieces) == shape[axis]:
            return np.concatenate(pieces, axis)
    return None
