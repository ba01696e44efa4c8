"""A tf.data pipeline in the form that a worker can run."""

import dataclasses
import random
from typing import Any

import tensorflow as tf
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.data.util import structure

from graphshard.devices import all_nodes

IGNORE_STATE = 1
# Of arrays in the pipeline, which each worker would get and hold.
MOST_BYTES = 256 << 20
# They run Python, see variables of this process, or write files that all workers would share.
CLIENT_OPS = (
    *("PyFunc", "EagerPyFunc", "GeneratorDataset", "VarHandleOp", "MutableHashTable"),
    *("MutableDenseHashTable", "SnapshotDataset", "DataServiceDataset"),
)
# Where the first of an op's two seeds is among its inputs.
SEED_POSITIONS = {"ShuffleDataset": 2, "ShuffleAndRepeatDataset": 2, "RandomDataset": 0}


def held_bytes(dataset: Any) -> int:
    tensors = (x for x in getattr(dataset, "_tensors", ()) if x.dtype != tf.variant)
    own = sum(
        x.shape.num_elements() * (64 if x.dtype == tf.string else x.dtype.size) for x in tensors
    )
    return own + sum(map(held_bytes, dataset._inputs()))


def graph_of(dataset: Any) -> Any:
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=dataset._variant_tensor,
        external_state_policy=IGNORE_STATE,
        strip_device_assignment=True,
    )
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def needs_client(graph: Any) -> bool:
    nodes = {node.name: node for node in graph.node}
    caches = (node for node in graph.node if node.op.startswith("CacheDataset"))
    files = (nodes[cache.input[1]].attr["value"].tensor for cache in caches)
    return any(node.op.startswith(CLIENT_OPS) for node in all_nodes(graph)) or any(
        tf.make_ndarray(file).item() for file in files
    )


def fix_seeds(graph: Any, seed: int) -> None:
    """Without one, each worker would shuffle in a way of its own."""
    nodes, numbers = {node.name: node for node in graph.node}, random.Random(seed)
    for node in graph.node:
        if (at := SEED_POSITIONS.get(node.op.rstrip("V23"))) is not None:
            seeds = [nodes[name].attr["value"].tensor for name in node.input[at : at + 2]]
            if not any(map(tf.make_ndarray, seeds)):
                seeds[0].CopyFrom(tf.make_tensor_proto(numbers.randrange(1, 2**31), tf.int64))


def has_even_rows(spec: Any) -> bool:
    """Whether the rows of several workers can be stacked."""
    is_dense = isinstance(spec, tf.TensorSpec)
    return is_dense and bool(spec.shape.rank) and spec.shape[1:].is_fully_defined()


def batch_size_of(dataset: Any) -> int | None:
    size = int(distribute.compute_batch_size(dataset))
    return size if size > 0 else None


def own_files(dataset: Any, count: int, index: int) -> Any:
    """One worker's files, in its share of each batch."""
    sizes = distribute.batch_sizes_for_worker(batch_size_of(dataset), count, 1, index)
    return distribute._AutoShardDataset(dataset.rebatch(sizes), count, index, count)


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    # For each worker, serialized.
    graphs: list[bytes]
    # If not, each reads the whole batch.
    is_split_by_files: bool
    # Whether a worker's iterator starts from the state of the client's, and so in the same order.
    # That would empty a cache.
    takes_state: bool

    @classmethod
    def of(cls, dataset: Any, count: int) -> "Pipeline | None":
        """For so many workers. None if it must run in this process."""
        specs = tf.nest.flatten(dataset.element_spec)
        has_optionals = any(isinstance(spec, tf.OptionalSpec) for spec in specs)
        if has_optionals or dataset.cardinality() == 1 or held_bytes(dataset) > MOST_BYTES:
            return None
        try:
            graph = graph_of(dataset)
        except tf.errors.OpError:
            return None
        if needs_client(graph):
            return None
        policy = dataset.options().experimental_distribute.auto_shard_policy
        is_split = bool(
            policy == tf.data.experimental.AutoShardPolicy.FILE
            and all(map(has_even_rows, structure.get_flat_tensor_specs(dataset.element_spec)))
            and batch_size_of(dataset)
        )
        ops = {node.op.rstrip("V23") for node in graph.node}
        takes_state = not (is_split or "CacheDataset" in ops or ops.isdisjoint(SEED_POSITIONS))
        graphs = [graph_of(own_files(dataset, count, n)) for n in range(count if is_split else 0)]
        seed = random.SystemRandom().getrandbits(64)
        for each in graphs or [graph]:
            fix_seeds(each, seed)
        texts = [each.SerializeToString() for each in graphs] or [graph.SerializeToString()] * count
        return cls(texts, is_split, takes_state)


def state_of(iterator: Any) -> bytes:
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=IGNORE_STATE
    )
    return bytes(tf.io.serialize_tensor(state).numpy())
