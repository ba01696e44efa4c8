"""Makes the same calls on both models, and compares their outputs and their variables."""

import argparse
import contextlib
import dataclasses
from pathlib import Path

import tensorflow as tf

from graphshard.errors import VerificationError
from graphshard.simulator.cudnn import replace_cudnn
from graphshard.simulator.library import UnavailableError
from graphshard.verifier import audit, drawing, seeding
from graphshard.verifier.comparison import Comparison, Tolerance
from graphshard.verifier.evidence import Evidence, Finding, Result, Worth
from graphshard.verifier.flow import Flow
from graphshard.verifier.inputs import InputSource
from graphshard.verifier.jitter import MOVES, shortest_type
from graphshard.verifier.judging import Item, Judge, moved_items
from graphshard.verifier.kernels import needs_real_gpu
from graphshard.verifier.model import CallError, Model
from graphshard.verifier.report import Report
from graphshard.verifier.running import Outcome, Trials
from graphshard.verifier.simulated import SimulatedModel
from graphshard.verifier.stablehlo import StablehloModel
from graphshard.verifier.staging import StagedModel
from graphshard.xla.manifest import is_stablehlo_folder

ADMIN_SIGNATURES = ("graphshard_free", "graphshard_save")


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
        want, got = (sorted(model.feeds(key)) for model in (original, rewritten))
        if want != got:
            raise VerificationError(f"{rewritten.name}: '{key}' has the inputs {got}, not {want}")
    return keys


def refuse_unsafe(model: Model, keys: list[str]) -> None:
    if effects := model.unsafe_effects(keys):
        raise VerificationError(
            f"{model.name}: {effects[0]}; if you trust the model, give --allow-unsafe-ops"
        )


def gpu_only_node(model: Model, keys: list[str]) -> audit.Node | None:
    graph = model.meta.graph_def
    fetches = [tensor for key in keys for tensor in model.fetches(key).values()]
    nodes = audit.unavoidable_nodes(graph, audit.needed_top_level_nodes(graph, fetches, ()))
    return next(filter(needs_real_gpu, nodes), None)


def replace_gpu_only_ops(model: Model, keys: list[str]) -> bool:
    """Returns whether there were any. Those that nothing can replace are an error."""
    if not gpu_only_node(model, keys):
        return False
    replace_cudnn(model.meta.graph_def)
    if node := gpu_only_node(model, keys):
        raise VerificationError(
            f"{model.name}: it cannot be verified: {audit.describe(node)} has a kernel only for "
            "real GPUs, and verify does all arithmetic on CPUs, also on its simulated GPUs"
        )
    return True


def pair_random_ops(
    original: Model, rewritten: Model, keys: list[str], seed: int
) -> seeding.Pairing | None:
    own, others = (
        seeding.unseeded_ops(model.meta.graph_def, model.nodes_run_by(keys))
        for model in (original, rewritten)
    )
    functions = original.meta.graph_def.library.function
    is_compiled = any(seeding.COMPILED in f.attr and f.attr[seeding.COMPILED].b for f in functions)
    if not own:
        return None
    pairing = seeding.pair(own, others, rewritten.is_sharded, is_compiled, seed)
    # The devices of an original that is sharded itself would all draw the first rows.
    return dataclasses.replace(pairing, is_exact=False) if original.is_sharded else pairing


