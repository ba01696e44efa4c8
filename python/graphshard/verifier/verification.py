"""Makes the same calls on both models, and compares their outputs and their variables."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphshard.errors import VerificationError
from graphshard.runtime.checkpoints import OBJECT_GRAPH_KEY
from graphshard.verifier import audit
from graphshard.verifier.inputs import InputSource
from graphshard.verifier.model import Call, CallError, Model, Outcome, as_array
from graphshard.verifier.report import Comparison, Report, compare
from graphshard.verifier.staging import StagedModel

Array = np.ndarray[Any, Any]
# Optimizers divide by small numbers, which magnifies rounding in what they store.
SLACK_OF_VARIABLES = 10
ADMIN_SIGNATURES = ("graphshard_free", "graphshard_save")


class Checkpoint(Mapping[str, Array]):
    """Reads one tensor at a time."""

    def __init__(self, prefix: Path | None) -> None:
        self.reader: Any = tf.train.load_checkpoint(str(prefix)) if prefix else None
        types = self.reader.get_variable_to_dtype_map() if self.reader else {}
        self.names = {name for name, dtype in types.items() if dtype != tf.variant}
        self.names.discard(OBJECT_GRAPH_KEY)

    def __getitem__(self, name: str) -> Array:
        return as_array(self.reader.get_tensor(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def choose_signatures(original: Model, rewritten: Model, asked: list[str]) -> list[str]:
    keys = list(dict.fromkeys(asked)) or [
        key for key in rewritten.signatures if key not in ADMIN_SIGNATURES
    ]
    for model in (original, rewritten):
        if not model.signatures:
            raise VerificationError(
                f"{model.name}: it has no signature; give --feed and --fetch, or --function"
            )
        if missing := [key for key in keys if key not in model.signatures]:
            offered = ", ".join(model.signatures)
            raise VerificationError(
                f"{model.name}: it has no signature '{missing[0]}', only {offered}"
            )
    for key in keys:
        want, got = (sorted(model.signatures[key].inputs) for model in (original, rewritten))
        if want != got:
            raise VerificationError(f"{rewritten.name}: '{key}' has the inputs {got}, not {want}")
    return keys


def refuse_unsafe(model: Model, keys: list[str]) -> None:
    if effects := model.unsafe_effects(keys):
        raise VerificationError(
            f"{model.name}: {effects[0]}; if you trust the model, give --allow-unsafe-ops"
        )


def run_original(model: Model, source: InputSource, checkpoint: Path) -> tuple[list[Call], Outcome]:
    """Draws other inputs until the model takes them."""
    while True:
        calls = source.calls()
        try:
            return calls, model.run(calls, checkpoint, soft_placement=True)
        except CallError as error:
            if not source.relax(str(error)):
                advice = "Give inputs that it takes with --inputs or --input-shape."
                raise VerificationError(f"{error}\n{advice}") from error


def compare_all(
    report: Report,
    label: str,
    want: Mapping[str, Array],
    got: Mapping[str, Array],
    again: Mapping[str, Array] | None,
    tolerance: float | None,
) -> None:
    """`again` is from a second run of an original that has unseeded random ops."""
    are_variables = isinstance(want, Checkpoint)
    tally, slack = (report.variables, SLACK_OF_VARIABLES) if are_variables else (report.outputs, 1)
    wanted, present = set(want), set(got)
    for key in sorted(wanted | present):
        where = f"{label} '{key}'"
        if key not in wanted or key not in present:
            problem = "it is missing" if key in wanted else "the original has none"
            report.record(tally, where, Comparison(0, problem))
            continue
        expected = want[key]
        if again is not None and compare(expected, again[key], 0).difference:
            report.random.append(where)
            continue
        report.record(tally, where, compare(expected, got[key], tolerance, slack))
        if expected.dtype.kind == "f" and np.isnan(expected).any():
            report.notes.append(
                f"{where} holds NaNs in the original; other --inputs would test more"
            )


def verify(
    staged_original: StagedModel,
    staged_rewritten: StagedModel,
    options: argparse.Namespace,
    scratch: Path,
) -> Report:
    original, rewritten = Model(staged_original), Model(staged_rewritten)
    keys = choose_signatures(original, rewritten, options.signature)
    if not options.allow_unsafe_ops:
        refuse_unsafe(original, keys)
        refuse_unsafe(rewritten, keys)
    source = InputSource(original, keys, options)
    calls, want = run_original(original, source, scratch / "want")
    got = rewritten.run(calls, scratch / "got", soft_placement=False)

    report = Report(keys, options.steps, rewritten.devices)
    nodes = original.nodes_run_by(keys)
    report.unseeded_ops = sorted(set(audit.unseeded_random_ops(nodes)))
    again = None
    if report.unseeded_ops:
        again = original.run(calls, scratch / "again", soft_placement=True)
    report.notes += source.notes()
    absent = [key for key in original.signatures if key not in keys]
    if absent and not options.signature:
        report.notes.append(f"only the original has the signature(s) {', '.join(absent)}")
    for i, call in enumerate(calls):
        label = f"step {call.step}, signature '{call.signature}', output"
        repeated = again.outputs[i] if again else None
        compare_all(report, label, want.outputs[i], got.outputs[i], repeated, options.tolerance)
    if want.checkpoint:
        wanted, found = Checkpoint(want.checkpoint), Checkpoint(got.checkpoint)
        saved_again = Checkpoint(again.checkpoint) if again else None
        compare_all(report, "variable", wanted, found, saved_again, options.tolerance)
    elif any("Var" in node.op for node in nodes):
        report.notes.append("the original has no saver, so its variables were not compared")
    return report
