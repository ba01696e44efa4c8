"""Moves values between NumPy and a session's shards, by ops that it adds to the session's graph."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphshard.runtime.places import Place, TablePlace, Value, VariablePlace
from graphshard.runtime.steps import as_array


@dataclasses.dataclass
class Ends:
    """The names of the tensors with each shard, or with keys and values, and the ops to run."""

    tensors: list[str]
    targets: list[str] = dataclasses.field(default_factory=list)


class Nodes:
    """Protobuf is much sooner built than TensorFlow's Python ops."""

    def __init__(self, scope: str) -> None:
        self.scope, self.graph = scope, tf.compat.v1.GraphDef()
        self.graph.versions.producer = tf.version.GRAPH_DEF_VERSION

    def add(self, op: str, device: str, *inputs: str, **types: int) -> Any:
        name = f"{self.scope}/{len(self.graph.node)}"
        node = self.graph.node.add(name=name, op=op, device=device, input=inputs)
        for key, number in types.items():
            node.attr[key].type = number
        return node

    def constant(self, value: Any, device: str, dtype: Any) -> str:
        node = self.add("Const", device, dtype=dtype.as_datatype_enum)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
        return str(node.name)

    def variable(self, place: VariablePlace, device: str, ending: str) -> str:
        node = self.add("VarHandleOp", device, dtype=place.dtype.as_datatype_enum)
        node.attr["shared_name"].s = (place.name + ending).encode()
        node.attr["shape"].shape.unknown_rank = True
        return str(node.name)

    def table(self, place: TablePlace, own: Any) -> tuple[str, str, int, int]:
        """One part's handle, its device, and the types of its keys and its values."""
        keys, values = own.attr["key_dtype"].type, own.attr["value_dtype"].type
        operands = [self.constant(x, own.device, tf.as_dtype(keys)) for x in place.operands]
        node = self.add(own.op, own.device, *operands)
        for key in own.attr:
            if not key.startswith("_"):
                node.attr[key].CopyFrom(own.attr[key])
        return node.name, own.device, keys, values

    def reader(self, place: Place) -> Ends:
        ends = Ends([])
        if isinstance(place, TablePlace):
            for table, device, keys, values in (self.table(place, part) for part in place.nodes):
                export = self.add("LookupTableExportV2", device, table, Tkeys=keys, Tvalues=values)
                ends.tensors += [f"{export.name}:0", f"{export.name}:1"]
            return ends
        dtype = place.dtype.as_datatype_enum
        for device, ending in (shard.copies[0] for shard in place.shards):
            handle = self.variable(place, device, ending)
            ends.tensors.append(self.add("ReadVariableOp", device, handle, dtype=dtype).name + ":0")
        return ends

    def writer(self, place: Place) -> Ends:
        ends = Ends([])
        if isinstance(place, TablePlace):
            for table, device, keys, values in (self.table(place, part) for part in place.nodes):
                fed = [self.add("Placeholder", device, dtype=t).name + ":0" for t in (keys, values)]
                fill = self.add("LookupTableImportV2", device, table, *fed, Tin=keys, Tout=values)
                ends.tensors += fed
                ends.targets.append(fill.name)
            return ends
        dtype = place.dtype.as_datatype_enum
        for shard in place.shards:
            value = self.add("Placeholder", shard.copies[0][0], dtype=dtype).name + ":0"
            ends.tensors.append(value)
            for device, ending in shard.copies:
                handle = self.variable(place, device, ending)
                assign = self.add("AssignVariableOp", device, handle, value, dtype=dtype)
                ends.targets.append(assign.name)
        return ends


def transposed_along(array: Any, dimension: int, rows: int, columns: int) -> Any:
    """Takes a dimension for a matrix of runs."""
    before, after = array.shape[:dimension], array.shape[dimension + 1 :]
    runs = array.reshape(*before, rows, columns, array.shape[dimension] // rows // columns, *after)
    return runs.swapaxes(dimension, dimension + 1).reshape(array.shape)


def homes_of(keys: Any, count: int) -> Any:
    """The part of a table that holds each key, as in the compiler's passes/tables.cc."""
    if keys.dtype.kind in "OS":
        return tf.strings.to_hash_bucket_fast(tf.constant(keys, tf.string), count).numpy()
    return keys % count


def joined(place: Place, parts: Sequence[Any]) -> Value:
    arrays = list(map(as_array, parts))
    if isinstance(place, TablePlace):
        return np.concatenate(arrays[::2]), np.concatenate(arrays[1::2])
    if len(arrays) == 1:
        return tuple(arrays)
    sizes = [max(end for _, end in d) for d in zip(*(s.bounds for s in place.shards), strict=True)]
    whole = np.empty((*sizes, *arrays[0].shape[len(sizes) :]), arrays[0].dtype)
    for shard, array in zip(place.shards, arrays, strict=True):
        whole[shard.index] = array
    for dimension, count, shards in place.interleavings:
        whole = transposed_along(whole, dimension, shards, count)
    return (whole,)


def parted(place: Place, value: Value) -> list[Any]:
    if isinstance(place, TablePlace):
        if (count := len(place.nodes)) == 1:
            return [array.copy() for array in value]  # A dense table goes on in what it is fed.
        homes = homes_of(value[0], count)
        return [array[homes == part] for part in range(count) for array in value]
    (whole,) = value
    for interleaving in place.interleavings:
        whole = transposed_along(whole, *interleaving)
    return [whole[shard.index] for shard in place.shards]


class Transfers:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._readers: dict[Place, Ends] = {}
        self._writers: dict[Place, Ends] = {}

    def read(self, places: Sequence[Place]) -> list[Value]:
        self._build(places, self._readers, Nodes.reader)
        fetches = [name for place in places for name in self._readers[place].tensors]
        parts = iter(self._session.run(fetches, {}))
        return [joined(p, [next(parts) for _ in self._readers[p].tensors]) for p in places]

    def write(self, values: Mapping[Place, Value]) -> None:
        self._build(values, self._writers, Nodes.writer)
        feeds: dict[str, Any] = {}
        for place, value in values.items():
            feeds |= zip(self._writers[place].tensors, parted(place, value), strict=True)
        self._session.run([op for place in values for op in self._writers[place].targets], feeds)

    def _build(
        self, places: Iterable[Place], built: dict[Place, Ends], make: Callable[..., Ends]
    ) -> None:
        if new := [place for place in places if place not in built]:
            graph = self._session.graph
            nodes = Nodes(graph.unique_name("graphshard_transfer"))
            ends = {place: make(nodes, place) for place in new}
            with graph.as_default():
                tf.import_graph_def(nodes.graph, name="")
            built |= ends
