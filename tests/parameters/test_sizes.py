"""A symbolic size behaves as the integer that it stands for."""

import operator
import random
from itertools import product

import pytest

from tilewright.ir import shapes
from tilewright.ir.parameters.assumptions import Assumptions, Range, assuming
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import parameter, parse
from tilewright.ir.parameters.sizes import ceiling, expression_of, larger, same, size_of, smaller

A, B = size_of(parameter("a")), size_of(parameter("b"))
POINTS = [{"a": a, "b": b} for a, b in product((0, 1, 2, 5, 12), (1, 3, 5, 8))]
#: Each as it is done to symbols, and to integers.
OPERATIONS = [(each, each) for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
OPERATIONS += [(smaller, min), (larger, max), (lambda x, y: abs(x) - y,) * 2]


def ranges():
    return assuming(Assumptions({"a": Range(0, 12, 5), "b": Range(1, 8, 3)}))


def formula(rng, depth):
    """A function of which side of `OPERATIONS` to use, and of the two parameters."""
    if not depth or rng.random() < 0.15:
        number, choice = rng.randint(-4, 6), rng.randrange(3)
        return lambda side, a, b: (a, b, number)[choice]
    operation, left, right = rng.choice(OPERATIONS), formula(rng, depth - 1), formula(rng, depth - 1)
    return lambda side, a, b: operation[side](left(side, a, b), right(side, a, b))


def cases(count):
    """A size, the assumptions in force, and its value at each point where it has one."""
    rng = random.Random(0)
    for function in (formula(rng, 3) for _ in range(count)):
        values = []
        for point in POINTS:
            try:
                values.append((Evaluator(point), function(1, **point)))
            except ZeroDivisionError:
                continue
        if len(values) == len(POINTS):
            with ranges() as known:
                yield function(0, A, B), known, values


def test_arithmetic_agrees_with_integers_and_assumes_nothing():
    for size, known, values in cases(400):
        low, high = known.bounds(expression := expression_of(size))
        again = expression_of(size_of(parse(expression.text)))
        assert not known.conditions
        for evaluate, value in values:
            assert low <= evaluate(expression) == evaluate(again) == value <= high, size


@pytest.mark.parametrize("question", [bool, int, lambda n: n < 3, lambda n: n >= 0, lambda n: n == 0])
def test_an_answer_is_right_wherever_its_assumptions_hold(question):
    for size, known, values in cases(100):
        answer = question(size)
        assert all(map(known.example, known.conditions))
        for evaluate, value in values:
            assert not all(map(evaluate, known.conditions)) or question(value) == answer, size


def test_equality_is_for_all_values():
    with ranges() as known:
        assert (A + B) * (A - B) == A * A - B**2
        assert (A * B * 6) // (B * 2) == 3 * A
        assert ((A - 1) // 2) // 2 == (A - 1) // 4
        assert A != 5
        assert not known.conditions
        assert same([A + 1], [2 * B])
        assert [holds.text for holds in known.conditions] == ["a == b * 2 - 1"]


def test_an_answer_is_recorded_again_after_a_fresh_start():
    with ranges() as known:
        int(A)
        known.forget()
        int(A)
        assert [holds.text for holds in known.conditions] == ["a == 5"]


def test_a_ceiling_comes_from_the_range():
    with ranges() as known:
        assert (ceiling(A * B), ceiling(7), known.conditions) == (96, 7, {})


@pytest.mark.parametrize("step", [1, 2, 3])
def test_slices_agree_with_python(step):
    for start, stop in product((None, 0, 2, -1, -4, B), (None, 3, -1, -6, B)):
        with ranges() as known:
            count = expression_of(shapes.slice_span(A, start, stop, step)[1])
        assert not known.conditions
        for evaluate in map(Evaluator, POINTS):
            size, *ends = (each if each is None else evaluate(expression_of(each)) for each in (A, start, stop))
            assert evaluate(count) == len(range(size)[slice(*ends, step)])
