"""What stays on the devices between calls, and its way to and from checkpoints."""

import dataclasses
import functools
import secrets
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from graphshard.errors import ModelError
from graphshard.xla import processes
from graphshard.xla.checkpoints import Checkpoint, Piece, data_file, write_data, write_index
from graphshard.xla.manifest import Manifest, Port, Stored, Variable
from graphshard.xla.shards import Array, Box, Shards

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# TensorFlow cannot put slices of these together.
UNSLICEABLE = ("float16", "uint16", "uint32", "uint64")
MOST_MISFITS = 5


class State:
    """Use it with JAX's 64-bit types on."""

    def __init__(self, manifest: Manifest, mesh: Mesh) -> None:
        self._manifest, self._mesh = manifest, mesh
        self.shards = {number: Shards(each, mesh) for number, each in manifest.variables.items()}
        self.arrays: dict[str, jax.Array] = {}
        # What a checkpoint has beside the variables, such as tables. It is saved as it was read.
        self._others: dict[str, list[tuple[Piece, Array]]] = {}
        self._entropy = processes.of_all(secrets.randbits(64))[0]

    def of(self, port: Port) -> jax.Array:
        if (key := port.key) not in self.arrays:
            if port.kind == "variable":
                self.arrays[key] = self.shards[int(port.name)].filled()
            else:
                first = self._entropy if port.kind == "entropy" else 0
                scalar = Shards(Variable(key, port.dtype, (), ()), self._mesh)
                self.arrays[key] = scalar.filled(lambda _, goal: goal.fill(first))
        return self.arrays[key]

    def restore(self, path: Any) -> None:
        """Nothing changes unless all can be read."""
        with processes.together():
            checkpoint = Checkpoint(path)
            self._require_fit(checkpoint)
            arrays = {
                f"variable/{stored.variable}": self.shards[stored.variable].filled(
                    functools.partial(self._read, checkpoint, stored)
                )
                for stored in self._manifest.stored
                if stored.variable is not None
            }
            keys = {stored.key for stored in self._manifest.stored if stored.variable is None}
            keys |= {OBJECT_GRAPH_KEY} - self._others.keys()
            others = {
                key: [(piece, np.array(checkpoint.raw(piece))) for piece in checkpoint.pieces[key]]
                for key in sorted(keys if jax.process_index() == 0 else ())
            }
        self.arrays |= arrays
        self._others |= others

    def save(self, prefix: str, files: int) -> None:
        """Into so many data files, of which each process writes one."""
        number = jax.process_index()
        with processes.together():
            own = list(write_data(data_file(prefix, number, files), number, self._own_pieces()))
        pieces = processes.of_all([dataclasses.asdict(piece) for piece in own])
        with processes.together():
            if number == 0:
                for unused in range(jax.process_count(), files):
                    data_file(prefix, unused, files).touch()
                write_index(prefix, files, [piece for each in pieces for piece in each])

    def _require_fit(self, checkpoint: Checkpoint) -> None:
        variables = self._manifest.variables
        found = (
            checkpoint.misfit(
                s.key, None if s.variable is None else variables[s.variable].dtype, s.whole
            )
            for s in self._manifest.stored
        )
        if misfits := list(dict.fromkeys(filter(None, found))):
            more = f"; and {len(misfits) - MOST_MISFITS} more" * (len(misfits) > MOST_MISFITS)
            listed = "; ".join(misfits[:MOST_MISFITS])
            raise ModelError(
                f"{checkpoint.prefix}: the checkpoint does not fit the model: {listed}{more}"
            )

    @staticmethod
    def _read(checkpoint: Checkpoint, stored: Stored, box: Box, goal: Array) -> None:
        begin = [a + b for a, b in zip(stored.begin, box.begin, strict=True)]
        checkpoint.read_into(goal, stored.key, begin, reads_all=jax.process_count() == 1)

    def _own_pieces(self) -> Iterator[tuple[Piece, Array]]:
        for pieces in self._others.values():
            yield from pieces
        for stored in self._manifest.stored:
            if stored.variable is None:
                continue
            shards = self.shards[stored.variable]
            dtype = shards.variable.dtype
            array = self.of(Port("variable", stored.variable, dtype, shards.padded))
            if not all(stored.whole) and jax.process_index() == 0:
                yield (
                    Piece(stored.key, dtype, stored.whole, stored.begin, stored.whole),
                    np.empty(0),
                )
            is_whole = dtype in UNSLICEABLE and shards.variable.cuts
            for box, values in (shards.gathered if is_whole else shards.own_values)(array):
                begin = [a + b for a, b in zip(stored.begin, box.begin, strict=True)]
                yield Piece(stored.key, dtype, stored.whole, begin, box.shape), values
