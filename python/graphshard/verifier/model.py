"""A staged model, run by TensorFlow's own loader in a Session on virtual CPU devices."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from graphshard.devices import all_nodes
from graphshard.errors import VerificationError
from graphshard.verifier import audit
from graphshard.verifier.staging import StagedModel

Tensors = dict[str, np.ndarray[Any, Any]]
INIT_SIGNATURE = "__saved_model_init_op"
INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
LOCAL_CPU = re.compile(r"(?:/job:localhost|/replica:0|/task:0)*(?:/(?:device:)?cpu:(\d+))?", re.I)
MOST_DEVICES = 4096


@dataclasses.dataclass(frozen=True)
class Call:
    signature: str
    step: int
    inputs: Tensors


@dataclasses.dataclass(frozen=True)
class Outcome:
    outputs: list[Tensors]  # One for each call.
    checkpoint: Path | None  # Written after the last call.


class CallError(VerificationError):
    """The model loaded, but refused a call's inputs."""


def tensor_names(key: str, info: Any) -> dict[str, str]:
    """A signature's output by key; a sparse or composite one has a key for each component."""
    if info.HasField("coo_sparse"):
        parts = ("values", "indices", "dense_shape")
        return {f"{key}.{part}": getattr(info.coo_sparse, f"{part}_tensor_name") for part in parts}
    names = {key: info.name} if info.name else {}
    for position, component in enumerate(info.composite_tensor.components):
        names |= tensor_names(f"{key}.{position}", component)
    return names


def move_to_local_cpus(graph: Any) -> tuple[int, bool]:
    """Gives every device that is not a local CPU a CPU of its own.

    Returns the number of CPUs that the graph then needs, and whether any device moved.
    """
    nodes = all_nodes(graph)
    matches = {device: LOCAL_CPU.fullmatch(device) for device in {node.device for node in nodes}}
    count = max((int(m[1]) + 1 for m in matches.values() if m and m[1]), default=0)
    others = sorted(device for device, match in matches.items() if not match)
    homes = {device: f"/device:CPU:{count + i}" for i, device in enumerate(others)}
    for node in nodes:
        node.device = homes.get(node.device, node.device)
    return max(count + len(others), 1), bool(others)


def cause_of(error: Exception) -> str:
    """TensorFlow's message, without the Python stack that it wraps around it."""
    lines = str(getattr(error, "message", error)).split("Original stack trace")[0].splitlines()
    noise = ("File ", "Detected at node", "Graph execution error", "Node: ", "[[")
    return " ".join(s for line in lines if (s := line.strip()) and not s.startswith(noise))[:600]


class Model:
    def __init__(self, staged: StagedModel) -> None:
        self.name, self.folder = staged.name, staged.folder
        file = self.folder / "saved_model.pb"
        saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
        del saved.meta_graphs[1:]
        self.meta = saved.meta_graphs[0]
        self.devices, self.moved = move_to_local_cpus(self.meta.graph_def)
        if self.devices > MOST_DEVICES:
            raise VerificationError(
                f"{self.name}: it names {self.devices} devices, too many to imitate"
            )
        restores = self.meta.saver_def.restore_op_name or "variables" in self.meta.collection_def
        if restores and not any((self.folder / "variables").iterdir()):
            raise VerificationError(f"{self.name}: its variables have no values; give --checkpoint")
        file.write_bytes(saved.SerializeToString())
        self.signatures = {
            key: signature
            for key, signature in sorted(self.meta.signature_def.items())
            if not key.startswith("__saved_model_")
        }

    def fetches(self, key: str) -> dict[str, str]:
        names: dict[str, str] = {}
        for output, info in sorted(self.meta.signature_def[key].outputs.items()):
            names |= tensor_names(output, info)
        return names

    def nodes_run_by(self, keys: Sequence[str]) -> list[audit.Node]:
        """By these signatures and the init op."""
        meta, nodes = self.meta, []
        for key in keys:
            fed = {info.name for info in self.signatures[key].inputs.values()}
            nodes += audit.needed_nodes(meta.graph_def, self.fetches(key).values(), fed)
        init = (
            list(self.fetches(INIT_SIGNATURE).values())
            if INIT_SIGNATURE in meta.signature_def
            else []
        )
        for key in set(INIT_COLLECTIONS) & set(meta.collection_def):
            init += meta.collection_def[key].node_list.value
        return nodes + audit.needed_nodes(meta.graph_def, init)

    def unsafe_effects(self, keys: Sequence[str]) -> list[str]:
        graph, saver = self.meta.graph_def, self.meta.saver_def
        fed = [saver.filename_tensor_name]
        saving = audit.needed_nodes(graph, [saver.save_tensor_name], fed)
        restoring = audit.needed_nodes(graph, [saver.restore_op_name], fed)
        return (
            audit.unsafe_effects(self.nodes_run_by(keys))
            + audit.unsafe_effects(restoring)
            + audit.unsafe_effects(saving, allowed=audit.SAVER_OPS)
        )

    def run(self, calls: Sequence[Call], checkpoint: Path, soft_placement: bool) -> Outcome:
        """Makes the calls on a freshly loaded copy."""
        config = tf.compat.v1.ConfigProto(
            device_count={"CPU": self.devices, "GPU": 0},
            allow_soft_placement=soft_placement or self.moved,
        )
        tags, saver = list(self.meta.meta_info_def.tags), self.meta.saver_def
        with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
            try:
                tf.compat.v1.saved_model.load(session, tags, str(self.folder))
                outputs = [self.call(session, call) for call in calls]
                if not saver.save_tensor_name:
                    return Outcome(outputs, None)
                session.run(saver.save_tensor_name, {saver.filename_tensor_name: str(checkpoint)})
            except (tf.errors.OpError, ValueError, KeyError, TypeError, RuntimeError) as error:
                message = f"{self.name}: TensorFlow cannot load or save it: {cause_of(error)}"
                raise VerificationError(message) from error
        return Outcome(outputs, checkpoint)

    def call(self, session: Any, call: Call) -> Tensors:
        inputs = self.signatures[call.signature].inputs
        try:
            feeds = {inputs[key].name: value for key, value in call.inputs.items()}
            results = session.run(self.fetches(call.signature), feeds)
        except (tf.errors.OpError, ValueError, TypeError) as error:
            where = f"{self.name}: '{call.signature}' fails in step {call.step}"
            raise CallError(f"{where}: {cause_of(error)}") from error
        return {key: as_array(value) for key, value in results.items() if value is not None}


def as_array(value: Any) -> np.ndarray[Any, Any]:
    return np.asarray(value, object if isinstance(value, bytes) else None)
