"""What the passes on nests can know of a size that comes at run time. For a fixed size, each answer is exact.

What makes code right must be proved for the whole range. What only makes it fast goes by a `typical` size. A plain
comparison is neither: it becomes an assumption, and a call that breaks one has to be compiled.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from tilewright.dtypes import Size
from tilewright.ir.parameters.assumptions import if_any, in_force
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.sizes import content, divided, expression_of, is_symbolic, size_of

_TYPICAL = 256  # tiles suit a size as large as this, and a smaller one just fills fewer of them
_LARGEST_BATCH = 16
_F = TypeVar("_F", bound=Callable[..., Any])


def remembered(function: _F) -> _F:
    """A cache, whose entries hold only for the ranges that they were found under."""
    cached = lru_cache(maxsize=1 << 14)(lambda _, *args: function(*args))
    return cast(_F, wraps(function)(lambda *args: cached(if_any(), *args)))


@remembered
def _is_never_negative(size: Any) -> bool:
    """Either by intervals, or since no term is negative once each factor is counted from its least value."""
    if in_force().bounds(expression_of(size))[0] >= 0:
        return True
    lows = {factor: in_force().bounds(factor)[0] for monomial in size.terms for factor in monomial}
    if -math.inf in lows.values():
        return False
    shifted: Any = sum(
        k * math.prod(size_of(each) + lows[each] for each in monomial) for monomial, k in size.terms.items()
    )
    return all(k >= 0 for k in shifted.terms.values())


def at_least(size: Size, least: Size = 0) -> bool:
    """Whether that is so for all sizes in range."""
    margin = size - least
    return _is_never_negative(margin) if is_symbolic(margin) else margin >= 0


def is_negative(size: Size) -> bool:
    """For a stride, whose sign is the same for all sizes. One that may also be 0 counts as either."""
    return not at_least(size) and (at_least(0, size) or size < 0)


def is_several(size: Size) -> bool:
    """Whether it may be more than 1."""
    return is_symbolic(size) or size > 1


def exactly(size: Size, divisor: Size) -> Size | None:
    """The quotient, if there is never a remainder."""
    quotient, rest = divided(size, divisor)
    return quotient if not is_symbolic(rest) and not rest else None


def divides(divisor: Size, size: Size) -> bool:
    return exactly(size, divisor) is not None


def common_factor(a: Size, b: Size) -> Size:
    """The greatest, for numbers."""
    if not is_symbolic((a, b)):
        return math.gcd(a, b)
    number, units = math.gcd(content(a), content(b)), [x // content(x) for x in (a, b)]
    return number * next((unit for unit in units if divides(unit, a) and divides(unit, b)), 1)


def floor_quotient(size: Size, divisor: Size) -> Size:
    """As ``//``, but it also sees that ``(m * n - 1) // n`` is ``m - 1``."""
    if is_symbolic(divisor):
        quotient, rest = divided(size, divisor)
        for step in (0, -1):
            if at_least(rest, step * divisor) and at_least((step + 1) * divisor - 1, rest):
                return cast(Size, quotient + step)
    return size // divisor


def ceildiv(size: Size, step: Size) -> Size:
    return (size + step - 1) // step


def _at(point: Evaluator, size: Size) -> int:
    try:
        return cast(int, point(expression_of(size)))
    except ValueError:  # the model does not allow those sizes, and this one divides by zero
        return in_example(size)


@remembered
def _typical_point() -> Evaluator:
    known = in_force()
    point = Evaluator({name: max(each.example, min(each.most, _TYPICAL)) for name, each in known.ranges.items()})
    equations = [each for each in (*known.conditions, *known.requirements) if each.data.kind == "=="]
    with suppress(ValueError):
        if all(map(point, equations)):
            return point
    return known.example


def typical(size: Size) -> int:
    return _at(_typical_point(), size) if is_symbolic(size) else size


def typical_extent(size: Size) -> int:
    """A difference of two sizes can be 0 or less where both are typical."""
    return found if (found := typical(size)) > 0 else max(in_example(size), 1)


def in_example(size: Size) -> int:
    """The example is the one call that is known to meet every assumption."""
    return in_force().example(expression_of(size)) if is_symbolic(size) else size


@remembered
def _modest_point() -> Evaluator:
    ranges = in_force().ranges.items()
    return Evaluator({name: x.example if x.example > _LARGEST_BATCH else max(x.least, 1) for name, x in ranges})


def modest(size: Size) -> int:
    """As small as it is likely to be: a parameter whose example is as small as a batch may well be 1."""
    return max(_at(_modest_point(), size), 1) if is_symbolic(size) else size
