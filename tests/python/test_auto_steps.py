"""Micro-batches, recomputation and stages in --auto, in layouts files and under a memory limit."""

import json
import re
import shlex

import pytest
import tensorflow as tf
from sharding import export, floats, layouts, shard

from examples import transformer

LAYERS = 8
# Far more activations than weights, and the other way round.
LONG = transformer.Sizes(layers=2, width=64, batch=32, length=256)
DEEP = transformer.Sizes(layers=4, width=2048, heads=16, batch=64, length=128)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    return {
        name: [folder / f"{name}.pb", *transformer.export_shapes(sizes, folder / f"{name}.pb")]
        for name, sizes in (("long", LONG), ("deep", DEEP))
    }


@pytest.fixture(scope="module")
def plan(graphshard):
    def run(*arguments):
        return json.loads(graphshard("shard", *arguments, "--dry-run", "--json").stdout)

    return run


def residual(path, shape, hidden):
    """Gradient descent on blocks of two products, which tensor parallelism pairs."""
    width = shape[-1]
    ups = [tf.Variable(floats(width, hidden) / width, name=f"up{i}") for i in range(LAYERS)]
    downs = [tf.Variable(floats(hidden, width) / hidden, name=f"down{i}") for i in range(LAYERS)]
    bias = tf.Variable(floats(width), name="bias")

    def step(x):
        with tf.GradientTape() as tape:
            for up, down in zip(ups, downs, strict=True):
                inner = tf.tanh(tf.einsum("bsd,df->bsf", tf.sin(x) + bias, up))
                x += tf.einsum("bsf,fd->bsd", inner, down)
            loss = tf.reduce_mean(x * x)
        weights = [*ups, *downs, bias]
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)
        return loss

    return export(path, step, {"x": tf.TensorSpec(shape)}, [ups, downs, bias])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return residual(tmp_path_factory.mktemp("residual") / "model", (None, 33, 16), 32)


def seconds(summary):
    return sum(e["seconds"] for e in summary["estimates"])


def peak(summary):
    return max(device["peak_bytes"] for device in summary["devices"])


def with_file(folder, *lines):
    (folder / "given").write_text("\n".join(["graphshard layouts 3", *lines, ""]))
    return ["--layouts", folder / "given"]


def test_what_does_not_fit_is_spread_over_time(graphshard, plan, small, tmp_path):
    limit = peak(plan(small, "--mesh", "2")) // 6
    flags = ["--auto", "--memory", limit, "--save-layouts", tmp_path / "plan"]
    found = shard(graphshard, small, "2", *flags, name="spread")
    assert peak(found.summary) <= limit
    assert any(line.startswith("micro-batches") for line in found.summary["chosen"])
    assert not any(line.endswith("= _") for line in found.summary["chosen"])
    found.assert_agrees(*({"x": floats(rows, 33, 16)} for rows in (9, 1)))


def test_what_fits_stays_plain(plan, small):
    assert plan(small, "--mesh", "2", "--auto")["chosen"] == ["mesh data=2", "x = data"]


def test_one_row_is_recomputed(plan, tmp_path):
    model = [residual(tmp_path / "model", (1, 512, 16), 32), "--mesh", "1"]
    limit = (peak(plan(*model)) + peak(plan(*model, "--recompute"))) // 2
    found = plan(*model, "--auto", "--memory", limit)
    assert any(line.startswith("recompute") for line in found["chosen"])
    assert peak(found) <= limit


def test_a_slow_network_gets_stages_and_no_standard_plan_is_faster(plan, shapes, tmp_path):
    (tmp_path / "slow").write_text(
        "version = 1\nbase = a100\ndevices_per_host = 2\nbetween_hosts.bandwidth = 2e9\n"
    )
    model = [*shapes["deep"], "--hardware", tmp_path / "slow"]
    found = plan(*model, "--mesh", "4", "--auto")
    assert found["mesh"].startswith("stage=2,")
    megatron = transformer.layout_flags()
    for count in (4, 16):
        for mesh, flags in (("stage=2,model=2", megatron), ("stage=2,data=2", []), ("stage=4", [])):
            staged = [*flags, "--mesh", mesh, "--pipeline", "stage", "--micro-batches", count]
            assert seconds(found) <= seconds(plan(*model, *staged))


def test_the_flags_of_a_compared_plan_give_its_figures(plan, shapes):
    model = [*shapes["long"], "--hardware", "a100"]
    compared = plan(*model, "--mesh", "4", "--auto", "--memory", "24MiB")["compared"][1:]
    names = ["one device", "data parallel", "sharded weights", "Megatron", "Megatron with stages"]
    assert [other["name"] for other in compared] == names
    for other in compared:
        again = plan(*model, *shlex.split(other["flags"]))
        assert seconds(again) == pytest.approx(other["seconds"], rel=0.02), other


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (["--mesh", "2", "--micro-batches", "3"], "micro-batches 3"),
        (["--mesh", "2", "--recompute"], "recompute 0"),
        (["--mesh", "a=2,b=2", "--pipeline", "b"], "pipeline b"),
    ],
)
def test_the_search_keeps_what_is_given(plan, small, flags, kept):
    assert kept in plan(small, "--auto", *flags)["chosen"]


