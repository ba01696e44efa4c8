"""A gradient through a call of a sharded model is refused, and never left out."""

import pytest
import tensorflow as tf
from api_models import Net, assert_close, draw

import graphshard as gs

REFUSED = {"expected_exception": (gs.UsageError, tf.errors.OpError), "match": "no gradient flows"}
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])


@WRAPS
def test_a_gradient_through_a_call_is_refused(wrap):
    net, x, student = Net(), tf.constant(draw(2, 4)), tf.Variable(1.0)
    teacher = gs.shard(net, x, mesh=2)

    def gradient(source):
        with tf.GradientTape() as tape:
            if source is x:
                tape.watch(x)
            loss = tf.reduce_sum(teacher(x) * student) + tf.reduce_sum(net.w) + tf.reduce_sum(x)
        return tape.gradient(loss, source)

    assert_close(wrap(lambda: gradient(student))(), tf.reduce_sum(net(x)))
    for source in (x, net.w):
        with pytest.raises(gs.UsageError, match="no gradient flows"):
            wrap(lambda: gradient(source))()  # noqa: B023


def in_a_function(model):
    return tf.function(lambda x: model(x), autograph=False)


def in_a_branch(model):
    def call(x):
        return tf.cond(tf.reduce_max(x) < 100, lambda: model(x), lambda: tf.zeros([2, 6]))

    return call


@WRAPS
@pytest.mark.parametrize("takes_ids", [False, True], ids=["floats", "ids"])
@pytest.mark.parametrize(
    "nest",
    [in_a_function, in_a_branch, lambda f: in_a_function(in_a_branch(in_a_function(f)))],
    ids=["function", "branch", "both"],
)
def test_so_it_is_where_a_graph_hides_the_call(nest, takes_ids, wrap):
    net, student = Net(), tf.Variable(1.0)
    x = tf.constant([3, 1] if takes_ids else draw(2, 4))
    original = (lambda ids: tf.gather(net.w, ids)) if takes_ids else net
    sharded = gs.shard(original, x, mesh=2)

    def gradient(teacher, source):
        with tf.GradientTape() as tape:
            if source is x:
                tape.watch(x)
            loss = tf.reduce_sum(teacher(x) * student) + tf.reduce_sum(net.w)
        return tape.gradient(loss, source)

    hidden, stopped = nest(sharded), nest(lambda x: tf.stop_gradient(sharded(x)))
    for source in [net.w] if takes_ids else [net.w, x]:
        with pytest.raises(**REFUSED):
            wrap(lambda: gradient(hidden, source))()  # noqa: B023
    for teacher in [stopped, hidden] if takes_ids else [stopped]:
        got = wrap(lambda: gradient(teacher, student))()  # noqa: B023
        assert_close(got, tf.reduce_sum(original(x)))
    assert_close(wrap(lambda: gradient(stopped, net.w))(), tf.ones_like(net.w))


def test_so_it_is_without_a_tape():
    net, x = Net(), tf.constant(draw(2, 4))
    sharded = gs.shard(net, x, mesh=2)
    with pytest.raises(**REFUSED):
        tf.function(lambda x: tf.gradients(sharded(x)[:, :4] + x, x))(x)
    with tf.autodiff.ForwardAccumulator(x, x):
        assert_close(sharded(tf.stop_gradient(x)), net(x))
        with pytest.raises(**REFUSED):
            sharded(x)


def test_a_dataset_may_still_map_a_call():
    net, x = Net(), tf.constant(draw(2, 4))
    (y,) = tf.data.Dataset.from_tensors(x).map(in_a_function(gs.shard(net, x, mesh=2)))
    assert_close(y, net(x))
