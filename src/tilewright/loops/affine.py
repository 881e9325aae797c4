"""Index arithmetic: sums of loop variables, quotients and remainders, simplified with the variables' ranges.

Any constant, multiple, divisor or range may be a size that comes at run time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tilewright.dtypes import Shape, Size, strides_of
from tilewright.ir.parameters.assumptions import if_any
from tilewright.ir.parameters.sizes import divided, is_symbolic
from tilewright.loops.sizes import (
    at_least,
    common_factor,
    divides,
    exactly,
    floor_quotient,
    is_negative,
    is_several,
    remembered,
    typical,
)

VAR, DIV, MOD = range(3)


class Atom(NamedTuple):
    """The variable numbered ``of`` that counts up to ``by``, or the `Affine` ``of`` divided or reduced by ``by``."""

    kind: int
    of: Any
    by: int


class Affine(NamedTuple):
    """``constant`` plus a multiple of each atom. The form is canonical, so equal sums compare equal."""

    constant: int = 0
    terms: tuple[tuple[Atom, int], ...] = ()

    def __add__(self, other: Affine | int) -> Affine:  # type: ignore[override]
        if not isinstance(other, Affine):
            return Affine(self.constant + other, self.terms)
        return _collect(self.constant + other.constant, (*self.terms, *other.terms))

    def __mul__(self, factor: int) -> Affine:  # type: ignore[override]
        return Affine(self.constant * factor, tuple((atom, k * factor) for atom, k in self.terms)) if factor else ZERO

    def __radd__(self, other: int) -> Affine:
        return self + other

    def __rmul__(self, factor: int) -> Affine:  # type: ignore[override]
        return self * factor

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __rsub__(self, other: int) -> Affine:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Affine:
        return _divide(self, divisor)

    def __mod__(self, divisor: int) -> Affine:
        return _remainder(self, divisor)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value that it can take."""
        low = high = self.constant
        for (kind, of, by), k in self.terms:
            ends = [floor_quotient(end, by) for end in of.bounds] if kind == DIV else (0, by - 1)
            falls = k < 0 if type(k) is int else is_negative(k)
            low, high = low + k * ends[falls], high + k * ends[not falls]
        return low, high

    def sums(self) -> Iterator[Affine]:
        """This sum, and each one inside its quotients and remainders."""
        yield self
        for atom, _ in self.terms:
            if atom.kind != VAR:
                yield from atom.of.sums()

    @property
    def variables(self) -> set[int]:
        return {atom.of for each in self.sums() for atom, _ in each.terms if atom.kind == VAR}

    @property
    def is_plain(self) -> bool:
        """Whether only the ranges of its variables may come at run time."""
        numbers = (
            (x.constant, *(k * (atom.by if atom.kind != VAR else 1) for atom, k in x.terms)) for x in self.sums()
        )
        return not any(map(is_symbolic, numbers))

    @property
    def is_linear(self) -> bool:
        return all(atom.kind == VAR for atom, _ in self.terms)

    def coefficient(self, number: int) -> int:
        """The multiple of a variable, leaving aside its uses in quotients and remainders."""
        return next((k for atom, k in self.terms if atom.kind == VAR and atom.of == number), 0)

    def stride(self, number: int) -> int | None:
        """How much it grows with each step of a variable, or None if that varies."""
        if any(atom.kind != VAR and number in atom.of.variables for atom, _ in self.terms):
            return None
        return self.coefficient(number)

    def substitute(self, values: Mapping[int, Affine]) -> Affine:
        constant, terms = self.constant, []
        for atom, k in self.terms:
            kind, of, by = atom
            if kind != VAR:
                value = (_divide if kind == DIV else _remainder)(of.substitute(values), by)
            elif of in values:
                value = values[of]
            else:
                terms.append((atom, k))
                continue
            constant += k * value.constant
            terms += [(inner, k * times) for inner, times in value.terms]
        return _recombine(_collect(constant, terms))

    def with_sizes(self, value: Callable[[Size], int]) -> Affine:
        total = Affine(value(self.constant))
        for (kind, of, by), k in self.terms:
            make = variable if kind == VAR else _divide if kind == DIV else _remainder
            total += make(of if kind == VAR else of.with_sizes(value), max(value(by), 1)) * value(k)
        return total


ZERO = Affine()


def variable(number: int, extent: int) -> Affine:
    return ZERO if extent == 1 else _single(Atom(VAR, number, extent))


def variables(shape: Shape, first: int = 0) -> tuple[Affine, ...]:
    return tuple(variable(first + position, extent) for position, extent in enumerate(shape))


def _single(atom: Atom) -> Affine:
    return Affine(0, ((atom, 1),))


def _rank(part: Any) -> Any:
    """Orders terms by their form. Comparing two formulas' values would make an assumption."""
    if isinstance(part, tuple):
        return tuple(map(_rank, part))
    return (1, repr(part)) if is_symbolic(part) else (0, part)


def _collect(constant: int, terms: Iterable[tuple[Atom, int]]) -> Affine:
    total: dict[Atom, int] = {}
    for atom, k in terms:
        total[atom] = total.get(atom, 0) + k
    kept = [term for term in total.items() if term[1]]
    return Affine(constant, tuple(sorted(kept, key=_rank if len(kept) > 1 and if_any() else None)))


def _separate(x: Affine, divisor: int) -> tuple[Affine, Affine]:
    """``(q, r)`` such that ``x = q * divisor + r``, where ``q`` takes the terms that divide evenly."""
    whole, left = divided(x.constant, divisor)
    even = {atom: times for atom, k in x.terms if (times := exactly(k, divisor)) is not None}
    quotient, rest = Affine(whole, tuple(even.items())), Affine(left, tuple(t for t in x.terms if t[0] not in even))
    shift, highest = (floor_quotient(end, divisor) for end in rest.bounds)
    return (quotient + shift, rest - shift * divisor) if shift == highest else (quotient, rest)


