"""A kernel's nests as one formula, and the lattice of the operands that must have an entry for it to count.

The lattice is a formula of ``and`` and ``or`` over the operands' `STORED` flags. A product gives an ``and``, and a sum
an ``or``. Where it is false, the term is the identity of its reduction, and so may be left out.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count
from operator import mul
from typing import NamedTuple

from xdsl.ir import SSAValue

from tilewright.dtypes import BOOL, U8, DType, Shape, Size
from tilewright.errors import UnsupportedError, require
from tilewright.ir import shapes, sparse, ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.types import spec_of
from tilewright.loops.affine import Affine, reindex, variable, variables
from tilewright.loops.expr import (
    CONSTANT,
    LOAD,
    Array,
    Expr,
    Storage,
    affines,
    arithmetic_op,
    constant,
    make,
    replaced,
    rewrite,
    substitute,
    walk,
)
from tilewright.loops.lower.reductions import OPERATIONS
from tilewright.loops.lower.table import LOWERINGS, NestBuilder
from tilewright.loops.nest import Nest, identity, new_array, with_producers
from tilewright.loops.sparse.stored import SparseArray
from tilewright.runtime.encoding import DENSE, Encoding

# More kinds of expression, and what each holds in `Expr.data`.
ENTRY = "entry"  # the number of a sparse operand: its value, which is zero where it has no entry
STORED = "stored"  # the same: whether it has one
FOLD = "fold"  # a `Fold` of its argument
TOTAL = "total"  # nothing: in an epilogue, the result of the reduction

TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)
_AND, _OR, _SELECT = "arith.andi", "arith.ori", "arith.select"
_SUMS, _PRODUCTS = ("arith.addf", "arith.addi"), ("arith.mulf", "arith.muli")
_PLAIN = (ttir.Reshape, ttir.Permute, ttir.Broadcast, ttir.Full, ttir.Arange)
_FIRST_REDUCED = 100  # the variables below this are the result's dimensions, and their blocks


class Fold(NamedTuple):
    combiner: str
    #: Each variable with its extent.
    loops: tuple[tuple[int, Size], ...]


class Operand(NamedTuple):
    array: SparseArray
    #: For each dimension.
    indices: tuple[Affine, ...]

    @property
    def at_levels(self) -> list[Affine]:
        pairs = ((self.indices[each.dim], each) for each in self.array.encoding.levels)
        return [at % x.block if x.is_within else at // x.block if x.block else at for at, x in pairs]

    @property
    def loops(self) -> list[int | None]:
        """The variable of each level down to the last that is sparse. A level of size 1 has none."""
        return [variable_of(each) for each in self.at_levels[: self.array.encoding.last + 1]]

    @property
    def sparse_loops(self) -> list[int | None]:
        """Those of the levels that are not dense."""
        return [loop for loop, x in zip(self.loops, self.array.encoding.levels, strict=False) if x.kind != DENSE]


def variable_of(index: Affine) -> int | None:
    return next(iter(index.variables), None)


def variables_in(expr: Expr) -> set[int]:
    return {number for each in affines(expr) for number in each.variables}


def total_of(dtype: DType) -> Expr:
    return make(TOTAL, (), dtype)


def flag(number: int) -> Expr:
    return make(STORED, (), BOOL, number)


def _simplest(expr: Expr) -> Expr:
    if expr.op == _SELECT and expr.args[0].op == CONSTANT:
        return expr.args[1 if expr.args[0].data else 2]
    if expr.op in (_AND, _OR) and expr.dtype is BOOL:
        (a, b), (decides, neutral) = expr.args, (FALSE, TRUE) if expr.op == _AND else (TRUE, FALSE)
        return decides if decides in (a, b) else b if a is neutral else a if b is neutral or a is b else expr
    return expr


def given(expr: Expr, flags: Mapping[int, Expr]) -> Expr:
    """With those operands' flags filled in."""
    return rewrite(expr, lambda each: flags.get(each.data, each) if each.op == STORED else _simplest(each))


def lattice_of(condition: Expr) -> Expr:
    """What the condition implies of the flags alone."""
    if condition.op in (_AND, _OR):
        return _simplest(make(condition.op, tuple(map(lattice_of, condition.args)), BOOL))
    return condition if condition.op in (STORED, CONSTANT) else TRUE


def is_needed(lattice: Expr, number: int) -> bool:
    return given(lattice, {number: FALSE}) is FALSE


def measured(lattice: Expr, size: Callable[[int], float], everything: float) -> float:
    """How many points it holds at, if each operand has so many."""
    if lattice.op in (_AND, _OR):
        sizes = [measured(each, size, everything) for each in lattice.args]
        return min(sizes) if lattice.op == _AND else min(sum(sizes), everything)
    return size(lattice.data) if lattice.op == STORED else everything * lattice.data


