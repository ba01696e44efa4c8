"""One random program under one random plan, sharded and held against the original."""

import itertools
import math
import random
import re
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import tensorflow as tf
from tensorflow.python.framework import meta_graph

from graphshard.simulator.nccl import replace_nccl

from . import (
    arithmetic,
    compiled,
    containers,
    control,
    fetches,
    movement,
    references,
    saved_models,
    state,
    tables,
)
from .program import Evaluation, Variable, unchanged
from .scope import Generator, draws, read
from .trial import (
    NOT_FOR_XLA,
    CompilerError,
    Trial,
    handle_of,
    import_graph,
    new_graph,
    open_output_session,
    open_session,
    v1,
)

RUNS = 2
MOST_DEVICES = 16
MESHES = {(2,): 14, (3,): 12, (4,): 1.5, (5,): 0.5, (2, 2): 8, (2, 3): 1, (3, 2): 1, (1, 2): 1}
MESHES |= {(2, 2, 2): 0.7, (2, 1, 2): 0.7}
# It is refused, and the size that the refusal names must then do.
NO_MEMORY = "--memory=1"
# The makers that so many of the programs are sure to have a step of.
PARTS = {
    compiled.function: 0.04,
    containers.collect_for_one_device: 0.08,
    fetches.separable_effect: 0.1,
    fetches.many_results: 0.03,
}
# The refusals of effects that cannot be kept apart, and of a stream that cannot be shared.
INSEPARABLE = re.compile(
    r"^exit 1: .*(fetching one output would bring another's|draw from its one seeded stream"
    r"|runs whatever its loop's condition says|on GPUs.* its stack or array)",
    re.DOTALL,
)
TOO_MANY_STAGES = re.compile(r"^exit [12]: .*more stages than layers", re.DOTALL)
# The flags that spread a call over time, by the names under which a run counts them.
OVER_TIME = {
    "micro_batches": "--micro-batches",
    "recompute": "--recompute",
    "pipeline": "--pipeline",
}
# The refusals of a layout that the manual promises.
DECLINED = re.compile(
    r"pattern '\*(\w+):0' matches no|layout '\*?(\w+)\S*' cannot split \S+ whose rank is unknown"
    r"|variable '(\w+)' cannot be split"
)


def spec_of(dimensions):
    return ",".join("+".join(axes) or "_" for axes in dimensions).rstrip("_,") or "_"


def random_spec(rng, axes, rank):
    dimensions = [[] for _ in range(rank)]
    for axis in rng.sample(axes, len(axes)):
        if rank and rng.random() < 0.8:
            rng.choice(dimensions).append(axis)
    return spec_of(dimensions)


def random_flags(rng, program):
    flags = []
    has_weights = any(isinstance(x, Variable) and x.initial.size >= 64 for x in program.sources())
    if has_weights and rng.random() < 0.7:
        flags.append(rng.choice(["--shard-update", "--shard-weights"]))
    if rng.random() < 0.1:
        hardware = f"--hardware={Path(__file__).with_name('slow.hardware')}"
        flags += ["--auto", hardware, *[NO_MEMORY] * (rng.random() < 0.3)]
    return flags


def random_layouts(rng, program, axes, has_flags):
    outer, inner = rng.choice([(0.8, 0.05), (0.8, 0.2), (0.6, 0.5), (0.3, 0.15)])
    if has_flags and rng.random() < 0.6:
        outer, inner = 0.15, 0.03
    shares = dict.fromkeys(program.made(), inner) | dict.fromkeys(program.sources(), outer)
    chosen = [x for x, share in shares.items() if x.rank and rng.random() < share]
    layouts = {x: random_spec(rng, axes, x.rank) for x in chosen}
    splittable = [x for x in shares if any(set(size) != {1} for size in x.shape)]
    if splittable and not has_flags and not any(layouts.get(x, "_") != "_" for x in splittable):
        x = rng.choice(splittable)
        layouts[x] = "_," * rng.randrange(x.rank) + axes[-1]
    return layouts


