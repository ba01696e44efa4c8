"""A trial compiles one program, runs the output, and judges its results."""

import contextlib
import json
import re
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import tensorflow as tf
from gpus import GpuSession, MemoryFaultError
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import c_api_util

from graphshard.simulator.gpus import uses_xla

from .comparison import beyond_rounding, describe, differences, says_something
from .program import Block, Value, Variable, unchanged
from .scope import REFUSALS

v1 = tf.compat.v1
AGREED, FAULT = "agreed", "faults"
INVALID = "refused by TensorFlow"
UNSTABLE = "hanging on rounding"
UNSPLIT = "with nothing split"
STOPPED = "stopped as the manual says"
INCONSISTENT = "on which TensorFlow disagrees with itself"
UNSIMULATED = "that need XLA on a GPU"
VACUOUS = "with only zeros or nothing to compare"
NOT_FOR_XLA = re.compile("XLA cannot run|XLA needs this list")


@dataclass
class Verdict:
    kind: str
    message: str = ""
    ops: set = field(default_factory=set)
    features: tuple = ()


class CompilerError(Exception):
    pass


@dataclass
class Compiler:
    command: Path
    folder: Path
    # Told when a compiled graph begins to run: from then on, a crash of TensorFlow is our fault.
    announce: callable = lambda: None

    def tables(self):
        return json.loads(subprocess.check_output([self.command, "ops", "--json"]))

    def __call__(self, verb, graph_def, *arguments):
        """The output, and the summary."""
        model, out = self.folder / "in.pb", self.folder / "out.pb"
        model.write_bytes(graph_def.SerializeToString())
        summary = self.on_files(verb, model, out, *arguments)
        return v1.GraphDef.FromString(out.read_bytes()), summary

    def on_files(self, verb, model, out, *arguments):
        words = [self.command, verb, model, "-o", out, "--force", "--json", *arguments]
        try:
            done = subprocess.run(words, capture_output=True, text=True, timeout=120)
        except subprocess.TimeoutExpired:
            raise CompilerError("it hangs") from None
        if done.returncode != 0:
            raise CompilerError(f"exit {done.returncode}: {done.stderr.strip()}")
        self.announce()
        return json.loads(done.stdout)


@contextlib.contextmanager
def new_graph(is_tf1):
    """With TF1's Switch and Merge for control flow, or with If and While."""
    if is_tf1:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


def handle_of(w: Variable):
    """Its initialiser has the name by which a compiler finds it."""
    shape = w.initial.shape
    handle = tf.raw_ops.VarHandleOp(dtype=w.dtype, shape=shape, shared_name=w.name, name=w.name)
    tf.raw_ops.AssignVariableOp(resource=handle, value=w.initial, name=f"{w.name}/Assign")
    return handle


def import_graph(graph_def, names):
    """Unlike tf.import_graph_def, it makes Python's objects only for the nodes that are named."""
    graph, options = tf.Graph(), c_api_util.ScopedTFImportGraphDefOptions()
    data = c_api_util.ScopedTFBuffer(graph_def.SerializeToString())
    with graph._c_graph.get() as c_graph:
        results = c_api.TF_GraphImportGraphDefWithResults(c_graph, data.buffer, options.options)
        c_api.TF_DeleteImportGraphDefResults(results)
    nodes = {name.split(":")[0] for name in names}
    for op in graph.new_operations():
        if c_api.TF_OperationName(op) in nodes:
            graph._create_op_from_tf_operation(op, compute_device=False)
    return graph


def can_be_imported(graph_def):
    """TensorFlow builds some graphs whose stated shapes it then refuses."""
    with contextlib.suppress(*REFUSALS):
        return bool(import_graph(graph_def, []))
    return False


def config_for(devices, quirks):
    config = v1.ConfigProto(
        device_count={"CPU": devices},
        use_per_session_threads="threads" in quirks,
        inter_op_parallelism_threads=4 if "threads" in quirks else 1,
        intra_op_parallelism_threads=1,
        operation_timeout_in_ms=60_000,
    )
    if "no_grappler" in quirks:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return config


def open_session(graph, devices, quirks):
    return v1.Session(graph=graph, config=config_for(devices, quirks))


def open_output_session(graph, devices, quirks):
    if "gpus" in quirks:
        return GpuSession(graph, devices, config=config_for(1, quirks))
    return open_session(graph, devices, quirks)


def ops_in(graph_def):
    inner = [node for function in graph_def.library.function for node in function.node_def]
    return {node.op for node in [*graph_def.node, *inner]}


def message_of(error):
    text = " ".join(getattr(error, "message", str(error)).split("Original stack trace")[0].split())
    return text if len(text) < 500 else f"{text[:100]} ... {text[-400:]}"