def _mentions(expr: Expr, number: int) -> bool:
    return any(each.op == ENTRY and each.data == number for each in walk(expr))


def is_linear(expr: Expr, number: int) -> bool:
    """In that operand's value. Then entries that repeat may as well be taken one by one."""
    if expr.op == ENTRY:
        return expr.data == number and expr.dtype is not BOOL
    holders = [each for each in expr.args if _mentions(each, number)]
    if len(holders) != 1 or not is_linear(holders[0], number):
        return False
    if expr.op == _SELECT:
        return holders[0] is expr.args[1] and expr.args[2].op == CONSTANT and not expr.args[2].data
    if expr.op == FOLD:
        return expr.data.combiner in _SUMS
    is_quotient = expr.op == "arith.divf" and holders[0] is expr.args[0]
    return is_quotient or expr.op in (*_PRODUCTS, "arith.negf", "arith.extf", "arith.truncf")


def _factors(term: Expr) -> list[Expr]:
    return [each for arg in term.args for each in _factors(arg)] if term.op in _PRODUCTS else [term]


def folded(term: Expr, fold: Fold) -> Expr:
    """The factors that its loops leave alone are taken out of a sum."""
    inner = {number for number, _ in fold.loops}
    factors = _factors(term) if fold.combiner in _SUMS else [term]
    same = [each for each in factors if inner.isdisjoint(variables_in(each))]
    if not same or len(same) == len(factors):
        return make(FOLD, (term,), term.dtype, fold) if inner else term
    return reduce(mul, same) * folded(reduce(mul, (each for each in factors if each not in same)), fold)


