"""Graphs of any size for the rewrite passes. Building them needs no TPU."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from bench.tasks.timing import seconds
from examples.transformer import Tensor

v1 = tf.compat.v1
GraphDef = Any


def variable(name: str) -> Tensor:
    return v1.Variable(np.eye(2, dtype="f4"), name=name, use_resource=True)


def tpu_training(nodes: int) -> GraphDef:
    """One cluster of 8 replicas: a variable in each layer, and host work in every hundredth."""
    weights = [variable(f"w{i}") for i in range(nodes // 14)]

    def on_host(x: Tensor) -> Tensor:
        return v1.tpu.outside_compilation(tf.sin, x)

    def step(x: Tensor) -> list[Tensor]:
        x, updates = on_host(x), []
        for i, w in enumerate(weights):
            with tf.name_scope(f"layer{i}"):
                x = tf.tanh(x @ w) + x
                updates.append(w.assign_sub(v1.tpu.cross_replica_sum(x) * 0.1, read_value=False))
                x = on_host(x) if i % 100 == 50 else x
        return [on_host(x), *updates]

    v1.tpu.replicate(step, [[v1.placeholder(tf.float32, (2, 2))] for _ in range(8)])
    return v1.get_default_graph().as_graph_def()


def resource_calls(nodes: int) -> GraphDef:
    """In every hundred nodes, a call that returns the handles of variables on two devices."""
    spec = tf.TensorSpec([], tf.resource)
    swap = tf.function(lambda a, b: (b, a), input_signature=[spec, spec], autograph=False)
    for i in range(nodes // 100):
        with tf.name_scope(f"unit{i}"):
            handles = []
            for device in range(2):
                with v1.device(f"/device:CPU:{device}"):
                    name = f"v{i}_{device}"
                    handles.append(
                        tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=name)
                    )
            x = tf.raw_ops.ReadVariableOp(resource=swap(*handles)[0], dtype=tf.float32)
            for _ in range(96):
                x = tf.raw_ops.Neg(x=x)
    return v1.get_default_graph().as_graph_def()


def write(name: str, nodes: int, path: str) -> None:
    build = {"tpu_training": tpu_training, "resource_calls": resource_calls}[name]
    with tf.Graph().as_default():
        Path(path).write_bytes(build(nodes).SerializeToString(deterministic=True))


def time_import(path: str) -> float:
    with tf.Graph().as_default():
        return seconds(
            lambda: tf.import_graph_def(v1.GraphDef.FromString(Path(path).read_bytes()), name="")
        )
