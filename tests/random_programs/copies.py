"""Looks at every device's copy of each variable, by no other means than a caller has."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from .program import Value
from .shard_trial import RUNS, ShardTrial, random_plan


@dataclass(frozen=True)
class ProbedTrial(ShardTrial):
    """It has one more input, with a row on each device, and one more signature.

    That signature has no side effects, and gives each variable once for each row.
    """

    rows: Value = None

    @classmethod
    def of(cls, rng, program, **more):
        trial = cls(*random_plan(rng, program), **more)
        return replace(trial, rows=Value("rows", [tf.ones([trial._devices()], tf.bool)] * RUNS))

    def inputs(self):
        return [*super().inputs(), self.rows]

    def plan(self):
        return [*super().plan(), f"--layout=rows={'+'.join(self.mesh)}"]

    def _add_outputs(self, tensors, read_variable):
        rows = tensors[self.rows]
        tf.identity(rows, "rows_out")
        for w in self.variables():
            value = read_variable(tensors[w], w.dtype)[None]
            chosen = rows[(slice(None), *[None] * w.rank)]
            tf.where(chosen, value, tf.zeros([], w.dtype), name=f"{w}copies")

    def _signatures(self):
        return [self._fetches(), ["rows_out:0", *(f"{w}copies:0" for w in self.variables())]]

    def _probe(self, call, when):
        """The first copy of each variable, and whether the others have the same numbers."""
        results = self._results(call, 1, self._feeds(0))
        copies = {w: results[f"{w}copies:0"] for w in self.variables()}
        agreement = {f"Agreement of the copies of {w} {when}": agree(x) for w, x in copies.items()}
        return {w: x[0] for w, x in copies.items()}, agreement


def agree(copies):
    return np.bool_(((copies == copies[0]) | ((copies != copies) & (copies[0] != copies[0]))).all())
