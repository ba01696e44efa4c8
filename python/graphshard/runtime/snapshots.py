"""Checkpoints that are written while the calls go on.

Each host keeps its shards' present values in variables of its own, and later writes its slices.
On a CPU that copies nothing until the next call changes a shard.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphshard.devices import host_of
from graphshard.runtime.places import Place, Shard, VariablePlace
from graphshard.runtime.tensorflow_runner import TensorFlowRunner
from graphshard.runtime.transfers import Nodes

# Of the others, TensorFlow cannot join slices again.
SLICED_TYPES = (tf.float32, tf.float64, tf.bfloat16, tf.int32, tf.int64)
# By key, each with its shape.
Variables = Mapping[str, tuple[Place, Any]]


def is_written_in_place(place: Place) -> bool:
    if not isinstance(place, VariablePlace) or place.interleavings:
        return False
    return len(place.shards) == 1 or place.dtype in SLICED_TYPES


def slice_text(shard: Shard, shape: Any) -> str:
    extents = [f"{start},{end - start}" for start, end in shard.bounds]
    extents += ["-"] * (len(shape) - len(extents))
    return f"{' '.join(map(str, shape))} {':'.join(extents)}"


class Ops:
    """The names of those that copy and write some variables."""

    def __init__(self, session: Any, variables: Variables) -> None:
        nodes = Nodes(session.graph.unique_name("graphshard_snapshot"))
        self.copies: list[str] = []
        self.writes: list[str] = []
        self.prefixes: list[str] = []
        by_host = collections.defaultdict(list)
        for key, (place, shape) in variables.items():
            assert isinstance(place, VariablePlace)
            is_whole = len(place.shards) == 1
            for shard in place.shards:
                if is_whole or all(end > start for start, end in shard.bounds):
                    part = key, "" if is_whole else slice_text(shard, shape), place.dtype
                    host, held = self._copy(nodes, place, shard)
                    by_host[host].append((*part, held))
        for host, parts in by_host.items():
            self._write(nodes, host, *zip(*parts, strict=True))
        tf.import_graph_def(nodes.graph, name="")

    def _copy(self, nodes: Nodes, place: VariablePlace, shard: Shard) -> tuple[str, str]:
        (device, ending), dtype = shard.copies[0], place.dtype.as_datatype_enum
        handle, host = nodes.variable(place, device, ending), host_of(device)
        read = nodes.add("ReadVariableOp", device, handle, dtype=dtype).name
        held = nodes.variable(dataclasses.replace(place, name=f"graphshard:{read}"), host, "")
        self.copies.append(nodes.add("AssignVariableOp", host, held, read, dtype=dtype).name)
        return host, held

    def _write(
        self, nodes: Nodes, host: str, keys: Any, slices: Any, types: Any, held: Any
    ) -> None:
        numbers = [dtype.as_datatype_enum for dtype in types]
        prefix = nodes.add("Placeholder", host, dtype=tf.string.as_datatype_enum).name
        pairs = zip(held, numbers, strict=True)
        values = [nodes.add("ReadVariableOp", host, x, dtype=dtype).name for x, dtype in pairs]
        names = (nodes.constant(list(texts), host, tf.string) for texts in (keys, slices))
        save = nodes.add("SaveV2", host, prefix, *names, *values)
        save.attr["dtypes"].list.type.extend(numbers)
        self.prefixes.append(f"{prefix}:0")
        self.writes += [nodes.add("DestroyResourceOp", host, x, f"^{save.name}").name for x in held]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    evaluate: Callable[..., Any]
    ops: Ops
    # What this process writes itself.
    tensors: Mapping[str, Any]

    def write(self, prefix: Path, more: Mapping[str, Any]) -> None:
        """Once, from any thread, and before the next is taken. `more` are further tensors."""
        parts = {name: f"{prefix}_part_{n}" for n, name in enumerate(self.ops.prefixes)}
        self.evaluate(self.ops.writes, parts)
        tensors, own = {**self.tensors, **more}, f"{prefix}_own"
        with tf.device("/job:localhost/device:CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=own,
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(map(tf.constant, tensors.values())),
            )
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=[*parts.values(), own],
                destination_prefix=str(prefix),
                delete_old_dirs=False,
            )


class Snapshots:
    def __init__(self, runner: TensorFlowRunner) -> None:
        self._runner = runner
        self._built: tuple[Any, Variables, Ops] | None = None

    def take(self, variables: Variables, tensors: Mapping[str, Any]) -> Snapshot:
        """No call may be changing the variables."""
        in_place = {key: each for key, each in variables.items() if is_written_in_place(each[0])}
        with self._runner.growing() as session:
            if not self._built or self._built[:2] != (session, in_place):
                self._built = session, in_place, Ops(session, in_place)
        ops = self._built[2]
        self._runner.evaluate(ops.copies, {})
        others = {key: place for key, (place, _) in variables.items() if key not in in_place}
        values = self._runner.read(list(others.values())) if others else []
        gathered = {key: value.copy() for key, (value,) in zip(others, values, strict=True)}
        return Snapshot(self._runner.evaluate, ops, {**tensors, **gathered})
