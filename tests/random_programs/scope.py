"""Grows a program. Each step runs eagerly as it is added, and stays only if TensorFlow takes it."""

import itertools
import random
import re
from contextlib import suppress

import numpy as np
import tensorflow as tf

from .program import Block, Evaluation, Samples, Step, Value, Variable, is_fixed

MOST_ELEMENTS, MOST_DIMENSIONS, LARGEST_NUMBER = 1500, 5, 1e4
TRIES_FOR_A_PART = 20
# What TensorFlow raises, at one layer or another, for operands that an op does not take.
REFUSALS = (tf.errors.OpError, ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)
REFUSALS += (AttributeError,)  # From gradients that work only in a graph.
RARE_TYPES = [tf.float64, tf.float16, tf.bfloat16, tf.int32, tf.int64, tf.uint8, tf.bool]
RARE_TYPES += [tf.complex64, tf.string, tf.int32, tf.int64]
# The makers that some programs are mostly of.
NESTED_WRITES = {"assign", "assign_part", "read_variable", "branch", "while_loop", "function_call"}
# The names of the steps that move a seeded stream on.
DRAWS = re.compile("^(Random|TruncatedNormal|Multinomial|random_)|Sampler")


def draws(steps):
    return any(DRAWS.search(step.function.__name__) for step in steps)


def is_float(x):
    return x.dtype.is_floating


def is_number(x):
    return x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_complex


def anything(x):
    return True


class Generator:
    """What all scopes of one program share. `makers` maps functions of a scope to weights."""

    def __init__(self, seed, makers, runs, are_replicas=False, first_name=0):
        self.rng = rng = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.runs, self.variables, self._count = runs, [], itertools.count(first_name)
        self.kept = []  # Values that the program must return.
        self.are_replicas = are_replicas  # The runs are a TPU's replicas, and not calls.
        # Each program has its favourites, so that rare combinations come up.
        self.makers = {m: w * rng.choice([0.1, 1, 1, 4]) for m, w in makers.items()}
        if rng.random() < 0.15:
            self.makers = {
                m: w * (8 if m.__name__ in NESTED_WRITES else 1) for m, w in makers.items()
            }
        self.vagueness = rng.choice([0, 0, 0, 0.2, 1]) if not are_replicas else 0
        self.dtype = rng.choice([tf.float32] * 12 + [tf.float64, tf.float64, tf.float16, tf.int32])
        self.has_infinities = rng.random() < 0.03
        choices = [1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 8, 9] + [0] * (rng.random() < 0.3)
        self.sizes = [(rng.choice(choices),) * runs for _ in range(4)]
        for i in range(rng.choice([0, 1, 1, 2]) if not are_replicas else 0):
            later = [rng.choice([0, 1, 1, 2, 3, 4, 5, 7]) for _ in range(runs - 1)]
            self.sizes[i] = (self.sizes[i][0], *later)

    def name(self, prefix):
        return f"{prefix}{next(self._count)}_"

    def draw(self, shape, dtype):
        """Few distinct numbers, so that there are ties and sums are exact."""
        steps = self.numbers.integers(-8, 9, shape)
        if dtype == tf.string:
            return np.array([b"", b"a", b"bc", b"d e"], object)[steps % 4]
        if dtype.is_complex:
            steps = steps + 1j * self.numbers.integers(-4, 5, shape)
        values = steps / 4 if dtype.is_floating or dtype.is_complex else steps
        if self.has_infinities and dtype.is_floating:
            special = self.numbers.choice([np.inf, -np.inf, np.nan], shape)
            values = np.where(self.numbers.random(shape) < 0.05, special, values)
        return np.asarray(values > 0 if dtype.is_bool else values).astype(dtype.as_numpy_dtype)

    def program(self, count, parts=(), may_draw=True):
        """So many random steps, and between them a step of each maker in `parts`."""
        scope = Scope(self)
        scope.may_draw = may_draw
        for part in parts:
            before = self.rng.randint(0, count)
            scope.grow(before)
            count -= before
            any(scope.attempt(part) for _ in range(TRIES_FOR_A_PART))
        scope.grow(count)
        made = [x for step in scope.steps for x in step.results]
        used = {x for step in scope.steps for x in step.uses()}
        results = [x for x in made if x not in used or scope.chance(0.1)]
        # Then some steps are there only for their effects.
        if self.variables and scope.chance(0.3):
            results = [x for x in results if scope.chance(0.4)]
        return Block([], scope.steps, [x for x in made if x in results or x in self.kept])