def random_storage(rng, program, is_tf1):
    """Quirks that say how variables are held, and the model with them."""
    has_variables = any(step.takes_variable() for step in program.walk())
    quirks = []
    if has_variables and is_tf1 and references.fit(program) and rng.random() < 0.4:
        quirks.append("references")
    has_streams = draws(program.walk())
    if rng.random() < (0.25 if has_variables or has_streams else 0.03):
        ways = [[], [], ["sharded_saver"], *[["tf2_loader"]] * (3 if has_streams else 1)]
        quirks += ["saved", *rng.choice(ways)]
    return quirks


def random_plan(rng, program):
    """The fields that every ShardTrial has."""
    sizes = rng.choices(list(MESHES), list(MESHES.values()))[0]
    flags = random_flags(rng, program)
    axes = ["data" if rng.random() < (0.8 if flags else 0.3) else "a", "b", "c"][: len(sizes)]
    layouts = random_layouts(rng, program, axes, bool(flags))
    odds = {"tf1": 0.6, "noted_shapes": 0.3, "no_grappler": 0.1, "no_defaults": 0.5}
    quirks = [quirk for quirk, odd in odds.items() if rng.random() < odd]
    quirks += random_storage(rng, program, "tf1" in quirks)
    return program, layouts, tuple(flags), tuple(quirks), dict(zip(axes, sizes, strict=True))


def in_session(session):
    return lambda _, names, feeds: session.run(names, feeds)


