"""Builds ops of the block dialect: index arithmetic on a kernel's loops, and its loads and stores."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from xdsl.dialects import func
from xdsl.ir import Block, Operation, Region, SSAValue

from tilewright.dtypes import BOOL, I8, I32, I64, INDEX, DType, Number, Size
from tilewright.ir import block
from tilewright.ir.block import Axis, tile_of, tile_type
from tilewright.ir.definition import INT64, INT64_ARRAY, TEXT
from tilewright.ir.functions import make_function
from tilewright.ir.parameters.sizes import content, is_symbolic
from tilewright.ir.types import memref_type, scalar_attribute, signless
from tilewright.loops.affine import DIV, VAR, Affine, Atom
from tilewright.loops.blocks.formula import Loop, Read
from tilewright.loops.expr import PARAMETER, Expr, Storage, constant
from tilewright.loops.scopes import ScopedBuilder, Values, remove_unused
from tilewright.loops.sizes import at_least, divides, in_example, typical
from tilewright.loops.vector_code import stored_type

_NARROW = 1 << 30  # below this an index fits 32 bits, with room for a tile that overhangs
_MOST_VIEW_DIMS = 5


def held_type(dtype: DType) -> DType:
    return I64 if dtype is INDEX else signless(dtype)


def _index_type(*sizes: Size) -> DType:
    """For sizes that come at run time, the narrow type becomes an assumption."""
    if any(abs(in_example(size)) >= _NARROW for size in sizes):
        return I64
    return (
        I32
        if all(at_least(size, -_NARROW) or size >= -_NARROW for size in sizes)
        and all(at_least(_NARROW, size) or size <= _NARROW for size in sizes)
        else I64
    )


def _type_for(index: Affine) -> DType:
    return _index_type(*(end for each in index.sums() for end in each.bounds))


def _power_of_two_in(*sizes: Size) -> int:
    common = math.gcd(*map(content, sizes), 1 << 10)
    return common & -common


class BlockCode(ScopedBuilder):
    def __init__(self, storages: Sequence[Storage], loops: Sequence[Loop], grid: Sequence[int]) -> None:
        """``grid`` has the loops whose tiles the blocks take. Neighbouring blocks differ in the last."""
        self._block = Block(arg_types=[memref_type(each.size, stored_type(each.dtype)) for each in storages])
        super().__init__(self._block)
        self.loops, self._buffers = loops, dict(zip(storages, self._block.args, strict=True))
        self._blocks = math.prod(loops[number].steps for number in grid)
        #: For each loop that is open, which of its tiles is being worked on.
        self.counters = {number: self.constant(0) for number, loop in enumerate(loops) if loop.is_whole}
        self.open([number for number in grid if number not in self.counters], self.pure(block.Id, (), tile_type(I32)))

    def function(self, name: str, **how: object) -> func.FuncOp:
        remove_unused(self._block)
        function = make_function(name, self._block, [], **how)  # type: ignore[arg-type]
        function.attributes[block.GRID] = INT64.of(self._blocks)
        return function

    def axes(self, loops: Iterable[int]) -> tuple[Axis, ...]:
        return tuple(Axis(number, size) for number in sorted(loops) if (size := self.loops[number].size) > 1)

    def constant(self, value: Number, dtype: DType = I32) -> SSAValue:
        """Or a size that comes at run time."""
        if is_symbolic(value):
            return self.resized(self._size(constant(value, INDEX)), dtype)
        dtype = held_type(dtype)
        return self.pure(block.Constant, (), tile_type(dtype), value=scalar_attribute(value, dtype))

    def parameter(self, name: str) -> SSAValue:
        return self.resized(self.pure(block.Size, (), tile_type(I32), of=TEXT.encode(name)), I64)

    def _size(self, expr: Expr) -> SSAValue:
        if not expr.args:
            return self.parameter(expr.data) if expr.op == PARAMETER else self.constant(expr.data, I64)
        return self.map(expr.op, *map(self._size, expr.args), dtype=expr.dtype, predicate=expr.data)

    def map(self, op: str, *operands: SSAValue, dtype: DType | None = None, predicate: str | None = None) -> SSAValue:
        """By default, of the last operand's type."""
        axes = tuple(sorted({axis for each in operands for axis in tile_of(each).axes}))
        type = tile_type(held_type(dtype or tile_of(operands[-1]).dtype), axes)
        if op in ("arith.bitcast", "arith.index_cast") and type == operands[0].type:
            return operands[0]
        settings = {"function": TEXT.encode(op)} | ({"predicate": TEXT.encode(predicate)} if predicate else {})
        return self.pure(block.Map, operands, type, **settings)  # type: ignore[arg-type]

    def spread(self, value: SSAValue, axes: Iterable[Axis]) -> SSAValue:
        dtype, own = tile_of(value)
        wanted = tuple(sorted({*own, *axes}))
        return value if wanted == own else self.pure(block.Map, [value], tile_type(dtype, wanted))

    def resized(self, value: SSAValue, dtype: DType) -> SSAValue:
        have, want = tile_of(value).dtype.bits, dtype.bits
        return value if have == want else self.map("arith.extsi" if have < want else "arith.trunci", value, dtype=dtype)

    def compare(self, predicate: str, value: SSAValue, other: Number) -> SSAValue:
        return self.map(
            "arith.cmpi", value, self.constant(other, tile_of(value).dtype), dtype=BOOL, predicate=predicate
        )

    def _multiple(self, value: SSAValue, *sizes: Size) -> SSAValue:
        """The value is a sum of multiples of the sizes."""
        if (factor := _power_of_two_in(*sizes)) == 1 or isinstance(value.owner, block.Constant):
            return value
        return self.pure(block.Multiple, [value], value.type, of=INT64.encode(factor))

    def _times(self, value: SSAValue, factor: Size) -> SSAValue:
        scale = self._multiple(self.constant(factor, tile_of(value).dtype), factor)
        return value if factor == 1 else self.map("arith.muli", value, scale)

    def open(self, loops: Sequence[int], counter: SSAValue) -> None:
        """The counter goes through the tiles of all those loops."""
        for number in reversed(loops[1:]):
            steps = self.constant(self.loops[number].steps)
            self.counters[number], counter = (
                self.map("arith.remui", counter, steps),
                self.map("arith.divui", counter, steps),
            )
        self.counters |= dict.fromkeys(loops[:1], counter)

    def _variable(self, number: int, dtype: DType) -> SSAValue:
        loop, counter = self.loops[number], self.resized(self.counters[number], dtype)
        if loop.size == 1:
            return counter
        lanes = self.resized(self.pure(block.Lanes, (), tile_type(I32, self.axes([number]))), dtype)
        return lanes if loop.is_whole else self.map("arith.addi", self._times(counter, loop.size), lanes)

    def _atom(self, atom: Atom, dtype: DType) -> SSAValue:
        if atom.kind == VAR:
            return self._variable(atom.of, dtype)
        top, by = self.index(atom.of, dtype), self.constant(atom.by, dtype)
        if at_least(atom.of.bounds[0]):
            return self.map("arith.divui" if atom.kind == DIV else "arith.remui", top, by)
        quotient = self.map("arith.floordivsi", top, by)
        return quotient if atom.kind == DIV else self.map("arith.subi", top, self.map("arith.muli", quotient, by))

    def index(self, index: Affine, dtype: DType | None = None) -> SSAValue:
        """Its terms are added from the outermost and smallest, so that the first sums stay out of loops."""
        dtype = dtype or _type_for(index)
        terms = [self._times(self._atom(atom, dtype), k) for atom, k in index.terms]
        terms += (
            [self.constant(index.constant, dtype)] if is_symbolic(index.constant) or index.constant or not terms else []
        )
        terms.sort(key=lambda term: (self.depth(term), len(tile_of(term).axes)))
        return reduce(lambda total, term: self.map("arith.addi", total, term), terms)

    def holds(self, margin: Affine) -> SSAValue:
        return self.compare("sge", self.index(margin), 0)

    def overhanging(self, loops: Iterable[int]) -> list[int]:
        return [number for number in sorted(loops) if not divides(self.loops[number].size, self.loops[number].extent)]

    def mask(self, loops: Iterable[int], *conditions: SSAValue) -> SSAValue:
        """Where the conditions hold, and none of the loops is past its extent."""
        extents = {number: self.loops[number].extent for number in self.overhanging(loops)}
        tests = [self.compare("slt", self._variable(n, _index_type(extent)), extent) for n, extent in extents.items()]
        tests += conditions
        return reduce(lambda a, b: self.map("arith.andi", a, b), tests) if tests else self.constant(True, BOOL)

    def _view(self, storage: Storage, offset: Affine) -> tuple[Values, dict[str, object]] | None:
        """The operands and settings of a load or a store, if each axis has a stride."""
        tiled = [axis.number for axis in self.axes(offset.variables)]
        strides = {n: k for n in sorted(offset.variables) if (k := offset.stride(n)) is not None and at_least(k, 1)}
        if not tiled or not strides.keys() >= set(tiled):
            return None
        dims = [*tiled, *(number for number in strides if number not in tiled)][: max(_MOST_VIEW_DIMS, len(tiled))]
        dims.sort(key=lambda number: -typical(strides[number]))
        base = offset.substitute(dict.fromkeys(dims, Affine()))
        dtype = _index_type(storage.size, *(self.loops[number].extent for number in dims))
        start = self._multiple(self.index(base), base.constant, *(k for _, k in base.terms))
        operands = [self._buffers[storage], start]
        for number in dims:
            sizes = self.loops[number].extent, strides[number]
            operands += [self.counters[number], *(self._multiple(self.constant(each, dtype), each) for each in sizes)]
        return operands, {"axes": INT64_ARRAY.encode(dims)}

    def offsets(self, storage: Storage, offset: Affine, further: SSAValue | None) -> SSAValue:
        if further is None:
            return self.index(offset)
        dtype = _index_type(storage.size)
        further = self.resized(further, dtype)
        return (
            self.map("arith.addi", further, self.resized(self.index(offset), dtype)) if offset != Affine() else further
        )

    def read(self, read: Read, further: SSAValue | None, loops: Iterable[int]) -> SSAValue:
        """Past the extents of the loops that it varies with, it gives 0."""
        storage, offset, margins = read
        type = tile_type(stored_type(storage.dtype), self.axes(loops))
        if not margins and further is None and (view := self._view(storage, offset)):
            value = self.pure(block.Load, view[0], type, **view[1])  # type: ignore[arg-type]
        else:
            offsets, mask = self.offsets(storage, offset, further), self.mask(loops, *map(self.holds, margins))
            value = self.pure(block.Gather, [self._buffers[storage], offsets, mask], type)
        return self.compare("ne", value, 0) if storage.dtype is BOOL else value

    def effect(self, op: type[Operation], operands: Sequence[SSAValue], **settings: object) -> None:
        self.add(op.create(operands=operands, properties=settings))  # type: ignore[arg-type]

    def write(self, storage: Storage, offset: Affine, value: SSAValue) -> None:
        value = self.map("arith.extui", value, dtype=I8) if storage.dtype is BOOL else value
        if view := self._view(storage, offset):
            self.effect(block.Store, [self.spread(value, self.axes(offset.variables)), *view[0]], **view[1])
        else:
            self.scatter(storage, self.index(offset), value, self.mask(offset.variables))

    def scatter(
        self, storage: Storage, offsets: SSAValue, value: SSAValue, mask: SSAValue, combiner: str | None = None
    ) -> None:
        settings = {"combiner": TEXT.encode(combiner)} if combiner else {}
        self.effect(block.Scatter, [value, self._buffers[storage], offsets, mask], **settings)

    def repeat(
        self, loops: Sequence[int], body: Callable[[Values], Values], carried: Values, count: SSAValue | None = None
    ) -> Values:
        """Runs the body for each tile of the loops, or for the first ``count`` of them."""
        stepped = [number for number in loops if not self.loops[number].is_whole]
        if not stepped:
            return body(carried)
        outer, types = dict(self.counters), [value.type for value in carried]
        with self.scope([tile_type(I32), *types], guarded=False) as region:
            self.open(stepped, region.args[0])
            following = zip(body(list(region.args[1:])), carried, strict=True)
            self.effect(block.Yield, [self.spread(new, tile_of(old).axes) for new, old in following])
        self.counters = outer
        count = count or self.constant(math.prod(self.loops[number].steps for number in stepped))
        return self.add(block.Loop.create(operands=[count, *carried], result_types=types, regions=[Region(region)]))
