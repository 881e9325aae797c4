"""Convolutions as products of patches, for weights that are made on the card. ttnn's own prepares them on the host."""

import math
from collections.abc import Callable
from typing import Any

from xdsl.ir import SSAValue

from tilewright.dtypes import Shape
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.permutes import PERMUTES
from tilewright.graph.rewrite import Rules
from tilewright.graph.simplify import SIMPLIFICATIONS
from tilewright.ir import host, shapes, ttir
from tilewright.ir.tensor import Tensor, apply
from tilewright.ir.windows import by_group, image_of, patches


def _matrices(weight: Tensor, groups: int) -> Tensor:
    """For each group: a row for each tap and each of the second dimension, and a column for each of the first."""
    matrix = weight.permute(2, 3, 1, 0).reshape(weight.size // weight.shape[0], weight.shape[0])
    return by_group(matrix, groups)


def _steps(settings: dict[str, Any]) -> tuple[Shape, Shape]:
    return shapes.per_dimension(settings["stride"], 2), shapes.per_dimension(settings["dilation"], 2)


def _with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x + bias.reshape(bias.size).to(x.dtype) if bias else x


def patch_rules(is_on_card: Callable[[SSAValue], bool]) -> Rules:
    rules = DECOMPOSITIONS.only(host.WeightGradient)
    rules |= PERMUTES.only(ttir.Permute) | SIMPLIFICATIONS.only(ttir.Reshape)

    @rules.on(ttir.Conv2d)
    def convolution(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **settings: Any) -> Any:
        if not (is_on_card(weight.value) or (bias and is_on_card(bias.value))) or not x.size or not out.size:
            return None
        x = x.reshape(*shapes.image(x.shape, **settings))
        settings["flattened_compat_info"] = None
        shape = shapes.convolution(x.shape, weight.shape, None, rank=2, groups=groups, **settings)
        padded = x.pad(dict(enumerate(shapes.paddings(settings["padding"], 2), 1)))
        windows = patches(padded, weight.shape[2:], *_steps(settings), shape[1:3], groups)
        sums = apply(ttir.Matmul, windows, _matrices(weight, groups), dtype=out.dtype)
        rows = sums if groups == 1 else sums.move(0, 1).reshape(math.prod(shape[:3]), shape[3])
        return _with_bias(rows, bias).reshape(*out.shape)

    @rules.on(ttir.ConvTranspose2d)
    def transposed(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *, groups: int, **settings: Any) -> Any:
        if not is_on_card(weight.value) or not x.size or not out.size:
            return None
        kernel, channels = weight.shape[2:], out.shape[3]
        sums = apply(ttir.Matmul, by_group(x, groups), _matrices(weight, groups), dtype=out.dtype, transpose_b=True)
        if groups > 1:
            sums = sums.reshape(*sums.shape[:2], math.prod(kernel), channels // groups).move(0, 2)
        sums = sums.reshape(*x.shape[:3], math.prod(kernel) * channels)
        parts = [sums.narrow(3, tap * channels, channels) for tap in range(math.prod(kernel))]
        corner = tuple(low for low, _ in shapes.paddings(settings["padding"], 2))
        return _with_bias(image_of(parts, kernel, *_steps(settings), corner, out.shape[1:3]), bias)

    return rules
