"""Reads a program's inputs from files: which tensor goes to which input, and in the input's type."""

import re
import sys
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
import safetensors

from tilewright.dtypes import BF16, BY_NUMPY_NAME
from tilewright.errors import CallError, FileError, OptionError
from tilewright.runtime.arrays import Array
from tilewright.runtime.signature import Input

_DAMAGE = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)
_MOST_LISTED = 8


class _Found(NamedTuple):
    name: str
    array: Array
    #: For messages.
    place: str
    #: Whether it is a file's only tensor, and has the file's name for want of its own.
    alone: bool = False


def _counting_order(name: str) -> list[str | int]:
    return [int(piece) if n % 2 else piece for n, piece in enumerate(re.split(r"([0-9]{1,18})", name))]


def _load(path: Path) -> Array | dict[str, Array]:
    if path.suffix.lower() == ".safetensors":
        with path.open("rb"), safetensors.safe_open(path, "numpy") as file:
            try:  # the format keeps no order
                return {name: file.get_tensor(name) for name in sorted(file.keys(), key=_counting_order)}
            except (TypeError, AttributeError):
                raise FileError(f"{path} holds a type that NumPy lacks; save it as f32, f16 or bf16") from None
    with path.open("rb") as stream:
        loaded = np.load(stream, allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else {name: np.asarray(loaded[name]) for name in loaded}


def _read(path: Path) -> list[_Found]:
    try:
        loaded = _load(path)
    except (OSError, MemoryError, *_DAMAGE) as error:
        reason = getattr(error, "strerror", None)
        damaged = "it is damaged, or is not a .npy, .npz or .safetensors file of numbers"
        raise FileError(f"cannot read {path}: {reason or damaged}") from error
    if isinstance(loaded, np.ndarray):
        return [_Found(path.stem, loaded, str(path), alone=True)]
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


def _converted(wanted: Input, found: _Found) -> Array:
    """Floats may round. Any other change of a value is refused."""
    array, dtype = found.array, BY_NUMPY_NAME[wanted.dtype.name]
    if array.dtype == np.dtype("V2") and dtype is BF16:  # what NumPy makes of ml_dtypes' bfloat16
        array = array.view(BF16.numpy)
    given = f"{found.place} is {array.dtype.name}{list(array.shape)}"
    sizes = zip(array.shape, wanted.shape, strict=False)  # the program judges those that may vary
    fits = array.ndim == len(wanted.shape) and all(size == other or isinstance(other, str) for size, other in sizes)
    if not fits or not (array.dtype.kind in "biuf" or array.dtype == BF16.numpy):
        raise CallError(f"the input {wanted.name} must be {wanted._spec}, but {given}")
    with np.errstate(all="ignore"):
        result = np.require(array, wanted.dtype, ("C", "W", "A"))  # writable, since the program may write it
        if array.dtype.name == wanted.dtype.name:
            return result
        if dtype.is_float:
            lost = np.isfinite(array) & ~np.isfinite(result)
        else:
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
    if lost.any():
        value = array.flat[np.argmax(lost)]
        raise CallError(
            f"the input {wanted.name} is {wanted.dtype.name}, which cannot hold the {value} in {found.place}"
        )
    print(f"converted {wanted.name} from {array.dtype.name} to {wanted.dtype.name}", file=sys.stderr)
    return result


def read_inputs(inputs: Sequence[Input], files: Sequence[Path]) -> list[Array]:
    found = _matched(inputs, [each for path in files for each in _read(path)])
    return [_converted(*pair) for pair in zip(inputs, found, strict=True)]
