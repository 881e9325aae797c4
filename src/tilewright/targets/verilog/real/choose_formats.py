"""The pass that gives each value a format, and fits each function to its formats."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import OptionError, UnsupportedError
from tilewright.ir.locations import at
from tilewright.ir.passes import Pass
from tilewright.loops.expr import CONSTANT, GUARD, LOAD, Array, Expr, Storage, make, replaced, walk
from tilewright.targets.verilog.arithmetic.approximation import MOST_PRECISION, Approximation, TooManySegmentsError
from tilewright.targets.verilog.arithmetic.functions import FunctionUnit
from tilewright.targets.verilog.arithmetic.numbers import join
from tilewright.targets.verilog.formats import Fixed, Float, Integer, RealFormat, Word, integer_bits
from tilewright.targets.verilog.real import kernels as real
from tilewright.targets.verilog.real.expressions import VARIABLE, Function, Recovery
from tilewright.targets.verilog.real.host import function_of
from tilewright.targets.verilog.real.intervals import Interval, Intervals
from tilewright.targets.verilog.real.kernels import REAL, Formulas, Kernel, Tensor, formulas_in, hold
from tilewright.targets.verilog.real.ranges import scores_in, span_of

#: Beyond a tensor's own, for the values within a formula.
_MORE_BITS, _MORE_FIXED_BITS = 2, 4
_HEADROOM = 1.25
_UNBOUNDED = Interval()
#: A function whose table needs a range covers so many times that: the first of these that stays clear of its poles.
_DOMAINS = 2, _HEADROOM
_WIDEST_INTEGER, _HUGE, _FAR = 66, 1e30, 2.0**24


@lru_cache(maxsize=64)
def _fitted(
    body: Expr, source: RealFormat, out: RealFormat, precision: int, error: float, domain: Interval
) -> FunctionUnit | None:
    try:
        return FunctionUnit.fitted(Approximation(function_of(body), source, out, precision, error, domain))
    except TooManySegmentsError:
        return None


def _make(op: str, args: tuple[Expr, ...], format: Any, data: Any = None) -> Expr:
    """A format stands where an expression has its type."""
    return make(op, args, format, data)


def _converted(x: Any, format: Any) -> Expr:
    return x if x.dtype == format else _make(real.CONVERT, (x,), format)


class _KernelFormats:
    def __init__(self, kernel: Kernel, owner: "_Formats") -> None:
        self._kernel, self._owner = kernel, owner
        self._sure, self._likely = (Intervals(kernel, each) for each in (owner.sure, owner.likely))
        self._uses = Counter(arg for x in {x for root in kernel.roots for x in walk(root)} for arg in x.args)
        self._stored = owner.store(kernel.result.storage, self._sure.of(kernel.body))
        wanted = owner.formulas.tensors[kernel.result.storage].wanted
        #: What the formats within it are derived from.
        self._base: Any = self._stored.dtype if kernel.result.dtype.is_float else wanted
        self._base = Float(8, self._base.width - 1) if isinstance(self._base, Word) else self._base
        self.typed = cache(self._typed)

    def _working(self, x: Expr, terms: Sequence[Sequence[Any]] = ()) -> RealFormat:
        """For a value within the formula. If it is the sum of these terms, it needs no more bits than they give."""
        if isinstance(base := self._base, Float):
            return Float(max(base.exponent, min(base.exponent + _MORE_BITS, 8)), min(base.mantissa + _MORE_BITS, 52))
        sure, likely = (self._integer_bits(each.of(x)) for each in (self._sure, self._likely))
        # Past this, even one ulp times the value would saturate the result.
        most = max(base.integer, 0) + base.width + _MORE_FIXED_BITS
        is_exact = terms and all(isinstance(each.dtype, Fixed) for term in terms for each in term)
        integer = min(
            sure,
            _WIDEST_INTEGER if is_exact or x.op == real.CONVERT else max(most, likely * (likely < _WIDEST_INTEGER)),
        )
        fraction = max(base.fraction, base.width - likely * (likely < most)) + _MORE_FIXED_BITS
        if is_exact:
            fraction = min(
                max(sum(each.dtype.fraction for each in term) for term in terms), max(fraction, 2 * base.fraction)
            )
        return Fixed(max(integer, 2 - fraction), 0 if x.op == real.CONVERT else fraction)

    @staticmethod
    def _integer_bits(bounds: Interval) -> int:
        return integer_bits(*(_HEADROOM * each for each in bounds)) if bounds.size < 1e300 else _WIDEST_INTEGER

    def _constant(self, value: float, *, is_final: bool) -> Expr:
        """One that stands for infinity, as in a mask, stays as far out as it can without becoming one."""
        base, is_huge = self._base, is_final or abs(value) > _HUGE
        if isinstance(base, Float):
            value = float(np.clip(value, *base.bounds)) if is_huge and math.isfinite(value) else value
            is_exact = is_final or math.isnan(value) or base.decode(base.encode(value)) == value
            format = base if is_exact else self._working(VARIABLE)
        else:
            edge = max(-base.bounds[0], _FAR)
            value = (
                float(np.clip(np.nan_to_num(value), *(base.bounds if is_final else (-edge, edge))))
                if is_huge or math.isnan(value)
                else value
            )
            integer = integer_bits(value * _HEADROOM, value * _HEADROOM) if value else 2
            fractions = range(2 - integer, base.width + _MORE_BITS - integer + 1)
            format = Fixed(integer, next((n for n in fractions if math.ldexp(value, n).is_integer()), fractions[-1]))
        return _make(CONSTANT, (), format, float(format.decode(format.encode(value))))

    def _comparison(self, x: Expr) -> Expr:
        """In fixed point, the ends of a format stand for the infinities."""
        args: Any = list(map(self.typed, x.args))
        for side, (old, other) in enumerate(zip(x.args, args[::-1], strict=True)):
            if old.op == CONSTANT and math.isinf(old.data) and isinstance(other.dtype, Fixed):
                args[side] = _make(CONSTANT, (), other.dtype, other.dtype.bounds[old.data > 0])
        return _make(x.op, tuple(args), Integer(1), x.data)

    def _function(self, x: Expr, out: RealFormat, *, is_final: bool) -> Expr:
        function, argument, error = x.data, self.typed(x.args[0]), self._owner.settings.function_error
        source: Any = argument.dtype
        precision = min(out.precision, self._base.precision + _MORE_BITS)
        apart = replaced(Recovery([function.body], joins_functions=False).real(function.body), VARIABLE, x.args[0])
        if precision > MOST_PRECISION and apart is x:
            raise UnsupportedError(
                f"{function.name} has at most {MOST_PRECISION - _MORE_BITS} bits, and {self._base} has more"
            )
        is_tried = precision <= MOST_PRECISION and (apart is x or function.is_smooth or Approximation.tries_all(source))
        (low, high), sure = self._likely.of(x.args[0]), self._sure.of(x.args[0])
        spares = [(times - 1) * max(-low, high) for times in _DOMAINS]
        likely = [Interval(max(low - spare, sure.low), min(high + spare, sure.high)) for spare in spares]
        for domain in dict.fromkeys([_UNBOUNDED, *([sure, *likely] if apart is x else ())]) if is_tried else ():
            if unit := _fitted(function.body, source, out, precision, error, domain):
                return _make(real.FUNCTION, (argument,), out, Function(function.body, unit))
        if apart is x:
            hint = "give calibration that stays clear of its poles; or a narrower format, or a larger function_error"
            raise UnsupportedError(
                f"{function.name} needs too large a table for all values of {source}\n  hint: {hint}"
            )
        return self.typed(apart, is_final)

    def _total(self, x: Expr, format_for: Any) -> Expr:
        fold = self._kernel.fold
        assert fold
        terms = [[self.typed(each) for each in fold.factors], *([[self.typed(fold.start)]] if fold.start else [])]
        if fold.combiner in (real.SUM, real.MUL):
            return _make(x.op, (), format_for(terms) if fold.combiner == real.SUM else self._working(x))
        return _make(x.op, (), terms[0][0].dtype)

    def _typed(self, x: Expr, is_final: bool = False) -> Expr:
        """A value ``is_final`` if only exact ops lie between it and the store, so that it can be rounded for that."""
        is_stored, is_final = is_final, is_final and self._uses[x] <= 1 and x.dtype.is_float

        def format_for(terms: Sequence[Sequence[Expr]] = ()) -> Any:
            return self._base if is_final else self._working(x, terms)

        if x.op == LOAD:
            load = self._owner.storages[x.data.array.storage].flat.at_offset(x.data.offset)
            return _make(LOAD, tuple(map(self.typed, x.args)), load.dtype, load.data)
        if x.op == real.TOTAL:
            return self._total(x, format_for)
        if x.op == real.FUNCTION:
            return self._function(x, format_for(), is_final=is_final)
        if x.op == real.COMPARE:
            return self._comparison(x)
        passes_on = is_final and x.op in (real.SELECT, GUARD, real.MAX, real.MIN)
        args: Any = tuple(self.typed(arg, True) if passes_on else self.typed(arg) for arg in x.args)
        if not x.dtype.is_float:
            return _make(x.op, args, Integer(x.dtype.bits), x.data)
        if x.op == CONSTANT:
            return self._constant(x.data, is_final=is_stored)
        if x.op in real.ROUNDING:
            terms = real.terms_of(x, args) if x.op in (real.ADD, real.MUL, real.FMA, real.SUM) else ()
            data = (
                (x.data[0], 2 * self._base.precision + self._owner.settings.guard_bits) if x.op == real.SUM else x.data
            )
            return _make(x.op, args, format_for(terms), data)
        format: Any = join(*(arg.dtype for arg in args[x.op == real.SELECT :]))
        if x.op in (real.NEG, real.ABS):
            return _make(
                x.op, args, Fixed(format.integer + 1, format.fraction) if isinstance(format, Fixed) else format
            )
        format = self._base if is_final else format
        return _make(x.op, (*args[:-2], *(_converted(arg, format) for arg in args[-2:])), format, x.data)

    def kernel(self) -> Kernel:
        old, fold = self._kernel, self._kernel.fold
        body = _converted(self.typed(old.body, True), self._stored.dtype)
        new = replace(old, result=Array(self._stored, old.result.shape), body=body)
        if fold is None:
            return new
        factors = tuple(
            self.typed(x) if fold.combiner == real.SUM else _converted(self.typed(x), new.total.dtype)
            for x in fold.factors
        )
        precision = (self._base.precision + self._owner.settings.guard_bits) * (fold.combiner == real.SUM)
        return replace(
            new, fold=fold._replace(factors=factors, start=fold.start and self.typed(fold.start), precision=precision)
        )


class _Formats:
    def __init__(self, formulas: Formulas, settings: "ChooseFormats") -> None:
        self.formulas, self.settings = formulas, settings
        self.storages: dict[Storage, Storage] = {}
        measured = [*formulas.inputs.values(), *(each.result.storage for each in formulas.kernels)]
        if settings.ranges is not None and len(settings.ranges) != len(measured):
            raise OptionError("the ranges are for another model or other options; give calibration instead")
        self._measured = {x: Interval(*pair) for x, pair in zip(measured, settings.ranges or (), strict=False)}
        self._scores = scores_in(formulas)
        #: The bounds that hold for any input, and those that calibration makes likely.
        self.sure: dict[Storage, Interval] = {}
        self.likely: dict[Storage, Interval] = {}

    def store(self, old: Storage, bounds: Interval = _UNBOUNDED) -> Storage:
        tensor = self.formulas.tensors[old]
        format: Any = tensor.wanted if old.dtype.is_float else Integer(old.dtype.bits)
        likely = self._measured.get(old, bounds)
        if isinstance(format, Word):
            if not likely.size < 1e300:
                hint = f"give calibration, or a format with its own point, such as q4.{max(format.width - 4, 0)}"
                raise OptionError(f"{format} needs the range of {tensor.name}, which has no bound\n  hint: {hint}")
            room = _HEADROOM if old in self._measured and tensor.values is None else 1
            integer = integer_bits(*(each * room for each in likely)) if likely.size else 1
            if integer > _WIDEST_INTEGER:
                raise OptionError(f"{tensor.name} reaches {likely.size:.3g}, which is too large for fixed point")
            format = Fixed(integer, format.width - integer)
        if isinstance(format, Fixed):
            ulp = 2.0**-format.fraction
            bounds = Interval(*(float(x) for x in np.clip([bounds.low - ulp, bounds.high + ulp], *format.bounds)))
        self.sure[old], self.likely[old] = bounds, self._measured.get(old, bounds)
        return self.storages.setdefault(old, Storage(old.size, format))

    def _coefficients(self, old: Storage, tensor: Tensor) -> Tensor:
        assert tensor.values is not None
        values = tensor.values.astype(np.float64)
        self._measured[old] = span_of(values, are_scores=old in self._scores)
        format: Any = self.store(old, Interval.around(float(values.min()), float(values.max()))).dtype
        if isinstance(format, Float):  # a mask's lowest f32 must not become an infinity
            return tensor._replace(values=np.where(np.isfinite(values), np.clip(values, *format.bounds), values))
        return tensor

    def chosen(self) -> Formulas:
        old = self.formulas
        tensors = {x: each if each.values is None else self._coefficients(x, each) for x, each in old.tensors.items()}
        inputs, kernels = {position: self.store(storage) for position, storage in old.inputs.items()}, []
        for kernel in old.kernels:
            try:
                kernels.append(_KernelFormats(kernel, self).kernel())
            except UnsupportedError as error:
                reason, _, hint = str(error).partition("\n")
                raise UnsupportedError(f"{reason}{at(kernel.location)}\n{hint}".strip()) from None
        outputs, twins = [self.storages[x] for x in old.outputs], {new: x for x, new in self.storages.items()}
        return Formulas(
            old.items,
            inputs,
            kernels,
            outputs,
            {self.storages[x]: each for x, each in tensors.items()},
            old.exact,
            twins,
        )


class ChooseFormats(Pass):
    """Gives each value of the real formulas a number format, and each function its tables."""

    name = "choose-formats"
    takes = REAL
    function_error: float = 1.0
    guard_bits: int = 1
    #: From `measure_ranges`.
    ranges: Sequence[Sequence[float]] | None = None

    def apply(self, module: ModuleOp) -> None:
        hold(module, _Formats(formulas_in(module), self).chosen())
