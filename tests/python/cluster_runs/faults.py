"""Workers are absent, frozen, killed and started again, under one ShardedModel."""

import signal
import subprocess
from pathlib import Path

from cluster_runs import outcome, run
from examples.local_cluster import Workers, stop, write_cluster

SECRET = "the user's own data"
TIMEOUT = 3


def damaged_copy(prefix):
    for file in Path().glob(f"{prefix}.*"):
        data = file.read_bytes()
        Path(f"damaged{file.suffix}").write_bytes(data if file.suffix == ".index" else data[::-1])
    return "damaged"


def with_workers(cluster, workers):
    import numpy as np
    import tensorflow as tf

    import graphshard

    def counter(**options):
        total = tf.Variable(tf.zeros([2]), name="total")

        def add(ids, text):
            total.assign_add(tf.gather([1.0, 10.0], ids))
            return tf.reduce_sum(total), text + "!"

        options = {"cluster": cluster, "key": "key", "timeout": TIMEOUT} | options
        return graphshard.shard(add, (ids, text), mesh=2, layouts={"total": "data"}, **options)

    def step(model, ids):
        total, said = model(ids, text)
        assert said.numpy().tolist() == [f"{SECRET}!".encode()] * 2
        return float(total)

    ids, text = np.zeros(2, "i4"), np.array([SECRET] * 2, object)
    model, count, seen = counter(), tf.Variable(0.0), {}
    double = graphshard.shard(
        lambda x: 2 * x, ids, mesh=2, cluster=cluster, key="key", timeout=TIMEOUT
    )
    workers.wait_until_serving()
    seen["first"] = step(model, ids)
    seen["bad input"] = outcome(lambda: step(model, ids + 7))
    model.save_checkpoint("run/first")
    double(ids)

    # A second size has a program of its own, which must come back too.
    sized = graphshard.shard(
        lambda x: count.assign_add(float(x.shape[0])), ids, mesh=2, cluster=cluster, key="key"
    )
    sized(ids), sized(np.zeros(3, "i4"))
    sized.save_checkpoint("run/sized")

    swapped = {"worker": workers.addresses[::-1]}
    seen["swapped"] = outcome(lambda: step(counter(cluster=swapped), ids))

    def count_in(variable):
        return lambda: variable.assign_add(1.0)

    # Closing must spare the values that a frozen worker has, and give up those of a dead one.
    kept, lost = tf.Variable(0.0), tf.Variable(0.0)
    frozen, dead = (
        graphshard.shard(
            count_in(v),
            mesh=2,
            cluster=cluster,
            key="key",
            timeout=TIMEOUT,
        )
        for v in (kept, lost)
    )
    frozen(), dead()
    workers.processes[0].send_signal(signal.SIGSTOP)
    seen["closed while frozen"] = outcome(frozen.close)
    workers.processes[0].send_signal(signal.SIGCONT)
    frozen.close()
    seen["closed after that"] = float(kept)

    for task, worker in enumerate(workers.processes):
        worker.send_signal(signal.SIGSTOP)
        seen[f"frozen {task}"] = outcome(lambda: step(model, ids))
        worker.send_signal(signal.SIGCONT)
        model.restore("run/first")
        seen[f"thawed {task}"] = step(model, ids)

    for task in (1, 0):
        stop(workers.processes[task])
        seen[f"dead {task}"] = outcome(lambda: step(model, ids))
        seen[f"save without {task}"] = outcome(lambda: model.save_checkpoint("run/first"))
        if task == 1:
            seen["absent"] = outcome(lambda: model.restore("run/first"))
        workers.restart(task)
        seen[f"not restored {task}"] = outcome(lambda: step(model, ids))
        model.restore("run/first")
        seen[f"resumed {task}"] = step(model, ids)
        seen[f"stateless, at first {task}"] = outcome(lambda: double(ids))
        seen[f"stateless {task}"] = outcome(lambda: double(ids + 1).numpy().tolist())
    seen["closed after a death"] = outcome(dead.close), outcome(dead)
    seen["damaged"] = outcome(lambda: sized.restore(damaged_copy("run/sized")))
    seen["after damaged"] = outcome(lambda: sized(ids))
    sized.restore("run/sized")
    sized(np.zeros(3, "i4"))
    sized.close()
    seen["written back"] = float(count)
    return seen


def main(command, folder):
    subprocess.run([command, "keygen", "key"], check=True, stdout=subprocess.DEVNULL)
    cluster = write_cluster(folder / "cluster.json", 2)
    with Workers(command, cluster, cpus=1, key=folder / "key") as workers:
        return with_workers(cluster, workers)


if __name__ == "__main__":
    run(main)
