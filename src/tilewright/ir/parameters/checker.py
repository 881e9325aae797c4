"""Infers an expression's type: a number, a list of numbers, or a function from one type to another.

No function can be applied to itself, so only a symbol that names itself can make an expression endless.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ir.parameters.expression import APPLY, IF, LAMBDA, LIST, NUMBER, PARAMETER, SYMBOL, VARIABLE, Expression
from tilewright.ir.parameters.operators import INT, INTS, OPERATORS


@dataclass(eq=False)
class _Unknown:
    solved: "Type | None" = None


Type: TypeAlias = "str | tuple[Type, Type] | _Unknown"
_MOST_STEPS = 100_000  # a type can be exponentially larger than its expression


def _resolve(type: Type) -> Type:
    while isinstance(type, _Unknown) and type.solved is not None:
        type = type.solved
    return type


def _describe(type: Type) -> str:
    return found if isinstance(found := _resolve(type), str) else "a function"


class Checker:
    def __init__(self, parameters: Mapping[str, Expression], symbols: Mapping[str, Expression]) -> None:
        """A parameter that has no value is a number."""
        self._parameters, self._symbols, self._steps = parameters, symbols, 0
        self._of_symbols: dict[str, Type] = {}

    def _parts(self, type: Type) -> tuple[Type, ...]:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise ValueError("has a formula whose type is too large")
        return type if isinstance(type, tuple) else ()

    def _occurs(self, unknown: _Unknown, type: Type) -> bool:
        return (type := _resolve(type)) is unknown or any(self._occurs(unknown, each) for each in self._parts(type))

    def _unify(self, a: Type, b: Type) -> bool:
        a, b = _resolve(a), _resolve(b)
        for unknown, other in ((a, b), (b, a)):
            if isinstance(unknown, _Unknown) and a is not b:
                unknown.solved = None if self._occurs(unknown, other) else other
                return unknown.solved is not None
        if isinstance(a, tuple) and isinstance(b, tuple):
            return all(map(self._unify, self._parts(a), b))
        return a == b

    def _require(self, expression: Expression, wanted: Type, bound: tuple[Type, ...], whole: Expression) -> None:
        if not self._unify(found := self(expression, bound), wanted):
            have, need = _describe(found), _describe(wanted)
            problem = f"{have} where it needs {need}" if have != need else "a function of the wrong type"
            raise ValueError(f"is ill-typed: {whole.text!r} has {problem}")

    def _symbol(self, name: str) -> Type:
        if name not in self._symbols:
            raise ValueError(f"uses @{name}, which no param.define defines")
        if name not in self._of_symbols:
            self._of_symbols[name] = _Unknown()
            self._require(self._symbols[name], self._of_symbols[name], (), self._symbols[name])
        return self._of_symbols[name]

    def __call__(self, expression: Expression, bound: tuple[Type, ...] = ()) -> Type:
        kind, operands, held = expression.data
        if kind in (NUMBER, PARAMETER):
            given = self._parameters.get(held) if kind == PARAMETER else None
            return INT if given is None else Checker({}, self._symbols)(given)
        if kind == SYMBOL:
            return self._symbol(held)
        if kind == VARIABLE:
            return bound[held] if held < len(bound) else _Unknown()
        argument, result = _Unknown(), _Unknown()
        if kind == LAMBDA:
            return argument, self(operands[0], (argument, *bound))
        forms: dict[str, tuple[tuple[Type, ...], Type]] = {
            APPLY: (((argument, result), argument), result),
            IF: ((INT, result, result), result),
            LIST: ((INT,) * len(operands), INTS),
        }
        takes, gives = forms.get(kind) or (OPERATORS[kind].takes, INT)
        if len(takes) != len(operands):
            raise ValueError(f"is ill-typed: {kind} takes {len(takes)} operands, not {len(operands)}")
        for operand, wanted in zip(operands, takes, strict=True):
            self._require(operand, wanted, bound, expression)
        return gives
