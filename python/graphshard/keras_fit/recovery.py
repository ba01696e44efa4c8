"""Runs Keras's `fit` from the last checkpoint, and again if a worker dies and comes back."""

import contextlib
import inspect
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graphshard.cluster import Cluster
from graphshard.errors import UsageError
from graphshard.keras_fit.checkpoints import Checkpoints
from graphshard.keras_fit.versions import keras_of
from graphshard.runtime.workers import WorkerError, Workers

# A worker may take this many of the cluster's timeouts to come back.
PATIENCE = 10
# A failure that always comes after the same number of steps is no accident.
MOST_EQUAL_FAILURES = 3


def by_name(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    positional = zip(bound.signature.parameters, args, strict=False)
    return {**dict(positional), **kwargs}


def listed(callbacks: Any) -> list[Any]:
    return list(tf.nest.flatten(getattr(callbacks, "callbacks", callbacks) or []))


def wait_for_workers(cluster: Cluster) -> None:
    deadline = time.monotonic() + PATIENCE * cluster.timeout
    while True:
        try:
            return Workers(cluster).close()
        except WorkerError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


@contextlib.contextmanager
def already_begun(callbacks: Sequence[Any]) -> Iterator[None]:
    """They would otherwise forget the best epoch so far, or empty their log."""
    before = [vars(each).get("on_train_begin") for each in callbacks]
    for each in callbacks:
        each.on_train_begin = lambda logs=None: None
    try:
        yield
    finally:
        for each, own in zip(callbacks, before, strict=True):
            vars(each).pop("on_train_begin")
            vars(each).update({"on_train_begin": own} if own else {})


def drop_repeated_epochs(history: Any) -> None:
    kept = [at for at, epoch in enumerate(history.epoch) if epoch not in history.epoch[at + 1 :]]
    for values in (*history.history.values(), history.epoch):
        if len(values) == len(history.epoch):
            values[:] = [values[at] for at in kept]


class Run:
    """One call of `fit`."""

    def __init__(self, model: Any, cluster: Cluster | None, arguments: dict[str, Any]) -> None:
        self._model, self._cluster, self._arguments = model, cluster, arguments
        kinds, callbacks = keras_of(model).callbacks, listed(arguments.get("callbacks"))
        self._ours = [each for each in callbacks if isinstance(each, Checkpoints)]
        self._backups = [each for each in callbacks if isinstance(each, kinds.BackupAndRestore)]
        if self._ours and len(self._ours + self._backups) > 1:
            raise UsageError("a run goes on from one set of checkpoints, and fit was given several")
        self._others = [each for each in callbacks if each not in self._ours + self._backups]
        histories = [each for each in callbacks if isinstance(each, kinds.History)]
        self._history = histories[0] if histories else kinds.History()
        # Ours comes last, to save what the others have changed.
        rest = [each for each in callbacks if each not in self._ours]
        self._callbacks = rest + ([] if histories else [self._history]) + self._ours

    def fit(self, plain_fit: Callable[..., Any]) -> Any:
        if not (self._ours or (self._cluster and self._backups)):
            return plain_fit(**self._arguments)
        failures: list[int] = []
        while True:
            begun = {self._history, *self._others} if hasattr(self._history, "epoch") else ()
            taken = getattr(self._model.train_function, "taken", 0)
            try:
                with already_begun(list(begun) if failures else []):
                    result = self._attempt(plain_fit)
            except WorkerError as error:
                failures.append(getattr(self._model.train_function, "taken", 0) - taken)
                is_stuck = failures[-MOST_EQUAL_FAILURES:] == [failures[-1]] * MOST_EQUAL_FAILURES
                if not self._cluster or is_stuck or not self._can_go_on:
                    raise
                cause = error.message.partition(". ")[0]
                warnings.warn(f"{cause}; fit will go on from its last checkpoint", stacklevel=3)
                wait_for_workers(self._cluster)
            else:
                if failures:
                    drop_repeated_epochs(self._history)
                return result

    @property
    def _can_go_on(self) -> bool:
        return all(each.has_checkpoint for each in self._ours)

    def _attempt(self, plain_fit: Callable[..., Any]) -> Any:
        arguments: dict[str, Any] = self._arguments | {"callbacks": list(self._callbacks)}
        for each in self._ours:
            arguments["initial_epoch"] = each.find_start(arguments.get("initial_epoch", 0))
        try:
            return plain_fit(**arguments)
        except BaseException:
            for each in self._ours:
                # The first error is the one that the caller expects.
                with contextlib.suppress(tf.errors.OpError, OSError):
                    each.wait()
            raise
