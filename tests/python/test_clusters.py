"""Real worker processes, on a network that has only loopback."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import COMMAND
from private_network import needs_private_network, run_privately
from sharding import tensors_of

pytestmark = needs_private_network


def test_training_survives_a_killed_worker_on_another_mesh(tmp_path):
    script = Path(__file__).with_name("broken_run.py")
    done = run_privately(sys.executable, script, COMMAND, tmp_path)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    # A step, and a save over the last checkpoint.
    assert seen["errors"] == ["UnavailableError"] * 2
    np.testing.assert_allclose(seen["losses"], seen["unbroken"], rtol=1e-5)
    want, got = (tensors_of(tmp_path / name) for name in ("unbroken", "resumed"))
    assert want.keys() == got.keys()
    for key in want.keys() - {"_CHECKPOINTABLE_OBJECT_GRAPH"}:
        np.testing.assert_allclose(got[key], want[key], 1e-3, 2e-5, err_msg=key)


@pytest.mark.parametrize(
    ("cluster", "flags", "message"),
    [
        ("[", [], "is not JSON"),
        ('{"worker": 3}', [], "is not of the form"),
        ('{"worker": ["localhost"]}', [], "host:port"),
        ('{"worker": ["localhost:7000"]}', [], "with --task"),
        ('{"worker": ["localhost:7000"]}', ["--task", "chief:0"], "no task chief:0"),
    ],
)
def test_a_worker_names_mistakes(tmp_path, cluster, flags, message):
    (tmp_path / "cluster").write_text(cluster)
    done = run_privately(COMMAND, "worker", "--cluster", tmp_path / "cluster", *flags)
    assert done.returncode == 1
    assert message in done.stderr
