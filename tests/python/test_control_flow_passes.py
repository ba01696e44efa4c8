"""resource-variables, functionalize and lower-control-flow: TensorFlow runs what they write."""

import numpy as np
import pytest
import tensorflow as tf
from sharding import new_graph, v1
from tensorflow.python.ops import control_flow_ops

from graphshard.devices import all_nodes

V1_FLOW = {"Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond", "_SwitchN"}
V1_FLOW |= {"ControlTrigger"} | {f"Ref{op}" for op in V1_FLOW}
FUNCTIONAL = {prefix + op for prefix in ("", "Stateless") for op in ("If", "Case", "While")}
REFERENCES = {"VariableV2", "Variable", "TemporaryVariable", "Assign", "AssignAdd", "ScatterAdd"}
X = np.array([[0.5, -1.0], [2.0, 0.25], [-0.75, 1.5]], np.float32)
FEEDS = [
    {"x:0": X * (1 + n), "p:0": p, "q:0": q, "n:0": n}
    for p, q, n in [(True, True, 3), (False, True, 0), (True, False, 1), (False, False, 2)]
]
CASES = []


def case(build):
    """build(x, p, q, n) gives the tensors to fetch; `weights` are reference variables."""
    CASES.append(build)
    return build


def weights(value=((0.5, -0.25), (0.125, 1.0))):
    return v1.Variable(value, use_resource=v1.control_flow_v2_enabled())


def with_gradients(y, *sources):
    return [y, *map(tf.convert_to_tensor, tf.gradients(y, list(sources)))]


def after(effects, value):
    with tf.control_dependencies(effects):
        return value()


@case
def cond_with_gradient(x, p, q, n):
    w = weights()
    y = tf.cond(p, lambda: tf.tanh(x @ w), lambda: tf.exp(x) * 2)
    return with_gradients(tf.reduce_sum(tf.sin(y)), x, w)


@case
def nested_conds_with_gradient(x, p, q, n):
    def inner(y):
        return tf.cond(q, lambda: tf.tanh(y), lambda: tf.cond(p, lambda: y * y, lambda: y + x))

    y = tf.cond(p, lambda: inner(tf.sin(x)) * x, lambda: inner(x * 3))
    return with_gradients(tf.reduce_sum(y * y), x)


@case
def interleaved_predicates(x, p, q, n):
    y = x
    for flag in (p, q, tf.identity(p), q):
        y = tf.cond(flag, lambda y=y: tf.tanh(y) * x, lambda y=y: tf.cos(y))
    return with_gradients(tf.reduce_sum(y), x)


@case
def second_derivative_of_cond(x, p, q, n):
    y = tf.cond(p, lambda: tf.tanh(x), lambda: x * x * x)
    return with_gradients(tf.gradients(y, x)[0], x)


@case
def loop_with_gradient(x, p, q, n):
    w = weights()
    _, y = tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.tanh(y @ w)), (0, x))
    return with_gradients(tf.reduce_sum(y), x, w)


@case
def cond_in_loop_with_gradient(x, p, q, n):
    def body(i, y):
        def odd():
            return tf.cond(q, lambda: tf.sin(y) * x, lambda: y * y)

        return i + 1, tf.cond(tf.equal(i % 2, 0), odd, lambda: tf.tanh(y))

    _, y = tf.while_loop(lambda i, _: i < n, body, (0, x))
    return with_gradients(tf.reduce_sum(y), x)


@case
def loop_in_cond_with_gradient(x, p, q, n):
    def loop():
        return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.sin(y) * x), (0, x))[1]

    return with_gradients(tf.reduce_sum(tf.square(tf.cond(p, loop, lambda: x * x))), x)


@case
def nested_loops_with_gradient(x, p, q, n):
    def body(i, y):
        _, z = tf.while_loop(lambda j, _: j <= i, lambda j, z: (j + 1, tf.tanh(z) * x), (0, y))
        return i + 1, z + y

    _, y = tf.while_loop(lambda i, _: i < n, body, (0, x))
    return with_gradients(tf.reduce_sum(y), x)


