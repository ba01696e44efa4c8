"""The op tables' cases as StableHLO, run by JAX, against TensorFlow on the unsharded graph.

OPS='Conv*' narrows it to some ops, and ALL_LAYOUTS=1 splits each case in every way and mode.
"""

import contextlib
import copy
import json
import os
import re
from fnmatch import fnmatchcase

import pytest
import tensorflow as tf
from conftest import ROOT
from op_batch import MODES, Batch, Variant, applies
from op_cases import CASES, plain_cases

import graphshard as gs

FAMILIES = ["plain", *dict.fromkeys(case.family for case in CASES)]
IS_THOROUGH = bool(os.environ.get("ALL_LAYOUTS"))
TRIED = [m for m in MODES if not m.on_gpus and (IS_THOROUGH or m.name == "uneven")]
TRANSLATED = set(
    re.findall(r"`(\w+)`", (ROOT / "docs/ops.md").read_text().split("## StableHLO")[1])
)
# Their shapes follow from values that these cases feed, or they are forms that XLA lacks.
REFUSED = re.compile(
    "a shape depends on the values|several diagonals|moves along the batch or the channels"
    "|XLA has no string|divides rows of integers|sorted=False"
)


class JaxSession(contextlib.closing):
    def __enter__(self):
        return self

    def run(self, fetches, feeds):
        try:
            got = self.thing({name.removesuffix(":0"): x for name, x in feeds.items()})
        except Exception as error:
            raise ValueError(f"{type(error).__name__}: {error}") from error
        return {k: [got[name.removesuffix(":0")] for name in names] for k, names in fetches.items()}


class JaxBatch(Batch):
    def _variants(self):
        """XLA is slow to compile, so by default each case is split in one way."""
        variants = []
        for number, instance in enumerate(self.instances):
            # Sines and logarithms differ in their last digit.
            if any("Normal" in op for op in instance.case.ops):
                instance.case = copy.copy(instance.case)
                instance.case.exact = False
            ways = instance.layouts() or [({}, False)]
            letters = len(instance.case.letters) or 1
            chosen = ways if IS_THOROUGH else [ways[number % letters]]
            variants += [Variant(instance, k, way, False) for k, (way, _) in enumerate(chosen)]
        return variants

    def _graph_of(self, variants):
        """A folder's variables need first values."""
        graph_def = super()._graph_of(variants)
        for node in [node for node in graph_def.node if node.op == "VarHandleOp"]:
            dtype, shape = node.attr["dtype"], tf.TensorShape(node.attr["shape"].shape)
            zeros = graph_def.node.add(name=f"{node.name}/zeros", op="Const", attr={"dtype": dtype})
            zeros.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0, dtype.type, shape))
            names = {"name": f"{node.name}/Assign", "input": [node.name, zeros.name]}
            graph_def.node.add(op="AssignVariableOp", attr={"dtype": dtype}, **names)
        return graph_def

    def _shard(self, variants):
        return self._compile(variants, "out", "--emit", "stablehlo")[0], []

    def _open(self, sharded):
        return JaxSession(gs.load(sharded))


@pytest.fixture(scope="module")
def cases(graphshard):
    tables = json.loads(graphshard("ops", "--json").stdout)
    every = CASES + plain_cases(tables, {op for case in CASES for op in case.ops})
    return [case for case in every if TRANSLATED.issuperset(case.ops)]


def has_cases(family, mode):
    if family == "plain":
        return mode.unknown != "."
    own = (case for case in CASES if case.family == family and applies(case, mode))
    return any(TRANSLATED.issuperset(case.ops) for case in own)


@pytest.mark.parametrize(
    ("family", "mode"), [(f, m) for f in FAMILIES for m in TRIED if has_cases(f, m)], ids=str
)
def test_translated_ops_agree_with_tensorflow(family, mode, cases, graphshard, tmp_path):
    pattern = os.environ.get("OPS", "*")
    chosen = [
        c for c in cases if c.family == family and any(fnmatchcase(o, pattern) for o in c.ops)
    ]
    batch = JaxBatch(chosen, mode, graphshard, tmp_path, old=family == "deprecated")
    if not batch.instances and pattern != "*":
        pytest.skip(f"no case for {pattern}")
    faults = batch.run()
    refused = [fault for fault in faults if REFUSED.search(fault)]
    print(*refused, sep="\n")
    if faults := [fault for fault in faults if fault not in refused]:
        pytest.fail("\n".join(faults), pytrace=False)
    assert len(refused) < len(batch.instances)
