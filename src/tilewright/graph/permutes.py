"""Moves each permute down past the ops that do not mind it, until it meets its inverse.

TTIR's images are channels-last and torch's are not, so import wraps each convolution in a pair of permutes. These
rules leave one at each end of the model.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from tilewright.dtypes import Shape
from tilewright.graph.rewrite import Rules, kind_of, made_by
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, apply

PERMUTES = Rules()
sinks = PERMUTES.on
_HEADS_FIRST = (0, 2, 1, 3)
_T = TypeVar("_T")


def _undone(values: Sequence[_T], order: Shape) -> tuple[_T, ...]:
    """Something for each dimension of a permute's result, listed for the dimensions of its source."""
    return tuple(values[order.index(dim)] for dim in range(len(order)))


def _source(x: Tensor) -> tuple[Tensor, Shape] | None:
    made = made_by(x, ttir.Permute)
    return made and (made.operands[0], made.settings["permutation"])


def _sinking(x: Tensor) -> tuple[Tensor, Shape] | None:
    """The one that splits heads off for attention has no inverse to meet, and a card's tiles want it where it is."""
    found = _source(x)
    return found if found and found[1] != _HEADS_FIRST else None


@sinks(ttir.Permute)
def two_permutes(out: Tensor, x: Tensor, *, permutation: Shape) -> Tensor | None:
    if found := _source(x):
        return found[0].permute(*(found[1][dim] for dim in permutation))
    return x if permutation == tuple(range(x.rank)) else None


@sinks(ttir.Reshape)
def unit_dimensions(out: Tensor, x: Tensor, *, shape: Shape) -> Tensor | None:
    """A reshape that only adds or drops dimensions of 1, as around a convolution in one dimension."""
    if not (found := _sinking(x)) or [n for n in x.shape if n != 1] != [n for n in out.shape if n != 1]:
        return None
    sources = [dim for dim, size in zip(found[1], x.shape, strict=True) if size != 1]
    if sources == sorted(sources):
        return None
    # The dimensions of 1 go first, in their own order, which is where an image's batch and height are.
    units = iter(range(count := out.rank - len(sources)))
    others = (count + sorted(sources).index(dim) for dim in sources)
    order = tuple(next(units if size == 1 else others) for size in out.shape)
    return found[0].reshape(*_undone(out.shape, order)).permute(*order)


@sinks(*ttir.ELEMENTWISE)
def elementwise(out: Tensor, *operands: Tensor, **settings: Any) -> Tensor | None:
    """The large operands must be permuted alike. Those that are broadcast or filled take the inverse."""
    large = (x for x in operands if x.size == out.size and not made_by(x, ttir.Full))
    orders = {found and found[1] for found in map(_sinking, large)}
    order = orders.pop() if len(orders) == 1 else None
    if not order or out.size == 1 or len(order) != out.rank:
        return None
    inverse = _undone(range(out.rank), order)
    sources = [x.with_rank(out.rank).permute(*inverse) if x.size != 1 else x for x in operands]
    return apply(kind_of(out), *sources, dtype=out.dtype, **settings).permute(*order)


@sinks(ttir.Concat)
def concat(out: Tensor, *parts: Tensor, dim: int) -> Tensor | None:
    found = [each for each in map(_sinking, parts) if each]
    if len(found) < len(parts) or len({order for _, order in found}) > 1:
        return None
    order = found[0][1]
    return apply(ttir.Concat, *(source for source, _ in found), dim=order[dim]).permute(*order)


@sinks(ttir.SliceStatic)
def slice_static(out: Tensor, x: Tensor, **settings: Shape) -> Tensor | None:
    found = _sinking(x)
    moved: dict[str, Any] = {name: _undone(values, found[1]) for name, values in settings.items()} if found else {}
    return found and apply(ttir.SliceStatic, found[0], **moved).permute(*found[1])


@sinks(ttir.Pad)
def pad(out: Tensor, x: Tensor, *, padding: Shape, value: float) -> Tensor | None:
    if not (found := _sinking(x)):
        return None
    pairs = _undone(list(zip(padding[::2], padding[1::2], strict=True)), found[1])
    return apply(ttir.Pad, found[0], padding=sum(pairs, ()), value=value).permute(*found[1])


@sinks(ttir.BatchNormInference, ttir.GroupNorm)
def channel_norm(out: Tensor, x: Tensor, *others: Tensor | None, **settings: Any) -> Tensor | None:
    found, name = _source(x), "dimension" if "dimension" in settings else "channel_dim"
    if not found or found[1][0] != 0:
        return None
    return apply(kind_of(out), found[0], *others, **settings | {name: found[1][settings[name]]}).permute(*found[1])


@sinks(*ttir.REDUCTIONS - {ttir.Argmax})
def reduction(out: Tensor, x: Tensor, *, keep_dim: bool, dim_arg: Shape | None) -> Tensor | None:
    if not (found := _source(x)):
        return None
    source, order = found
    dims = sorted(order[dim] for dim in shapes.axes(dim_arg, x.rank))
    reduced = apply(kind_of(out), source, dtype=out.dtype, keep_dim=True, dim_arg=dims)
    return reduced.permute(*order).reshape(*out.shape)


@sinks(ttir.Matmul, ttir.Linear)
def transposed_operand(out: Tensor, *operands: Tensor | None, **flags: Any) -> Tensor | None:
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        x = operands[position]
        if x and (found := _source(x)) and found[1] == (*range(x.rank - 2), x.rank - 1, x.rank - 2):
            plain = *operands[:position], found[0], *operands[position + 1 :]
            return apply(kind_of(out), *plain, dtype=out.dtype, **flags | {flag: not flags[flag]})
    return None
