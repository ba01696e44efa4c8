"""Runs many op cases in one graph, through one `shard` and one Session."""

import json
import re
import zlib
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf
from gpus import ON_GPUS, GpuSession
from op_cases.language import Calc, Case, evaluate, letter_in
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

v1 = tf.compat.v1
# The last version of graphs in which every op of the tables was allowed.
OLD_PRODUCER = 6
# TensorFlow's own shape inference is wrong where it does not know their diagonals' sizes.
NEED_STATED_SIZES = {"MatrixDiagV2", "MatrixDiagV3", "MatrixSetDiagV2", "MatrixSetDiagV3"}
# Given a batch of 0, TensorFlow's own results are unset, NaN or of the wrong rank.
GARBLE_EMPTY_BATCHES = {
    "BlockLSTMGrad",
    "BlockLSTMGradV2",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    "DepthwiseConv2dNativeBackpropFilter",
}
# oneDNN's kernels give an empty image's convolution a wrong shape, and its poolings' gradients
# fail or end the process.
ONEDNN_GARBLES = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "AvgPool", "MaxPool", "MaxPool3D"}
ONEDNN_GARBLES |= {"Conv2DBackpropFilter", "Conv2DBackpropInput"}


def garbles_empty(ops):
    """Whether the kernels that this process has for these ops cannot judge an empty operand."""
    garbling = GARBLE_EMPTY_BATCHES | (ONEDNN_GARBLES if IsMklEnabled() else set())
    return not garbling.isdisjoint(ops)


@dataclass(frozen=True)
class Mode:
    name: str
    mesh: str
    sizes: tuple  # For a case's letters, in order.
    unknown: str = ""  # A pattern of the dimensions that the graph does not state.
    batches: tuple = (None, None)  # The size of `n` in each run; None leaves it.
    on_gpus: bool = False

    def __str__(self):
        return self.name + "_on_gpus" * self.on_gpus


ON_GPUS_TOO = ("uneven", "unknown_batch")
MODES = [
    Mode("even", "a=2,b=2", (4, 6, 4, 2, 4)),
    Mode("uneven", "a=3", (5, 7, 4, 5, 4)),
    Mode("empty", "a=3", (2, 2, 2, 2, 2)),
    Mode("unknown_batch", "a=3", (5, 7, 4, 5, 4), unknown="n", batches=(5, 1, 0, 6)),
    Mode("unknown_sizes", "a=3", (5, 2, 4, 5, 4), unknown="."),
]
MODES += [replace(mode, on_gpus=True) for mode in MODES if mode.name in ON_GPUS_TOO]


