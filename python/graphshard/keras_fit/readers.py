"""The ops with which a cluster's workers run a pipeline, and put its batches on their stages."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import structure

from graphshard.keras_fit.pipelines import Pipeline, has_even_rows
from graphshard.runtime.tensorflow_runner import TensorFlowRunner


@dataclasses.dataclass
class Names:
    """Of ops and tensors, with one for each host."""

    graphs: list[str] = dataclasses.field(default_factory=list)
    loads: list[str] = dataclasses.field(default_factory=list)
    starts: list[str] = dataclasses.field(default_factory=list)
    restores: list[str] = dataclasses.field(default_factory=list)
    drops: list[str] = dataclasses.field(default_factory=list)
    clears: list[str] = dataclasses.field(default_factory=list)
    # Each stages the next batch, and gives whether there was one, and its fingerprint.
    own: list[str] = dataclasses.field(default_factory=list)
    # The same with the rows of all hosts.
    joined: list[str] = dataclasses.field(default_factory=list)
    # For the hosts but the first, to take over the first one's batch.
    copies: list[str] = dataclasses.field(default_factory=list)


def fingerprint(parts: Sequence[Any]) -> Any:
    flat = [tf.reshape(x, [1, -1]) for part in parts for x in (part, tf.shape(part))]
    return tf.concat([tf.fingerprint(x)[0] for x in flat], 0)


class Readers:
    """For one `element_spec`, in the session that the runner has now."""

    def __init__(
        self, runner: TensorFlowRunner, hosts: Sequence[str], spec: Any, stage: str
    ) -> None:
        self.spec, self.stage, self._runner, self._names = spec, stage, runner, Names()
        self._flat = structure.get_flat_tensor_specs(spec)
        self._form = {
            "output_types": [each.dtype for each in self._flat],
            "output_shapes": [each.shape for each in self._flat],
        }
        specs = [each for each in tf.nest.flatten(spec) if structure.get_flat_tensor_specs(each)]
        self._parts = tf.nest.flatten(specs, expand_composites=True)
        self.pipeline: Pipeline | None = None
        with runner.growing() as self.session, tf.name_scope("graphshard_input"):
            with tf.device(hosts[0]):
                self._key = tf.compat.v1.placeholder(tf.int64, [])
                self._state = tf.compat.v1.placeholder(tf.string, [])
            batches = [self._add_reader(host) for host in hosts]
            self._add_exchanges(hosts, batches)

    def start(self, pipeline: Pipeline, state: bytes | None) -> None:
        names, evaluate = self._names, self._runner.evaluate
        if pipeline is not self.pipeline:
            graphs = (np.array(graph, object) for graph in pipeline.graphs)
            self.pipeline = None
            evaluate(names.loads, dict(zip(names.graphs, graphs, strict=True)))
            self.pipeline = pipeline
        evaluate(names.starts + names.clears, {})
        if state:
            evaluate(names.restores, {self._state.name: np.array(state, object)})
        self._do_hosts_agree = True

    def stage_next(self, key: int) -> bool:
        """Whether there was a batch."""
        assert self.pipeline
        names = self._names
        if self.pipeline.is_split_by_files:
            return bool(self._run(names.joined, key)[0])
        first, *others = self._run(names.own if self._do_hosts_agree else names.own[:1], key)
        # Random ops give each host another batch. Then the first one's counts.
        if not all(np.array_equal(first, other) for other in others):
            self._do_hosts_agree = False
            self._run(names.drops[1:], key)
        if not self._do_hosts_agree:
            self._run(names.copies, key)
        return bool(first[0])

    def drop(self, key: int) -> None:
        self._run(self._names.drops, key)

    def _run(self, names: Sequence[str], key: int) -> list[Any]:
        return self._runner.evaluate(names, {self._key.name: key})

    def _on_stage(self, op: Any, **arguments: Any) -> Any:
        types = [part.dtype for part in self._parts]
        indices = tf.range(len(types))
        return op(key=self._key, indices=indices, dtypes=types, shared_name=self.stage, **arguments)

    def _add_reader(self, host: str) -> tuple[Any, list[Any]]:
        """Whether the next batch is there, and its parts, which are empty if not."""
        names = self._names
        with tf.device(host):
            graph = tf.compat.v1.placeholder(tf.string, [])
            # It outlives the iterators, with its cache and its place among the shuffles.
            held = tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=self.stage)
            made = tf.raw_ops.DatasetFromGraph(graph_def=graph)
            dataset = tf.raw_ops.ReadVariableOp(resource=held, dtype=tf.variant)
            iterator = tf.raw_ops.IteratorV2(shared_name=self.stage, container="", **self._form)
            state = tf.io.parse_tensor(self._state, tf.variant)
            restore = tf.raw_ops.DeserializeIterator(resource_handle=iterator, serialized=state)
            types = [part.dtype for part in self._parts]
            names.graphs.append(graph.name)
            names.loads.append(tf.raw_ops.AssignVariableOp(resource=held, value=made).name)
            names.starts.append(tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator).name)
            names.restores.append(restore.name)
            names.drops.append(self._on_stage(tf.raw_ops.MapUnstage)[0].op.name)
            names.clears.append(tf.raw_ops.MapClear(dtypes=types, shared_name=self.stage).name)
            batch = tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **self._form)
            is_there = tf.raw_ops.OptionalHasValue(optional=batch)
            parts = tf.cond(is_there, lambda: self._parts_of(batch), self._empty_parts)
            with tf.control_dependencies([self._on_stage(tf.raw_ops.MapStage, values=parts)]):
                names.own.append(
                    tf.concat([[tf.cast(is_there, tf.uint8)], fingerprint(parts)], 0).name
                )
        return is_there, parts

    def _add_exchanges(
        self, hosts: Sequence[str], batches: Sequence[tuple[Any, list[Any]]]
    ) -> None:
        with tf.device(hosts[0]):
            first = self._on_stage(tf.raw_ops.MapPeek)
        for host in hosts[1:]:
            with tf.device(host):
                self._names.copies.append(self._on_stage(tf.raw_ops.MapStage, values=first).name)
        if not all(map(has_even_rows, self._flat)):
            return
        with tf.device(hosts[0]):
            self._names.joined.append(tf.reduce_any([is_there for is_there, _ in batches]).name)
        for host in hosts:
            with tf.device(host):
                pieces = zip(*(parts for _, parts in batches), strict=True)
                whole = [tf.concat(each, 0) for each in pieces]
                self._names.joined.append(self._on_stage(tf.raw_ops.MapStage, values=whole).name)

    def _parts_of(self, batch: Any) -> list[Any]:
        flat = tf.raw_ops.OptionalGetValue(optional=batch, **self._form)
        value = structure.from_compatible_tensor_list(self.spec, flat)
        return [x for x in tf.nest.flatten(value, expand_composites=True) if x is not None]

    def _empty_parts(self) -> list[Any]:
        def empty(shape: Any) -> list[int]:
            return [0, *(size or 0 for size in shape.as_list()[1:])] if shape.rank else []

        return [tf.zeros(empty(part.shape), part.dtype) for part in self._parts]
