"""Assertions on numbers that come from a tensor's values, as ``torch._check(x.item() > 0)`` makes.

The graph computes them with Python's operators. Its example values cannot say which numbers those are: once torch has
seen ``n == 3`` asserted, it spells ``n`` as 3 everywhere, in the assertion too. So the graph's edges are followed.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from tilewright.dtypes import BOOL, F64, I64
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.ops.elementwise import floor_divide
from tilewright.frontends.torch.ops.promotion import as_type
from tilewright.frontends.torch.symbols import SYMBOLIC, as_scalar, read_size
from tilewright.frontends.torch.table import aten, overloads_of
from tilewright.ir import formulas as f
from tilewright.ir.tensor import Tensor, maximum, minimum, where

_ITEMS = frozenset(overloads_of(aten.item, aten._local_scalar_dense))
_RANGES = frozenset(overloads_of(aten.sym_constrain_range, aten.sym_constrain_range_for_size))
ASSERTIONS = _RANGES | {aten._assert_scalar.default}
#: They take operands that are all int64 or all f64.
_OPERATORS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(operator, name): getattr(operator, name) for name in "add sub mul mod neg abs lt le gt ge".split()},  # noqa: SIM905
    operator.and_: operator.and_,
    operator.or_: operator.or_,
    operator.eq: Tensor.eq,
    operator.ne: Tensor.ne,
    operator.floordiv: floor_divide,
    operator.truediv: lambda a, b: a.to(F64) / b.to(F64),
    operator.pow: f.power,
    math.ceil: lambda x: f.ceil(x.to(F64)).to(I64),
    math.floor: lambda x: f.floor(x.to(F64)).to(I64),
    math.trunc: lambda x: x.to(I64),
    torch.sym_float: lambda x: x.to(F64),
    torch.sym_int: lambda x: x.to(I64),
    torch.sym_ite: lambda condition, a, b: where(condition.to(BOOL), a, b),
    torch.sym_max: maximum,
    torch.sym_min: minimum,
    torch.sym_not: lambda x: x.eq(0),
}


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def _depends_on_values(node: Any) -> bool:
    if not isinstance(node, Node):
        return False
    return node.target in _ITEMS or any(map(_depends_on_values, filter(_is_number, node.all_input_nodes)))


def only_feeds_assertions(node: Node) -> bool:
    """Whether it is arithmetic on numbers that `build_assertion` will compute, and that nothing else needs."""
    is_arithmetic = node.op == "call_function" and node.target not in _ITEMS and _is_number(node)
    return is_arithmetic and all(user.target in ASSERTIONS or only_feeds_assertions(user) for user in node.users)


def _as_tensor(argument: Any, values: Mapping[Node, Any]) -> Tensor:
    """An int64 or an f64 scalar."""
    if not _depends_on_values(argument):
        number = argument.meta["val"] if isinstance(argument, Node) else argument
        number = (isinstance(number, torch.SymFloat) and as_scalar(number)) or read_size(number)
        return number if isinstance(number, Tensor) else as_type(number, F64 if isinstance(number, float) else I64)
    if argument.target in _ITEMS:
        found: Tensor = values[argument.args[0]].reshape()
    elif argument.target in _OPERATORS:
        operands = [_as_tensor(each, values) for each in argument.args]
        dtype = F64 if any(x.dtype is F64 for x in operands) else I64
        found = _OPERATORS[argument.target](*(x.to(dtype) for x in operands))
    else:
        raise UnsupportedError(f"it needs {argument.target} of a number that depends on a tensor's values")
    return found.to(F64 if found.dtype.is_float else I64)


def build_assertion(node: Node, values: Mapping[Node, Any]) -> None:
    """An assertion on sizes alone needs no op, since the program checks its sizes before it runs."""
    if not _depends_on_values(node.args[0]):
        return
    number = _as_tensor(node.args[0], values)
    if node.target not in _RANGES:
        f.assert_all(number.to(BOOL), re.sub(r" on node '\w+'$", "", str(node.args[1])))
        return
    least = 0 if node.target is aten.sym_constrain_range_for_size.default else None
    for bound, holds in ((node.kwargs.get("min", least), operator.ge), (node.kwargs.get("max"), operator.le)):
        if bound is not None:
            f.assert_all(holds(number, _as_tensor(bound, values)), "a number is outside the range that it is given")
