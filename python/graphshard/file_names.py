"""Checks the paths that a sharded model and its checkpoints are written to and read from."""

import os
from pathlib import Path

from graphshard.errors import UsageError
from graphshard.native import is_path

# Their readers expect one file of a format that graphshard does not write.
FOREIGN_ENDINGS = (
    *(".keras", ".h5", ".hdf5", ".weights.json", ".safetensors", ".onnx", ".tflite", ".gguf"),
    *(".pt", ".pth", ".npz", ".npy", ".pkl", ".pickle", ".msgpack", ".zip"),
)


def local_path(path: object, user: str) -> Path:
    if not is_path(path) or not (text := os.fspath(path)):
        raise UsageError(f"{user} takes a path, not {path!r}")
    if "://" in text:
        raise UsageError(f"{user} takes a path of this machine's file system, not {text}")
    return Path(text).absolute()


def refuse_foreign_format(path: Path, written: str) -> None:
    if path.name.lower().endswith(FOREIGN_ENDINGS):
        raise UsageError(
            f"{path.name}: graphshard writes {written}, and no file of that format. Leave the "
            "ending out, or call write_back() and save the original model"
        )


def refuse_folder_as_prefix(prefix: str) -> None:
    """The files would lie beside that folder, and tf.train.latest_checkpoint of it find none."""
    if prefix.rpartition("/")[2] in ("", ".", ".."):
        raise UsageError(
            f"{prefix} names a folder; give the start of the files' names, such as "
            f"{Path(prefix, 'step-100')}"
        )