@dataclass(frozen=True)
class ShardTrial(Trial):
    mesh: dict
    fetched_first: tuple = ()  # The results and variables that the first call fetches, if not all.
    # Where the axis of the stages stands among those of `mesh`, and its size.
    stages: tuple = field(default=(), kw_only=True)

    @staticmethod
    def makers(op_tables):
        modules = (arithmetic, movement, control, state, containers)
        return {m: w for module in modules for m, w in module.MAKERS.items()} | tables.makers(
            op_tables
        )

    @staticmethod
    def generate(seed, makers):
        rng = random.Random(f"plan {seed}")
        generator = Generator(seed, makers, RUNS)
        parts = [part for part, share in PARTS.items() if rng.random() < share]
        steps = rng.choice([1, 2, 2, 3, 3, 3, 4, 4, 5, 7])
        program = generator.program(max(steps - len(parts), 0), parts)
        ends = [*program.results, *(x for x in program.sources() if isinstance(x, Variable))]
        first = []
        if generator.kept or (ends and rng.random() < 0.2):
            first.append(rng.choice(generator.kept or ends))
            first += rng.choices(ends, k=rng.choice([0, 0, 1, 2]))
        return ShardTrial(*random_plan(rng, program), tuple(first))

    def __str__(self):
        return (
            super().__str__()
            + f"\nThe first call fetches {self._signatures()[0]}" * self._is_partial()
        )

    def simpler(self):
        yield from super().simpler()
        if self.stages:
            yield replace(self, stages=())
        for dropped in self.fetched_first:
            yield replace(
                self, fetched_first=tuple(x for x in self.fetched_first if x is not dropped)
            )

    def on_gpus(self, rng):
        """Eager code has no GPUs here. NCCL promises nothing under threads or after a failure."""
        quirks = (*(quirk for quirk in self.quirks if quirk != "tf2_loader"), "gpus")
        has_nccl = type(self) is ShardTrial and rng.random() < 0.3
        return replace(self, quirks=quirks, flags=(*self.flags, *["--collectives=nccl"] * has_nccl))

    def on_xla(self):
        """There signatures share a seeded op's stream, as in a Session."""
        quirks = [quirk for quirk in self.quirks if quirk not in ("tf2_loader", "saved")]
        return replace(self, quirks=(*quirks, "saved", "stablehlo"), stages=())

    def features(self):
        return (*super().features(), *["partial_fetch"] * self._is_partial(), *self._over_time())

    def _over_time(self):
        flags = {word.split("=")[0] for word in [*self.plan(), *self.flags]}
        return [name for name, flag in OVER_TIME.items() if flag in flags]

    def _is_changed(self, summary):
        is_split = any(v["layout"].strip("_,") for v in summary["variables"])
        return is_split or summary["exchanges"] or self._over_time()

    def may_stop_with(self, message):
        is_refused = "stablehlo" in self.quirks and NOT_FOR_XLA.search(message)
        return bool(is_refused or INSEPARABLE.search(message) or TOO_MANY_STAGES.search(message))

    def plan(self):
        named, inner = (
            {*self.inputs(), *self.variables()},
            {*self.program.uses(), *self.program.made()},
        )
        rules = [
            f"{x}={s}" if x in named else f"*{x}:0={s}"
            for x, s in self.layouts.items()
            if x in inner
        ]
        axes = [f"{axis}={size}" for axis, size in self.mesh.items()]
        more = ["--devices=gpu"] * ("gpus" in self.quirks)
        more += ["--emit=stablehlo"] * ("stablehlo" in self.quirks)
        if self.stages:
            axes.insert(self.stages[0], f"stage={self.stages[1]}")
            more.append("--pipeline=stage")
        return [f"--mesh={','.join(axes)}", *(f"--layout={rule}" for rule in rules), *more]

    def _build(self, change=unchanged):
        def finish(value, tensor):
            tensor = change(value, tensor)
            return tf.identity(tensor, value.name) if value in self.layouts else tensor

        has_references = "references" in self.quirks
        declare = references.reference_to if has_references else handle_of
        with new_graph("tf1" in self.quirks or has_references) as graph:
            tensors = {w: declare(w) for w in self.variables()}
            for x in self.inputs():
                tensors[x] = v1.placeholder(x.dtype, x.stated, x.name)
            twin = references.twin if has_references else None
            evaluation = Evaluation(tensors | self.constants(), finish, twin)
            results = dict(zip(self.program.results, evaluation.run(self.program), strict=True))
            for w, effects in evaluation.pending.items():
                with tf.control_dependencies(effects):
                    results[w] = (twin(read) if twin else read)(tensors[w], w.dtype)
            for x, y in results.items():
                tf.identity(y, f"{x}out")
            self._add_outputs(tensors, twin(read) if twin else read)
        return graph

    def _add_outputs(self, tensors, read_variable):
        """For a kind of trial that fetches more than the program gives."""

    def _fetches(self):
        return [f"{x}out:0" for x in [*self.program.results, *self.variables()]]

    def _signatures(self):
        """What each kind of call fetches."""
        names, first = self._fetches(), [f"{x}out:0" for x in self.fetched_first]
        return [[name for name in names if name in first] or names, names]

    def _is_partial(self):
        return self._signatures()[0] != self._fetches()

    def _feeds(self, run):
        return {f"{x}:0": x.samples[run].numpy() for x in self.inputs()}

    def _checkpoint_keys(self):
        has_saver = "saved" in self.quirks and "tf2_loader" not in self.quirks
        return [w.name for w in self.variables()] if has_saver else []

    def _results(self, call, signature, feeds):
        names = self._signatures()[signature]
        return dict(zip(names, call(signature, names, feeds), strict=True))

    def _run(self, call):
        """`call(signature, names, feeds)` gives the tensors of those names."""
        return {
            f"{name} of run {run}": y
            for run in range(RUNS)
            for name, y in self._results(call, run, self._feeds(run)).items()
        }

    def _initialized(self, graph):
        session = open_session(graph, 1, self.quirks)
        session.run([f"{w}/Assign" for w in self.variables()])
        return session

    def _run_original(self, graph, finish):
        # That loader starts a seeded stream for each signature, and a Session does not.
        if {"saved", "tf2_loader"} <= set(self.quirks) and draws(self.program.walk()):
            with tempfile.TemporaryDirectory() as folder:
                self._export(graph, Path(folder))
                return self._run(saved_models.as_functions(folder))
        with self._initialized(graph) as session:
            return self._with_checkpoint(self._run(in_session(session)))

    def _with_checkpoint(self, wanted):
        last = {key: wanted[f"{key}out:0 of run {RUNS - 1}"] for key in self._checkpoint_keys()}
        return wanted | {f"{key} in the checkpoint": y for key, y in last.items()}

    def expected(self, finish):
        return self._run_original(self._build(finish), finish)

    def original(self):
        graph = self._build()
        meta = v1.MetaGraphDef(
            graph_def=graph.as_graph_def(add_shapes="noted_shapes" in self.quirks)
        )
        if "no_defaults" in self.quirks:
            meta_graph.strip_graph_default_valued_attrs(meta)
        return meta.graph_def, self._run_original(graph, unchanged)

    def _shard(self, compile_with):
        """What the compiler gives, once the plan is rid of what the manual rules out."""
        try:
            return compile_with(*self.plan(), *self.flags)
        except CompilerError as error:
            if NO_MEMORY in self.flags and (least := re.search(r"--memory (\S+iB)", str(error))):
                flags = [f"--memory={least[1]}" if f == NO_MEMORY else f for f in self.flags]
                return replace(self, flags=tuple(flags))._shard(compile_with)
            declined = DECLINED.search(str(error))
            rest = {
                x: s
                for x, s in self.layouts.items()
                if not declined or x.name not in declined.groups()
            }
            if len(rest) == len(self.layouts):
                raise
            return replace(self, layouts=rest)._shard(compile_with)

    def _export(self, graph, folder):
        with graph.as_default():
            stored = {w.name: graph.get_tensor_by_name(f"{w}:0") for w in self.variables()}
            if "references" not in self.quirks:
                stored = {w.name: read(stored[w.name], w.dtype) for w in self.variables()}
        inputs, calls = [f"{x}:0" for x in self.inputs()], self._signatures()
        with self._initialized(graph) as session:
            saved_models.export(folder, session, inputs, calls, stored, self.quirks)

    def _compiled_saved_model(self, compiler):
        model, out = compiler.folder / "in", compiler.folder / "out"
        self._export(self._build(), model)
        summary = self._shard(partial(compiler.on_files, "shard", model, out))
        if "stablehlo" not in self.quirks and not self._is_changed(summary):
            return None
        if "tf2_loader" in self.quirks:
            return self._run(saved_models.as_functions(out))
        kind = saved_models.InJax if "stablehlo" in self.quirks else saved_models.InSession
        loaded = kind(out, self._devices(), self.quirks)
        with loaded.session:
            got = self._run(loaded)
            if keys := self._checkpoint_keys():
                saved = zip(keys, loaded.checkpoint(keys), strict=True)
                got |= {f"{key} in the checkpoint": y for key, y in saved}
        return got

    def _devices(self):
        return math.prod([*self.mesh.values(), *self.stages[1:]])

    def compiled(self, compiler, graph_def):
        if "saved" in self.quirks:
            return self._compiled_saved_model(compiler)
        ends = [f"--feed={x}={x}:0" for x in self.inputs()]
        names = list(dict.fromkeys(itertools.chain(self._fetches(), *self._signatures())))
        ends += [f"--fetch={name}" for name in names]
        sharded, summary = self._shard(partial(compiler, "shard", graph_def, *ends))
        if not self._is_changed(summary):
            return None
        replace_nccl(sharded)
        initializers = [node.name for node in sharded.node if node.name == "graphshard/init"]
        graph = import_graph(sharded, [*names, *initializers, *map(str, self.inputs())])
        with open_output_session(graph, self._devices(), self.quirks) as session:
            session.run(initializers)
            return self._run(in_session(session))
