"""The one evaluator. It substitutes parameters, applies lambdas and folds operators, as far as what is known allows.

An argument is evaluated only where it is used, and a branch only if it is taken. So within a lambda, or a branch that
is still undecided, nothing is *sure* to be evaluated: there a symbol stays as it is, and so does a division by zero.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from tilewright.ir.parameters.checker import Checker
from tilewright.ir.parameters.expression import (
    APPLY,
    IF,
    LAMBDA,
    NUMBER,
    PARAMETER,
    SYMBOL,
    VARIABLE,
    Expression,
    literal,
    make,
    value_of,
)
from tilewright.ir.parameters.operators import INT, OPERATORS, SHORT_CIRCUITS

MOST_STEPS = 100_000
MOST_BITS = 2048
_Leaf = Callable[[Expression, int], Expression | None]
_NONE: Mapping[str, Expression] = MappingProxyType({})


@dataclass
class _Reduction:
    """The work of one `Evaluator.fold`. Its count of steps is its own, and its caches are the evaluator's."""

    parameters: Mapping[str, Expression]
    symbols: Mapping[str, Expression]
    substituted: dict[tuple[Expression, int], Expression]
    reduced: dict[tuple[Expression, bool], Expression]
    steps: int = 0

    def _step(self) -> None:
        self.steps += 1
        if self.steps > MOST_STEPS:
            raise RecursionError

    def _rewrite(self, root: Expression, leaf: _Leaf, done: dict[tuple[Expression, int], Expression]) -> Expression:
        """``leaf`` may replace a node. One node means different things under different numbers of lambdas."""

        def visit(node: Expression, depth: int) -> Expression:
            if (node, depth) not in done:
                self._step()
                kind, operands, held = node.data
                inner = (visit(each, depth + (kind == LAMBDA)) for each in operands)
                done[node, depth] = leaf(node, depth) or make(kind, *inner, held=held)
            return done[node, depth]

        return visit(root, 0)

    def _replace_free(self, root: Expression, replace: Callable[[int, int], Expression]) -> Expression:
        """``replace`` is given each free variable's index, and the number of lambdas of ``root`` around it."""

        def leaf(node: Expression, depth: int) -> Expression | None:
            if node.binders <= depth:
                return node
            return replace(node.data.held, depth) if node.data.kind == VARIABLE else None

        return self._rewrite(root, leaf, {})

    def _shift(self, root: Expression, by: int) -> Expression:
        """The expression, renumbered to stand inside ``by`` more lambdas."""
        return self._replace_free(root, lambda index, _: make(VARIABLE, held=index + by)) if by else root

    def _apply(self, body: Expression, argument: Expression) -> Expression:
        def replace(index: int, depth: int) -> Expression:
            return self._shift(argument, depth) if index == depth else make(VARIABLE, held=index - 1)

        return self._replace_free(body, replace)

    def substitute(self, root: Expression) -> Expression:
        def leaf(node: Expression, depth: int) -> Expression | None:
            value = self.parameters.get(node.data.held) if node.data.kind == PARAMETER else None
            return value and self._shift(value, depth)

        return self._rewrite(root, leaf, self.substituted)

    def _fold_operator(self, kind: str, operands: list[Expression], sure: bool) -> Expression:
        values = list(map(value_of, operands))
        try:
            if kind in OPERATORS and None not in values:
                if isinstance(result := OPERATORS[kind].fold(*values), int) and result.bit_length() > MOST_BITS:
                    raise ValueError(f"makes a number of more than {MOST_BITS:,} bits")
                return literal(result)
        except (ZeroDivisionError, ValueError):
            if sure:
                raise
        return make(kind, *operands)

    def reduce(self, node: Expression, sure: bool) -> Expression:
        """``sure`` is as in the module's docstring. Tail calls are a loop here, so they need no stack."""
        start = node
        while (result := self.reduced.get((node, sure))) is None:
            self._step()
            kind, operands, held = node.data
            if kind == SYMBOL and sure:
                node = self.substitute(self.symbols[held])
                continue
            if not operands:
                result = node
                break
            first = self.reduce(operands[0], sure and kind != LAMBDA)
            known, is_lazy = value_of(first), kind in (IF, APPLY, *SHORT_CIRCUITS)
            if kind == APPLY and first.data.kind == LAMBDA:
                node = self._apply(first.data.operands[0], self.reduce(operands[1], False))
            elif kind == IF and known is not None:
                node = operands[1 if known else 2]
            elif known is not None and SHORT_CIRCUITS.get(kind) == bool(known):
                node = literal(bool(known))
            else:
                others = [self.reduce(each, sure and (known is not None or not is_lazy)) for each in operands[1:]]
                result = self._fold_operator(kind, [first, *others], sure)
                break
        self.reduced[start, sure] = result
        return result


class Evaluator:
    """Threads may share one: its caches hold only finished results, which are the same whoever computes them."""

    def __init__(self, parameters: Mapping[str, Any], symbols: Mapping[str, Expression] = _NONE) -> None:
        """A parameter's value is a number, a tuple or an expression. All are substituted at once."""
        self._parameters, self._symbols = {name: literal(value) for name, value in parameters.items()}, symbols
        self._substituted: dict[tuple[Expression, int], Expression] = {}
        self._reduced: dict[tuple[Expression, bool], Expression] = {}
        self._folded: dict[Expression, Expression] = {}
        self._numbers: dict[Expression, int] = {}

    def fold(self, expression: Expression) -> Expression:
        """Evaluates as much as it can. The result has only the parameters that were given no value."""
        if expression not in self._folded:
            work = _Reduction(self._parameters, self._symbols, self._substituted, self._reduced)
            try:
                Checker(self._parameters, self._symbols)(expression)
                self._folded[expression] = work.reduce(work.substitute(expression), True)
            except ZeroDivisionError:
                raise ValueError(f"divides by zero in {expression.text!r}") from None
            except RecursionError:
                raise ValueError(f"has a formula that is too deep, or does not end in {MOST_STEPS:,} steps") from None
        return self._folded[expression]

    def _arithmetic(self, expression: Expression) -> int:
        """A short cut for the formula of a size, which a call with new sizes has many of. It raises for any other."""
        if (number := self._numbers.get(expression)) is None:
            kind, operands, held = expression.data
            if kind == PARAMETER and self._parameters[held].data.kind == NUMBER:
                kind, operands, held = self._parameters[held].data
            if kind != NUMBER and (OPERATORS[kind].takes != (INT, INT) or len(operands) != 2):
                raise KeyError(kind)
            number = held if kind == NUMBER else OPERATORS[kind].fold(*map(self._arithmetic, operands))
            self._numbers[expression] = number
        return number

    def __call__(self, expression: Expression) -> Any:
        """A number, or a tuple of them."""
        with suppress(KeyError, ZeroDivisionError, ValueError, RecursionError):
            if (number := self._arithmetic(expression)).bit_length() <= MOST_BITS:
                return int(number)
        if (value := value_of(folded := self.fold(expression))) is None:
            if folded.data.kind != LAMBDA and (unknown := folded.names()):
                raise ValueError(f"uses {unknown[0]}, which nothing before it defines")
            raise ValueError(f"is ill-typed: {expression.text!r} is a function, and has no value")
        return value
