"""Keeps the values in a session and in the originals from silently disagreeing.

A variable's newest value is its original's, unless a call may have written a replica: that one is
then its `writer`, until the value is written back. Before a call, each replica that it uses is
brought up to date, by way of the original. Where both have changed, nothing moves.
"""

import contextlib
import dataclasses
import tempfile
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence

import tensorflow as tf

from graphshard.errors import UsageError
from graphshard.live.originals import Original, Watch
from graphshard.live.turns import CHANGED, Calls, had_to_wait_for, turn, when_free
from graphshard.runtime.places import Place, Value
from graphshard.runtime.tensorflow_runner import TensorFlowRunner

# The host holds about this much of the values at a time.
BATCH_BYTES = 256 << 20
MOST_NAMES = 3
SMALL_BYTES = 4096
READS_BEFORE_SWEEP = 2


@dataclasses.dataclass(eq=False)
class Replica:
    """A variable or a table in a session."""

    home: "Replicas"
    original: Original
    place: Place
    # The version of the original that it started from.
    version: int

    @property
    def is_behind(self) -> bool:
        return self.version != self.original.version or self.original.writer not in (None, self)


class Access:
    """What a call or the saver of one program uses."""

    def __init__(self, program: str, used: Iterable[Replica], written: Iterable[Replica] = ()):
        self.program, self.used, self.written = program, list(used), list(written)
        self.watch = Watch(replica.original for replica in self.used)


def batches_of(replicas: Iterable[Replica]) -> Iterator[list[Replica]]:
    batch: list[Replica] = []
    size = 0
    for replica in replicas:
        if batch and size + replica.original.size > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(replica)
        size += replica.original.size
    if batch:
        yield batch


def values_of(replicas: Sequence[Replica]) -> Iterator[tuple[Replica, Value]]:
    for home in dict.fromkeys(replica.home for replica in replicas):
        for batch in batches_of(replica for replica in replicas if replica.home is home):
            yield from zip(batch, home.runner.read([r.place for r in batch]), strict=True)


def conflicts_among(writers: Sequence[Replica]) -> list[Replica]:
    """Where only the original has truly changed, the replica is a writer no more."""
    conflicts = []
    for replica, value in values_of([r for r in writers if r.version != r.original.version]):
        original = replica.original
        if any(original.is_same(value, own()) for own in (original.lent_value, original.value)):
            original.take_back()
        else:
            conflicts.append(replica)
    return conflicts


def conflict_text(conflicts: Sequence[Replica]) -> str:
    names = ", ".join(f"'{replica.original.name}'" for replica in conflicts[:MOST_NAMES])
    more = f" and {len(conflicts) - MOST_NAMES} more" if len(conflicts) > MOST_NAMES else ""
    return f"both the original and a sharded model have changed {names}{more}"


def store(writers: Sequence[Replica]) -> None:
    for replica, value in values_of([r for r in writers if r.original.writer is r]):
        original = replica.original
        if not original.has(value):
            original.store(value)
            original.version += 1
        replica.version = original.version
        original.take_back()


def write_back(writers: Sequence[Replica], keep: str | None = None) -> None:
    """Within a turn, after a look, and while their calls are over."""
    conflicts = conflicts_among(writers)
    if conflicts and keep is None:
        raise UsageError(
            f"{conflict_text(conflicts)}. Both values are still there: choose with "
            "write_back(keep='original') or write_back(keep='sharded') of the model that changed "
            "them. To avoid this, call write_back() before you change the original"
        )
    for replica in conflicts if keep == "original" else ():
        replica.original.take_back()
    store(writers)


def bring_up_to_date(originals: Collection[Original]) -> None:
    """Within a turn: gives them what any sharded model has written."""
    while had_to_wait_for({o.writer.home.calls for o in originals if o.writer}):
        pass
    Watch(originals).look()
    write_back([original.writer for original in originals if original.writer])


def rescued(conflicts: Sequence[Replica]) -> str:
    """The prefix of a checkpoint with their values, which outlives the process."""
    tensors: dict[str, object] = {}
    for replica, value in values_of(conflicts):
        endings = ["-keys", "-values"] if len(value) > 1 else [""]
        tensors |= {replica.place.name + e: x for e, x in zip(endings, value, strict=True)}
    prefix = f"{tempfile.mkdtemp(prefix='graphshard_unsaved_')}/values"
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(map(tf.constant, tensors.values())),
    )
    return prefix


