"""Two JAX processes train over gloo. Each feeds its own rows, and saves its own slices."""

import json
import os
import subprocess
import sys

from cluster_runs import outcome, run

COORDINATOR = "127.0.0.1:7654"


def train(number):
    sys.modules["tensorflow"] = None
    import jax
    import numpy as np

    import graphshard

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(COORDINATOR, 2, number, cluster_detection_method="deactivate")
    model, own = graphshard.load("out"), np.split(np.load("ids.npy"), 2)[number]
    by_rows = jax.NamedSharding(model.mesh, jax.P("data"))

    def step(rows):
        return float(model(ids=jax.make_array_from_process_local_data(by_rows, rows))["y0"])

    losses = [step(own)]
    model.save_checkpoint("run/first")
    # Only the second process has the bad row.
    seen = {"error": outcome(lambda: step(own + 100 * number))}
    model.restore("run/first")
    losses += [step(own), step(own)]
    model.save_checkpoint("run/last")
    print(json.dumps(seen | {"losses": losses}))


def main(command, folder):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    code = "import sys; from cluster_runs.jax_processes import train; train(int(sys.argv[1]))"
    processes = [
        subprocess.Popen([sys.executable, "-c", code, n], stdout=subprocess.PIPE, env=environment)
        for n in "01"
    ]
    return [json.loads(each.communicate()[0].splitlines()[-1]) for each in processes]


if __name__ == "__main__":
    run(main)
