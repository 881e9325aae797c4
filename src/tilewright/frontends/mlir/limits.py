"""How large a file's contents may be. Beyond these it is refused at once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from xdsl.dialects.builtin import AnyFloat, IndexType, IntegerType, TensorType
from xdsl.ir import Attribute

from tilewright.dtypes import Shape
from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.encodings import encoding_in
from tilewright.frontends.mlir.unknowns import evaluated
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION
from tilewright.ir.parameters.expression import Expression

DEEPEST_NESTING = 64  # of regions, attributes and types; and, apart from those, of calls
LARGEST_ALIAS = 1 << 24  # the characters that the aliases within an alias stand for
HIGHEST_RANK = 24
MOST_ELEMENTS = 1 << 36
MOST_OPS = 500_000  # once calls are inlined
_is_stored = ContextVar("is_stored", default=True)


@contextmanager
def never_stored() -> Iterator[None]:
    """For the values within a sparse kernel, which may have any number of elements."""
    token = _is_stored.set(False)
    try:
        yield
    finally:
        _is_stored.reset(token)


def _sizes(type: Any) -> tuple[Any, ...]:
    written = tuple(None if size < 0 else size for size in type.get_shape())
    if not isinstance(type.encoding, Expression):
        return written
    sizes = evaluated(type.encoding)
    pairs = zip(written, sizes, strict=True) if isinstance(sizes, tuple) and len(sizes) == len(written) else None
    if pairs is None or any(size < 0 or number not in (None, size) for number, size in pairs):
        raise ValueError(f"has the type {type}, whose expression does not give its shape")
    return tuple(sizes)


def shape_of(type: Attribute, *, partly: bool = False) -> Shape:
    """A scalar is held as a tensor of rank 0. With ``partly``, a size that the type leaves open is None."""
    if isinstance(type, IntegerType | IndexType | AnyFloat):
        return ()
    if not isinstance(type, TensorType):
        raise UnsupportedError(f"the type {type} is not supported; values must be tensors of a known rank")
    shape = _sizes(type)
    if None in shape and not partly:
        raise UnsupportedError(f"{type} has a dynamic size that does not follow from the arguments' shapes")
    if len(shape) > HIGHEST_RANK:
        raise UnsupportedError(f"a rank of {len(shape)} is beyond the limit of {HIGHEST_RANK}")
    numbers = [size for size in shape if isinstance(size, int)]
    is_too_many = math.prod(filter(None, numbers)) > MOST_ELEMENTS and _is_stored.get() and not encoding_in(type)
    if is_too_many or max(numbers, default=0) > LARGEST_DIMENSION:
        raise UnsupportedError(
            f"{type} is beyond the limits of {LARGEST_DIMENSION:,} for a dimension and {MOST_ELEMENTS:,} elements"
        )
    return shape
