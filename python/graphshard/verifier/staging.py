"""Has the compiler turn both models, in whatever form, into SavedModels with signatures."""

import argparse
import contextlib
import copy
import dataclasses
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from graphshard.errors import ModelError, UsageError
from graphshard.xla.manifest import is_stablehlo_folder


@dataclasses.dataclass(frozen=True)
class StagedModel:
    name: str  # As the user gave it.
    folder: Path  # A SavedModel of our own, whose first meta graph is the chosen one.


class Reader(Protocol):
    def inspect(self, path: str) -> Any:
        """What `inspect --json` gives."""

    def convert(self, path: str, out: Path, checkpoint: str | None, function: str | None) -> None:
        """Writes it as a SavedModel."""

    def without_tensors(self) -> "Reader":
        """One that makes no signature of named tensors."""


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Goes even if a signal ends this process, in which no handler runs while TensorFlow does.

    A shell removes it once this process, and the commands that it runs, have closed a pipe.
    """
    folder = tempfile.mkdtemp(prefix="graphshard-verify-")
    words = ["/bin/sh", "-c", 'read -r _; command -p rm -rf -- "$0"', folder]
    with subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True) as remover:
        assert remover.stdin
        os.set_inheritable(remover.stdin.fileno(), True)
        yield Path(folder)


def flag(name: str, value: str | None) -> list[str]:
    return [f"--{name}={value}"] if value else []


class CommandReader:
    def __init__(self, command: str, options: argparse.Namespace) -> None:
        self.command, self.tags = command, flag("tags", options.tags)
        kinds = ("feed", "fetch", "target")
        self.tensors = [f"--{kind}={name}" for kind in kinds for name in getattr(options, kind)]

    def run(self, *arguments: str) -> str:
        words = [self.command, *arguments]
        done = subprocess.run(
            words, capture_output=True, text=True, errors="replace", close_fds=False
        )
        if done.returncode != 0:
            message = done.stderr.strip().removeprefix("graphshard: ")
            raise (UsageError if done.returncode == 2 else ModelError)(message)
        return done.stdout

    def inspect(self, path: str) -> Any:
        return json.loads(self.run("inspect", "--json", *self.tags, "--", path))

    def convert(self, path: str, out: Path, checkpoint: str | None, function: str | None) -> None:
        flags = flag("checkpoint", checkpoint) + flag("function", function)
        flags += ["--link", "--follow-links"]  # The copy is only read, and goes with the command.
        self.run("opt", "-o", str(out), *self.tags, *self.tensors, *flags, "--", path)

    def without_tensors(self) -> "CommandReader":
        reader = copy.copy(self)
        reader.tensors = []
        return reader


def stage_models(
    reader: Reader, options: argparse.Namespace, scratch: Path
) -> tuple[StagedModel, StagedModel]:
    original = StagedModel(options.model, scratch / "original")
    reader.convert(original.name, original.folder, options.checkpoint, options.function)

    if is_stablehlo_folder(options.out):
        return original, StagedModel(options.out, Path(options.out))
    rewritten, out = StagedModel(options.out, scratch / "rewritten"), reader.inspect(options.out)
    # A single file has no checkpoint of its own, and restores the original's.
    variables = original.folder / "variables"
    borrows = out["format"] != "SavedModel" and any(variables.iterdir())
    checkpoint = str(variables / "variables") if borrows else None
    function = options.function if out["saved_functions"] else None
    try:
        reader.convert(rewritten.name, rewritten.folder, checkpoint, function)
    except ModelError:
        # A fed tensor that was not a node's first result has another name in the output, whose
        # own signature knows it.
        if not out["signatures"]:
            raise
        reader.without_tensors().convert(rewritten.name, rewritten.folder, checkpoint, function)
    return original, rewritten
