"""A command's sparse tensors: read and written by SciPy, and compared entry by entry."""

import gzip
import io
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from tilewright.dtypes import Shape
from tilewright.errors import FileError, OptionError, needing
from tilewright.runtime import sparse, structure
from tilewright.runtime.arrays import Array, as_numpy
from tilewright.runtime.formats import SCIPY, Format
from tilewright.runtime.reformat import reformat
from tilewright.runtime.structure import Structure

_COO = Format("coo")
_HEADER = re.compile(rb"(?:[ \t]*+(?:%.*+)?\n)*+.*+\n")
_INTEGER, _REAL = rb"[-+]?\d++", rb"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?|(?i:inf(?:inity)?|nan))"
_NUMBERS = {"pattern": [], "integer": [_INTEGER], "unsigned-integer": [_INTEGER], "complex": [_REAL] * 2}


def scipy_for(what: object) -> Any:
    with needing("sparse", str(what)):
        import scipy.io
        import scipy.sparse
    return scipy


def is_matrix_market(path: Path) -> bool:
    return path.name.lower().endswith((".mtx", ".mtx.gz"))


def _require_numbers(text: bytes, layout: str, field: str) -> None:
    """SciPy ignores the rest of a line after a number, so it would read 1,5 or 1D+3 as 1. A NUL there crashes it."""
    numbers = [_INTEGER] * 2 * (layout == "coordinate") + _NUMBERS.get(field, [_REAL])
    lines = re.compile(rb"(?:[ \t]*+(?:%b[ \t]*+)?\n)*+" % rb"[ \t]++".join(numbers))
    header = _HEADER.match(text)
    if header and (found := lines.match(text, header.end())) and (end := found.end()) < len(text):
        number, line = text.count(b"\n", 0, end) + 1, text[end : text.index(b"\n", end)][:60].decode(errors="replace")
        raise ValueError(f"Line {number}: {line!r} is not an entry of this {field} matrix")


def read_matrix_market(path: Path) -> Any:
    scipy, data = scipy_for(path), path.read_bytes()
    text = (gzip.decompress(data) if path.suffix.lower() == ".gz" else data).removeprefix(BOM_UTF8)
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") + b"\n"
    try:
        _require_numbers(text, *scipy.io.mminfo(io.BytesIO(text))[3:5])
        return scipy.io.mmread(io.BytesIO(text), spmatrix=False)
    except (ValueError, OverflowError, MemoryError) as error:
        raise FileError(f"cannot read {path}: {error}") from error


def is_saved_by_scipy(names: Sequence[str]) -> bool:
    return {"format", "shape", "data"} <= {*names} and not {"indptr", "row", "coords", "offsets"}.isdisjoint(names)


def read_npz(path: Path) -> Any:
    """SciPy's conversions trust the indices, so those are checked first."""
    scipy = scipy_for(path)
    try:
        loaded = scipy.sparse.load_npz(path)
        if hasattr(loaded, "check_format"):
            loaded.check_format(full_check=True)
        return loaded
    except (ValueError, LookupError, TypeError, NotImplementedError) as error:
        raise FileError(f"cannot read {path} as a sparse matrix: {error}") from error


def with_library(form: Structure, library: str) -> Structure:
    format, shape = Format.from_structure(form)
    return replace(format, library=library).structure(shape)


def _parts(value: Any) -> tuple[Structure, list[Array]]:
    form, leaves = structure.flatten(value)
    return form, [as_numpy(part) for _, part in leaves]


def stored_values(value: Any) -> Array:
    positions, *_, values = _parts(value)[1]
    return values[: positions[-1]]


def is_half(array: Any) -> bool:
    """SciPy has no floats of 16 bits. Float32 holds them exactly."""
    return bool(array.dtype.itemsize == 2 and array.dtype.kind not in "iu")


def _as_scipy(value: Any) -> Any:
    form, (*indices, values) = _parts(value)
    return sparse.join(with_library(form, SCIPY), [*indices, values.astype(np.float32) if is_half(values) else values])


def write_npz(path: Path, stream: IO[bytes], value: Any) -> None:
    scipy_for(path).sparse.save_npz(stream, _as_scipy(value), compressed=False)


def write_matrix_market(path: Path, stream: IO[bytes], value: Any) -> None:
    """A vector becomes a column."""
    if value.ndim > 2:
        raise OptionError(f"cannot write a result of rank {value.ndim} to {path}, which holds a matrix: use .npz")
    scipy, value = scipy_for(path), _as_scipy(value) if sparse.is_sparse(value) else value
    matrix = value.reshape((*value.shape, 1, 1)[:2]).astype(np.int64 if value.dtype.kind in "bi" else np.float64)
    scipy.io.mmwrite(stream, matrix, symmetry="general")


def _entries(value: Any) -> tuple[Array, Array]:
    """A row of coordinates for each dimension, and the values."""
    if not sparse.is_sparse(value):
        return np.stack(places := np.nonzero(array := as_numpy(value))), array[places]
    form, parts = _parts(value)
    format, shape = Format.from_structure(form)
    positions, *coordinates, values = reformat(parts, format, _COO, shape, "a result")
    return np.stack(coordinates)[:, : positions[-1]], values[: positions[-1]]


def _aligned(*pair: Any) -> list[Any]:
    shapes: set[Shape] = {tuple(each.shape) for each in pair}
    if len(shapes) > 1 or not any(map(sparse.is_sparse, pair)):
        return list(pair)
    coordinates, values = zip(*map(_entries, pair), strict=True)
    union, places = np.unique(np.concatenate(coordinates, axis=1), axis=1, return_inverse=True)
    sides = zip(np.split(places.reshape(-1), [len(values[0])]), values, strict=True)
    return [np.bincount(own, each.astype(np.float64), union.shape[1]) for own, each in sides]


def comparable(results: Sequence[Any], expected: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """Where either of a pair is sparse, each becomes its values at the entries of both."""
    if len(results) != len(expected):
        return results, expected
    pairs = list(map(_aligned, results, expected))
    return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]
