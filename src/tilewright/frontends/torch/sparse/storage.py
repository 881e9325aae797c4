"""Torch's functions that make a sparse tensor, change its format or read its parts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.sparse import formulas
from tilewright.frontends.torch.sparse.algebra import first_format
from tilewright.frontends.torch.sparse.stand_ins import (
    Parts,
    as_sparse,
    converted,
    format_in,
    merged,
    parts_in,
    record,
    with_parts,
)
from tilewright.runtime.formats import TORCH, Format


def _name_of(layout: torch.layout) -> str:
    return str(layout).removeprefix("torch.sparse_")


def reformatted(name: str, x: Any, blocksize: Any = None, dense_dim: int | None = None) -> torch.Tensor:
    old = format_in(x) or Format("coo", library=TORCH)
    dense_dims, block = old.dense_dims if dense_dim is None else dense_dim, tuple(blocksize or old.block)
    is_flat = name == "csr" and x.ndim == 1 and old.library != TORCH
    if name != "coo" and x.ndim - dense_dims != 2 and not is_flat:
        raise UnsupportedError(f"{name.upper()} needs two sparse dimensions, and a batch of them is not supported")
    if x.ndim == dense_dims:
        raise UnsupportedError("a sparse tensor with no sparse dimension is not supported")
    block = block if name in ("bsr", "bsc") else ()
    is_tiled = len(block) == 2 and all(size % each == 0 for size, each in zip(x.shape, block, strict=False))
    if name in ("bsr", "bsc") and not is_tiled:
        raise ValueError(f"{name.upper()} needs a blocksize that divides the shape {list(x.shape)}")
    bits = 64 if name == "coo" and old.library == TORCH else old.bits
    new = replace(old, name=name, block=block, dense_dims=dense_dims, bits=bits)
    if format_in(x) and (block, dense_dims) == (old.block, old.dense_dims):
        return with_parts(
            as_sparse(merged(x) if old.name == "coo" != name else x, new), parts_in(x) if new == old else None
        )
    return converted(x, new)


def to_unblocked(name: str, x: Any, dense_dim: int | None = None) -> torch.Tensor:
    return reformatted(name, x, None, dense_dim)


def to_sparse(x: Any, sparse_dim: int | None = None, *, layout: Any = None, **keywords: Any) -> torch.Tensor:
    if sparse_dim is not None:
        keywords["dense_dim"] = x.ndim - sparse_dim
    return reformatted(_name_of(layout or torch.sparse_coo), x, **keywords)


def _given(indices: Sequence[Any], values: Any, size: Any, dtype: Any) -> list[torch.Tensor]:
    if size is None:
        raise UnsupportedError("a sparse tensor that the model makes needs its size, which would depend on values")
    return [*map(torch.as_tensor, indices), torch.as_tensor(values, dtype=dtype)]


def from_coordinates(indices: Any, values: Any, size: Any = None, *, dtype: Any = None, **others: Any) -> torch.Tensor:
    parts = indices, values = _given([indices], values, size, dtype)
    rank = int(indices.shape[0])
    if not rank or indices.ndim != 2 or tuple(values.shape) != (indices.shape[1], *size[rank:]):
        raise ValueError(f"indices of {list(indices.shape)} and values of {list(values.shape)} do not fit {list(size)}")
    form = Format("coo", dense_dims=len(size) - rank, library=TORCH)
    x = record(formulas.from_coordinates, (indices.long(), values, form, tuple(size)), size, values.dtype, form)
    return with_parts(x, Parts(lambda: [parts[0].long(), parts[1]], bool(others.get("is_coalesced"))))


def from_compressed(*args: Any, layout: torch.layout, size: Any = None, dtype: Any = None, **others: Any) -> Any:
    names = (
        "crow_indices",
        "ccol_indices",
        "compressed_indices",
        "col_indices",
        "row_indices",
        "plain_indices",
        "values",
    )
    positions, coordinates, values, size, *_ = *args, *(others[name] for name in names if name in others), size
    parts = positions, coordinates, values = _given([positions, coordinates], values, size, dtype)
    if positions.ndim != 1:
        raise UnsupportedError("a batch of compressed matrices is not supported; use sparse_coo_tensor")
    block = tuple(map(int, values.shape[1:3])) if _name_of(layout) in ("bsr", "bsc") else ()
    form = Format(_name_of(layout), 64 if positions.itemsize > 4 else 32, block, len(size) - 2, TORCH)
    if tuple(values.shape) != (*coordinates.shape, *form.entry_shape(tuple(size))):
        raise ValueError(f"indices of {list(coordinates.shape)} do not fit values of {list(values.shape)}")
    x = record(formulas.from_parts, (parts, form, tuple(size)), size, values.dtype, form)
    return with_parts(x, Parts(lambda: parts, is_coalesced=True))


def coalesce(x: Any) -> torch.Tensor:
    parts = parts_in(x)
    return with_parts(merged(x), parts if parts and parts.is_coalesced else None)


#: Each method that gives a part: which one, and the formats that have it.
PART_METHODS = {
    "values": (-1, "coo csr csc bsr bsc"),
    "_values": (-1, "coo"),
    **dict.fromkeys(("indices", "_indices"), (0, "coo")),
    "crow_indices": (0, "csr bsr"),
    "col_indices": (1, "csr bsr"),
    "ccol_indices": (0, "csc bsc"),
    "row_indices": (1, "csc bsc"),
}


def known_parts(name: str, x: Any) -> Sequence[torch.Tensor]:
    if (parts := parts_in(x)) is None:
        raise UnsupportedError(
            f"{name}() is known only of a sparse weight, or of what a constructor made: other entries vary by call\n"
            "  hint: pass the indices and the values as dense arguments, and make the sparse tensor in the model"
        )
    if name in ("values", "indices") and not parts.is_coalesced:
        raise RuntimeError(f"cannot get the {name} of an uncoalesced tensor; coalesce it before it is compiled")
    return parts.get()


def part(name: str, x: Any) -> torch.Tensor:
    number, formats = PART_METHODS[name]
    if first_format(x).name not in formats:
        raise RuntimeError(f"a {first_format(x).name.upper()} tensor has no {name}")
    found = known_parts(name, x)[number]
    return record(formulas.part, (found,), found.shape, found.dtype, None)
