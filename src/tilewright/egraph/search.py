"""Saturation: applies rules to an e-graph until they add nothing, or a limit is reached."""

import operator
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, Protocol

from tilewright.egraph import egglog
from tilewright.egraph.graph import EGraph
from tilewright.egraph.numbers import fold
from tilewright.egraph.rules import Rule
from tilewright.errors import OptionError

#: A rule that matches more often than this in a round sits out the next ones, so that it cannot starve the others.
_MOST_MATCHES, _ROUNDS_OUT = 400, 2


class Limits(NamedTuple):
    #: Beyond those that it starts with.
    nodes: int
    seconds: float
    rounds: int = 30


class Stop(Enum):
    SATURATED = "the rules had nothing to add"
    NODES = "it reached the limit on nodes"
    TIME = "it reached the limit on time"
    ROUNDS = "it reached the limit on rounds"
    CLASH = "two different numbers became equal, so its last round was undone"


class Typing(Protocol):
    """For terms that have types, each of which is named by a word."""

    #: Of the classes that the search starts with.
    types: dict[int, str]

    def type_of(self, op: str, args: Sequence[str]) -> str | None: ...

    def is_free(self, word: str) -> bool:
        """Whether all that has the type costs nothing."""

    def admits(self, rule: Rule, args: Sequence[str]) -> bool:
        """Given the types of its names, in the order in which its left side has them."""


class Saturation(NamedTuple):
    graph: EGraph
    #: For each class that it started with, its class in `graph`.
    places: list[int]
    stop: Stop
    rounds: int

    def __str__(self) -> str:
        nodes = sum(map(len, self.graph.classes))
        return f"the search stopped after {self.rounds} rounds with {nodes:,} nodes: {self.stop.value}"


class _Clash(Exception):
    def __init__(self, numbers: Sequence[str]) -> None:
        self.numbers, self.rounds = sorted(map(Fraction, numbers)), 0


def _oracle(rules: Sequence[Rule], typing: Typing | None) -> egglog.Oracle:
    def answer(topic: str, subject: str, words: Sequence[str]) -> str | None:
        if topic == egglog.CLASH:
            raise _Clash(words)
        if topic == egglog.VALUE:
            return None if (value := fold(subject, *map(Fraction, words))) is None else str(value)
        if topic == egglog.SIGN:
            return "yes" if getattr(operator, subject)(Fraction(words[0]), 0) else None
        assert typing is not None
        if topic == egglog.TYPE:
            return typing.type_of(subject, words)
        is_so = typing.is_free(words[0]) if topic == egglog.FREE else typing.admits(rules[int(subject)], words)
        return "yes" if is_so else None

    return answer


@lru_cache(maxsize=4)
def _engine(rules: tuple[Rule, ...], is_typed: bool) -> egglog.Engine:
    return egglog.Engine(rules, is_typed=is_typed)


def _round(engine: egglog.Engine, due: Sequence[int], is_over: Callable[[], object]) -> tuple[dict[int, int], bool]:
    """Gives each rule's matches, and whether anything was added."""
    matches, has_grown = {}, False
    for position in due:
        matches[position], added = engine.apply(position)
        has_grown |= added
        if added and is_over():
            break
    return matches, engine.settle() or has_grown


def _search(graph: EGraph, rules: Sequence[Rule], limits: Limits, typing: Typing | None, used: int) -> Saturation:
    """Only the first rules are ``used``."""
    engine = _engine(tuple(rules), typing is not None)
    rounds, back_at, offences = 0, [0] * used, [0] * used
    with engine.holding(graph, typing.types if typing else {}, _oracle(rules, typing)):
        deadline, most = time.monotonic() + limits.seconds, engine.size() + limits.nodes
        allowed = _MOST_MATCHES + len(graph.classes)

        def reached() -> Stop | None:
            return Stop.NODES if engine.size() >= most else Stop.TIME if time.monotonic() > deadline else None

        try:
            engine.settle()
            while not (stop := reached() or (Stop.ROUNDS if rounds == limits.rounds else None)):
                due = [position for position in range(used) if back_at[position] <= rounds]
                rounds += 1
                matches, has_grown = _round(engine, due, reached)
                if not has_grown and len(due) == used:
                    stop = Stop.SATURATED
                    break
                for position in (each for each in matches if matches[each] > allowed << offences[each]):
                    back_at[position] = rounds + (_ROUNDS_OUT << offences[position])
                    offences[position] += 1
                back_at = back_at if has_grown else [0] * used
        except _Clash as clash:
            clash.rounds = rounds
            raise
        return Saturation(*engine.contents(most), stop, rounds)


def saturate(graph: EGraph, rules: Sequence[Rule], limits: Limits, typing: Typing | None = None) -> Saturation:
    """Users' rules come last. Ours can only clash on terms that are nowhere defined together, as in two branches."""
    egglog.require_own_process()

    def clashes(used: int) -> bool:
        try:
            return not _search(graph, rules, limits, typing, used)
        except _Clash:
            return True

    try:
        return _search(graph, rules, limits, typing, len(rules))
    except _Clash as clash:
        ours = sum(not each.is_users for each in rules)
        if ours < len(rules) and not clashes(ours):
            rule, (a, b) = rules[bisect_left(range(len(rules)), True, ours + 1, key=clashes) - 1], clash.numbers
            raise OptionError(f"the rule `{rule.text}` is unsound: it makes {a} equal to {b}") from None
        if not clash.rounds:
            return Saturation(graph, list(range(len(graph.classes))), Stop.CLASH, 0)
        return saturate(graph, rules, limits._replace(rounds=clash.rounds - 1), typing)._replace(stop=Stop.CLASH)