@case
def tensor_arrays_with_gradient(x, p, q, n):
    w = weights()
    y = tf.scan(lambda state, row: tf.tanh(tf.linalg.matvec(w, state) + row), x)
    return with_gradients(tf.reduce_sum(y), x, w)


@case
def growing_loop_variable(x, p, q, n):
    _, y = tf.while_loop(
        lambda i, _: i < n,
        lambda i, y: (i + 1, tf.concat([y, y], 0)),
        (0, tf.ones([1])),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None])),
    )
    return [y, tf.shape(y)]


@case
def updates_in_branches(x, p, q, n):
    mean, steps = weights([0.0, 0.0]), weights(0)

    def train():
        updates = [v1.assign_sub(mean, (mean - tf.reduce_mean(x, 0)) / 2), v1.assign_add(steps, 1)]
        return after(updates, lambda: tf.identity(x))

    y = tf.cond(p, train, lambda: x - mean)
    return [y, after([y], lambda: mean + 0), after([y], lambda: steps + 0)]


@case
def ordered_effects_in_loop(x, p, q, n):
    total = weights(1.0)

    def body(i):
        added = after([i], lambda: v1.assign_add(total, tf.cast(i, tf.float32)))
        doubled = after([added], lambda: v1.assign(total, added * 2))
        v1.assign_add(total, 1000.0)  # Nothing waits for it, so it never runs.
        return after([doubled], lambda: i + 1)

    reset = v1.assign(total, x[0, 0])
    loop = after([reset], lambda: tf.while_loop(lambda i: i < n, body, [0]))
    return [after(tf.nest.flatten(loop), lambda: total + 0)]


@case
def effect_and_cond_in_loop_condition(x, p, q, n):
    checks = weights(0)

    def go_on(i):
        return after([v1.assign_add(checks, 1)], lambda: i < tf.cond(p, lambda: n, lambda: 2 * n))

    loop = tf.nest.flatten(tf.while_loop(go_on, lambda i: i + 1, [0]))
    return [*loop, after(loop, lambda: checks + 0)]


@case
def predicate_in_a_variable(x, p, q, n):
    flag = weights(False)
    y = after([v1.assign(flag, p)], lambda: tf.cond(flag, lambda: x * x, lambda: tf.ones([3, 2])))
    return with_gradients(y, x)


@case
def initialised_value(x, p, q, n):
    first = weights([1.0, 2.0])
    return [x * weights(first.initialized_value() * 2)]


@case
def assert_guard(x, p, q, n):
    return [after([tf.debugging.assert_less(x, 100.0)], lambda: x + 1)]


@case
def switch_case(x, p, q, n):
    return [tf.switch_case(n, [lambda: x + 1, lambda: x * x, lambda: -x])]


@case
def reads_see_earlier_writes(x, p, q, n):
    w = weights(X)
    step = v1.assign_add(w, x)
    return [w + step * 0]


@case
def optimizers(x, p, q, n):
    table, w = weights(X), weights()
    loss = tf.reduce_sum(tf.square(tf.gather(table, [2, 0, 2]) @ w - x))
    adam = v1.train.AdamOptimizer(0.1).minimize(loss, gate_gradients=2)
    return [loss, after([adam], lambda: table @ w)]


@case
def sparse_updates(x, p, q, n):
    table, counter = weights(X), weights(0)
    changed = v1.scatter_nd_update(v1.scatter_add(table, [1], x[:1]), [[0, 1]], [7.0])
    changed = tf.raw_ops.SparseApplyAdagrad(
        var=changed, accum=weights(X * X)._ref(), lr=0.5, grad=x[:1], indices=[2]
    )
    return [changed * 1, v1.count_up_to(counter, 10), v1.is_variable_initialized(counter)]


