"""A function of placeholders, as a frozen graph beside its sharded form, in default Sessions."""

import json

import numpy as np
import tensorflow as tf
from sharding import assert_same, layouts, new_session, v1


class Pair:
    """`specs` gives each input's stated shape, or a pair of that and its type."""

    def __init__(self, graphshard, folder, function, specs, *rules, mesh="a=4", flags=()):
        self.original = new_session(1)
        with self.original.graph.as_default() as graph:
            typed = {k: s if isinstance(s, tuple) else (s, tf.float32) for k, s in specs.items()}
            fed = {key: v1.placeholder(dtype, shape, key) for key, (shape, dtype) in typed.items()}
            self.names = [tf.identity(y).name for y in tf.nest.flatten(function(**fed))]
            initializers = [w.initializer for w in v1.global_variables()]
        model, out = folder / "in.pb", folder / "out.pb"
        model.write_bytes(graph.as_graph_def(add_shapes=True).SerializeToString())
        ends = [f"--feed={key}={key}:0" for key in specs] + [f"--fetch={n}" for n in self.names]
        plan = ["--mesh", mesh, *layouts(*rules), *flags]
        done = graphshard("shard", model, "-o", out, "--force", "--json", *plan, *ends)
        self.summary = json.loads(done.stdout)
        self.sharded = new_session()
        with self.sharded.graph.as_default():
            tf.import_graph_def(v1.GraphDef.FromString(out.read_bytes()), name="")
        if initializers:
            self.original.run(initializers)
            self.sharded.run("graphshard/init")

    def run(self, session, inputs):
        feeds = {f"{key}:0": x for key, x in inputs.items()}
        return session.run({name: name for name in self.names}, feeds)

    def assert_agrees(self, **inputs):
        assert_same(self.run(self.original, inputs), self.run(self.sharded, inputs))

    def error_of(self, session, inputs):
        try:
            got = self.run(session, inputs)
        except tf.errors.InvalidArgumentError as error:
            return error.message
        raise AssertionError(f"it answers {[np.shape(y) for y in got.values()]}")

    def assert_both_fail(self, **inputs):
        """Returns the sharded graph's message."""
        self.error_of(self.original, inputs)
        return self.error_of(self.sharded, inputs)

    def whole_ops(self):
        return [op["op"] for op in self.summary["whole_ops"]]
