"""Kernels that need not find out where their result has entries: it is dense, or has an operand's own."""

import math

from tilewright.dtypes import BOOL, U8, DType
from tilewright.loops.affine import Affine, flatten, variables
from tilewright.loops.expr import Array, Expr, replaced, substitute
from tilewright.loops.lower.procedure import working_type
from tilewright.loops.lower.table import NestBuilder
from tilewright.loops.nest import Nest, new_array
from tilewright.loops.sizes import typical
from tilewright.loops.sparse.formula import Formula, is_needed, total_of
from tilewright.loops.sparse.knobs import Knobs
from tilewright.loops.sparse.layout import in_that_order, once
from tilewright.loops.sparse.operands import prepared_term
from tilewright.loops.sparse.order import Order, choose_order
from tilewright.loops.sparse.placed import OUTER, Destination, Placed
from tilewright.loops.sparse.sliced import in_slices, sliced_sums
from tilewright.loops.sparse.walk import value_offset
from tilewright.runtime.encoding import COMPRESSED, DENSE

_PARTIAL_SUMS, _FEWEST_SHARED = 8, 1 << 14
_LEFT_OVER = 64  # about one entry in so many is in no slice


def _held_as(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype


def _vector_loop(formula: Formula) -> int | None:
    """The result's last, if it is free. Otherwise the longest, for which the result is transposed."""
    free = formula.kept - {*formula.sparse_loops}
    last = [loop for each in formula.indices[-1:] for loop in each.variables & free if each.stride(loop) == 1]
    longest = max(sorted(free), key=lambda loop: typical(formula.extents[loop]), default=None)
    is_whole = longest is not None and any(each.variables == {longest} for each in formula.indices)
    return last[0] if last else longest if is_whole else None


def _epilogue(formula: Formula) -> Expr:
    """In terms of the loops."""
    return substitute(formula.epilogue, dict(enumerate(formula.indices)))


def _finished(b: NestBuilder, formula: Formula, sums: Array, offset: Affine) -> Array:
    """The epilogue as an ordinary nest. The offset is in terms of the result's dimensions."""
    total = total_of(formula.term.dtype)
    if (
        formula.epilogue is total
        and sums.dtype is total.dtype
        and offset == flatten(variables(formula.shape), formula.shape)
    ):
        return sums.reshape(*formula.shape)
    return b.map(formula.shape, lambda _: replaced(formula.epilogue, total, sums.at_offset(offset).to(total.dtype)))


def _can_be_sliced(formula: Formula, order: Order) -> bool:
    """Whether it reduces each row of one weight in CSR to a number."""
    x, *others = (each.array for each in formula.operands)
    is_csr = [(level.kind, level.block) for level in x.encoding.levels] == [(DENSE, 0), (COMPRESSED, 0)]
    is_by_rows = len(order) == len(formula.extents) == 2 and formula.kept == {order[0]}
    return x.is_weight and is_csr and is_by_rows and not others and is_needed(formula.lattice, 0)


def _by_slices(b: NestBuilder, formula: Formula, order: Order, knobs: Knobs, lanes: int) -> Array:
    x, dtype = formula.operands[0].array, working_type(formula.term.dtype)
    sliced, row = once(b, x, lanes, lambda: in_slices(b, x, lanes)), formula.indices[order[0]]
    rest = Placed(b, formula.with_arrays([sliced.rest]), order, knobs, None, slack=_LEFT_OVER)
    first, sums = (new_array(formula.shape, dtype) for _ in range(2))
    term = prepared_term(b, formula.with_arrays([x.with_values(sliced.values)]), {*order})
    sliced_sums(b, formula, term, sliced, first, is_parallel=bool(rest.parallel))
    knobs.note_procedure(b)
    rest.build(Destination(sums, row, None, first))
    return _finished(b, formula, sums, row)


def dense_result(b: NestBuilder, formula: Formula, knobs: Knobs) -> Array:
    shape, free = formula.shape, typical(formula.free_points)

    def write(order: Order) -> float:
        kept = [loop in formula.kept for loop in order]
        return (kept != sorted(kept, reverse=True)) * (2 + free / 4)

    order = choose_order(formula, formula.sparse_loops, write)
    kernel = Placed(b, formula := in_that_order(b, formula, order, order), order, knobs, _vector_loop(formula))
    if _can_be_sliced(formula, order) and (lanes := knobs("row_lanes", min(kernel.lanes, 8), (1, 4, 8, 16))) > 1:
        return _by_slices(b, formula, order, knobs, lanes)
    dims = sorted(range(len(shape)), key=lambda dim: kernel.vector in formula.indices[dim].variables)
    held = tuple(shape[dim] for dim in dims)
    offset = flatten(tuple(formula.indices[dim] for dim in dims), held)
    if kernel.is_whole and kernel.shares_rows and offset == flatten(formula.indices, shape):
        kernel.build(
            Destination(result := new_array(shape, _held_as(formula.epilogue.dtype)), offset, _epilogue(formula))
        )
        return result
    size, entries = math.prod(shape), sum(each.array.usual_entries for each in formula.operands)
    is_small = entries >= _FEWEST_SHARED and 4 * _PARTIAL_SUMS * typical(size) <= entries * free
    copies = _PARTIAL_SUMS if is_small and order and kernel.parallel & OUTER and not kernel.shares_rows else 1
    sums = new_array((copies, size), working_type(formula.term.dtype))
    start = None if kernel.is_whole else b.map(sums.shape, lambda _: formula.start.to(sums.dtype))
    kernel.build(Destination(sums, offset, total_of(formula.term.dtype) if kernel.is_whole else None, start, copies))
    if copies > 1:
        term = sums.at(*variables((size, copies))[::-1])
        b.steps.append(Nest(sums := new_array((size,), sums.dtype), term, (copies,), formula.joiner, b.op.location))
    return _finished(b, formula, sums, flatten(tuple(variables(shape)[dim] for dim in dims), held))


def own_values(
    b: NestBuilder, formula: Formula, number: int, may_be_loose: bool, knobs: Knobs
) -> tuple[Formula, Array]:
    """The result's values, if its entries are just that operand's. The formula has the operands as they were read."""
    own = tuple(loop for loop in formula.operands[number].loops if loop is not None)
    order = tuple(dict.fromkeys((*own, *formula.sparse_loops)))
    formula = in_that_order(b, formula, order, own if may_be_loose else (), kept=number)
    offset = value_offset(formula, number)
    vector = next((loop for loop in formula.kept - {*order} if offset.stride(loop) == 1), None)
    values = new_array(formula.operands[number].array.values.shape, _held_as(formula.epilogue.dtype))
    Placed(b, formula, order, knobs, vector, is_own=True).build(Destination(values, offset, _epilogue(formula)))
    return formula, values
