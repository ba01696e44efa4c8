"""What Keras's loops call for each execution, in place of their own tf.functions."""

from collections.abc import Iterator
from typing import Any, Protocol

import tensorflow as tf

from graphshard.keras_fit.shards import Shards, Step
from graphshard.keras_fit.steps import Form, without_optionals
from graphshard.keras_fit.versions import is_keras_2, steps_per_execution
from graphshard.keras_fit.worker_input import WorkerInput


class Owner(Protocol):
    model: Any
    # The first CPU of each of a cluster's tasks.
    hosts: list[str]

    def shards_for(self, step: Step, form: Form, example: Form) -> Shards: ...


def concatenated(*parts: Any) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, parts)
    return tf.stack(parts) if parts[0].shape.rank == 0 else tf.concat(parts, 0)


class Loop:
    def __init__(self, owner: Owner, kind: str) -> None:
        self._owner, self.step = owner, Step(kind)
        self._is_keras_2 = is_keras_2(owner.model)
        self._worker_input = WorkerInput(owner.hosts) if owner.hosts and kind != "predict" else None
        self._iterator: Any = None
        # The batches that it has taken: from all iterators, and from the present one.
        self.taken = self.taken_from_iterator = 0
        # Of the first batch.
        self.first_forms: tuple[Form, Form] | None = None
        # To resume: how many batches earlier epochs took from an endless dataset; how many this one
        # took; and what it reported for the last of those.
        self.passed_batches = self.done_batches = 0
        self.done_logs: Any = {}

    def __call__(self, batches: Any) -> Any:
        model = self._owner.model
        if isinstance(batches, list):  # Keras 3's `predict` has taken them.
            results = [self._run(data, None) for data in batches]
        else:
            self._begin(batches)
            results = list(self._results(steps_per_execution(model)))
        if not results:
            raise StopIteration
        if self._is_keras_2:  # Its callbacks read this.
            getattr(model, f"_{self.step.kind}_counter").assign_add(len(results))
        if self.step.kind == "predict" and len(results) > 1:
            return tf.nest.map_structure(concatenated, *results)
        return results[-1]

    def _begin(self, iterator: Any) -> None:
        if iterator is self._iterator:
            return
        self._iterator, self.taken_from_iterator = iterator, 0
        dataset = getattr(iterator, "_dataset", None)
        if self._worker_input:
            self._worker_input.begin(iterator, dataset)
        passed, self.passed_batches = self.passed_batches, 0
        if passed and dataset is not None and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            for _ in range(passed):
                self._next(runs=False)

    def _results(self, count: int) -> Iterator[Any]:
        for _ in range(count):
            has_batch, result = self._next(runs=not self.done_batches)
            if not has_batch:
                return
            self.taken += 1
            if self.done_batches:
                self.done_batches, result = self.done_batches - 1, self.done_logs
            yield result

    def _next(self, runs: bool) -> tuple[bool, Any]:
        """Whether there was a batch, and the step's result."""
        if self._worker_input and self._worker_input.is_on_workers:
            form = Form(without_optionals(self._iterator.element_spec))
            example = self._worker_input.planning_form(form)
            shards = self._shards_for(form, example)
            shards.resume_after_failure()
            if batch := self._worker_input.take(shards.sharded.programs.replicas.runner):
                self.taken_from_iterator += 1
                program = shards.program_for(self.step, form, example)
                return True, runs and shards.run_staged(self.step, program, *batch)
            if self._worker_input.is_on_workers:
                return False, None
        if (data := next(self._iterator, None)) is None:
            return False, None
        self.taken_from_iterator += 1
        # Keras 2 traces for the iterator, and Keras 3 for each batch.
        stated = self._iterator.element_spec if self._is_keras_2 else None
        return True, runs and self._run(data, stated)

    def _run(self, data: Any, stated: Any) -> Any:
        example = Form.of(data := without_optionals(data))
        form = example if stated is None else Form(without_optionals(stated))
        shards = self._shards_for(form, example)
        return shards.run(self.step, shards.program_for(self.step, form, example), data)

    def _shards_for(self, form: Form, example: Form) -> Shards:
        self.first_forms = self.first_forms or (form, example)
        return self._owner.shards_for(self.step, form, example)
