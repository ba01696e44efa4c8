"""A SavedModel whose variables are alive."""

import abc
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from graphshard.devices import all_nodes, needed_devices
from graphshard.native import Scratch
from graphshard.runtime.checkpoints import completed, stored_types, untracked_keys_missing

SAVE_REFUSAL = (
    "graphshard: it calls a model that is already sharded, whose state would not be saved with it. "
    "Build on the original model, and shard the result"
)


def forbid_saving_caller() -> None:
    """Makes tf.saved_model.save refuse the functions that are being traced, if any are."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        graph.mark_as_unsaveable(SAVE_REFUSAL)
        graph = graph.outer_graph


class Runtime(abc.ABC):
    def __init__(self, folder: Path, tags: list[str]) -> None:
        self.loader = loader_impl.SavedModelLoader(str(folder))
        self.meta = self.loader.get_meta_graph_def_from_tags(tags)
        self.saver = self.meta.saver_def
        self.devices = needed_devices(self.meta.graph_def)
        self._first_types = {}
        if (folder / "variables/variables.index").exists():
            self._first_types = stored_types(str(folder / "variables/variables"))

    @abc.abstractmethod
    def call(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Takes tensors or arrays of the signature's types, and returns tensors."""

    @abc.abstractmethod
    def run_saver(self, name: str, prefix: str) -> None:
        """Runs the saver's tensor or op of that name."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the variables."""

    @property
    def has_saver(self) -> bool:
        return bool(self.saver.save_tensor_name)

    def save(self, prefix: str) -> None:
        self.run_saver(self.saver.save_tensor_name, prefix)

    def restore(self, prefix: str) -> None:
        missing = untracked_keys_missing(prefix, self._restored_types())
        with Scratch() as scratch:
            if missing:
                warnings.warn(
                    f"{prefix} lacks {len(missing)} value(s) that the model does not track, such "
                    f"as '{missing[0]}'; they stay as they are",
                    stacklevel=3,
                )
                self.save(present := str(scratch.path / "present"))
                prefix = completed(prefix, present, missing, scratch.path)
            self.run_saver(self.saver.restore_op_name, prefix)

    def _restored_types(self) -> dict[str, str]:
        """The model's first checkpoint may have more keys than its saver names."""
        nodes = all_nodes(self.meta.graph_def)
        named = {s for n in nodes if n.op == "Const" for s in n.attr["value"].tensor.string_val}
        return {key: kind for key, kind in self._first_types.items() if key.encode() in named}
