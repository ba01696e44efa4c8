"""--report and --dry-run: the files, the JSON, and the page in Chromium."""

import itertools
import json
import re
import shutil

import pytest
import tensorflow as tf
from playwright.sync_api import expect, sync_playwright
from sharding import export

# Two layers, an op that is replicated, and a tensor that nothing splits.
NETWORK = """
x = Placeholder dtype=float32 shape=shape[8,16]
w1 = VarHandleOp dtype=float32 shape=shape[16,10] shared_name="w1"
b1 = VarHandleOp dtype=float32 shape=shape[10] shared_name="b1"
w2 = VarHandleOp dtype=float32 shape=shape[10,4] shared_name="w2"
net/hidden/weights = ReadVariableOp(w1) dtype=float32
net/hidden/bias = ReadVariableOp(b1) dtype=float32
net/hidden/product = MatMul(x, net/hidden/weights)
net/hidden/sum = BiasAdd(net/hidden/product, net/hidden/bias)
net/hidden/relu = Relu(net/hidden/sum)
net/last/weights = ReadVariableOp(w2) dtype=float32
net/last/product = MatMul(net/hidden/relu, net/last/weights)
net/last/tanh = Tanh(net/last/product)
factors = Qr(net/last/tanh)
y = Neg(factors:1)
"""
NETWORK_FLAGS = [
    "--fetch",
    "y",
    "--feed",
    "x",
    "--mesh",
    "data=2,model=4",
    "--layout",
    "w1=_,model",
]


def text_model(folder, text):
    (folder / "model.gs").write_text(text)
    return folder / "model.gs"


