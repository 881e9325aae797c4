"""The ``.tw`` file: one safetensors file of weights, with a manifest and the TTIR text in its metadata.

It holds no pickle and no machine code. docs/saved-programs.md describes each version of the format.
"""

import hashlib
import json
import os
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors

from tilewright.dtypes import BY_NAME, Spec
from tilewright.errors import FileError
from tilewright.runtime import memory
from tilewright.runtime.arrays import Array
from tilewright.runtime.files import replacing
from tilewright.runtime.places import without_folders
from tilewright.runtime.signature import Signature
from tilewright.runtime.weights import Weight, new_serial_number, read

FORMAT_VERSION = 5
_MANIFEST, _CHECKSUM = "tilewright.manifest", "tilewright.sha256"


class Saved(NamedTuple):
    ttir: str
    signature: Signature
    options: dict[str, Any]
    weights: Sequence[Weight]
    #: If the TTIR is a step of text generation: what the loop around it needs.
    generator: dict[str, Any] | None = None


def _crc32(array: Array) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _key(position: int, name: str) -> str:
    return f"{position}.{name}"


def write_tensors(path: Path, arrays: Mapping[str, Array], metadata: dict[str, str]) -> None:
    """Straight from each dense array, with no copy."""
    tensors = {
        key: safetensors.TensorSpec(
            dtype=array.dtype.name, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )
        for key, array in arrays.items()
    }
    safetensors.serialize_file(tensors, path, metadata)


def _relative(generator: dict[str, Any] | None, path: Path) -> dict[str, Any] | None:
    """A model that came from a folder is named by the way there from the saved file, where its tokenizer is found."""
    if not generator or not os.path.isabs(name := generator.get("name") or ""):
        return generator
    with suppress(ValueError):  # there is no way from one drive to another
        generator = generator | {"folder": os.path.relpath(name, path.parent)}
    return generator | {"name": Path(name).name}


def _absolute(generator: dict[str, Any] | None, path: Path) -> dict[str, Any] | None:
    """Undoes `_relative`, if the folder is still there."""
    if not generator or "folder" not in generator:
        return generator
    folder = os.path.abspath(path.parent / generator["folder"])
    return generator | {"name": folder} if os.path.isdir(folder) else generator


def save(path: Path, saved: Saved) -> None:
    arrays = {_key(position, weight.name): read(weight) for position, weight in enumerate(saved.weights)}
    listed = [
        {"name": each.name, "shape": each.spec.shape, "dtype": each.spec.dtype.name, "crc32": _crc32(array)}
        for each, array in zip(saved.weights, arrays.values(), strict=True)
    ]
    checks = tuple(each._replace(name=without_folders(each.name)) for each in saved.signature.checks)
    fields: dict[str, Any] = {"signature": replace(saved.signature, checks=checks).to_json(), "options": saved.options}
    fields |= {"weights": listed, "ttir": without_folders(saved.ttir), "generator": _relative(saved.generator, path)}
    manifest = json.dumps({"version": FORMAT_VERSION} | fields)
    try:
        with replacing(path) as temporary:
            metadata = {_MANIFEST: manifest, _CHECKSUM: hashlib.sha256(manifest.encode()).hexdigest()}
            write_tensors(temporary, arrays, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot save {path}: {getattr(error, 'strerror', None) or error}") from error


@dataclass(eq=False)
class _StoredWeight:
    """Read when it is needed, so that a weight and its prepared form are not both held for long."""

    name: str
    spec: Spec
    path: Path
    file: Any
    key: str
    crc32: int
    serial: int = field(default_factory=new_serial_number)
    #: The weight of a program that writes it, which from then on differs from the file's.
    kept: Array | None = None
    _last: Callable[[], Array | None] = field(default_factory=lambda: lambda: None)

    def tensor(self) -> Array:
        """Programs that read it as it is share one copy."""
        if (held := self._last() if self.kept is None else self.kept) is not None:
            return held
        memory.require(self.spec.bytes, "its weights")
        try:
            array: Array = self.file.get_tensor(self.key)
        except Exception as error:  # the reader raises plain exceptions for a file that has shrunk
            raise FileError(f"{self.path} is damaged: cannot read the weight {self.name} ({error})") from error
        if (array.shape, array.dtype) != (self.spec.shape, self.spec.dtype.numpy) or _crc32(array) != self.crc32:
            raise FileError(f"{self.path} is damaged: the weight {self.name} does not match its checksum")
        self._last = weakref.ref(array)
        return array


def load(path: Path) -> Saved:
    """The file stays open, so that it may be replaced or removed while the program lives."""
    try:
        with path.open("rb"):
            file = safetensors.safe_open(os.fspath(path), "numpy", backend="pread")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise FileError(f"{path} is not a saved program, or is cut short or damaged ({error})") from error
    metadata = file.metadata() or {}
    if _MANIFEST not in metadata:
        raise FileError(f"{path} is not a saved program: it has tensors but no manifest")
    if hashlib.sha256(metadata[_MANIFEST].encode()).hexdigest() != metadata.get(_CHECKSUM):
        raise FileError(f"{path} is damaged: its manifest does not match its checksum")
    try:
        manifest = json.loads(metadata[_MANIFEST])
        if manifest["version"] > FORMAT_VERSION:
            raise FileError(f"{path} has format version {manifest['version']}, which needs a newer Tilewright")
        signature, weights = Signature.from_json(manifest["signature"]), []
        for position, each in enumerate(manifest["weights"]):
            spec, key = Spec(tuple(each["shape"]), BY_NAME[each["dtype"]]), _key(position, each["name"])
            weights.append(weight := _StoredWeight(each["name"], spec, path, file, key, each["crc32"]))
            if len(signature.inputs) + position in signature.writes:
                weight.kept = weight.tensor().copy()
        generator = _absolute(manifest.get("generator"), path)
        return Saved(manifest["ttir"], signature, manifest["options"], weights, generator)
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"{path} is damaged: its manifest cannot be read ({error!r})") from error
