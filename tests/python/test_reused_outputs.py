"""An output of `shard` cannot be rewritten or saved again. Each attempt says what to do instead."""

import re
import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf
from loaders import eagerly
from outputs import read_saved_model, write_saved_model
from sharding import Loaded, assert_same, export, floats, new_graph, shard, v1

import graphshard as api

X, W = floats(8, 4), floats(4, 8)


@pytest.fixture
def trainer(tmp_path):
    w = tf.Variable(W, name="w")
    return export(tmp_path / "model", lambda x: x @ w.assign_add(tf.ones_like(w)), {"x": X}, [w])


@pytest.fixture
def sharded(graphshard, trainer):
    return shard(graphshard, trainer, "model=2", "--layout", "w=_,model").path


def test_the_refusal_gives_a_command_that_keeps_the_weights(graphshard, trainer, sharded, tmp_path):
    with api.load(sharded) as model:
        model(x=X)
        model.save(tmp_path / "trained")
    done = graphshard("shard", tmp_path / "trained", "-o", tmp_path / "no", "--mesh", 4, status=1)
    assert not (tmp_path / "no").exists()
    words = shlex.split(re.search(r"graphshard (shard ORIGINAL.*)", done.stderr)[1])
    filled = {"ORIGINAL": trainer, "OUT": tmp_path / "again", "MESH": 4}
    graphshard(*(filled.get(word, word) for word in words))
    assert_same({"y0": X @ (W + 2)}, Loaded(tmp_path / "again")(x=X))


@pytest.mark.parametrize("command", ["shard", "lower"])
@pytest.mark.parametrize("name", ["out", "out.meta", "out.pb", "out.pbtxt", "out.gs"])
def test_every_form_is_refused(graphshard, trainer, tmp_path, name, command):
    graphshard("shard", trainer, "-o", tmp_path / name, "--mesh", 2)
    flags = ["--mesh", 2] if command == "shard" else []
    done = graphshard(command, tmp_path / name, "-o", tmp_path / "again", *flags, status=1)
    assert "already sharded" in done.stderr and "--checkpoint" in done.stderr


@pytest.mark.parametrize("has_variables", [True, False])
def test_an_output_without_its_mark_is_refused(graphshard, trainer, tmp_path, has_variables):
    """As the first release wrote them."""
    model = trainer if has_variables else export(tmp_path / "plain", lambda x: x @ W, {"x": X})
    out = shard(graphshard, model, "2").path
    saved = read_saved_model(out)
    nodes = saved.meta_graphs[0].graph_def.node
    nodes.remove(next(node for node in nodes if node.name == "graphshard/sharded"))
    write_saved_model(out, saved)
    done = graphshard("shard", out, "--dry-run", "--mesh", 2, status=1)
    assert "already sharded" in done.stderr


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_output_of_lower_is_sharded(graphshard, tmp_path, replicas):
    with new_graph(v2_flow=False), v1.Session() as session:
        w, x = v1.Variable(W, name="w", use_resource=True), v1.placeholder(tf.float32, X.shape)
        session.run(w.initializer)
        prefix = v1.train.Saver().save(session, str(tmp_path / "weights"))
        (y,) = v1.tpu.shard(lambda x: x @ w, [x], replicas)
        saver = v1.get_collection(v1.GraphKeys.SAVERS) or [v1.train.Saver()]
        saver[0].export_meta_graph(str(tmp_path / "tpu.meta"))
    ends = ["--feed", f"x={x.name}", "--fetch", f"y={y.name}", "--checkpoint", prefix]
    graphshard("lower", tmp_path / "tpu.meta", "-o", tmp_path / "cpu", *ends)
    assert_same({"y": X @ W}, Loaded(shard(graphshard, tmp_path / "cpu", "4").path)(x=X))


def test_python_refuses_an_output_in_any_guise(trainer, sharded):
    loaded, live = tf.saved_model.load(str(sharded)), api.shard(trainer, mesh=2)
    signature, opened = loaded.signatures["serving_default"], api.load(sharded)
    for model in (sharded, live, opened, loaded):
        with pytest.raises(api.ModelError, match="already sharded"):
            api.shard(model, mesh=2)
    for inner in (signature, live, opened):
        with pytest.raises(api.ModelError, match="already sharded"):
            api.shard(lambda x, inner=inner: inner(x=x), X, mesh=2)


def save_around(inner, path, held=None):
    wrapper = tf.Module()
    wrapper.held = held
    function = tf.function(
        lambda x: inner(x=x * 2), [tf.TensorSpec(X.shape, name="x")], autograph=False
    )
    tf.saved_model.save(wrapper, str(path), function)
    return path


@pytest.mark.parametrize("is_held", [True, False])
def test_a_loaded_output_is_not_saved_without_its_weights(sharded, tmp_path, is_held):
    loaded = tf.saved_model.load(str(sharded))
    with pytest.raises(ValueError, match="sharded-model-cannot-be-saved-again"):
        save_around(loaded.signatures["serving_default"], tmp_path / "again", is_held and loaded)
    assert not (tmp_path / "again").exists()


def test_nor_are_the_models_of_the_python_package(trainer, sharded, tmp_path):
    for model in (api.load(sharded), api.shard(trainer, mesh=2)):

        def in_a_branch(x, model=model):
            return tf.cond(tf.reduce_sum(x) > 0, lambda: model(x=x)["y0"], lambda: x @ W)

        for inner in (model, in_a_branch):
            with pytest.raises(ValueError, match="already sharded"):
                save_around(inner, tmp_path / "again")
        assert not (tmp_path / "again").exists()


def test_a_keras_model_keeps_the_path_of_an_output_but_cannot_export_it(sharded, tmp_path):
    x = keras.Input(batch_shape=X.shape)
    model = keras.Model(x, keras.layers.TFSMLayer(sharded.as_posix(), "serving_default")(x))
    with pytest.raises(ValueError, match="sharded-model-cannot-be-saved-again"):
        model.export(str(tmp_path / "again"))
    model.save(tmp_path / "model.keras")
    got = keras.saving.load_model(tmp_path / "model.keras", safe_mode=False)(X)["y0"]
    np.testing.assert_allclose(got, X @ (W + 1), 1e-4, 1e-5)


def test_an_output_without_weights_is_saved_again(graphshard, tmp_path):
    out = shard(graphshard, export(tmp_path / "plain", lambda x: x @ W, {"x": X}), "2").path
    loaded = tf.saved_model.load(str(out))
    again = save_around(loaded.signatures["serving_default"], tmp_path / "again", loaded)
    assert_same({"y0": 2 * X @ W}, eagerly(again, {"x": X}))
