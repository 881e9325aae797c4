"""A formula to improve, what is asked of the search, and what it finds. Importing this needs no extra."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import F64, DType
from tilewright.egraph.rules import Rule
from tilewright.egraph.terms import Term, call

#: Values of any float type are held in f64.
Floats: TypeAlias = NDArray[np.float64]
#: For each variable, its value at each point.
Points: TypeAlias = Mapping[str, Floats]
#: The ways to draw points that results are given for: every bit pattern alike, and evenly over a range.
BITS, UNIFORM = "bits", "uniform"


class Formula(NamedTuple):
    variables: tuple[str, ...]
    body: Term
    dtype: DType = F64
    precondition: Term = call("TRUE")
    #: What it is meant to compute, if that is not the body in real numbers.
    specification: Term | None = None


class Effort(NamedTuple):
    seed: int = 0
    #: For one formula; and the nodes of each of its e-graphs.
    seconds: float = 25
    nodes: int = 6000
    #: The user's.
    rules: tuple[Rule, ...] = ()
    #: The operators that the result must not bring in.
    lacking: tuple[str, ...] = ()


class Errors(NamedTuple):
    """In bits, at points that the search did not see."""

    points: Points
    before: Floats
    after: Floats


@dataclass(frozen=True)
class Improvement:
    formula: Formula
    #: The formula's own body, if nothing better was found.
    body: Term
    #: For `BITS`; and for `UNIFORM`, unless too few such points are valid.
    errors: Mapping[str, Errors]
    #: Before and after, in additions, along the costliest branch.
    costs: tuple[float, float]
    #: Why the search stopped, in words.
    stop: str
    #: It is not, if a limit on time was reached.
    is_repeatable: bool

    @property
    def remarks(self) -> list[str]:
        ways = {BITS: "over all bit patterns", UNIFORM: "over a uniform range"}
        errors = (f"{x.before.mean():.1f} -> {x.after.mean():.1f} {ways[way]}" for way, x in self.errors.items())
        cost = f"cost: {self.costs[0]:g} -> {self.costs[1]:g}"
        return [f"bits of error: {', '.join(errors) or 'not measured'}", cost, f"the search stopped: {self.stop}"]


class NoPointsError(ValueError):
    """Its text follows a name for the formula."""
