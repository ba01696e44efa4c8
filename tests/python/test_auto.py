"""--auto, --memory and --save-layouts."""

import json
import re

import pytest
import tensorflow as tf
from sharding import export, floats, layouts, shard

from examples import transformer

WIDE = transformer.Sizes(layers=6, width=4096, heads=32, vocabulary=8192, batch=2, length=64)
TALL = transformer.Sizes(layers=3, width=256, batch=64, length=128)


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Transformers without values, as the arguments that name them."""
    folder = tmp_path_factory.mktemp("shapes")
    return {
        name: [folder / f"{name}.pb", *transformer.export_shapes(sizes, folder / f"{name}.pb")]
        for name, sizes in (("wide", WIDE), ("tall", TALL))
    }


@pytest.fixture(scope="module")
def plan(graphshard):
    def run(*arguments):
        return json.loads(graphshard("shard", *arguments, "--dry-run", "--json").stdout)

    return run


def seconds(summary):
    return sum(e["seconds"] for e in summary["estimates"])


def peak(summary):
    return max(device["peak_bytes"] for device in summary["devices"])


def layouts_of(summary):
    return {variable["name"]: variable["layout"] for variable in summary["variables"]}


def mlp(path, width=256, rows=None):
    weights = [tf.Variable(floats(width, width) / width**0.5, name=f"w{i}") for i in range(3)]
    momenta = [tf.Variable(tf.zeros_like(w), name=f"m{i}") for i, w in enumerate(weights)]

    def step(x):
        with tf.GradientTape() as tape:
            for w in weights:
                x = tf.tanh(x @ w)
            loss = tf.reduce_mean(x * x)
        for w, m, gradient in zip(weights, momenta, tape.gradient(loss, weights), strict=True):
            w.assign_sub(m.assign(0.9 * m + gradient))
        return loss

    return export(path, step, {"x": tf.TensorSpec((rows, width))}, [weights, momenta])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return mlp(tmp_path_factory.mktemp("mlp") / "model")


@pytest.mark.parametrize("hardware", ["cpu", "a100"])
@pytest.mark.parametrize("name", ["wide", "tall"])
def test_it_is_no_worse_than_the_usual_plans(plan, shapes, name, hardware):
    model = [*shapes[name], "--hardware", hardware]
    megatron = transformer.layout_flags()
    usual = [
        plan(*model, "--mesh", mesh, *flags, *state)
        for mesh, flags in (("8", []), ("model=8", megatron), ("data=2,model=4", megatron))
        for state in ([], ["--shard-update"], ["--shard-weights"])
    ]
    assert seconds(plan(*model, "--mesh", "8", "--auto")) <= min(map(seconds, usual))
    for limit in sorted(map(peak, usual))[:5:2]:
        found = plan(*model, "--mesh", "8", "--auto", "--memory", limit + 1)
        assert peak(found) <= limit + 1
        assert seconds(found) <= min(seconds(other) for other in usual if peak(other) <= limit)


def test_a_wide_transformer_gets_megatrons_layouts_in_every_layer(plan, shapes, tmp_path):
    file = tmp_path / "plan"
    found = plan(*shapes["wide"], "--mesh", "model=8", "--auto", "--save-layouts", file)
    want = {"q": "_,model", "k": "_,model", "v": "_,model", "o": "model"}
    want |= {"w1": "_,model", "w2": "model"}
    for layer in range(WIDE.layers):
        assert {name: layouts_of(found)[f"l{layer}_{name}"] for name in want} == want
    assert len(file.read_text().splitlines()) < 40


def test_a_large_batch_is_split_along_an_axis_called_data(plan, shapes):
    found = plan(*shapes["tall"], "--mesh", "4", "--auto")
    assert found["mesh"] == "data=4"
    assert seconds(found) < 0.3 * seconds(plan(*shapes["tall"], "--mesh", "1", "--auto"))


def test_a_bare_count_is_factored_where_that_pays(plan, shapes):
    model = [*shapes["wide"], "--hardware", "a100", "--auto", "--mesh"]
    found = plan(*model, "64")
    assert "," in found["mesh"]
    assert seconds(found) < seconds(plan(*model, "data=64"))


def test_one_large_image_is_split_in_space(graphshard, tmp_path):
    kernels = [tf.Variable(floats(3, 3, 2, 2), name=f"k{i}") for i in range(3)]

    def blur(image):
        for kernel in kernels:
            image = tf.nn.relu(tf.nn.conv2d(image, kernel, 1, "SAME"))
        return tf.reduce_mean(image, [1, 2])

    image = floats(1, 512, 512, 2)
    model = export(tmp_path / "model", blur, {"image": image}, kernels)
    sharded = shard(graphshard, model, "4", "--auto", "--save-layouts", tmp_path / "plan")
    assert re.search(r"^image = _,(_,)?\w+", (tmp_path / "plan").read_text(), re.MULTILINE)
    sharded.assert_agrees({"image": image})


@pytest.mark.parametrize(
    ("mesh", "flags"),
    [
        ("4", []),
        ("4", ["--memory", "900KiB"]),
        ("a=2,b=3", ["--shard-weights"]),
        ("a=2,b=2,c=2", layouts("w1=b,a", "Tanh:0=c")),
    ],
)
def test_the_plan_trains_alike_and_its_file_gives_the_same_bytes(
    graphshard, small, tmp_path, mesh, flags
):
    file, name = tmp_path / "plan", tmp_path.name
    found = shard(graphshard, small, mesh, "--auto", *flags, "--save-layouts", file, name=name)
    found.assert_agrees(*({"x": floats(rows, 256)} for rows in (9, 1, 64)))
    for again, given in (("again", ["--mesh", mesh]), ("meshless", [])):
        graphshard("shard", small, "-o", tmp_path / again, "--layouts", file, *given)
        made = (tmp_path / again / "saved_model.pb").read_bytes()
        assert made == (found.path / "saved_model.pb").read_bytes()


def test_a_file_with_ops_gives_the_same_plan(plan, shapes, tmp_path):
    model = [*shapes["wide"], "--hardware", "a100"]
    found = plan(*model, "--mesh", "8", "--auto", "--save-layouts", tmp_path / "plan")
    assert "\nop " in (tmp_path / "plan").read_text()
    again = plan(*model, "--layouts", tmp_path / "plan")
    for key in ("mesh", "variables", "exchanges", "estimates"):
        assert again[key] == found[key]


def test_given_layouts_are_kept_even_where_memory_is_short(plan, small):
    given = ["--mesh", "a=2,b=4", "--auto", *layouts("w0=_", "w1=b", "m1=_,b")]
    roomy = plan(small, *given)
    for found in (roomy, plan(small, *given, "--memory", peak(roomy))):
        assert layouts_of(found).items() >= {"w0": "_", "w1": "b", "m1": "_,b"}.items()


def test_shard_update_splits_a_table_that_the_search_would_leave_whole(plan, tmp_path):
    (tmp_path / "model.gs").write_text("""
        ids = Placeholder dtype=int32 shape=shape[4096]
        table = VarHandleOp dtype=float32 shape=shape[16,256] shared_name="table"
        rows = ResourceGather(table, ids) dtype=float32
        y = MatMul(rows, rows) transpose_a=true""")
    model = [tmp_path / "model.gs", "--feed", "ids", "--fetch", "y", "--mesh", "4", "--auto"]
    assert layouts_of(plan(*model))["table"] == "_"
    assert layouts_of(plan(*model, "--shard-update"))["table"] != "_"


def test_where_nothing_fits_the_error_gives_what_would(graphshard, plan, shapes, tmp_path):
    command = [*shapes["wide"], "--mesh", "4", "--auto"]
    outputs = ["-o", tmp_path / "out.pb", "--save-layouts", tmp_path / "plan"]
    error = graphshard("shard", *command, *outputs, "--memory", "1GiB", status=1).stderr
    assert not list(tmp_path.iterdir())
    assert re.search(r"MiB  (mean/|square/)?l\d_w[12]\n", error)
    least = re.search(r"would do is --memory ([\d.]+)GiB", error)[1]
    assert peak(plan(*command, "--memory", f"{least}GiB")) <= float(least) * 2**30
    graphshard("shard", *command, "--dry-run", "--memory", f"{float(least) * 0.9}GiB", status=1)


def test_a_limit_holds_given_layouts_to_account(graphshard, small):
    done = graphshard("shard", small, "--mesh", "4", "--dry-run", "--memory", "1MB", status=1)
    assert "do not fit in 976.6 KiB" in done.stderr


@pytest.mark.parametrize("size", ["much", "0", "-1GiB", "3 parsecs", "1GiBs", "nan", "inf", "GiB"])
def test_a_bad_size_is_refused(graphshard, small, size):
    done = graphshard("shard", small, "--mesh", "4", "--dry-run", f"--memory={size}", status=2)
    assert "--memory takes a size" in done.stderr


def test_layouts_are_not_saved_into_the_input(graphshard, small):
    before = (small / "saved_model.pb").read_bytes()
    flags = ["--mesh", "2", "--dry-run", "--save-layouts", small / "saved_model.pb"]
    assert "input" in graphshard("shard", small, *flags, status=2).stderr
    assert (small / "saved_model.pb").read_bytes() == before


def test_an_edited_file_splits_single_ops(graphshard, small, tmp_path):
    (tmp_path / "plan").write_text(
        "graphshard layouts 2\nmesh data=2,model=3\nshard-weights\nkeep w{0..2..2}\n"
        "op matmul_{1,2} = data,model -> data  # Along the sum.\n"
    )
    sharded = shard(graphshard, small, "6", "--layouts", tmp_path / "plan", name="edited")
    assert [sharded.layout_of(f"w{i}") for i in range(3)] == ["_", "data", "_"]
    assert sharded.exchanges("all-reduce", "model") >= 2
    sharded.assert_agrees(*({"x": floats(rows, 256)} for rows in (5, 1)))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("op matmul = data", 2, "plan:3: 'op matmul = data' cannot be read"),
        ("op matmal = data -> data", 1, "did you mean 'matmul'"),
        ("op matmul = data -> model", 1, "do not fit together"),
        ("op matmul = _,_,data -> _", 1, "a dimension that it lacks"),
        ("op matmul = _; _; _ -> _", 1, "it has 2 operand(s)"),
        ("shard-update rows", 2, "plan:3: the layout 'rows' names the axis 'rows'"),
        ("keep w9", 1, "'w9' matches no variable"),
        ("mesh data=two", 2, "plan:3: the mesh"),
        ("graphshard layouts 4", 2, "needs a newer graphshard"),
    ],
)
def test_a_bad_line_is_named(graphshard, small, tmp_path, line, status, message):
    (tmp_path / "plan").write_text(f"graphshard layouts 2\nmesh data=2,model=2\n{line}\n")
    done = graphshard("shard", small, "--dry-run", "--layouts", tmp_path / "plan", status=status)
    assert message in done.stderr


def test_signatures_that_share_a_key_and_have_odd_names(graphshard, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(floats(512, 512), name="w")
    spec = {"a=b #c": tf.TensorSpec((64, 512)), "mesh": tf.TensorSpec((512,))}
    rows = tf.function(lambda x: {"y": x["a=b #c"] @ module.w + x["mesh"]})
    row = tf.function(lambda mesh: {"y": mesh * 2})
    signatures = {
        "rows": rows.get_concrete_function(spec),
        "row": row.get_concrete_function(tf.TensorSpec((), name="mesh")),
    }
    tf.saved_model.save(module, str(tmp_path / "model"), signatures)
    file = tmp_path / "plan"
    found = shard(graphshard, tmp_path / "model", "4", "--auto", "--save-layouts", file)
    again = shard(graphshard, tmp_path / "model", "4", "--layouts", file, name="again")
    assert again.summary["exchanges"] == found.summary["exchanges"]
    assert len({(out.path / "saved_model.pb").read_bytes() for out in (found, again)}) == 1


def test_an_input_and_a_variable_may_share_a_name(plan, tmp_path):
    table = tf.Variable(floats(1024, 2048), name="x")
    model = export(tmp_path / "model", lambda x: x @ table, {"x": floats(2, 1024)}, [table])
    found = plan(model, "--mesh", "m=4", "--auto", "--save-layouts", tmp_path / "plan")
    assert "\nvariable:x = " in (tmp_path / "plan").read_text()
    again = plan(model, "--layouts", tmp_path / "plan")
    assert again["estimates"] == found["estimates"]
