"""Layouts that the model states itself: constraints, DTensor's ops and XLA's shardings."""

import numpy as np
import pytest
import tensorflow as tf
from sharding import export, export_v1, floats, layouts, shard, v1, with_gradients
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.dtensor.python import gen_dtensor_ops
from tensorflow.experimental import dtensor
from tensorflow.python.compiler.xla.experimental import xla_sharding

from graphshard.devices import all_nodes

MESH = "data=2,model=2"
GRID = np.arange(4).reshape(2, 2)
X, W = floats(6, 4), floats(4, 4)


def constrain(tensor, spec):
    marked = tf.identity(tensor, name="pin")
    marked.op._set_attr("_graphshard_layout", v1.AttrValue(s=spec.encode()))
    return marked


def relayout(tensor, *axes, names=("data", "model")):
    devices = [f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in range(4)]
    mesh = dtensor.Mesh(list(names), GRID, list(range(4)), devices)
    return gen_dtensor_ops.relayout(tensor, dtensor.Layout(axes, mesh).to_string(), name="pin")


def mesh_split(tensor, mapping, **options):
    return xla_sharding.mesh_split(tensor, GRID, mapping, use_sharding_op=True, **options)


def in_function(step, x):
    return tf.function(step, autograph=False)(x)


def in_loop(step, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, step(h)), (0, x))[1]


def in_branch(step, x):
    return tf.cond(tf.shape(x)[0] > 0, lambda: step(x), lambda: x)


@pytest.fixture
def sharded(graphshard, tmp_path, capfd):
    """Shards `model(annotate, x, w)`, and holds it against the model without annotations."""

    def run(model, annotate, *flags, mesh=MESH):
        w = tf.Variable(W, name="w")
        plain = export(tmp_path / "plain", lambda x: model(tf.identity, x, w), {"x": X}, w)
        path = export(tmp_path / "model", lambda x: model(annotate, x, w), {"x": X}, w)
        result = shard(graphshard, path, mesh, *flags)
        result.original = plain
        graph = result.assert_agrees({"x": X})[1].meta.graph_def
        for node in all_nodes(graph):
            assert not node.op.startswith(("Relayout", "XlaSharding", "CopyToMesh"))
            assert "_XlaSharding" not in node.attr
        result.printed = capfd.readouterr().err
        return result

    return run


def layout_of_next(sharded, annotate, *flags, **options):
    """The layout of the tensor that is computed from the annotated one."""

    def model(annotate, x, w):
        return tf.cos(annotate(tf.tanh(x @ w)), name="next")

    printed = sharded(model, annotate, "--print", "next", *flags, **options).printed
    return printed.split("layout ")[1].split(":")[0]


@pytest.mark.parametrize(
    ("annotate", "layout"),
    [
        (lambda h: constrain(h, "model,data"), "model,data"),
        (lambda h: constrain(h, "_"), "_"),
        (lambda h: relayout(h, dtensor.UNSHARDED, "model"), "_,model"),
        (lambda h: relayout(h, dtensor.MATCH, "model"), "data,model"),
        (lambda h: gen_dtensor_ops.relayout_like(h, relayout(h, "model", "data")), "model,data"),
        (lambda h: gen_dtensor_ops.copy_to_mesh(h, "|x=1|0|0|/device:CPU:0"), "data"),
        (lambda h: mesh_split(h, [1, 0]), "model,data"),
        (lambda h: mesh_split(h, [-1, 0]), "_,data"),
        (lambda h: mesh_split(h, [-1, 1], unspecified_dims=[0]), "data,model"),
        (lambda h: xla_sharding.split(h, 1, 4), "_,data+model"),
        (lambda h: xla_sharding.split(h, 1, 2, assign_tuple_sharding=True), "data,model"),
        (lambda h: xla_sharding.tile(h, np.array([[3, 1], [0, 2]])), "data,model"),
        (lambda h: xla_sharding.assign_device(h, 1), "data"),
        (xla.sharding, "_"),
        (lambda h: in_function(lambda arg: -xla_sharding.split(arg, 0, 4), -h), "data+model"),
    ],
)
def test_a_tensor_gets_the_stated_layout(sharded, annotate, layout):
    assert layout_of_next(sharded, annotate) == layout


