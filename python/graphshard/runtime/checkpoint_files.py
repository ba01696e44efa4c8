"""Puts a checkpoint in place, so that its prefix has the earlier one or the new one at all times.

An index names its data files only by their count. So data files of another count can lie beside
the earlier ones, and renaming the index then changes over.
"""

import contextlib
import fcntl
import glob
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from graphshard.errors import ModelError
from graphshard.runtime.checkpoint_state import STATE_FILE, read_state, state_text

STAGING = ".graphshard-saving-"
DATA_ENDING = f".data-{'[0-9]' * 5}-of-{'[0-9]' * 5}"


def ending(prefix: Path, text: str) -> Path:
    return prefix.with_name(prefix.name + text)


def data_files(prefix: Path, count: int) -> list[Path]:
    return [ending(prefix, f".data-{n:05d}-of-{count:05d}") for n in range(count)]


def is_free(prefix: Path, count: int) -> bool:
    return not any(map(os.path.lexists, data_files(prefix, count)))


def present_data_files(prefix: Path) -> list[Path]:
    return list(prefix.parent.glob(glob.escape(prefix.name) + DATA_ENDING))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    with opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def replacing(prefix: Path) -> Iterator[Path]:
    """Gives a prefix to write to. Its checkpoint then becomes that of `prefix`, and the latest."""
    folder = prefix.parent
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with opened(folder) as descriptor:
        # Saves into one folder take turns, so any other's staging folder is that of a killed one.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        state = read_state(folder)
        for left in folder.glob(f"{STAGING}*"):
            shutil.rmtree(left, ignore_errors=True)
        (staging := folder / f"{STAGING}{uuid.uuid4().hex}").mkdir()
        try:
            yield staging / "new"
            install(staging / "new", prefix)
            write_state(state, prefix, staging / STATE_FILE)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    for path in made:
        sync(path.parent)


def remove(prefixes: list[Path], latest: Path) -> None:
    """They lie beside `latest`. The index goes first, so that no reader finds a part of one."""
    for prefix in prefixes:
        for file in (ending(prefix, ".index"), *present_data_files(prefix)):
            file.unlink(missing_ok=True)
    if prefixes:
        folder = latest.parent
        write_state(read_state(folder), latest, folder / f"{STAGING}{STATE_FILE}")


def install_v1(files: list[Path], staged: Path, prefix: Path) -> None:
    """Each file of TensorFlow's first format is complete by itself."""
    for file in files:
        sync(file)
    for file in files:
        file.replace(ending(prefix, file.name.removeprefix(staged.name)))
    # Readers would prefer an earlier checkpoint of the later format.
    for file in (ending(prefix, ".index"), *present_data_files(prefix)):
        file.unlink(missing_ok=True)


def install(staged: Path, prefix: Path) -> None:
    if not ending(staged, ".index").exists():
        if files := [
            *staged.parent.glob(staged.name),
            *staged.parent.glob(f"{staged.name}-*-of-*"),
        ]:
            return install_v1(files, staged, prefix)
        raise ModelError(
            f"{prefix}: the saver wrote no checkpoint there. On a cluster, the folder must be at "
            "the same path on all hosts, on a shared file system"
        )
    count = max((int(file.name[-5:]) for file in present_data_files(staged)), default=0)
    if not is_free(prefix, count):
        other = next(n for n in itertools.count(count + 1) if is_free(prefix, n))
        change_over(padded(staged, count, other), other, prefix)
    change_over(staged, count, prefix)


def padded(staged: Path, count: int, wanted: int) -> Path:
    """The same checkpoint with `wanted` data files. TensorFlow counts only those with a key."""
    import tensorflow as tf

    twin, merged = staged.with_name("twin"), staged.with_name("padded")
    shutil.copyfile(ending(staged, ".index"), ending(twin, ".index"))
    for file, link in zip(data_files(staged, count), data_files(twin, count), strict=True):
        try:
            link.hardlink_to(file)
        except OSError:  # Not every file system has links.
            shutil.copyfile(file, link)
    pads = [str(staged.with_name(f"pad{n}")) for n in range(count, wanted)]
    with tf.init_scope(), tf.device("/job:localhost/device:CPU:0"):
        for number, pad in enumerate(pads, count):
            key = f"graphshard_padding/{number}"
            tf.raw_ops.SaveV2(prefix=pad, tensor_names=[key], shape_and_slices=[""], tensors=[0])
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=[str(twin), *pads],
            destination_prefix=str(merged),
            delete_old_dirs=False,
        )
    return merged


def change_over(staged: Path, count: int, prefix: Path) -> None:
    """No index at `prefix` may name `count` data files."""
    index, files, goals = (
        ending(staged, ".index"),
        data_files(staged, count),
        data_files(prefix, count),
    )
    for file in (*files, index):
        sync(file)
    try:
        for file, goal in zip(files, goals, strict=True):
            file.replace(goal)
        sync(prefix.parent)
        index.replace(ending(prefix, ".index"))
        sync(prefix.parent)
    finally:
        # However far it came, the files that the prefix's index does not name go.
        unnamed = set(goals) if index.exists() else set(present_data_files(prefix)) - set(goals)
        for file in unnamed:
            file.unlink(missing_ok=True)


def write_state(state: dict[str, list[str]], prefix: Path, staged: Path) -> None:
    staged.write_bytes(os.fsencode(state_text(state, prefix)))
    sync(staged)
    staged.replace(prefix.parent / STATE_FILE)
    sync(prefix.parent)
