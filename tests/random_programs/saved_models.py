"""A graph as a SavedModel with a signature for each call, and the two ways to load one."""

import shutil

import numpy as np
import tensorflow as tf
from gpus import without_nccl

import graphshard

from .trial import CompilerError, open_output_session, v1


def export(folder, session, inputs, calls, stored, quirks):
    """`calls` lists the tensors that each call fetches; `stored` maps keys to variables."""
    shutil.rmtree(folder, ignore_errors=True)
    graph = session.graph

    def described(names):
        return {
            name.removesuffix(":0"): v1.saved_model.build_tensor_info(
                graph.get_tensor_by_name(name)
            )
            for name in names
        }

    with graph.as_default():
        signatures = {
            f"call{i}": v1.saved_model.build_signature_def(described(inputs), described(names))
            for i, names in enumerate(calls)
        }
        saver = v1.train.Saver(stored, sharded="sharded_saver" in quirks, allow_empty=True)
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session, ["serve"], signatures, saver=saver, strip_default_attrs="no_defaults" in quirks
        )
        builder.save()


class InSession:
    def __init__(self, folder, devices, quirks):
        self.folder, self.session = folder, open_output_session(tf.Graph(), devices, quirks)
        with without_nccl(folder) as loaded, self.session.graph.as_default():
            self.meta = v1.saved_model.load(self.session, ["serve"], str(loaded))

    def __call__(self, index, names, feeds):
        ends = self.meta.signature_def[f"call{index}"]
        return self.session.run(
            [ends.outputs[name.removesuffix(":0")].name for name in names],
            {ends.inputs[name.removesuffix(":0")].name: x for name, x in feeds.items()},
        )

    def checkpoint(self, keys):
        saver, prefix = self.meta.saver_def, str(self.folder / "checkpoint")
        self.session.run(saver.save_tensor_name, {saver.filename_tensor_name: prefix})
        reader = tf.train.load_checkpoint(prefix)
        return [reader.get_tensor(key) for key in keys]


class InJax:
    def __init__(self, folder, devices, quirks):
        self.folder, self.session = folder, graphshard.load(folder)

    def __call__(self, index, names, feeds):
        return self.run(f"call{index}", names, feeds)

    def run(self, key, names, feeds):
        inputs = {name.removesuffix(":0"): x for name, x in feeds.items()}
        try:
            results = self.session.signatures[key](**inputs)
        except graphshard.CallError as error:
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from error
        except Exception as error:
            raise CompilerError(f"{type(error).__name__}: {error}") from error
        return [np.array(results[name.removesuffix(":0")]) for name in names]

    def checkpoint(self, keys):
        reader = tf.train.load_checkpoint(self.session.save_checkpoint(self.folder / "saved/ckpt"))
        return [reader.get_tensor(key) for key in keys]


def as_functions(folder):
    loaded = tf.saved_model.load(str(folder))

    def call(index, names, feeds):
        inputs = {name.removesuffix(":0"): tf.constant(x) for name, x in feeds.items()}
        results = loaded.signatures[f"call{index}"](**inputs)
        return [results[name.removesuffix(":0")].numpy() for name in names]

    return call
