"""The wheel and the git URL, each in a new virtual environment."""

import re
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# What every manylinux system has.
SYSTEM_LIBRARY = r"lib(c|m|gcc_s|stdc\+\+|z)\.so"


class Environment:
    def __init__(self, run, folder):
        run(sys.executable, "-m", "venv", folder)
        self.folder, self.python = folder, folder / "bin/python"
        self.command = folder / "bin/graphshard"
        (self.packages,) = folder.glob("lib/python*/site-packages")

    def borrow_tensorflow(self):
        (self.packages / "tensorflow.pth").write_text(sysconfig.get_path("purelib"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def environment(request, run, source, tmp_path_factory):
    made = Environment(run, tmp_path_factory.mktemp(request.param))
    made.is_wheel = request.param == "wheel"
    (wheel,) = ROOT.glob("dist/graphshard-*manylinux*.whl")
    run(made.python, "-m", "pip", "install", wheel if made.is_wheel else f"git+file://{source}")
    return made


def test_the_command_is_native_and_of_the_package_s_version(run, environment):
    assert environment.command.read_bytes().startswith(b"\x7fELF")
    code = "import importlib.metadata as m; print('graphshard', m.version('graphshard'))"
    assert run(environment.command, "--version") == run(environment.python, "-c", code)


def test_the_module_works_without_tensorflow(run, environment, model):
    code = (
        "import sys, graphshard\n"
        f"print(graphshard.__file__, graphshard.inspect({str(model)!r}))\n"
        "assert 'tensorflow' not in sys.modules"
    )
    printed = run(environment.python, "-c", code)
    assert printed.startswith(str(environment.packages))
    assert "serving_default" in printed
    assert (environment.packages / "graphshard/py.typed").exists()


def test_libraries_come_from_the_wheel(run, environment):
    binaries = [environment.command]
    if environment.is_wheel:
        binaries += [next(environment.packages.glob("graphshard/_core*.so"))]
    for binary in binaries:
        libraries = re.findall(r"(\S+) => (\S+)", run("ldd", binary))
        assert libraries
        for name, path in libraries:
            assert re.match(SYSTEM_LIBRARY, name) or path.startswith(str(environment.folder)), name


def test_the_command_shards_and_finds_the_environment_s_python(run, environment, model):
    out = environment.folder / "sharded"
    run(environment.command, "shard", model, "-o", out, "--mesh", "model=2", "--layout", "w=model")
    environment.borrow_tensorflow()
    link = environment.folder.parent / f"link-{environment.folder.name}"
    link.symlink_to(environment.command)
    assert "Verdict: same" in run(link, "verify", model, out)


def test_the_readme_s_program_trains(run, environment):
    environment.borrow_tensorflow()
    program = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[-1]
    printed = run(environment.python, "-c", f"{program}\nprint(graphshard.__file__)")
    losses = [float(loss) for loss in re.findall(r"^loss (.*)", printed, re.MULTILINE)]
    assert losses[-1] < 0.9 * losses[0]
    assert str(environment.packages / "graphshard") in printed


@pytest.mark.parametrize("page", ["README.md", "docs/install.md"])
def test_the_manual_lists_the_system_packages(page):
    needed = re.findall(
        r"note_if_missing\(\w+ ([\w-]+)\)", (ROOT / "cmake/dependencies.cmake").read_text()
    )
    listed = re.search(r"apt-get install (.*\n.*)", (ROOT / page).read_text())[1].split()
    assert set(listed) == {"g++", "\\", *needed}


def test_missing_system_packages_are_named(run, source, tmp_path):
    python = Environment(run, tmp_path).python
    hidden = [f"-Ccmake.define.CMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("absl", "fmt")]
    printed = run(python, "-m", "pip", "install", *hidden, f"git+file://{source}", fails=True)
    assert "sudo apt-get install libabsl-dev libfmt-dev\n" in printed
