"""Typical inputs, as the option ``calibration`` gives them."""

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tilewright.dtypes import BY_NUMPY_NAME
from tilewright.errors import CallError, FileError, OptionError
from tilewright.runtime.arrays import Array, as_numpy
from tilewright.runtime.signature import Signature


def _read(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return (loaded,) if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise FileError(
            f"cannot read {path} as a .npy or .npz file: {getattr(error, 'strerror', None) or error}"
        ) from None


class Calibration:
    """Each call is a tuple of positional arguments, or a dict of named ones."""

    def __init__(self, calls: Sequence[Any]) -> None:
        self._calls = calls
        #: Copies, since the caller may use its tensors again.
        self._arrays: dict[object, list[list[Array]]] = {}

    @classmethod
    def of(cls, name: str, given: Any) -> Self:
        if isinstance(given, cls):
            return given
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping) and not hasattr(given, "shape")
        if not is_list or not (calls := [_read(x) if isinstance(x, str | os.PathLike) else x for x in given]):
            raise OptionError(f"{name} must be a list with the arguments of at least one call")
        return cls([each if isinstance(each, tuple | list | Mapping) else (each,) for each in calls])

    def arrays(self, signature: Signature) -> list[list[Array]]:
        """For each call, the inputs. Their batch may differ from the example's."""
        if signature.inputs in self._arrays:
            return self._arrays[signature.inputs]
        found = []
        for number, call in enumerate(self._calls):
            try:
                tensors = (
                    signature.tensors((), dict(call))
                    if isinstance(call, Mapping)
                    else signature.tensors(tuple(call), {})
                )
            except CallError as error:
                raise OptionError(f"call {number} of the calibration does not fit: {error}") from None
            found.append([as_numpy(each).copy() for each in tensors])
            for array, wanted in zip(found[-1], signature.inputs, strict=True):
                if array.shape[1:] != wanted.shape[1:] or not array.size:
                    shapes = f"{list(array.shape)}, not {list(wanted.shape)}"
                    raise OptionError(f"call {number} of the calibration has {wanted.name} as {shapes}")
                if array.dtype.name not in BY_NUMPY_NAME:
                    raise OptionError(
                        f"call {number} of the calibration has {wanted.name} of {array.dtype}, not numbers"
                    )
                if not np.isfinite(array).all():
                    raise OptionError(f"call {number} of the calibration has NaN or infinity in {wanted.name}")
        return self._arrays.setdefault(signature.inputs, found)