class Instance:
    """A case at one mode's sizes: its nodes, named `<name>/...`, and what to feed and fetch."""

    def __init__(self, case: Case, number, mode, graph):
        self.case, self.mode, self.name = case, mode, f"c{number}x"
        self.sizes = dict(zip(case.letters, mode.sizes, strict=False))
        self.batches = list(mode.batches)
        self.inputs, self.variables, self.fed_batch = {}, {}, None
        self.nodes = []
        with graph.as_default(), graph.name_scope(self.name):
            results = self._build()
            self.ranks = [r.shape.rank for r in results]
            self.results = [tf.identity(r).name for r in results]
            # The partitioner answers these from the shapes that the description gives.
            self.shapes = [tf.shape(r, name="shape").name for r in results]

    def _build(self):
        operands, assignments = list(self.case.operands), []
        for i, tensor in self.case.tensors.items():
            shape = tensor.shape(self.sizes)
            if self.mode.unknown and not tensor.is_variable:
                dims = zip(tensor.dims.split(), shape, strict=True)
                shape = [None if re.search(self.mode.unknown, d) else size for d, size in dims]
            dtype = tf.as_dtype(self._draw(tensor, i, self.sizes).dtype)
            operands[i] = v1.placeholder(dtype, shape, name=f"in{i}")
            self.inputs[i] = operands[i].name
            if tensor.is_variable:
                name = f"{self.name}/var{i}"
                handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)
                assignments.append(tf.raw_ops.AssignVariableOp(resource=handle, value=operands[i]))
                operands[i], self.variables[i] = handle, (name, dtype)
        for i, operand in enumerate(operands):
            if isinstance(operand, Calc):
                sizes = self._run_time_sizes(operands) if "n" in operand.text else self.sizes
                operands[i] = tf.cast(evaluate(operand.text, sizes), operand.dtype)
        with tf.control_dependencies(assignments):
            made = [r for r in tf.nest.flatten(self.case.build(*operands)) if r is not None]
        with tf.control_dependencies(assignments + made):
            read = tf.raw_ops.ReadVariableOp
            after = [read(resource=operands[i], dtype=t) for i, (_, t) in self.variables.items()]
        results = [r for r in made if isinstance(r, tf.Tensor)] + after
        return [tf.bitcast(r, r.dtype.name[1:]) if r.dtype.is_quantized else r for r in results]

    def _run_time_sizes(self, operands):
        if self.mode.unknown != "n":
            return self.sizes
        for i, tensor in self.case.tensors.items():
            if "n" in tensor.dims.split():
                return self.sizes | {"n": tf.shape(operands[i])[tensor.dims.split().index("n")]}
        batch = v1.placeholder(tf.int32, [], name="batch")
        self.fed_batch = batch.name
        return self.sizes | {"n": batch}

    def _draw(self, tensor, i, sizes):
        rng = np.random.default_rng([zlib.crc32(self.case.ops[0].encode()), i])
        return np.asarray(tensor.draw(rng, tensor.shape(sizes), sizes))

    def feeds(self, run):
        batch = self.batches[run]
        sizes = self.sizes if batch is None else self.sizes | {"n": batch}
        feeds = {self.inputs[i]: self._draw(t, i, sizes) for i, t in self.case.tensors.items()}
        return feeds | ({self.fed_batch: batch} if self.fed_batch else {})

    def _splitting(self, axes):
        """The layouts that split each letter of `axes` along its axis."""

        def spec(dims):
            left = dict(axes)
            return ",".join(left.pop(letter_in(d), "_") for d in dims.split())

        layouts = {}
        for i, tensor in self.case.tensors.items():
            layouts[self.inputs[i][:-2]] = spec(tensor.dims)
            if i in self.variables:
                layouts[self.variables[i][0]] = spec(tensor.dims)
        layouts[self.results[0]] = spec(self.case.result)
        return {name: text for name, text in layouts.items() if text.strip("_,")}

    def layouts(self):
        """Each way to split it, and whether its ops must then run split."""
        letters, mode = self.case.letters, self.mode
        if mode.name == "even":
            pairs = [letters[i : i + 2] for i in range(0, len(letters), 2)]
            axes = [zip(p, "ab" if len(p) == 2 else ["b+a"], strict=True) for p in pairs]
            return [(self._splitting(dict(a)), True) for a in axes]
        chosen = ["n"] if mode.unknown == "n" else letters
        found = [(self._splitting({letter: "a"}), mode.unknown != ".") for letter in chosen]
        if mode.name == "uneven":
            for i, tensor in list(self.case.tensors.items())[:3]:
                name = self.variables[i][0] if i in self.variables else self.inputs[i][:-2]
                dims = [d for d, size in enumerate(tensor.dims.split()) if size.isdigit()]
                found += [({name: "_," * d + "a"}, False) for d in dims]
            ranks = {r: rank or 0 for r, rank in zip(self.results, self.ranks, strict=True)}
            for d in range(0 if self.case.is_plain else max(ranks.values())):
                found.append(({r: "_," * d + "a" for r, rank in ranks.items() if d < rank}, False))
        return found


