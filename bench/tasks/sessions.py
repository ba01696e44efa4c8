"""The transformer's training step in a Session."""

from typing import Any

import tensorflow as tf

from examples.transformer import Array


class TrainingSession:
    def __init__(self, path: str, target: str = "", config: Any = None) -> None:
        self.session = tf.compat.v1.Session(target, tf.Graph(), config)
        with self.session.graph.as_default():
            self.meta = tf.compat.v1.saved_model.load(self.session, ["serve"], path)

    def step(self, batch: dict[str, Array]) -> float:
        signature = self.meta.signature_def["serving_default"]
        feeds = {info.name: batch[key] for key, info in signature.inputs.items()}
        return float(self.session.run(signature.outputs["loss"].name, feeds))

    def save(self, prefix: str) -> None:
        saver = self.meta.saver_def
        self.session.run(saver.save_tensor_name, {saver.filename_tensor_name: prefix})

    def close(self) -> None:
        self.session.close()
