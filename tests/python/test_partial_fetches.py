"""Fetching some of a signature's outputs brings exactly the side effects that it did before."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from sharding import Loaded, assert_same, floats, new_graph, shard, v1

X = np.abs(floats(8, 2))


def export_signatures(path, build, v2_flow=False):
    """`build(x)` returns each signature's outputs, by key."""
    with new_graph(v2_flow), v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        signatures = {
            key: v1.saved_model.predict_signature_def({"x": x}, outputs)
            for key, outputs in build(x).items()
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return path


def export_outputs(path, build, v2_flow=False):
    return export_signatures(path, lambda x: {"serving_default": build(x)}, v2_flow)


def fetch(loaded, keys):
    ends = loaded.meta.signature_def["serving_default"]
    wanted = {key: ends.outputs[key].name for key in keys}
    return loaded.session.run(wanted, {ends.inputs["x"].name: X})


def assert_fetches_agree(graphshard, model, fetches):
    original, sharded = Loaded(model), Loaded(shard(graphshard, model, 4).path)
    for keys in [*fetches, *fetches]:
        assert_same(fetch(original, keys), fetch(sharded, keys))


def counter(name, resource=True):
    return v1.get_variable(name, initializer=1.0, use_resource=resource)


def after(effect, value):
    with tf.control_dependencies([effect]):
        return tf.identity(value)


def loss_and_update(x, w):
    loss = tf.reduce_sum(x) * w
    with tf.control_dependencies([loss]):
        return loss, tf.identity(v1.assign_sub(w, 0.25))


def in_a_conditional(x, w):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: loss_and_update(x, w), lambda: (0.0, 0.0))


def in_nested_conditionals(x, w):
    return tf.cond(tf.reduce_max(x) > 0, lambda: in_a_conditional(x, w), lambda: (1.0, 1.0))


def before_a_conditional(x, w):
    loss, update = loss_and_update(x, w)
    return tf.cond(tf.reduce_sum(x) > 0, lambda: (loss + 1, update + 1), lambda: (0.0, 0.0))


def before_a_loop(x, w):
    start = 0, *loss_and_update(x, w)
    return tf.while_loop(lambda i, *_: i < 3, lambda i, a, b: (i + 1, a + 1, b * 2), start)[1:]


def in_a_loop(x, w):
    def body(i, sums, done):
        with tf.control_dependencies([done]):
            update = v1.assign_sub(w, tf.reduce_mean(x))
        return i + 1, sums + tf.reduce_sum(x), after(update, done + 1)

    return tf.while_loop(lambda i, *_: i < 3, body, (0, 0.0, 0.0), parallel_iterations=1)[1:]


def in_a_loop_in_a_conditional(x, w):
    return tf.cond(tf.reduce_sum(x) > 0, lambda: tuple(in_a_loop(x, w)), lambda: (0.0, 0.0))


FLOWS = [
    in_a_conditional,
    in_nested_conditionals,
    before_a_conditional,
    before_a_loop,
    in_a_loop,
    in_a_loop_in_a_conditional,
]


@pytest.mark.parametrize("form", ["references", "resources", "tf2_flow"])
@pytest.mark.parametrize("flow", FLOWS)
def test_the_loss_alone_does_not_train(graphshard, tmp_path, flow, form):
    def build(x):
        w = counter("w", form != "references")
        loss, train = flow(x, w)
        return {"loss": loss, "train": train, "w": w + 0}

    model = export_outputs(tmp_path / "m", build, form == "tf2_flow")
    fetches = [["loss"], ["w"], ["train"], ["w"], ["loss", "train"], ["w"]]
    assert_fetches_agree(graphshard, model, fetches)


@pytest.mark.parametrize("flow", [in_a_conditional, in_a_loop])
def test_an_update_that_no_output_needs_never_runs(graphshard, tmp_path, flow):
    def build(x):
        w = counter("w")
        return {"loss": flow(x, w)[0] + w}

    assert_fetches_agree(graphshard, export_outputs(tmp_path / "m", build, True), [["loss"]])


