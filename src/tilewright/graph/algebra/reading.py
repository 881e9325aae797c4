"""Reads TTIR ops as the operators of equations. An op that is several of those is first spelled out as them."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tilewright.dtypes import Shape
from tilewright.graph.algebra.operators import ELEMENTWISE_NAMES, Cut, Norm, Window
from tilewright.graph.decompose.norms import batch_norm
from tilewright.graph.rewrite import OpTable, kind_of
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, apply

#: An operator's name, and then its arguments, which are tensors and settings.
Reading: TypeAlias = tuple[Any, ...]
#: Each row gives a `Reading`, or the op in simpler ops, or None.
READERS = OpTable[Reading | Tensor | None]()
reads = READERS.on
reads(*ELEMENTWISE_NAMES)(lambda out, *operands: (ELEMENTWISE_NAMES[kind_of(out)], *operands))
reads(ttir.BatchNormInference)(batch_norm)
reads(ttir.Reshape)(lambda out, x, **_: ("reshape", x, out.shape))


@reads(ttir.Matmul, ttir.Linear)
def product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, **flags: Any) -> Reading | Tensor | None:
    if bias:
        return apply(ttir.Matmul, a, b, **flags) + bias
    if min(a.rank, b.rank) < 2:
        a, b = a.with_rank(max(a.rank, 2)), b.unsqueeze(1) if b.rank == 1 else b
        return None if any(flags.values()) else apply(ttir.Matmul, a, b).reshape(*out.shape)
    if any(flags.values()):
        a, b = (x.transpose() if flags[key] else x for x, key in ((a, "transpose_a"), (b, "transpose_b")))
        return apply(ttir.Matmul, a, b)
    return "matmul", a, b


@reads(ttir.Permute)
def permute(out: Tensor, x: Tensor, *, permutation: Shape) -> Reading | None:
    return ("transpose", x) if permutation == (*range(x.rank - 2), x.rank - 1, x.rank - 2) else None


@reads(ttir.Conv2d)
def convolution(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any
) -> Reading | Tensor | None:
    if settings["flattened_compat_info"]:
        return None
    if bias:
        return apply(ttir.Conv2d, x, weight, None, **settings) + bias
    stride, dilation = (shapes.per_dimension(settings[key], 2) for key in ("stride", "dilation"))
    return "conv", x, weight, Window(stride, (*shapes.paddings(settings["padding"], 2),), dilation, settings["groups"])


@reads(ttir.Sum, ttir.Mean)
def reduction(out: Tensor, x: Tensor, *, keep_dim: bool, dim_arg: Sequence[int] | None) -> Reading | Tensor | None:
    dims = shapes.axes(dim_arg, x.rank)
    if keep_dim and len(dims) == 1:
        return "sum" if kind_of(out) is ttir.Sum else "mean", x, dims[0] - x.rank
    for dim in dims:
        x = x.reduce(kind_of(out), dim, keep=True)
    return x.reshape(*out.shape)


@reads(ttir.SliceStatic)
def part(out: Tensor, x: Tensor, *, begins: Shape, ends: Shape, step: Shape) -> Reading | Tensor | None:
    if any(each < 1 for each in step):
        return None
    spans = map(shapes.slice_span, x.shape, begins, ends, step)
    cuts = [Cut(n - x.rank, *span, step[n]) for n, span in enumerate(spans) if out.shape[n] != x.shape[n]]
    if len(cuts) == 1:
        return "slice", x, cuts[0]
    for cut in cuts:
        x = x.narrow(*cut)
    return x


@reads(ttir.Concat)
def concatenation(out: Tensor, *parts: Tensor, dim: int) -> Reading | None:
    return ("concat", *parts, shapes.axis(dim, out.rank) - out.rank) if len(parts) == 2 else None


@reads(ttir.LayerNorm, ttir.RMSNorm)
def norm(out: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, **settings: Any) -> Reading | Tensor:
    if not weight and not bias:
        return "normalize", x, Norm(kind_of(out), settings["normalized_shape"], settings["epsilon"])
    x = apply(kind_of(out), x, **settings)
    x = x * weight if weight else x
    return x + bias if bias else x
