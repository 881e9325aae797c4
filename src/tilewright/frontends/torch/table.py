"""The table from ATen ops to the functions that build their TTIR.

A lowering takes a `Call`, then the op's arguments as its schema lists them, with defaults filled in and each tensor as
a `Tensor`. Keyword-only arguments come by keyword. It returns a `Tensor`, or a sequence of them. The importer casts
each result to the type that torch gives it, and never calls a lowering whose results are all empty.

A lowering that raises `UnsupportedError` declines that form of its op, and torch's own decomposition is tried next.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

from tilewright.dtypes import BY_NUMPY_NAME, DType, Shape, Spec
from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.symbols import example_of, read_sizes
from tilewright.ir.tensor import Tensor

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims


@dataclass(frozen=True)
class Call:
    """What torch knows about one use of an op."""

    node: torch.fx.Node
    results: tuple[Spec | None, ...]
    #: Gives the TTIR of any earlier node of the graph.
    value_of: Callable[[torch.fx.Node], Any]
    #: Gives an int64 scalar that differs for each use, and from one call of the program to the next.
    fresh_seed: Callable[[], Tensor]

    @property
    def shape(self) -> Shape:
        assert self.results[0] is not None
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        assert self.results[0] is not None
        return self.results[0].dtype


Lowering: TypeAlias = Callable[..., Any]
_F = TypeVar("_F", bound=Lowering)

LOWERINGS: dict[OpOverload, Lowering] = {}


def overloads_of(*ops: OpOverload | OpOverloadPacket) -> list[OpOverload]:
    """A packet, such as ``aten.add``, stands for each of its overloads that writes no argument."""
    listed = ([op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()] for op in ops)
    return [overload for overloads in listed for overload in overloads if not overload._schema.is_mutable]


def enters(table: dict[OpOverload, Any], *ops: OpOverload | OpOverloadPacket) -> Callable[[_F], _F]:
    """A decorator that makes its function the table's row for each of the ops."""

    def enter(row: _F) -> _F:
        table.update(dict.fromkeys(overloads_of(*ops), row))
        return row

    return enter


lowers = partial(enters, LOWERINGS)


def from_torch(dtype: torch.dtype) -> DType:
    try:
        return BY_NUMPY_NAME[str(dtype).removeprefix("torch.")]
    except KeyError:
        raise UnsupportedError(f"the element type {dtype} is not supported") from None


def to_torch(dtype: DType) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.numpy.name)
    return result


def spec_of_tensor(tensor: torch.Tensor, *, fixed: bool = False) -> Spec:
    """With ``fixed``, a symbolic size gives way to that of the example."""
    if tensor.layout != torch.strided:
        raise UnsupportedError(f"the layout {tensor.layout} is not supported")
    return Spec(tuple(map(example_of, tensor.shape)) if fixed else read_sizes(tensor.shape), from_torch(tensor.dtype))


def spec_of_parts(tensor: torch.Tensor) -> Spec:
    """That of a real tensor, or of each part of a complex one."""
    if tensor.is_complex() and tensor.layout == torch.strided:
        return Spec(read_sizes(tensor.shape), from_torch(tensor.dtype.to_real()))
    return spec_of_tensor(tensor)


def named(names: str) -> list[OpOverloadPacket]:
    """The ATen ops and the prims that go by these names, which are set apart by spaces."""
    found = []
    for name in names.split():
        packets = [getattr(space, name) for space in (aten, prims) if hasattr(space, name)]
        assert packets, f"torch has no op named {name}"
        found += packets
    return found


def ops_of(key: Any) -> Sequence[Any]:
    """The key of a family's row is an op, a tuple of ops, or names for `named`."""
    return named(key) if isinstance(key, str) else key if isinstance(key, tuple) else [key]


def lowers_each(rows: Mapping[Any, Any], through: Lowering | None = None) -> None:
    """Enters a family of ops. Each row is a lowering; or with ``through``, the first argument of that lowering."""
    for key, row in rows.items():
        lowers(*ops_of(key))(partial(through, row) if through else row)
