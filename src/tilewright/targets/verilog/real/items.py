"""Finds the items of a batch. Hardware is built for one, and the batch streams through it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from tilewright.dtypes import divisors
from tilewright.loops.affine import ZERO, Affine, unflatten, variable
from tilewright.loops.expr import GUARD, LOAD, POSITION, Array, Expr, Storage, guard, position, rewrite
from tilewright.loops.nest import Nest

_ITEM = 1000


class _AcrossItemsError(Exception):
    pass


class Split:
    """Nests for one of so many items. Every item is a run of each tensor that is not static."""

    def __init__(self, nests: Sequence[Nest], static: Collection[Storage], items: int) -> None:
        self.items, self._static = items, static
        self.storage = cache(lambda old: old if old in static else Storage(old.size // items, old.dtype))
        self.nests = list(map(self._nest, nests))

    def _nest(self, nest: Nest) -> Nest:
        left, shares = self.items, list[int]()
        for size in nest.shape:
            shares.append(math.gcd(left, size))
            if (left := left // shares[-1]) > 1 and shares[-1] < size:
                raise _AcrossItemsError
        shape = tuple(size // share for size, share in zip(nest.shape, shares, strict=True))
        parts = zip(shape, unflatten(variable(_ITEM, self.items), tuple(shares)), strict=True)
        values = {dim: variable(dim, size) + part * size for dim, (size, part) in enumerate(parts)}

        def within(index: Affine, stride: int = 0) -> Affine:
            if (index := index.substitute(values)).stride(_ITEM) != stride and self.items > 1:
                raise _AcrossItemsError
            return index.substitute({_ITEM: ZERO})

        def local(x: Expr) -> Expr:
            if x.op == LOAD:
                if (old := x.data.array.storage) not in self._static and old.size % self.items:
                    raise _AcrossItemsError
                storage = self.storage(old)
                return storage.flat.at_offset(within(x.data.offset, storage.size * (storage is not old)), *x.args)
            if x.op == GUARD:
                return guard(within(x.data), *x.args)
            return position(within(x.data)) if x.op == POSITION else x

        return replace(nest, result=Array(self.storage(nest.result.storage), shape), body=rewrite(nest.body, local))


def split(nests: Sequence[Nest], static: Collection[Storage], together: int) -> Split:
    """Into as many items as can be; but each has up to ``together`` of those."""
    most = 0
    for items in reversed(divisors(math.gcd(*(nest.result.size for nest in nests)))):
        try:
            found = Split(nests, static, items)
        except _AcrossItemsError:
            continue
        if (most := most or items) > items * together:
            break
        best = found
        if together == 1:
            break
    return best