@pytest.mark.parametrize("place", [in_function, in_loop, in_branch])
@pytest.mark.parametrize(
    "annotate",
    [
        lambda w: constrain(w, "_,model"),
        lambda w: relayout(w, dtensor.UNSHARDED, "model"),
        lambda w: mesh_split(w, [-1, 1]),
    ],
    ids=["constrain", "dtensor", "xla"],
)
def test_a_variable_is_split_as_its_read_says_with_gradients(sharded, annotate, place):
    def model(annotate, x, w):
        def step(h):
            return tf.tanh(h @ annotate(w.value()))

        return with_gradients(lambda x: place(step, x))(x=x)

    assert sharded(model, annotate).layout_of("w") == "_,model"


def test_an_attr_on_a_handle_inside_a_loop(sharded):
    def model(annotate, x, w):
        def step(h):
            handle = annotate(tf.identity(w.handle))
            return tf.tanh(h @ tf.raw_ops.ReadVariableOp(resource=handle, dtype=w.dtype))

        return in_loop(step, x)

    result = sharded(model, lambda handle: xla_sharding.tile(handle, np.array([[0, 1]])))
    assert result.layout_of("w") == "_,model"


def test_attrs_on_tf1_variables_and_placeholders(graphshard, tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        xla_sharding.replicate(x)
        y = x
        for name, is_resource in (("old", False), ("new", True)):
            variable = v1.get_variable(name, initializer=W, use_resource=is_resource)
            xla_sharding.mesh_split(variable.op.outputs[0], GRID, [1, -1])
            y = y @ variable
        return {"x": x}, {"y": y}

    result = shard(graphshard, export_v1(tmp_path / "model", build), MESH)
    result.assert_agrees({"x": X})
    assert (result.layout_of("old"), result.layout_of("new")) == ("model", "model")
    assert result.exchanges(axis="data") == 0


@pytest.mark.parametrize("rule", ["pin:0=data+model", "Tanh:0=data+model"])
def test_the_user_overrides_a_tensor(sharded, rule):
    assert layout_of_next(sharded, lambda h: constrain(h, "_,tp"), *layouts(rule)) == "data+model"


def test_the_search_keeps_what_the_model_states(sharded):
    result = sharded(
        lambda annotate, x, w: x @ annotate(w.value()), lambda w: constrain(w, "model"), "--auto"
    )
    assert result.layout_of("w") == "model"


def test_the_user_overrides_a_variable_and_an_input(sharded):
    def model(annotate, x, w):
        return annotate(x) @ annotate(w.value())

    result = sharded(model, lambda h: constrain(h, "_,model"), *layouts("w=_", "x=_"))
    assert (result.layout_of("w"), result.exchanges()) == ("_", 0)


@pytest.mark.parametrize(
    ("annotate", "words"),
    [
        (lambda h: relayout(h, "x", "y", names="xy"), "'pin' is not used: the mesh"),
        (lambda h: xla_sharding.split(h, 1, 3), "'Tanh' is not used: the axes of the mesh"),
    ],
)
def test_a_foreign_layout_that_does_not_suit_gets_a_note(sharded, annotate, words):
    notes = sharded(lambda annotate, x, w: annotate(tf.tanh(x)), annotate).summary["notes"]
    assert any(words in note for note in notes), notes


@pytest.mark.parametrize(
    ("spec", "words"), [("_,tp", "names the axis 'tp'"), ("_,_,model", "splits dimension 2")]
)
def test_a_bad_constraint_is_an_error(graphshard, tmp_path, spec, words):
    model = export(tmp_path / "model", lambda x: constrain(tf.tanh(x), spec), {"x": X})
    error = graphshard("shard", model, "-o", tmp_path / "out", "--mesh", MESH, status=1).stderr
    assert "node 'pin'" in error
    assert words in error
