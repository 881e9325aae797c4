"""Puts a nest in the form with the simplest indices and the fewest loops."""

from collections import Counter
from dataclasses import replace

from tilewright.dtypes import Shape
from tilewright.loops.affine import VAR, Affine
from tilewright.loops.expr import LOAD, Expr, affines, loads, rewrite
from tilewright.loops.nest import Nest, contraction
from tilewright.loops.sizes import divides, exactly, is_negative


def _with_one_load_of_each(body: Expr) -> Expr:
    """Loads that spell one element's place in different ways become the same load, by its offset."""
    spellings = Counter((access.array.storage, access.offset) for access in {load.data for load in loads(body)})

    def unify(expr: Expr) -> Expr:
        has_twins = expr.op == LOAD and spellings[expr.data.array.storage, expr.data.offset] > 1
        return expr.data.array.at_offset(expr.data.offset, *expr.args) if has_twins else expr

    return rewrite(body, unify) if max(spellings.values(), default=0) > 1 else body


def _with_extents(nest: Nest, first: int, stop: int, sizes: Shape) -> Nest:
    """The nest with the loops from ``first`` to ``stop`` replaced."""
    extents = (*nest.extents[:first], *sizes, *nest.extents[stop:])
    rank = len(nest.shape) + (len(sizes) - (stop - first)) * (first < len(nest.shape))
    return nest.reshaped(extents[:rank], extents[rank:])


def _useful_split(nest: Nest) -> tuple[int, int] | None:
    """A loop that an index divides evenly, and the divisor. A contraction's columns stay whole."""
    columns = len(nest.shape) - 1 if contraction(nest) else None
    for index in affines(nest.body):
        for quotient in (atom for each in index.sums() for atom, _ in each.terms if atom.kind != VAR):
            for (kind, dim, extent), k in quotient.of.terms:
                inner = exactly(quotient.by, -k if is_negative(k) else k)
                if kind == VAR and dim != columns and inner and inner not in (1, extent) and divides(inner, extent):
                    return dim, inner
    return None


def _merges(sums: list[Affine], dim: int, inner: int) -> bool:
    return all(each.coefficient(dim) == each.coefficient(dim + 1) * inner for each in sums)


def normalize(nest: Nest) -> Nest:
    """Splits loops to be rid of divisions, and merges those that walk memory as one."""
    nest = replace(nest, body=_with_one_load_of_each(nest.body)).squeezed()
    while split := _useful_split(nest):
        dim, inner = split
        nest = _with_extents(nest, dim, dim + 1, (nest.extents[dim] // inner, inner))
    sums = [each for index in affines(nest.body) for each in index.sums()]
    parts: tuple[list[int], list[int]] = [], []
    for dim, extent in enumerate(nest.extents):
        part = parts[dim >= len(nest.shape)]
        part.append(part.pop() * extent if part and _merges(sums, dim - 1, extent) else extent)
    return nest.reshaped(*map(tuple, parts))
