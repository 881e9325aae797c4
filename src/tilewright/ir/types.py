"""Conversions between our types and values and xDSL's attributes.

xDSL verifies an attribute each time it is built and hashes it field by field, so the common ones are built once.
"""

import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects import builtin
from xdsl.dialects.builtin import BytesAttr, DenseIntOrFPElementsAttr, IntegerType, Signedness, TensorType
from xdsl.ir import Attribute, SSAValue

from tilewright.dtypes import BF16, BOOL, BY_NAME, ELEMENT_TYPES, F16, F32, F64, INDEX, DType, Number, Shape, Spec
from tilewright.errors import UnsupportedError
from tilewright.ir.parameters.expression import Expression
from tilewright.ir.parameters.sizes import expression_of, is_symbolic, size_of

_NON_INTEGERS: dict[DType, Attribute] = {F64: builtin.f64, F32: builtin.f32, F16: builtin.f16, BF16: builtin.bf16}
_NON_INTEGERS[INDEX] = builtin.IndexType()


@cache
def element_type(dtype: DType) -> Any:
    if dtype in _NON_INTEGERS:
        return _NON_INTEGERS[dtype]
    return IntegerType(dtype.bits, Signedness.UNSIGNED if dtype.kind == "unsigned" else Signedness.SIGNLESS)


def signless(dtype: DType) -> DType:
    """The type that stands for ``dtype`` below TTIR, where the op and not the type carries the sign."""
    return BY_NAME[f"i{dtype.bits}"] if dtype.kind == "unsigned" else dtype


_DTYPES = {element_type(dtype): dtype for dtype in (*ELEMENT_TYPES, INDEX)} | {
    IntegerType(dtype.bits, Signedness.SIGNED): dtype for dtype in ELEMENT_TYPES if dtype.kind == "signed"
}
_DTYPES[IntegerType(1, Signedness.UNSIGNED)] = BOOL


def dtype_of(type: Attribute) -> DType:
    try:
        return _DTYPES[type]
    except KeyError:
        hint = f"convert it to one of {', '.join(BY_NAME)}"
        raise UnsupportedError(f"the element type {type} is not supported; {hint}") from None


@lru_cache(maxsize=4096)
def tensor_type(shape: Shape, dtype: DType) -> TensorType[Any]:
    """A shape that depends on parameters is the type's encoding."""
    if not is_symbolic(shape):
        return TensorType(element_type(dtype), shape)
    known = [builtin.DYNAMIC_INDEX if is_symbolic(size) else size for size in shape]
    return TensorType(element_type(dtype), known, expression_of(shape))


@lru_cache(maxsize=1024)
def memref_type(size: int, dtype: DType) -> builtin.MemRefType[Any]:
    """A size that depends on parameters stands in the place of the memory space."""
    if is_symbolic(size):
        element = element_type(signless(dtype))
        return builtin.MemRefType(element, [builtin.DYNAMIC_INDEX], memory_space=expression_of((size,)))
    return builtin.MemRefType(element_type(signless(dtype)), [size])


@cache
def value_type(dtype: DType, lanes: int = 0) -> Attribute:
    """The type of a value in a register: a scalar, or a vector of so many lanes."""
    scalar: Attribute = element_type(signless(dtype))
    return builtin.VectorType(scalar, [lanes]) if lanes else scalar


def spec_of(value: SSAValue | Attribute) -> Spec:
    """The shape and element type of a tensor, memref or vector."""
    type: Any = value.type if isinstance(value, SSAValue) else value
    spec: Spec | None = type.__dict__.get("_spec")
    if spec is None:
        shape = type.get_shape()
        if isinstance(sizes := getattr(type, "encoding", getattr(type, "memory_space", None)), Expression):
            shape = size_of(sizes)
        elif any(size < 0 for size in shape):
            raise UnsupportedError(f"{type} has a dynamic size; give each ? a number")
        spec = type.__dict__["_spec"] = Spec(shape, dtype_of(type.element_type))
    return spec


def scalar_attribute(value: Number, dtype: DType) -> Attribute:
    # Floats are keyed by their bits: 0.0 equals -0.0, and NaN equals nothing.
    return _scalar_attribute(struct.pack("d", value) if dtype.is_float else int(value), signless(dtype))


@lru_cache(maxsize=4096)
def _scalar_attribute(value: bytes | int, dtype: DType) -> Attribute:
    if isinstance(value, bytes):
        return builtin.FloatAttr(struct.unpack("d", value)[0], element_type(dtype))
    return builtin.IntegerAttr(int(dtype.convert(value)), element_type(dtype))


def dense_attribute(values: NDArray[Any], type: Any) -> DenseIntOrFPElementsAttr[Any]:
    """The array as a constant of the given tensor or vector type."""
    if values.dtype == np.bool_:
        values = -values.astype(np.int8)  # xDSL stores true as all ones
    return DenseIntOrFPElementsAttr(type, BytesAttr(values.tobytes()))


def dense_values(attribute: DenseIntOrFPElementsAttr[Any]) -> NDArray[Any]:
    shape, dtype = spec_of(attribute.type)
    data = attribute.data.data
    values = np.frombuffer(data, np.int8) != 0 if dtype.kind == "bool" else np.frombuffer(data, dtype.numpy)
    return values.reshape(shape)
