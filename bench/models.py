"""Models from libraries: the time of a token, and the memory that it takes to bring weights in."""

from collections.abc import Iterator
from pathlib import Path

from bench.inputs import Inputs
from bench.processes import task
from bench.table import Row, ratio

MOST_TOKEN_TIME = 1.15
MOST_MEGABYTES = 400


def token_time(_: Inputs, scratch: Path) -> Iterator[Row]:
    found = task("models.seconds_for_a_token")
    ours, theirs = found["sharded"], found["original"]
    measured = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms for the original"
    yield ratio("A token of distilgpt2, on 2 devices", ours / theirs, measured, MOST_TOKEN_TIME)


def import_memory(_: Inputs, scratch: Path) -> Iterator[Row]:
    size = task("models.write_llama", scratch / "weights")
    found = task("models.shard_llama", scratch / "weights", scratch / "out")
    growth = found["peak"] - found["idle"]
    is_right = task("models.has_the_weights", scratch / "weights", scratch / "out")
    yield Row(
        f"A Llama of {size / 1e9:.1f} GB, from safetensors",
        f"{growth:.0f} MB above idle",
        f"{found['peak']:.0f} MB against {found['idle']:.0f} MB for an idle TensorFlow, "
        f"in {found['seconds']:.0f} s; the weights are {'' if is_right else 'not '}the file's",
        f"{MOST_MEGABYTES} MB",
        growth <= MOST_MEGABYTES and is_right,
    )
