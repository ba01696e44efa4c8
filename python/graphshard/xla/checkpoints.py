"""TensorFlow's checkpoints, of which each process reads and writes only its own slices."""

import collections
import dataclasses
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphshard import _core
from graphshard.errors import ModelError
from graphshard.xla.manifest import Shape
from graphshard.xla.shards import Array, dtype_of


@dataclasses.dataclass(frozen=True)
class Piece:
    """A tensor, or a slice of one."""

    key: str
    dtype: str
    whole: Sequence[int]
    begin: Sequence[int]
    shape: Sequence[int]
    # Where its bytes lie, once they do.
    file: int = 0
    offset: int = 0
    size: int = 0
    checksum: int | None = None


def data_file(prefix: str | Path, number: int, count: int) -> Path:
    return Path(f"{prefix}.data-{number:05d}-of-{count:05d}")


def bytes_of(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


class Checkpoint:
    def __init__(self, path: str | Path) -> None:
        described = json.loads(_core.describe_checkpoint(os.fspath(path)))
        self.prefix, self._files = described["prefix"], described["files"]
        self.pieces = collections.defaultdict[str, list[Piece]](list)
        for fields in described["pieces"]:
            self.pieces[fields["key"]].append(Piece(**fields))
        self._verified = set[tuple[int, int]]()

    def misfit(self, key: str, dtype: str | None = None, whole: Shape = ()) -> str | None:
        if not (pieces := self.pieces.get(key)):
            return f"it lacks '{key}'"
        own = pieces[0].dtype, tuple(pieces[0].whole)
        if dtype and own != (dtype, whole):
            return f"its '{key}' is {own[0]}{list(own[1])}, and the model's {dtype}{list(whole)}"
        return None

    def raw(self, piece: Piece) -> Array:
        """Nothing is read until it is looked at."""
        file = data_file(self.prefix, piece.file, self._files)
        try:
            if not piece.size:
                return np.empty(0, np.uint8)
            return np.memmap(file, np.uint8, "r", piece.offset, piece.size)
        except (OSError, ValueError, OverflowError) as error:
            raise ModelError(f"{file}: it is missing or cut short: {error}") from error

    def read_into(self, goal: Array, key: str, begin: Sequence[int], reads_all: bool) -> None:
        """A checksum is of a whole piece, and so is checked only where all of that is read."""
        copied = 0
        for piece in self.pieces[key]:
            first = np.maximum(begin, piece.begin).astype(int)
            end = np.minimum(np.add(begin, goal.shape), np.add(piece.begin, piece.shape)).astype(
                int
            )
            if (end <= first).any():
                continue
            raw, count = self.raw(piece), math.prod(end - first)
            if raw.size != math.prod(piece.shape) * goal.itemsize:
                raise ModelError(f"{self.prefix}: its '{key}' has a wrong number of bytes")
            if reads_all or count == math.prod(piece.shape):
                self._verify(piece, raw)
            values = raw.view(dtype_of(piece.dtype)).reshape(piece.shape)
            source = map(slice, first - piece.begin, end - piece.begin)
            goal[(*map(slice, first - begin, end - begin), ...)] = values[(*source, ...)]
            copied += count
        if copied != goal.size:
            raise ModelError(f"{self.prefix}: its slices do not make up '{key}'")

    def _verify(self, piece: Piece, raw: Array) -> None:
        if (piece.file, piece.offset) not in self._verified:
            if _core.checkpoint_checksum(raw) != piece.checksum:
                raise ModelError(f"{self.prefix}: its '{piece.key}' does not match its checksum")
            self._verified.add((piece.file, piece.offset))


def write_data(file: Path, number: int, pieces: Iterable[tuple[Piece, Array]]) -> Iterator[Piece]:
    """Gives the pieces with their places."""
    with file.open("wb") as out:
        for piece, values in pieces:
            raw = bytes_of(values)
            checksum = _core.checkpoint_checksum(raw) if piece.checksum is None else piece.checksum
            yield dataclasses.replace(
                piece, file=number, offset=out.tell(), size=raw.size, checksum=checksum
            )
            out.write(raw.data)


def write_index(prefix: str | Path, count: int, pieces: Sequence[Any]) -> None:
    described = json.dumps({"files": count, "pieces": pieces})
    Path(f"{prefix}.index").write_bytes(_core.encode_checkpoint_index(described))
