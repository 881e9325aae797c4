"""Expressions as text, in Python's notation: ``ceildiv(length, 32) * 32``, or ``(lambda x: x * x)(@side)``."""

import ast
import re
from functools import lru_cache, reduce
from itertools import count, pairwise
from typing import Any

from tilewright.ir.parameters.expression import (
    APPLY,
    IF,
    LAMBDA,
    LIST,
    NUMBER,
    PARAMETER,
    SYMBOL,
    VARIABLE,
    Expression,
    literal,
    make,
    parameter,
)
from tilewright.ir.parameters.operators import OPERATORS

LONGEST = 2000  # characters
_SYMBOLS = "__symbols__"  # Python has no @name, so that is read as an attribute of this
_ARITHMETIC = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "//": ast.FloorDiv, "%": ast.Mod}
_COMPARISONS = {"<": ast.Lt, "<=": ast.LtE, ">": ast.Gt, ">=": ast.GtE, "==": ast.Eq, "!=": ast.NotEq}
_UNARY = {"neg": ast.USub, "not": ast.Not}
_LOGICAL = {"and": ast.And, "or": ast.Or}
_NAMES: dict[type, str] = {kind: name for name, kind in (_ARITHMETIC | _COMPARISONS | _UNARY | _LOGICAL).items()}


def _chained(kind: str, parts: list[Expression]) -> Expression:
    return reduce(lambda left, right: make(kind, left, right), parts)


def _read(node: ast.expr, bound: tuple[str, ...]) -> Expression:
    """``bound`` has the lambdas' variables, innermost first."""

    def each(*nodes: ast.expr) -> list[Expression]:
        return [_read(inner, bound) for inner in nodes]

    match node:
        case ast.Constant(value=int() as value):
            return literal(value)
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() as value)):
            return literal(-value)
        case ast.Name(id=name):
            return make(VARIABLE, held=bound.index(name)) if name in bound else parameter(name)
        case ast.Attribute(ast.Name(id=owner), name) if owner == _SYMBOLS:
            return make(SYMBOL, held=name)
        case ast.BinOp(left, op, right) if type(op) in _NAMES:
            return make(_NAMES[type(op)], *each(left, right))
        case ast.UnaryOp(op, operand) if type(op) in _NAMES:
            return make(_NAMES[type(op)], *each(operand))
        case ast.BoolOp(op, values):
            return _chained(_NAMES[type(op)], each(*values))
        case ast.Compare(left, ops, others) if all(type(op) in _NAMES for op in ops):
            pairs = zip(ops, pairwise(each(left, *others)), strict=True)
            return _chained("and", [make(_NAMES[type(op)], *pair) for op, pair in pairs])
        case ast.IfExp(test, chosen, otherwise):
            return make(IF, *each(test, chosen, otherwise))
        case ast.Tuple(items) | ast.List(items):
            return make(LIST, *each(*items))
        case ast.Subscript(items, index):
            return make("item", *each(items, index))
        case ast.Lambda(ast.arguments([], [_, *_] as variables, None, [], [], None, []), body):
            inner = _read(body, (*(variable.arg for variable in reversed(variables)), *bound))
            return reduce(lambda inside, _: make(LAMBDA, inside), variables, inner)
        case ast.Call(callee, [_, *_] as arguments, []):
            if (name := ast.unparse(callee)) in OPERATORS and name not in bound:
                return make(name, *each(*arguments))
            return _chained(APPLY, each(callee, *arguments))
    raise ValueError(f"has {_unparsed(node)!r} in a formula, which is not arithmetic on whole numbers")


@lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    if len(text) > LONGEST:
        raise ValueError(f"has a formula of more than {LONGEST:,} characters")
    try:
        root = ast.parse(re.sub(r"@(?=\w)", f" {_SYMBOLS}.", text).strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise ValueError(f"cannot read the formula {text!r}") from None
    try:
        return _read(root, ())
    except RecursionError:
        raise ValueError("has a formula that is nested too deeply") from None


def _written(expression: Expression, bound: tuple[str, ...], taken: set[str]) -> ast.expr:
    kind, operands, held = expression.data
    if kind == LAMBDA:
        name = next(name for number in count() if (name := f"x{number}") not in taken and name not in bound)
        return ast.Lambda(
            ast.arguments([], [ast.arg(name)], None, [], [], None, []), _written(operands[0], (name, *bound), taken)
        )
    parts: list[Any] = [_written(each, bound, taken) for each in operands]
    if kind == NUMBER:
        return ast.Constant(held) if held >= 0 else ast.UnaryOp(ast.USub(), ast.Constant(-held))
    if kind in (PARAMETER, SYMBOL):
        return ast.Name(held if kind == PARAMETER else f"@{held}")
    if kind == VARIABLE:
        return ast.Name(bound[held] if held < len(bound) else "_")
    if kind in _ARITHMETIC:
        return ast.BinOp(parts[0], _ARITHMETIC[kind](), parts[1])
    if kind in _COMPARISONS:
        return ast.Compare(parts[0], [_COMPARISONS[kind]()], parts[1:])
    if kind in _UNARY:
        return ast.UnaryOp(_UNARY[kind](), parts[0])
    if kind in _LOGICAL:
        return ast.BoolOp(_LOGICAL[kind](), parts)
    if kind == APPLY:
        return ast.Call(parts[0], parts[1:], [])
    if kind == "item" and len(parts) == 2:
        return ast.Subscript(*parts)
    return ast.IfExp(*parts) if kind == IF else ast.List(parts) if kind == LIST else ast.Call(ast.Name(kind), parts, [])


def _unparsed(node: ast.expr) -> str:
    return ast.unparse(node).replace(f"{_SYMBOLS}.", "@")


@lru_cache(maxsize=4096)
def spelled(expression: Expression) -> str:
    """Variables get names that no parameter has."""
    return _unparsed(_written(expression, (), set(expression.names())))
