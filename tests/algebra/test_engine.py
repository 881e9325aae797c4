"""The search, extraction, and how rules are read."""

import math
import random
from functools import reduce
from itertools import product
from operator import add

import pytest

from tilewright.accuracy.operators import ARITIES
from tilewright.egraph.extract import Choice, bottom_up, cost_of, extract, needed
from tilewright.egraph.graph import EGraph
from tilewright.egraph.rules import both_ways, one_way, users_rules
from tilewright.egraph.search import Limits, Stop, saturate
from tilewright.egraph.signs import SIGN_RULES
from tilewright.egraph.syntax import parse, spell
from tilewright.egraph.terms import name
from tilewright.errors import OptionError
from tilewright.graph.algebra.vocabulary import scalar_rules

AMPLE = Limits(10**6, math.inf, 1000)
SUMS = [*one_way("a + b == b + a"), *both_ways("(a + b) + c == a + (b + c)")]
PDL = """
pdl.pattern @doubling : benefit(1) {
  %type = pdl.type
  %x = pdl.operand
  %sum = pdl.operation "arith.addf"(%x, %x : !pdl.value, !pdl.value) -> (%type : !pdl.type)
  pdl.rewrite %sum {
    %value = pdl.attribute = 2.0 : f64
    %constant = pdl.operation "arith.constant" {"value" = %value} -> (%type : !pdl.type)
    %two = pdl.result 0 of %constant
    %product = pdl.operation "arith.mulf"(%two, %x : !pdl.value, !pdl.value) -> (%type : !pdl.type)
    pdl.replace %sum with %product
  }
}
"""


def sum_of(count, limits):
    (graph := EGraph()).add(reduce(add, (name(f"x{n}") for n in range(count))))
    return saturate(graph, SUMS, limits)


def are_equal(rules, *texts):
    graph = EGraph()
    classes = [graph.add(parse(each)) for each in texts]
    places = saturate(graph, rules, Limits(2000, math.inf)).places
    return len({places[each] for each in classes}) == 1


@pytest.mark.parametrize("count", range(2, 9))
def test_a_sum_saturates_to_the_known_count_of_nodes(count):
    found = sum_of(count, AMPLE)
    assert found.stop is Stop.SATURATED and len(found.graph.classes) == 2**count - 1
    assert sum(node.op == "add" for nodes in found.graph.classes for node in nodes) == 3**count - 2 ** (count + 1) + 1


@pytest.mark.parametrize(
    ("limit", "stop"), [({"nodes": 100}, Stop.NODES), ({"seconds": 0}, Stop.TIME), ({"rounds": 2}, Stop.ROUNDS)]
)
def test_a_search_says_which_limit_it_reached(limit, stop):
    found = sum_of(12, AMPLE._replace(**limit))
    assert found.stop is stop and stop.value in str(found) and 23 <= sum(map(len, found.graph.classes)) < 5000


def test_a_rule_waits_for_its_condition():
    rules = [*SIGN_RULES, *one_way("sqrt(a * a) == a if a >= 0")]
    assert are_equal(rules, "sqrt((exp(x) + 1) * (exp(x) + 1))", "exp(x) + 1")
    assert not are_equal(rules, "sqrt((exp(x) - 1) * (exp(x) - 1))", "exp(x) - 1")


def test_numbers_are_folded_exactly():
    assert are_equal(SUMS, "(0.1 + x) + 0.2", "x + 0.3") and not are_equal(SUMS, "(1e30 + x) + 1", "x + 1e30")


def test_a_pattern_of_pdl_is_a_rule():
    rules = users_rules([PDL], ARITIES)
    assert are_equal(rules, "sin(y) + sin(y)", "2 * sin(y)") and not are_equal(rules, "x + y", "2 * x")


