"""The manifest of a StableHLO folder. It imports no framework."""

import dataclasses
import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from graphshard.errors import ModelError

MANIFEST_FILE = "graphshard_stablehlo.json"
MANIFEST_VERSION = 1
MOST_MANIFEST_BYTES = 256 << 20
MOST_DEVICES = 16384
Shape = tuple[int, ...]


def is_stablehlo_folder(path: str | os.PathLike[str]) -> bool:
    return Path(path, MANIFEST_FILE).is_file()


@dataclasses.dataclass(frozen=True)
class Cut:
    dimension: int
    axes: Sequence[str]
    # So many elements stay together.
    unit: int
    # A shard has an equal piece of each of the dimension's equal parts.
    parts: int


@dataclasses.dataclass(frozen=True)
class Variable:
    name: str
    dtype: str
    shape: Shape
    cuts: Sequence[Cut]


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint, and the variable that has its part from `begin` on."""

    key: str
    variable: int | None
    whole: Shape
    begin: Shape


@dataclasses.dataclass(frozen=True)
class Port:
    """An argument or a result of a module, as each device has it."""

    kind: str
    name: int | str
    dtype: str
    shape: Sequence[int]
    axes: Sequence[Sequence[str]] = ()

    @functools.cached_property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"


@dataclasses.dataclass(frozen=True)
class Module:
    arguments: Sequence[Port]
    results: Sequence[Port]
    checks: Sequence[str]
    # One of these two.
    file: Path | None
    text: str | None


@dataclasses.dataclass(frozen=True)
class Input:
    key: str
    # None for one that is no tensor of numbers, and is not read.
    dtype: str | None
    # With -1 for an open size; None for an open rank.
    shape: Sequence[int] | None
    default: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Signature:
    entry: int
    inputs: Sequence[Input]
    # None for an op that is only run.
    outputs: Sequence[str | None]
    # By the shapes of the inputs.
    modules: Mapping[tuple[Shape, ...], Module]


class Manifest:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        file = folder / MANIFEST_FILE
        try:
            if file.stat().st_size > MOST_MANIFEST_BYTES:
                raise ValueError(f"it is larger than {MOST_MANIFEST_BYTES >> 20} MiB")
            self.fields = json.loads(file.read_bytes())
            self._read(self.fields)
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"{file}: it cannot be read: {cause}") from error

    def module_from(self, fields: Mapping[str, Any]) -> Module:
        arguments, results = (
            [Port(**port) for port in fields[k]] for k in ("arguments", "results")
        )
        file = self._path(fields.get("file"))
        return Module(arguments, results, fields["checks"], file, fields.get("text"))

    def _read(self, fields: Mapping[str, Any]) -> None:
        if (version := fields["version"]) != MANIFEST_VERSION:
            raise ValueError(f"version {version} of the format needs a newer graphshard")
        self.mesh = {str(axis["name"]): int(axis["size"]) for axis in fields["mesh"]}
        self.num_devices = math.prod(self.mesh.values())
        if min(self.mesh.values()) < 1 or self.num_devices > MOST_DEVICES:
            raise ValueError(f"a mesh has 1 to {MOST_DEVICES} devices")
        self.variables = {
            number: Variable(
                v["name"], v["dtype"], tuple(v["shape"]), [Cut(**c) for c in v["cuts"]]
            )
            for number, v in enumerate(fields["variables"])
            if v
        }
        self.stored = [self._stored(**tensor) for tensor in fields["stored"]]
        self.checkpoint = self._path(fields["checkpoint"])
        self.program = self._path(fields.get("program"))
        initializer = fields.get("initializer")
        self.initializer = self.module_from(initializer) if initializer else None
        # The checkpoint has what the initialiser once gave, and what calls have made of that.
        self.is_saved_later = bool(fields.get("saved_later"))
        self.signatures = {key: self._signature(s) for key, s in fields["signatures"].items()}

    def _signature(self, fields: Mapping[str, Any]) -> Signature:
        modules = {}
        if module := fields.get("module"):
            modules[tuple(map(tuple, module["input_shapes"]))] = self.module_from(module)
        inputs = [Input(**each) for each in fields["inputs"]]
        return Signature(fields["entry"], inputs, fields["outputs"], modules)

    def _stored(self, key: str, slice: str, variable: int | None) -> Stored:
        """A slice is spelt "50 6 17,17:-": the whole shape, then a start and a length for each."""
        if variable is None:
            return Stored(key, None, (), ())
        if not slice:
            shape = self.variables[variable].shape
            return Stored(key, variable, shape, (0,) * len(shape))
        *whole, extents = slice.split()
        begin = (int(extent.split(",")[0].replace("-", "0")) for extent in extents.split(":"))
        return Stored(key, variable, tuple(map(int, whole)), tuple(begin))

    def _path(self, name: str | None) -> Path | None:
        if name is not None and (Path(name).is_absolute() or ".." in Path(name).parts):
            raise ValueError(f"'{name}' lies outside the folder")
        return None if name is None else self.folder / name
