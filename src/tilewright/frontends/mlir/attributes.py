"""Checks that the readers share. Each raises ValueError with its reason."""

from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import Source
from tilewright.ir.parameters.sizes import Symbolic
from tilewright.ir.tensor import Tensor

FLOATS, INTEGERS = ("float",), ("signed", "unsigned")
BITS, NUMBERS = (*INTEGERS, "bool"), (*FLOATS, *INTEGERS)
ANY_KIND = (*NUMBERS, "bool")


def require_kind(kinds: Sequence[str], *operands: Tensor) -> None:
    """The operands have one element type, and it is of one of the kinds."""
    dtypes = list(dict.fromkeys(x.dtype for x in operands))
    require(len(dtypes) == 1, f"needs operands of one type, not {' and '.join(map(str, dtypes))}")
    require(dtypes[0].kind in kinds, f"does not take {dtypes[0]}")


def require_dimensions(dims: Sequence[int], rank: int, what: str) -> None:
    valid = all(dim in range(rank) for dim in dims) and len(set(dims)) == len(dims)
    require(valid, f"needs {what} to be distinct dimensions below {rank}, not {list(dims)}")


def declared_shapes(source: Source) -> list[Shape]:
    """Of the operands, as the file has them. A body written for scalars may be given whole tensors."""
    return [shape_of(operand.type, partly=True) for operand in source.op.operands]


def integer(source: Source, key: str, default: int | None = None) -> int:
    value = source.settings[key] if default is None else source.settings.get(key, default)
    require(isinstance(value, int), f"needs an integer for {key}")
    return int(value)


def size(source: Source, key: str) -> int:
    """An integer that may depend on parameters."""
    value: int = source.settings[key]
    require(isinstance(value, int | Symbolic), f"needs an integer for {key}")
    return value


def dimension(source: Source, key: str, rank: int) -> int:
    dim = integer(source, key)
    require(dim in range(rank), f"has no dimension {dim} at rank {rank}")
    return dim


def sizes(source: Source, key: str, count: int, default: int | None = None) -> Shape:
    """An integer for each of ``count`` dimensions. With a default, the list may be absent or empty."""
    values: Shape = source.integers(key) if default is None else source.integers(key, ()) or (default,) * count
    fits = len(values) == count and all(isinstance(n, int | Symbolic) for n in values)
    require(fits, f"needs {count} integers for {key}")
    return values


def structure(source: Source, key: str) -> dict[str, Any]:
    fields: dict[str, Any] = source.settings[key]
    require(isinstance(fields, dict), f"needs named fields for {key}")
    return fields


def listed(fields: dict[str, Any], key: str) -> Shape:
    """A field that lists dimensions. An empty one is not printed."""
    values = fields.get(key, ())
    require(isinstance(values, list | tuple) and all(isinstance(n, int) for n in values), f"needs integers for {key}")
    return tuple(values)


def word(source: Source, key: str, choices: Sequence[str], default: str | None = None) -> str:
    """An enum, which the generic form spells with its kind in front."""
    value = source.settings[key] if default is None else source.settings.get(key, default)
    chosen = str(value).rpartition(" ")[2]
    require(chosen in choices, f"needs {key} to be one of {', '.join(choices)}, not {value}")
    return chosen
