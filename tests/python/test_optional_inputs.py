"""An input that the graph can compute may be left out, and a train op names no inputs at all."""

import pytest
import tensorflow as tf
from loaders import call_signature, eagerly
from sharding import Loaded, assert_same, floats, new_graph, new_session, v1
from tensorflow.python.saved_model import builder_impl, loader_impl
from tf1_files import FORMS, placeholder, signature_of, variable, write

X, W = floats(8, 6), floats(6, 6)


def optional(value, shape=(None, 6)):
    return v1.placeholder_with_default(value, shape)


def assert_agrees(graphshard, folder, form, build, *calls):
    model = write(folder, form, build, *calls)
    loaded = Loaded(model.shard(graphshard, "--shard-weights"))
    for inputs, want in zip(calls, model.results, strict=True):
        assert_same(want, loaded(**inputs))
    return model


@pytest.mark.parametrize("form", FORMS)
def test_defaults_from_inputs_variables_and_other_defaults(graphshard, tmp_path, form):
    def build():
        x = placeholder()
        mask = optional(tf.ones_like(x))
        shift = optional(mask @ variable(W.T, "only_for_default"))
        one = optional(1.0, [])
        other, plain = optional(one, []), tf.abs(x)
        y = (x * mask + shift) @ variable(W, "w") * (one + 2 * other) + plain
        return {"x": x, "mask": mask, "shift": shift, "one": one, "other": other, "plain": plain}, {
            "y": y
        }

    given = {"mask": X + 1, "shift": X * 2, "one": 3.0, "other": 5.0, "plain": X - 1}
    calls = [{"x": X, **given}, {"x": X[:5]}, *({"x": X, key: x} for key, x in given.items())]
    model = assert_agrees(graphshard, tmp_path, form, build, *calls)
    assert_same(model.results[0], eagerly(tmp_path / "out", calls[0]))


def test_a_default_reads_a_variable_before_the_step_writes_it(graphshard, tmp_path):
    def build():
        x, step = placeholder(), v1.Variable(1.0, name="step", use_resource=True)
        slow = tf.reduce_mean(tf.eye(300) @ tf.eye(300))
        with tf.control_dependencies([slow]):
            rate = optional(step.read_value() * 2, [])
        y = x * rate
        with tf.control_dependencies([y]), tf.control_dependencies([step.assign_add(1.0)]):
            return {"x": x, "rate": rate}, {"y": tf.identity(y)}

    calls = [{"x": X}] * 10 + [{"x": X, "rate": 0.5}, {"x": X}]
    assert_agrees(graphshard, tmp_path, "saved_model", build, *calls)


def test_defaults_from_one_iterator_take_one_element(graphshard, tmp_path):
    def build():
        pairs = v1.data.Dataset.from_tensor_slices((X, X * 2)).batch(2)
        a, b = map(optional, v1.data.make_one_shot_iterator(pairs).get_next())
        return {"a": a, "b": b}, {"y": a @ variable(W, "w") + b}

    calls = {}, {"a": X, "b": X}, {}, {"a": X[:2]}
    assert_agrees(graphshard, tmp_path, "meta", build, *calls)


def test_an_input_whose_default_lacks_a_placeholder_must_be_given(graphshard, tmp_path):
    def build():
        x = optional(placeholder("unnamed") * 2)
        return {"x": x}, {"y": x @ variable(W, "w")}

    assert_agrees(graphshard, tmp_path, "saved_model", build, {"x": X})
    with pytest.raises(tf.errors.InvalidArgumentError, match="must feed a value"):
        Loaded(tmp_path / "out")()


def save_trainer(path, in_collection):
    with new_graph(v2_flow=False), v1.Session() as session:
        x, labels = placeholder(), placeholder("labels")
        y = tf.tanh(x @ variable(W, "w"))
        step = v1.train.MomentumOptimizer(0.01, 0.9).minimize(tf.reduce_sum((y - labels) ** 2))
        session.run(v1.global_variables_initializer())
        if in_collection:
            v1.add_to_collection("saved_model_train_op", step)
        builder = builder_impl._SavedModelBuilder(str(path))
        signatures = {"serving_default": signature_of({"x": x}, {"y": y})}
        train_op = None if in_collection else step
        builder.add_meta_graph_and_variables(session, ["train"], signatures, train_op=train_op)
        builder.save()
    return path


@pytest.mark.parametrize("in_collection", [False, True])
def test_the_train_op_is_kept(graphshard, tmp_path, in_collection):
    model, results = save_trainer(tmp_path / "model", in_collection), []
    graphshard("shard", model, "-o", tmp_path / "out", "--mesh", 4, "--shard-update")
    for path in (model, tmp_path / "out"):
        with new_session() as session:
            meta = v1.saved_model.load(session, ["train"], str(path))
            for _ in range(3):
                session.run(loader_impl.get_train_op(meta), {"x:0": X, "labels:0": X / 2})
            results.append(call_signature(session, meta, {"x": X}))
    assert_same(*results)
    if in_collection:
        assert_same(eagerly(model, {"x": X}), eagerly(tmp_path / "out", {"x": X}))


def test_choosing_a_signature_that_does_not_feed_it_drops_the_train_op(graphshard, tmp_path):
    model = save_trainer(tmp_path / "model", in_collection=False)
    graphshard(
        "shard", model, "-o", tmp_path / "out", "--mesh", 4, "--signature", "serving_default"
    )
    assert_same({"y": tf.tanh(X @ W).numpy()}, eagerly(tmp_path / "out", {"x": X}))
