"""Makes a failing trial smaller for as long as it fails in the same way."""

import re
from dataclasses import replace

from .trial import FAULT


def symptom(message):
    """The words of a message, without its names and numbers."""
    if message.startswith("wrong"):
        return "wrong"
    return " ".join(re.findall(r"(?<!\S)[A-Za-z][a-z]+(?![^\s:,.])", message))


def smaller_programs(program):
    """What a step made becomes an input once the step is gone."""
    for step in reversed(list(program.walk())):
        for inner in [[], *(block.steps for block in step.blocks())]:
            rest = program.replacing(step, inner)
            made = [x for other in rest.steps for x in other.results]
            exposed = [x for x in step.uses() if set(step.results) & set(program.results)]
            yield replace(rest, results=[x for x in made if x in program.results + exposed])
    for dropped in program.results:
        yield replace(program, results=[x for x in program.results if x is not dropped])


def fails_alike(trial, verdict, compiler, excuses):
    found = trial.judge(compiler, excuses)
    return (
        found
        if found.kind == FAULT and symptom(found.message) == symptom(verdict.message)
        else None
    )


def smallest(trial, verdict, compiler, excuses):
    place, failures = 0, 0
    while True:
        candidates = [replace(trial, program=p) for p in smaller_programs(trial.program)]
        candidates += trial.simpler()
        if failures >= len(candidates):
            return trial, verdict
        candidate = candidates[place % len(candidates)]
        if found := fails_alike(candidate, verdict, compiler, excuses):
            trial, verdict, failures = candidate, found, 0
        else:
            place, failures = place + 1, failures + 1


def shrink(trial, verdict, compiler):
    """The smallest trial found, and its verdict. The slow test for rounding comes last."""
    small, found = smallest(trial, verdict, compiler, excuses=False)
    if fails_alike(small, verdict, compiler, excuses=True):
        return small, found
    return smallest(trial, verdict, compiler, excuses=True)