@case
def reshaping_assignment(x, p, q, n):
    grown = v1.assign(weights([1.0]), tf.ones([n + 2]), validate_shape=False)
    return [tf.shape(grown)]


@case
def temporary_variable(x, p, q, n):
    ref = tf.raw_ops.TemporaryVariable(shape=[3, 2], dtype=tf.float32, var_name="t")
    ref = v1.assign_add(v1.assign(ref, x), x)
    return [tf.raw_ops.DestroyTemporaryVariable(ref=ref, var_name="t")]


def merge_of_three(x, p, q, n):
    no, yes = control_flow_ops.switch(x, p)
    neither, only_q = control_flow_ops.switch(no, q)
    return control_flow_ops.merge([only_q * 2, yes + 1, -neither])


def switches_in_either_order(x, p, q, n):
    def under(*choices):
        y = x
        for flag, side in choices:
            y = tf.sin(control_flow_ops.switch(y, flag)[side])
        return y

    with_q = control_flow_ops.merge([under((p, 1), (q, 1)), under((q, 1), (p, 0)) * 2])[0]
    return [control_flow_ops.merge([with_q, under((q, 0))])[0]]


def merge_of_unrelated_predicates(x, p, q, n):
    first = control_flow_ops.switch(x, n < 1)[1] + 1
    second = control_flow_ops.switch(x, n >= 1)[1] * 2
    return control_flow_ops.merge([first, second])


def queue_in_loop(x, p, q, n):
    queue = tf.raw_ops.FIFOQueue(component_types=[tf.int32], shapes=[[]])

    def body(i):
        return after([tf.raw_ops.QueueEnqueue(handle=queue, components=[i])], lambda: i + 1)

    loop = tf.while_loop(lambda i: i < n, body, [0])
    return [after(tf.nest.flatten(loop), lambda: tf.raw_ops.QueueSize(handle=queue))]


def reference_carried_by_loop(x, p, q, n):
    def body(i, ref):
        return i + 1, v1.assign_add(ref, x)

    return [tf.while_loop(lambda i, _: i < n, body, (0, weights(X)._ref()))[1] * 1]


ONLY_V1 = [merge_of_three, switches_in_either_order, merge_of_unrelated_predicates, queue_in_loop]
ONLY_V1 += [reference_carried_by_loop]
NEED_REFERENCES = [reads_see_earlier_writes, sparse_updates, reshaping_assignment]
NEED_REFERENCES += [temporary_variable, initialised_value]


def build_graph(build, v2=False):
    """The graph, and the names of its results."""
    with new_graph(v2) as graph:
        kinds = [("x", tf.float32, X.shape), ("p", tf.bool, []), ("q", tf.bool, [])]
        inputs = [v1.placeholder(t, s, name) for name, t, s in [*kinds, ("n", tf.int32, [])]]
        results = [tf.identity(y, "result").name for y in build(*inputs)]
        v1.global_variables_initializer()
    return graph.as_graph_def(), results


def ops_of(graph):
    return {node.op for node in all_nodes(graph)}


def run_steps(graph, results, feeds=FEEDS):
    with tf.Graph().as_default():
        tf.import_graph_def(graph, name="")
        with v1.Session(config=v1.ConfigProto(operation_timeout_in_ms=60_000)) as session:
            session.run("init")
            return [session.run(results, feed) for feed in feeds]


def assert_same_steps(got, want):
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("build", CASES + ONLY_V1)
def test_tf1_graph_through_each_pass(rewrite, build):
    graph, results = build_graph(build)
    assert ops_of(graph) & (REFERENCES | V1_FLOW | FUNCTIONAL)
    want = run_steps(graph, results)
    for name, gone in [
        ("resource-variables", REFERENCES),
        ("functionalize", V1_FLOW),
        ("lower-control-flow", FUNCTIONAL),
        ("functionalize", V1_FLOW),
    ]:
        before, graph = graph, rewrite(graph, name)
        assert not ops_of(graph) & gone
        if graph == before:
            continue
        assert_same_steps(run_steps(graph, results), want)
        # Also as If and While kernels, which TensorFlow won't lower.
        if ops_of(graph) & FUNCTIONAL:
            unlowered = v1.GraphDef.FromString(graph.SerializeToString())
            for node in all_nodes(unlowered):
                node.attr.pop("_lower_using_switch_merge", None)
            assert_same_steps(run_steps(unlowered, results), want)


