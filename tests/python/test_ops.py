"""Every op of the tables, split in every way, against TensorFlow on the unsharded graph.

OPS='Conv*' narrows it to some ops.
"""

import ctypes
import json
import os
from fnmatch import fnmatchcase

import pytest
from conftest import ROOT
from op_batch import MODES, Batch, applies
from op_cases import CASES, plain_cases

FAMILIES = ["plain", *dict.fromkeys(case.family for case in CASES)]
# They need a checkpoint, a layout or XLA, which the tests of whole models have.
TESTED_WITH_MODELS = {
    "RestoreV2",
    "SaveV2",
    "RelayoutLike",
    "XlaDynamicSlice",
    "XlaDynamicUpdateSlice",
}
# test_gpu_kernels.py puts plain ops in their place.
OF_CUDNN = {f"CudnnRNN{kind}{version}" for kind in ("", "Backprop") for version in ("", "V2", "V3")}
WITHOUT_CPU_KERNEL = OF_CUDNN | {"Conv2DBackpropFilterV2", "Conv2DBackpropInputV2", "TopK"}


@pytest.fixture(scope="module", autouse=True)
def _poisoned_memory():
    """Some kernels leave a result unset if an operand is empty; it must not be zero by luck."""
    perturb, libc = -6, ctypes.CDLL(None)
    libc.mallopt(perturb, 0x81)
    yield
    libc.mallopt(perturb, 0)


@pytest.fixture(scope="module")
def tables(graphshard):
    return json.loads(graphshard("ops", "--json").stdout)


@pytest.fixture(scope="module")
def cases(tables):
    return CASES + plain_cases(tables, {op for case in CASES for op in case.ops})


def has_cases(family, mode):
    if family == "plain":  # They come from the command's tables.
        return mode.unknown != "."
    return any(case.family == family and applies(case, mode) for case in CASES)


@pytest.mark.parametrize(
    ("family", "mode"),
    [(family, mode) for family in FAMILIES for mode in MODES if has_cases(family, mode)],
    ids=str,
)
def test_split_ops_agree_with_tensorflow(family, mode, cases, graphshard, tmp_path):
    pattern = os.environ.get("OPS", "*")
    chosen = [
        c for c in cases if c.family == family and any(fnmatchcase(o, pattern) for o in c.ops)
    ]
    batch = Batch(chosen, mode, graphshard, tmp_path, old=family == "deprecated")
    if not batch.instances and pattern != "*":
        pytest.skip(f"no case for {pattern}")
    if faults := batch.run():
        pytest.fail("\n".join(faults), pytrace=False)


def test_every_op_that_can_be_split_has_a_case(tables, cases):
    tested = {op for case in cases for op in case.ops} | TESTED_WITH_MODELS | WITHOUT_CPU_KERNEL
    assert (
        sorted(entry["op"] for entry in tables if entry["splits"] and entry["op"] not in tested)
        == []
    )


def test_the_page_of_ops_is_current(graphshard):
    page = (ROOT / "docs/ops.md").read_text()
    assert page == graphshard("ops", "--markdown").stdout, (
        "run: graphshard ops --markdown > docs/ops.md"
    )
