"""How a card holds the state of a step of training."""

import math
from collections.abc import Mapping
from typing import Any

from xdsl.ir import Attribute

from tilewright.dtypes import Shape, Spec
from tilewright.ir.functions import RESIDENT
from tilewright.ir.ttnn import TILE_SIDE, Held, HeldAttr
from tilewright.targets.interface import StateLayout


def _is_filter(shape: Shape) -> bool:
    return len(shape) > 2 and max(shape[2:]) < TILE_SIDE


def _order(shape: Shape) -> Shape:
    """The taps, the inputs and then the outputs, as a product with patches takes them."""
    return (*range(2, len(shape)), 1, 0)


class TiledState(StateLayout):
    """In tiles, each 3×3 filter would be padded to 32×32, so a convolution's filters become one matrix."""

    most_programs = 4

    def held_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape[1:]), shape[0]) if _is_filter(shape) else shape

    def to_device(self, x: Any) -> Any:
        shape = tuple(x.shape)
        return x.permute(*_order(shape)).reshape(*self.held_shape(shape)) if _is_filter(shape) else x

    def from_device(self, x: Any, shape: Shape) -> Any:
        if not _is_filter(shape):
            return x
        return x.reshape(*(shape[dim] for dim in _order(shape))).permute(*map(_order(shape).index, range(len(shape))))

    def tags(self, spec: Spec) -> Mapping[str, Attribute]:
        return {RESIDENT: HeldAttr(Held("f32"))} if spec.dtype.is_float and spec.dtype.bits <= 32 and spec.size else {}
