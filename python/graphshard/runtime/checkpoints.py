"""Checks a checkpoint before it is restored, and completes it.

TensorFlow would restore some variables and then fail, or change a variable's shape.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphshard.devices import all_nodes
from graphshard.errors import ModelError

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Holds what a function uses and its model does not track, such as Keras's metrics.
UNTRACKED_FOLDER = "graphshard_captured"
# Holds the saver of a model that initialises itself, while there is no checkpoint to restore.
SAVER_COLLECTION = "graphshard_saver"
MOST_DIFFERENCES = 5


@dataclasses.dataclass(frozen=True)
class Entry:
    type: str
    shape: list[int]

    def __str__(self) -> str:
        return f"{self.type}{self.shape}"


def entries_of(prefix: str) -> dict[str, Entry]:
    try:
        reader = tf.train.load_checkpoint(prefix)
        shapes, types = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"{prefix}: it cannot be read as a TensorFlow checkpoint: {error}"
        ) from error
    return {key: Entry(t.name, shapes[key]) for key, t in types.items() if key != OBJECT_GRAPH_KEY}


def saver_of(meta: Any) -> Any:
    if SAVER_COLLECTION not in meta.collection_def:
        return meta.saver_def
    return type(meta.saver_def).FromString(
        meta.collection_def[SAVER_COLLECTION].bytes_list.value[0]
    )


def first_entries(folder: Path, meta: Any) -> dict[str, Entry] | None:
    """What the saver restores, if the model has a checkpoint, which may hold more than that."""
    if not (folder / "variables/variables.index").exists():
        return None
    nodes = all_nodes(meta.graph_def)
    named = {s for n in nodes if n.op == "Const" for s in n.attr["value"].tensor.string_val}
    entries = entries_of(str(folder / "variables/variables"))
    return {key: entry for key, entry in entries.items() if key.encode() in named}


def fits(key: str, found: Entry, wanted: Entry) -> bool:
    if not key.endswith(("-keys", "-values")):
        return found == wanted
    # A table's rows come and go.
    return found.type == wanted.type and found.shape[1:] == wanted.shape[1:]


def untracked_keys_missing(prefix: str, wanted: Mapping[str, Entry]) -> list[str]:
    """What the model's own checkpoint cannot have. Raises ModelError at any other misfit."""
    found = entries_of(prefix)
    missing = sorted(wanted.keys() - found.keys())
    differences = [
        f"'{key}' is {found[key]} there, and {wanted[key]} here"
        for key in sorted(wanted.keys() & found.keys())
        if not fits(key, found[key], wanted[key])
    ]
    tracked = {key for key in wanted if not key.startswith(f"{UNTRACKED_FOLDER}/")}
    # A plain function tracks nothing, and so only a sharded model's checkpoint can suit it.
    needed = [key for key in missing if key in tracked or not tracked]
    if not (differences := [*differences, *(f"it lacks '{key}'" for key in needed)]):
        return missing
    lines = differences[:MOST_DIFFERENCES]
    if more := len(differences) - len(lines):
        lines.append(f"and {more} more")
    if needed and (others := sorted(found.keys() - wanted.keys())):
        lines.append(f"it has {len(others)} key(s) that the model has not, such as '{others[0]}'")
    raise ModelError("\n  ".join([f"{prefix}: the checkpoint does not fit the model:", *lines]))


def completed(prefix: str, donor: str, keys: Sequence[str], folder: Path) -> str:
    """A checkpoint in `folder` that has the keys of `prefix`, and these from `donor`."""
    given, added, merged = (str(folder / name) for name in ("given", "added", "merged"))
    source = Path(prefix)
    # Merging moves its inputs' files, so it gets links.
    for file in source.parent.iterdir():
        if file.name.startswith((f"{source.name}.index", f"{source.name}.data-")):
            Path(given + file.name.removeprefix(source.name)).symlink_to(file)
    values = list(map(tf.train.load_checkpoint(donor).get_tensor, keys))
    tf.raw_ops.SaveV2(
        prefix=added, tensor_names=keys, shape_and_slices=[""] * len(keys), tensors=values
    )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[given, added], destination_prefix=merged, delete_old_dirs=False
    )
    return merged
