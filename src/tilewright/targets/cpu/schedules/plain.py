"""Default schedules for maps and reductions."""

import math
from collections.abc import Iterable

from tilewright.dtypes import BOOL, INDEX, Shape
from tilewright.ir import schedule
from tilewright.loops.draft import Draft, Formula, ceil, evenly, listed, product, tile_sizes
from tilewright.loops.expr import GUARD, loads, walk
from tilewright.loops.kernel import FusedKernel
from tilewright.loops.nest import Nest
from tilewright.loops.sizes import at_least
from tilewright.loops.vector_code import SHORT_STRIDES
from tilewright.targets.cpu.machine import Machine
from tilewright.targets.cpu.schedules.products import as_product, register_rows

_TASK_POINTS = 1 << 14  # loop iterations that make a task worth handing to another thread
_TASK_ROWS = 24  # of a product
_ACCUMULATORS = 4  # independent chains that hide the latency of an addition
_SMALL_BODY = 16
_SHORT = 8
_FACTORS = 1, 2, 4, 8
#: Of a large body, and of a small one.
_MOST_COPIES = 8, 64


def _lanes(nest: Nest, machine: Machine) -> int:
    types = {expr.dtype for expr in walk(nest.body)} - {INDEX, BOOL}
    floats = [dtype.widened for dtype in types if dtype.is_float]
    return min(map(machine.lanes, floats or types or [BOOL]))


def _is_contiguous(nest: Nest, dim: int) -> tuple[int, int]:
    """How well a vector along the dimension loads: fewer gathers first, then more whole vectors."""
    strides = [load.data.offset.stride(dim) for load in loads(nest.body)]
    return -sum(stride not in (0, 1, *SHORT_STRIDES) for stride in strides), strides.count(1)


def _selector(nest: Nest, shared: int) -> int | None:
    """A short loop that only chooses among formulas. Unrolled, it has no branches, and they share their terms."""
    tested = {frozenset(expr.data.variables) for expr in walk(nest.body) if expr.op == GUARD}
    dim = min(*tested) if len(tested) == 1 and len(*tested) == 1 else -1
    return dim if shared <= dim < len(nest.shape) - 1 and nest.shape[dim] <= _SHORT else None


def _slides(nest: Nest, dim: int) -> bool:
    """Whether it sums a short window with fixed weights, so that neighbours along the dimension share their loads."""
    if dim < 0 or not nest.combiner or nest.body.op != "arith.mulf" or nest.reduction[-1] > _SHORT:
        return False
    return len(found := loads(nest.body)) == 2 and any(load.data.offset.stride(dim) == 0 for load in found)


def _pixels(machine: Machine) -> int:
    return machine.vector_registers // 2 - 2


def _unroll(draft: Draft, name: str, number: int, dim: int, value: int, choices: Iterable[int]) -> Formula:
    if (factor := draft.knob(f"{name}_{number}", value, choices)) != 1:
        draft.add(schedule.Unroll, stage=number, dim=dim, factor=factor)
    return factor


