"""Compares two GraphDefs up to the order of nodes and the spelling of generated names."""

import collections
import hashlib

from tensorflow.python.framework import op_def_registry

from graphshard.devices import all_nodes

# These depend on how good a shape inference is.
IGNORED = {"_xla_inferred_shapes", "_output_shapes", "shape_inference_graph"}
# These hold generated names: they must be present, with as many entries, in any spelling.
NAMES = {
    "key",
    "_class",
    "_xla_token_input_nodes",
    "_xla_original_oc_node_name",
    "_xla_outside_compilation",
    "_outside_compilation_subgraph",
    "_xla_oc_inputs",
}
MOST_ROUNDS = 60


def digest(*parts):
    return hashlib.sha1(repr(parts).encode()).hexdigest()


def channel(node):
    return node.attr["key"].s.removesuffix(b"_dtoh_0")


def tensor(name, colours):
    node, _, port = name.partition(":")
    output, _, index = port.rpartition(":")
    return colours[node], output, index or "0"


def waits(node, colours):
    controls = sorted({str(colours[name[1:]]) for name in node.input if name[0] == "^"})
    # TensorFlow lets a reshard wait for any node of the loop's body.
    return len(controls) if node.op == "TPUReshardVariables" else controls


class Colours:
    """Gives each node a hash of its op, device, attrs and functions, and of all that feeds it."""

    def __init__(self, graph, kept_names, ignored):
        self.library = {f.signature.name: f for f in graph.library.function}
        self.ignored = IGNORED | ignored
        self.functions = {}
        self.ends = collections.defaultdict(set)
        for node in all_nodes(graph):
            if "key" in node.attr:
                self.ends[channel(node)].add(node.op)
        self.nodes = self.refine(graph.node, {}, kept_names)

    def function(self, name):
        if name in self.library and name not in self.functions:
            f = self.library[name]
            args = {a.name: (i, a.type) for i, a in enumerate(f.signature.input_arg)}
            colours = self.refine(f.node_def, args, ())
            self.functions[name] = digest(
                sorted(map(str, colours.values())),
                [(tensor(f.ret[a.name], colours), a.type) for a in f.signature.output_arg],
                sorted(colours[effect] for effect in f.control_ret.values()),
            )
        return self.functions.get(name, name)

    def attrs(self, node):
        op = op_def_registry.get(node.op)
        declared = op.attr if op else []
        defaults = {a.name: a.default_value for a in declared if a.HasField("default_value")}
        for name, value in sorted((defaults | dict(node.attr)).items()):
            if name in self.ignored or (name, node.op) == ("shapes", "XlaHostCompute"):
                continue
            if name in NAMES or (name == "shared_name" and "TPUVariableReshard" in node.name):
                yield name, len(value.list.s)
            elif value.HasField("func") or value.list.func:
                yield name, [self.function(f.name) for f in (value.func, *value.list.func)]
            else:
                yield name, value.SerializeToString(deterministic=True)
        if "key" in node.attr:  # A transfer must still meet its other end.
            yield sorted(self.ends[channel(node)])

    def refine(self, nodes, args, kept_names):
        own = {
            n.name: digest(
                self.function(n.op), n.device, n.name in kept_names and n.name, [*self.attrs(n)]
            )
            for n in nodes
        }
        colours = own | args
        for _ in range(min(len(own), MOST_ROUNDS)):
            colours = args | {
                n.name: digest(
                    own[n.name],
                    [tensor(name, colours) for name in n.input if name[0] != "^"],
                    waits(n, colours),
                )
                for n in nodes
            }
        self.own = own
        return colours


def difference(source, want, got, ignored=frozenset()):
    """What sets `got` apart from `want`, or None. Nodes that `source` names keep their names."""
    kept = {n.name for n in source.node} & {n.name for n in want.node}
    a, b = Colours(want, kept, ignored), Colours(got, kept, ignored)
    for what, x, y in (("nodes", a.own, b.own), ("inputs", a.nodes, b.nodes)):
        wanted, found = collections.Counter(x.values()), collections.Counter(y.values())
        if wanted != found:
            missing = [name for name in x if x[name] in wanted - found]
            extra = [name for name in y if y[name] in found - wanted]
            return f"{what} differ: expected {missing}, got {extra}"
    return None
