"""A 32-bit integer as a sum of known terms. That shows which addresses are neighbours, and which tests must hold."""

import math
from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import SSAValue

LOWEST, HIGHEST = -(1 << 31), (1 << 31) - 1


def wrapped(number: int) -> int:
    return (number - LOWEST) % (1 << 32) + LOWEST


def fits(low: int, high: int) -> bool:
    return low >= LOWEST and high <= HIGHEST


@dataclass(frozen=True, eq=False)
class Atom:
    value: SSAValue
    low: int
    high: int
    #: A power of two that divides it.
    factor: int
    #: Its loop's depth, whether it differs among threads, and a serial number. Terms are added in this order.
    order: tuple[int, bool, int]


@dataclass(frozen=True)
class Sum:
    """Its arithmetic wraps, as the machine's does."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    def __add__(self, other: "Sum | int") -> "Sum":
        if isinstance(other, int):
            return Sum(self.terms, wrapped(self.constant + other))
        if not (self.terms and other.terms):
            return Sum(self.terms or other.terms, wrapped(self.constant + other.constant))
        scales = dict(self.terms)
        for atom, scale in other.terms:
            scales[atom] = wrapped(scales.get(atom, 0) + scale)
        terms = sorted((term for term in scales.items() if term[1]), key=lambda term: term[0].order)
        return Sum(tuple(terms), wrapped(self.constant + other.constant))

    def __mul__(self, by: int) -> "Sum":
        terms = ((atom, wrapped(scale * by)) for atom, scale in self.terms)
        return Sum(tuple(term for term in terms if term[1]), wrapped(self.constant * by))

    def __sub__(self, other: "Sum | int") -> "Sum":
        return self + other * -1

    @property
    def variable(self) -> "Sum":
        return Sum(self.terms)

    @cached_property
    def reach(self) -> tuple[int, int]:
        """Its bounds, if nothing wrapped."""
        ends = [sorted((atom.low * scale, atom.high * scale)) for atom, scale in self.terms]
        return sum(low for low, _ in ends) + self.constant, sum(high for _, high in ends) + self.constant

    @property
    def is_exact(self) -> bool:
        return fits(*self.reach)

    @property
    def bounds(self) -> tuple[int, int]:
        return self.reach if self.is_exact else (LOWEST, HIGHEST)

    @property
    def is_natural(self) -> bool:
        return self.bounds[0] >= 0

    @property
    def step(self) -> int:
        """It divides each term; with no terms it is 0."""
        return math.gcd(*(atom.factor * scale for atom, scale in self.terms))

    @property
    def factor(self) -> int:
        common = math.gcd(self.step, self.constant, 1 << 30)
        return common & -common
