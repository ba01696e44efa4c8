"""Real worker processes, on networks that reach nothing else."""

import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest
from cluster_runs.faults import SECRET
from cluster_runs.hosts import ADDRESSES, OPEN_ADDRESS
from cluster_runs.stock_clients import STEPS_BEFORE
from conftest import COMMAND, PACKAGE_PATH, ROOT
from private_network import needs_private_network, run_privately
from sharding import Loaded, assert_same, tensors_of
from step_models import export_step, tied

import graphshard as gs

pytestmark = needs_private_network


def seen_by(program, folder, **options):
    words = [sys.executable, "-m", f"cluster_runs.{program}", COMMAND, folder]
    done = run_privately(*words, python_path=[*PACKAGE_PATH, str(ROOT / "tests/python")], **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_same_checkpoints(*prefixes):
    want, got = map(tensors_of, prefixes)
    assert want.keys() == got.keys()
    for key in want.keys() - {"_CHECKPOINTABLE_OBJECT_GRAPH"}:
        np.testing.assert_allclose(got[key], want[key], 1e-3, 2e-5, err_msg=key)


def test_training_survives_a_killed_worker_on_another_mesh(tmp_path):
    seen = seen_by("stock_clients", tmp_path)
    # A step, and a save over the last checkpoint.
    assert seen["errors"] == ["UnavailableError"] * 2
    np.testing.assert_allclose(seen["losses"], seen["unbroken"], rtol=1e-5)
    np.testing.assert_allclose(seen["again"], seen["unbroken"][STEPS_BEFORE], rtol=1e-5)
    assert_same_checkpoints(tmp_path / "unbroken", tmp_path / "resumed")


def test_a_pipeline_trains_over_workers(tmp_path):
    seen = seen_by("pipeline", tmp_path)
    np.testing.assert_allclose(seen["staged"], seen["whole"], rtol=1e-5)
    assert_same_checkpoints(tmp_path / "whole_saved", tmp_path / "staged_saved")


def test_a_fault_names_its_worker_and_restore_mends_it(tmp_path):
    seen = seen_by("faults", tmp_path)
    assert not any(SECRET in str(text) for text in seen.values())
    assert seen["first"] == 2
    assert seen["bad input"].startswith("InvalidArgumentError: ") and "= 7" in seen["bad input"]
    assert "task:0 at localhost:7001 was started as /job:worker/task:1" in seen["swapped"]
    assert "task:1 at localhost:7001 cannot be reached (Connection refused)" in seen["absent"]
    assert "is damaged" in seen["damaged"] and "restore a checkpoint" in seen["after damaged"]
    assert seen["written back"] == 2 + 3 + 3
    assert "is frozen" in seen["closed while frozen"] and seen["closed after that"] == 1
    closing, calling = seen["closed after a death"]
    assert "has been restarted" in closing and "is closed" in calling
    for task in (0, 1):
        named = f"WorkerError: /job:worker/task:{task} at localhost:700{task} "
        assert seen[f"frozen {task}"].startswith(f"{named}has not answered for 3 s")
        assert seen[f"dead {task}"].startswith(f"{named}has died")
        assert seen[f"save without {task}"].startswith(named)
        assert seen[f"not restored {task}"].startswith(named)
        assert "restore a checkpoint" in seen[f"not restored {task}"]
        assert seen[f"thawed {task}"] == seen[f"resumed {task}"] == 4
        assert seen[f"stateless, at first {task}"].startswith(f"{named}has been restarted")
        assert seen[f"stateless {task}"] == [2, 2]


def test_between_hosts_only_the_key_admits(tmp_path):
    seen = seen_by("hosts", tmp_path)
    assert seen["is right"] and seen["loaded"] == [len(SECRET)] * 2
    assert seen["listening"] == [[], [ADDRESSES[0], OPEN_ADDRESS], [ADDRESSES[1]]]
    assert seen["listening at last"] == []
    assert seen["answers"] == {"key": True, "wrong key": False, "no key": False, "no TLS": False}
    assert seen["is overheard"] == {"key": False, "open": True}
    assert f"{ADDRESSES[0]} admits only holders of the cluster's key" in seen["no key"]
    assert f"{ADDRESSES[0]} has another key than {tmp_path}/other" in seen["wrong key"]
    assert f"{OPEN_ADDRESS} does not speak TLS" in seen["key, but no TLS"]
    assert f"{ADDRESSES[1]} cannot be reached from /job:worker/task:0" in seen["hosts apart"]


@pytest.mark.skipif(
    subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode != 0 or os.geteuid(),
    reason="only root can be two users",
)
def test_on_loopback_only_the_workers_own_user_is_admitted(tmp_path):
    seen = seen_by("users", tmp_path, keeps_users=True)
    assert seen == {"own": [True, True], "other": [False, False], "elsewhere": False}


ONE = '{"worker": ["localhost:7000"]}'
FAR = '{"worker": ["10.77.0.2:7000"]}'


@pytest.mark.parametrize(
    ("cluster", "flags", "status", "message"),
    [
        ("[", "", 1, "is not JSON"),
        ("[]", "", 1, "is not of the form"),
        ('{"worker": 3}', "", 1, "must be a list"),
        ('{"worker": ["localhost"]}', "", 1, "host:port"),
        ('{"worker": ["localhost:70000"]}', "", 1, "host:port"),
        (ONE, "", 1, "with --task"),
        (ONE, "--task chief:0", 1, "no task chief:0"),
        (ONE, "--task first", 2, "is not of the form"),
        (ONE, "--task 0 --cpus 0", 2, "at least 1"),
        (ONE, "--task 0 --listen 7000", 2, "HOST:PORT"),
        (ONE, "--task 0 --key {key} --insecure", 2, "not both"),
        (ONE, "--task 0 --key {cluster}", 1, "is not a cluster's key"),
        (ONE, "--task 0 --key {key}.gone", 1, "No such file"),
        (ONE, "--task 0 --listen 0.0.0.0:7000", 1, "0.0.0.0:7000 is not on loopback"),
        (FAR, "--task 0", 1, "graphshard keygen"),
        (FAR, "--task 0 --key {key}", 1, "this host has no such address"),
        (
            '{"worker": ["127.0.0.1:7000", "10.77.0.2:7000"]}',
            "--task 0",
            1,
            "10.77.0.2:7000 is not",
        ),
    ],
)
def test_a_worker_names_mistakes(graphshard, tmp_path, cluster, flags, status, message):
    files = {"cluster": tmp_path / "cluster", "key": tmp_path / "key"}
    files["cluster"].write_text(cluster)
    graphshard("keygen", files["key"])
    flags = ["--cluster", files["cluster"], *flags.format(**files).split()]
    done = run_privately(COMMAND, "worker", *flags)
    assert done.returncode == status
    assert message in done.stderr


def test_a_key_is_private_and_never_replaced(graphshard, tmp_path):
    key, other = tmp_path / "key", tmp_path / "other"
    graphshard("keygen", key)
    graphshard("keygen", other)
    text = key.read_text()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600 and text != other.read_text()
    assert "exists" in graphshard("keygen", key, status=1).stderr and key.read_text() == text

    key.chmod(0o644)
    (tmp_path / "cluster").write_text(ONE)
    flags = ["--cluster", tmp_path / "cluster", "--task", "0", "--key", key]
    assert "chmod 600" in run_privately(COMMAND, "worker", *flags).stderr
    with pytest.raises(gs.UsageError, match="chmod 600"):
        gs.shard(abs, np.ones(2), mesh=1, cluster=tmp_path / "cluster", key=key)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "key"}, "go with cluster="),
        ({"timeout": 5}, "go with cluster="),
        ({"cluster": json.loads(ONE), "key": "gone"}, "cannot read the key"),
        ({"cluster": json.loads(ONE), "key": __file__}, "is not a cluster's key"),
        ({"cluster": json.loads(ONE), "timeout": 0}, "seconds above 0"),
    ],
)
def test_a_client_names_mistakes_before_it_connects(options, message):
    with pytest.raises(gs.UsageError, match=message):
        gs.shard(abs, np.ones(2), mesh=1, **options)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_keras_fits_on_batches_that_workers_read_and_outlives_one(package, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_PACKAGE", package)
    seen = seen_by("keras_fit", tmp_path)
    for name in ("files", "python", "by file", "only here", "ours", "backup"):
        assert seen[name]["difference"] < 1e-4, name
    # From the client a batch crosses the network once, and half of it once more.
    assert seen["python"]["traffic"] > 1.5 and seen["only here"]["traffic"] > 0.75
    assert seen["files"]["traffic"] < 0.2 and seen["by file"]["traffic"] < 1.25
    assert any("the workers cannot read the dataset" in text for text in seen["warnings"])
    np.testing.assert_allclose(seen["losses"], seen["losses"][0], rtol=1e-4)
    for name in ("ours", "backup"):
        np.testing.assert_allclose(*seen[name]["losses"], rtol=1e-3)
        assert seen[name]["logged"][:2] == ["0", "1"] and seen[name]["logged"][-1] == "3"
    assert all(text.startswith("WorkerError") for text in seen["no checkpoint"])


def test_stablehlo_trains_over_two_processes(graphshard, tmp_path):
    model, inputs = export_step(tmp_path, tied)
    flags = ["--mesh", "4", "--shard-weights", "--emit", "stablehlo"]
    graphshard("shard", model, "-o", tmp_path / "out", *flags)
    np.save(tmp_path / "ids", inputs["ids"])
    original = Loaded(model)
    want = [original(**inputs)["y0"] for _ in range(3)]
    for seen in seen_by("jax_processes", tmp_path):
        np.testing.assert_allclose(seen["losses"], want, rtol=1e-4)
        assert seen["error"].startswith("CallError") and "an index" in seen["error"]
    assert_same(original.save(tmp_path / "want"), tensors_of(tmp_path / "run/last"))
    sizes = [file.stat().st_size for file in (tmp_path / "run").glob("last.data-*")]
    assert len(sizes) == 2 and min(sizes) > sum(sizes) / 4
