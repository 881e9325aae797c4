"""A command's input and result tensors: seeded, read from files, or written to one."""

import copy
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import safetensors.numpy

from tilewright.api.program import Program
from tilewright.api.sources import Source
from tilewright.cli.inputs import read_inputs
from tilewright.cli.sparse import is_half, with_library, write_matrix_market, write_npz
from tilewright.dtypes import BF16
from tilewright.errors import FileError, OptionError, needing
from tilewright.runtime import sparse, structure
from tilewright.runtime.arrays import Array, as_numpy, as_torch, dense
from tilewright.runtime.files import replacing
from tilewright.runtime.formats import TORCH

_T = TypeVar("_T")
FORMATS = (".npy", ".npz", ".mtx", ".safetensors")
FOR_ONE = (".npy", ".mtx")


def seeded(program: Program) -> list[Array]:
    return program._seeded()


def _as_torch(form: structure.Structure, parts: Sequence[Any]) -> Any:
    with needing("torch", "a sparse tensor of 16-bit floats"):
        import torch  # noqa: F401 (`join` uses it only if it is loaded)
    return sparse.join(with_library(form, TORCH), parts)


def _joined(form: structure.Structure, parts: Sequence[Any]) -> Any:
    return _as_torch(form, parts) if is_half(parts[-1]) else sparse.join(form, parts)


def arguments(source: Source, program: Program, files: Sequence[Path] = ()) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From the files if there are any, else the source's own example, else seeded."""
    if not files and (source.args or source.kwargs):
        return source.args, source.kwargs
    signature = program._signature
    forms = dict(structure.sparse_forms(["dict", "", [*signature.parameters], [*signature.parameters.values()]]))
    tensors = iter(read_inputs(program.inputs, files, forms) if files else seeded(program))
    values = [(name, structure.rebuild(each, tensors, _joined)) for name, each in signature.parameters.items()]
    return tuple(value for _, value in values[: signature.positional]), dict(values[signature.positional :])


def copied(value: _T) -> _T:
    """A deep copy. Torch cannot make one of a compressed sparse tensor, though it can clone it."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return copy.deepcopy(value)

    class CloningSparse(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_sparse = function is torch.Tensor.__deepcopy__ and sparse.is_sparse(args[0])
            return args[0].clone() if is_sparse else function(*args, **kwargs or {})

    with CloningSparse():
        return copy.deepcopy(value)


def copied_for_torch(call: Any) -> Any:
    """The same arguments, each as a new torch tensor."""
    form, leaves = structure.flatten(call)
    copies = (as_torch(dense(as_numpy(leaf)).copy()) for _, leaf in leaves)
    return structure.rebuild(form, copies, _as_torch)


def named_results(result: Any) -> dict[str, Any]:
    """Arrays, and sparse tensors as they are."""
    leaves = structure.flatten(result, splits=False)[1]
    return {path or "result": x if sparse.is_sparse(x) else as_numpy(x) for path, x in leaves}


def written_arguments(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Array]:
    """The arguments that a call writes, by name."""
    tensors, writes = program._signature.tensors(args, kwargs), program._signature.writes
    return {each.name: as_numpy(tensors[n]) for n, each in enumerate(program.inputs) if n in writes}


def _write_npy(stream: IO[bytes], array: Array) -> None:
    """The format has no bfloat16, and float32 holds it exactly."""
    np.save(stream, array.astype(np.float32) if array.dtype == BF16.numpy else array)


def write(path: Path, results: Mapping[str, Any]) -> None:
    kind, has_sparse = path.suffix.lower(), any(map(sparse.is_sparse, results.values()))
    if has_sparse and (len(results) > 1 or kind not in (".npz", ".mtx")):
        raise OptionError(f"cannot write to {path}: a sparse result must be the only one, in a .npz or .mtx file")
    if kind in FOR_ONE and len(results) != 1:
        raise OptionError(f"cannot write {len(results)} results to {path}: use .npz or .safetensors, or {kind} for one")
    try:
        with replacing(path) as temporary:
            if kind == ".safetensors":
                safetensors.numpy.save_file({name: dense(array) for name, array in results.items()}, temporary)
            elif kind == ".npy":
                with temporary.open("wb") as stream:
                    _write_npy(stream, *results.values())
            elif has_sparse or kind == ".mtx":
                with temporary.open("wb") as stream:
                    (write_matrix_market if kind == ".mtx" else write_npz)(path, stream, *results.values())
            else:  # np.savez would take a result named "file" for its own argument
                with zipfile.ZipFile(temporary, "w") as archive:
                    for name, array in results.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            _write_npy(member, array)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
