"""Small files that ask for much. Each is handled or refused by name, under caps."""

import gzip

import pytest
from capped import run_capped
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.types_pb2 import DT_FLOAT

X = "x = Placeholder dtype=float32 shape=shape[8,4]\nzero = Const value=int32[]{0}\n"
HUGE = 10**12
ENDS = ["--feed", "x", "--fetch", "y"]
SHARD = ["shard", "-o", "out.pb", "--mesh", 4, *ENDS]
SEARCH = [*SHARD, "--auto", "--report", "plan.html", "--save-layouts", "layouts"]
INLINE = ["opt", "-o", "out.pb", "--passes", "inline", *ENDS]
TO_TEXT = ["opt", "-o", "out.pbtxt"]
LOWER = ["lower", "-o", "out.pb", *ENDS]
EVERY_COMMAND = [["inspect"], ["opt", "-o", "out.gs"], TO_TEXT, INLINE, LOWER, SHARD, SEARCH]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, model=None):
        if model is not None:
            (tmp_path / "model").write_bytes(model.encode() if isinstance(model, str) else model)
        force = ["--force"] if "-o" in command else []
        return run_capped(*command, *force, "model")

    return run


def chain(count, step):
    """`step` makes c{i} from c{last}."""
    steps = "".join(step.format(i=i + 1, last=i) + "\n" for i in range(count))
    return f"{X}c0 = Cast(x) DstT=int32\n{steps}y = Identity(c{count})\n"


def functions(depth, body):
    """`body` makes b from a, and calls NEXT."""
    text = X + "y = PartitionedCall(x) f=@f0 Tout=[float32]\n"
    for i in range(depth + 1):
        own = body.replace("NEXT", f"f{i + 1}") if i < depth else "b = Neg(a)"
        text += f"function f{i}(a: float32) {{\n{own}\nreturn r: float32 = b\n}}\n"
    return text + "function test(a: float32) {\nreturn a\n}\n"


def tpu_cluster(replicas):
    return (
        f'{X}metadata = TPUReplicateMetadata num_replicas={replicas} _tpu_replicate="c"\n'
        + 'minus = Neg(x, ^metadata) _tpu_replicate="c"\n'
        + f"y = TPUReplicatedOutput(minus) num_replicas={replicas}\n"
    )


def wide_splits(count):
    graph = GraphDef()
    for i in range(count):
        graph.node.add(name=f"s{i}", op="Split").attr["num_split"].i = 10**6 - i
    return graph.SerializeToString()


def whole_lists(count):
    """In a function, an input without a number stands for all of a list."""
    graph = GraphDef(node=[NodeDef(name="x", op="NoOp")])
    function = graph.library.function.add(signature={"name": "f"})
    function.node_def.add(name="s", op="Split").attr["num_split"].i = 10**6
    for i in range(count):
        function.node_def.add(name=f"sum{i}", op="AddN", input=["s:output"])
    return graph.SerializeToString()


def nested_attrs(depth):
    def field(number, content):
        size, head = len(content), [number << 3 | 2]
        while size > 127:
            head.append(size & 127 | 128)
            size >>= 7
        return bytes([*head, size]) + content

    def attr(value):
        return field(1, b"_a") + field(2, value)

    value = b""
    for _ in range(depth):
        value = field(10, field(1, b"f") + field(2, attr(value)))
    x, y = NodeDef(name="x", op="Placeholder"), NodeDef(name="y", op="Neg", input=["x"])
    x.attr["dtype"].type = y.attr["T"].type = DT_FLOAT
    return field(1, x.SerializeToString()) + field(1, y.SerializeToString() + field(5, attr(value)))


