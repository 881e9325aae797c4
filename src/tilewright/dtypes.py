"""Element types and tensor specs, shared by the compiler and the runtime."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

#: While a dynamic model is imported, it may be an `ir.parameters.sizes.Symbolic`, which stands in for an integer.
Size: TypeAlias = int
Shape: TypeAlias = tuple[Size, ...]
Number: TypeAlias = bool | int | float
Kind: TypeAlias = Literal["float", "signed", "unsigned", "bool"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Each exists once, so they compare by identity."""

    name: str
    kind: Kind
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper().replace("UI", "U") if self.kind != "bool" else "BOOL"  # its name in this module

    @property
    def bytes(self) -> int:
        """The size in memory, where a bool takes a byte."""
        return self.numpy.itemsize

    @property
    def bits(self) -> int:
        return 1 if self.kind == "bool" else 8 * self.bytes

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def lowest(self) -> Number:
        if self.is_float:
            return -math.inf
        return -(1 << (self.bits - 1)) if self.kind == "signed" else 0

    @property
    def highest(self) -> Number:
        if self.is_float:
            return math.inf
        return (1 << (self.bits - (self.kind == "signed"))) - 1

    @property
    def widened(self) -> "DType":
        """The type that arithmetic on this type is done in."""
        return F32 if self.is_float and self.bits < 32 else self

    def convert(self, value: Number) -> Number:
        """The value as this type holds it: floats round and integers wrap."""
        if self.kind == "bool":
            return bool(value)
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(self.numpy.type(float(value)))
        return (int(value) - self.lowest) % (1 << self.bits) + self.lowest


F64 = DType("f64", "float", np.dtype(np.float64))
F32 = DType("f32", "float", np.dtype(np.float32))
F16 = DType("f16", "float", np.dtype(np.float16))
BF16 = DType("bf16", "float", np.dtype(ml_dtypes.bfloat16))
I64 = DType("i64", "signed", np.dtype(np.int64))
I32 = DType("i32", "signed", np.dtype(np.int32))
I16 = DType("i16", "signed", np.dtype(np.int16))
I8 = DType("i8", "signed", np.dtype(np.int8))
U64 = DType("ui64", "unsigned", np.dtype(np.uint64))
U32 = DType("ui32", "unsigned", np.dtype(np.uint32))
U16 = DType("ui16", "unsigned", np.dtype(np.uint16))
U8 = DType("ui8", "unsigned", np.dtype(np.uint8))
BOOL = DType("i1", "bool", np.dtype(np.bool_))
INDEX = DType("index", "signed", np.dtype(np.int64))

ELEMENT_TYPES = (F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8, BOOL)
BY_NAME = {dtype.name: dtype for dtype in ELEMENT_TYPES}
# NumPy and torch give these types the same names.
BY_NUMPY_NAME = {dtype.numpy.name: dtype for dtype in ELEMENT_TYPES}
SIGNED_BY_BITS = {8: I8, 16: I16, 32: I32, 64: I64}


class Spec(NamedTuple):
    """The shape and element type of a tensor."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def bytes(self) -> Size:
        return self.size * self.dtype.bytes

    def view(self, raw: np.ndarray) -> np.ndarray:
        """An array of bytes, as such a tensor."""
        return raw.view(self.dtype.numpy).reshape(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.numpy.name}[{', '.join(map(str, self.shape))}]"


def divisors(count: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(count) + 1) if count % each == 0]
    return sorted({*small, *(count // each for each in small)})


def strides_of(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
