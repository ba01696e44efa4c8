"""Has a cluster's workers read the batches of a loop, each one while the step before it runs."""

import concurrent.futures
import itertools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graphshard.errors import DeviceError
from graphshard.keras_fit.pipelines import Pipeline, batch_size_of, state_of
from graphshard.keras_fit.readers import Readers
from graphshard.keras_fit.steps import Form, has_rows
from graphshard.runtime.tensorflow_runner import TensorFlowRunner

STAGE_NUMBERS = itertools.count()
Future = concurrent.futures.Future[bool]


class WorkerInput:
    """The client's iterator is never read. It only says which pipeline, and when it starts anew."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "graphshard-input")
        self._pipelines: weakref.WeakKeyDictionary[Any, Pipeline | None] = (
            weakref.WeakKeyDictionary()
        )
        self._pipeline: Pipeline | None = None
        self._readers: list[Readers] = []
        self._next: Future | None = None

    @property
    def is_on_workers(self) -> bool:
        return self._pipeline is not None

    def begin(self, iterator: Any, dataset: Any) -> None:
        """`dataset` is None unless the iterator is TensorFlow's."""
        concurrent.futures.wait([self._next] if self._next else [])
        if dataset is not None and dataset not in self._pipelines:
            self._pipelines[dataset] = Pipeline.of(dataset, len(self._hosts))
        self._iterator, self._dataset, self._next, self._key = iterator, dataset, None, 0
        self._pipeline = None if dataset is None else self._pipelines[dataset]
        self._batch = batch_size_of(dataset) if self._pipeline else None

    def planning_form(self, form: Form) -> Form:
        """With the pipeline's batch size."""

        def sized(spec: Any) -> Any:
            is_open = has_rows(spec) and isinstance(spec, tf.TensorSpec) and spec.shape[0] is None
            return tf.TensorSpec([self._batch, *spec.shape[1:]], spec.dtype) if is_open else spec

        return Form(tf.nest.map_structure(sized, form.specs))

    def take(self, runner: TensorFlowRunner) -> tuple[str, int] | None:
        """The stage and the key of the next batch. None at the end, or if the client must read."""
        if self._next is None:
            try:
                self._start(runner)
            except tf.errors.OpError as error:
                if isinstance(error, DeviceError):
                    raise
                cause = error.message.strip().partition("\n")[0]
                warnings.warn(
                    f"the workers cannot read the dataset, so this process does: {cause}",
                    stacklevel=1,
                )
                self._pipeline = self._pipelines[self._dataset] = None
                return None
        assert self._next
        if not self._next.result():
            return None
        key, self._key = self._key, self._key + 1
        self._next = self._thread.submit(self._advance, self._current, key)
        return self._current.stage, key

    def _start(self, runner: TensorFlowRunner) -> None:
        assert self._pipeline
        with runner.growing() as session:
            self._readers = [each for each in self._readers if each.session is session]
        spec = self._iterator.element_spec
        if not (known := [each for each in self._readers if each.spec == spec]):
            stage = f"graphshard_input_{next(STAGE_NUMBERS)}"
            self._readers += (known := [Readers(runner, self._hosts, spec, stage)])
        self._current = known[0]
        state = state_of(self._iterator) if self._pipeline.takes_state else None
        self._current.start(self._pipeline, state)
        first = self._thread.submit(self._current.stage_next, 0)
        first.result()
        self._next = first

    @staticmethod
    def _advance(readers: Readers, running: int) -> bool:
        if running:
            readers.drop(running - 1)
        return readers.stage_next(running + 1)