@dataclass
class Variant:
    """An instance under one set of layouts; its copy of the nodes has a name of its own."""

    instance: Instance
    index: int
    layouts: dict
    must_split: bool

    def __post_init__(self):
        self.name = f"{self.instance.name}{self.index}"
        self.fetches = self.instance.results + (self.instance.shapes if self.index == 0 else [])

    def own(self, name):
        return name.replace(self.instance.name, self.name)

    def __str__(self):
        case = self.instance.case
        shapes = [t.shape(self.instance.sizes) for t in case.tensors.values()]
        return f"{' '.join(case.ops)} {shapes} {self.layouts}"

    def copy_into(self, graph_def):
        for node in self.instance.nodes:
            copy = graph_def.node.add()
            copy.CopyFrom(node)
            copy.name = self.own(node.name)
            copy.input[:] = map(self.own, node.input)
            if "_class" in copy.attr:
                del copy.attr["_class"]
            if node.op == "VarHandleOp":
                copy.attr["shared_name"].s = self.own(node.attr["shared_name"].s.decode()).encode()


def open_session(graph, on_gpus=False):
    if on_gpus:
        return GpuSession(graph, 4, inter_op_parallelism_threads=1)
    config = v1.ConfigProto(device_count={"CPU": 4}, inter_op_parallelism_threads=1)
    return v1.Session(graph=graph, config=config)


def applies(case, mode):
    if mode.unknown == "." and set(case.ops) & NEED_STATED_SIZES:
        return False
    if mode.unknown == "n":
        variables = [t for t in case.tensors.values() if t.is_variable]
        return "n" in case.letters and not any("n" in t.dims for t in variables)
    return not (mode.unknown and case.is_plain) and (bool(case.letters) or mode.name == "uneven")


def difference(got, wanted, exact):
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind in "fcV":
        tolerance = 0 if exact else 2e-2 if wanted.itemsize == 2 else 2e-4
        got, wanted = got.astype(complex), wanted.astype(complex)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        same = np.allclose(got, wanted, 0, tolerance * scale, equal_nan=True)
    else:
        same = np.array_equal(got, wanted)
    return None if same else f"is {got.ravel()[:8].real}..., not {wanted.ravel()[:8].real}..."


