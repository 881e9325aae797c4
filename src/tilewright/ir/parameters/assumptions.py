"""What is known of a program's parameters while its TTIR is built, and what has been taken for granted on the way."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import NUMBER, PARAMETER, Expression, literal, make, parameter
from tilewright.ir.parameters.operators import OPERATORS

LARGEST_DIMENSION = 2**31 - 1  # TTIR's attributes hold sizes in 32 bits
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_ANYTHING = -math.inf, math.inf


class Range(NamedTuple):
    least: int
    most: int
    example: int

    def __str__(self) -> str:
        return f"at least {self.least:,}" if self.most == LARGEST_DIMENSION else f"from {self.least:,} to {self.most:,}"


def _linear(expression: Expression, k: Fraction) -> dict[Any, Fraction]:
    """``k`` times the expression, as each term's coefficient. The term ``(a, b)`` is ``a / b - a // b``."""
    kind, operands, _ = expression.data
    by = operands[-1].data.held if operands and operands[-1].data.kind == NUMBER else None
    if kind in ("+", "-"):
        total = _linear(operands[0], k)
        for term, factor in _linear(operands[1], k if kind == "+" else -k).items():
            total[term] = total.get(term, 0) + factor
        return total
    if kind == "*" and by is not None:
        return _linear(operands[0], k * by)
    if kind == "//" and by is not None and by > 0:
        return _linear(operands[0], k / by) | {(operands[0], by): -k}
    return {expression: k}


class Assumptions:
    """The ranges answer a question if they can. If not, the example does, and its answer becomes a condition.

    The conditions are those of one module, so each compile needs its own. Any thread may read them once it has ended.
    """

    def __init__(self, ranges: Mapping[str, Range], symbols: Mapping[str, Expression] | None = None) -> None:
        self.ranges, self.symbols = dict(ranges), symbols or {}
        #: Takes the symbols and lambdas out of an expression.
        self.fold = Evaluator({}, self.symbols).fold
        self.example = Evaluator({name: each.example for name, each in ranges.items()})
        #: The TTIR is right for the sizes that meet these. Others need it built again.
        self.conditions: dict[Expression, None] = {}
        #: The model itself is right only for the sizes that meet these, each for a reason.
        self.requirements: dict[Expression, str] = {}
        self._decided: dict[Expression, bool] = {}
        #: Whether a test for 0 asks about a size's formula, as in the algebra of indices, rather than about its value.
        self.is_formal = self.has_equations = False

    def make_formal(self) -> "Assumptions":
        """For the stages whose code takes its sizes at run time. That code is for parameters that are not 0."""
        for name in self.ranges:
            self.decide(make("!=", parameter(name), literal(0)))
        self.is_formal = True
        self.has_equations = any(each.data.kind == "==" for each in (*self.conditions, *self.requirements))
        return self

    def bounds(self, expression: Expression) -> tuple[float, float]:
        """Terms cancel, even through a quotient: ``n - n // 2`` is known not to be negative."""
        low = high = Fraction(0)
        plain = self._interval(expression)
        for term, k in _linear(expression, Fraction(1)).items():
            ends = (0, 1 - Fraction(1, term[1])) if isinstance(term, tuple) else self._interval(term)
            if any(end in _ANYTHING for end in ends):
                return plain
            low, high = low + min(k * end for end in ends), high + max(k * end for end in ends)
        return max(math.ceil(low), plain[0]), min(math.floor(high), plain[1])

    def _interval(self, expression: Expression) -> tuple[Any, Any]:
        low, high = self._interval_of_form(expression)
        is_positive = low == 0 and any(make(kind, expression, literal(0)) in self.conditions for kind in ("!=", ">"))
        return low + is_positive, high

    def _interval_of_form(self, expression: Expression) -> tuple[Any, Any]:
        kind, operands, held = expression.data
        if kind == NUMBER:
            return held, held
        if kind == PARAMETER and held in self.ranges:
            return self.ranges[held][:2]
        if kind in _OPPOSITES:
            return 0, 1
        ends = list(map(self._interval, operands))
        monotone = kind in ("+", "-", "*", "min", "max") or (kind == "//" and ends[1][0] > 0)
        if not monotone or _ANYTHING in ends:
            return _ANYTHING
        corners = [OPERATORS[kind].fold(*corner) for corner in product(*ends)]
        return min(corners), max(corners)

    def is_certain(self, comparison: Expression) -> bool:
        """Whether it has one answer throughout the ranges."""
        kind, operands, _ = comparison.data
        if kind not in _OPPOSITES:
            return not comparison.names()
        low, high = self.bounds(make("-", *operands))
        return len({OPERATORS[kind].fold(each, 0) for each in (low, high, min(max(low, 0), high))}) == 1

    def decide(self, comparison: Expression) -> bool:
        if self.is_formal and comparison.data.kind == "!=":
            equations = (make("==", *comparison.data.operands[::order]) for order in (1, -1))
            return not any(each in self.conditions or each in self.requirements for each in equations)
        if (holds := self._decided.get(comparison)) is None:
            holds = bool(self.example(comparison))
            self.assume(comparison if holds else make(_OPPOSITES[comparison.data.kind], *comparison.data.operands))
            self._decided[comparison] = holds  # last, so that no thread gets the answer before its condition is noted
        return holds

    def settle(self, expression: Expression) -> int:
        self.decide(make("==", expression, literal(value := int(self.example(expression)))))
        return value

    def assume(self, holds: Expression) -> None:
        if not self.is_certain(holds):
            self.conditions[holds] = None

    def forget(self) -> None:
        """Drops the conditions, before the module is built again."""
        self.conditions.clear()
        self._decided.clear()

    def require(self, holds: Expression, because: str) -> None:
        if not (self.is_certain(holds) and self.example(holds)):
            self.requirements.setdefault(holds, because)


_in_force: ContextVar[Assumptions | None] = ContextVar("assumptions", default=None)


def in_force() -> Assumptions:
    if (found := _in_force.get()) is None:
        raise ValueError("has a dynamic size, and this needs a fixed one")
    return found


def if_any() -> Assumptions | None:
    """Those in force, unless the program has no parameters."""
    found = _in_force.get()
    return found if found and found.ranges else None


@contextmanager
def assuming(assumptions: Assumptions) -> Iterator[Assumptions]:
    token = _in_force.set(assumptions)
    try:
        yield assumptions
    finally:
        _in_force.reset(token)
