"""A `.keras` file holds layers and no graph, so Keras must load it, and a trace be made."""

import os
import subprocess
import sys
import zipfile
from typing import Any

from graphshard.console import complain, import_tensorflow
from graphshard.errors import Error, ModelError
from graphshard.scratch import Scratch

KERAS_WEIGHTS = ".weights.h5"


def is_keras_archive(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).endswith(".keras") and zipfile.is_zipfile(path)


def load_keras_archive(path: str | os.PathLike[str]) -> Any:
    """In Keras's safe mode, which runs no code from the file."""
    import keras

    try:
        return keras.saving.load_model(path, compile=False)
    except (ValueError, TypeError, KeyError, OSError) as error:
        first_line = str(error).partition("\n")[0].partition("Full object config")[0]
        raise ModelError(
            f"{os.fspath(path)}: Keras cannot load it: {first_line.strip()} If it has layers of "
            "its own, load it in Python, and give the model to graphshard.shard"
        ) from error


def load_keras_weights(model: Any, path: str) -> None:
    if not hasattr(model, "load_weights"):
        raise ModelError(f"{path} holds a Keras model's weights, and this is no Keras model")
    try:
        model.load_weights(path)
    except (ValueError, OSError) as error:
        raise ModelError(f"{path}: the weights do not fit the model: {error}") from error


def without_option(words: list[str], option: str) -> list[str]:
    before = ["", *words]
    pairs = zip(before, words, strict=False)
    return [w for last, w in pairs if option not in (last, w) and not w.startswith(f"{option}=")]


def main(executable: str, arguments: list[str]) -> int:
    """Runs the command line, which follows the model's path and the checkpoint's, on a trace."""
    path, checkpoint, *words = arguments
    try:
        import_tensorflow("a .keras file")
        from graphshard.capture.export import Capture, export

        model = load_keras_archive(path)
        if checkpoint.endswith(KERAS_WEIGHTS):
            load_keras_weights(model, checkpoint)
            words = without_option(words, "--checkpoint")
        if not getattr(model, "inputs", None):
            raise ModelError(
                f"{path}: the model states no inputs; give graphshard.shard an example"
            )
        capture = Capture(model, None, {}, "", None)
    except Error as error:
        return complain(error)
    with Scratch() as scratch:
        export(capture.traces, capture.state, traced := scratch.path / "traced")
        words[words.index(path, 1)] = str(traced)
        done = subprocess.run(
            [executable, *words], stderr=subprocess.PIPE, text=True, errors="replace"
        )
    sys.stderr.write(done.stderr.replace(str(traced), path))
    return done.returncode
