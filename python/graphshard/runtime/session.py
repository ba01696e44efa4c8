"""Runs a model in a Session, which has CPU devices of its own however TensorFlow was started."""

import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.saved_model import utils_impl

from graphshard.cluster import read_cluster
from graphshard.devices import local_count, process_config, require_devices
from graphshard.runtime.base import Runtime, forbid_saving_caller


def master_of(cluster_file: str) -> str:
    if not cluster_file:
        return ""
    jobs, _ = read_cluster(cluster_file)
    tasks = jobs.get("chief") or jobs["worker"]
    return f"grpc://{tasks[min(tasks)]}"


def components(values: Any) -> list[Any]:
    return list(tf.nest.flatten(values, expand_composites=True))


class Signature:
    """Runs a signature on flat lists of arrays."""

    def __init__(self, definition: Any, session: Any) -> None:
        def element(info: Any) -> Any:
            if info.name:
                return session.graph.as_graph_element(info.name)
            return utils_impl.get_tensor_from_tensor_info(info, session.graph)

        inputs = {key: element(info) for key, info in definition.inputs.items()}
        outputs = {key: element(info) for key, info in definition.outputs.items()}
        targets = [op.name for op in outputs.values() if isinstance(op, tf.Operation)]
        outputs = {k: v for k, v in outputs.items() if not isinstance(v, tf.Operation)}
        self.outputs = components(outputs)
        self.structure = tf.nest.map_structure(tf.type_spec_from_value, outputs)
        feeds, names = [x.name for x in components(inputs)], [x.name for x in self.outputs]
        # TensorFlow refuses to fetch what is fed.
        fetches = [name for name in dict.fromkeys(names) if name not in feeds]
        place = {name: i for i, name in enumerate(feeds + fetches)}
        self._places = [place[name] for name in names]
        # Session.run would work all this out in Python again on each call.
        options = config_pb2.CallableOptions(feed=feeds, fetch=fetches, target=targets)
        self._run = session._make_callable_from_options(options) if fetches or targets else None

    def __call__(self, *values: Any) -> list[Any]:
        arrays = list(map(np.asarray, values))
        arrays += self._run(*arrays) if self._run else []
        return [arrays[place] for place in self._places]


class SessionRuntime(Runtime):
    def __init__(self, folder: Path, tags: list[str], cluster_file: str) -> None:
        super().__init__(folder, tags)
        config = process_config()
        config.device_count["CPU"] = max(local_count(self.devices, "CPU"), 1)
        config.allow_soft_placement = False
        # Workers would otherwise share variables of one name among their sessions.
        config.isolate_session_state = True
        graph = tf.Graph()
        self._session = tf.compat.v1.Session(master_of(cluster_file), graph, config)
        # Also at exit, before TensorFlow's modules are gone.
        self._close = weakref.finalize(self, self._session.close)
        try:
            present = [device.name for device in self._session.list_devices()]
            require_devices(self.devices, present, "give cluster=, and start its workers")
            with graph.as_default():
                self.loader.load(self._session, tags)
        except BaseException:
            self._close()
            raise
        self._signatures: dict[str, Signature] = {}
        self._lock = threading.Lock()

    def call(self, key: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if key not in self._signatures:
            with self._lock:
                if key not in self._signatures:
                    self._signatures[key] = Signature(self.meta.signature_def[key], self._session)
        signature, values = self._signatures[key], components(dict(inputs))
        types = [output.dtype for output in signature.outputs]
        if tf.executing_eagerly():
            results = list(map(tf.constant, signature(*values), types))
        else:
            forbid_saving_caller()
            # Through `self`, so that the caller's graph keeps the session open.
            results = tf.numpy_function(lambda *x: self._signatures[key](*x), values, types)
            for result, output in zip(results, signature.outputs, strict=True):
                result.set_shape(output.shape)
        return dict(tf.nest.pack_sequence_as(signature.structure, results, expand_composites=True))

    def run_saver(self, name: str, prefix: str) -> None:
        self._session.run(name, {self.saver.filename_tensor_name: prefix})

    def close(self) -> None:
        self._close()
