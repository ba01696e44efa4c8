"""One tensor in a temporary safetensors file."""

import json
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

# The header is padded to this, so that the tensor can be named later.
HEADER_BYTES = 4088
TYPE_NAMES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}


class ValueFile:
    """It starts as zeros, which take no room on most file systems."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._shape, self._dtype = shape, np.dtype(dtype)
        self._size = int(np.prod(shape)) * self._dtype.itemsize
        descriptor, name = tempfile.mkstemp(".safetensors", "graphshard-")
        self._path = Path(name)
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            file.truncate(8 + HEADER_BYTES + self._size)

    @classmethod
    def of(cls, array: Any) -> "ValueFile":
        made = cls(array.shape, array.dtype)
        with made._path.open("r+b") as file:
            file.seek(8 + HEADER_BYTES)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return made

    def read(self) -> Any:
        return (
            np.fromfile(self._path, np.uint8, offset=8 + HEADER_BYTES)
            .view(self._dtype)
            .reshape(self._shape)
        )

    def place(self, path: Path, name: str) -> None:
        """Makes it appear there, with the tensor under that name."""
        entry = {
            "dtype": TYPE_NAMES[self._dtype.name],
            "shape": self._shape,
            "data_offsets": [0, self._size],
        }
        header = json.dumps({name: entry}).encode().ljust(HEADER_BYTES)
        assert len(header) == HEADER_BYTES, f"the name {name} is too long"
        with self._path.open("r+b") as file:
            file.write(HEADER_BYTES.to_bytes(8, "little") + header)
        try:
            path.hardlink_to(self._path)
        except OSError:
            shutil.copyfile(self._path, path)
