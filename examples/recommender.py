"""Trains two towers of TensorFlow Recommenders, with the table of users split over 4 devices.

Run it with `python -m examples.recommender`. It needs the `models` extra.
"""

import os
from typing import Any

import numpy as np

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # TensorFlow Recommenders needs Keras 2.

import tensorflow as tf
import tensorflow_recommenders as tfrs

import graphshard

Tensor = Any
USERS, ITEMS, WIDTH, BATCH = 300_000, 200, 32, 256


class TwoTowers(tfrs.Model):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.users = tf.keras.layers.Embedding(USERS, WIDTH, name="users")
        self.items = tf.keras.layers.Embedding(ITEMS, WIDTH, name="items")
        candidates = tf.data.Dataset.range(ITEMS).batch(50).map(self.items)
        metrics = tfrs.metrics.FactorizedTopK(candidates, ks=[10])
        self.task = tfrs.tasks.Retrieval(metrics=metrics)

    def compute_loss(self, features: dict[str, Tensor], training: bool = False) -> Tensor:
        users, items = self.users(features["user"]), self.items(features["item"])
        return self.task(users, items, compute_metrics=not training)


def main() -> None:
    # A few hundred users are active, and each has one favourite.
    active = np.random.default_rng(0).choice(USERS, 2 * BATCH, replace=False)
    clicks = tf.data.Dataset.from_tensor_slices({"user": active, "item": active % ITEMS})
    clicks = clicks.batch(BATCH)
    model = TwoTowers()
    model.compile(optimizer=tf.keras.optimizers.legacy.Adagrad(0.5))

    steps = {"train": model.train_step, "test": model.test_step}
    with graphshard.shard(steps, clicks, mesh=4, auto=True) as sharded:
        print(sharded.plan, end="\n\n")
        for epoch in range(1, 6):
            losses = [sharded.train(batch)["loss"] for batch in clicks]
            print(f"Epoch {epoch}: loss {np.mean(losses) / BATCH:.3f}")
        for batch in clicks:
            logs = sharded.test(batch)
    share = logs["factorized_top_k/top_10_categorical_accuracy"]
    print(f"The favourite is among the first 10 for {share:.0%} of the users.")


if __name__ == "__main__":
    main()
