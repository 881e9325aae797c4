"""``pack`` and ``unpack``, which move between a tensor and its tiles."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.frontends.linalg.forms import DYNAMIC
from tilewright.frontends.linalg.sizes import known, mixed, require_at_least, require_shape
from tilewright.frontends.mlir.attributes import ANY_KIND, require_dimensions, require_kind
from tilewright.frontends.mlir.table import Source, reads
from tilewright.frontends.stablehlo.movement import pad_with
from tilewright.ir.tensor import Tensor


class _Tiling(NamedTuple):
    #: The plain shape, rounded up to whole tiles.
    whole: Shape
    #: The same, with each tiled dimension as a count and a tile.
    split: Shape
    #: The permutation from that to the packed shape.
    order: Sequence[int]


def _tiling(source: Source, plain: Tensor, packed: Tensor, sizes: Sequence[Tensor]) -> _Tiling:
    require_kind(ANY_KIND, plain, packed)
    dims, tiles = source.integers("inner_dims_pos"), known(mixed(source, "static_inner_tiles", iter(sizes)))
    outer = source.integers("outer_dims_perm", ()) or range(plain.rank)
    require_dimensions(dims, plain.rank, "inner_dims_pos")
    require(sorted(outer) == list(range(plain.rank)), "needs outer_dims_perm to be a permutation")
    require(
        len(tiles) == len(dims) and all(tile > 0 for tile in tiles), "needs a positive tile for each inner dimension"
    )
    require(packed.rank == plain.rank + len(dims), f"needs tiles of rank {plain.rank + len(dims)}")
    tile_of, counts = dict(zip(dims, tiles, strict=True)), [packed.shape[outer.index(n)] for n in range(plain.rank)]
    reason = f"has tiles of {list(packed.shape)}, which do not fit {list(plain.shape)}"
    require_shape(packed.shape[plain.rank :], tiles, reason)
    split, starts = list[int](), []
    for dim, (size, count) in enumerate(zip(plain.shape, counts, strict=True)):
        if dim in tile_of:
            require_at_least(count * tile_of[dim], size, reason)
        else:
            require_shape([count], [size], reason)
        starts.append(len(split))
        split += [count, tile_of[dim]] if dim in tile_of else [count]
    whole = tuple(count * tile_of.get(dim, 1) for dim, count in enumerate(counts))
    return _Tiling(whole, tuple(split), [*(starts[dim] for dim in outer), *(starts[dim] + 1 for dim in dims)])


@reads("linalg.pack", "tensor.pack")
def pack(source: Source, x: Tensor, packed: Tensor, *others: Tensor) -> Tensor:
    pads = len(others) > source.integers("static_inner_tiles").count(DYNAMIC)
    whole, split, order = _tiling(source, x, packed, others[pads:])
    if pads:
        zeros = (0,) * x.rank
        x = pad_with(x, others[0], zeros, [a - b for a, b in zip(whole, x.shape, strict=True)], zeros)
    require_shape(x.shape, whole, f"needs a padding_value, since its tiles do not divide {list(x.shape)}")
    return x.reshape(*split).permute(*order)


@reads("linalg.unpack", "tensor.unpack")
def unpack(source: Source, packed: Tensor, plain: Tensor, *sizes: Tensor) -> Tensor:
    whole, _, order = _tiling(source, plain, packed, sizes)
    x = packed.permute(*map(order.index, range(packed.rank))).reshape(*whole)
    for dim, size in enumerate(plain.shape):
        x = x.narrow(dim, 0, size)
    return x
