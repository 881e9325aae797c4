"""Formulas of a schedule's knobs, such as ``rows * vectors + 1 <= 32``: whole numbers, in Python's notation."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

_LONGEST = 400  # characters, which bounds both the depth and the size of the numbers
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max, "ceildiv": lambda a, b: -(-a // b)}


@lru_cache(maxsize=4096)
def _parsed(formula: str) -> ast.expr:
    if len(formula) > _LONGEST:
        raise ValueError(f"has a formula of more than {_LONGEST} characters")
    try:
        return ast.parse(formula.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise ValueError(f"cannot read the formula {formula!r}") from None


def knobs_in(formula: str) -> list[str]:
    names = (node.id for node in ast.walk(_parsed(formula)) if isinstance(node, ast.Name))
    return sorted(set(names) - set(_FUNCTIONS))


def evaluate(formula: str, knobs: Mapping[str, int]) -> int | tuple[int, ...]:
    """A comparison gives 1 or 0. A `ValueError` carries a reason that follows an op's name."""

    def number(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int() as value):
                return int(value)
            case ast.Name(id=name):
                if name not in knobs:
                    raise ValueError(f"uses {name}, which no knob before it defines")
                return knobs[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return int(_OPERATORS[type(op)](number(left), number(right)))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return int(_OPERATORS[type(op)](number(operand)))
            case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
                pairs = zip(ops, pairwise(map(number, [left, *others])), strict=True)
                return int(all(_OPERATORS[type(op)](*pair) for op, pair in pairs))
            case ast.BoolOp(op, values):
                return int((all if isinstance(op, ast.And) else any)(map(number, values)))
            case ast.IfExp(test, chosen, otherwise):
                return number(chosen if number(test) else otherwise)
            case ast.Call(ast.Name(id=name), [first, second], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](number(first), number(second))
        raise ValueError(f"has {ast.unparse(node)!r} in a formula, which is not arithmetic on whole numbers")

    try:
        root = _parsed(formula)
        return tuple(map(number, root.elts)) if isinstance(root, ast.Tuple | ast.List) else number(root)
    except RecursionError:
        raise ValueError("has a formula that is nested too deeply") from None
    except ZeroDivisionError:
        raise ValueError(f"divides by zero in {formula!r}") from None
