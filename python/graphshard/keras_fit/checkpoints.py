"""A callback that keeps a run's last checkpoints, and goes on from the newest."""

import concurrent.futures
import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.saved_model import nested_structure_coder

from graphshard.errors import ModelError, UsageError
from graphshard.keras_fit.loops import Loop
from graphshard.keras_fit.shards import Shards
from graphshard.keras_fit.steps import Form
from graphshard.runtime import checkpoint_files
from graphshard.runtime.snapshots import Snapshot

NAME = re.compile(r"epoch-(\d+)-step-(\d+)\.index")
POSITION_KEY = "graphshard_position"
POSITION_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Position:
    """Where in a run a checkpoint was made."""

    # Those that are done, and the batches that are done of the next.
    epochs: int
    batches: int
    # What the earlier epochs took from the iterator that is still in use.
    passed_batches: int
    logs: dict[str, Any]
    # Of the first batch, so that the step can be sharded before any is read.
    specs: Any
    example: Any

    def encoded(self) -> bytes:
        fields = {"version": POSITION_VERSION, **vars(self)}
        return bytes(nested_structure_coder.encode_structure(fields).SerializeToString())

    @classmethod
    def read(cls, prefix: Path) -> "Position":
        try:
            text = tf.train.load_checkpoint(str(prefix)).get_tensor(POSITION_KEY)
            fields = nested_structure_coder.decode_proto(
                struct_pb2.StructuredValue.FromString(text)
            )
            if (version := fields.pop("version")) != POSITION_VERSION:
                raise ValueError(f"version {version} of the format needs a newer graphshard")
            return cls(**fields)
        except Exception as error:  # Each layer of the decoding has errors of its own.
            raise ModelError(
                f"{prefix}: the run cannot go on from it: {error}. Remove it to use the one before"
            ) from error


def prefixes_in(folder: Path) -> list[Path]:
    """The oldest comes first."""
    found = (NAME.fullmatch(file.name) for file in folder.glob("epoch-*.index"))
    ordered = sorted(filter(None, found), key=lambda name: (int(name[1]), int(name[2])))
    return [folder / name[0].removesuffix(".index") for name in ordered]


def plain_logs(logs: Any) -> dict[str, Any]:
    return {key: tf.convert_to_tensor(x).numpy().tolist() for key, x in (logs or {}).items()}


class Checkpoints:
    """`callback_class` joins it with the `Callback` of the model's Keras."""

    model: Any
    _supports_tf_logs = True

    def __init__(self, owner: Any, folder: Path, every: int | None, keep: int) -> None:
        super().__init__()
        for name, count in (("every", 1 if every is None else every), ("keep", keep)):
            if not isinstance(count, int) or count < 1:
                raise UsageError(f"{name} takes a whole number of at least 1, not {count!r}")
        self.owner, self._folder, self._every, self._keep = owner, folder, every, keep
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "graphshard-checkpoints")
        self._writing: concurrent.futures.Future[None] | None = None
        self._start: tuple[Path, Position] | None = None

    def find_start(self, initial_epoch: int) -> int:
        """Before `fit`: the epoch with which it begins."""
        prefixes = prefixes_in(self._folder)
        self._start = (prefixes[-1], Position.read(prefixes[-1])) if prefixes else None
        if self._start and self._start[1].epochs < initial_epoch:
            raise UsageError(
                f"initial_epoch is {initial_epoch}, but {self._folder} has a run with only "
                f"{self._start[1].epochs} epoch(s) done. Leave it out, or give another folder"
            )
        return self._start[1].epochs if self._start else initial_epoch

    @property
    def has_checkpoint(self) -> bool:
        return bool(prefixes_in(self._folder))

    def wait(self) -> None:
        """Raises what the last save met with."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def on_train_begin(self, logs: Any = None) -> None:
        if self.model is not self.owner.model or not isinstance(self._loop, Loop):
            raise UsageError("these checkpoints are those of another model, or of a closed one")
        self._saved_at, self._is_catching_up = self._loop.taken, False
        self._loop.passed_batches = self._loop.done_batches = 0
        if self._start:
            position, loop = self._start[1], self._loop
            loop.first_forms = Form(position.specs), Form(position.example)
            loop.passed_batches, loop.done_batches = position.passed_batches, position.batches
            loop.done_logs = {key: tf.constant(x) for key, x in position.logs.items()}
            self._is_catching_up = bool(position.batches)
            self._restore()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._epoch_start = epoch, self._loop.taken

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loop = self._loop
        if self._is_catching_up:
            # Keras has reset the metrics meanwhile, and callbacks have repeated their changes.
            if not loop.done_batches:
                self._is_catching_up, self._saved_at = False, loop.taken
                self._restore()
        # The first one comes at once, so that a run can always go on.
        elif not self._start or (self._every and loop.taken - self._saved_at >= self._every):
            self._save(self._epoch, loop.taken - self._epoch_start, plain_logs(logs))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_catching_up:
            raise UsageError(f"the epoch has fewer batches than the run in {self._folder} had done")
        if not self._every or epoch + 1 == self.params["epochs"] or self.model.stop_training:  # type: ignore[attr-defined]
            self._save(epoch + 1, 0, {})

    def on_train_end(self, logs: Any = None) -> None:
        self.wait()

    @property
    def _loop(self) -> Any:
        return self.model.train_function

    @property
    def _shards(self) -> Shards:
        return self.owner.shards_for(self._loop.step, *self._loop.first_forms)  # type: ignore[no-any-return]

    def _restore(self) -> None:
        assert self._start
        self._shards.sharded.restore(self._start[0])

    def _save(self, epochs: int, batches: int, logs: dict[str, Any]) -> None:
        self.wait()
        loop, prefix = self._loop, self._folder / f"epoch-{epochs}-step-{batches}"
        if not loop.first_forms:
            return
        forms = (form.specs for form in loop.first_forms)
        position = Position(epochs, batches, loop.taken_from_iterator - batches, logs, *forms)
        self._start, self._saved_at = (prefix, position), loop.taken
        snapshot = self._shards.sharded.programs.snapshot()
        self._writing = self._thread.submit(self._write, snapshot, prefix, position.encoded())

    def _write(self, snapshot: Snapshot, prefix: Path, position: bytes) -> None:
        with checkpoint_files.replacing(prefix) as staged:
            snapshot.write(staged, {POSITION_KEY: position})
        checkpoint_files.remove(prefixes_in(self._folder)[: -self._keep], latest=prefix)


@functools.cache
def callback_class(base: Any) -> Any:
    return type("Checkpoints", (Checkpoints, base), {})
