"""Steps from the cases of the op tables, which between them hold every op that has a rule."""

import numpy as np
import tensorflow as tf
from op_batch import garbles_empty
from op_cases import CASES, plain_cases
from op_cases.language import Calc, evaluate, letter_in

from .program import is_fixed

ALL_ONES = dict.fromkeys("abcdefghijklmnopqrstuvwxyz", 1)


def solve(tensor, shape):
    """The letters that give the tensor this shape; None if there are none."""
    dims, letters = tensor.dims.split(), {}
    if len(dims) != len(shape):
        return None
    for text, size in zip(dims, shape, strict=True):
        letter = letter_in(text) or "_"
        offset, at_one = (evaluate(text, {letter: n}) for n in (0, 1))
        found = tuple(max(n - offset, 0) // max(at_one - offset, 1) for n in size)
        found = found if letter == "_" else letters.setdefault(letter, found)
        if tuple(evaluate(text, {letter: n}) for n in found) != size:
            return None
    return letters


def dtype_of(tensor):
    sizes = dict.fromkeys(ALL_ONES, 4)
    drawn = tensor.draw(np.random.default_rng(0), tensor.shape(sizes), sizes)
    return tf.as_dtype(np.asarray(drawn).dtype)


def anchor(s, case):
    """An operand for which the scope has a value, that value, and the sizes that follow."""
    for i, tensor in s.rng.sample(list(case.tensors.items()), len(case.tensors)):
        dtype = dtype_of(tensor)
        if tensor.is_variable or dtype.is_integer:
            continue  # Integers may be indices.
        for value in s.values[:-6:-1]:
            letters = solve(tensor, value.shape) if value.dtype == dtype else None
            if letters is not None:
                return {i: value}, letters
    return {}, {}


def new_operand(s, tensor, runs):
    def draw(shape, run):
        return np.asarray(tensor.draw(s.generator.numbers, shape, runs[run]))

    shape = list(zip(*(tensor.shape(sizes) for sizes in runs), strict=True))
    if not tensor.is_variable:
        return s.source(shape, dtype_of(tensor), draw)
    if not s.may_write or not all(map(is_fixed, shape)):
        raise ValueError("no variable fits")
    return s.variable(draw(tensor.shape(runs[0]), 0))


def calculate(*sizes, calc, letters):
    return tf.cast(evaluate(calc.text, dict(zip(letters, sizes, strict=True))), calc.dtype)


def add_case(s, case):
    given, sizes = anchor(s, case) if s.chance(0.85) else ({}, {})
    sizes = {letter: sizes.get(letter) or s.size() for letter in case.letters}
    if garbles_empty(case.ops) and any(0 in size for size in sizes.values()):
        raise ValueError("TensorFlow's own results are wrong")
    runs = [{k: size[run] for k, size in sizes.items()} for run in range(s.generator.runs)]
    operands = list(case.operands)
    for i, operand in enumerate(operands):
        if i in case.tensors:
            operands[i] = given.get(i) or new_operand(s, operand, runs)
        elif isinstance(operand, Calc):
            letters = [letter for letter in sizes if letter in operand.text]
            numbers = [s.number(sizes[letter]) for letter in letters]
            operands[i] = s.add(calculate, *numbers, calc=operand, letters=letters)

    def build(*tensors):
        return case.build(*tensors)

    build.__name__ = "+".join(case.ops)
    s.add(build, *operands)


def makers(tables):
    """`tables` is what `graphshard ops --json` prints."""
    plain = plain_cases(tables, {op for case in CASES for op in case.ops})

    def table_case(s):
        add_case(s, s.rng.choice(CASES))

    def plain_case(s):
        add_case(s, s.rng.choice(plain))

    return {table_case: 16, plain_case: 3}