@pytest.fixture
def plan(graphshard, tmp_path):
    """plan(text, *flags) makes a dry run, and returns the report's data and its page's path."""

    def run(model, *flags):
        model = text_model(tmp_path, model) if isinstance(model, str) else model
        data, page = tmp_path / "plan.json", tmp_path / "plan.html"
        graphshard("shard", model, *flags, "--dry-run", "--report", data, "--report", page)
        return json.loads(data.read_text()), page

    return run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser):
    """show(path) opens a page, which must make no request and log nothing until the test ends."""
    context = browser.new_context(offline=True)
    complaints = []

    def open_page(path):
        page = context.new_page()
        page.on("request", lambda r: r.url == path.as_uri() or complaints.append(r.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert complaints == []


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """A saved model with a step of momentum in a loop, and a signature that predicts."""
    module = tf.Module()
    module.w = tf.Variable(tf.ones([16, 8]), name="w")
    module.velocity = tf.Variable(tf.zeros([16, 8]), name="velocity")

    @tf.function
    def layer(x):
        return tf.matmul(x, module.w, name="product")

    def predict(x):
        with tf.name_scope("dense"):
            return {"y": layer(x)}

    def train(x):
        def step(i):
            gradient = tf.matmul(x, tf.tanh(tf.matmul(x, module.w)), transpose_a=True)
            module.w.assign_sub(module.velocity.assign(0.9 * module.velocity + gradient))
            return [i + 1]

        return {"steps": tf.while_loop(lambda i: i < 3, step, [0])[0]}

    spec = tf.TensorSpec([None, 16], name="x")
    signatures = {
        f.__name__: tf.function(f, autograph=False).get_concrete_function(spec)
        for f in (predict, train)
    }
    path = tmp_path_factory.mktemp("trainer") / "model"
    tf.saved_model.save(module, str(path), signatures)
    return path


def tensor_named(data, node):
    return next(tensor for tensor in data["tensors"] if tensor["node"] == node)


def chains(data, node):
    """For each axis: the nodes that lead to the layout's source, then that source."""
    found = {}
    for index in tensor_named(data, node)["causes"]:
        links = [data["causes"][index]]
        while "next" in links[-1]:
            links.append(data["causes"][links[-1]["next"]])
        nodes = [data["tensors"][link["tensor"]]["node"] for link in links]
        found[links[0]["axis"]] = [*nodes, links[-1].get("text", links[-1]["source"])]
    return found


def test_chains_lead_each_axis_to_its_source(plan):
    data, _ = plan(NETWORK, *NETWORK_FLAGS)
    hidden = ["net/hidden/sum", "net/hidden/product"]
    assert chains(data, "net/hidden/sum") == {
        "data": [*hidden, "x", "batch"],
        "model": [*hidden, "w1", "w1=_,model"],
    }
    assert chains(data, "b1") == {"model": ["b1", "net/hidden/product", "w1", "w1=_,model"]}
    assert data["causes"][tensor_named(data, "b1")["causes"][0]]["via"] == "net/hidden/sum"
    assert chains(data, "y") == {}


def test_layouts_are_those_that_the_partitioner_made(plan):
    data, _ = plan(NETWORK, *NETWORK_FLAGS)
    product = tensor_named(data, "net/last/product")
    made, summed = (data["layouts"][i] for i in (product["layout"], *product["resharded"]))
    assert (made["spec"], made["partial"], made["reduction"]) == ("data", ["model"], "sum")
    assert (summed["spec"], summed["partial"]) == ("data", [])
    assert chains(data, "net/last/product")["model"][1] == "net/hidden/relu"
    exchanges = {e["kind"]: (e["axes"], e["nodes"]) for e in data["signatures"][0]["exchanges"]}
    assert exchanges == {
        "all-reduce": (["model"], ["net/last/tanh"]),
        "all-gather": (["data"], ["factors"]),
    }
    assert [(op["node"], op["gathered_bytes"]) for op in data["whole_ops"]] == [("factors", 128)]


def test_a_layout_that_keeps_a_tensor_whole_is_a_source_too(plan):
    data, _ = plan(NETWORK, *NETWORK_FLAGS, "--layout", "b1=_")
    assert chains(data, "b1") == {None: ["b1", "b1=_"]}


@pytest.mark.parametrize("flag", ["shard-update", "shard-weights"])
def test_sharded_state_is_a_source(plan, trainer, flag):
    data, _ = plan(trainer, "--mesh", "data=2,model=2", "--layout", "w=_,model", f"--{flag}")
    found = chains(data, "velocity")
    assert found["data"] == ["velocity", flag]
    assert found["model"][-2:] == ["w", "w=_,model"]
    assert tensor_named(data, "dense/product")["shape"] == [-1, 8]
    assert {e["times"] for e in data["signatures"][1]["exchanges"]} >= {3}
    for tensor in data["tensors"]:
        layout = data["layouts"][tensor["layout"]]
        axes = {axis for cut in layout["cuts"] for axis in cut["axes"]}
        assert axes <= {data["causes"][cause]["axis"] for cause in tensor["causes"]}, tensor


def test_a_dry_run_needs_no_weights_and_plans_the_same(graphshard, trainer, tmp_path):
    flags = ["--mesh", "data=2,model=2", "--layout", "w=_,model", "--json", "--report"]
    real = graphshard("shard", trainer, "-o", tmp_path / "out", *flags, tmp_path / "out/real.json")
    shutil.copytree(trainer, tmp_path / "bare", ignore=shutil.ignore_patterns("variables"))
    unused = ["-o", tmp_path / "unused", "--dry-run"]
    dry = graphshard("shard", tmp_path / "bare", *unused, *flags, tmp_path / "dry.json")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bare", "dry.json", "out"]
    for key in ("devices", "variables", "exchanges", "estimates"):
        assert json.loads(dry.stdout)[key] == json.loads(real.stdout)[key], key
    reports = [json.loads((tmp_path / name).read_text()) for name in ("out/real.json", "dry.json")]
    assert reports[0]["signatures"] == reports[1]["signatures"]
    assert [report["output"] for report in reports] == [str(tmp_path / "out"), None]


def test_bad_report_paths_are_refused_before_anything_is_written(graphshard, trainer, tmp_path):
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "layouts.json").write_text("w=_")
    (tmp_path / "link.html").symlink_to(trainer / "saved_model.pb")
    before = sorted(tmp_path.rglob("*"))
    for report, message in [
        (tmp_path / "plan.txt", ".html or .json"),
        (tmp_path / "folder.html", "not a file"),
        (tmp_path / "layouts.json/plan.html", "not a writable folder"),
        (tmp_path / "layouts.json", "another option names"),
        (tmp_path / "out.html", "in each other's way"),
        (tmp_path / "link.html", "over or into the input"),
        (trainer / "plan.html", "over or into the input"),
    ]:
        flags = ["--mesh", "2", "--layouts", tmp_path / "layouts.json", "--report", report]
        done = graphshard("shard", trainer, "-o", tmp_path / "out.html", *flags, status=2)
        assert message in done.stderr
    assert "--dry-run" in graphshard("shard", trainer, "--mesh", "2", status=2).stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_the_summary_stays_short_on_many_devices(graphshard, tmp_path):
    model = text_model(tmp_path, NETWORK)
    flags = ["--feed", "x", "--fetch", "y", "--mesh", "data=256,model=4", "--layout", "w1=_,model"]
    assert graphshard("shard", model, *flags, "--dry-run").stdout.splitlines()[:3] == [
        "Dry run: a plan for 1024 devices (data=256,model=4)",
        "Variables: 3, of 840 B in all",
        "  168 B (20%) to 252 B (30%) on each device",
    ]


def test_a_failed_run_leaves_the_old_report(graphshard, trainer, tmp_path):
    (tmp_path / "plan.html").write_text("old")
    flags = ["shard", trainer, "--mesh", "2", "--dry-run", "--report", tmp_path / "plan.html"]
    graphshard(*flags, "--force", "--layout", "nothing=data", status=1)
    assert (tmp_path / "plan.html").read_text() == "old"
    graphshard(*flags, "--force")
    assert (tmp_path / "plan.html").read_text().startswith("<!DOCTYPE html>")


def test_the_page_draws_the_json(plan, show):
    data, path = plan(NETWORK, *NETWORK_FLAGS)
    page = show(path)
    assert json.loads(page.locator("#data").text_content()) == data
    expect(page.locator("h1")).to_have_text(
        "On 8 devices, each batch is split 2 ways and all 3 variables 4 ways"
    )
    card = page.locator(".card", has_text="w1")
    assert card.locator("title").all_text_contents() == [
        "[:, 0:3] on device 0, 4",
        "[:, 3:5] on device 1, 5",
        "[:, 5:8] on device 2, 6",
        "[:, 8:10] on device 3, 7",
    ]
    colours = "(all, key) => all.map((element) => getComputedStyle(element)[key])"
    devices = page.locator(".grid button").evaluate_all(colours, "backgroundColor")
    assert len(set(devices)) == 8
    assert card.locator("rect").evaluate_all(colours, "fill") == devices[4:] + devices[:4]
    expect(page.locator("#replicated-list")).to_contain_text("factors")
    expect(page.locator("#collective-list summary")).to_have_count(2)

    # Device 1 has 2 of the 10 hidden units, and device 0 has 3.
    expect(page.locator("#timeline")).to_contain_text("variables: 252 B")
    page.locator(".grid button").nth(1).click()
    expect(page.locator("#timeline")).to_contain_text("variables: 168 B")

    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def test_folding_search_and_the_chain_by_keyboard(plan, show):
    page = show(plan(NETWORK, *NETWORK_FLAGS)[1])
    tree, panel = page.locator("#tree"), page.locator("#explain")
    expect(tree).not_to_contain_text("relu")
    tree.locator("summary", has_text="net/").press("Enter")
    tree.locator("summary", has_text="hidden/").press("Enter")
    expect(tree).to_contain_text("relu:0")
    tree.locator("summary", has_text="net/").press("Enter")
    expect(tree).not_to_contain_text("relu")

    page.keyboard.type("/HIDDEN biasadd")
    expect(tree.locator(".name")).to_have_text(["net/hidden/sum:0"])
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    why = panel.locator(".why", has_text="split along model")
    expect(why.locator(".reason")).to_contain_text("w1=_,model")
    expect(why.locator("button")).to_have_text(["net/hidden/sum:0", "net/hidden/product:0", "w1"])
    why.get_by_role("button", name="w1").click()
    expect(panel.locator("h2")).to_have_text("w1")
    panel.get_by_role("button", name="Back").click()
    expect(panel.locator("h2")).to_have_text("net/hidden/sum:0")
    panel.get_by_role("button", name="net/hidden/relu:0").click()
    expect(panel.locator("h2")).to_have_text("net/hidden/relu:0")
    page.keyboard.press("Escape")
    expect(panel).to_be_hidden()
    expect(tree.locator("button")).to_be_focused()


def test_each_signature_has_its_own_view(plan, show, trainer):
    page = show(plan(trainer, "--mesh", "4", "--batch", "256")[1])
    expect(page.locator("#collective-list")).to_contain_text("all-reduce")
    expect(page.locator("#overview")).to_contain_text("such as the batch's, as 256")
    page.get_by_label("Signature").select_option("predict")
    expect(page.locator("#collective-list")).not_to_contain_text("all-reduce")
    expect(page.locator("#tree summary .name")).to_have_text("dense/")


def test_names_stay_text(plan, show):
    names = [
        "</script><script>console.log(1)</script>",
        "<!--<script>",
        "<img src=x onerror=console.log(2)>",
        "\"'`&amp;\\",
        "@DATA@@SCRIPT@",
        "__proto__/constructor",
        "é\u2028\u202e.",
    ]
    lines = ["x = Placeholder dtype=float32 shape=shape[4,4]"]
    last = "x"
    for i, name in enumerate([*(name.encode() for name in names), b"bad\xff\xc3"]):
        escaped = "".join(f"\\{byte:03o}" for byte in name)
        lines += [
            f'v{i} = VarHandleOp dtype=float32 shape=shape[4,4] shared_name="v{escaped}"',
            f"read{i} = ReadVariableOp(v{i}) dtype=float32",
            f"product{i} = MatMul({last}, read{i})",
            f'"{escaped}" = MatrixInverse(product{i})',
        ]
        last = f'"{escaped}"'
    text = "\n".join([*lines, f"y = Neg({last})"])
    flags = ["--feed", "x", "--fetch", "y", "--mesh", "2", "--layout", "v*=_,data"]
    page = show(plan(text, *flags, "--layout", "x=_", "--layout", "v<img*>=_,data")[1])
    names.append("bad\ufffd\ufffd")
    assert sorted(page.locator("#replicated-list .name").all_text_contents()) == sorted(names)
    for name in names:
        page.get_by_label("Filter variables").fill(name.replace("\u2028", " "))
        assert page.locator(".card .name").all_text_contents() == ["v" + name]
    page.get_by_label("Filter variables").fill("<img")
    page.locator(".card").click()
    expect(page.locator("#explain .reason")).to_contain_text("v<img*>=_,data")
    assert page.locator("img, script").count() == 2


def test_a_large_plan_renders_only_what_is_open(plan, show):
    """50,000 nodes and 175 billion parameters on 1,024 devices."""
    lines, last = ["x = Placeholder dtype=float32 shape=shape[1024,42720]"], "x"
    for layer in range(96):
        lines += [
            f'w{layer} = VarHandleOp dtype=float32 shape=shape[42720,42720] shared_name="w{layer}"',
            f"l{layer}/read = ReadVariableOp(w{layer}) dtype=float32",
            f"l{layer}/n0 = MatMul({last}, l{layer}/read)",
            *(f"l{layer}/n{i + 1} = Tanh(l{layer}/n{i})" for i in range(520)),
        ]
        last = f"l{layer}/n520"
    flags = ["--feed", "x", "--fetch", last, "--mesh", "data=32,model=32"]
    data, path = plan("\n".join(lines), *flags, "--layout", "w*=data,model")
    assert len(data["tensors"]) > 50_000
    assert sum(variable["bytes"] for variable in data["variables"]) > 4 * 175e9
    page = show(path)
    expect(page.locator(".card .name")).to_have_text("w*")
    for scope in ("l*/", "l3/", "n*"):
        page.locator("#tree").get_by_text(scope, exact=True).click()
    innermost = page.locator("#tree .inside .inside .inside")
    expect(innermost.locator(".tensor")).to_have_count(25)
    innermost.locator(".more").click()
    expect(innermost.locator(".tensor")).to_have_count(75)
    assert page.locator("*").count() < 2500

    page.get_by_label("Search tensors").fill("tanh")
    expect(page.locator("#tensor-count")).to_contain_text("49,920 of")
    page.get_by_label("Search tensors").fill(last)
    page.locator("#tree .tensor").click()
    why = page.locator(".why", has_text="split along data")
    expect(why.locator("li")).to_have_count(6)
    why.get_by_role("button", name="more steps").click()
    expect(why.locator("li")).to_have_count(56)
    assert page.locator("*").count() < 2500


STAGES = ["--mesh", "stage=2,data=2", "--pipeline", "stage"]


@pytest.fixture(scope="module")
def deep_trainer(tmp_path_factory):
    """Six layers, whose loss needs the whole batch's mean."""
    weights = [tf.Variable(tf.eye(64), name=f"w{i}") for i in range(6)]

    def step(x):
        with tf.GradientTape() as tape:
            for w in weights:
                x = tf.tanh(x @ w)
            loss = tf.reduce_sum((x - tf.reduce_mean(x, 0, name="centre")) ** 2)
        for w, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            w.assign_sub(gradient)
        return loss

    path = tmp_path_factory.mktemp("deep") / "model"
    return export(path, step, {"x": tf.zeros([4096, 64])}, weights)


def test_the_summary_names_barriers_stages_and_what_is_recomputed(graphshard, deep_trainer):
    flags = ["shard", deep_trainer, *STAGES, "--micro-batches", "8", "--dry-run"]
    text = graphshard(*flags).stdout
    assert "Micro-batches: 8\n" in text and "Stages: 2 along stage; the bubble is" in text
    assert re.search(r"Barrier in .*centre \(Mean\) needs the whole batch; .* is kept", text)
    assert "of the products run again" in text and "--recompute" not in text
    assert re.search(r"1 on devices 2, 3: busy for .*; w", text)

    kept, again = (
        json.loads(graphshard(*flags, "--json", *more).stdout) for more in ([], ["--recompute"])
    )
    stages = [v["stage"] for v in sorted(kept["variables"], key=lambda v: v["name"])]
    assert stages == sorted(stages) and set(stages) == {0, 1}
    # A device's rows of one tensor, for the price of repeating products.
    assert kept["barriers"][0]["kept_bytes"] == 2048 * 64 * 4
    assert 0 < kept["barriers"][0]["repeated_share"] <= 6 / 17
    (sent,) = (each for each in kept["exchanges"] if each["kind"] == "send")
    # Each micro-batch's activations go ahead, or their gradients back.
    assert sent["count"] >= 8 and sent["bytes"] >= 2048 * 64 * 4
    plain, recomputing = kept["estimates"][0], again["estimates"][0]
    assert plain["recomputed_seconds"] < recomputing["recomputed_seconds"]
    # What is computed again is no useful work.
    useful = [each["share_of_peak"] * each["seconds"] for each in (plain, recomputing)]
    assert useful == pytest.approx([17 * 2 * 4096 * 64 * 64 / 80e9 / 4] * 2)


def test_the_summary_offers_recomputation_where_barriers_keep_much(graphshard, tmp_path):
    weights = [tf.Variable(tf.eye(512), name=f"w{i}") for i in range(3)]

    def gradients(x):
        with tf.GradientTape() as tape:
            for w in weights:
                x = tf.tanh(x @ w)
            mean, variance = map(tf.stop_gradient, tf.nn.moments(x, 0))
            loss = tf.reduce_sum(tf.square(x - mean) / variance)
        return tape.gradient(loss, weights)

    model = export(tmp_path / "model", gradients, {"x": tf.zeros([512, 512])}, weights)
    flags = ["shard", model, "--mesh", "1", "--micro-batches", "8", "--dry-run"]
    assert "--recompute would keep 2.0 MiB less" in graphshard(*flags).stdout
    summaries = (json.loads(graphshard(*flags, "--json", *f).stdout) for f in ([], ["--recompute"]))
    kept, less = (sum(b["kept_bytes"] for b in each["barriers"]) for each in summaries)
    assert kept - less == 2 * 2**20


def test_the_page_draws_the_stages(plan, show, deep_trainer):
    data, path = plan(deep_trainer, *STAGES, "--micro-batches", "4", "--recompute")
    (signature,) = data["signatures"]
    for stage in (0, 1):
        spans = sorted((s["start"], s["end"]) for s in signature["spans"] if s["stage"] == stage)
        assert all(a[1] <= b[0] + 1e-9 for a, b in itertools.pairwise(spans))
        assert spans[-1][1] <= signature["seconds"] + 1e-9
    assert [each["name"] for each in data["compared"][:2]] == ["this plan", "one device"]
    assert {axis for cut in data["layouts"][-1]["cuts"] for axis in cut["axes"]} <= {"data"}

    page = show(path)
    expect(page.locator(".lanes rect:not(.again)")).to_have_count(len(signature["spans"]))
    expect(page.locator(".lanes .again").first).to_be_visible()
    expect(page.locator("#barrier-list")).to_contain_text("centre")
    expect(page.locator("#recomputed-list")).to_contain_text("MatMul")
    expect(page.locator("#compared-list .plan:not(.titles)")).to_have_count(len(data["compared"]))
    page.locator(".grid button").last.click()
    expect(page.locator("#collective-stage")).to_contain_text("stage 1")
    page.locator("#stage-list summary").last.click()
    page.locator("#stage-list").get_by_role("button", name="w5").click()
    expect(page.locator("#explain")).to_contain_text("stage 1")


def test_a_timeline_does_not_grow_with_the_micro_batches(plan, deep_trainer):
    few, many = (
        plan(deep_trainer, *STAGES, "--micro-batches", count)[0]["signatures"][0]
        for count in ("1024", "2048")
    )
    assert len(many["spans"]) <= len(few["spans"]) + 8
    assert max(span["micro_batch"] or 0 for span in many["spans"]) == 2047
