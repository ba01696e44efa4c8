"""The real TPUStrategy over a made-up TPU system. It only traces, and contacts nothing."""

from types import SimpleNamespace

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
TOPOLOGY = tf.tpu.experimental.Topology(
    mesh_shape=[2, 2, 1, 2],
    device_coordinates=[[[x, y, 0, c] for y in range(2) for x in range(2) for c in range(2)]],
)
DEVICE = "/job:localhost/replica:0/task:0/device:{}:{}"


def tpu_strategy(replicas=2, cores=1, spmd=False, places=None):
    devices = [SimpleNamespace(name=DEVICE.format("TPU", i)) for i in range(8)]
    system = tf.tpu.experimental.TPUSystemMetadata(8, 1, 8, TOPOLOGY, devices)
    resolver = SimpleNamespace(get_tpu_system_metadata=lambda: system, cluster_spec=lambda: None)
    kind = tf.tpu.experimental.DeviceAssignment
    if places:
        return tf.distribute.TPUStrategy(resolver, kind(TOPOLOGY, places), spmd)
    shape = [1, cores // 4 + 1, 1, min(cores, 2)]
    return tf.distribute.TPUStrategy(
        resolver, kind.build(TOPOLOGY, shape, num_replicas=replicas), spmd
    )


def eager_tpu_strategy(replicas=2):
    """Eager variables need devices that exist, so the copies live on CPUs."""
    strategy = tpu_strategy(replicas)
    strategy.extended._tpu_devices = np.array(
        [[DEVICE.format("CPU", i)] for i in range(replicas)], object
    )
    return strategy


def mirrored(strategy, value, **options):
    with strategy.scope():
        return tf.Variable(value, **options)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("f4")


def fed(value, shape=None):
    """A tensor whose value only the run knows; with Nones in `shape`, those sizes too."""
    value = tf.constant(value)
    return v1.placeholder_with_default(value, value.shape if shape is None else shape)


def traced(function, **options):
    # A cluster is named after its function, and `<lambda>` is no valid name.
    def step(*args):
        return function(*args)

    return tf.function(step, autograph=False, **options)


def per_replica(strategy, values):
    return strategy.experimental_distribute_values_from_function(
        lambda context: values[context.replica_id_in_sync_group]
    )


def run_on_each(strategy, function, *columns, options=None):
    """The results of `strategy.run` in a tf.function. A column has one value for each replica."""

    def step(*columns):
        args = [per_replica(strategy, column) for column in columns]
        return list(strategy.experimental_local_results(strategy.run(function, args, {}, options)))

    return traced(step)(*[[x if tf.is_tensor(x) else fed(x) for x in c] for c in columns])


def copies_of(variable):
    return [
        tf.identity(piece.read_value())
        for copy in variable.values
        for piece in getattr(copy, "variables", [copy])
    ]


def replica_context():
    return tf.distribute.get_replica_context()


def all_sum(x):
    return replica_context().all_reduce("SUM", x)


def repeat(count, body, start=0.0):
    return tf.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, body(x)), (0, start))[1]


def initializers():
    """Keras keeps its variables out of the graph's collections."""
    operations = v1.get_default_graph().get_operations()
    return [v1.tables_initializer(), *(op for op in operations if op.name.endswith("/Assign"))]
