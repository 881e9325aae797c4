"""The table of the ops that turn a rounding error into another answer, and what each needs of its operands."""

from collections.abc import Callable

from xdsl.ir import Operation

from tilewright.graph.rewrite import made_by
from tilewright.graph.simplify import splat
from tilewright.ir import ttir
from tilewright.ir.tensor import Tensor
from tilewright.tenstorrent.exact import needs
from tilewright.tenstorrent.exact.needs import Need
from tilewright.tenstorrent.exact.traits import ROUNDINGS, Survey, floats_read
from tilewright.tenstorrent.limits import MOVES

Wants = list[tuple[Tensor, Need]]
Sink = Callable[[Operation, Survey], Wants]

#: An exponent multiplies the relative error of its base.
_LARGEST_MILD_EXPONENT = 4


def _all(need: Need) -> Sink:
    return lambda op, _: [(x, need) for x in floats_read(op)]


def _cast(op: Operation, survey: Survey) -> Wants:
    return [] if Tensor(op.results[0]).dtype.is_float else _all(needs.INDEX)(op, survey)


def _comparison(op: Operation, survey: Survey) -> Wants:
    """Rounding moves nothing across zero, and an upload keeps a finite number finite."""
    is_safe = any(splat(x) in (0, x.dtype.lowest, x.dtype.highest) for x in floats_read(op))
    return _all(needs.SIGN if is_safe else needs.COMPARISON)(op, survey)


def _ranking(op: Operation, survey: Survey) -> Wants:
    """Sorted values are right however their ties fall, so only the indices count."""
    return _all(needs.RANKING)(op, survey) if op.results[-1].first_use else []


def _logarithm(op: Operation, survey: Survey) -> Wants:
    """It is small near 1, where bf16 is not fine. That of a total, as in log-softmax, needs only its rough size."""
    source = Tensor(op.operands[0])
    while made := made_by(source, *MOVES):
        source = made.operands[0]
    return _all(needs.MAGNITUDE if made_by(source, ttir.Sum, ttir.Mean) else needs.POLE)(op, survey)


def _logarithm_of_one_more(op: Operation, survey: Survey) -> Wants:
    return [(x, needs.POLE) for x in floats_read(op) if not survey[x].is_nonnegative]


def _quotient(op: Operation, _: Survey) -> Wants:
    return [(divisor, needs.MAGNITUDE) for divisor in floats_read(op)[1:]]


def _power(op: Operation, survey: Survey) -> Wants:
    exponent = splat(Tensor(op.operands[1]))
    is_mild = exponent is not None and abs(exponent) <= _LARGEST_MILD_EXPONENT
    return _all(needs.MAGNITUDE if is_mild else needs.POWER)(op, survey)


SINKS: dict[type[Operation], Sink] = {
    ttir.Typecast: _cast,
    **dict.fromkeys(ROUNDINGS, _all(needs.INDEX)),
    **dict.fromkeys((ttir.Sin, ttir.Cos, ttir.Tan, ttir.Asin, ttir.Acos), _all(needs.ANGLE)),
    **dict.fromkeys((ttir.Eq, ttir.Ne, ttir.Lt, ttir.Le, ttir.Gt, ttir.Ge), _comparison),
    ttir.Sign: _all(needs.SIGN),
    **dict.fromkeys((ttir.Argmax, ttir.Sort, ttir.MaxPool2dWithIndices), _ranking),
    ttir.Log: _logarithm,
    ttir.Log1P: _logarithm_of_one_more,
    ttir.Div: _quotient,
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
