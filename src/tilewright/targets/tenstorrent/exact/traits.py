"""Works forward through a function, to find what each value has to lose in bf16."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import BlockArgument, Operation, SSAValue

from tilewright.dtypes import BF16, BOOL, Number
from tilewright.graph.const_eval import fixed_values
from tilewright.graph.hoist import MOVES
from tilewright.graph.rewrite import made_by
from tilewright.graph.simplify import splat
from tilewright.ir import host, ttir
from tilewright.ir.control import is_plumbing, read_by
from tilewright.ir.functions import resident
from tilewright.ir.tensor import Tensor
from tilewright.targets.tenstorrent.exact.needs import COUNT, MARGIN, Depth, Need

PRODUCTS = (ttir.Matmul, ttir.Linear)
SUMS = (ttir.Add, ttir.Subtract)
TOTALS = (ttir.Sum, ttir.Mean, ttir.Cumsum)
ROUNDINGS = (ttir.Floor, ttir.Ceil, ttir.Trunc, ttir.Remainder)
#: Each element of the result is an element of an operand, or zero, or the negative of one.
SELECTIONS = (*MOVES, ttir.Reverse, ttir.MeshShard, ttir.Typecast, ttir.Where, ttir.Gather, ttir.Embedding)
SELECTIONS += (ttir.Maximum, ttir.Minimum, ttir.Max, ttir.Min, ttir.Neg, ttir.Abs, ttir.Relu)  # type: ignore[assignment]
#: The error of each is relative to its operands' errors.
SCALINGS = (ttir.Multiply, ttir.Div, ttir.Sqrt, ttir.Rsqrt, ttir.Reciprocal)
#: ttnn has no kernel for these that is exact in f32, so after a layer they count as part of it.
FINISHES = (ttir.LayerNorm, ttir.RMSNorm, ttir.MaxPool2d, ttir.AvgPool2d, ttir.Erfc, ttir.Embedding)

#: A product of so few terms, such as an outer one or a change of coordinates, is arithmetic and not a layer.
_FEW_TERMS = 4
_LONGEST_MILD_RAMP = 32
_LARGEST_EPSILON = 2.0**-8
_CONVOLUTIONS = (ttir.Conv2d, ttir.Conv3d)
_FUSED = (ttir.Attention, host.DecodeAttention, host.TileKernel)
#: Where these are flat, a result is known far better than its operand: sigmoid(7 ± 0.03) is 0.99909 ± 0.00003.
_FLATTENING = (ttir.Sigmoid, ttir.Tanh, ttir.Softmax, ttir.Erf, ttir.Hardsigmoid, ttir.Softsign, ttir.Atan, ttir.Atan2)
_FLATTENING += (ttir.Exp, ttir.Expm1, ttir.Log, ttir.Log1P, ttir.Sin, ttir.Cos, ttir.Pow)  # type: ignore[assignment]
_NEVER_NEGATIVE = (ttir.Abs, ttir.Exp, ttir.Relu, ttir.Relu6, ttir.Sigmoid, ttir.Softmax, ttir.Sqrt, ttir.Rsqrt)
_KEEP_SIGNS = (*SELECTIONS, *SCALINGS, *TOTALS, *PRODUCTS, ttir.Add, ttir.AvgPool2d, ttir.MaxPool2d, ttir.AllReduce)


@dataclass(frozen=True)
class Traits:
    depth: Depth = Depth.NONE
    #: The same along paths of floats alone, since an integer or a bool carries no error.
    float_depth: Depth = Depth.NONE
    #: It carries a layer's error, so rounding it costs little more.
    is_estimate: bool = False
    #: bf16 holds it exactly.
    fits: bool = False
    is_nonnegative: bool = False
    #: It was an integer or a bool, or was rounded to one. So a total of it is a count even if it is an estimate.
    is_whole: bool = False
    #: Why its last bits count even if no sink reads it: it is made of whole numbers, or is just inside a bound.
    fragility: Need | None = None
    #: It grows along a sequence, as positions do, so it may be far larger than the differences that count.
    is_ramp: bool = False


def floats_read(op: Operation) -> list[Tensor]:
    return [x for x in map(Tensor, read_by(op)) if x.dtype.is_float]


def before_moves(x: Tensor) -> Tensor:
    while made := made_by(x, ttir.Reshape, ttir.Permute, ttir.Broadcast, ttir.SliceStatic):
        x = made.operands[0]
    return x


def is_epsilon(x: Tensor) -> bool:
    return 0 < (splat(x) or 0) < _LARGEST_EPSILON


def is_layer(op: Operation) -> bool:
    if isinstance(op, PRODUCTS):
        left = Tensor(op.operands[0])
        return left.shape[-2 if op.settings["transpose_a"] and left.rank > 1 else -1] > _FEW_TERMS
    return isinstance(op, _CONVOLUTIONS + _FUSED)


def _gives_estimates(op: Operation) -> bool:
    return is_layer(op) or isinstance(op, FINISHES)


def _fits(number: Number) -> bool:
    return math.isnan(number) or BF16.convert(number) == number


def _is_margin(x: Tensor) -> bool:
    """Whether it is a bound such as 1 - 1e-4, which bf16 would round to the whole number that it is to avoid."""
    bound = splat(x) or 0
    return math.isfinite(bound) and bound != round(bound) and BF16.convert(bound) == round(bound)


class Survey:
    """The traits of a function's values."""

    def __init__(self, function: func.FuncOp) -> None:
        self.ops = [op for op in list(function.body.block.ops)[:-1] if not is_plumbing(op)]
        self.fixed, self.resident = fixed_values(function), resident(function)
        self._traits: dict[SSAValue, Traits] = {x: self._of_argument(x) for x in function.args}
        for op in self.ops:
            self._traits |= {result: self._of_result(op, Tensor(result)) for result in op.results}

    def __getitem__(self, x: Tensor) -> Traits:
        return self._traits[x.value]

    def suffers(self, x: Tensor, need: Need) -> bool:
        """Whether bf16 would take from it something that the need could have had."""
        traits, source = self[x], before_moves(x).value.owner
        if traits.fits or not traits.is_estimate or traits.float_depth <= need.reach:
            return not traits.fits
        return need.every_bit and need.is_thorough and isinstance(source, Operation) and not _gives_estimates(source)

    def varying(self, op: Operation) -> list[Tensor]:
        return [x for x in floats_read(op) if x.value not in self.fixed]

    def _of_argument(self, argument: BlockArgument) -> Traits:
        """What stays on the card is as far from the host as a deep layer's result."""
        held, fits = self.resident.get(argument), Tensor(argument).dtype is BF16
        return Traits(Depth.DEEP, Depth.DEEP, held.format != "f32", fits) if held else Traits(fits=fits)

    def _of_result(self, op: Operation, out: Tensor) -> Traits:
        if out.dtype.is_float and (number := splat(out)) is not None:
            return Traits(fits=_fits(number), is_nonnegative=number >= 0, is_whole=float(number).is_integer())
        depth, is_ramp = self._after(op, [self._traits[x].depth for x in read_by(op)]), self._is_ramp(op, out)
        if not out.dtype.is_float:
            return Traits(depth, is_ramp=is_ramp)
        float_depth = self._after(op, [self[x].float_depth for x in floats_read(op)])
        selects_whole = isinstance(op, SELECTIONS) and all(self[x].is_whole for x in floats_read(op))
        is_whole = selects_whole or isinstance(op, ttir.Floor | ttir.Ceil | ttir.Trunc | ttir.Arange)
        # After a layer, a model in bf16 is no more exact than the card is.
        fits = self._still_fits(op) or (out.dtype is BF16 and float_depth > Depth.NONE)
        is_estimate = float_depth > Depth.NONE and self._is_estimate(op, out)
        fragility = None if fits or is_estimate else self._fragility(op)
        return Traits(depth, float_depth, is_estimate, fits, self._is_nonnegative(op), is_whole, fragility, is_ramp)

    def _after(self, op: Operation, depths: Sequence[Depth]) -> Depth:
        before = max(depths, default=Depth.NONE)
        if op.results[0] in self.fixed:
            return Depth.NONE
        is_kept = isinstance(op, ttir.Embedding) and op.operands[0] in self.resident
        if is_kept or isinstance(op, _FUSED + ttir.COLLECTIVES) or (before and is_layer(op)):
            return Depth.DEEP
        if is_layer(op):
            return Depth.INPUTS if self.fixed.isdisjoint(op.operands) else Depth.LAYER
        return before

    def _is_ramp(self, op: Operation, out: Tensor) -> bool:
        if isinstance(op, ttir.Arange | ttir.Cumsum):
            return bool(out.shape[op.settings["dim" if op.operands else "arange_dimension"]] > _LONGEST_MILD_RAMP)
        is_linear = isinstance(op, (*SELECTIONS, *SUMS, *PRODUCTS, ttir.Multiply, ttir.Div)) and not is_layer(op)
        is_lookup = isinstance(op, ttir.Gather | ttir.Embedding)
        keeps_ramps = is_linear and not is_lookup and out.dtype is not BOOL
        return keeps_ramps and any(self._traits[x].is_ramp for x in op.operands)

    def _is_count(self, op: Operation) -> bool:
        """Whether it adds up whole numbers."""
        return isinstance(op, ttir.Sum | ttir.Cumsum) and any(self[x].is_whole for x in floats_read(op))

    def _still_fits(self, op: Operation) -> bool:
        if isinstance(op, ttir.Typecast) and not (source := Tensor(op.operands[0]).dtype).is_float:
            return source.bits <= 8
        if isinstance(op, ttir.Pad) and not _fits(op.settings["value"]):
            return False
        return isinstance(op, ttir.Sign) or (isinstance(op, SELECTIONS) and all(self[x].fits for x in floats_read(op)))

    def _is_bias(self, x: Tensor, out: Tensor) -> bool:
        """Whether it is a trained offset, which inference would have folded into the layer."""
        source = before_moves(x)
        return source.value in self.resident and source.size < out.size

    def _is_estimate(self, op: Operation, out: Tensor) -> bool:
        operands = floats_read(op)
        if _gives_estimates(op):
            return True
        # A running total, such as a phase, grows faster than its error.
        if op.regions or isinstance(op, (*_FLATTENING, ttir.Cumsum)) or self._is_count(op):
            return False
        if not any(self[x].is_estimate for x in operands):
            return False
        if isinstance(op, SUMS):  # a small estimate beside a large exact term, as a flow beside its grid, is finer
            return all(self[x].is_estimate or is_epsilon(x) or self._is_bias(x, out) for x in operands)
        return isinstance(op, SCALINGS + PRODUCTS) or all(self[x].is_estimate or self[x].fits for x in operands)

    def _is_nonnegative(self, op: Operation) -> bool:
        signs = [self[x].is_nonnegative for x in floats_read(op)]
        if isinstance(op, _NEVER_NEGATIVE) or (isinstance(op, ttir.Multiply) and op.operands[0] is op.operands[1]):
            return True
        if isinstance(op, ttir.Typecast) and not signs:
            return Tensor(op.operands[0]).dtype.lowest == 0
        if isinstance(op, ttir.Neg) or (isinstance(op, ttir.Pad) and op.settings["value"] < 0):
            return False
        return any(signs) if isinstance(op, ttir.Maximum) else isinstance(op, _KEEP_SIGNS) and all(signs)

    def _fragility(self, op: Operation) -> Need | None:
        operands = floats_read(op)
        was_integer = isinstance(op, ttir.Typecast) and not operands
        if was_integer or isinstance(op, (*ROUNDINGS, ttir.Arange)) or self._is_count(op):
            return COUNT
        if isinstance(op, ttir.Maximum | ttir.Minimum) and any(map(_is_margin, operands)):
            return MARGIN
        inherited = [self[x].fragility for x in self.varying(op) or operands if splat(x) is None]
        # Whole numbers keep their even steps when they are scaled, and not when they divide, as a loss's count does.
        is_scaled = isinstance(op, ttir.Div) and op.operands[1] in self.fixed
        is_arithmetic = is_scaled or isinstance(op, (*SUMS, *PRODUCTS, ttir.Multiply))
        inherits = isinstance(op, SELECTIONS) or (is_arithmetic and all(inherited))
        return next(filter(None, inherited), None) if inherits else None