class Scope:
    """The steps of one block so far, and the values that the next may use."""

    def __init__(self, generator, outer=None, may_write=True):
        self.generator, self.rng, self.steps = generator, generator.rng, []
        self.values = list(outer.values) if outer else []
        self.depth = outer.depth + 1 if outer else 0
        self.may_write = may_write and (outer is None or outer.may_write)
        self.may_draw = outer is None or outer.may_draw

    def chance(self, probability):
        return self.rng.random() < probability

    def attempt(self, maker):
        """Whether TensorFlow took the maker's steps. If not, none of them stays."""
        steps, values = len(self.steps), len(self.values)
        try:
            maker(self)
        except REFUSALS:
            del self.steps[steps:], self.values[values:]
            return False
        return True

    def grow(self, count):
        makers, weights = zip(*self.generator.makers.items(), strict=True)
        for _ in range(4 * count):
            count -= self.attempt(self.rng.choices(makers, weights)[0])
            if count == 0:
                return

    def add(self, function, *operands, **attrs):
        """Adds a step, and returns its first result."""
        step = Step(function, list(operands), attrs)
        if not self.may_draw and draws([step]):
            raise ValueError("this block has no seeded streams")
        runs = [Evaluation(Samples(run)).apply(step) for run in range(self.generator.runs)]
        step.results = [Value(self.generator.name("t"), list(x)) for x in zip(*runs, strict=True)]
        self.values += [x for x in step.results if self._can_go_on_with(x)]
        self.steps.append(step)
        return step.results[0] if step.results else None

    def _can_go_on_with(self, value):
        arrays = [np.asarray(x.numpy()) for x in value.samples]
        if value.rank > MOST_DIMENSIONS or any(x.size > MOST_ELEMENTS for x in arrays):
            raise ValueError("too large")
        if not (value.dtype.is_floating or value.dtype.is_complex):
            return True
        sizes = np.abs(np.concatenate([x.ravel() for x in arrays]).astype(np.complex128))
        is_finite = np.isfinite(sizes)
        if (sizes[is_finite] > LARGEST_NUMBER).any():
            raise ValueError("numbers too large")
        return self.generator.has_infinities or is_finite.all()

    def require_finite_inputs(self):
        if self.generator.has_infinities:
            raise ValueError("what the op makes of NaNs and infinities hangs on its order of work")

    def parameter(self, samples):
        self.values.append(Value(self.generator.name("p"), list(samples)))
        return self.values[-1]

    def size(self):
        return self.rng.choice(self.generator.sizes)

    def fixed(self, size):
        return (size,) * self.generator.runs if isinstance(size, int) else size

    def source(self, shape, dtype, draw=None):
        """A new input or constant. `draw(shape, run)` gives its elements."""
        generator, shape = self.generator, [self.fixed(size) for size in shape]
        is_constant = draw is None and all(map(is_fixed, shape)) and self.chance(0.12)
        draw = draw or (lambda sizes, _: generator.draw(sizes, dtype))
        arrays = [draw([size[run] for size in shape], run) for run in range(generator.runs)]
        # Replicas that exchange values must agree on their conditions.
        is_shared = is_constant or (generator.are_replicas and not shape and self.chance(0.7))
        samples = [tf.constant(arrays[0] if is_shared else x, dtype) for x in arrays]
        value = Value(generator.name("x"), samples, is_constant)
        value.stated = [None if self.chance(generator.vagueness) else n for n in value.stated]
        if self.chance(generator.vagueness / 20):
            value.stated = None
        return value

    def variable(self, initial):
        generator = self.generator
        generator.variables.append(Variable(generator.name("w"), initial, generator.runs))
        return generator.variables[-1]

    def private_variable(self, initial):
        """One that no other step will pick."""
        return Variable(self.generator.name("w"), initial, self.generator.runs)

    def new(self, shape, dtype=None):
        self.values.append(self.source(shape, dtype or self.generator.dtype))
        return self.values[-1]

    def recent(self, fits):
        """Mostly the latest value that fits, so that steps form chains."""
        found = [x for x in self.values if fits(x)]
        return found[-1 - int(self.rng.expovariate(1.2)) % len(found)] if found else None

    def pick(self, kind=anything, least=0, most=MOST_DIMENSIONS):
        """A value of this kind, with a rank in this range."""
        found = self.recent(lambda x: kind(x) and least <= x.rank <= most)
        if found and (found.rank > 0 or self.chance(0.4)) and self.chance(0.93):
            return found
        rank = min(max(self.rng.choice([1, 2, 2, 2, 3, 3, 4]), least), most)
        shape = [self.size() for _ in range(rank)]
        if shape and self.chance(0.5):
            shape[0] = self.generator.sizes[0]
        dtype = self.rng.choice(RARE_TYPES) if self.chance(0.15) else self.generator.dtype
        return self.new(shape, dtype if kind(tf.TensorSpec([], dtype)) else tf.float32)

    def like(self, shape, dtype):
        """A value of this shape and type."""
        shape = [self.fixed(size) for size in shape]
        found = [x for x in self.values if x.shape == shape and x.dtype == dtype]
        if found and self.chance(0.6):
            return self.rng.choice(found)
        if dtype.is_floating and all(map(is_fixed, shape)) and self.chance(0.25):
            weight = self.variable(self.generator.draw([size[0] for size in shape], dtype))
            return self.add(read, weight, dtype=dtype)
        return self.new(shape, dtype)

    def indices(self, shape, bound, least=0, dtype=None):
        """Integers from `least` up to a size."""

        def draw(sizes, run):
            return self.generator.numbers.integers(least, self.fixed(bound)[run], sizes)

        return self.source(shape, dtype or self.rng.choice([tf.int32, tf.int64]), draw)

    def number(self, size):
        """A size as an operand: a constant, or what a tensor's shape or an input gives."""
        size = self.fixed(size)
        if is_fixed(size) and self.chance(0.85):
            return size[0]
        holders = [x for x in self.values if size in x.shape]
        if holders and self.chance(0.9):
            holder = self.rng.choice(holders)
            return self.add(size_of, holder, dimension=holder.shape.index(size))
        for a, b in itertools.combinations_with_replacement(self._sizes_held(), 2):
            if product([a, b]) == size:
                return self.add(tf.multiply, self.number(a), self.number(b))
        return self.source([], tf.int32, lambda _, run: size[run])

    def _sizes_held(self):
        return sorted({size for x in self.values[-6:] for size in x.shape if set(size) != {1}})

    def numbers(self, shape):
        if not shape:
            return np.zeros(0, np.int32)
        with suppress(StopIteration):
            if self.chance(0.4):
                return self.add(tf.shape, next(x for x in self.values if x.shape == shape))
        return [self.number(size) for size in shape]

    def axis(self, rank):
        return self.rng.randrange(-rank, rank)


def product(sizes):
    return tuple(int(np.prod(numbers)) for numbers in zip(*sizes, strict=True))


def size_of(x, dimension):
    return tf.shape(x)[dimension]


def read(handle, dtype):
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