def _vectorize(draft: Draft, number: int, nest: Nest, dim: int, tile: Shape, lanes: int) -> None:
    """A short reduction may take its vectors across the results instead, which spares it the sums of lanes."""
    widths = (each for each in (lanes // 4, lanes // 2, lanes) if 1 < each <= tile[dim])
    width, last = draft.knob(f"lanes_{number}", min(lanes, tile[dim]), widths), len(nest.shape) - 1
    if 0 <= last < dim and nest.shape[last] >= lanes and math.prod(nest.reduction) <= _ACCUMULATORS * lanes:
        across = draft.knob(f"across_{number}", 0, (0, 1))
        draft.add(schedule.Vectorize, stage=number, dim=last, width=f"1 + {across} * {lanes - 1}")
        width = f"{across} + (1 - {across}) * {width}"
    draft.add(schedule.Vectorize, stage=number, dim=dim, width=width)


def _jam(draft: Draft, number: int, nest: Nest, dim: int, copies: Formula, is_small: bool) -> None:
    """Beside the copies along the vectors' dimension: of the next row, and of a short reduction."""
    rank, factors = len(nest.shape), [copies]
    if rows := [each for each in range(min(dim, rank)) if nest.shape[each] > 1]:
        factors.append(_unroll(draft, "rows", number, rows[-1], 1, (x for x in _FACTORS if x <= nest.shape[rows[-1]])))
    if nest.combiner and dim != (last := len(nest.extents) - 1):
        terms = nest.extents[last]
        usual = terms if is_small and 2 < terms <= _SHORT else 1  # such as a pool's window
        factors.append(_unroll(draft, "terms", number, last, usual, (1, terms) if terms <= 2 * _SHORT else _FACTORS))
    if sum(isinstance(each, str) for each in factors) > 1:
        draft.fit(product(*factors), _MOST_COPIES[is_small], "more copies of the body would only lengthen the code")


def _interchange(draft: Draft, number: int, rank: int, vectors: int, tile: Shape) -> None:
    """Any of the result's loops may be the innermost. Of a reduction's, that is the one which has the vectors."""
    long = [dim for dim in range(rank) if tile[dim] > 1]
    order = draft.order(f"innermost_{number}", rank, long if len(long) > 1 else ())
    order += sorted(range(rank, len(tile)), key=lambda dim: dim == vectors)
    if order != list(range(len(tile))):
        draft.add(schedule.Interchange, stage=number, order=listed(order))


def plain_stage(draft: Draft, number: int, kernel: FusedKernel, tile: Shape, machine: Machine) -> None:
    nest = kernel.stages[number]
    rank, lanes = len(nest.shape), _lanes(nest, machine)
    candidates = [dim for dim in range(max(rank - 1, 0), len(tile)) if tile[dim] > 1]
    if not candidates:
        return
    dim = max(
        candidates, key=lambda dim: (_is_contiguous(nest, dim)[0], min(tile[dim], lanes), _is_contiguous(nest, dim))
    )
    _vectorize(draft, number, nest, dim, tile, lanes)
    small = sum(1 for _ in walk(nest.body)) <= _SMALL_BODY
    if (chosen := _selector(nest, kernel.shared)) is not None:
        draft.add(schedule.Unroll, stage=number, dim=chosen, factor=nest.shape[chosen])
    elif dim == rank - 1 and _slides(nest, dim - 1):
        most = _pixels(machine)
        pixels = draft.knob(f"pixels_{number}", evenly(tile[dim - 1], most), range(1, min(tile[dim - 1], most) + 1))
        draft.add(schedule.Unroll, stage=number, dim=dim - 1, factor=pixels)
        draft.add(schedule.Unroll, stage=number, dim=len(tile) - 1, factor=nest.reduction[-1])
    else:
        vectors = max(tile[dim] // lanes, 1)
        usual = min(_ACCUMULATORS, vectors) if nest.combiner and small else 1
        choices = (each for each in _FACTORS[: 4 if small else 3] if each <= vectors)
        _jam(draft, number, nest, dim, _unroll(draft, "unroll", number, dim, usual, choices), small)
    _interchange(draft, number, rank, dim, tile)


def row_tiles(draft: Draft, real: FusedKernel, machine: Machine) -> dict[int, Formula]:
    """Enough rows to be worth a task, taken from the innermost dimension out."""
    kernel = real.typical
    rows = kernel.rows
    products = [stage for stage in kernel.stages if (found := as_product(stage)) and len(rows) - 1 in found.rows[-1:]]
    if products:
        multiple = math.lcm(*(register_rows(stage, machine) for stage in products))
        wanted = ceil(_TASK_ROWS, multiple) * multiple
    else:
        points = sum(math.prod(stage.extents) for stage in kernel.stages) // math.prod(rows)
        wanted = max(_TASK_POINTS // points, 1)
        # Rows that are single elements are read as vectors.
        scalars = [stage for stage in kernel.stages if stage.shape == rows]
        along = [stage for stage in scalars if not stage.combiner or _is_contiguous(stage, len(rows) - 1)[0] == 0]
        multiple = _ACCUMULATORS * _lanes(along[0], machine) if len(along) == len(kernel.stages) else 1
        if any(len(stage.shape) == len(rows) + 1 and _slides(stage, len(rows) - 1) for stage in kernel.stages):
            wanted = max(wanted, _pixels(machine))
    sizes = {}
    for dim in reversed(range(len(rows))):
        # A typical call may be less than a task, and a large one should not be cut into such small pieces.
        most = rows[dim] if dim or products or at_least(rows[dim], real.rows[dim]) else max(rows[dim], wanted)
        size = wanted if products and wanted < most else evenly(most, wanted, multiple)
        sizes[dim] = min(size, most), {min(each, most) for each in tile_sizes(most, multiple, 16 * size)}
        wanted, multiple = max(wanted // rows[dim], 1), 1
    tiles = {dim: draft.knob(f"tile_{dim}", *sizes[dim]) for dim in range(len(rows))}
    if held := sum(stage.result.size * stage.result.dtype.bytes for stage in kernel.stages[:-1]) // math.prod(rows):
        draft.fit(
            " * ".join(map(str, (*tiles.values(), held))),
            machine.l2_bytes // 2,
            "a task's intermediates must fit in half of L2",
        )
    return tiles
