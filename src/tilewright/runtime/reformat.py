"""Turns the parts of one sparse format into another's. The libraries' own conversions trust indices, and may crash."""

from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import Shape
from tilewright.errors import CallError
from tilewright.runtime.arrays import Array
from tilewright.runtime.encoding import Encoding
from tilewright.runtime.formats import Format


def with_width(indices: Array, bits: int, name: str) -> Array:
    """One that does not fit must not wrap round into range."""
    kind = np.dtype(f"int{bits}")
    if indices.dtype.kind not in "iu":
        raise CallError(f"{name} must have integer indices, not {indices.dtype}")
    if not np.can_cast(indices.dtype, kind) and indices.size:
        _require_within(indices, int(np.iinfo(kind).max) + 1, name)
    return indices.astype(kind, copy=False)


def _require_within(indices: Array, size: int, name: str) -> None:
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not 0 <= index < size:
            raise CallError(f"{name} has the index {index:,}, which is out of range")


def _elements(source: Format, shape: Shape, parts: Sequence[Array], name: str) -> tuple[list[Array], Array]:
    """The coordinates in each dimension of each stored value, and those values."""
    *indices, values = parts
    (positions, *found), levels = (with_width(x, 64, name) for x in indices), source.encoding(len(shape)).levels
    parents = levels[0].size(shape) if levels[0].kind == "dense" else 1
    is_whole = positions.shape == (parents + 1,) and all(x.shape == values.shape[:1] for x in found)
    if not is_whole or positions[0] or (np.diff(positions) < 0).any() or positions[-1] > len(values):
        raise CallError(f"{name} must have positions that rise from 0 to its number of entries, one for each row")
    count = int(positions[-1])
    found = [np.repeat(np.arange(parents), np.diff(positions))] * (levels[0].kind == "dense") + found
    for level, each in zip(levels, found, strict=False):
        _require_within(each[:count], level.size(shape), name)
    entries, *within = np.indices(values[:count].shape).reshape(values.ndim, -1)
    dims = [np.zeros_like(entries) for _ in shape]
    for level, each in zip(levels, [*(x[entries] for x in found), *within], strict=True):
        dims[level.dim] += each * (1 if level.is_within else level.block or 1)
    return dims, values[:count].reshape(-1)


def _packed(encoding: Encoding, shape: Shape, dims: Sequence[Array], values: Array) -> list[Array]:
    levels, outer = encoding.levels, encoding.last + 1
    found = [dims[x.dim] % x.block if x.is_within else dims[x.dim] // (x.block or 1) for x in levels]
    found, within = found[:outer], found[outer:]
    if within:
        unique, entries = np.unique(np.stack(found), axis=1, return_inverse=True)
        blocks = np.zeros((unique.shape[1], *(x.size(shape) for x in levels[outer:])), values.dtype)
        np.add.at(blocks, (entries.reshape(-1), *within), values)
        found, values = list(np.ascontiguousarray(unique)), blocks
    if levels[0].kind != "dense":
        return [np.array([0, len(values)]), *found, values]
    order, counts = np.argsort(found[0], kind="stable"), np.bincount(found[0], minlength=levels[0].size(shape))
    return [np.concatenate([[0], counts.cumsum()]), found[1][order], values[order]]


def reformat(parts: Sequence[Array], source: Format, target: Format, shape: Shape, name: str) -> list[Array]:
    """The entries may then be in any order, and repeat."""
    if (source.name, source.block, source.dense_dims) != (target.name, target.block, target.dense_dims):
        parts = _packed(target.encoding(len(shape)), shape, *_elements(source, shape, parts, name))
    return [*(with_width(x, target.bits, name) for x in parts[:-1]), parts[-1]]
