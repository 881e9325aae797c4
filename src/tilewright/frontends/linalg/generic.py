"""``linalg.generic``: as whole-tensor ops where that is proven to be the same, and else as a loop."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Region, SSAValue
from xdsl.ir.affine import AffineMap

from tilewright.dtypes import strides_of
from tilewright.errors import require
from tilewright.frontends.linalg.access import Index
from tilewright.frontends.linalg.affine import Linear
from tilewright.frontends.linalg.body import Body
from tilewright.frontends.linalg.control import counted_loop
from tilewright.frontends.linalg.lanes import Lanes, on_lanes
from tilewright.frontends.linalg.nest import Grid, Nest, make_nest
from tilewright.frontends.linalg.reductions import Reduction, reduction_in
from tilewright.frontends.linalg.sparse_nests import sparse_results
from tilewright.frontends.linalg.windows import over_windows
from tilewright.frontends.mlir.encodings import encoding_in
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir.tensor import Tensor


def _evaluate(
    nest: Nest, grid: Grid, wanted: Sequence[SSAValue], held: dict[int, Tensor] | None = None
) -> list[Tensor]:
    """``held`` has the arguments that have been read already."""
    held = held or {}
    given = {n: held[n] if n in held else grid.read(nest.operands[n]) for n in nest.body.reads(wanted)}
    with on_lanes(Lanes(None if nest.body.makes_tensors else grid.shape, grid.indices)):
        return [value.with_rank(len(grid.shape)) for value in nest.body.evaluate(given, wanted)]


def _at_once(nest: Nest, colliding: Sequence[set[int]]) -> list[Tensor] | None:
    """It applies if each output that is written more than once is a known reduction, or is never read."""
    body, reductions = nest.body, dict[int, Reduction]()
    read = body.reads(body.results)
    for number, (output, dims) in enumerate(zip(nest.outputs, colliding, strict=True)):
        if dims & output.dims:
            return None
        if len(nest.inputs) + number in read and len(output.dims) < len(nest.extents):
            if reduction := reduction_in(nest, number):
                reductions[number] = reduction
            elif dims:
                return None
    terms = [reductions[n].factors if n in reductions else (value,) for n, value in enumerate(body.results)]
    total = over_windows(nest, reductions[0]) if reductions and len(nest.outputs) == 1 else None
    wanted = [value for each in terms for value in each]
    values = {} if total else dict(zip(wanted, _evaluate(nest, Grid.over(nest.extents), wanted), strict=True))
    results = []
    for number, output in enumerate(nest.outputs):
        omitted = [dim for dim in range(len(nest.extents)) if dim not in output.dims]
        grid = Grid.over(nest.extents, dict.fromkeys(omitted, Linear()))
        if reduction := reductions.get(number):
            total = total or reduction.over([values[each] for each in terms[number]], omitted, nest.extents)
            value, total = reduction.onto(grid.read(output), total), None
        else:
            value = values[body.results[number]]
            for dim in omitted:  # the last write stays
                value = value.narrow(dim, value.shape[dim] - 1, 1)
        results.append(grid.write(output, value))
    return results


def _in_order(nest: Nest, dims: Sequence[int]) -> list[Tensor]:
    """Runs those loops as one, with the others as lanes."""
    body, first, counts = nest.body, len(nest.inputs), tuple(nest.extents[dim] for dim in dims)

    def grid_at(places: Sequence[Index]) -> Grid:
        return Grid((), places) if body.makes_tensors else Grid.over(nest.extents, dict(zip(dims, places, strict=True)))

    # What the loop does not move through is read before it, and written after it.
    start = grid_at([Linear()] * len(dims))
    still = {n for n, operand in enumerate(nest.operands) if operand.dims.isdisjoint(dims)}
    held = {n: start.read(nest.operands[n]) for n in sorted(still)}

    def step(counter: Tensor, state: list[Tensor]) -> list[Tensor]:
        grid = grid_at([counter / stride % count for stride, count in zip(strides_of(counts), counts, strict=True)])
        outputs = [replace(output, tensor=x) for output, x in zip(nest.outputs, state, strict=True)]
        carried = {n: x for n, x in enumerate(state, first) if n in still}
        values = _evaluate(replace(nest, outputs=outputs), grid, body.results, held | carried)
        return [
            value.expand(*output.tensor.shape) if n in still else grid.write(output, value)
            for n, (output, value) in enumerate(zip(outputs, values, strict=True), first)
        ]

    initial = [held.get(n, output.tensor) for n, output in enumerate(nest.outputs, first)]
    final = counted_loop(math.prod(counts), step, initial, checked=bool(body.checks))
    return [start.write(nest.operands[n], x) if n in still else x for n, x in enumerate(final, first)]


def structured(
    source: Source, operands: Sequence[Tensor], maps: Sequence[AffineMap], inputs: int, region: Region
) -> list[Tensor]:
    """The meaning of every structured op."""
    outputs = source.op.operands[inputs:]
    require(outputs and all(isinstance(each.type, TensorType) for each in outputs), "needs tensors for its outs")
    declared = [shape_of(each.type, partly=True) for each in (*outputs, *source.op.results)]
    require(declared[: len(outputs)] == declared[len(outputs) :], "needs a result of the type of each of its outs")
    dtypes = [x.dtype for x in operands]
    nest = make_nest(operands, maps, inputs, Body(region, source.walker, dtypes, dtypes[inputs:]))
    if 0 in nest.extents:
        return list(operands[inputs:])
    if any(map(encoding_in, source.op.operand_types)):
        return sparse_results(source, nest, partial(_evaluate, nest, Grid.over(nest.extents)))
    if nest.body.makes_tensors:
        return _in_order(nest, range(len(nest.extents)))
    colliding = [nest.colliding(output) for output in nest.outputs]
    return _at_once(nest, colliding) or _in_order(nest, sorted(set[int]().union(*colliding)))


@reads("linalg.generic")
def generic(source: Source, *operands: Tensor) -> list[Tensor]:
    maps, iterators = source.settings["indexing_maps"], source.settings["iterator_types"]
    require(len(source.op.regions) == 1, "needs a body")
    require(isinstance(maps, tuple) and maps and isinstance(maps[0], AffineMap), "needs a list of indexing maps")
    require(isinstance(iterators, tuple) and len(iterators) == maps[0].num_dims, "needs an iterator type for each loop")
    require(all(each in ("parallel", "reduction") for each in iterators), "needs parallel or reduction iterators")
    return structured(source, operands, maps, source.integers("operandSegmentSizes")[0], source.op.regions[0])