def test_a_seeded_draw_in_a_loop_moves_on_only_when_it_is_fetched(graphshard, tmp_path):
    def build(x):
        def body(i, plain, noisy):
            return i + 1, plain + x, noisy + tf.random.normal(tf.shape(noisy), seed=1)

        _, plain, noisy = tf.while_loop(lambda i, *_: i < 2, body, (0, x, x), parallel_iterations=1)
        return {"plain": plain, "noisy": noisy}

    assert_fetches_agree(graphshard, export_outputs(tmp_path / "m", build), [["plain"], ["noisy"]])


def test_a_loop_whose_parts_share_a_variable_is_refused(graphshard, tmp_path):
    def build(x):
        w = counter("w")
        ends = tf.while_loop(
            lambda i, *_: i < 3, lambda i, *_: (i + 1, *loss_and_update(x, w)), (0, 0.0, 0.0)
        )
        return {"loss": ends[1], "train": ends[2]}

    model = export_outputs(tmp_path / "m", build)
    done = graphshard("shard", model, "-o", tmp_path / "out", "--mesh", 4, status=1)
    assert "only some outputs need all side effects of the loop" in done.stderr
    assert not (tmp_path / "out").exists()


def test_each_of_many_outputs_brings_only_its_own_effects(graphshard, tmp_path):
    def build(x):
        counts = [counter(f"c{i}") for i in range(36)]
        values = {f"m{i:02}_value": c + 0 for i, c in enumerate(counts)}
        return values | {
            f"m{i:02}_update": tf.identity(c.assign_add(tf.reduce_sum(x)))
            for i, c in enumerate(counts)
        }

    values = [f"m{i:02}_value" for i in range(36)]
    fetches = [["m35_value"], ["m33_update"], values, ["m01_update", "m34_update"], values]
    assert_fetches_agree(graphshard, export_outputs(tmp_path / "m", build), fetches)


def test_unordered_writes_for_two_outputs_leave_the_copies_equal(graphshard, tmp_path):
    def build(x):
        w = counter("w")
        return {
            "a": after(w.assign(0.5), 0.0),
            "b": after(w.assign_add(1.0), 0.0),
            "copies": w + tf.zeros_like(x),
        }

    loaded = Loaded(shard(graphshard, export_outputs(tmp_path / "m", build), 4).path)
    for _ in range(200):
        assert len(np.unique(fetch(loaded, ["a", "b", "copies"])["copies"])) == 1


def test_a_write_stays_behind_a_failing_op_that_only_another_output_uses(graphshard, tmp_path):
    def build(x):
        w = counter("w")
        found = tf.gather([1.0], tf.cast(x + 1, tf.int32))
        with tf.control_dependencies([found]):
            update = after(w.assign_add(1.0), 0.0)
        return {"found": found, "update": update, "w": w + 0}

    loaded = Loaded(shard(graphshard, export_outputs(tmp_path / "m", build), 4).path)
    for _ in range(20):
        with pytest.raises(tf.errors.InvalidArgumentError):
            fetch(loaded, ["found", "update"])
    assert fetch(loaded, ["w"]) == {"w": 1}


def test_an_input_that_a_fetch_does_not_need_may_be_left_out(graphshard, tmp_path):
    with new_graph(), v1.Session() as session:
        x, labels = (v1.placeholder(tf.float32, [None, 2], name) for name in ("x", "labels"))
        outputs = {"y": tf.tanh(x), "errors": tf.tanh(x) - labels}
        v1.saved_model.simple_save(session, str(tmp_path / "m"), {"x": x, "t": labels}, outputs)
    assert_fetches_agree(graphshard, tmp_path / "m", [["y"]])


def drawn_in_a_loop(draw):
    return lambda x: tf.while_loop(
        lambda i, _: i < 2, lambda i, y: (i + 1, y + draw(y)), (0, x), parallel_iterations=1
    )[1]


def uniform(x):
    return tf.random.uniform(tf.shape(x), seed=1)


def shuffled(x):
    return tf.random.shuffle(x, seed=1)