def describe_sources(block):
    for x in block.sources():
        shapes = " then ".join(map(str, dict.fromkeys(zip(*x.shape, strict=True))))
        if isinstance(x, Variable):
            yield f"{x} = variable {x.dtype.name} {shapes}"
        else:
            kind = "constant" if x.is_constant else f"input {x.stated}"
            few = [
                np.asarray(y.numpy()).tolist() for y in x.samples if 0 < y.shape.num_elements() < 7
            ]
            yield f"{x} = {kind} {x.dtype.name} {shapes} {few or ''}"


def wrong(found, got, wanted):
    return Verdict(FAULT, f"wrong: {describe(min(found), got, wanted)}")


@dataclass(frozen=True)
class Trial:
    """A kind of trial adds:

    original()                     the graph to compile, and the results that it must give
    expected(finish)               those results, with `finish` applied to each tensor
    compiled(compiler, graph_def)  the output's results; None if there is nothing to learn
    plan()                         words that describe it
    """

    program: Block
    layouts: dict  # By value or variable.
    flags: tuple
    quirks: tuple  # How the graph is built and run.

    def __str__(self):
        arguments = " ".join([*self.plan(), *self.flags, *self.quirks])
        return "\n".join([*describe_sources(self.program), *self.program.lines(), arguments])

    def simpler(self):
        """Variants of it that have the same program."""
        for x in self.layouts:
            yield replace(self, layouts={y: s for y, s in self.layouts.items() if y is not x})
        for name in ("flags", "quirks"):
            for dropped in getattr(self, name):
                yield replace(self, **{name: tuple(x for x in getattr(self, name) if x != dropped)})

    def on_gpus(self, rng):
        return replace(self, quirks=(*self.quirks, "gpus"))

    def inputs(self):
        return [x for x in self.program.sources() if isinstance(x, Value) and not x.is_constant]

    def variables(self):
        return [x for x in self.program.sources() if isinstance(x, Variable)]

    def constants(self):
        found = [x for x in self.program.sources() if isinstance(x, Value) and x.is_constant]
        return {x: tf.constant(x.samples[0].numpy(), x.dtype, name=x.name) for x in found}

    def features(self):
        """What a run counts among the trials that agreed."""
        marked = (getattr(step.function, "feature", None) for step in self.program.walk())
        return (*self.quirks, *dict.fromkeys(filter(None, marked)))

    def may_stop_with(self, message):
        """Whether the manual allows the command, or a call, to fail so."""
        return False

    def given(self, got):
        """Where the original has several right outcomes: the trial that expects the nearest."""
        return self

    def _without_grappler(self):
        return replace(self, quirks=(*self.quirks, "no_grappler")).expected(unchanged)

    def judge(self, compiler, excuses=True):
        """Without `excuses`, it spares the runs that might lay a difference to TensorFlow."""
        try:
            graph_def, wanted = self.original()
        except REFUSALS as error:
            return Verdict(INVALID, message_of(error))
        if not says_something(wanted):
            return Verdict(VACUOUS)
        if "gpus" in self.quirks and uses_xla(graph_def):
            return Verdict(UNSIMULATED)
        try:
            got = self.compiled(compiler, graph_def)
        except MemoryFaultError as error:
            return Verdict(FAULT, str(error))
        except (CompilerError, *REFUSALS) as error:
            return self._judge_error(error, graph_def)
        if got is None:
            return Verdict(UNSPLIT)
        agreed = Verdict(AGREED, ops=ops_in(graph_def), features=self.features())
        if not differences(got, wanted):
            return agreed
        try:
            if (nearest := self.given(got)) is not self:
                wanted = nearest.expected(unchanged)
            if not (found := differences(got, wanted)):
                return agreed
            return nearest._excuse(found, got, wanted) if excuses else wrong(found, got, wanted)
        except REFUSALS as error:
            return Verdict(UNSTABLE, message_of(error))

    def _judge_error(self, error, graph_def):
        if self.may_stop_with(str(error)):
            return Verdict(STOPPED, message_of(error))
        if not can_be_imported(graph_def):
            return Verdict(INVALID, message_of(error))
        try:
            self._without_grappler()
        except REFUSALS as own:
            # Grappler has dropped an op that fails. That is no reason to refuse the model, though.
            if not isinstance(error, CompilerError) and type(own) is type(error):
                return Verdict(INCONSISTENT, message_of(own))
        return Verdict(FAULT, message_of(error))

    def _excuse(self, found, got, wanted):
        if not (found := beyond_rounding(found, wanted, self.expected)):
            return Verdict(UNSTABLE)
        with contextlib.suppress(*REFUSALS):
            if found.keys().isdisjoint(differences(got, self._without_grappler())):
                return Verdict(INCONSISTENT, describe(min(found), got, wanted))
        return wrong(found, got, wanted)
