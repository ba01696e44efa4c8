"""Holds the TPU passes against TensorFlow's.

tests/data/tpu_rewrites.tar.xz has a folder for each case: a graph made with TensorFlow's Python API
(`input.pb`) and what TensorFlow 2.19's passes make of it. `index.tsv` says which passes lead from
which file to which. Where a row runs three passes, TensorFlow's transfer extraction was run on the
output of our `extract-head-tail`.
"""

import csv
import io
import json
import random
import tarfile

import pytest
import tensorflow as tf
from conftest import ROOT
from graph_parity import difference

from graphshard.devices import all_nodes

GraphDef = tf.compat.v1.GraphDef
TO_TRANSFERS = "encapsulate,build-replicate-ops,extract-outside-compilation"

with tarfile.open(ROOT / "tests/data/tpu_rewrites.tar.xz") as archive:
    FILES = {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}
ROWS = list(csv.DictReader(io.StringIO(FILES["index.tsv"].decode()), delimiter="\t"))
GOOD = sorted(
    name.removesuffix("/input.pb")
    for name in FILES
    if name.endswith("/input.pb") and not name.startswith("bad_")
)


def golden(case, name="input.pb"):
    return GraphDef.FromString(FILES[f"{case}/{name}"])


def generated_names(graph):
    functions = {f.signature.name: f for f in graph.library.function}
    return (
        sorted(n.name for n in graph.node),
        {name: sorted(n.name for n in f.node_def) for name, f in functions.items()},
        {name: [a.name for a in f.signature.input_arg] for name, f in functions.items()},
        sorted(n.attr["key"].s for n in all_nodes(graph) if "key" in n.attr),
    )


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['case']}/{row['passes']}")
def test_gives_what_tensorflow_gives(rewrite, row):
    source = golden(row["case"], row["input"])
    if row["expect"].startswith("error: "):
        assert row["expect"].removeprefix("error: ") in rewrite(source, row["passes"], status=1)
        return
    want = golden(row["case"], row["expect"])
    got = rewrite(source, row["passes"])
    assert difference(source, want, got, set(row["ignore"].split())) is None


@pytest.mark.parametrize("case", ["oc_in_while_lifted", "oc_resource_arg", "oc_middle_dynamic"])
def test_the_head_and_tail_may_have_been_extracted_before(rewrite, case):
    source = golden(case, "head_tail.pb")
    got = rewrite(source, "extract-outside-compilation")
    assert difference(source, golden(case, "extract.pb"), got) is None


def test_the_comparison_sees_swapped_inputs():
    source, swapped = golden("oc_chain"), golden("oc_chain", "extract.pb")
    (add,) = (n for n in swapped.node if n.name == "add")
    add.input.reverse()
    assert "inputs differ" in difference(source, golden("oc_chain", "extract.pb"), swapped)


@pytest.mark.parametrize("case", sorted(set(GOOD) - {"duplicate_cluster_names"}))
def test_shuffling_the_nodes_changes_no_name(rewrite, case):
    graph = golden(case)
    want = generated_names(rewrite(graph, TO_TRANSFERS))
    for nodes in [graph.node, *(f.node_def for f in graph.library.function)]:
        shuffled = [type(n).FromString(n.SerializeToString()) for n in nodes]
        random.Random(case).shuffle(shuffled)
        del nodes[:]
        nodes.extend(shuffled)
    assert generated_names(rewrite(graph, TO_TRANSFERS)) == want


@pytest.mark.parametrize("case", GOOD)
def test_the_pipeline_leaves_no_cluster_and_no_host_work_on_the_device(rewrite, case):
    source = golden(case)
    graph = rewrite(source, "tpu")
    functions = {f.signature.name: f for f in graph.library.function}
    clusters = [n for n in graph.node if n.op == "_TPUReplicate"]
    exposed = rewrite(source, "lower-control-flow").node
    assert len(clusters) == sum(n.op == "TPUReplicateMetadata" for n in exposed)
    assert not [n.name for n in graph.node if n.op.startswith("TPUReplicate")]
    for cluster in clusters:
        for node in functions[cluster.attr["computation"].func.name].node_def:
            assert "_xla_outside_compilation" not in node.attr
            assert node.op not in ("Switch", "Merge")