def two_signatures(draw):
    def build(x):
        y = draw(x)
        return {"a": {"y": y + 1}, "b": {"y": y * 2}}

    return build


@pytest.mark.parametrize("draw", [uniform, shuffled, drawn_in_a_loop(uniform)])
def test_signatures_share_a_seeded_stream_as_each_loader_has_it(graphshard, tmp_path, draw):
    model = export_signatures(tmp_path / "m", two_signatures(draw))
    paths = model, shard(graphshard, model, 4).path
    sessions = [Loaded(path) for path in paths]
    eager = [tf.saved_model.load(str(path)) for path in paths]
    for key in itertools.islice(itertools.cycle("aab"), 6):
        assert_same(*(loaded(key, x=X) for loaded in sessions))
        assert_same(*(loaded.signatures[key](x=tf.constant(X)) for loaded in eager))


def test_signatures_share_the_stream_of_an_op_in_a_tf1_conditional(graphshard, tmp_path):
    def build(x):
        w = counter("w")

        def drawn():
            return x + 1, after(w.assign_add(1.0), x + uniform(x))

        plain, noisy = tf.cond(tf.reduce_sum(x) > 0, drawn, lambda: (x, x))
        return {"a": {"plain": plain, "y": noisy}, "b": {"y": noisy}, "c": {"a": noisy, "b": plain}}

    model = export_signatures(tmp_path / "m", build)
    sessions = [Loaded(path) for path in (model, shard(graphshard, model, 4).path)]
    for key in "abcb":
        assert_same(*(loaded(key, x=X) for loaded in sessions))


@pytest.mark.parametrize("v2_flow", [False, True])
@pytest.mark.parametrize("place", ["top", "branch", "constant_branch"])
def test_a_draw_that_a_signature_only_waits_for_moves_on(graphshard, tmp_path, place, v2_flow):
    def build(x):
        if place == "top":
            y = x + uniform(x)
        else:
            taken = tf.reduce_sum(x) > 0 if place == "branch" else tf.constant(True)
            y = tf.cond(taken, lambda: x + uniform(x), lambda: x + 1)
        with tf.control_dependencies([y]):
            return {"waits": {"y": x * 2}, "uses": {"y": y + 1}}

    model = export_signatures(tmp_path / "m", build, v2_flow)
    sessions = [Loaded(path) for path in (model, shard(graphshard, model, 4).path)]
    for key in ("waits", "uses"):
        assert_same(*(loaded(key, x=X) for loaded in sessions))


def test_a_draw_that_one_fetch_uses_and_another_waits_for_moves_on(graphshard, tmp_path):
    def build(x):
        y = tf.cond(tf.reduce_sum(x * x) > 0, lambda: x + uniform(x), lambda: x + 1)
        apart = x * 3
        with tf.control_dependencies([y]):
            return {"serving_default": {"waits": x * 2, "uses": y + 1, "apart": apart}}

    def second_draw(path):
        with v1.Session(
            graph=tf.Graph(), config=v1.ConfigProto(device_count={"CPU": 4})
        ) as session:
            signature = v1.saved_model.load(session, ["serve"], str(path)).signature_def
            inputs, outputs = (
                signature["serving_default"].inputs,
                signature["serving_default"].outputs,
            )
            feeds = {inputs["x"].name: X}
            return [session.run(outputs[key].name, feeds) for key in ("waits", "uses")][1]

    model = export_signatures(tmp_path / "m", build, v2_flow=False)
    np.testing.assert_allclose(second_draw(shard(graphshard, model, 4).path), second_draw(model))


def test_a_stream_that_signatures_cannot_share_is_refused(graphshard, tmp_path):
    model = export_signatures(tmp_path / "m", two_signatures(drawn_in_a_loop(shuffled)))
    done = graphshard("shard", model, "-o", tmp_path / "out", "--mesh", 4, status=1)
    assert "keep one of them with --signature" in done.stderr
    graphshard("shard", model, "-o", tmp_path / "out", "--mesh", 4, "--signature", "a")