class Batch:
    def __init__(self, cases, mode, graphshard, folder, old=False):
        self.mode, self.graphshard, self.folder = mode, graphshard, folder
        self.graph = tf.Graph()
        if old:
            with self.graph.as_default():
                tf.import_graph_def(v1.GraphDef(versions={"producer": OLD_PRODUCER}))
        self.instances = [
            Instance(case, number, mode, self.graph)
            for number, case in enumerate(cases)
            if applies(case, mode)
        ]
        by_name = {instance.name: instance for instance in self.instances}
        for node in self.graph.as_graph_def().node:
            by_name[re.search(r"c\d+x", node.name)[0]].nodes.append(node)
        for instance in self.instances:
            missing = set(instance.case.ops) - {node.op for node in instance.nodes}
            assert not missing, f"the case for {instance.case.ops} does not use {missing}"
        self.faults = []

    def run(self):
        """The faults found, one line each."""
        assert self.instances
        self._avoid_refused_batches()
        fetches = {name: name for i in self.instances for name in i.results + i.shapes}
        with open_session(self.graph) as session:
            runs = range(len(self.mode.batches))
            self.expected = [session.run(fetches, self._feeds(run)) for run in runs]
        for instance in self.instances:
            first = np.asarray(self.expected[0][instance.results[0]])
            all_nan = first.dtype.kind == "f" and first.size and np.isnan(first).all()
            assert not all_nan, f"the inputs of {instance.case.ops} are outside its domain"
        self._check(self._variants())
        return self.faults

    def _variants(self):
        return [Variant(i, k, *way) for i in self.instances for k, way in enumerate(i.layouts())]

    def _feeds(self, run):
        return {name: value for i in self.instances for name, value in i.feeds(run).items()}

    def _avoid_refused_batches(self):
        """Where TensorFlow itself refuses a batch of 0, the case gets a batch of 2."""
        if 0 not in self.mode.batches:
            return
        run = self.mode.batches.index(0)
        with open_session(self.graph) as session:
            for instance in self.instances:
                if garbles_empty(instance.case.ops):
                    instance.batches[run] = 2
            while True:
                try:
                    session.run([i.results for i in self.instances], self._feeds(run))
                    return
                except tf.errors.OpError as error:
                    named = (i for i in self.instances if f"{i.name}/" in error.message)
                    refused = next((i for i in named if i.batches[run] == 0), None)
                    if refused is None:
                        raise
                    refused.batches[run] = 2

    def _check(self, variants):
        """An error stops the whole graph, so the variant that it names, or half of all, goes."""
        while variants:
            try:
                self.faults += self._compare(variants, *self._shard(variants))
                return
            except (AssertionError, tf.errors.OpError, ValueError) as error:
                message = getattr(error, "message", str(error)).split("Original stack trace")[0]
            named = [v for v in variants if re.search(rf"\b{v.name}[/_]", message)]
            if len(named) != 1 and len(variants) > 1:
                self._check(variants[: len(variants) // 2])
                variants = variants[len(variants) // 2 :]
                continue
            culprit = (named or variants)[0]
            self.faults.append(f"{culprit}: {' '.join(message.split())[-400:]}")
            variants = [v for v in variants if v.instance is not culprit.instance]

    def _graph_of(self, variants):
        graph_def = v1.GraphDef(versions=self.graph.graph_def_versions)
        for v in variants:
            v.copy_into(graph_def)
        return graph_def

    def _compile(self, variants, name, *flags):
        """The output's path, and the summary."""
        arguments, layouts = [], []
        for v in variants:
            fed = [*v.instance.inputs.values(), *filter(None, [v.instance.fed_batch])]
            arguments += [f"--feed={v.own(name[:-2])}={v.own(name)}" for name in fed]
            arguments += [f"--fetch={v.own(name)}" for name in v.fetches]
            layouts += [f"{v.own(name)}={spec}" for name, spec in v.layouts.items()]
        model, out, rules = (self.folder / each for each in ("in.pb", name, "layouts"))
        model.write_bytes(self._graph_of(variants).SerializeToString())
        rules.write_text("\n".join(layouts))
        options = ["-o", out, "--force", "--json", "--mesh", self.mode.mesh, "--layouts", rules]
        return out, json.loads(self.graphshard("shard", model, *options, *flags, *arguments).stdout)

    def _shard(self, variants):
        out, summary = self._compile(variants, "out.pb", *ON_GPUS * self.mode.on_gpus)
        with tf.Graph().as_default() as sharded:
            tf.import_graph_def(v1.GraphDef.FromString(out.read_bytes()), name="")
        return sharded, summary["whole_ops"]

    def _open(self, sharded):
        return open_session(sharded, self.mode.on_gpus)

    def _compare(self, variants, sharded, whole_ops):
        faults = {}
        by_name = {v.name: v for v in variants}
        for whole in whole_ops:
            v = by_name[re.search(r"c\d+x\d+", whole["node"])[0]]
            if v.must_split and whole["op"] in v.instance.case.ops:
                faults[v.name] = f"{v}: {whole['op']} ran whole: {whole['reason']}"
        fetches = {v.name: list(map(v.own, v.fetches)) for v in variants}
        with self._open(sharded) as session:
            for run, expected in enumerate(self.expected):
                drawn = {i: i.feeds(run) for i in {v.instance for v in variants}}
                feeds = {v.own(k): x for v in variants for k, x in drawn[v.instance].items()}
                got = session.run(fetches, feeds)
                for v in variants:
                    for name, value in zip(v.fetches, got[v.name], strict=True):
                        if found := difference(value, expected[name], v.instance.case.exact):
                            faults.setdefault(v.name, f"{v}: in run {run}, {name} {found}")
        return list(faults.values())