CALL = "b = PartitionedCall(a) f=@NEXT Tout=[float32]"
LOOP = "b = While(a) body=@NEXT cond=@test"
CHEAP = {
    "floats": X + f"c = Const value=float32[{HUGE},8,4]{{1}}\ny = AddV2(x, c)",
    "overflow": X + f"c = Const value=float32[{HUGE},{HUGE},8,4]{{1}}\ny = AddV2(x, c)",
    "strings": X + f'y = Const value=string[{HUGE}]{{"a"}}',
    "axes": X + f"c = Const value=int32[{HUGE}]{{1}}\ny = Sum(x, c)",
    "false note": X
    + f"c = Const value=int32[{HUGE}]{{1}} _output_shapes=[shape[2]]\ny = Transpose(x, c)",
    "variable": X
    + f"v = VarHandleOp dtype=float32 shape=shape[{HUGE},8,4]\n"
    + "r = ReadVariableOp(v) dtype=float32\ny = AddV2(x, r)",
    "fill": X + "n = Const value=int32[1]{2000000000}\nc = Fill(n, zero)\ny = Reshape(x, c)",
    "range": X
    + "n = Const value=int32[]{2000000000}\none = Const value=int32[]{1}\n"
    + "c = Range(zero, n, one)\ny = GatherV2(x, c, zero)",
    "doubled contents": chain(60, "c{i} = ConcatV2(c{last}, c{last}, zero)").replace(
        "Cast(x) DstT=int32", "Const value=int32[1]{1}"
    ),
    "highest rank": chain(252, "c{i} = ExpandDims(c{last}, zero)"),
    "deepest loops": functions(200, LOOP),
    "deepest calls": functions(990, CALL),
    "byte-order marks": "\ufeff" * 2_000_000 + X + "y = Neg(x)",
}
TWICE = "c = NEXT(a)\nb = NEXT(c)"
REFUSED = {
    "stated rank": (
        SEARCH,
        f"x = Placeholder dtype=float32 shape=shape[{'2,' * 9999}2]\ny = Neg(x)",
        "rank 10000, and the highest is 254",
    ),
    "doubled rank": (SHARD, chain(40, "c{i} = GatherV2(c{last}, c{last}, zero)"), "highest is 254"),
    "devices": ([*SHARD[:4], "a=1024,b=1024", *ENDS], X + "y = Neg(x)", "16384"),
    "cores": (LOWER, tpu_cluster(20_000), "the most is 16384 cores"),
    "replicas": (
        ["opt", "-o", "out.pb", "--passes", "encapsulate,build-replicate-ops"],
        tpu_cluster(70_000),
        "from 1 to 65536",
    ),
    "outputs": (SHARD, X + "y = Split(zero, x) num_split=2000000", "from 0 to 1048576"),
    "tensors": (
        SHARD,
        chain(9, "c{i} = Split(zero, c{last}) num_split=1000000"),
        "more than 8000000 tensors",
    ),
    "tensors whose shapes are wanted": (
        [*SHARD, "--feed", "c0"],
        chain(3000, "c{i} = Split(zero, c{last}) num_split=1000000"),
        "more than 8000000 tensors",
    ),
    "lists of outputs": (["inspect"], wide_splits(3000), "take more than 128 MiB"),
    "lists of inputs": (["inspect"], whole_lists(3000), "take more than 128 MiB"),
    "rule's number": (
        [*SHARD, "--layout", "x:0=data"],
        X + "y = Identity(x) _mark=70000",
        "reserves its attr _mark",
    ),
    "packed": (["inspect"], f"y = Const value=int32[{HUGE}]packed{{1}}", "has 1 elements"),
    "calls": (SHARD, functions(1100, CALL), "functions are nested more than 1000 deep"),
    "calls in a pass": (INLINE, functions(1100, CALL), "functions are nested more than 1000 deep"),
    "recursion": (SHARD, functions(1, CALL.replace("NEXT", "f0")), "recursive"),
    "loops": (SHARD, functions(201, LOOP), "nested more than 200 deep"),
    "switches": (
        SHARD,
        chain(5000, "p{i} = ToBool(c{last})\nc{i} = Switch(c{last}, p{i})"),
        "nested more than 1000 deep",
    ),
    "inlining": (SHARD, functions(60, TWICE), "more than 2000000 nodes"),
    "inlining in a pass": (INLINE, functions(60, TWICE), "more than 2000000 nodes"),
    "value": (["inspect"], X + "y = Neg(x) _a=" + "@f(a=" * 99999, "nested too deeply"),
    "text protobuf": (["inspect"], "node { " + "attr { value { func { " * 99999, "limit of 100"),
    "attrs as text": (TO_TEXT, nested_attrs(5000), "nested too deeply"),
}


@pytest.mark.parametrize("name", CHEAP)
def test_a_huge_claim_costs_little_in_every_command(run, name):
    for command in EVERY_COMMAND:
        done = run(command, CHEAP[name])
        assert done.returncode == 0, (command, done.stderr)


def test_deep_attrs_pass_through_unread(run):
    model = nested_attrs(5000)
    for command in EVERY_COMMAND:
        assert run(command, model).returncode == (1 if command is TO_TEXT else 0), command


@pytest.mark.parametrize("name", REFUSED)
def test_a_limit_is_named(run, tmp_path, name):
    command, model, message = REFUSED[name]
    done = run(command, model)
    assert done.returncode in (1, 2) and message in done.stderr, done.stderr[:500]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_file_past_2_gib_is_refused_unread(run, tmp_path):
    with (tmp_path / "model").open("wb") as sparse:
        sparse.truncate(1 << 31)
    assert "larger than 2 GiB" in run(["inspect"]).stderr


def test_gzip_may_unpack_far_but_not_past_2_gib(run):
    blanks = gzip.compress(b" " * (1 << 24))
    assert run(["inspect"], gzip.compress(X.encode()) + blanks * 5).returncode == 0
    assert "it unpacks to more than 2" in run(["inspect"], blanks * 129).stderr
