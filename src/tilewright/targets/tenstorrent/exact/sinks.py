"""The table of the ops that turn a rounding error into another answer, and what each needs of its operands."""

from collections.abc import Callable

from xdsl.ir import Operation

from tilewright.graph.rewrite import made_by
from tilewright.graph.simplify import splat
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor
from tilewright.targets.tenstorrent.exact import needs
from tilewright.targets.tenstorrent.exact.needs import Need
from tilewright.targets.tenstorrent.exact.traits import ROUNDINGS, Survey, before_moves, floats_read, is_epsilon

Wants = list[tuple[Tensor, Need]]
Sink = Callable[[Operation, Survey], Wants]

#: An exponent multiplies the relative error of its base.
_LARGEST_MILD_EXPONENT = 4
_LARGEST_COUNT = 256


def _all(need: Need) -> Sink:
    return lambda op, _: [(x, need) for x in floats_read(op)]


def _comparison(op: Operation, survey: Survey) -> Wants:
    """Rounding moves nothing across zero, and an upload keeps a finite number finite."""
    is_safe = any(splat(x) in (0, x.dtype.lowest, x.dtype.highest) for x in floats_read(op))
    return _all(needs.SIGN if is_safe else needs.COMPARISON)(op, survey)


def _ranking(op: Operation, survey: Survey) -> Wants:
    """Sorted values are right however their ties fall, so only the indices count."""
    return _all(needs.RANKING)(op, survey) if op.results[-1].first_use else []


def _logarithm(op: Operation, survey: Survey) -> Wants:
    """It is small near 1, where bf16 is not fine. That of a total, as in log-softmax, needs only its rough size."""
    is_total = made_by(before_moves(Tensor(op.operands[0])), ttir.Sum, ttir.Mean)
    return _all(needs.MAGNITUDE if is_total else needs.POLE)(op, survey)


def _may_be_a_count(x: Tensor) -> bool:
    """Whether it is a long total of an argument, which may be a mask of floats."""
    made = made_by(total := before_moves(x), ttir.Sum, ttir.Cumsum)
    if not made or made_by(before_moves(terms := made.operands[0])):
        return False
    count = terms.shape[made.settings["dim"]] if made.op is ttir.Cumsum else terms.size // (total.size or 1)
    return bool(count > _LARGEST_COUNT)


def _difference(op: Operation, survey: Survey) -> Wants:
    """What is left of 1 - cos(x), of (x + eps) - x or of two counts may be below bf16's last bit.

    After a layer, such a difference is a gate, whose small values do not count.
    """
    terms = floats_read(op)
    computed = [made for x in survey.varying(op) if (made := made_by(x))]
    if not computed or survey[Tensor(op.results[0])].depth:
        return []
    is_guarded = any(made.op is ttir.Add and any(map(is_epsilon, made.operands)) for made in computed)
    if is_guarded or 1 in map(splat, terms):
        return _all(needs.MARGIN)(op, survey)
    return _all(needs.COUNT)(op, survey) if any(map(_may_be_a_count, terms)) else []


def _exponential(op: Operation, survey: Survey) -> Wants:
    return [(x, needs.BIAS) for x in floats_read(op) if survey[x].is_ramp]


def _power(op: Operation, survey: Survey) -> Wants:
    exponent = splat(Tensor(op.operands[1]))
    is_mild = exponent is not None and abs(exponent) <= _LARGEST_MILD_EXPONENT
    return _all(needs.MAGNITUDE if is_mild else needs.POWER)(op, survey)


SINKS: dict[type[Operation], Sink] = {
    ttir.Typecast: lambda op, survey: [] if Tensor(op.results[0]).dtype.is_float else _all(needs.INDEX)(op, survey),
    **dict.fromkeys(ROUNDINGS, _all(needs.INDEX)),
    **dict.fromkeys((ttir.Sin, ttir.Cos, ttir.Tan), _all(needs.ANGLE)),
    **dict.fromkeys((ttir.Asin, ttir.Acos), _all(needs.ARC)),
    **dict.fromkeys((ttir.Eq, ttir.Ne, ttir.Lt, ttir.Le, ttir.Gt, ttir.Ge), _comparison),
    ttir.Sign: _all(needs.SIGN),
    **dict.fromkeys((ttir.Argmax, ttir.Sort, ttir.MaxPool2dWithIndices), _ranking),
    ttir.Log: _logarithm,
    ttir.Log1P: lambda op, survey: [(x, needs.POLE) for x in floats_read(op) if not survey[x].is_nonnegative],
    ttir.Subtract: _difference,
    **dict.fromkeys((ttir.Softmax, ttir.Exp), _exponential),
    ttir.Div: lambda op, _: [(divisor, needs.MAGNITUDE) for divisor in floats_read(op)[1:]],
    **dict.fromkeys((ttir.Sqrt, ttir.Rsqrt, ttir.Reciprocal, ttir.Atan2), _all(needs.MAGNITUDE)),
    ttir.Pow: _power,
    **dict.fromkeys((ttir.Prod, ttir.Cumprod), _all(needs.POWER)),
    ttir.BitcastConvert: _all(needs.BITS),
}


def wants_of(op: Operation, survey: Survey) -> Wants:
    """A loop or a branch counts as one op, which needs all that it reads if there is a sink in it."""
    if op.regions:
        has_sink = any(type(each) in SINKS and floats_read(each) for each in op.walk())
        return _all(needs.BRANCH)(op, survey) if has_sink else []
    return SINKS[type(op)](op, survey) if type(op) in SINKS else []