class Replicas:
    """Those of one session."""

    def __init__(self, runner: TensorFlowRunner) -> None:
        self.runner, self.calls = runner, Calls()
        self._all: list[Replica] = []
        self._is_closed = False
        # Of large variables, by lazy originals, since the last call.
        self._reads = 0

    def add(self, original: Original, place: Place, version: int = -1) -> Replica:
        self._all.append(replica := Replica(self, original, place, version))
        return replica

    @contextlib.contextmanager
    def using(self, access: Access) -> Iterator[None]:
        call = object()
        try:
            with turn():
                self._prepare(access)
                self._reads = 0
                # Beforehand, as a call that fails may have written too.
                for replica in access.written:
                    if replica.original.writer is None:
                        replica.original.lend(replica)
                self.calls.running[call] = threading.get_ident(), access.program
            yield
        finally:
            with turn():
                self.calls.running.pop(call, None)
                CHANGED.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """A turn in which no call runs."""
        with turn():
            had_to_wait_for([self.calls])
            self._require_open()
            yield

    @contextlib.contextmanager
    def replacing(self, replaced: Sequence[Replica], kept: Sequence[Replica]) -> Iterator[None]:
        """For a restore, which also overrides what the user has assigned. It may leave `kept`."""
        with turn():
            self._prepare(Access("", kept), alone=True)
            yield
            for replica in replaced:
                replica.original.look()
                replica.original.lend(replica)
                replica.original.version += 1
                replica.version = replica.original.version

    def recover(self) -> None:
        """Where a cluster has failed, the originals have the newest values that are left."""
        with self.alone():
            if not self.runner.recover():
                return
            for replica in self._all:
                if replica.original.writer is replica:
                    replica.original.take_back()
                replica.version = -1

    def go_on_from_originals(self) -> None:
        """After a failure, for a caller who knows that the originals have all that matters."""
        self.recover()
        self.runner.expect_values()

    def read_with(self, wanted: Replica) -> list[Original]:
        """What to fetch along with one value. TensorFlow plans anew for each set that it fetches.

        All small ones go together. After a few large ones, the rest will probably be read too.
        """
        writers = [r.original for r in self._all if r.original.writer is r]
        if wanted.original.size <= SMALL_BYTES:
            return [original for original in writers if original.size <= SMALL_BYTES]
        self._reads += 1
        if self._reads <= READS_BEFORE_SWEEP:
            return [wanted.original]
        at, kind = writers.index(wanted.original), wanted.original.is_trainable
        alike = (o.writer for o in writers[at:] + writers[:at] if o.is_trainable == kind)
        return [replica.original for replica in next(batches_of(alike))]

    def write_back(self, keep: str | None = None, only: Collection[Replica] | None = None) -> None:
        with self.alone():
            write_back([r for r in self._writers() if only is None or r in only], keep)

    def prepare_to_close(self) -> None:
        """Writes back. If it raises, the session has values that `close` would lose."""
        with turn():
            try:
                self._store_all_but_conflicts()
            except tf.errors.OpError:
                if not self.runner.has_lost_a_worker():
                    raise

    def close(self) -> None:
        """Writes back, and frees the session whatever comes of that."""
        with turn():
            try:
                if conflicts := self._store_all_but_conflicts():
                    raise UsageError(
                        f"{conflict_text(conflicts)}. The original keeps its values, and the "
                        f"sharded model's are in the checkpoint {rescued(conflicts)}, for "
                        "tf.train.load_variable. All else was written back"
                    )
            finally:
                self._is_closed = True
                for replica in self._all:
                    if replica.original.writer is replica:
                        replica.original.take_back()
                self._all.clear()
                self.runner.close()

    def close_when_collected(self) -> None:
        def close() -> None:
            try:
                self.close()
            except Exception as error:  # It would come up in code that has nothing to do with it.
                warnings.warn(f"a sharded model was dropped unclosed: {error}", stacklevel=1)

        when_free(close)

    def _store_all_but_conflicts(self) -> list[Replica]:
        had_to_wait_for([self.calls])
        conflicts = conflicts_among(writers := self._writers())
        store([replica for replica in writers if replica not in conflicts])
        return conflicts

    def _writers(self) -> list[Replica]:
        writers = [replica for replica in self._all if replica.original.writer is replica]
        Watch(replica.original for replica in writers).look()
        return writers

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError("the sharded model is closed")

    def _prepare(self, access: Access, alone: bool = False) -> None:
        while True:
            CHANGED.wait_for(lambda: not self.calls.waiters or self.calls.are_own)
            self._require_open()
            access.watch.look()
            behind = [replica for replica in access.used if replica.is_behind]
            writers = [r.original.writer for r in behind if r.original.writer]
            in_the_way = {writer.home.calls for writer in writers}
            # A program's own lock knows nothing of what another program writes.
            others = (program != access.program for _, program in self.calls.running.values())
            if alone or behind or (any(others) and self._has_writers(access)):
                in_the_way.add(self.calls)
            if not had_to_wait_for(in_the_way):
                break
        write_back(writers)
        for batch in batches_of(replica for replica in behind if replica.is_behind):
            self.runner.write({replica.place: replica.original.value() for replica in batch})
            for replica in batch:
                replica.version = replica.original.version

    def _has_writers(self, access: Access) -> bool:
        return bool(access.written) or any(replica.original.writer for replica in access.used)
