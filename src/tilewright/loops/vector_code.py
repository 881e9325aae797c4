"""Builds expressions over buffers. One that depends on the lane variable becomes a vector; the rest stay scalar."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from xdsl.dialects import arith, builtin, memref, vector
from xdsl.ir import Attribute, Block, SSAValue

from tilewright.dtypes import BOOL, I8, I32, INDEX, DType
from tilewright.ir.definition import FLAG, INT32, INT32_ARRAY, INT64_ARRAY
from tilewright.ir.parameters.sizes import is_symbolic, larger, smaller
from tilewright.ir.types import dense_attribute, dtype_of, memref_type, value_type
from tilewright.ir.upstream import GatherOp, PrefetchOp
from tilewright.loops.affine import DIV, VAR, Affine, Atom, variable
from tilewright.loops.code import Code, lanes_of
from tilewright.loops.expr import GUARD, LOAD, POSITION, RARELY, Array, Expr, Storage, affines, substitute
from tilewright.loops.scopes import Values
from tilewright.loops.sizes import at_least, floor_quotient, is_negative

LANE = 1000  # the lane's variable; the counters of loops come after it
#: Vectors with these strides are loaded whole and shuffled, rather than lane by lane.
SHORT_STRIDES = (-1, 2, 3, 4)
_KINDS = {"addf": "add", "addi": "add", "mulf": "mul", "muli": "mul", "andi": "and", "ori": "or"}


def stored_type(dtype: DType) -> DType:
    """A vector of i1 would be packed in memory, where a bool takes a byte."""
    return I8 if dtype is BOOL else dtype


@lru_cache(maxsize=1024)
def _steps(lanes: int, stride: int, dtype: DType) -> Attribute:
    return dense_attribute(np.arange(lanes, dtype=dtype.numpy) * stride, value_type(dtype, lanes))


@cache
def _kind(combiner: str) -> Attribute:
    name = combiner.removeprefix("arith.")
    return vector.CombiningKindAttr(vector.CombiningKindFlag(_KINDS.get(name, name)))


def lanes_in(index: Affine) -> int:
    return next((a.by for each in index.sums() for a, _ in each.terms if a.kind == VAR and a.of == LANE), 0)


class VectorCode(Code):
    def __init__(self, block: Block, cache_line_bytes: int) -> None:
        super().__init__(block)
        self._cache_line_bytes = cache_line_bytes
        self.buffers: dict[Storage, SSAValue] = {}
        self._counters: list[SSAValue] = []
        #: While a vector is built that may be short: how many of its lanes are in use.
        self._active: SSAValue | None = None

    @contextmanager
    def masked(self, active: SSAValue) -> Iterator[None]:
        """Within this, only so many lanes, and at least one, touch memory or can fail a check."""
        self._active = active
        yield
        self._active = None

    def _iota(self, lanes: int, stride: int = 1) -> SSAValue:
        return self.pure(arith.ConstantOp, (), value_type(INDEX, lanes), value=_steps(lanes, stride, INDEX))

    def mask(self, lanes: int) -> SSAValue:
        if self._active is None:
            return self.spread(self.constant(True, BOOL), lanes)
        numbers = self.pure(arith.ConstantOp, (), value_type(I32, lanes), value=_steps(lanes, 1, I32))
        return self.apply(
            "arith.cmpi", BOOL, numbers, self.apply("arith.index_cast", I32, self._active), predicate="slt"
        )

    def scratch(self, size: int) -> SSAValue:
        """So many bytes of the thread's own memory."""
        sizes = [self.constant(size)] if is_symbolic(size) else []
        properties = {"operandSegmentSizes": INT32_ARRAY.encode([len(sizes), 0])}
        return self.add(
            memref.AllocaOp.create(operands=sizes, result_types=[memref_type(size, I8)], properties=properties), 0
        )[0]

    def counter(self, value: SSAValue, extent: int) -> Affine:
        """A new variable for a loop's counter."""
        self._counters.append(value)
        return variable(LANE + len(self._counters), extent)

    def spread(self, value: SSAValue, lanes: int) -> SSAValue:
        if lanes_of(value) == lanes:
            return value
        return self.pure(vector.BroadcastOp, [value], value_type(dtype_of(value.type), lanes))

    def apply(self, op: str, dtype: DType, *operands: SSAValue, predicate: str | None = None) -> SSAValue:
        lanes = max(map(lanes_of, operands))
        return super().apply(op, dtype, *(self.spread(operand, lanes) for operand in operands), predicate=predicate)

    def across_lanes(self, combiner: str, value: SSAValue) -> SSAValue:
        if not lanes_of(value):
            return value
        element: Any = value.type
        return self.pure(vector.ReductionOp, [value], element.element_type, kind=_kind(combiner))

    def _all(self, condition: SSAValue) -> SSAValue:
        if self._active is not None and (lanes := lanes_of(condition)):
            condition = self.apply("arith.select", BOOL, self.mask(lanes), condition, self.constant(True, BOOL))
        return self.across_lanes("arith.andi", condition)

    def index(self, index: Affine) -> SSAValue:
        """Adds the terms from the outermost in, so that each partial sum leaves the loops that it does not use."""
        terms = sorted((self._term(*term) for term in index.terms), key=lambda v: (lanes_of(v), self.depth(v)))
        total, *others = [*terms, self.constant(index.constant)] if index.constant or not terms else terms
        for other in others:
            total = self.apply("arith.addi", INDEX, total, other)
        return total

    def _term(self, atom: Atom, k: int) -> SSAValue:
        kind, of, by = atom
        if kind == VAR and of == LANE:
            if self._active is None and not is_symbolic(k):
                return self._iota(by, k)
            value = self._iota(by)
            if self._active is not None:  # a lane that is not in use repeats the last that is
                last = self.apply("arith.subi", INDEX, self._active, self.constant(1))
                value = self.apply("arith.minsi", INDEX, value, last)
        elif kind == VAR:
            value = self._counters[of - LANE - 1]
        else:
            # Unsigned division is cheaper, and rounds down once the dividend is moved above zero.
            shift = 0 if at_least(low := of.bounds[0]) else smaller(floor_quotient(low, by), 0)
            op = "arith.divui" if kind == DIV else "arith.remui"
            value = self.apply(op, INDEX, self.index(of - shift * by), self.constant(larger(by, 1)))
            if shift and kind == DIV:
                value = self.apply("arith.addi", INDEX, value, self.constant(shift))
        return value if k == 1 else self.apply("arith.muli", INDEX, value, self.constant(k))

    def _build(self, expr: Expr) -> SSAValue:
        if expr.op == POSITION:
            return self.index(expr.data)
        if expr.op == LOAD:
            return self.load(expr.data.array, expr.data.offset, *map(self.emit, expr.args))
        if expr.op == RARELY:
            condition, usual = self.emit(expr.args[0]), self.emit(expr.args[2])
            usual = self.spread(usual, max(lanes_of(condition), lanes_of(usual)))
            chosen = partial(self.apply, "arith.select", expr.dtype, condition)
            is_needed = self.across_lanes("arith.ori", condition)
            return self.branch(is_needed, lambda: [chosen(self.emit_here(expr.args[1]), usual)], lambda: [usual])[0]
        return self._guard(expr) if expr.op == GUARD else super()._build(expr)

    def load(self, array: Array, offset: Affine, dynamic: SSAValue | None = None) -> SSAValue:
        buffer, dtype, floor = self.buffers[array.storage], stored_type(array.dtype), self.scopes[-1].floor
        varying = Affine(0, tuple(term for term in offset.terms if lanes_in(Affine(0, (term,)))))
        base, lanes, stride = self.index(offset - varying), lanes_in(varying), offset.stride(LANE)
        if dynamic is None and self._active is None and stride in SHORT_STRIDES and array.dtype is not BOOL:
            return self._strided(array, offset, stride, lanes)
        steps = None
        if dynamic is not None and lanes_of(dynamic):
            steps, lanes = self.apply("arith.addi", INDEX, dynamic, self.index(varying)), lanes_of(dynamic)
        elif dynamic is not None:
            base = self.apply("arith.addi", INDEX, base, dynamic)
        type = value_type(dtype, lanes)
        is_masked = bool(lanes) and self._active is not None
        if steps is None and stride in (0, 1) and is_masked:
            filler = self.spread(self.constant(0, dtype), lanes)
            value = self.pure(vector.MaskedLoadOp, [buffer, base, self.mask(lanes), filler], type, floor)
        elif steps is None and stride in (0, 1):
            value = self.pure(vector.LoadOp if lanes else memref.LoadOp, [buffer, base], type, floor)
        else:
            if steps is None and isinstance(stride, int) and not is_masked and abs(stride) * lanes <= I32.highest:
                steps = self.pure(arith.ConstantOp, (), value_type(I32, lanes), value=_steps(lanes, stride, I32))
            mask, filler = self.spread(self.constant(True, BOOL), lanes), self.spread(self.constant(0, dtype), lanes)
            value = self.pure(GatherOp, [buffer, base, steps or self.index(varying), mask, filler], type, floor)
        if array.dtype is BOOL:
            return self.apply("arith.cmpi", BOOL, value, self.constant(0, dtype), predicate="ne")
        return value

    def _shuffle(self, a: SSAValue, b: SSAValue, lanes: list[int]) -> SSAValue:
        return self.pure(vector.ShuffleOp, [a, b], a.type, mask=INT64_ARRAY.encode(lanes))

    def load_columns(self, columns: list[Expr]) -> None:
        """Builds the loads of a square's columns. Each round swaps the blocks of one size across its diagonal."""
        array, corner, count = columns[0].data.array, columns[0].data.offset, len(columns)
        if self._active is not None or array.dtype is BOOL:
            return
        rows = [self.load(array, corner.substitute({LANE: Affine(n)}) + variable(LANE, count)) for n in range(count)]
        for size in (1 << power for power in reversed(range(count.bit_length() - 1))):
            low = [count + (lane ^ size) if lane & size else lane for lane in range(count)]
            high = [count + lane if lane & size else lane ^ size for lane in range(count)]
            rows = [self._shuffle(rows[n & ~size], rows[n | size], high if n & size else low) for n in range(count)]
        self.scopes[-1].built.update(zip(columns, rows, strict=True))

    def _strided(self, array: Array, offset: Affine, stride: int, lanes: int) -> SSAValue:
        """Whole vectors that cover the elements, of which the last is moved back so as to end with them."""
        lowest = min(stride * (lanes - 1), 0)
        wanted = [stride * lane - lowest for lane in range(lanes)]
        corner, value, done = offset.substitute({LANE: Affine()}) + lowest + variable(LANE, lanes), None, 0
        while done <= max(wanted):
            start = min(done, max(wanted) + 1 - lanes)
            part, done = self.load(array, corner + start), start + lanes
            picks = [lanes + at - start if start <= at < done else lane for lane, at in enumerate(wanted)]
            value = self._shuffle(value or part, part, picks)
        assert value
        return value

    def store(self, array: Array, offset: Affine, value: SSAValue) -> None:
        """The lanes, if there are any, must be contiguous."""
        lanes = lanes_in(offset)
        value = self.spread(self.apply("arith.extui", I8, value) if array.dtype is BOOL else value, lanes)
        operands = [value, self.buffers[array.storage], self.index(offset.substitute({LANE: Affine()}))]
        if lanes and self._active is not None:
            self.add(vector.MaskedStoreOp.create(operands=[*operands[1:], self.mask(lanes), value]))
            return
        self.add((vector.StoreOp if lanes else memref.StoreOp).create(operands=operands))

    def prefetch(self, array: Array, offset: Affine, count: int) -> None:
        properties = {"isWrite": FLAG.encode(False), "localityHint": INT32.encode(2), "isDataCache": FLAG.encode(True)}
        for ahead in range(0, count, self._cache_line_bytes // array.dtype.bytes):
            operands = [self.buffers[array.storage], self.index(offset + ahead)]
            self.add(PrefetchOp.create(operands=operands, properties=properties))

    def _guard(self, expr: Expr) -> SSAValue:
        margin, lanes = expr.data, max(map(lanes_in, affines(expr)))
        inside, outside = (lambda arm=arm: [self.spread(self.emit(arm), lanes)] for arm in expr.args)

        def by_lane() -> Values:
            def insert(lane: SSAValue, carried: Values) -> Values:
                element = self.emit(substitute(expr, {LANE: self.counter(lane, lanes)}))
                where = {"static_position": INT64_ARRAY.encode([builtin.DYNAMIC_INDEX])}
                operands = [element, carried[0], lane]
                return self.add(
                    vector.InsertOp.create(operands=operands, result_types=[carried[0].type], properties=where)
                )

            return self.loop(self._active or lanes, insert, [self.spread(self.constant(0, expr.dtype), lanes)])

        def holds(index: Affine) -> SSAValue:
            return self.not_negative(self.index(index))

        for same_sign in (margin, margin // max(lanes, 1)):
            if not lanes_in(same_sign):
                return self.branch(holds(same_sign), inside, outside)[0]
        if (stride := margin.stride(LANE)) is None:
            return by_lane()[0]
        least, most = (
            margin.substitute({LANE: Affine(lane)}) for lane in (0, lanes - 1)[:: -1 if is_negative(stride) else 1]
        )
        return self.branch(holds(least), inside, lambda: self.branch(holds(most), by_lane, outside))[0]
