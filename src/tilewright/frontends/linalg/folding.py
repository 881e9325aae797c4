"""Arithmetic on known indices is done as it is read, since it may give a shape."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.dtypes import BOOL, I64
from tilewright.frontends.stablehlo.sizes import known_size, truth
from tilewright.ir.parameters.sizes import larger, smaller
from tilewright.ir.tensor import Tensor, full


def _of_sizes(fold: Callable[[Any, Any], Any], least: int = 1) -> Callable[[Any, Any], Any]:
    """For operands that are not negative, where signed and unsigned ops agree."""
    return lambda a, b: fold(a, b) if a >= 0 and b >= least else None


_ORDERS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PREDICATES: dict[str, Callable[..., Any]] = {
    "eq": partial(truth, "=="),
    "ne": partial(truth, "!="),
    **{f"s{name}": partial(truth, kind) for name, kind in _ORDERS.items()},
    **{f"u{name}": _of_sizes(partial(truth, kind), 0) for name, kind in _ORDERS.items()},
}
_ON_INDICES: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    **dict.fromkeys(("arith.divsi", "arith.divui", "arith.floordivsi"), _of_sizes(operator.floordiv)),
    **dict.fromkeys(("arith.ceildivsi", "arith.ceildivui"), _of_sizes(lambda a, b: (a + b - 1) // b)),
    **dict.fromkeys(("arith.remsi", "arith.remui"), _of_sizes(operator.mod)),
    "arith.minsi": smaller,
    "arith.maxsi": larger,
    "arith.minui": _of_sizes(smaller, 0),
    "arith.maxui": _of_sizes(larger, 0),
    "arith.select": lambda test, chosen, otherwise: otherwise + test * (chosen - otherwise),
    **_PREDICATES,
}
_ON_BOOLS: dict[str, Callable[..., Any]] = {
    "arith.andi": operator.mul,
    "arith.ori": lambda a, b: a + b - a * b,
    "arith.xori": lambda a, b: a + b - 2 * a * b,
}


def folded(name: str, operands: Sequence[Tensor]) -> Tensor | None:
    """``name`` is that of an op, or a predicate of ``arith.cmpi``."""
    dtype = operands[-1].dtype
    fold = (_ON_INDICES if dtype is I64 else _ON_BOOLS if dtype is BOOL else {}).get(name)
    if fold is None or any(x.rank for x in operands):
        return None
    values = [known_size(x) for x in operands]
    value = None if any(each is None for each in values) else fold(*values)
    return None if value is None else full((), value, BOOL if name in _PREDICATES else dtype)
