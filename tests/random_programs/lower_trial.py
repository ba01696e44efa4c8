"""One random program as a TPU cluster, lowered and held against each replica's evaluation."""

import random
from dataclasses import dataclass, replace

import tensorflow as tf
from tensorflow.python.compiler.xla.experimental import xla_sharding
from tensorflow.python.tpu.ops import tpu_ops
from tpu_models import assignment

from . import arithmetic, compiled, containers, control, movement, replicas, saved_models, state
from .program import Evaluation, Samples, eager_handle, is_fixed, unchanged
from .scope import Generator, read
from .trial import NOT_FOR_XLA, Trial, handle_of, import_graph, new_graph, open_output_session

STEPS = 2
INFEED_TYPES = {tf.float32, tf.bfloat16, tf.int32, tf.int64, tf.bool}


@dataclass(frozen=True)
class LowerTrial(Trial):
    """A layout is the dimension that an XlaSharding splits over the two cores of each replica."""

    replicas: int
    devices: int

    @staticmethod
    def makers(_):
        found = {m: w for module in (arithmetic, movement, state) for m, w in module.MAKERS.items()}
        found |= {containers.collect: 3}
        return found | {m: 2 * w for m, w in control.MAKERS.items()} | replicas.MAKERS

    @staticmethod
    def generate(seed, makers):
        rng = random.Random(f"plan {seed}")
        count = rng.choice([1, 2, 2, 2, 2, 3, 3, 4])
        steps = rng.choice([1, 2, 2, 3, 3, 4, 5])
        parts = [compiled.portable_function] * (rng.random() < 0.04)
        program = Generator(seed, makers, count, True).program(steps, parts)
        share, layouts = rng.choice([0, 0, 0, 0.4]), {}
        for x in program.made():
            long = [d for d, size in enumerate(x.shape) if is_fixed(size) and size[0] > 1]
            if long and rng.random() < share:
                layouts[x] = rng.choice(long)
        odds = {"tf1": 0.6, "infeed": 0.15, "no_grappler": 0.1}
        quirks = tuple(quirk for quirk, odd in odds.items() if rng.random() < odd)
        cores = count * (2 if layouts else 1)
        devices = rng.choice([cores, cores, rng.randint(1, cores)])
        return LowerTrial(program, layouts, (), quirks, count, devices)

    def plan(self):
        return [f"{self.replicas} replicas on {self.devices} devices, split at {self.layouts}"]

    def on_xla(self):
        quirks = [quirk for quirk in self.quirks if quirk != "infeed"]
        return replace(self, quirks=(*quirks, "stablehlo"))

    def may_stop_with(self, message):
        """Replicas must agree on a branch that has an exchange, even if none of them takes it."""
        if "stablehlo" in self.quirks and NOT_FOR_XLA.search(message):
            return True
        conditionals = (control.cond, control.case, containers.from_branch)
        branches = [step for step in self.program.walk() if step.function in conditionals]
        inner = {s.function for branch in branches for b in branch.blocks() for s in b.walk()}
        return "disagree on its condition" in message and not inner.isdisjoint(replicas.EXCHANGES)

    def _evaluate(self, replica, stored, finish):
        handles = {w: eager_handle(value) for w, value in stored.items()}
        results = Evaluation(Samples(replica, handles), finish).run(self.program)
        return results, {w: read(handle, w.dtype).numpy() for w, handle in handles.items()}

    def expected(self, finish=unchanged):
        """Each replica changes its own copy of a variable, and the first's is stored."""
        wanted, stored = {}, {w: w.initial for w in self.variables()}
        for step in range(STEPS):
            ends = replicas.in_lockstep(
                self.replicas, lambda replica, now=stored: self._evaluate(replica, now, finish)
            )
            stored = ends[0][1]
            values = [y.numpy() for results, _ in ends for y in results] + list(stored.values())
            wanted |= {f"{n} of step {step}": y for n, y in zip(self._names(), values, strict=True)}
        return wanted

    def _names(self):
        results = [f"{x}of{r}:0" for r in range(self.replicas) for x in self.program.results]
        return results + [f"{w}out:0" for w in self.variables()]

    def _mark(self, value, tensor):
        if value not in self.layouts or tensor.shape.rank is None:
            return tensor
        return xla_sharding.split(tensor, self.layouts[value], 2, use_sharding_op=True)

    def _cluster(self, handles, *inputs):
        if self._uses_infeed():
            shapes = [x.samples[0].shape for x in self.inputs()]
            inputs = tpu_ops.infeed_dequeue_tuple([x.dtype for x in self.inputs()], shapes)
        tensors = handles | dict(zip(self.inputs(), inputs, strict=True)) | self.constants()
        evaluation = Evaluation(tensors, self._mark)
        results = evaluation.run(self.program)
        return [*results, tf.constant(0), tf.group(evaluation.effects())]

    def _uses_infeed(self):
        types = {x.dtype for x in self.inputs()}
        fits = types <= INFEED_TYPES and all(is_fixed(n) for x in self.inputs() for n in x.shape)
        return "infeed" in self.quirks and types and fits and not self.layouts

    def original(self):
        with new_graph("tf1" in self.quirks) as graph:
            handles = {w: handle_of(w) for w in self.variables()}
            fed = [
                [tf.compat.v1.placeholder(x.dtype, x.stated, f"{x}{r}") for x in self.inputs()]
                for r in range(self.replicas)
            ]
            enqueued = [
                tpu_ops.infeed_enqueue_tuple(
                    xs, [x.samples[0].shape for x in self.inputs()], device_ordinal=r
                )
                for r, xs in enumerate(fed if self._uses_infeed() else [])
            ]
            ends = replicas.tpu.replicate(
                lambda *inputs: self._cluster(handles, *inputs),
                [[] for _ in fed] if enqueued else fed,
                device_assignment=assignment(self.replicas, 2) if self.layouts else None,
            )
            tf.group(enqueued, name="enqueue")
            results = [y for end in ends for y in end[: len(self.program.results)]]
            with tf.control_dependencies([end[len(self.program.results)] for end in ends]):
                results += [read(handle, w.dtype) for w, handle in handles.items()]
            for name, y in zip(self._names(), results, strict=True):
                tf.identity(y, name[:-2])
        return graph.as_graph_def(), self.expected()

    def _feeds(self):
        return {f"{x}{r}:0": y.numpy() for x in self.inputs() for r, y in enumerate(x.samples)}

    def _compiled_for_xla(self, compiler, graph_def):
        model, out = compiler.folder / "in.pb", compiler.folder / "out"
        model.write_bytes(graph_def.SerializeToString())
        ends = [f"--feed={name[:-2]}={name}" for name in self._feeds()]
        ends += [f"--fetch={name[:-2]}={name}" for name in self._names()]
        compiler.on_files("lower", model, out, "--emit=stablehlo", *ends)
        loaded, got = saved_models.InJax(out, self.replicas, self.quirks), {}
        with loaded.session:
            for step in range(STEPS):
                results = loaded.run("serving_default", self._names(), self._feeds())
                got |= {
                    f"{n} of step {step}": y for n, y in zip(self._names(), results, strict=True)
                }
        return got

    def compiled(self, compiler, graph_def):
        if "stablehlo" in self.quirks:
            return self._compiled_for_xla(compiler, graph_def)
        kind = "GPU" if "gpus" in self.quirks else "CPU"
        devices = ",".join(f"/device:{kind}:{i}" for i in range(self.devices))
        lowered, _ = compiler("lower", graph_def, "--devices", devices)
        feeds = self._feeds()
        first = [f"{w}/Assign" for w in self.variables()]
        graph = import_graph(lowered, [*self._names(), *feeds, *first, "enqueue"])
        got = {}
        with open_output_session(graph, self.devices, self.quirks) as session:
            session.run(first)
            for step in range(STEPS):
                if self._uses_infeed():
                    session.run("enqueue", feeds)
                results = zip(self._names(), session.run(self._names(), feeds), strict=True)
                got |= {f"{name} of step {step}": y for name, y in results}
        return got
