"""What a model compiles with XLA gives XLA's results when it is sharded, and is still split."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from sharding import (
    Loaded,
    assert_same,
    export,
    floats,
    ints,
    layouts,
    new_graph,
    new_session,
    shard,
    with_gradients,
)
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.core.protobuf import saved_model_pb2

X, W, IMAGE = floats(5, 6), floats(6, 6) * 0.4, floats(5, 4, 6, 6)
BATCH = {"x": tf.TensorSpec([None, 6])}
# Uneven shards, and an empty one.
CALLS = ({"x": X}, {"x": X[:1]})
OUT_OF_RANGE = np.int32([-3, 0, 5, 9, 2])


def compiled(function):
    inner = tf.function(function, jit_compile=True, autograph=False)
    return lambda *args, **inputs: inner(*args, **inputs)


def library(path):
    saved = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0].graph_def.library.function


def compiled_functions(path):
    return [function for function in library(path) if function.attr["_XlaMustCompile"].b]


def compiled_ops(path):
    return {node.op for function in compiled_functions(path) for node in function.node_def}


def seed_from(x):
    return tf.cast(x[0, :2] * 100, tf.int32)


def random_numbers(x):
    seed, shape = seed_from(x), tf.shape(x)
    return [
        tf.nn.experimental.stateless_dropout(x, 0.5, seed),
        x + tf.random.stateless_normal(shape, seed),
        x + tf.random.stateless_uniform(shape, seed, alg="threefry"),
        x + tf.random.stateless_truncated_normal(shape, seed),
        tf.random.stateless_uniform(shape, seed, 0, 100, tf.int32),
        tf.random.stateless_categorical(x, 3, seed),
    ]


def ignored_checks(x):
    with tf.control_dependencies([tf.debugging.assert_positive(x)]):
        return tf.debugging.check_numerics(tf.math.log(x), "not ignored") @ W


def ties_and_nans(x):
    rough = tf.where(x > 1, np.nan, tf.round(x))
    return tf.argmax(rough, 0), tf.argmin(rough, 1), *tf.math.top_k(tf.transpose(tf.round(x)), 1)


def data_dependent_sizes(x):
    kept = tf.boolean_mask(x, x[:, 0] > 0)
    return kept @ W, tf.unique(tf.cast(x[:, 1], tf.int32))[0], tf.where(x > 0)


def xla_only_ops(x):
    numbers = xla_data_pb2.DotDimensionNumbers(
        lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[0]
    )
    y = xla.einsum(xla.dot_general(x, W, numbers), W, "ij,jk->ik")
    return (
        *tf.math.approx_max_k(y, 2),
        xla.sort(y),
        xla.reduce_precision(x, 5, 3),
        xla.dynamic_slice(y, [7, 7], [1, 2]),
    )


def xla_ops_without_a_rule(x):
    add = tf.function(lambda a, b: a + b).get_concrete_function(0.0 * x[0, 0], 0.0 * x[0, 0])
    y = x @ W
    windows = xla.reduce_window(y, 0.0, add, [1, 2], padding=[[0, 0], [0, 1]])
    bits = xla.rng_bit_generator(2, tf.constant([1, 2], tf.uint64), [2, 3], tf.uint32)[1]
    return xla.pad(y, 0.0, [0, 1], [1, 0], [0, 1]), xla.reduce(y, 0.0, [0], add), windows, bits


def recurrence(x):
    # The last two iterations read and write past the end.
    def step(t, state, states):
        state = tf.tanh(state @ W + x[:, t + 3, None])
        return t + 1, state, states.write(t, state)

    start = (0, x, tf.TensorArray(tf.float32, 3))
    return tf.while_loop(lambda t, *_: t < 5, step, start)[2].stack()


def differentiated_control_flow(x):
    def run(x):
        y = tf.scan(lambda state, w: tf.tanh(state @ w), np.stack([W, W.T]), x)[-1]
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(y @ W), lambda: y * y)

    return with_gradients(run)(x=x)


FUNCTIONS = {
    "saturating_cast": lambda x: tf.cast(x @ W * 300, tf.uint8),
    "nested": lambda x: compiled(tf.function(lambda y: tf.cast(y * 300, tf.int8)))(x @ W),
    "random_numbers": random_numbers,
    "ignored_checks": ignored_checks,
    "ties_and_nans": ties_and_nans,
    "data_dependent_sizes": data_dependent_sizes,
    "xla_only_ops": xla_only_ops,
    "xla_ops_without_a_rule": xla_ops_without_a_rule,
    "top_k_of_an_operand": lambda x: tf.math.approx_min_k(x, 2),
    "recurrence": recurrence,
    "differentiated_control_flow": differentiated_control_flow,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_compiled_function_gives_xlas_results(name, graphshard, tmp_path):
    model = export(tmp_path / "model", compiled(FUNCTIONS[name]), BATCH)
    sharded = shard(graphshard, model, "2")
    sharded.assert_agrees(*CALLS)
    assert compiled_ops(sharded.path)
    assert not {"MatMul", "XlaDotV2", "XlaEinsum", "ApproxTopK"} & set(sharded.whole_ops())


@pytest.mark.parametrize("name", ["recurrence", "ties_and_nans", "xla_only_ops"])
def test_and_so_it_does_when_its_columns_are_split(name, graphshard, tmp_path):
    model = export(tmp_path / "model", compiled(FUNCTIONS[name]), {"x": X})
    sharded = shard(graphshard, model, "model=2", *layouts("x=_,model"))
    sharded.assert_agrees({"x": X})
    assert sharded.exchanges() > 0


def test_what_stands_between_compiled_functions_is_not_compiled(graphshard, tmp_path):
    product = compiled(lambda x: tf.tanh(x @ W))

    def layers(x):
        for _ in range(3):
            x = product(x + tf.random.stateless_uniform([6], seed_from(W * tf.sign(x[0, 0]))))
        return x

    sharded = shard(graphshard, export(tmp_path / "model", layers, BATCH), "2")
    sharded.assert_agrees(*CALLS)
    assert "StatelessRandomUniformV2" not in compiled_ops(sharded.path)
    assert len(compiled_functions(sharded.path)) == 1


def test_a_compiled_function_in_a_loop(graphshard, tmp_path):
    step = compiled(lambda x: tf.cast(tf.cast(x * 100, tf.int8), tf.float32) / 32)
    loop = lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, step(y)), (0, x))[1]  # noqa: E731
    shard(graphshard, export(tmp_path / "model", loop, BATCH), "2").assert_agrees(*CALLS)


def test_constant_seeds_give_the_originals_numbers_under_each_loader(graphshard, tmp_path):
    """TensorFlow folds some of these with its own kernels, and a Session more than eager mode."""
    draw = functools.partial(tf.random.stateless_normal, [6])
    like = compiled(lambda x: x + tf.random.stateless_uniform(tf.shape(x), [1, 2]))
    noisy = compiled(lambda x, seed: x + draw(seed))

    def in_loop(x):
        seed = tf.constant([7, 8])
        return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + draw(seed)), (0, x))[1]

    def draws(x):
        folded = compiled(draw)(tf.constant([5, 6]))
        passed = noisy(x, tf.constant([3, 4]))
        return noisy(x, (1, 2)), passed, x + folded, compiled(in_loop)(x), like(x)

    model = export(tmp_path / "model", draws, BATCH)
    sharded = shard(graphshard, model, "2")
    assert_same(Loaded(model)(x=X), Loaded(sharded.path)(x=X))
    loaded = [tf.saved_model.load(str(path)) for path in (model, sharded.path)]
    assert_same(*(each.signatures["serving_default"](x=tf.constant(X)) for each in loaded))


@pytest.mark.parametrize("tensor", ["sizes:0", "seed:0", "*GetKeyCounter:1"])
def test_a_layout_on_an_operand_leaves_a_draw_foldable(tensor, graphshard, tmp_path):
    def draws(x):
        sizes, seed = tf.constant([5, 6], name="sizes"), tf.constant([5, -7], tf.int64, name="seed")
        # XLA has no kernel for the first, and would give other numbers for the second.
        first = tf.raw_ops.StatelessRandomNormal(shape=sizes, seed=seed)
        return x + first, x + tf.random.stateless_normal(sizes, seed)

    model = export(tmp_path / "model", compiled(draws), {"x": X})
    sharded = shard(graphshard, model, "a=2", *layouts(f"{tensor}=a"))
    assert_same(Loaded(model)(x=X), Loaded(sharded.path)(x=X))


def test_a_draw_from_a_constant_argument_gives_xlas_numbers(graphshard, tmp_path):
    def draw(x, logits):
        return x[:, :3] + tf.cast(tf.random.stateless_categorical(logits, 3, [1, 2]), x.dtype)

    inner, logits = compiled(draw), floats(len(X), 9)
    model = export(tmp_path / "model", lambda x: inner(x, tf.constant(logits)), {"x": X})
    assert_same(Loaded(model)(x=X), Loaded(shard(graphshard, model, "2").path)(x=X))


@pytest.mark.parametrize("layout", ["a", "_,a", "_,_,a"])
def test_grouped_and_channels_first_convolutions_and_their_gradients(layout, graphshard, tmp_path):
    def convolve(x, w):
        y = tf.nn.conv2d(x, w, 1, "SAME", "NCHW")
        return tf.nn.max_pool2d(y, 2, 2, "VALID", "NCHW")

    inputs = {"x": IMAGE, "w": floats(3, 3, 2, 4)}
    model = export(tmp_path / "model", compiled(with_gradients(convolve)), inputs)
    sharded = shard(graphshard, model, "a=2", *layouts(f"x={layout}"))
    sharded.assert_agrees(inputs)
    assert not sharded.whole_ops()


@pytest.mark.parametrize("rows", ["a", "_"])
def test_indices_that_are_out_of_range(rows, graphshard, tmp_path):
    table = tf.Variable(W, name="table")

    def index(x, i):
        pairs = tf.stack([i, i], 1)
        table.scatter_add(tf.IndexedSlices(x, i))
        table.scatter_nd_update(pairs, x[:, 0])
        logits = tf.transpose(table[:, :5])
        return (
            table.sparse_read(i),
            tf.gather(table * 2, i),
            tf.gather_nd(table * 2, pairs),
            tf.tensor_scatter_nd_add(table, i[:, None], x),
            table + tf.scatter_nd(i[:, None], x, [6, 6]),
            table + tf.math.unsorted_segment_sum(x, i, 6),
            *tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=i),
        )

    inputs = {"x": X, "i": OUT_OF_RANGE}
    model = export(tmp_path / "model", compiled(index), inputs, table)
    sharded = shard(graphshard, model, "a=2", *layouts(f"table={rows}"))
    sharded.assert_agrees(inputs, inputs)


@pytest.mark.parametrize("algorithm", ["philox", "threefry"])
def test_a_generator(algorithm, graphshard, tmp_path):
    generator = tf.random.Generator.from_seed(3, alg=algorithm)
    noisy = compiled(lambda x: x @ W + generator.normal(tf.shape(x)))
    model = export(tmp_path / "model", noisy, BATCH, generator)
    shard(graphshard, model, "2").assert_agrees({"x": X}, {"x": X})


@pytest.fixture(scope="module")
def training_step(tmp_path_factory):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu", name="up"), keras.layers.Dropout(0.3, seed=1)]
    net = keras.Sequential([keras.Input([6]), *layers, keras.layers.Dense(4, name="down")])
    optimizer = keras.optimizers.Adam(0.01)
    optimizer.build(net.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            logits = net(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        optimizer.apply(tape.gradient(loss, net.trainable_variables))
        return loss, logits

    specs = BATCH | {"y": tf.TensorSpec([None], tf.int32)}
    held = [variable.value for variable in net.variables + optimizer.variables]
    return export(tmp_path_factory.mktemp("training") / "model", compiled(step), specs, held)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--shard-update"],
        ["--shard-weights"],
        ["--xla"],
        ["--auto"],
        layouts("*up/kernel=_,data", "*down/kernel=data"),
    ],
    ids=lambda flags: "".join(flags[:1]),
)
def test_a_compiled_training_step(flags, training_step, graphshard):
    sharded = shard(graphshard, training_step, "data=2", *flags, name="out" + "".join(flags[:1]))
    batch = {"x": X, "y": ints(4, 5)}
    sharded.assert_agrees(batch, batch, batch)
    assert "MatMul" in compiled_ops(sharded.path)
    assert "MatMul" not in sharded.whole_ops()


def test_a_stablehlo_module(graphshard, tmp_path):
    text = """module { func.func public @main(%x: tensor<5x6xf32>) -> tensor<5x6xf32> {
        %y = stablehlo.sine %x : tensor<5x6xf32>
        return %y : tensor<5x6xf32> } }"""
    module = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_minimum_version())
    ends = {"Tout": [tf.float32], "Sout": [X.shape], "platforms": ["CPU"]}

    def call(x):
        return xla.call_module([x @ W], version=9, module=module, **ends)[0] @ W

    model = export(tmp_path / "model", compiled(call), {"x": X})
    sharded = shard(graphshard, model, "2")
    sharded.assert_agrees({"x": X})
    assert sharded.whole_ops() == ["XlaCallModule"]


def test_each_shard_draws_its_own_rows_of_a_dropout_mask(graphshard, tmp_path):
    drop = compiled(lambda x, seed: tf.nn.experimental.stateless_dropout(x, 0.5, seed))
    inputs = {"x": X, "seed": np.int32([1, 2])}
    model = export(tmp_path / "model", drop, inputs)
    sharded = shard(graphshard, model, "a=3", *layouts("x=a"))
    sharded.assert_agrees(inputs)
    # The partitioner moves the counter on as an int64.
    assert {"Bitcast", "StatelessRandomUniformV2"} <= compiled_ops(sharded.path)


def test_a_jit_scope(graphshard, tmp_path):
    def scoped(x):
        with tf.xla.experimental.jit_scope():
            noise = tf.random.stateless_normal(tf.shape(x), seed_from(x))
            return tf.cast(x @ W * 300, tf.uint8), x + noise

    shard(graphshard, export(tmp_path / "model", scoped, BATCH), "2").assert_agrees({"x": X})


def test_the_python_function():
    import graphshard

    cast = tf.function(lambda x: tf.cast(x * 300, tf.uint8), jit_compile=True)
    sharded = graphshard.shard(cast, tf.TensorSpec(X.shape), mesh=2)
    np.testing.assert_array_equal(sharded(X), cast(X))


def test_lower_leaves_a_compiled_call_outside_a_cluster(graphshard, tmp_path):
    cast = compiled(lambda x: tf.cast(x * 300, tf.uint8))
    with new_graph() as graph:
        x = tf.compat.v1.placeholder(tf.float32, X.shape, "x")
        tf.identity(cast(tf.compat.v1.tpu.rewrite(lambda x: x + 1, [x])[0]), "y")
    (tmp_path / "in.pb").write_bytes(graph.as_graph_def().SerializeToString())
    graphshard("lower", tmp_path / "in.pb", "-o", tmp_path / "out.pb")
    with new_session() as session:
        lowered = tf.compat.v1.GraphDef.FromString((tmp_path / "out.pb").read_bytes())
        tf.import_graph_def(lowered, name="")
        got = session.run("y:0", {"x:0": X})
    np.testing.assert_array_equal(got, cast(X + 1))


def test_the_inline_pass_leaves_a_compiled_call(graphshard, tmp_path):
    model = export(tmp_path / "model", compiled(FUNCTIONS["saturating_cast"]), BATCH)
    graphshard("opt", model, "-o", tmp_path / "out", "--passes", "inline")
    assert_same(Loaded(model)(x=X), Loaded(tmp_path / "out")(x=X))