def test_a_limit_takes_only_as_much_recomputation_as_it_needs(plan, shapes):
    model = [*shapes["long"], "--mesh", "1"]
    none, most = plan(*model), plan(*model, "--recompute")
    assert seconds(plan(*model, "--recompute", "--memory", peak(none) + 1)) == seconds(none)
    limit = (peak(none) + 3 * peak(most)) // 4
    some = plan(*model, "--recompute", "--memory", limit)
    assert peak(some) <= limit
    assert seconds(none) < seconds(some) < seconds(most)


def test_the_error_gives_flags_that_fit(graphshard, plan, small):
    model = [small, "--mesh", "2"]
    limit = peak(plan(*model)) // 3
    error = graphshard("shard", *model, "--dry-run", "--memory", limit, status=1).stderr
    flags = re.search(r"would fit with (.*), and", error)[1]
    assert peak(plan(*model, *flags.split(), "--memory", limit)) <= limit


def test_sequences_are_split_where_tensor_parallelism_replicates(graphshard, plan, small, tmp_path):
    megatron = ["up* = _,model", "down* = model"]
    whole = plan(small, "--mesh", "data=2,model=2", *with_file(tmp_path, *megatron))
    flags = with_file(tmp_path, *megatron, "shard-sequence model")
    split = shard(graphshard, small, "data=2,model=2", *flags, "--hardware", "cpu", name="sequence")
    assert split.exchanges("reduce-scatter", "model") >= 2 * LAYERS - 1
    assert split.exchanges("all-reduce", "model") <= 2
    assert peak(plan(small, "--mesh", "data=2,model=2", *flags)) < peak(whole)
    split.assert_agrees(*({"x": floats(rows, 33, 16)} for rows in (5, 1)))


def test_a_saved_file_gives_the_same_bytes_on_other_hardware(graphshard, small, tmp_path):
    given = with_file(tmp_path, "up* = _,m", "down* = m", "shard-sequence m", "interleave 2")
    flags = [*given, "--pipeline", "p", "--micro-batches", "4", "--recompute"]
    file = tmp_path / "plan"
    made = shard(graphshard, small, "p=2,m=2", *flags, "--save-layouts", file, name="saved")
    made.assert_agrees({"x": floats(6, 33, 16)})
    assert re.search(r"^stage \S+ = 1$", file.read_text(), re.MULTILINE)
    graphshard("shard", small, "-o", tmp_path / "again", "--layouts", file, "--hardware", "h100")
    again = (tmp_path / "again" / "saved_model.pb").read_bytes()
    assert again == (made.path / "saved_model.pb").read_bytes()


def test_pins_hold_and_flags_win(plan, small, tmp_path):
    lines = ["mesh p=2", "pipeline p", "micro-batches 2", "stage up1 = 1", "stage down1 = 1"]
    file = tmp_path / "plan"
    plan(small, *with_file(tmp_path, *lines), "--micro-batches", "5", "--save-layouts", file)
    assert "\nmicro-batches 5\n" in file.read_text()
    first, second = (d["variable_bytes"] for d in plan(small, "--layouts", file)["devices"])
    assert second > 5 * first > 0


@pytest.mark.parametrize(
    ("lines", "status", "message"),
    [
        (["pipeline p", "up0 = p"], 2, "given:4: the layout 'up0 = p' names the axis 'p', which"),
        (["pipeline p", "shard-update data+p"], 2, "holds the pipeline's stages"),
        (["pipeline q"], 2, "given:3: pipeline names the axis 'q'"),
        (["stage up0 = 1"], 2, "give --pipeline"),
        (["interleave 2"], 2, "give --pipeline"),
        (["pipeline p", "stage up0 = 2"], 2, "there is no stage 2 for 'up0'"),
        (["pipeline p", "stage up0"], 2, "write it as stage PATTERN = NUMBER"),
        (["pipeline p", "stage upp0 = 0"], 1, "matches no variable; did you mean 'up0'"),
        (["micro-batches 0"], 2, "micro-batches takes a number from 1"),
        (["recompute 1.5"], 2, "from 0 to 1, not '1.5'"),
        (["shard-sequence"], 2, "shard-sequence needs the axis"),
    ],
)
def test_a_bad_line_is_named(graphshard, small, tmp_path, lines, status, message):
    flags = with_file(tmp_path, "mesh p=2,data=2", *lines)
    assert message in graphshard("shard", small, "--dry-run", *flags, status=status).stderr


def test_a_flag_may_not_split_along_the_stages(graphshard, small):
    flags = ["--mesh", "p=2", "--pipeline", "p", *layouts("up0=_,p"), "--dry-run"]
    assert "holds the pipeline's stages" in graphshard("shard", small, *flags, status=2).stderr


def test_version_2_has_none_of_the_new_keywords(plan, tmp_path):
    (tmp_path / "model.gs").write_text("""
        x = Placeholder dtype=float32 shape=shape[8,8]
        w = VarHandleOp dtype=float32 shape=shape[8,8] shared_name="stage one"
        read = ReadVariableOp(w) dtype=float32
        y = MatMul(x, read)""")
    (tmp_path / "old").write_text("graphshard layouts 2\nmesh a=2\nstage one = a\n")
    model = [tmp_path / "model.gs", "--feed", "x", "--fetch", "y"]
    assert plan(*model, "--layouts", tmp_path / "old")["variables"][0]["layout"] == "a"
