"""Keras's `fit` over two workers: they read their own batches, and may die."""

import importlib
import os
import threading
import warnings
from pathlib import Path

from cluster_runs import outcome, run
from examples.local_cluster import Workers, stop, write_cluster

WIDTH, ROWS, BATCH = 4096, 256, 64


def loopback_bytes():
    (line,) = (x for x in Path("/proc/net/dev").read_text().splitlines() if "lo:" in x)
    return int(line.split()[1])


def with_workers(cluster, workers):
    import numpy as np
    import tensorflow as tf
    from fitting import compiled

    import graphshard

    k, seen = importlib.import_module(os.environ["KERAS_PACKAGE"]), {}
    x = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("f4")
    y = (x[:, :1] > 0).astype("f4")
    files = [str(Path(f"rows{n}").absolute()) for n in range(2)]
    for file, part in zip(files, np.split(np.hstack([x, y]), 2), strict=True):
        part.tofile(file)

    def records(paths):
        rows = tf.data.FixedLengthRecordDataset(paths, 4 * (WIDTH + 1))
        rows = rows.map(lambda text: tf.reshape(tf.io.decode_raw(text, tf.float32), [WIDTH + 1]))
        return rows.map(lambda row: (row[:-1], row[-1:]))

    def new_model():
        return compiled(
            k, lambda k: k.Sequential([k.Input((WIDTH,)), k.layers.Dense(1, "sigmoid")])
        )

    def difference(model, plain):
        pairs = zip(model.get_weights(), plain.get_weights(), strict=True)
        return max(float(np.abs(ours - theirs).max()) for ours, theirs in pairs)

    workers.wait_until_serving()
    plain, model = new_model(), new_model()
    distribution = graphshard.distribute(
        model, mesh=4, cluster=cluster, timeout=5, shard_update=True
    )

    def compare(name, make, make_plain=None):
        """Notes the bytes on the network in a later step, as a share of a batch's."""
        counts = []
        count = k.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: counts.append(loopback_bytes())
        )
        histories = [
            each.fit(
                rows := maker(), validation_data=rows, epochs=2, verbose=0, callbacks=callbacks
            )
            for each, maker, callbacks in ((plain, make_plain or make, []), (model, make, [count]))
        ]
        losses = [history.history["val_loss"] for history in histories]
        seen[name] = {
            "difference": max(difference(model, plain), float(np.abs(np.subtract(*losses)).max())),
            "traffic": (counts[-1] - counts[-3]) / 2 / (BATCH * WIDTH * 4),
        }

    compare("files", lambda: records(files).shuffle(50, seed=1).batch(BATCH - 1))
    compare("python", lambda: records(files).batch(BATCH).map(through_python))
    by_file = tf.data.Options()
    by_file.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.FILE
    order = np.arange(ROWS).reshape(2, -1, BATCH // 2).swapaxes(0, 1).ravel()
    compare(
        "by file",
        lambda: records(files).batch(BATCH).with_options(by_file),
        lambda: tf.data.Dataset.from_tensor_slices((x[order], y[order])).batch(BATCH),
    )
    # The workers have another working folder.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare("only here", lambda: records(["rows0"]).batch(BATCH // 2))
    seen["warnings"] = [str(each.message) for each in caught]

    # Each row counts once, in whatever order the workers agree on.
    tf.random.set_seed(None)
    numbers = tf.data.Dataset.range(ROWS)
    drawn = tf.data.Dataset.range(1).map(
        lambda _: tf.random.shuffle(tf.range(ROWS, dtype=tf.int64))
    )
    seen["losses"] = [plain.evaluate(x, y, verbose=0)[0]] + [
        model.evaluate(
            order.batch(BATCH).map(lambda i: (tf.gather(x, i), tf.gather(y, i))), verbose=0
        )[0]
        for order in (numbers.shuffle(ROWS), drawn.unbatch())
    ]

    def dying(task, step):
        steps = []

        def note(batch, logs):
            steps.append(batch)
            if len(steps) == step:
                stop(workers.processes[task])
                threading.Timer(1, workers.restart, [task]).start()

        return k.callbacks.LambdaCallback(on_train_batch_begin=note)

    rows, options = records(files).batch(BATCH), {"epochs": 4, "verbose": 0}
    for name, task, saving in (
        ("ours", 1, distribution.checkpoints("run", every=3)),
        ("backup", 0, k.callbacks.BackupAndRestore("backup")),
    ):
        want = plain.fit(rows, **options).history["loss"]
        callbacks = [saving, dying(task, 11), k.callbacks.CSVLogger(f"{name}.csv")]
        history = model.fit(rows, callbacks=callbacks, **options).history
        seen[name] = {
            "difference": difference(model, plain),
            "losses": [history["loss"], want],
            "logged": [line[0] for line in Path(f"{name}.csv").read_text().splitlines()[1:]],
        }
    # What Keras's BackupAndRestore leaves behind would spoil any later `fit`.
    vars(model).update(_training_state=None, _initial_epoch=None)
    model.fit(rows, verbose=0)
    workers.restart(1)
    seen["no checkpoint"] = [
        outcome(lambda: repr(model.fit(rows, verbose=0))),
        # The other worker has a copy of the weights, but only its share of the momentum.
        outcome(lambda: repr(max(model.optimizer.variables, key=lambda v: len(v.shape)).numpy())),
    ]
    return seen


def through_python(x, y):
    import tensorflow as tf

    return tf.ensure_shape(tf.numpy_function(lambda v: v, [x], x.dtype), x.shape), y


def main(command, folder):
    cluster = write_cluster(folder / "cluster.json", 2)
    with Workers(command, cluster, cpus=2) as workers:
        (folder / "client").mkdir()
        os.chdir("client")
        return with_workers(cluster, workers)


if __name__ == "__main__":
    run(main)
