"""Writes a TF1 model in each of its forms."""

import dataclasses
from pathlib import Path

import tensorflow as tf
from sharding import new_graph, v1

FORMS = ("saved_model", "meta", "graph")


def placeholder(name="x", shape=(None, 6), dtype=tf.float32):
    return v1.placeholder(dtype, shape, name)


def variable(value, name, **options):
    return v1.Variable(value, name=name, use_resource=False, **options)


def signature_of(inputs, outputs):
    def described(tensors):
        return {key: v1.saved_model.build_tensor_info(tensor) for key, tensor in tensors.items()}

    return v1.saved_model.build_signature_def(described(inputs), described(outputs))


@dataclasses.dataclass
class Written:
    arguments: list  # The model and its flags, for a command.
    results: list  # The original's, for each call.
    folder: Path

    def shard(self, graphshard, *flags, name="out", status=0):
        """Returns the output, or the message of a refusal."""
        out = self.folder / name
        done = graphshard("shard", *self.arguments, "-o", out, "--mesh", 4, *flags, status=status)
        return done.stderr if status else out


def write(folder, form, build, *calls, make_saver=v1.train.Saver):
    """`build()` returns inputs and outputs by key, and perhaps ops that the original runs first."""
    with new_graph(v2_flow=False) as graph, v1.Session() as session:
        inputs, outputs, *first = build()
        session.run(v1.global_variables_initializer())
        ends = [
            f"--{flag}={key}={tensor.name}"
            for flag, tensors in (("feed", inputs), ("fetch", outputs))
            for key, tensor in tensors.items()
        ]
        if form == "saved_model":
            builder = v1.saved_model.Builder(str(folder / "model"))
            signatures = {"serving_default": signature_of(inputs, outputs)}
            builder.add_meta_graph_and_variables(session, ["serve"], signatures)
            arguments = [Path(builder.save().decode()).parent]
        else:
            without_saver = graph.as_graph_def()
            arguments = [folder / ("model.meta" if form == "meta" else "model.pb"), *ends]
            if v1.global_variables():
                arguments += ["--checkpoint", make_saver().save(session, str(folder / "model"))]
            elif form == "meta":
                v1.train.export_meta_graph(str(arguments[0]))
            (folder / "model.pb").write_bytes(without_saver.SerializeToString())
        for step in first:
            session.run(step)
        results = [session.run(outputs, {inputs[k]: x for k, x in call.items()}) for call in calls]
    return Written(arguments, results, folder)
