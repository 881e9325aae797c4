"""How large a file's contents may be. Beyond these it is refused at once."""

import math
from typing import Any

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute

from tilewright.dtypes import Shape
from tilewright.errors import UnsupportedError
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION

DEEPEST_NESTING = 64  # of regions, attributes and types; and, apart from those, of calls
LARGEST_ALIAS = 1 << 24  # the characters that the aliases within an alias stand for
HIGHEST_RANK = 24
MOST_ELEMENTS = 1 << 36
MOST_OPS = 500_000  # once calls are inlined


def shape_of(type: Attribute) -> Shape:
    if not isinstance(type, TensorType):
        raise UnsupportedError(f"the type {type} is not supported; values must be tensors of a known rank")
    ranked: Any = type
    shape: Shape = ranked.get_shape()
    if any(size < 0 for size in shape):
        raise UnsupportedError(f"{type} has a dynamic size; export the program with a number for each ?")
    if len(shape) > HIGHEST_RANK:
        raise UnsupportedError(f"a rank of {len(shape)} is beyond the limit of {HIGHEST_RANK}")
    if max(shape, default=0) > LARGEST_DIMENSION or math.prod(filter(None, shape)) > MOST_ELEMENTS:
        raise UnsupportedError(
            f"{type} is beyond the limits of {LARGEST_DIMENSION:,} for a dimension and {MOST_ELEMENTS:,} elements"
        )
    return shape
