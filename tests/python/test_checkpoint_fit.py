"""A checkpoint that the output could not restore is refused, and no other is."""

import pickle
import shutil

import h5py
import numpy as np
import pytest
import tensorflow as tf
from small_models import DATA, save_tensors

v1 = tf.compat.v1
KEY = "w/.ATTRIBUTES/VARIABLE_VALUE"
COMMANDS = [["shard", "--mesh=2"], ["shard", "--mesh=2", "--dry-run"], ["lower"], ["opt"]]
ENDS = ["--feed", "x", "--fetch", "y"]
W = np.ones((4, 6), "f4")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path, module = tmp_path_factory.mktemp("fit") / "model", tf.Module()
    module.w = tf.Variable(W)
    module.others = [tf.Variable(0.0) for _ in range(8)]
    module.grows = tf.Variable([1.0], shape=[None])
    module.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    call = tf.function(lambda x: x @ module.w).get_concrete_function(tf.TensorSpec([None, 4]))
    tf.saved_model.save(module, str(path), call)
    return path


def tensors_of(model):
    reader = tf.train.load_checkpoint(str(model / "variables/variables"))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


@pytest.fixture
def refusal(graphshard, tmp_path):
    def run(*arguments, commands=COMMANDS):
        flags = ["-o", tmp_path / "out", "--dump-dir", tmp_path / "dumps"]
        done = [graphshard(*command, *arguments, *flags, status=1) for command in commands]
        assert not (tmp_path / "out").exists() and not (tmp_path / "dumps").exists()
        (message,) = {each.stderr for each in done}
        return message

    return run


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (None, f"has no tensor '{KEY}'"),
        (W.T, "shape [6,4] in the checkpoint, and [4,6] in the model"),
        (W.astype("f2"), "type float16 in the checkpoint, and float32 in the model"),
    ],
)
def test_a_tensor_that_differs_is_named(refusal, model, tmp_path, changed, words):
    tensors = {k: v for k, v in (tensors_of(model) | {KEY: changed}).items() if v is not None}
    assert words in refusal(model, "--checkpoint", save_tensors(tmp_path / "other", tensors))
    own = shutil.copytree(model, tmp_path / "own")
    save_tensors(own / "variables/variables", tensors)
    assert words in refusal(own)


def test_only_the_first_differences_are_listed(refusal, model, tmp_path):
    message = refusal(model, "--checkpoint", save_tensors(tmp_path / "other", {"kernel": W}))
    assert message.count("has no tensor") == 5 and "and 8 more" in message and "'kernel'" in message


@pytest.mark.parametrize("rows", [2, 4])
def test_slices_must_cover_the_tensor(graphshard, refusal, model, tmp_path, rows):
    tensors = tensors_of(model) | {KEY: W[:rows]}
    slices = [f"4 6 0,{rows}:-" if key == KEY else "" for key in tensors]
    flags = [model, "--checkpoint", save_tensors(tmp_path / "sliced", tensors, slices)]
    if rows == 4:
        graphshard("opt", *flags, "-o", tmp_path / "out")
    else:
        assert "lacks some slices" in refusal(*flags)


def test_data_must_be_all_there(graphshard, refusal, model, tmp_path):
    own = shutil.copytree(model, tmp_path / "own")
    (own / DATA).write_bytes((own / DATA).read_bytes()[:-1])
    assert "cut short" in refusal(own)
    (own / DATA).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(own, commands=COMMANDS[::2])
    (own / DATA).unlink()
    assert "is missing" in refusal(model, "--checkpoint", own / "variables/variables")
    assert "is missing" in refusal(own, commands=COMMANDS[::2])
    assert "data is missing" in graphshard(*COMMANDS[1], own).stdout
    graphshard("opt", own, "-o", tmp_path / "graph.gs")


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("m.weights.h5", lambda path: h5py.File(path, "w").close(), "HDF5"),
        ("m.npz", lambda path: np.savez(path, w=W), "npz"),
        ("m.keras", lambda path: path.write_bytes(b"PK\3\4" + bytes(40)), "Keras"),
        ("m.pt", lambda path: path.write_bytes(pickle.dumps(W, 2)), "PyTorch"),
        ("m.weights", lambda path: path.write_bytes(b"\2" + bytes(7) + b"{}"), "a safetensors"),
        ("m.index", lambda path: path.touch(), "cut short"),
    ],
)
def test_another_format_is_named(refusal, model, tmp_path, name, write, words):
    write(tmp_path / name)
    assert words in refusal(model, "--checkpoint", tmp_path / name)