def _below(x: Affine, limit: int) -> bool:
    low, high = x.bounds
    return at_least(low) and at_least(limit - 1, high)


def _common_factor(x: Affine, divisor: int) -> tuple[int, Affine, Affine] | None:
    """``(g, q, r)`` such that ``g`` divides the divisor, ``x = q * g + r`` and ``0 <= r < g``."""
    factor = divisor
    for k in sorted((-k if is_negative(k) else k for _, k in x.terms), key=typical, reverse=True):
        if (factor := common_factor(factor, k)) == 1:
            break
        quotient, rest = _separate(x, factor)
        if _below(rest, factor):
            return factor, quotient, rest
    return None


@remembered
def _divide(x: Affine, divisor: int) -> Affine:
    if not x.terms:
        return Affine(floor_quotient(x.constant, divisor))
    quotient, rest = _separate(x, divisor)
    if _below(rest, divisor):
        return quotient
    if found := _common_factor(rest, divisor):
        return quotient + found[1] // (divisor // found[0])
    if not rest.terms:
        return quotient + rest // divisor
    (kind, of, by), k = rest.terms[0]
    if len(rest.terms) == 1 and k == 1:
        if kind == DIV:
            return quotient + (of + rest.constant * by) // (by * divisor)  # type: ignore[no-any-return]
        if kind == MOD and divides(divisor, by) and not rest.constant:
            return quotient + of // divisor % (by // divisor)  # type: ignore[no-any-return]
    return quotient + _single(Atom(DIV, rest, divisor))


@remembered
def _remainder(x: Affine, divisor: int) -> Affine:
    _, rest = _separate(x, divisor)
    if _below(rest, divisor):
        return rest
    if not rest.terms:
        return rest - rest // divisor * divisor
    if found := _common_factor(rest, divisor):
        factor, quotient, small = found
        return quotient % (divisor // factor) * factor + small
    for atom, k in rest.terms:
        if atom.kind == MOD and divides(divisor, atom.by * k):
            return (rest + (atom.of - _single(atom)) * k) % divisor  # type: ignore[no-any-return]
    return _single(Atom(MOD, rest, divisor))


def _recombine(x: Affine) -> Affine:
    """Puts ``y // c * c + y % c`` back together, and likewise ``y // c % m * c + y % c``."""
    for atom, k in x.terms:
        if atom.kind != MOD:
            continue
        y, c = atom.of, atom.by
        for other, times in x.terms:
            if times != k * c:
                continue
            pair = _single(atom) + _single(other) * c
            if _single(other) == y // c:
                return _recombine(x + (y - pair) * k)
            if other.kind == MOD and _single(other) == y // c % other.by and (whole := y % (c * other.by)) != pair:
                return _recombine(x + (whole - pair) * k)
    return x


@remembered
def flatten(indices: tuple[Affine, ...], shape: Shape) -> Affine:
    """The row-major offset."""
    pairs = list(zip(indices, strides_of(shape), strict=True))
    constant = sum(index.constant * stride for index, stride in pairs)
    return _recombine(_collect(constant, [(atom, k * stride) for index, stride in pairs for atom, k in index.terms]))


def unflatten(offset: Affine, shape: Shape) -> tuple[Affine, ...]:
    pairs = enumerate(zip(shape, strides_of(shape), strict=True))
    return tuple(offset // stride % size if dim else offset // stride for dim, (size, stride) in pairs)


@remembered
def reindex(indices: tuple[Affine, ...], source: Shape, target: Shape) -> tuple[Affine, ...]:
    """The same element's indices after a reshape. Dimensions that the reshape leaves alone keep their index."""
    if source == target:
        return indices
    result = [ZERO] * len(target)
    given = [dim for dim, size in enumerate(source) if is_several(size)]
    wanted = [dim for dim, size in enumerate(target) if is_several(size)]
    while given and wanted:
        ours, theirs = [given.pop(0)], [wanted.pop(0)]
        while (have := math.prod(source[d] for d in ours)) != (need := math.prod(target[d] for d in theirs)):
            if not given and not wanted:  # the formulas differ, and the sizes are assumed to be equal
                break
            takes_ours = given and (not wanted or typical(have) < typical(need))
            ours.append(given.pop(0)) if takes_ours else theirs.append(wanted.pop(0))
        offset = flatten(tuple(indices[d] for d in ours), tuple(source[d] for d in ours))
        for dim, index in zip(theirs, unflatten(offset, tuple(target[d] for d in theirs)), strict=True):
            result[dim] = index
    return tuple(result)


def _divisions(*indices: Affine) -> int:
    return sum(atom.kind != VAR for index in indices for atom, _ in index.terms)


@remembered
def merge_divided(indices: tuple[Affine, ...], shape: Shape) -> tuple[tuple[Affine, ...], Shape]:
    """The same element in a shape that has one dimension wherever two were indexed as ``n // c`` and ``n % c``."""
    dims = [(index, size) for index, size in zip(indices, shape, strict=True) if size != 1 or index != ZERO]
    for dim in reversed(range(len(dims) - 1)):
        (outer, rows), (inner, columns) = dims[dim : dim + 2]
        if _divisions(merged := flatten((outer, inner), (rows, columns))) < _divisions(outer, inner):
            dims[dim : dim + 2] = [(merged, rows * columns)]
    return tuple(index for index, _ in dims), tuple(size for _, size in dims)