@dataclass(frozen=True)
class Formula:
    """``result[indices] = epilogue(fold of term)``. With no combiner, the term is the result."""

    shape: Shape
    indices: tuple[Affine, ...]
    #: Of every loop. A loop that the indices do not use is reduced.
    extents: Mapping[int, Size]
    operands: tuple[Operand, ...]
    term: Expr
    #: Whether the result has an entry for a term.
    condition: Expr
    combiner: str | None
    #: Its variables are the result's dimensions.
    epilogue: Expr

    @property
    def lattice(self) -> Expr:
        return lattice_of(self.condition)

    @property
    def kept(self) -> set[int]:
        return {number for each in self.indices for number in each.variables}

    @property
    def sparse_loops(self) -> list[int]:
        """Those that some operand's entries depend on."""
        return sorted({loop for each in self.operands for loop in each.loops if loop is not None})

    @property
    def free_points(self) -> Size:
        """Of the result's other loops."""
        return math.prod(self.extents[loop] for loop in self.kept - {*self.sparse_loops})

    @property
    def joiner(self) -> str:
        """What joins two terms for one element. With no reduction, those are entries that repeat."""
        return self.combiner or arithmetic_op("add", self.term.dtype.widened)

    @property
    def is_sum(self) -> bool:
        return self.combiner in (None, *_SUMS)

    @property
    def start(self) -> Expr:
        return constant(identity(self.combiner, self.term.dtype) if self.combiner else 0, self.term.dtype)

    def with_arrays(self, arrays: Iterable[SparseArray]) -> "Formula":
        operands = tuple(each._replace(array=array) for each, array in zip(self.operands, arrays, strict=True))
        return replace(self, operands=operands)

    def blocks(self) -> dict[int, set[int]]:
        """For each loop, the sizes of block that the operands cut it into. 0 is for one that leaves it whole."""
        found: dict[int, set[int]] = {}
        for array, indices in self.operands:
            for level in array.encoding.levels:
                if (loop := variable_of(indices[level.dim])) is not None:
                    found.setdefault(loop, set()).add(level.block)
        return found

    def in_blocks(self) -> "Formula":
        """With a loop over blocks and one within them. The operands must agree on those."""
        extents, cuts = dict(self.extents), dict[int, Affine]()
        for loop, (size,) in self.blocks().items():
            if size:
                within = max(extents) + 1
                extents |= {loop: extents[loop] // size, within: size}
                cuts[loop] = variable(loop, extents[loop]) * size + variable(within, size)

        def cut(indices: tuple[Affine, ...]) -> tuple[Affine, ...]:
            return tuple(each.substitute(cuts) for each in indices)

        return replace(
            self,
            indices=cut(self.indices),
            extents={loop: size for loop, size in extents.items() if size != 1},
            operands=tuple(each._replace(indices=cut(each.indices)) for each in self.operands),
            term=substitute(self.term, cuts),
            condition=substitute(self.condition, cuts),
        )


class _Reader:
    """Lowers each op of a kernel's body as a dense one, and puts its nest's formula into those that read it."""

    def __init__(self, b: NestBuilder, prepare: Callable[[SparseArray, bool], SparseArray]) -> None:
        self._b, self._prepare, self._loops = b, prepare, count(_FIRST_REDUCED)
        self.nests: dict[Storage, Nest] = {}
        #: By what stands for its values, or for its flags.
        self.sparse: dict[Storage, tuple[str, SparseArray]] = {}

    def element(self, array: Array, indices: tuple[Affine, ...]) -> Expr:
        return with_producers(array.at(*indices), self.nests) if array.size else constant(0, array.dtype)

    def _reduction(self, op: TableOp, x: Array) -> Array:
        dims, (shape, dtype) = shapes.axes(op.settings["dim_arg"], len(x.shape)), spec_of(op.results[0])
        combiner, loops = arithmetic_op(OPERATIONS[type(op)], dtype), {dim: next(self._loops) for dim in dims}
        kept = tuple(size for dim, size in enumerate(x.shape) if dim not in loops)
        own = iter(variables(kept))
        indices = (variable(loops[dim], size) if dim in loops else next(own) for dim, size in enumerate(x.shape))
        fold = Fold(combiner, tuple((loops[dim], x.shape[dim]) for dim in dims if x.shape[dim] != 1))
        body = make(FOLD, (self.element(x, tuple(indices)),), dtype, fold)
        nest = Nest(new_array(kept, dtype), body if x.size else constant(identity(combiner, dtype), dtype))
        self.nests[nest.result.storage] = nest
        return nest.result.reshape(*shape)

    def lower(self, op: TableOp, operands: list[Array]) -> Array:
        result, settings = new_array(*spec_of(op.results[0])), op.settings
        if isinstance(op, sparse.Assemble):
            array = SparseArray(Encoding.parse(settings["encoding"]), result.shape, operands, settings["weight"])
            self.sparse[result.storage] = ENTRY, self._prepare(array, settings["checked"])
        elif isinstance(op, sparse.Stored):
            require(operands[0].storage in self.sparse, "needs a tensor that has just been assembled")
            self.sparse[result.storage] = STORED, self.sparse[operands[0].storage][1]
        elif type(op) in OPERATIONS:
            return self._reduction(op, *operands)
        elif not (type(op) in ttir.ELEMENTWISE or isinstance(op, _PLAIN) or (not operands and result.size == 1)):
            raise UnsupportedError(f"{op.name} cannot be part of a sparse kernel")
        elif result.size:
            inner = replace(self._b, op=op, steps=[])
            result = inner.cast(LOWERINGS[type(op)](inner, *operands, **settings), result.dtype).reshape(*result.shape)
            for step in inner.steps:
                assert isinstance(step, Nest)
                self.nests[step.result.storage] = replace(step, body=with_producers(step.body, self.nests))
        return result


def read_formula(
    b: NestBuilder, inputs: Iterable[Array], prepare: Callable[[SparseArray, bool], SparseArray]
) -> Formula:
    """Of the kernel that is being lowered. ``prepare`` is given each sparse operand, and whether it is checked."""
    block, reader, operands = b.op.regions[0].block, _Reader(b, prepare), dict[Operand, int]()
    arrays: dict[SSAValue, Array] = dict(zip(block.args, inputs, strict=True))
    *ops, end = block.ops
    for op in ops:
        assert isinstance(op, TableOp)
        arrays[op.results[0]] = reader.lower(op, [arrays[each] for each in op.operands])
    result = arrays[end.operands[0]]

    def leaf(expr: Expr) -> Expr:
        if expr.op != LOAD:
            return _simplest(expr)
        array, indices, _ = expr.data
        if array.storage not in reader.sparse:
            return as_bytes(b, array).at(*indices).ne(0) if expr.dtype is BOOL else expr
        kind, own = reader.sparse[array.storage]
        return make(
            kind,
            (),
            expr.dtype,
            operands.setdefault(Operand(own, reindex(indices, array.shape, own.shape)), len(operands)),
        )

    root = rewrite(reader.element(result, variables(result.shape)), leaf)
    folds = [x for x in walk(root) if x.op == FOLD and any(each.op in (ENTRY, STORED) for each in walk(x))]
    require(len(folds) < 2, "can hold only one reduction of sparse terms")
    term, (combiner, loops) = (folds[0].args[0], folds[0].data) if folds else (root, (None, ()))
    extents = {dim: size for dim, size in enumerate(result.shape) if size != 1} | dict(loops)
    total = total_of(term.dtype)
    epilogue = replaced(root, folds[0], total) if folds else total
    found = Formula(result.shape, variables(result.shape), extents, tuple(operands), term, TRUE, combiner, epilogue)
    if term.op == _SELECT and term.args[2] is found.start:
        return replace(found, condition=term.args[0])
    return replace(found, condition=FALSE) if term is found.start else found


def as_bytes(b: NestBuilder, array: Array) -> Array:
    """A procedure keeps bools as bytes."""
    return b.cast(array, U8) if array.dtype is BOOL else array
