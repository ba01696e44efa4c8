"""Fuzzes the parsers under ASan and UBSan. Each target's corpus grows in build/fuzz/TARGET."""

import argparse
import hashlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz import seeds

FUZZER = seeds.ROOT / "build/sanitized/graphshard_fuzz"
WORK = seeds.ROOT / "build/fuzz"
LONGEST_INPUTS = {"wire": 8_000, "text": 2_000, "meshes": 1_000, "layouts": 600, "ops": 300}


def seeded_corpus(target):
    folder = WORK / target
    if not folder.exists():
        inputs = [x.encode() if isinstance(x, str) else x for x in getattr(seeds, target)()]
        folder.mkdir(parents=True)
        for seed in inputs:
            if len(seed) <= LONGEST_INPUTS[target]:
                (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    return folder


def cpu_seconds(process):
    times = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    return sum(map(int, times)) / os.sysconf("SC_CLK_TCK")


def fuzz(corpus, seconds, seed):
    """Returns whether it found no fault. libFuzzer's own limit counts wall time."""
    target = corpus.name
    flags = {
        "seed": seed,
        "max_len": LONGEST_INPUTS[target],
        "timeout": 60,
        "malloc_limit_mb": 512,
        "entropic": 0,  # With this much code, its bookkeeping takes half the time.
        "print_final_stats": 1,
        "artifact_prefix": f"{corpus}-",
    }
    command = [FUZZER, corpus, *(f"-{name}={value}" for name, value in flags.items())]
    environment = os.environ | {"GRAPHSHARD_FUZZ": target, "UBSAN_OPTIONS": "print_stacktrace=1"}
    log = WORK / f"{target}.log"
    with (
        log.open("w") as file,
        subprocess.Popen(command, stderr=file, env=environment) as process,
    ):
        used = 0.0
        while process.poll() is None:
            if (used := cpu_seconds(process)) >= seconds:
                process.send_signal(signal.SIGUSR1)  # It ends after the input that it is on.
            time.sleep(0.2)
    output = log.read_text(errors="replace")
    runs = re.findall(r"number_of_executed_units: (\d+)", output) or [0]
    edges = re.findall(r" cov: (\d+)", output) or [0]
    print(f"{target}: {int(runs[-1]):,} inputs, {int(edges[-1]):,} edges, {used:.0f} CPU seconds")
    if process.returncode != 0:
        print(re.split(r"(?m)^#\d+\t.*\n", output)[-1])
        print(f"To repeat it: GRAPHSHARD_FUZZ={target} {FUZZER} FILE")
    return process.returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(LONGEST_INPUTS)}; default: all")
    parser.add_argument("--seconds", type=float, default=60, help="of CPU time, for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the mutations; default: random")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - LONGEST_INPUTS.keys():
        parser.error(f"there is no target {min(unknown)}")
    corpora = [seeded_corpus(target) for target in arguments.targets or LONGEST_INPUTS]
    with ThreadPoolExecutor(2) as pool:
        passed = list(pool.map(lambda c: fuzz(c, arguments.seconds, arguments.seed), corpora))
    sys.exit(not all(passed))


main()
