"""The table of operators. A dialect adds its own under its name, as in ``ttcore.tiles(length)``."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

INT, INTS = "a number", "a list"


class Operator(NamedTuple):
    """Every operator gives a number."""

    takes: tuple[str, ...]
    #: On plain values. It raises `ZeroDivisionError`, or a `ValueError` with a reason, where it has no value.
    fold: Callable[..., Any]


OPERATORS: dict[str, Operator] = {}


def define_operator(name: str, fold: Callable[..., Any], *takes: str) -> str:
    OPERATORS[name] = Operator(takes or (INT, INT), fold)
    return name


def _item(items: tuple[int, ...], index: int) -> int:
    if not -len(items) <= index < len(items):
        raise ValueError(f"takes item {index} of a list of {len(items)}")
    return items[index]


_BINARY: dict[str, Callable[[int, int], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
    "min": min,
    "max": max,
    "ceildiv": lambda a, b: -(-a // b),
}
for _name, _fold in _BINARY.items():
    define_operator(_name, _fold)
define_operator("neg", operator.neg, INT)
define_operator("not", operator.not_, INT)
define_operator("len", len, INTS)
define_operator("item", _item, INTS, INT)

#: The operators that ignore their second operand once the first has this truth.
SHORT_CIRCUITS = {"and": False, "or": True}
