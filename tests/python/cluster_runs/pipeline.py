"""Trains in stages that are on different workers, and saves from there."""

import subprocess

from cluster_runs import run
from examples.local_cluster import Workers, write_cluster


def main(command, folder):
    import tensorflow as tf

    from examples import transformer

    v1, sizes = tf.compat.v1, transformer.Sizes(layers=2, width=16, vocabulary=32, batch=10)
    transformer.export(sizes, folder / "whole")
    cluster = write_cluster(folder / "cluster.json", 2)
    flags = [
        "--mesh",
        "stage=2,data=2",
        "--pipeline",
        "stage",
        "--micro-batches",
        "3",
        "--shard-update",
    ]
    arguments = [folder / "whole", "-o", folder / "staged", "--cluster", cluster, *flags]
    subprocess.run([command, "shard", *arguments], check=True, stdout=subprocess.DEVNULL)

    def train(name, target):
        session = v1.Session(target, tf.Graph())
        with session.graph.as_default():
            meta = v1.saved_model.load(session, ["serve"], str(folder / name))
        signature, saver = meta.signature_def["serving_default"], meta.saver_def
        losses = []
        for number in range(3):
            batch = transformer.batch(sizes, number)
            feeds = {info.name: batch[key] for key, info in signature.inputs.items()}
            losses.append(float(session.run(signature.outputs["loss"].name, feeds)))
        session.run(saver.save_tensor_name, {saver.filename_tensor_name: f"{folder / name}_saved"})
        return losses

    with Workers(command, cluster, cpus=2) as workers:
        workers.wait_until_serving()
        return {"whole": train("whole", ""), "staged": train("staged", workers.target)}


if __name__ == "__main__":
    run(main)
