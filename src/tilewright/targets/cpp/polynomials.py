"""Index arithmetic as polynomials, which forget the order in which the loops' builder hoisted their terms."""

from collections.abc import Iterable
from typing import Any

from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType
from xdsl.ir import SSAValue

from tilewright.ir.definition import decode

#: The multiple of each product of values. The empty product's is the constant.
Polynomial = dict[tuple[SSAValue, ...], int]
_MOST_TERMS, _LARGEST = 12, 1 << 62


def collect_terms(terms: Iterable[tuple[tuple[SSAValue, ...], int]]) -> Polynomial:
    total: Polynomial = {}
    for factors, k in terms:
        total[factors] = total.get(factors, 0) + k
    return {factors: k for factors, k in total.items() if k}


def constant_of(value: SSAValue) -> Any:
    return decode(value.owner.value) if isinstance(value.owner, arith.ConstantOp) else None


class Polynomials:
    """Ask in the order of the ops, or a long chain of them will go as deep as it is long."""

    def __init__(self) -> None:
        self._known: dict[SSAValue, Polynomial] = {}
        self._ranks: dict[SSAValue, int] = {}

    def __call__(self, value: SSAValue) -> Polynomial:
        if value not in self._known:
            found = self._expanded(value)
            if found is None or len(found) > _MOST_TERMS or any(abs(k) > _LARGEST for k in found.values()):
                found, self._ranks[value] = {(value,): 1}, len(self._ranks)
            self._known[value] = found
        return self._known[value]

    def is_expanded(self, value: SSAValue) -> bool:
        """Whether it is an index that is a formula of others."""
        return isinstance(value.type, IndexType) and (value,) not in self(value)

    def _expanded(self, value: SSAValue) -> Polynomial | None:
        if isinstance(op := value.owner, arith.ConstantOp):
            return collect_terms([((), decode(op.value))])
        if not isinstance(op, arith.AddiOp | arith.SubiOp | arith.MuliOp):
            return None
        a, b = (self(each).items() for each in op.operands)
        if isinstance(op, arith.MuliOp):
            return collect_terms((tuple(sorted(x + y, key=self._ranks.__getitem__)), j * k) for x, j in a for y, k in b)
        return collect_terms([*a, *((factors, k if isinstance(op, arith.AddiOp) else -k) for factors, k in b)])
