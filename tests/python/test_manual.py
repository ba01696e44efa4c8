"""The manual's commands and snippets run, and its flags and links exist."""

import re
import shutil
import subprocess
import textwrap

import pytest
import tensorflow as tf
from conftest import COMMAND, ROOT
from sharding import v1
from tensorflow.python.tpu.ops import tpu_ops

from examples import transformer
from tools.command_reference import reference

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?P<skipped><!-- not run: [^>]+ -->\n\n?)?"
    r"(?:^```(?P<language>\w*)\n(?P<fenced>(?s:.*?))^```|(?P<indented>(?:^ {4}.*\n)+))",
    re.MULTILINE,
)
COMMAND_LINE = re.compile(r"^ *((?:graphshard (?:[a-z]+ |--)|echo )(?:.*\\\n)*.*)", re.MULTILINE)
LINK = re.compile(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)")
# A synopsis; a server, which test_clusters.py runs out of the network's reach; a long measurement.
NOT_RUN = re.compile(r"\b(MODEL|OPTIONS)\b|^graphshard (worker|calibrate|layouts)|\[-h\]")


def steps_of(page):
    """("shell" or "python", its text), in order."""
    for block in BLOCK.finditer(page.read_text()):
        text = block["fenced"] or textwrap.dedent(block["indented"] or "")
        if block["skipped"]:
            continue
        if block["language"] == "python":
            yield "python", text
        else:
            lines = COMMAND_LINE.findall(text)
            yield from (("shell", line) for line in lines if not NOT_RUN.search(line))


def export_transformer(path):
    sizes, module = transformer.Sizes(layers=1, width=16, batch=8, length=4), tf.Module()
    trainer = transformer.Trainer(
        sizes, lambda name, value: tf.Variable(value, name=name.replace("tokens", "table"))
    )
    module.state = [trainer.weights, trainer.means, trainer.squares, trainer.steps]
    specs = {key: tf.TensorSpec(x.shape, x.dtype) for key, x in transformer.batch(sizes).items()}
    step = tf.function(trainer.step, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(module, str(path), step)


def export_tpu_model(folder):
    with tf.Graph().as_default() as graph:
        w = v1.get_variable("w", [4, 4], use_resource=True)

        def replica():
            (x,) = tpu_ops.infeed_dequeue_tuple([tf.float32], [[2, 4]])
            return tf.matmul(x, w, name="model/logits")

        tf.identity(v1.tpu.shard(replica, num_shards=2)[0], name="logits")
        saver = v1.train.Saver()
        for name in ("model.pb", "train.pb"):
            (folder / name).write_bytes(graph.as_graph_def().SerializeToString())
        for name in ("model.ckpt.meta", "train.meta"):
            saver.export_meta_graph(str(folder / name))
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable("w", [4, 4], use_resource=True)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(folder / "model.ckpt"), write_meta_graph=False)


@pytest.fixture(scope="module")
def models(graphshard, tmp_path_factory):
    """A folder with the models that the manual takes for granted."""
    folder = tmp_path_factory.mktemp("models")
    export_transformer(folder / "model")
    graphshard("shard", folder / "model", "-o", folder / "sharded", "--mesh", "2")
    export_tpu_model(folder)
    source = [folder / "model.ckpt.meta", "--checkpoint", folder / "model.ckpt"]
    graphshard("opt", *source, "-o", folder / "tpu_model", "--fetch", "logits")
    text = folder / "frozen.gs"
    text.write_text("x = Placeholder dtype=float32 shape=shape[?,2]\ny = Tanh(x)\n")
    graphshard("opt", text, "-o", folder / "frozen.pb")
    (folder / "megatron.txt").write_text("\n".join(transformer.layout_flags()[1::2]))
    (folder / "bin").mkdir()
    (folder / "bin/graphshard").symlink_to(COMMAND)
    return folder


@pytest.fixture(scope="module")
def verified():
    """The `verify` commands that have run on the given models: each costs a TensorFlow process."""
    return set()


@pytest.mark.parametrize("page", [p for p in PAGES if any(steps_of(p))], ids=lambda p: p.stem)
def test_commands_and_snippets_run(page, models, verified, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "page", symlinks=True))
    monkeypatch.setenv("PATH", str(models / "bin"), prepend=":")
    names = {"tf": tf}
    for number, (kind, text) in enumerate(steps_of(page)):
        if kind == "python":
            # AutoGraph reads a function's source.
            (source := tmp_path / f"snippet_{number}.py").write_text(text)
            exec(compile(text, source, "exec"), names)
        elif text not in verified:
            # Commands that follow each other may be alternatives.
            line = text.replace(" -o ", " --force -o ")
            done = subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True)
            assert done.returncode == 0, (text, done.stderr.decode())
            if text.startswith("graphshard verify"):
                verified.add(text)


def test_the_patterns_find_the_readmes_steps_and_links():
    assert {kind for kind, _ in steps_of(ROOT / "README.md")} == {"shell", "python"}
    assert ("docs/limits.md", "") in LINK.findall((ROOT / "README.md").read_text())


def test_the_command_reference_is_the_help():
    assert (ROOT / "docs/commands.md").read_text() == reference(str(COMMAND))


def test_every_command_has_examples():
    for section in (ROOT / "docs/commands.md").read_text().split("\n## "):
        assert "Examples:" in section, section


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_flags_and_links_exist(page):
    text = page.read_text()
    flags = set(re.findall(r"--[a-z][a-z0-9-]+", (ROOT / "docs/commands.md").read_text()))
    for line in [*COMMAND_LINE.findall(text), *re.findall(r"`(?:graphshard |--)[^`]+`", text)]:
        assert set(re.findall(r"--[a-z][a-z0-9-]+", line)) <= flags, line
    for path, anchor in LINK.findall(text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
