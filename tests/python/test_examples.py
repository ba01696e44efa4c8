"""The examples that use the Python package."""

import os
import re
import subprocess
import sys

import huggingface_hub
import pytest
from conftest import ROOT

from examples import serve_keras, tpu_checkpoint, train_gpt


def output_of(example):
    """In a process of its own, as its library chooses Keras 2 for all of TensorFlow."""
    command = [sys.executable, "-m", f"examples.{example}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_serve_keras(capsys):
    serve_keras.main()
    printed = capsys.readouterr().out
    assert "(25%) on each of /device:CPU:0 to /device:CPU:3" in printed
    assert printed.count("gets the original's answer") == 3


def test_train_gpt(capsys):
    train_gpt.main()
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.8 * losses[0]
    assert "Ops replicated on gathered inputs: none" in printed


def test_distilgpt2():
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    printed = output_of("distilgpt2")
    assert re.search(r"wte/embeddings +\[50257,768\] +model", printed)
    assert "for each token:\n    15 all-reduce over model" in printed
    assert printed.count("a new language is to learn") == 2


def test_recommender():
    printed = output_of("recommender")
    assert "(25%) on each of" in printed
    assert int(re.search(r"first 10 for (\d+)%", printed)[1]) > 90


def test_tpu_checkpoint(capsys):
    tpu_checkpoint.main()
    assert "NumPy agrees" in capsys.readouterr().out


def test_the_three_lines_train_in_a_fresh_process(tmp_path):
    first_block = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[0]
    check = """
assert len(step.plan.devices) == 8 and len(tf.config.list_logical_devices("CPU")) == 1
assert optimizer.iterations.numpy() == 1
assert np.isclose(step(x, y), tf.reduce_mean((model(x) - y) ** 2)) and step(x, y) != loss
"""
    script = tmp_path / "page.py"
    script.write_text(first_block + check)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr
    assert not list(tmp_path.glob("graphshard-*"))
