"""A quick run of tests/random_programs. `./dev random` makes long ones."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from conftest import COMMAND, PACKAGE_PATH, ROOT
from op_cases.language import raw

from tests.random_programs.control import loop, mixed, open_scope
from tests.random_programs.failures import History, may_fail
from tests.random_programs.program import Block, unchanged
from tests.random_programs.scope import Generator, Scope

SHARD_FEATURES = "failure threads compiled container separable_effect partial_fetch many_results"
OVER_TIME = "micro_batches recompute pipeline network"

# Puts the first two pieces of each join in the wrong order.
SABOTEUR = """#!/bin/sh
[ "$1" = shard ] || exec {command} "$@"
{command} "$@" && {command} opt "$4" -o "$4.gs" --force >&2 || exit
sed -Ei 's/ConcatV2\\(([^,]*), ([^,]*),/ConcatV2(\\2, \\1,/' "$4.gs"
{command} opt "$4.gs" -o "$4" --force >&2
"""


def run(*arguments, command=COMMAND):
    paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests/python"), *PACKAGE_PATH])
    environment = os.environ | {"GRAPHSHARD": str(command), "PYTHONPATH": paths}
    words = [sys.executable, "-m", "random_programs", *map(str, arguments)]
    return subprocess.run(words, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("kind", "seeds", "features"),
    [
        ("shard", range(100), SHARD_FEATURES),
        ("network --over-time always", range(12), OVER_TIME),
        ("lower", range(25), "container"),
        ("reshard", range(5, 171, 40), ""),
        ("shard --gpus", range(110, 150), "gpus"),
        ("lower --gpus", range(25, 50), "gpus"),
        ("shard --stablehlo", [*range(20), 1000089, 1000655, 1101131], "stablehlo failure"),
        ("lower --stablehlo", range(15), "stablehlo"),
    ],
    ids=[
        "shard",
        "network",
        "lower",
        "reshard",
        "shard_on_gpus",
        "lower_on_gpus",
        "stablehlo",
        "lower_as_stablehlo",
    ],
)
def test_programs_agree_with_tensorflow(kind, seeds, features):
    done = run("--kind", *kind.split(), "--seeds", *seeds)
    assert done.returncode == 0, done.stdout + done.stderr
    share = 0.4 if "stablehlo" in kind else 0.7
    assert int(re.search(r"(\d+) agreed", done.stdout)[1]) >= share * len(seeds)
    assert set(features.split()) <= set(re.findall(r"\w+", re.search("Among.*", done.stdout)[0]))


def test_what_a_failed_loop_may_leave_in_its_variables():
    s = Scope(Generator(0, {}, 1))
    ordered, unordered, dependent, outside = (s.variable(np.float32(0)) for _ in range(4))
    x = s.source([2, 2], tf.float32, lambda shape, _: np.full(shape, 2.0))
    inner, (carried,) = open_scope(s, [x])
    counter, add = inner.parameter([tf.constant(0)]), raw("AssignAddVariableOp")
    inner.add(add, ordered, 1.0)
    inner.add(add, unordered, 1.0)
    y = inner.add(may_fail, x, s.indices([3, 2], 2), counter, [ordered], how="gather")
    inner.add(add, ordered, 10.0)
    inner.add(add, dependent, inner.add(mixed, tf.zeros([]), y))
    s.add(loop, Block([counter, carried], inner.steps, [y]), 3, x, shapes="kept")
    s.add(add, unordered, 100.0)
    s.add(add, outside, 1.0)

    history = History(Block([], s.steps, []), s.generator.variables, 1, unchanged)
    left = [history.values[w] for w in (ordered, unordered, dependent, outside)]
    assert left == [[12], [1, 2], [1], [0, 1]]


def test_a_wrong_result_is_found_and_shrunk(tmp_path):
    saboteur = tmp_path / "saboteur"
    saboteur.write_text(SABOTEUR.format(command=COMMAND))
    saboteur.chmod(0o755)
    done = run(12, "--shrink", 1, "--over-time", "never", command=saboteur)
    assert done.returncode == 1, done.stdout + done.stderr
    assert done.stdout.count("wrong: ") >= 3
    shrunk = re.search(r"wrong: .*?return", done.stdout, re.DOTALL)[0]
    assert 1 <= shrunk.count("] = ") <= 2
