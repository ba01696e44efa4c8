"""Empty tensors, NaNs and false shape notes give what they give in the original."""

import numpy as np
import pytest
import tensorflow as tf
from sharding import floats, ints
from small_graphs import Pair

W = floats(6, 6)


def test_sizes_that_tensorflow_notes_falsely_for_diagonals_are_not_used(graphshard, tmp_path):
    def banded(x):
        y = tf.linalg.diag(x, k=2)
        return y, tf.pad(y, [[0, 0], [1, 1], [0, 0]]) * 2, tf.reduce_sum(y, 1)

    pair = Pair(graphshard, tmp_path, banded, {"x": [None, None]}, "x=a")
    for x in (floats(5, 3), floats(2, 1)):
        pair.assert_agrees(x=x)


@pytest.mark.parametrize("rule", ["x=a", "x=_,_,a"])
def test_an_open_size_beside_a_zero_is_tensorflows(graphshard, tmp_path, rule):
    def merge(x):
        y = tf.tanh(tf.reshape(x, [tf.shape(x)[0] * 3, -1]))
        return y, tf.reduce_sum(y, 0), tf.shape(y)

    pair = Pair(graphshard, tmp_path, merge, {"x": [None, 3, 6]}, rule)
    assert not pair.whole_ops()
    for batch in (5, 0, 1):
        pair.assert_agrees(x=floats(batch, 3, 6))


def test_an_open_size_that_weights_do_not_fit_fails_as_in_the_original(graphshard, tmp_path):
    def project(x):
        return tf.reshape(x, [tf.shape(x)[0] * 3, -1]) @ W

    pair = Pair(graphshard, tmp_path, project, {"x": [None, 3, 6]}, "x=a")
    pair.assert_agrees(x=floats(5, 3, 6))
    assert "gives an empty tensor a shape" in pair.assert_both_fail(x=floats(0, 3, 6))


def with_nans(x, count):
    x = x.copy()
    x.ravel()[np.random.default_rng(count).choice(x.size, count, replace=False)] = np.nan
    return x


def test_picks_among_nans_are_the_originals(graphshard, tmp_path):
    ids = np.sort(ints(3, 21))

    def picks(x):
        columns = tf.transpose(x)
        return (
            [tuple(tf.math.top_k(x, k)) for k in (1, 3, 20)],
            tuple(tf.math.top_k(x[0], 2)),
            [f(x, 1) for f in (tf.argmax, tf.argmin, tf.reduce_max, tf.reduce_min)],
            [f(columns, ids) for f in (tf.math.segment_max, tf.math.segment_min)],
            tf.math.unsorted_segment_max(columns, ids[::-1], 4),
            tf.math.unsorted_segment_min(columns, ids[::-1], 4),
        )

    pair = Pair(graphshard, tmp_path, picks, {"x": [None, 21]}, "x=_,a")
    assert not pair.whole_ops()
    for count in (0, 1, 12, 60, 189):
        pair.assert_agrees(x=with_nans(floats(9, 21), count))
