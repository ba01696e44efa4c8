"""Full disks, signals and links leave the input, earlier outputs and other files alone."""

import os
import shutil
import signal
import subprocess

import pytest
from capped import run_capped
from conftest import COMMAND
from outputs import read_saved_model, write_saved_model

GRAPH = "x = Placeholder dtype=float32 shape=shape[8,4]\ny = Neg(x)\n"
ENDS = ["--feed", "x", "--fetch", "y"]
INDEX = b"rows" * 2000 + bytes.fromhex("57fb808b247547db")
DATA = "variables/variables.data-00000-of-00001"
ASSETS = 2000


def contents(folder):
    """All that lies in it, without following links."""
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        )
        for path in folder.rglob("*")
    }


@pytest.fixture
def model(graphshard, tmp_path, monkeypatch):
    """A SavedModel in the current folder. No command looks into its checkpoint."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "graph.gs").write_text(GRAPH)
    graphshard("opt", "graph.gs", "-o", "model", *ENDS)
    (tmp_path / "model/variables/variables.index").write_bytes(INDEX)
    (tmp_path / "model" / DATA).write_text("weights")
    (tmp_path / "model/assets").mkdir()
    return tmp_path / "model"


def name_asset(model, filename):
    saved = read_saved_model(model)
    saved.meta_graphs[0].asset_file_def.add(filename=filename).tensor_info.name = "x:0"
    write_saved_model(model, saved)


@pytest.mark.parametrize(
    ("flags", "room"),
    [
        (["-o", "out", "--force"], 10),
        (["-o", "out", "--force"], len(INDEX) - 1),
        (["-o", "out.pb", "--force"], 10),
        (["--dry-run", "--report", "plan.html"], 10),
        (["--dry-run", "--report", "plan.json"], 10),
        (["--dry-run", "--auto", "--save-layouts", "layouts"], 10),
        (["--dry-run", "--dump-dir", "dumps"], 10),
    ],
)
def test_a_full_disk_leaves_all_as_it_was(graphshard, model, tmp_path, flags, room):
    graphshard("shard", model, "--mesh", 2, *flags)
    before = contents(tmp_path)
    done = run_capped("shard", model, "--mesh", 4, *flags, file_size=room)
    assert done.returncode == 1 and "File too large" in done.stderr
    assert contents(tmp_path) == before


def stopped_while_writing(arguments, folder):
    """The command, halted with its output half built. None if it was too quick."""
    child = subprocess.Popen(
        ["env", "--default-signal", COMMAND, *arguments], stdout=subprocess.DEVNULL
    )
    while not any(folder.glob(".graphshard-*/new/assets")):
        if child.poll() is not None:
            return None
    os.kill(child.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    if 0 < len(list(folder.glob(".graphshard-*/new/assets/*"))) < ASSETS:
        return child
    child.send_signal(signal.SIGCONT)
    child.wait()
    return None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_the_earlier_output(model, tmp_path, number):
    for i in range(ASSETS):
        (model / f"assets/{i}").hardlink_to(tmp_path / "graph.gs")
    before, out = contents(model), tmp_path / "out"
    for _ in range(100):
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        (out / "earlier").write_text("whole")
        if child := stopped_while_writing(
            ["shard", model, "-o", out, "--force", "--mesh=4"], tmp_path
        ):
            break
    child.send_signal(number)
    child.send_signal(signal.SIGCONT)
    assert child.wait() == -number
    assert contents(model) == before and contents(out) == {"earlier": b"whole"}
    assert any(tmp_path.glob(".graphshard-*")) == (number == signal.SIGKILL)


@pytest.mark.parametrize("name", ["../../graph.gs", "a/../../../graph.gs", "{folder}/graph.gs"])
def test_an_asset_cannot_be_named_outside(graphshard, model, tmp_path, name):
    name_asset(model, name.format(folder=tmp_path))
    before = contents(tmp_path)
    assert "outside" in graphshard("opt", model, "-o", "out", status=1).stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("link", [DATA, "variables", "assets", "assets/a", "assets.extra", "debug"])
def test_what_a_link_leads_to_is_not_packed(graphshard, model, tmp_path, link):
    private = shutil.copytree(model / "variables", tmp_path / "private")
    secret = private / DATA.removeprefix("variables/")
    secret.write_text("secret")
    if (model / link).exists():
        (model / link).rename(tmp_path / "moved")
    (model / link).symlink_to(secret if "/" in link else private)
    before = contents(private)
    graphshard("shard", model, "-o", "out", "--mesh", 2)
    packed = contents(tmp_path / "out").values()
    assert b"secret" not in packed and {secret, private} & set(packed)
    graphshard("shard", model, "-o", "out", "--mesh", 4, "--force")
    assert contents(private) == before


@pytest.mark.parametrize("link", ["variables/variables.index", "saved_model.pb"])
@pytest.mark.parametrize("is_pipe", [False, True])
def test_a_link_to_something_else_is_refused(model, tmp_path, link, is_pipe):
    other = tmp_path / "other"
    os.mkfifo(other) if is_pipe else other.write_bytes(b"\0secret")
    (model / link).unlink()
    (model / link).symlink_to(other)
    assert run_capped("opt", model, "-o", "out").returncode == 1
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_file_names_only_its_neighbours(graphshard, model, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoint").write_text(
        f'model_checkpoint_path: "{model}/variables/variables"'
    )
    done = graphshard("opt", "graph.gs", "--checkpoint", "run", "-o", "out", status=1)
    assert "holds no checkpoint" in done.stderr


def test_force_spares_a_folder_that_the_input_links_into(graphshard, model, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/words").write_text("red")
    (model / "assets/words").symlink_to(tmp_path / "out/words")
    name_asset(model, "words")
    assert "the input" in graphshard("opt", model, "-o", "out", "--force", status=2).stderr
    assert (model / "assets/words").read_text() == "red"


@pytest.mark.parametrize(
    "command",
    [
        ["inspect"],
        ["opt", "-o", "out", "--passes", "inline,prune", *ENDS],
        ["lower", "-o", "out", *ENDS],
        ["shard", "-o", "out", "--mesh", 2, "--auto", "--report", "plan.html", *ENDS],
    ],
)
def test_only_verify_runs_a_model(graphshard, model, tmp_path, command):
    writer = f'path = Const value=string[]{{"{tmp_path}/written"}}\nwrite = WriteFile(path, path)\n'
    (tmp_path / "writer.gs").write_text(writer + GRAPH.replace("(x)", "(x, ^write)"))
    graphshard(*command, "writer.gs")
    assert not (tmp_path / "written").exists()
