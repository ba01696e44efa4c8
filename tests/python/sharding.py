"""Shards a model, and holds it against the original, both run by stock TensorFlow."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype("f4")


def ints(below, *shape):
    return rng.integers(0, below, shape).astype("i4")


def layouts(*rules):
    return [word for rule in rules for word in ("--layout", rule)]


def export(path, function, specs, held=(), options=None):
    """Saves `function(**inputs)`. A spec is a TensorSpec or an example; `held` is what it uses."""
    module = tf.Module()
    module.held = held

    def signature(**inputs):
        return {f"y{i}": y for i, y in enumerate(tf.nest.flatten(function(**inputs)))}

    specs = {key: tf.TensorSpec(x.shape, x.dtype, key) for key, x in specs.items()}
    traced = tf.function(signature, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(module, str(path), traced, options)
    return path


def with_gradients(function):
    def run(**inputs):
        watched = [x for x in inputs.values() if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            y = function(**inputs)
            loss = tf.reduce_sum(tf.sin(y))
        return y, [tf.convert_to_tensor(g) for g in tape.gradient(loss, watched)]

    return run


def tensors_of(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def new_session(devices=8):
    config = v1.ConfigProto(device_count={"CPU": devices}, operation_timeout_in_ms=60_000)
    return v1.Session(graph=tf.Graph(), config=config)


class Loaded:
    """A SavedModel in a Session, with soft placement off."""

    def __init__(self, path):
        self.session = new_session()
        with self.session.graph.as_default():
            self.meta = v1.saved_model.load(self.session, ["serve"], str(path))

    def __call__(self, signature="serving_default", /, **inputs):
        ends = self.meta.signature_def[signature]
        return self.session.run(
            {key: tensor.name for key, tensor in ends.outputs.items()},
            {ends.inputs[key].name: x for key, x in inputs.items()},
        )

    def save(self, prefix):
        """Writes a checkpoint, and returns what is in it."""
        saver = self.meta.saver_def
        self.session.run(saver.save_tensor_name, {saver.filename_tensor_name: str(prefix)})
        return tensors_of(prefix)

    def restore(self, prefix):
        saver = self.meta.saver_def
        self.session.run(saver.restore_op_name, {saver.filename_tensor_name: str(prefix)})


def assert_same(want, got):
    assert want.keys() == got.keys()
    for key in want:
        expected, actual = np.asarray(want[key]), np.asarray(got[key])
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), key
        if expected.dtype.kind == "f":
            tolerance = 2e-4 if expected.itemsize > 2 else 2e-2
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=key)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=key)


@dataclasses.dataclass
class Sharded:
    original: Path
    path: Path
    summary: dict
    for_gpus: Callable | None = None  # Shards the model in the same way for GPUs.

    def exchanges(self, kind=None, axis=None):
        return sum(
            group["count"]
            for group in self.summary["exchanges"]
            if kind in (None, group["kind"]) and (axis is None or axis in group["axes"])
        )

    def layout_of(self, variable):
        return next(v["layout"] for v in self.summary["variables"] if v["name"] == variable)

    def whole_ops(self):
        return [op["op"] for op in self.summary["whole_ops"]]

    def assert_agrees(self, *calls):
        """Makes the calls in order, under both loaders and on GPUs. Returns the CPU Sessions."""
        original, sharded = Loaded(self.original), Loaded(self.path)
        eager = tf.saved_model.load(str(self.path)).signatures["serving_default"]
        on_gpus = self.loaded_on_gpus()
        for inputs in calls:
            want = original(**inputs)
            assert_same(want, sharded(**inputs))
            got = eager(**{key: tf.constant(x) for key, x in inputs.items()})
            assert_same(want, {key: y.numpy() for key, y in got.items()})
            if on_gpus:
                assert_same(want, on_gpus(**inputs))
        return original, sharded

    def loaded_on_gpus(self):
        """None if the plan cannot be simulated."""
        import gpus  # It imports this module.

        if not self.for_gpus or not gpus.can_simulate() or gpus.is_compiled(self.path):
            return None
        return gpus.LoadedOnGpus(self.for_gpus().path, len(self.summary["devices"]))


def shard(graphshard, model, mesh, *flags, name="sharded"):
    out = Path(model).parent / name
    done = graphshard("shard", model, "-o", out, "--mesh", mesh, "--json", *flags)

    def for_gpus():
        for_them = [*flags, "--devices", "gpu", "--force"]
        return shard(graphshard, model, mesh, *for_them, name=f"{name}_for_gpus")

    # Those that name devices, or files that a second run would replace.
    own = ("--devices", "--cluster", "--save-layouts", "--report", "--dump-dir")
    is_single = any(str(flag).startswith(own) for flag in flags)
    return Sharded(model, out, json.loads(done.stdout), None if is_single else for_gpus)


def estimate(graphshard, model, mesh, *flags, hardware="cpu"):
    arguments = ["--mesh", mesh, "--dry-run", "--json", "--hardware", hardware, *flags]
    return json.loads(graphshard("shard", model, *arguments).stdout)["estimates"][0]


@contextlib.contextmanager
def new_graph(v2_flow=True):
    (v1.enable_control_flow_v2 if v2_flow else v1.disable_control_flow_v2)()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


def export_v1(path, build):
    """`build()` makes a TF1 graph, and returns its inputs and outputs by key."""
    with new_graph(v2_flow=False), v1.Session() as session:
        inputs, outputs = build()
        session.run(v1.global_variables_initializer())
        signature = v1.saved_model.predict_signature_def(inputs, outputs)
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {"serving_default": signature},
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
    return path