class Verification:
    def __init__(
        self,
        original: Model,
        rewritten: Model,
        keys: list[str],
        options: argparse.Namespace,
        scratch: Path,
        closing: contextlib.ExitStack,
    ) -> None:
        self.options = options
        self.report = Report(keys, options.steps, rewritten.devices, rewritten.gpus > 0)
        graph = original.meta.graph_def
        flows = {key: Flow(graph, original.feeds(key), original.fetches(key)) for key in keys}
        self.source = InputSource(original, flows, rewritten.devices, options)
        self.evidence = Evidence(flows)
        self.pairing = pair_random_ops(original, rewritten, keys, options.seed)
        self.trials = Trials(original, rewritten, flows, self.pairing, scratch, closing)
        self.shortest = shortest_type(op for flow in flows.values() for op in flow.ops)

    def run(self) -> Report:
        want = self.run_original()
        self.report.notes += self.source.notes()
        if (steps := want.calls[-1].step) > self.options.steps:
            added = steps - self.options.steps
            self.report.notes.append(f"{added} more step(s) ran, and were compared too")
        self.try_calls(want, None)
        has_variables = any(result.is_variable for result in self.evidence.wanting())
        styles = drawing.OTHER_STYLES if self.source.draws_floats else drawing.OTHER_STYLES[:1]
        for style in (drawing.LONGER,) * has_variables + styles:
            if self.report.differences or not self.evidence.wanting():
                break
            try:
                want = self.trials.run_original(self.source.calls(style))
            except CallError:
                continue
            if improved := self.evidence.improved_by(self.findings(want)):
                self.report.notes.append(f"inputs were also drawn {style.text}")
                self.try_calls(want, improved, f"with inputs drawn {style.text}, ")
        for text, is_open in self.evidence.gaps():
            (self.report.unproven if is_open else self.report.notes).append(text)
        return self.report

    def run_original(self) -> Outcome:
        """Draws other inputs until the model takes them."""
        styles = [drawing.USUAL, *drawing.OTHER_STYLES]
        while True:
            try:
                return self.trials.run_original(self.source.calls(styles[0]))
            except CallError as error:
                if self.source.relax(error):
                    continue
                del styles[0]
                if not styles or not self.source.draws_floats:
                    advice = "Give inputs that it takes with --inputs or --input-shape."
                    raise VerificationError(f"{error}\n{advice}") from error

    def findings(self, want: Outcome) -> dict[Result, Finding]:
        findings = want.findings()
        # Who asks for no rows expects empty results.
        return findings if self.options.batch else {}

    def try_calls(self, want: Outcome, only: set[Result] | None, prefix: str = "") -> None:
        """Compares all results, or `only` those that earlier calls left blank."""
        report = self.report
        try:
            got = self.trials.run_rewritten(want)
        except CallError as error:
            report.differences.append(f"{prefix}{error}")
            return
        finally:
            faults = self.trials.rewritten.take_faults()
            report.differences += [f"{prefix}a real GPU would crash: {fault}" for fault in faults]
        tolerance = Tolerance(self.options.tolerance, self.shortest != tf.float32, len(want.calls))
        judge = Judge(self.trials, want, got, tolerance, MOVES[self.shortest])
        items = [item for item in judge.items() if only is None or item.is_among(only)]
        comparisons = judge.compare_all(items)
        random = self.left_to_chance(want, comparisons)
        findings = self.findings(want)
        for item, comparison in comparisons.items():
            if item in random:
                report.random.append(f"{prefix}{item}")
                continue
            tally = report.outputs if item.call else report.variables
            report.record(tally, f"{prefix}{item}", comparison)
            tally.compared += only is None and (item.call is None or item.step <= report.steps)
            if comparison.is_mostly_noise and item.call and (result := item.result()) in findings:
                findings[result] = dataclasses.replace(findings[result], worth=Worth.NOISE)
        for name in got.unequal_copies:
            report.differences.append(f"{prefix}variable '{name}': the devices' copies differ")
        if only is None:
            noisy = [item for item, found in comparisons.items() if found.is_mostly_noise]
            report.notes += [f"{i} changes mostly by rounding error" for i in noisy if not i.call]
            report.notes += [f"the output's '{name}' could not be read" for name in got.unread]
        self.evidence.add({r: f for r, f in findings.items() if only is None or r in only})

    def left_to_chance(self, want: Outcome, comparisons: dict[Item, Comparison]) -> set[Item]:
        """The results whose comparison says nothing, as the two models drew other numbers."""
        if not (pairing := self.pairing):
            return set()
        doubted = [
            item
            for item, comparison in comparisons.items()
            if not (pairing.is_exact if comparison.difference else pairing.is_complete)
        ]
        if not doubted:
            return set()
        return moved_items(doubted, want, self.trials.run_original(want.calls, reseeded=True))


def compare(
    original: Model, rewritten: Model, options: argparse.Namespace, scratch: Path
) -> Report:
    keys = choose_signatures(original, rewritten, options.signature)
    for model in (original, rewritten):
        if not options.allow_unsafe_ops:
            refuse_unsafe(model, keys)
    had_cudnn = [replace_gpu_only_ops(model, keys) for model in (original, rewritten)]
    with contextlib.ExitStack() as closing:
        report = Verification(original, rewritten, keys, options, scratch, closing).run()
    if any(had_cudnn):
        report.notes.append("plain ops ran in the place of cuDNN's recurrent layers")
    unseeded = filter(audit.is_unseeded, original.nodes_run_by(keys))
    report.unseeded_ops = sorted(set(map(audit.describe, unseeded)))
    absent = [key for key in original.signatures if key not in keys]
    if absent and not options.signature:
        report.notes.append(f"only the original has the signature(s) {', '.join(absent)}")
    return report


def verify(
    staged_original: StagedModel,
    staged_rewritten: StagedModel,
    options: argparse.Namespace,
    scratch: Path,
    why_not_simulated: str = "",
) -> Report:
    """An output for GPUs gives this process simulated ones, unless there is a reason not to."""
    kind = StablehloModel if is_stablehlo_folder(staged_rewritten.folder) else Model
    original, rewritten = Model(staged_original), kind(staged_rewritten)
    if rewritten.is_for_gpus and not why_not_simulated:
        try:
            simulated = SimulatedModel(staged_rewritten)
            report = compare(original, simulated, options, scratch)
        except UnavailableError as error:
            why_not_simulated = str(error)
        else:
            if simulated.had_nccl:
                report.notes.insert(0, "TensorFlow's ring ran in the place of NCCL")
            return report
    report = compare(original, rewritten, options, scratch)
    if rewritten.is_for_gpus:
        note = "CPUs stood in for the GPUs, so placement was not checked. No simulated GPUs ran: "
        report.notes.insert(0, note + why_not_simulated)
    return report
