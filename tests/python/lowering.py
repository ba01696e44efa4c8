"""Runs what `graphshard lower` wrote."""

import json

import tensorflow as tf
from sharding import new_session, v1

from graphshard.devices import all_nodes


def cpus(count):
    return "--devices", ",".join(f"/device:CPU:{i}" for i in range(count))


class Lowered:
    """Runs a lowered graph by the tensors and ops of the original."""

    def __init__(self, path, summary):
        self.summary = summary
        graph = v1.GraphDef.FromString(path.read_bytes())
        self.nodes = all_nodes(graph)
        assert not [n.name for n in self.nodes if "TPU" in n.op + n.device]
        self.session = new_session(len(summary["devices"]))
        with self.session.graph.as_default():
            tf.import_graph_def(graph, name="")

    def __call__(self, fetches, feeds=None):
        names = tf.nest.map_structure(lambda f: getattr(f, "name", f), fetches)
        return self.session.run(names, feeds)


def lower_graph(graphshard, folder, graph, *flags, status=0):
    """A Lowered; or, where `status` says that the command fails, its message."""
    (folder / "in.pb").write_bytes(graph.as_graph_def().SerializeToString())
    out = folder / "out.pb"
    done = graphshard(
        "lower", folder / "in.pb", "-o", out, "--force", "--json", *flags, status=status
    )
    return done.stderr if status else Lowered(out, json.loads(done.stdout))
