"""Expressions and evaluators that several threads use at once, and that a fork interrupts."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilewright.ir.parameters import evaluator, expression
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import literal, make, parameter, parse

THREADS = 4


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


def on_each_thread(work):
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_equal_expressions_are_one_object(monkeypatch):
    monkeypatch.setattr(expression.Expression, "verify", lambda _: time.sleep(0))  # others run while one is made
    made = on_each_thread(lambda _: [make("+", parameter("raced"), literal(n)) for n in range(500)])
    assert all(len(set(map(id, alike))) == 1 for alike in zip(*made, strict=True))


def test_each_fold_of_a_shared_evaluator_has_the_whole_limit_of_steps(monkeypatch):
    symbols = {"count": parse("lambda n, total: total if n == 0 else @count(n - 1, total + n)")}
    monkeypatch.setattr(evaluator, "MOST_STEPS", 15_000)  # enough for one of these folds, and not for two
    shared = Evaluator({}, symbols)
    totals = on_each_thread(lambda number: shared(parse(f"@count({300 + number}, {10**6 * number})")))
    assert totals == [10**6 * number + sum(range(301 + number)) for number in range(THREADS)]


def test_formulas_parse_while_finalizers_switch_threads():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0)

    def parse_many(number):
        for count in range(100):
            Garbage()
            assert parse(f"[{number}, {count}, {'min(a * b, 1), ' * 40}]").names() == ["a", "b"]

    on_each_thread(parse_many)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_make_expressions_though_its_parent_was_making_one():
    with expression._interning, ThreadPoolExecutor(1) as pool:
        child = pool.submit(_fork_and_make).result()
    assert os.waitpid(child, 0)[1] == 0


def _fork_and_make():
    if child := os.fork():
        return child
    signal.alarm(10)
    try:
        os._exit(parameter("forked") is not parameter("forked"))
    finally:
        os._exit(1)
