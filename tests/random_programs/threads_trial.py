"""Calls from several threads at once, and what must hold however they interleave."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import tensorflow as tf
from op_cases.language import raw

from .copies import ProbedTrial
from .program import Block, Variable
from .scope import Generator, draws, read
from .shard_trial import RUNS, ShardTrial

THREADS, ROUNDS, CALLS_IN_A_ROUND = 4, 3, 4


def tally(w, x, op, repeats):
    """Updates that commute, and whose sums are exact."""

    def iteration(i):
        with tf.control_dependencies([raw(op)(w, tf.reduce_sum(x, 0))]):
            return [i + 1]

    if repeats == 1:
        return iteration(tf.constant(0))
    return tf.while_loop(lambda i: i < repeats, iteration, [tf.constant(0)])


def lossy_sum(w, x):
    """Another call may come between the read and the write, but then on all devices alike."""
    return raw("AssignVariableOp")(w, read(w, x.dtype) + tf.reduce_sum(x, 0))


def random_numbers(x, op):
    """Among so few doubles, none comes twice by chance."""
    return raw(op)(tf.shape(x), dtype=tf.float64, seed=7, seed2=8) + tf.cast(x * 0, tf.float64)


def whole_numbers(s, shape):
    return s.indices(shape, 9, 1, tf.float32)


def add_updates(s):
    x = whole_numbers(s, [s.rng.randint(2, 6), s.rng.randint(1, 4)])
    zeros = np.zeros(x.shape[1][0], np.float32)
    op = s.rng.choice(["AssignAddVariableOp", "AssignSubVariableOp"])
    s.add(tally, s.private_variable(zeros), x, op=op, repeats=s.rng.choice([1, 1, 2]))
    if s.chance(0.7):
        s.add(lossy_sum, s.private_variable(zeros), x)


def add_draw(s):
    x = whole_numbers(s, [s.rng.randint(2, 6), 2])
    op = s.rng.choice(["RandomUniform", "RandomStandardNormal"])
    s.generator.kept.append(s.add(random_numbers, x, op=op))


class ThreadsTrial(ProbedTrial):
    @staticmethod
    def makers(op_tables):
        """Some cases of the tables hold state of their own, on which the original races too."""
        return {m: w for m, w in ShardTrial.makers(op_tables).items() if m.__name__ != "table_case"}

    @staticmethod
    def generate(seed, makers):
        rng = random.Random(f"plan {seed}")
        parts = [add_updates, add_draw][: 1 + (rng.random() < 0.7)]
        program = Generator(seed, makers, RUNS).program(rng.choice([0, 1, 2, 3]), parts)
        trial = ThreadsTrial.of(rng, program)
        rows = {step.operands[0]: next(iter(trial.mesh)) for step in trial._steps(random_numbers)}
        return replace(trial, layouts=trial.layouts | rows, quirks=(*trial.quirks, "threads"))

    def _steps(self, function):
        return [step for step in self.program.steps if step.function is function]

    def _checkpoint_keys(self):
        return []

    def _stateless_results(self):
        stateful = set()
        for step in self.program.steps:
            reads_state = any(isinstance(x, Variable) or x in stateful for x in step.uses())
            if reads_state or draws(Block([], [step], []).walk()):
                stateful.update(step.results)
        return [x for x in self.program.results if x not in stateful]

    def _run(self, call):
        start, feeds = threading.Barrier(THREADS), [self._feeds(run) for run in range(RUNS)]
        names = self._fetches()

        def make_calls(thread):
            start.wait()
            return [call(0, names, feeds[thread % RUNS]) for _ in range(CALLS_IN_A_ROUND)]

        # Threads that come to a first call together would each have its graph optimised.
        got, calls = {}, [call(0, names, feeds[0])]
        with ThreadPoolExecutor(THREADS) as pool:
            for number in range(ROUNDS):
                calls += [y for made in pool.map(make_calls, range(THREADS)) for y in made]
                values, agreement = self._probe(call, f"after round {number}")
                got |= agreement
        results = {name: [made[i] for made in calls] for i, name in enumerate(names)}
        for x in self._stateless_results():
            got |= {f"{x} of call {i}": y for i, y in enumerate(results[f"{x}out:0"])}
        for step in self._steps(tally):
            got[f"The sum in {step.operands[0]}"] = values[step.operands[0]].astype(np.int64)
        for step in self._steps(random_numbers):
            if drawn := results.get(f"{step.results[0]}out:0"):
                got[f"The count of distinct numbers in {step.results[0]}"] = np.unique(drawn).size
                got[f"The sorted numbers of {step.results[0]}"] = np.sort(drawn, None)
        return got
