"""The one evaluator. It substitutes parameters, applies lambdas and folds operators, as far as what is known allows.

An argument is evaluated only where it is used, and a branch only if it is taken. So within a lambda, or a branch that
is still undecided, nothing is *sure* to be evaluated: there a symbol stays as it is, and so does a division by zero.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from tilewright.ir.parameters.checker import Checker
from tilewright.ir.parameters.expression import (
    APPLY,
    IF,
    LAMBDA,
    PARAMETER,
    SYMBOL,
    VARIABLE,
    Expression,
    literal,
    make,
    value_of,
)
from tilewright.ir.parameters.operators import OPERATORS, SHORT_CIRCUITS

MOST_STEPS = 100_000
MOST_BITS = 2048
_NONE: Mapping[str, Expression] = MappingProxyType({})


class Evaluator:
    def __init__(self, parameters: Mapping[str, Any], symbols: Mapping[str, Expression] = _NONE) -> None:
        """A parameter's value is a number, a tuple or an expression. All are substituted at once."""
        self._parameters, self._symbols = {name: literal(value) for name, value in parameters.items()}, symbols
        self._substituted: dict[tuple[Expression, int], Expression] = {}
        self._reduced: dict[tuple[Expression, bool], Expression] = {}
        self._folded: dict[Expression, Expression] = {}
        self._steps = 0

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise RecursionError

    def _mapped(
        self,
        root: Expression,
        leaf: Callable[[Expression, int], Expression | None],
        done: dict[tuple[Expression, int], Expression],
    ) -> Expression:
        """``leaf`` may replace a node. One node means different things under different numbers of lambdas."""

        def visit(node: Expression, depth: int) -> Expression:
            if (node, depth) not in done:
                self._step()
                kind, operands, held = node.data
                inner = (visit(each, depth + (kind == LAMBDA)) for each in operands)
                done[node, depth] = leaf(node, depth) or make(kind, *inner, held=held)
            return done[node, depth]

        return visit(root, 0)

    def _shifted(self, root: Expression, by: int) -> Expression:
        """As it is written under so many more lambdas."""

        def leaf(node: Expression, depth: int) -> Expression | None:
            if node.binders <= depth:
                return node
            return make(VARIABLE, held=node.data.held + by) if node.data.kind == VARIABLE else None

        return self._mapped(root, leaf, {}) if by else root

    def _applied(self, body: Expression, argument: Expression) -> Expression:
        def leaf(node: Expression, depth: int) -> Expression | None:
            if node.binders <= depth:
                return node
            if node.data.kind != VARIABLE:
                return None
            return (
                self._shifted(argument, depth) if node.data.held == depth else make(VARIABLE, held=node.data.held - 1)
            )

        return self._mapped(body, leaf, {})

    def _bound(self, root: Expression) -> Expression:
        def leaf(node: Expression, depth: int) -> Expression | None:
            value = self._parameters.get(node.data.held) if node.data.kind == PARAMETER else None
            return value and self._shifted(value, depth)

        return self._mapped(root, leaf, self._substituted)

    def _operated(self, kind: str, operands: list[Expression], sure: bool) -> Expression:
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

    def _reduce(self, node: Expression, sure: bool) -> Expression:
        """It loops where it can, so that a symbol which calls itself last needs no stack."""
        start = node
        while (result := self._reduced.get((node, sure))) is None:
            self._step()
            kind, operands, held = node.data
            if kind == SYMBOL and sure:
                node = self._bound(self._symbols[held])
                continue
            if not operands:
                result = node
                break
            first = self._reduce(operands[0], sure and kind != LAMBDA)
            known, is_lazy = value_of(first), kind in (IF, APPLY, *SHORT_CIRCUITS)
            if kind == APPLY and first.data.kind == LAMBDA:
                node = self._applied(first.data.operands[0], self._reduce(operands[1], False))
            elif kind == IF and known is not None:
                node = operands[1 if known else 2]
            elif known is not None and SHORT_CIRCUITS.get(kind) == bool(known):
                node = literal(bool(known))
            else:
                others = [self._reduce(each, sure and (known is not None or not is_lazy)) for each in operands[1:]]
                result = self._operated(kind, [first, *others], sure)
                break
        self._reduced[start, sure] = result
        return result

    def fold(self, expression: Expression) -> Expression:
        """What is left has only the parameters that were given no value."""
        if expression not in self._folded:
            self._steps = 0
            try:
                Checker(self._parameters, self._symbols)(expression)
                self._folded[expression] = self._reduce(self._bound(expression), True)
            except ZeroDivisionError:
                raise ValueError(f"divides by zero in {expression.text!r}") from None
            except RecursionError:
                raise ValueError(f"has a formula that is too deep, or does not end in {MOST_STEPS:,} steps") from None
        return self._folded[expression]

    def __call__(self, expression: Expression) -> Any:
        """A number, or a tuple of them."""
        if (value := value_of(folded := self.fold(expression))) is None:
            unknown = folded.names() if folded.data.kind != LAMBDA else ()
            raise ValueError(
                f"uses {unknown[0]}, which nothing before it defines"
                if unknown
                else f"is ill-typed: {expression.text!r} is a function, and has no value"
            )
        return value