@pytest.mark.parametrize("unsound", ["exp(a) / b == 2", "exp(a) / b == 2 if b > 0 and a < 0"])
def test_an_unsound_rule_is_named(unsound):
    rules = users_rules(["a * b == b * a", "a / a == 1", "0 / a == 0", unsound, "a + 0 == a"], ARITIES)
    with pytest.raises(OptionError, match="is unsound") as caught:
        are_equal([*SIGN_RULES, *rules], "exp(-exp(x)) / exp(-exp(x))")
    assert f"`{unsound}`" in str(caught.value)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a + b", "must be an equation"),
        ("a + b == c", "uses c, which its left side lacks"),
        ("a == a + 0", "must have an operator on its left"),
        ("frob(a) == a", "no such operator"),
        ("a ^ 2 == a * a", r"a power is written \*\*"),
        ("a + == 1", "not a Python expression"),
        ("__import__('os') == a", "not arithmetic"),
        ("a + b == a * b", "is unsound: with a = .*, b = .*, its sides are"),
        ("abs(a) == a", "is unsound"),
        ("relu(a) == a", "is unsound"),
        ("exp(a) == 1 + a", "is unsound"),
        ("sin(a) > 0", "is unsound"),
        ("abs(a) == a if a > 1", "has the condition `a > 1`"),
        ("a + b == b + a if size(a) > 1.5", "has the condition"),
        ("exp(a) > 0 if rank(a) == 1", "its conditions must be on signs"),
        ("sum(a * 2, -1) == sum(a, -1) * 2", "a name for its dimension"),
        ("sum(a, d) == a * d", "as a dimension and as a tensor"),
        ("hypot(a @ b, 0) == abs(a @ b)", "mixes what only tensors have"),
        (PDL.replace("pdl.type\n", "pdl.type : f32\n", 1), "asks for one type"),
        (PDL.replace("arith.addf", "tosa.add"), "uses tosa.add"),
        (PDL.replace("pdl.operand", "pdl.operant"), "not valid PDL"),
        (PDL.replace("pdl.replace %sum with %product", "pdl.erase %sum"), "doubling must replace one op"),
    ],
)
def test_a_bad_rule_is_refused(text, words):
    with pytest.raises(OptionError, match=words):
        scalar_rules((text,))


@pytest.mark.parametrize("text", ["-(a - 1 / 3) ** 2.5", "a if a <= b and (not b > 1e-300) else abs(pi @ a)"])
def test_a_term_is_spelled_as_it_was_written(text):
    assert spell(parse(text)) == text


def extracted(choices, roots):
    start = bottom_up(choices, range(len(choices)), (), lambda owner, number, below: below + 1 + 1000 * number)
    return needed(choices, start, roots), extract(choices, roots, start)


def test_a_shared_term_counts_once():
    """Each root alone is better off without it."""
    choices = [[Choice(10, ())], *[[Choice(7, ()), Choice(1, (0,))]] * 2]
    assert extracted(choices, [1, 2])[1] == {0: 0, 1: 1, 2: 1} and extracted(choices, [1])[1] == {1: 0}


def test_a_shared_term_is_given_up_by_all_its_users_at_once():
    choices = [[Choice(10, ())], *[[Choice(1, (0,)), Choice(3, ())]] * 2]
    assert extracted(choices, [1, 2])[1] == {1: 1, 2: 1}


def is_a_program(choices, chosen):
    ways = [[nodes[chosen[n]]] if n in chosen else [] for n, nodes in enumerate(choices)]
    return bottom_up(ways, chosen, (), lambda *_: 0).keys() == chosen.keys()


def test_extraction_is_never_worse_than_the_start_and_mostly_the_best():
    best = 0
    for seed in range(200):
        draws = random.Random(seed)

        def choice(among, draws=draws):
            return Choice(draws.randint(0, 9), tuple(draws.sample(range(among), draws.randint(0, min(among, 2)))))

        choices, roots = [[choice(n), choice(7)] for n in range(7)], [5, 6]
        start, chosen = extracted(choices, roots)
        every = (needed(choices, dict(enumerate(each)), roots) for each in product(range(2), repeat=7))
        least = min(cost_of(choices, each) for each in every if is_a_program(choices, each))
        assert is_a_program(choices, chosen) and least <= cost_of(choices, chosen) <= cost_of(choices, start)
        best += cost_of(choices, chosen) == least
    assert best >= 180
