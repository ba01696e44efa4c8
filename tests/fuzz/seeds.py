"""Each target's first inputs, taken from the docs and tests, or made with TensorFlow."""

import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def found(pattern, *globs):
    files = sorted(file for glob in globs for file in ROOT.glob(glob))
    return [match for file in files for match in re.findall(pattern, file.read_text())]


def blocks_in_docs(beginning):
    return found(rf"(?m)^ {{4}}{beginning}.*\n(?: {{4}}.*\n|\n)*", "docs/*.md")


def saved_models():
    """Small ones, that between them have each part of a meta graph and of an object graph."""
    import tensorflow as tf
    from sharding import export_v1
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    def tf1(folder):
        def build():
            x = tf.compat.v1.placeholder(tf.float32, [None, 2], "x")
            path = tf.constant(__file__)
            tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.ASSET_FILEPATHS, path)
            return {"x": x}, {"y": tf.sparse.from_dense(x * tf.Variable([1.0, 2.0]))}

        export_v1(folder, build)

    def tf2(folder):
        module = tf.Module()
        module.weight, module.asset = tf.Variable([1.0, 2.0]), tf.saved_model.Asset(__file__)
        offset = tf.constant([3.0, 4.0])

        def call(inputs, training):
            y = inputs["x"] * module.weight + offset
            return y, module.asset.asset_path, tf.RaggedTensor.from_row_splits(y, [0, 2], False)

        module.call = tf.function(call, autograph=False)
        module.call.get_concrete_function({"x": tf.TensorSpec([2])}, False)
        tf.saved_model.save(module, folder)

    for export in (tf1, tf2):
        with tempfile.TemporaryDirectory() as folder:
            export(f"{folder}/model")
            saved = Path(folder, "model/saved_model.pb").read_bytes()
        yield saved
        model = SavedModel.FromString(saved)
        meta_graph = model.meta_graphs[0]
        yield meta_graph.SerializeToString()
        yield meta_graph.graph_def.SerializeToString()
        # The smaller a seed, the more of its mutations reach what is rare.
        meta_graph.meta_info_def.ClearField("stripped_op_list")
        functions = meta_graph.graph_def.library.function
        for function in [f for f in functions if "_traced_" in f.signature.name]:
            functions.remove(function)
        yield meta_graph.SerializeToString()


def graph_defs(texts):
    from conftest import COMMAND

    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "graph.gs"), Path(folder, "graph.pb")
        for graph in texts:
            source.write_text(graph)
            command = [COMMAND, "opt", source, "-o", out, "--force"]
            if subprocess.run(command, capture_output=True).returncode == 0:
                yield out.read_bytes()


def wire():
    yield from graph_defs(text())
    yield from saved_models()
    with tarfile.open(ROOT / "tests/data/tpu_rewrites.tar.xz") as archive:
        yield from (archive.extractfile(entry).read() for entry in archive if entry.isfile())


def text():
    yield from blocks_in_docs(r"(?:graphshard 1|\w+ = [A-Z]\w+)")
    yield from found(r'(?s)R"\((.*?)\)"', "tests/unit/**/*.cc")


def meshes():
    devices = found(r"/[\w:/]*device:\w+:\d+", "docs/*.md", "tests/unit/**/*.cc")
    for mesh in found(r"--mesh[ =]([\w=,]+)", "docs/*.md", "tests/python/*.py"):
        yield from (f"m{mesh}\ncpu", f"m{mesh}\ngpu")
    yield from (f"m2\n{name},/gpu:1" for name in devices)
    yield from ("c" + block for block in blocks_in_docs(r'\{"cluster"'))
    yield 'c{"chief": ["a:1"], "worker": {"0": "b:1", "7": "c:1"}}'
    for file in [*blocks_in_docs("version = 1"), *found(r"(?s).+", "tests/**/*.hardware")]:
        yield from ("h" + file, b"h" + file.encode("utf-16"))


def layouts():
    names = "l0_q|l0_o|l1_q|l1_b1|l2_q|dense_3/kernel|l4_q|einsum_14/Einsum|x|y:0\n"
    for file in blocks_in_docs("graphshard layouts"):
        yield from (names + file, names + file.replace("layouts 2", "layouts 1"))
    rules = found(r"""["' ]([\w*?/\[\]{}.:-]+=[_,+]*(?:model|data|a)\b[\w,+]*)""", "docs/*.md")
    yield from (names + rule for rule in rules)


def ops():
    for description in found(r'"([^"\n]*->[^"\n]*)"', "src/ops/*_ops.cc"):
        patterns = description.split("->")[0].split(",")
        operands = ["=" * ("shape" in pattern) + "4" * len(pattern.split()) for pattern in patterns]
        yield f"{description}\n1,{','.join(operands)}"
