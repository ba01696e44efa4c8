"""Estimates for the graphs that TensorFlow itself writes."""

import json

import pytest
import tensorflow as tf
from sharding import estimate, export, export_v1, floats, shard, v1, with_gradients

from examples import transformer

WIDTH = 256
# A second for each product of a square matrix, and no time for anything else.
COUNTS_PRODUCTS = f"""version = 1
base = t4
flops = {2 * WIDTH**3}
op_overhead = 0
"""


@pytest.mark.parametrize("version", [1, 2])
def test_a_loop_and_its_gradient_count_by_their_length(graphshard, tmp_path, version):
    steps = 20

    def scan(x):
        return tf.scan(lambda h, row: tf.tanh(h @ row), x, x[0])

    def build():
        x = v1.placeholder("float32", (steps, WIDTH, WIDTH))
        return {"x": x}, {"y": tf.gradients(scan(x), x)[0]}

    if version == 1:
        model = export_v1(tmp_path / "model", build)
    else:
        model = export(tmp_path / "model", with_gradients(scan), {"x": floats(steps, WIDTH, WIDTH)})
    (tmp_path / "hardware").write_text(COUNTS_PRODUCTS)
    found = estimate(graphshard, model, "1", hardware=tmp_path / "hardware")
    assert found["compute_seconds"] == pytest.approx(3 * steps, abs=0.1)
    # The input, its rows in a list, each step's result, and more for the gradient.
    assert 4 <= found["peak_bytes"] / (steps * WIDTH * WIDTH * 4) <= 8


def test_each_way_of_splitting_state_needs_less_and_changes_no_output(graphshard, tmp_path):
    model = tmp_path / "model"
    transformer.export(transformer.Sizes(layers=4, width=256, batch=4, length=4), model)
    plain, update, weights = (
        estimate(graphshard, model, "4", *flags, hardware="a100")["peak_bytes"]
        for flags in ([], ["--shard-update"], ["--shard-weights"])
    )
    assert weights < 0.8 * update < 0.64 * plain

    quiet = shard(graphshard, model, "4", "--shard-weights", name="quiet")
    priced = shard(graphshard, model, "4", "--shard-weights", "--hardware", "a100", name="priced")
    assert "estimates" not in quiet.summary
    assert len({(out.path / "saved_model.pb").read_bytes() for out in (quiet, priced)}) == 1
    # Gathered weights come and go, so a device never holds all of them beside its shards.
    device = priced.summary["devices"][0]
    assert device["peak_bytes"] - device["variable_bytes"] < priced.summary["variable_bytes"] / 3
    dry = graphshard("shard", model, "--mesh", "4", "--shard-weights", "--dry-run", "--json")
    assert json.loads(dry.stdout)["exchanges"] == priced.summary["exchanges"]
