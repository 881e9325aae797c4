"""A command's input and result tensors: seeded, read from files, or written to one."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from tilewright.api.program import Program
from tilewright.cli.inputs import read_inputs
from tilewright.cli.sources import Source
from tilewright.dtypes import BF16
from tilewright.errors import FileError, OptionError
from tilewright.runtime import structure
from tilewright.runtime.arrays import Array, as_numpy, dense
from tilewright.runtime.files import replacing

FORMATS = (".npy", ".npz", ".safetensors")


def seeded(program: Program) -> list[Array]:
    return program._seeded()


def arguments(source: Source, program: Program, files: Sequence[Path] = ()) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """From the files if there are any, else the source's own example, else seeded."""
    if not files and (source.args or source.kwargs):
        return source.args, source.kwargs
    signature, tensors = (
        program._signature,
        iter(read_inputs(program.inputs, files) if files else seeded(program)),
    )
    values = [(name, structure.rebuild(each, tensors)) for name, each in signature.parameters.items()]
    return tuple(value for _, value in values[: signature.positional]), dict(values[signature.positional :])


def named_results(result: Any) -> dict[str, Array]:
    return {path or "result": as_numpy(tensor) for path, tensor in structure.flatten(result)[1]}


def written_arguments(program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Array]:
    """The arguments that a call writes, by name."""
    tensors, writes = program._signature.tensors(args, kwargs), program._signature.writes
    return {each.name: as_numpy(tensors[n]) for n, each in enumerate(program.inputs) if n in writes}


def _write_npy(stream: IO[bytes], array: Array) -> None:
    """The format has no bfloat16, and float32 holds it exactly."""
    np.save(stream, array.astype(np.float32) if array.dtype == BF16.numpy else array)


def write(path: Path, results: Mapping[str, Array]) -> None:
    kind = path.suffix.lower()
    if kind == ".npy" and len(results) != 1:
        raise OptionError(f"cannot write {len(results)} results to {path}: use .npz or .safetensors, or .npy for one")
    try:
        with replacing(path) as temporary:
            if kind == ".safetensors":
                safetensors.numpy.save_file({name: dense(array) for name, array in results.items()}, temporary)
            elif kind == ".npy":
                with temporary.open("wb") as stream:
                    _write_npy(stream, *results.values())
            else:  # np.savez would take a result named "file" for its own argument
                with zipfile.ZipFile(temporary, "w") as archive:
                    for name, array in results.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            _write_npy(member, array)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
