"""A C++ project outside the checkout, against the installed library."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("GRAPHSHARD_BUILD", "build/release")


@pytest.fixture(scope="module")
def prefix(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_the_example_rewrites_and_shards_a_model(run, prefix, model, compiler, tmp_path):
    project = shutil.copytree(ROOT / "examples/cpp", tmp_path / "project")
    build, rewritten, sharded = tmp_path / "build", tmp_path / "rewritten", tmp_path / "sharded"
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={compiler}"]
    run("cmake", "-G", "Ninja", "-S", project, "-B", build, *options)
    run("cmake", "--build", build)

    printed = run(build / "custom_pass", model, rewritten, sharded, "data=4")
    assert "Rewrote 1 division(s)" in printed
    assert "for 4 devices" in printed
    assert "Rsqrt" in run(prefix / "bin/graphshard", "inspect", sharded, "--json")
    run(
        "env",
        f"GRAPHSHARD_PYTHON={sys.executable}",
        prefix / "bin/graphshard",
        "verify",
        model,
        sharded,
    )
    assert "absent" in run(build / "custom_pass", "absent", rewritten, sharded, "4", fails=True)


def test_each_header_stands_alone_in_cpp17(run, prefix):
    headers = sorted(prefix.glob("include/graphshard/*.h"))
    assert len(headers) == len(list(ROOT.glob("include/graphshard/*.h"))) > 0
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", f"-I{prefix}/include"]
    for header in headers:
        run("g++", *flags, "-include", header, "-xc++", os.devnull)


def test_another_version_is_refused(run, prefix, tmp_path):
    lines = [
        "cmake_minimum_required(VERSION 3.25)",
        "project(p CXX)",
        "find_package(graphshard 99 REQUIRED)",
    ]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    options = ["-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"]
    printed = run("cmake", "-S", tmp_path, "-B", tmp_path / "build", *options, fails=True)
    assert "considered but not accepted" in printed