def test_extra_keys_tables_and_open_shapes_fit(graphshard, model, tmp_path):
    tensors = tensors_of(model) | {"extra": W, "grows/.ATTRIBUTES/VARIABLE_VALUE": W[0]}
    tensors |= {key: np.arange(3).astype(v.dtype) for key, v in tensors.items() if "table" in key}
    prefix = save_tensors(tmp_path / "later", tensors)
    for command in COMMANDS:
        graphshard(*command, model, "--checkpoint", prefix, "-o", tmp_path / "out", "--force")


def write_tf1(folder, width, version=2, parts=1, has_saver=True):
    folder.mkdir()
    with tf.Graph().as_default(), v1.Session() as session:
        cut = v1.fixed_size_partitioner(parts) if parts > 1 else None
        w = v1.get_variable("w", [4, width], partitioner=cut, use_resource=False)
        tf.matmul(v1.placeholder(tf.float32, [None, 4], name="x"), w, name="y")
        bare = v1.train.export_meta_graph()
        session.run(v1.global_variables_initializer())
        prefix = v1.train.Saver(write_version=version).save(session, str(folder / "m"))
    if not has_saver:
        (folder / "m.meta").write_bytes(bare.SerializeToString())
    return prefix


@pytest.mark.parametrize("has_saver", [True, False])
@pytest.mark.parametrize(("version", "parts"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_tf1_checkpoints(graphshard, refusal, tmp_path, version, parts, has_saver):
    write_tf1(tmp_path / "model", 6, version, parts, has_saver)
    flags = [tmp_path / "model/m.meta", *ENDS, "--checkpoint"]
    assert "shape [4,8]" in refusal(*flags, write_tf1(tmp_path / "wide", 8, version, parts))
    assert "no tensor 'w'" in refusal(*flags, save_tensors(tmp_path / "other", {"v": W}))
    cut_otherwise = write_tf1(tmp_path / "cut", 6, version, 4)
    for command in COMMANDS:
        graphshard(*command, *flags, cut_otherwise, "-o", tmp_path / "out", "--force")


@pytest.mark.parametrize("use_resource", [True, False])
def test_a_variable_that_the_graph_reshapes_fits(graphshard, tmp_path, use_resource):
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.Variable([1.0], name="w", use_resource=use_resource, validate_shape=not use_resource)
        x = v1.placeholder(tf.float32, [None], name="x")
        grow = w.assign(x) if use_resource else v1.assign(w, x, validate_shape=False)
        assert w.shape == [1]
        tf.identity(grow, name="y")
        session.run(grow, {x: [1, 2, 3]})
        prefix = v1.train.Saver().save(session, str(tmp_path / "m"))
    graphshard("opt", f"{prefix}.meta", "--checkpoint", prefix, *ENDS, "-o", tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_checkpoint_file_picks_one(graphshard, model, tmp_path, encoding):
    save_tensors(tmp_path / "older", {"v": W})
    save_tensors(tmp_path / "最新", tensors_of(model))
    octal = "".join(f"\\{byte:o}" for byte in "最新".encode())
    state = f'all_model_checkpoint_paths: "older"\r\nmodel_checkpoint_path: "C:\\\\run\\\\{octal}"'
    (tmp_path / "checkpoint").write_text(state, encoding)
    graphshard(*COMMANDS[1], model, "--checkpoint", tmp_path)
