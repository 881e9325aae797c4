"""Constants as they are written. One is decoded only when it is used, and a splat stays one element."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ComplexType, TensorType, i64
from xdsl.ir import Attribute

from tilewright.dtypes import BOOL, DType, Shape
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.mlir.limits import shape_of
from tilewright.ir.definition import PythonValue
from tilewright.ir.types import dtype_of
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array

_ELEMENT = re.compile(r"[-+\w.]+")
_NUMBER = re.compile(r"[-+]?\d+(\.\d*([eE][-+]?\d+)?)?")
_ENTRIES = re.compile(r"(\[\[.*?\]\]|\[[^\[\]]*\]|\d+),(.+)")
_ALIGNMENT_BYTES = 4  # a resource begins with the alignment that it asks for


def _element(text: str, dtype: DType) -> Any:
    if text in ("true", "false") and dtype is BOOL:
        return text == "true"
    if not (text.startswith(("0x", "-0x")) or _NUMBER.fullmatch(text)):
        raise ValueError(f"has the element {text[:40]!r}, which is not a number")
    if dtype.is_float and "x" not in text:
        return float(text)
    if "." in text:
        raise ValueError(f"has the element {text[:40]}, which is not an integer")
    value = int(text, 16 if "x" in text else 10)
    if not -(1 << (dtype.bits - 1)) * (dtype.kind in ("signed", "bool")) <= value < 1 << dtype.bits:
        raise ValueError(f"has the element {text[:40]}, which {dtype} cannot hold")
    return np.array(value, f"u{dtype.bytes}").view(dtype.numpy)[()] if dtype.is_float else dtype.convert(value)


def _skeleton(shape: Shape, element: str) -> str:
    for size in reversed(shape):
        element = f"[{','.join([element] * size)}]"
    return element


def _from_bytes(text: str, dtype: DType, count: int, parts: int, skipped: int = 0) -> Array:
    try:
        data = bytes.fromhex(text.removeprefix("0x"))[skipped:]
    except ValueError:
        raise ValueError("has data that is not hexadecimal") from None
    if dtype is BOOL and len(data) == -(-count // 8) and len(data) != count:
        return np.unpackbits(np.frombuffer(data, np.uint8), count=count, bitorder="little").astype(np.bool_)
    if len(data) not in (parts * dtype.bytes, count * parts * dtype.bytes):
        raise ValueError(f"has {len(data):,} bytes of data for {count:,} elements of {dtype}")
    return np.frombuffer(data, np.uint8) != 0 if dtype is BOOL else np.frombuffer(data, dtype.numpy)


@dataclass(frozen=True, eq=False)
class Literal:
    #: What stands between the angle brackets.
    text: str
    type: Any
    #: For a ``dense_resource``, the file's resources, which come at its end.
    resources: Mapping[str, str] | None = None

    @property
    def shape(self) -> Shape:
        return shape_of(self.type)

    def parts(self, dtype: DType | None = None) -> list[Array]:
        """One array, or two for a complex type. Each has the literal's shape, or none if it is a splat."""
        shape, count, element = self.shape, math.prod(self.shape), self.type.element_type
        parts = 2 if isinstance(element, ComplexType) else 1
        dtype = dtype or dtype_of(element.element_type if parts == 2 else element)
        text = "".join(self.text.split())
        if not count:
            return [np.zeros(shape, dtype.numpy)] * parts
        if self.resources is not None:
            if text.strip('"') not in self.resources:
                raise UnsupportedError(
                    f"the values of this constant were left out of the file ({text[:60]})\n"
                    "  hint: print the module again with no constant or resource elided, or make them arguments"
                )
            flat = _from_bytes(self.resources[text.strip('"')], dtype, count, parts, _ALIGNMENT_BYTES)
        elif text.startswith('"'):
            flat = _from_bytes(text.strip('"'), dtype, count, parts)
        else:
            elements, skeleton, one = _ELEMENT.findall(text), _ELEMENT.sub("x", text), "(x,x)" if parts == 2 else "x"
            if skeleton != one and (len(elements) != count * parts or skeleton != _skeleton(shape, one)):
                raise ValueError(f"has elements that do not form the shape {list(shape)}")
            with np.errstate(all="ignore"):
                flat = np.array([_element(each, dtype) for each in elements], dtype.numpy)
        return [flat[part::parts].reshape(shape if len(flat) == count * parts else ()) for part in range(parts)]

    def tolist(self) -> Any:
        """For an attribute that lists a few sizes, such as a padding."""
        if math.prod(self.shape) > 1 << 12:
            raise ValueError("has an attribute with too many elements")
        return np.broadcast_to(self.parts()[0], self.shape).tolist()


class SparseLiteral(Literal):
    """``sparse<coordinates, values>``, whose other elements are zero."""

    def entries(self, dtype: DType | None = None) -> tuple[Array, Array]:
        """A row of coordinates for each dimension, and the values."""
        shape, text = self.type.get_shape(), "".join(self.text.split()) or "[],[]"
        if not shape or not (found := _ENTRIES.fullmatch(text)):
            raise ValueError("needs coordinates and values, as in sparse<[[0, 1], [2, 0]], [1.0, 2.0]>")
        places, values = found.groups()
        count = 1 if places.isdigit() else len(_ELEMENT.findall(places)) // len(shape)  # a splat is one entry
        listed = (count,) if len(shape) == 1 and not places.startswith("[[") else (count, len(shape))
        coordinates = np.broadcast_to(Literal(places, TensorType(i64, listed)).parts()[0], listed)
        coordinates = coordinates.reshape(count, len(shape))
        require(((coordinates >= 0) & (coordinates < shape)).all(), f"has an entry outside the shape {list(shape)}")
        require(len(np.unique(coordinates, axis=0)) == count, "has two entries at one place")
        parts = Literal(values, TensorType(self.type.element_type, (count,))).parts(dtype)
        if len(parts) > 1:
            raise UnsupportedError("a sparse constant must be real")
        return np.ascontiguousarray(coordinates.T), np.broadcast_to(parts[0], count).copy()

    def parts(self, dtype: DType | None = None) -> list[Array]:
        coordinates, values = self.entries(dtype)
        memory.require(math.prod(self.shape) * values.itemsize, "a constant")
        whole = np.zeros(self.shape, values.dtype)
        whole[tuple(coordinates)] = values
        return [whole]


def held(values: Mapping[str, Any]) -> dict[str, Attribute]:
    return {key: value if isinstance(value, Attribute) else PythonValue(value) for key, value in values.items()}
