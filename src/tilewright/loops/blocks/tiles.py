"""Builds a formula as tiles. Reductions over the same loops are made together, and once."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from xdsl.ir import SSAValue

from tilewright.dtypes import BOOL, F32, I32, I64
from tilewright.ir import block
from tilewright.ir.block import tile_of, tile_type
from tilewright.ir.definition import FLAG, TEXT
from tilewright.loops.blocks.code import BlockCode
from tilewright.loops.blocks.folds import Product, end_of, product_in, softmax_shift
from tilewright.loops.blocks.formula import FOLD, READ, FreeLoops, Loop
from tilewright.loops.expr import CHECK, CONSTANT, GUARD, PARAMETER, POSITION, WITHIN, Expr, Storage, select
from tilewright.loops.nest import identity
from tilewright.loops.scopes import Values


class TileCode(BlockCode):
    def __init__(self, storages: Sequence[Storage], loops: Sequence[Loop], grid: Sequence[int]) -> None:
        super().__init__(storages, loops, grid)
        self.free, self._known = FreeLoops(), dict[Expr, SSAValue]()

    def value(self, expr: Expr) -> SSAValue:
        if expr not in self._known:
            if expr.op == FOLD:
                self.fold_within([expr])
            else:
                self._known[expr] = self._build(expr)
        return self._known[expr]

    def _build(self, expr: Expr) -> SSAValue:
        if expr.op == CONSTANT:
            return self.constant(expr.data, expr.dtype)
        if expr.op == PARAMETER:
            return self.parameter(expr.data)
        if expr.op == POSITION:
            return self.resized(self.index(expr.data), I64)
        if expr.op == WITHIN:
            return self.value(select(expr.args[0] < expr.args[1], *expr.args[2:]))
        args = list(map(self.value, expr.args))
        if expr.op == READ:
            return self.read(expr.data, args[0] if args else None, self.free[expr])
        if expr.op == GUARD:
            return self.map("arith.select", self.holds(expr.data), *args)
        if expr.op == CHECK:
            failed = self.mask(self.free[expr.args[0]], self.map("arith.xori", args[0], self.constant(True, BOOL)))
            self.effect(block.FailIf, [failed], message=TEXT.encode(expr.data))
            return args[1]
        return self.map(expr.op, *args, dtype=expr.dtype, predicate=expr.data)

    @contextmanager
    def within(self, loops: Iterable[int]) -> Iterator[None]:
        """For the body of a loop. What is built there is forgotten afterwards."""
        outer, stepped = self._known, {number for number in loops if not self.loops[number].is_whole}
        if stepped:
            self._known = {expr: value for expr, value in outer.items() if stepped.isdisjoint(self.free[expr])}
        yield
        self._known = outer

    def _ready(self, roots: Iterable[Expr]) -> list[Expr]:
        """The reductions that are yet to be made, and can be here. Each comes after those within it."""
        found, seen = list[Expr](), set[Expr]()

        def visit(expr: Expr) -> None:
            if expr not in seen and expr not in self._known:
                seen.add(expr)
                for arg in expr.args:
                    visit(arg)
                found.extend([expr] * (expr.op == FOLD and self.free[expr] <= self.counters.keys()))

        for root in roots:
            visit(root)
        return found

    def fold_within(self, roots: Sequence[Expr]) -> None:
        """Makes every reduction in them that needs no further loop to be open."""
        while ready := self._ready(roots):
            first, *others = (each for each in ready if each.data.loops == ready[0].data.loops)
            waiting = {each: self._ready(each.args) for each in others}
            is_stepped = not all(self.loops[number].is_whole for number in first.data.loops)
            shifts = {x: softmax_shift(x, first, self.free) for x in others if is_stepped and waiting[x] == [first]}
            together = [first, *(each for each in others if not waiting[each])]
            self._fold(together, {total: shift for total, shift in shifts.items() if shift})

    def _product(self, fold: Expr) -> Product | None:
        found = product_in(fold, self.free)
        return found if found and all(map(self.axes, (found.rows, found.columns, fold.data.loops))) else None

    def _masked(self, expr: Expr, loops: Sequence[int], outside: float) -> SSAValue:
        """A load already gives 0 past the extents."""
        if not self.overhanging(loops) or (expr.op == READ and outside == 0 and self.free[expr].issuperset(loops)):
            return self.value(expr)
        return self.map("arith.select", self.mask(loops), self.value(expr), self.constant(outside, expr.dtype))

    def _reduced(self, value: SSAValue, combiner: str, loops: Iterable[int]) -> SSAValue:
        dtype, axes = tile_of(value := self.spread(value, gone := self.axes(loops)))
        kept = tile_type(dtype, tuple(axis for axis in axes if axis not in gone))
        return self.pure(block.Reduce, [value], kept, combiner=TEXT.encode(combiner)) if gone else value

    def _start(self, fold: Expr, *, by_lanes: bool) -> SSAValue:
        loops = {*self.free[fold], *(fold.data.loops if by_lanes else ())}
        return self.spread(self.constant(identity(fold.data.combiner, fold.dtype), fold.dtype), self.axes(loops))

    def _step(self, fold: Expr, before: SSAValue | None, *, by_lanes: bool) -> SSAValue:
        """Takes in one tile of terms. With ``by_lanes``, each lane keeps a result of its own."""
        combiner, loops, tf32 = fold.data
        if product := self._product(fold):
            sums = before or self._start(fold, by_lanes=False)
            rounds = {"tf32": FLAG.encode(True)} if tf32 and product.dtype is F32 else {}
            operands = [self.spread(self._masked(x, loops, 0), self.axes(self.free[x])) for x in product[:2]]
            return self.pure(block.Product, [*operands, sums], sums.type, **rounds)  # type: ignore[arg-type]
        terms = self._masked(fold.args[0], loops, identity(combiner, fold.dtype))
        terms = terms if by_lanes else self._reduced(terms, combiner, loops)
        return self.map(combiner, before, terms) if before else terms

    def _count(self, folds: Sequence[Expr]) -> SSAValue | None:
        """The tiles up to the furthest row's end, if all of them may stop there."""
        end, *others = {end_of(fold, self.free) for fold in folds}
        if end is None or others:
            return None
        loop, rows = self.loops[folds[0].data.loops[0]], sorted(self.free[end])
        furthest = self.resized(self._reduced(self._masked(end, rows, 0), "arith.maxsi", rows), I32)
        furthest = self.map(
            "arith.minsi", self.map("arith.maxsi", furthest, self.constant(0)), self.constant(loop.extent)
        )
        return self.map(
            "arith.divui", self.map("arith.addi", furthest, self.constant(loop.size - 1)), self.constant(loop.size)
        )

    def _rescaled(self, total: SSAValue, old: SSAValue, new: SSAValue) -> SSAValue:
        return self.map("arith.mulf", total, self.map("math.exp", self.map("arith.subf", old, new)))

    def _fold(self, folds: Sequence[Expr], shifts: Mapping[Expr, Expr]) -> None:
        """``shifts`` has sums of powers, which follow the first of the folds as it grows."""
        loops, every = folds[0].data.loops, [*folds, *shifts]
        if all(self.loops[number].is_whole for number in loops):
            self._known |= {fold: self._step(fold, None, by_lanes=False) for fold in folds}
            return
        by_lanes = {fold: not shifts and not self._product(fold) for fold in every}

        def body(carried: Values) -> Values:
            with self.within(loops):
                self.fold_within([fold.args[0] for fold in folds])
                new = [self._step(x, old, by_lanes=by_lanes[x]) for x, old in zip(folds, carried, strict=False)]
                if shifts:
                    lowest, zero = (self.constant(each, folds[0].dtype) for each in (-math.inf, 0))
                    is_empty = self.map("arith.cmpf", new[0], lowest, dtype=BOOL, predicate="oeq")
                    self._known |= dict.fromkeys(
                        shifts.values(), shift := self.map("arith.select", is_empty, zero, new[0])
                    )
                    rescaled = [self._rescaled(total, carried[0], shift) for total in carried[len(folds) :]]
                    new += [self._step(x, old, by_lanes=False) for x, old in zip(shifts, rescaled, strict=True)]
                return new

        starts = [self._start(fold, by_lanes=by_lanes[fold]) for fold in every]
        for fold, result in zip(every, self.repeat(loops, body, starts, self._count(every)), strict=True):
            if fold in shifts:
                result = self._rescaled(result, self._known[folds[0]], self.value(shifts[fold]))
            self._known[fold] = self._reduced(result, fold.data.combiner, loops) if by_lanes[fold] else result
