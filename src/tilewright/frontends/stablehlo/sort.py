"""``sort``, which is always stable here, and the top k."""

from collections.abc import Callable
from typing import Any

from tilewright.dtypes import BOOL, I32, I64
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.mlir.attributes import integer, structure
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo.bodies import Group, formulas, require_alike
from tilewright.frontends.stablehlo.elementwise import total_order
from tilewright.graph.rewrite import made_by
from tilewright.ir import shapes, ttir
from tilewright.ir.control import while_loop
from tilewright.ir.tensor import Tensor, apply, apply_all, arange, full, minimum, where


def _of_the_other(formula: Any) -> Any:
    """A formula of the first element's values, for the second's. One that uses both matches nothing."""
    if isinstance(formula, int):
        return None if formula % 2 else formula + 1
    return tuple(map(_of_the_other, formula)) if isinstance(formula, tuple) else formula


def _by_key(source: Source, comparison: Tensor, dim: int) -> Tensor | None:
    """The order, if the comparator compares one function of each element. ``comparison`` is its result."""
    made = made_by(comparison, ttir.Lt, ttir.Gt)
    match formulas(source, source.op.regions[0]):
        case [("LT" | "GT", first, second)] if made and _of_the_other(first) == second:
            key = made.operands[0]
            return apply_all(ttir.Sort, [key], key.dtype, I64, dim=dim, descending=made.op is ttir.Gt, stable=True)[1]
    return None


def _bitonic(inputs: Group, dim: int, precedes: Callable[[Group, Group], Tensor]) -> Tensor:
    """The order by any comparator, from a sorting network. One loop runs its stages, over indices padded to 2ⁿ."""
    size, rank = inputs[0].shape[dim], inputs[0].rank
    padded = 1 << int(size - 1).bit_length()
    shape, place = shapes.with_size(inputs[0].shape, dim, padded), arange(padded).along(dim, rank)

    def stage(state: Group) -> Group:
        own, block, distance = state
        other = apply(ttir.Gather, own, (place ^ distance).expand(*shape), dim=dim)
        a, b = ([apply(ttir.Gather, x, minimum(at, size - 1), dim=dim) for x in inputs] for at in (own, other))
        is_first = where((own < size) & (other < size), precedes(a, b) | (~precedes(b, a) & (own < other)), own < other)
        wants_first = (place & distance).eq(0).eq((place & block).eq(0))
        ends = distance.eq(1)
        kept = where(is_first.eq(wants_first), own, other)
        return [kept, where(ends, block * 2, block), where(ends, block, distance / 2)]

    start = [place.expand(*shape), full((), 2, I64), full((), 1, I64)]
    return minimum(while_loop(lambda state: state[1] <= padded, stage, start)[0].slice(dim, 0, size), size - 1)


@reads("stablehlo.sort")
def sort(source: Source, *operands: Tensor) -> Group:
    inputs = list(operands)
    require_alike(inputs, "inputs")
    dim = shapes.axis(integer(source, "dimension", -1), inputs[0].rank)

    def precedes(first: Group, second: Group) -> Tensor:
        pairs = [x for pair in zip(first, second, strict=True) for x in pair]
        results = source.walker.elementwise(source.op.regions[0], pairs)
        if [each.dtype for each in results] != [BOOL]:
            raise ValueError("needs a comparator that gives one bool")
        return results[0]

    comparison = precedes(inputs, inputs)
    if inputs[0].shape[dim] == 1 or not inputs[0].size:
        return inputs
    order = _by_key(source, comparison, dim) or _bitonic(inputs, dim, precedes)
    return [apply(ttir.Gather, x, order, dim=dim) for x in inputs]


def _best(inputs: Group, dim: int, count: int, largest: bool) -> Group:
    """The first of the inputs is the key. Of equal keys, the earlier comes first."""
    key = total_order(inputs[0]) if inputs[0].dtype.is_float else inputs[0]
    require(0 <= count <= key.shape[dim], f"cannot take {count} of {key.shape[dim]} elements")
    order = apply_all(ttir.Sort, [key], key.dtype, I64, dim=dim, descending=largest, stable=True)[1]
    return [apply(ttir.Gather, x, order.narrow(dim, 0, count), dim=dim) for x in inputs]


@reads("chlo.top_k", "@mhlo.topk")
def top_k(source: Source, x: Tensor, *, count: int | None = None) -> Group:
    require(x.rank, "needs an operand with a dimension")
    if count is None:
        count = integer(source, "k") if "k" in source.settings else source.shape[-1]
    return _best([x, arange(x.shape[-1], dtype=I32).expand(*x.shape)], x.rank - 1, count, largest=True)


@reads("@ApproxTopK")
def approximate_top_k(source: Source, *operands: Tensor, count: int | None = None) -> Group:
    """Exact. The operands are the inputs, then a scalar for each."""
    inputs, scalars = list(operands[: len(operands) // 2]), operands[len(operands) // 2 :]
    require_alike(inputs, "inputs")
    dim = shapes.axis(structure(source, "mhlo.backend_config")["reduction_dim"], inputs[0].rank)
    pairs = [full((), 0, x.dtype) for x in scalars for _ in range(2)]
    (comparison,) = source.walker.call(source.settings["called_computations"][0], pairs)
    made = made_by(comparison, ttir.Lt, ttir.Gt)
    if not made or made.operands != pairs[:2]:
        raise UnsupportedError("its comparator must be one comparison of the first input")
    count = shape_of(source.op.results[0].type, partly=True)[dim] if count is None else count
    require(count is not None, "needs a result whose type says how many it takes")
    return _best(inputs, dim, count, largest=made.op is ttir.Gt)