@pytest.mark.parametrize("build", [c for c in CASES if c not in NEED_REFERENCES])
def test_tf2_graph_is_lowered_and_back(rewrite, build):
    graph, results = build_graph(build, v2=True)
    want = run_steps(graph, results)
    lowered = rewrite(graph, "lower-control-flow")
    assert not ops_of(lowered) & FUNCTIONAL
    assert_same_steps(run_steps(lowered, results), want)
    assert_same_steps(run_steps(rewrite(lowered, "functionalize"), results), want)


def test_a_fetch_runs_no_update_that_it_did_not_need(rewrite):
    def build(x, p, q, n):
        calls = weights(0)
        y, counted = tf.cond(p, lambda: (x * 2, v1.assign_add(calls, 1)), lambda: (x, 0))
        return [y, calls + 0, counted]

    graph, results = build_graph(build)
    fetches = [word for name in results for word in ("--fetch", name)]
    graph = rewrite(graph, "functionalize", *fetches, "--target", "init")
    assert [calls for _, calls in run_steps(graph, results[:2])] == [0, 0, 0, 0]
    assert run_steps(graph, results[2]) == [1, 0, 2, 0]


def test_a_loop_is_not_made_to_run_an_update_that_nothing_needs(rewrite):
    def build(x, p, q, n):
        calls = weights(0)

        def body(i, _):
            return i + 1, after([i], lambda: v1.assign_add(calls, 1) + 0)

        steps, _ = tf.while_loop(lambda i, _: i < n, body, (0, 0))
        return [after([steps], lambda: calls + steps)]

    graph, results = build_graph(build)
    entries = ["--fetch", results[0], "--target", "init"]
    assert "run prune first" in rewrite(graph, "functionalize", *entries, status=1)
    pruned = rewrite(graph, "prune,functionalize", *entries)
    assert run_steps(pruned, results[0], [{"n:0": 3}, {"n:0": 2}]) == [3, 2]


def test_a_fetch_from_a_branch_that_is_not_taken_fails(rewrite):
    graph, results = build_graph(lambda x, p, q, n: [control_flow_ops.switch(x, p)[1] + 1])
    graph = rewrite(graph, "functionalize", "--fetch", results[0], "--target", "init")
    assert_same_steps(run_steps(graph, results, FEEDS[:1]), [FEEDS[0]["x:0"] + 1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="its branch was not taken"):
        run_steps(graph, results, FEEDS[1:2])


def test_a_saved_model_still_loads(graphshard, tmp_path):
    def build(x, p, q, n):
        y = loop_with_gradient(x, p, q, n)[2] + cond_with_gradient(x, p, q, n)[2]
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(
                session, str(tmp_path / "in"), {"x": x, "p": p, "n": n}, {"y": y}
            )
        return [y]

    want = run_steps(*build_graph(build), FEEDS[:1])[0][0]
    graphshard("opt", tmp_path / "in", "-o", tmp_path / "out", "--passes", "functionalize")
    with v1.Session(graph=tf.Graph()) as session:
        meta = v1.saved_model.load(session, ["serve"], str(tmp_path / "out"))
        name = meta.signature_def["serving_default"].outputs["y"].name
        assert_same_steps(session.run(name, FEEDS[0]), want)
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    inputs = {key: tf.constant(FEEDS[0][f"{key}:0"]) for key in "xpn"}
    assert_same_steps(loaded.signatures["serving_default"](**inputs)["y"].numpy(), want)
