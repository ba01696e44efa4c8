"""The inputs of the calls: given in a file, or drawn from a seed."""

import argparse
import math
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphshard.errors import UsageError, VerificationError
from graphshard.verifier.examples import WORDS, draw_example, parsed_features
from graphshard.verifier.model import Call, Model, Tensors


def read_arrays(path: str | Mapping[str, Any] | None) -> Tensors:
    if path is None or isinstance(path, Mapping):
        return {key: np.asarray(value) for key, value in (path or {}).items()}
    try:
        arrays = np.load(path, allow_pickle=False)
        if isinstance(arrays, np.ndarray):
            raise ValueError("it holds one array without a name; write it with numpy.savez")
        with arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise VerificationError(f"{path}: cannot read it as an .npz file: {error}") from error


def largest_table(model: Model) -> int:
    """The most rows of any matrix of weights: no valid index into one is larger."""
    shapes = [
        node.attr["value"].tensor.tensor_shape if "value" in node.attr else node.attr["shape"].shape
        for node in model.meta.graph_def.node
        if node.op in ("Const", "VarHandleOp", "VariableV2", "Variable")
    ]
    return max([2, *(shape.dim[0].size for shape in shapes if len(shape.dim) == 2)])


class InputSource:
    def __init__(self, model: Model, keys: Sequence[str], options: argparse.Namespace) -> None:
        self.options = options
        self.given = read_arrays(options.inputs)
        self.shapes: dict[str, tuple[int, ...]] = dict(options.input_shape)
        self.inputs = {key: dict(sorted(model.signatures[key].inputs.items())) for key in keys}
        # Integers are mostly indices. Drawn from a wide range, they reach every shard of a table.
        self.integers_below = largest_table(model)
        self.drew_integers = False
        # An input of unknown rank is tried as a vector, then as a scalar.
        self.guessed_shape: tuple[int, ...] = (options.batch,)
        self.guessed: set[str] = set()
        parses = any(node.op.startswith("ParseExample") for node in model.nodes_run_by(keys))
        self.features = parsed_features(model.meta.graph_def) if parses else {}
        names = {name for inputs in self.inputs.values() for name in inputs}
        known = names | {f"{key}/{name}" for key in keys for name in self.inputs[key]}
        if strays := sorted({*self.given, *self.shapes} - known):
            message = f"there is no input '{strays[0]}'; the inputs are {', '.join(sorted(names))}"
            raise UsageError(message)

    def calls(self) -> list[Call]:
        return [
            Call(key, step, {name: self.value(key, name, step) for name in inputs})
            for step in range(1, self.options.steps + 1)
            for key, inputs in self.inputs.items()
        ]

    def relax(self, complaint: str) -> bool:
        """After the model refused the calls: whether there are other inputs to try."""
        if self.learn_shape(complaint):
            return True
        stated = re.search(r"\[0, (\d+)\)", complaint)
        if self.guessed and self.guessed_shape and not stated:
            self.guessed_shape = ()
            return True
        bound = self.integers_below
        self.integers_below = max(
            int(stated[1]) if stated and int(stated[1]) < bound else bound // 16, 2
        )
        return self.drew_integers and self.integers_below < bound

    def learn_shape(self, complaint: str) -> bool:
        """TensorFlow may infer a shape that the signature does not state."""
        told = re.search(r"for Tensor (\S+), which has shape \(([\d, None]*)\)", complaint)
        for inputs in self.inputs.values():
            for name, info in inputs.items():
                if told and info.name == told[1] and name in self.guessed:
                    sizes = re.findall(r"\d+|None", told[2])
                    self.shapes[name] = tuple(
                        self.options.batch if s == "None" else int(s) for s in sizes
                    )
                    self.guessed.remove(name)
                    return True
        return False

    def notes(self) -> list[str]:
        notes = [
            f"'{name}' has no known shape and was drawn as {list(self.guessed_shape)}"
            for name in sorted(self.guessed)
        ]
        if self.drew_integers:
            notes.append(f"integer inputs were drawn from 0 to {self.integers_below - 1}")
        return notes

    def value(self, signature: str, name: str, step: int) -> np.ndarray[Any, Any]:
        info = self.inputs[signature][name]
        if not info.name:
            raise VerificationError(
                f"the input '{name}' is sparse or ragged; --feed its components"
            )
        for key in (f"{signature}/{name}", name):
            if key in self.given:
                return self.given[key]
        shape = self.shapes.get(f"{signature}/{name}", self.shapes.get(name))
        if shape is None and info.tensor_shape.unknown_rank:
            self.guessed.add(name)
            shape = self.guessed_shape
        stated = [dim.size for dim in info.tensor_shape.dim]
        if shape is None:
            shape = tuple(self.options.batch if size < 0 else size for size in stated)
        random = np.random.default_rng([self.options.seed, step, zlib.crc32(name.encode())])
        is_data = len(shape) > 1 or -1 in stated
        return self.draw(name, tf.as_dtype(info.dtype).base_dtype, shape, random, is_data)

    def draw(
        self,
        name: str,
        dtype: Any,
        shape: tuple[int, ...],
        random: np.random.Generator,
        is_data: bool,
    ) -> np.ndarray[Any, Any]:
        """What is not data is a setting, such as a rate or a size: small and positive."""
        values: Any
        if dtype.is_floating:
            values = random.uniform(-1 if is_data else 0.1, 1, shape)
        elif dtype.is_complex:
            values = random.uniform(-1, 1, shape) + 1j * random.uniform(-1, 1, shape)
        elif dtype.is_integer and is_data:
            self.drew_integers = True
            values = random.integers(0, min(self.integers_below, dtype.max), shape)
        elif dtype.is_integer:
            values = random.integers(1, 4, shape)
        elif dtype.is_bool:
            values = random.integers(0, 2, shape)
        elif dtype == tf.string and self.features:
            records = [draw_example(self.features, random) for _ in range(math.prod(shape))]
            values = np.array(records, object).reshape(shape)
        elif dtype == tf.string:
            values = np.array(WORDS, object)[random.integers(0, len(WORDS), shape)]
        else:
            raise VerificationError(
                f"the input '{name}' is of type {dtype.name}, which cannot be drawn"
            )
        return np.asarray(values, dtype.as_numpy_dtype)
