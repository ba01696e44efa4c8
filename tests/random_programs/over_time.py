"""Draws micro-batches, recomputation and stages for a trial that has its program and its plan."""

import math
import random
from dataclasses import replace

from .network import network
from .program import Block, Variable
from .scope import TRIES_FOR_A_PART, Generator, Scope
from .shard_trial import MOST_DEVICES, RUNS, ShardTrial, random_flags, random_plan, random_spec

# The share of the trials that get some of the flags, by the value of --over-time.
SHARES = {"never": 0, "sometimes": 0.5, "always": 1}
PRODUCTS = ("matmul", "einsum", "tensordot", "conv")


def with_network(program, seed, makers):
    """The program, and after it a network, which may take what the program has made."""
    generator = Generator(seed, makers, RUNS, first_name=1000)
    later = generator.rng.choice([0, 1, 2, 3, 5, 8, 12])
    rows = generator.rng.choice([1, 3, 4, 6, 7, 8, 12, 16])
    generator.sizes[0] = (rows, later if generator.rng.random() < 0.3 else rows)
    scope = Scope(generator)
    scope.values = list(program.results)
    any(scope.attempt(network) for _ in range(TRIES_FOR_A_PART))
    used = {x for step in scope.steps for x in step.uses()}
    results = [x for step in scope.steps for x in step.results if x not in used]
    return Block([], program.steps + scope.steps, program.results + results)


def layers_in(program):
    """About: the compiler counts what is left once it has simplified the program."""
    names = (step.function.__name__.lower() for step in program.walk())
    products = sum(any(word in name for word in PRODUCTS) for name in names)
    return max(products, sum(isinstance(x, Variable) for x in program.sources()))


def grown(trial, rng, seed, makers):
    program = with_network(trial.program, seed, makers)
    known = {*trial.program.sources(), *trial.program.made()}
    share, axes = rng.choice([0, 0.1, 0.4]), list(trial.mesh)
    new = [x for x in program.sources() if x not in known and x.rank and rng.random() < share]
    layouts = trial.layouts | {x: random_spec(rng, axes, x.rank) for x in new}
    flags = trial.flags or tuple(random_flags(rng, program))
    quirks = tuple(quirk for quirk in trial.quirks if quirk != "references")
    return replace(trial, program=program, layouts=layouts, flags=flags, quirks=quirks)


def over_time(trial, seed, makers, share):
    """It draws from a stream of its own, so the seed's program and plan are still there."""
    rng = random.Random(f"time {seed}")
    if rng.random() >= share:
        return trial
    if type(trial) is ShardTrial and rng.random() < 0.5:
        trial = grown(trial, rng, rng.getrandbits(32), makers)
    if rng.random() < 0.15:
        trial = replace(trial, mesh=dict.fromkeys(trial.mesh, 1))
    most = min(layers_in(trial.program), MOST_DEVICES // math.prod(trial.mesh.values()))
    if rng.random() < (0.6 if most > 1 else 0.03):
        count = rng.choice([n for n in (2, 2, 2, 3, 3, 4) if n <= max(most, 2)])
        trial = replace(trial, stages=(rng.randint(0, len(trial.mesh)), count))
    flags = ["--recompute"] * (rng.random() < 0.45)
    if rng.random() < 0.75 or not (flags or trial.stages):
        flags.append(f"--micro-batches={rng.choice([2, 2, 2, 3, 3, 4, 5, 8, 17])}")
    return replace(trial, flags=(*trial.flags, *flags))


class NetworkTrial(ShardTrial):
    """A network alone."""

    @staticmethod
    def generate(seed, makers):
        program = with_network(Block([], [], []), seed, makers)
        return NetworkTrial(*random_plan(random.Random(f"plan {seed}"), program))