def test_the_pipeline_isolates_calls_and_merges_variables(rewrite):
    calls = golden("call_returns_resource")
    isolated = rewrite(calls, "isolate-calls")
    assert len(rewrite(calls, "tpu").node) == len(isolated.node) > len(calls.node)
    assert "_VarHandlesOp" in {n.op for n in rewrite(golden("replicate_2_args"), "tpu").node}


def inferred_shapes(graph):
    return {
        (n.name, i): tf.TensorShape(shape)
        for n in all_nodes(graph)
        for i, shape in enumerate(n.attr["_xla_inferred_shapes"].list.shape)
    }


# Where no cluster is at the top level, the pass infers nothing.
SHAPE_ROWS = [
    row
    for row in ROWS
    if row["expect"] == "encapsulate_only.pb" and row["case"] != "function_not_inlined"
]


@pytest.mark.parametrize("row", SHAPE_ROWS, ids=lambda row: row["case"])
def test_inferred_shapes_never_contradict_tensorflows(rewrite, row):
    want = inferred_shapes(golden(row["case"], row["expect"]))
    got = inferred_shapes(rewrite(golden(row["case"], row["input"]), "encapsulate"))
    assert any(got[key].is_fully_defined() for key in got.keys() & want.keys())
    assert [key for key in got if not got[key].is_compatible_with(want.get(key))] == []


def test_known_shapes_are_listed_on_the_host_compute(rewrite):
    graph = rewrite(golden("oc_middle"), TO_TRANSFERS)
    (compute,) = (n for n in all_nodes(graph) if n.op == "XlaHostCompute")
    assert [tf.TensorShape(shape) for shape in compute.attr["shapes"].list.shape] == [[2, 2]]
    assert len(graph.library.function) == 1


def test_a_shape_that_only_the_values_decide_gets_a_function(rewrite):
    graph = rewrite(golden("oc_middle_dynamic"), TO_TRANSFERS)
    (compute,) = (n for n in all_nodes(graph) if n.op == "XlaHostCompute")
    name = compute.attr["shape_inference_graph"].func.name
    (function,) = (f for f in graph.library.function if f.signature.name == name)
    ops = {"Placeholder", "_XlaRecvAtHost", "Const", "Reshape", "Unique", "_XlaSendFromHost"}
    assert {n.op for n in function.node_def} == ops
    assert not compute.attr["shapes"].list.shape


def test_inspect_lists_the_innermost_loop_around_a_compile(graphshard, tmp_path):
    model = tmp_path / "nested.pb"
    model.write_bytes(FILES["host_loop_nested/distribute.pb"])
    (loop,) = json.loads(graphshard("inspect", model, "--json").stdout)["host_loops"]
    assert (loop["name"], loop["condition"]) == (
        "while/while/while_context",
        "while/while/LoopCond",
    )
    assert {"enter": "while/while/Enter", "exit": "while/while/Exit"} in loop["arguments"]
    assert loop["compile"] in loop["members"]
    assert "while/LoopCond" not in loop["members"]
    assert "Host training loops (1)" in graphshard("inspect", model).stdout


def test_a_fetch_from_inside_a_cluster_is_refused(graphshard, tmp_path):
    model, out = tmp_path / "model.pb", tmp_path / "out.pb"
    model.write_bytes(FILES["oc_middle/input.pb"])
    done = graphshard("opt", model, "--passes", "tpu", "--fetch", "mul:0", "-o", out, status=1)
    assert "removes the node 'mul'" in done.stderr
    assert not out.exists()
