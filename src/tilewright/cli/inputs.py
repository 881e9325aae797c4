"""Reads a program's inputs from files: which tensor goes to which input, and in the input's type."""

import math
import re
import sys
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import safetensors

from tilewright.cli.sparse import is_half, is_matrix_market, is_saved_by_scipy, read_matrix_market, read_npz, scipy_for
from tilewright.dtypes import BF16, BY_NUMPY_NAME
from tilewright.errors import CallError, Error, FileError, OptionError
from tilewright.runtime import memory, sparse
from tilewright.runtime.arrays import Array
from tilewright.runtime.formats import Format
from tilewright.runtime.signature import Input
from tilewright.runtime.structure import Structure

_DAMAGE = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)
_MOST_LISTED = 8


class _Found(NamedTuple):
    name: str
    #: NumPy's, or a sparse one of SciPy's.
    array: Any
    #: For messages.
    place: str
    #: Whether it is a file's only tensor, and has the file's name for want of its own.
    alone: bool = False
    #: Whether its file has no way to hold a vector but as a matrix.
    is_matrix: bool = False


def _counting_order(name: str) -> list[str | int]:
    return [int(piece) if n % 2 else piece for n, piece in enumerate(re.split(r"([0-9]{1,18})", name))]


def _load(path: Path) -> Any:
    """One tensor, or a dict of them."""
    if is_matrix_market(path):
        return read_matrix_market(path)
    if path.suffix.lower() == ".safetensors":
        with path.open("rb"), safetensors.safe_open(path, "numpy") as file:
            try:  # the format keeps no order
                return {name: file.get_tensor(name) for name in sorted(file.keys(), key=_counting_order)}
            except (TypeError, AttributeError):
                raise FileError(f"{path} holds a type that NumPy lacks; save it as f32, f16 or bf16") from None
    with path.open("rb") as stream:
        loaded = np.load(stream, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        if is_saved_by_scipy(list(loaded)):
            return read_npz(path)
        return {name: np.asarray(loaded[name]) for name in loaded}


def _read(path: Path) -> list[_Found]:
    try:
        loaded = _load(path)
    except Error:
        raise
    except (OSError, MemoryError, *_DAMAGE) as error:
        reason = getattr(error, "strerror", None)
        damaged = "it is damaged, or is not a .npy, .npz, .mtx or .safetensors file of numbers"
        raise FileError(f"cannot read {path}: {reason or damaged}") from error
    if not isinstance(loaded, dict):
        name = (path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem
        return [_Found(name, loaded, str(path), alone=True, is_matrix=is_matrix_market(path))]
    return [_Found(name, array, f"{name} of {path}") for name, array in loaded.items()]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)


def _matched(inputs: Sequence[Input], found: list[_Found]) -> list[_Found]:
    """A tensor that has an input's name goes to it, and the others fill the remaining inputs in order."""
    positions = {each.name: position for position, each in enumerate(inputs)}
    # Files arg1.npy and arg2.npy for the inputs arg0 and arg1 are in order: their names count only if all fit.
    files_named = len({each.name for each in found if each.alone} & positions.keys()) == sum(f.alone for f in found)
    chosen, others = dict[int, _Found](), []
    for each in found:
        if each.name not in positions or (each.alone and not files_named):
            others.append(each)
        elif (first := chosen.setdefault(positions[each.name], each)) is not each:
            raise OptionError(f"the input {each.name} is given twice: as {first.place}, and as {each.place}")
    remaining = [position for position in range(len(inputs)) if position not in chosen]
    if len(others) != len(remaining) and (remaining or not inputs):
        absent = f"; none is named {_listed([inputs[n].name for n in remaining])}" if chosen else ""
        raise OptionError(
            f"the program takes {len(inputs)} tensors ({_listed(list(positions))}), "
            f"but the files hold {len(found)}{absent}"
        )
    if not remaining and others:
        print(f"not used: {_listed([each.place for each in others])}", file=sys.stderr)
    elif others and len(inputs) > 1:
        pairs = [f"{inputs[n].name} = {each.place}" for n, each in zip(remaining, others, strict=True)]
        print(f"taken in order: {_listed(pairs)}", file=sys.stderr)
    chosen.update(zip(remaining, others, strict=False))
    return [chosen[position] for position in range(len(inputs))]


def _fitted(wanted: Input, found: _Found) -> Any:
    """Its tensor, which must have the input's shape and hold real numbers."""
    array = found.array
    if array.dtype == np.dtype("V2") and wanted.dtype == BF16.numpy:  # what NumPy makes of ml_dtypes' bfloat16
        array = array.view(BF16.numpy)
    given = f"{found.place} is {array.dtype.name}{list(array.shape)}"
    if found.is_matrix and len(wanted.shape) < 2 and array.shape.count(1) >= 2 - len(wanted.shape):
        array = array.reshape(math.prod(array.shape)) if wanted.shape else np.asarray(array.sum())
    sizes = zip(array.shape, wanted.shape, strict=False)  # the program judges those that may vary
    fits = array.ndim == len(wanted.shape) and all(size == other or isinstance(other, str) for size, other in sizes)
    if not fits or not (array.dtype.kind in "biuf" or array.dtype == BF16.numpy):
        raise CallError(f"the input {wanted.name} must be {wanted._spec}, but {given}")
    return array


def _in_its_type(wanted: Input, array: Array, place: str) -> Array:
    """Floats may round. Any other change of a value is refused."""
    with np.errstate(all="ignore"):
        result = np.require(array, wanted.dtype, ("C", "W", "A"))  # writable, since the program may write it
        if array.dtype.name == wanted.dtype.name:
            return result
        if BY_NUMPY_NAME[wanted.dtype.name].is_float:
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if lost.any():
        value = array.flat[np.argmax(lost)]
        raise CallError(f"the input {wanted.name} is {wanted.dtype.name}, which cannot hold the {value} in {place}")
    print(f"converted {wanted.name} from {array.dtype.name} to {wanted.dtype.name}", file=sys.stderr)
    return result


def _tensors(wanted: Input, form: Structure | None, found: _Found) -> list[Array]:
    """The one for a dense input, or the parts of a sparse one, which has a form."""
    array, parts = _fitted(wanted, found), list[Array]()
    if sparse.is_scipy(array) != bool(form):
        print(f"made {wanted.name} {'sparse' if form else 'dense'}, which {found.place} is not", file=sys.stderr)
    if form:
        entries = scipy_for(found.place).sparse.coo_array(array.astype(np.float32) if is_half(array) else array)
        entries.sum_duplicates()
        *parts, array = sparse.split(entries, Format.from_structure(form)[0], wanted.name)
    elif sparse.is_scipy(array):
        memory.require(math.prod(array.shape) * array.dtype.itemsize, f"{found.place} as a dense tensor")
        array = array.toarray()
    return [*parts, _in_its_type(wanted, array, found.place)]


def read_inputs(inputs: Sequence[Input], files: Sequence[Path], forms: Mapping[int, Structure] = {}) -> list[Array]:
    """``forms`` has that of each sparse argument, by the position of its first part. One file gives all its parts."""
    wanted, position = dict[int, Input](), 0
    while position < len(inputs):
        first, wanted[position] = position, inputs[position]
        position += len(forms[first][2]) if first in forms else 1
        if first in forms:
            name, shape = inputs[first].name.rpartition(".")[0], Format.from_structure(forms[first])[1]
            wanted[first] = replace(inputs[position - 1], name=name, shape=shape)
    found = _matched(list(wanted.values()), [each for path in files for each in _read(path)])
    return [x for n, each in zip(wanted, found, strict=True) for x in _tensors(wanted[n], forms.get(n), each)]
