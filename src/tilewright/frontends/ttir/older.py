"""Ops that had StableHLO's meaning in older files."""

import math
from typing import Any

from tilewright.dtypes import I64, Shape
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.mlir.attributes import sizes, structure, word
from tilewright.frontends.mlir.table import Source
from tilewright.frontends.stablehlo.bodies import formulas
from tilewright.frontends.stablehlo.convolution import KernelAxis, convolve, named_layout
from tilewright.frontends.stablehlo.gather import gather
from tilewright.frontends.stablehlo.scatter import places, scatter_flat
from tilewright.frontends.stablehlo.windows import axes_of, pool
from tilewright.frontends.ttir.table import as_declared, spells
from tilewright.ir.tensor import Tensor, maximum


def _as_integers(x: Tensor) -> Tensor:
    return x.to(I64) if x.dtype.is_float else x


@spells("gather", having="slice_sizes")
def gather_slices(source: Source, input: Tensor, start_indices: Tensor, *, slice_sizes: Shape) -> Tensor:
    return gather(input, _as_integers(start_indices), source.settings, slice_sizes).to(source.dtype)


def _scatter_kind(source: Source) -> str:
    """It overwrites, but the oldest form has a body."""
    match formulas(source, source.op.regions[0]) if source.op.regions else [1]:
        case [1]:
            return "second"
        case [("ttir.add", 0, 1, *_) | ("ttir.add", 1, 0, *_)]:
            return "sum"
    raise UnsupportedError("its body must add the update, or give it")


@spells("scatter", having="update_window_dims")
def scatter_slices(
    source: Source, input: Tensor, scatter_indices: Tensor, update: Tensor, *, update_window_dims: Shape
) -> Tensor:
    offsets, valid = places(source.settings, input, _as_integers(scatter_indices), update)
    return scatter_flat(_scatter_kind(source), [input], offsets, valid, [update.to(input.dtype)])[0].to(source.dtype)


def _pairs(source: Source, rank: int) -> list[tuple[int, int]]:
    padding = sizes(source, "padding", 2 * rank, 0)
    return list(zip(padding[::2], padding[1::2], strict=True))


def _field(key: str, value: Any) -> Any:
    """The spatial dimensions are written like a shape: ``2x3``."""
    return tuple(map(int, str(value).split("x"))) if key.endswith("spatial_dimensions") else value


@spells("convolution", older=True)
def convolution(
    source: Source,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    feature_group_count: int,
    batch_group_count: int,
) -> Tensor:
    layout = named_layout({key: _field(key, value) for key, value in structure(source, "convolution_layout").items()})
    rank, groups = len(layout.input) - 2, (feature_group_count, batch_group_count)
    steps = (sizes(source, key, rank, 1) for key in ("window_strides", "input_dilation", "weight_dilation"))
    axes = [KernelAxis(stride, *pair, *rest) for pair, stride, *rest in zip(_pairs(source, rank), *steps, strict=True)]
    flips = sizes(source, "window_reversal", rank, 0)
    if bias is None:
        return convolve(input, weight, layout, axes, flips, groups, source.dtype)
    sums, feature = convolve(input, weight, layout, axes, flips, groups, source.dtype.widened), layout.output[-1]
    require(bias.size == sums.shape[feature], f"has a bias of {list(bias.shape)} for {sums.shape[feature]} features")
    return (sums + bias.to(sums.dtype).along(feature, sums.rank)).to(source.dtype)


@spells("pooling", older=True)
def pooling(source: Source, *inputs: Tensor, window_dimensions: Shape) -> list[Tensor]:
    """An average counts the padding."""
    method, rank = word(source, "pooling_method", ("Average", "Max", "Sum")), len(window_dimensions)
    require(all(x.rank == rank for x in inputs), f"needs inputs of rank {rank}")
    axes = axes_of(source, rank, _pairs(source, rank))
    if method == "Max":
        return as_declared(source, *(pool(x, "max", axes, lambda a, b: [maximum(a[0], b[0])]) for x in inputs))
    sums = (pool(x.widen(), "sum", axes, lambda a, b: [a[0] + b[0]]) for x in inputs)
    return as_declared(source, *(x / math.prod(window_dimensions) if method == "Average" else x for x in sums))
