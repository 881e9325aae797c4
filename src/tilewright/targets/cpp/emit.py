"""Writes a program as C++ sources, a CMakeLists.txt and its prepared weights, which need no Python."""

import ctypes
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tilewright.errors import FileError, OptionError
from tilewright.runtime.arrays import Array
from tilewright.runtime.files import replacing
from tilewright.runtime.places import without_folders
from tilewright.runtime.saved import Saved
from tilewright.runtime.signed import require_replaceable, signed
from tilewright.targets.cpp.artifact import CppArtifact
from tilewright.targets.cpp.names import Names
from tilewright.targets.cpp.source import CHECKSUM_OFFSET, FIRST_OFFSET, MAGIC, Source
from tilewright.targets.cpu.standalone import example_of, prepare_variants, with_plain_inputs

_WORDS_AT_ONCE = 1 << 18
_CMAKE_TARGETS = "all", "clean", "help", "install", "package", "test", "RAJA"


def _for_emitting(artifact: CppArtifact) -> CppArtifact:
    return with_plain_inputs(replace(artifact, ttir=without_folders(artifact.ttir)), artifact.signature)


def source_text(artifact: CppArtifact) -> str:
    artifact = _for_emitting(artifact)
    source = artifact.source("model", *[artifact.without_winograd()] * artifact.image.may_be_inexact)
    return source.for_users(example_of(artifact, artifact.signature))[0]["model.cpp"] + "\n"


def _checksum(words: Array, first: int) -> int:
    """As in the C++, of words that start at that position."""
    odd = np.arange(2 * first + 1, 2 * (first + len(words)), 2, dtype=np.uint64)
    return int(np.dot(words ^ (words >> np.uint64(32)), odd))


def _write_weights(file: BinaryIO, stamp: str, source: Source, prepared: Sequence[dict[int, Array]]) -> None:
    total, offsets = 0, source.routines.offsets(FIRST_OFFSET)
    file.seek(FIRST_OFFSET)
    for field, start, end in zip(source.routines.fields.values(), offsets, offsets[1:], strict=False):
        arrays = (prepared[variant][position] for variant, position in field.positions.items())
        data = (
            np.frombuffer(field.constant, np.uint8)
            if field.constant is not None
            else next(arrays).reshape(-1).view("u1")
        )
        for first in range(0, end - start, 8 * _WORDS_AT_ONCE):
            piece = data[first : first + 8 * _WORDS_AT_ONCE]
            piece = np.pad(piece, (0, min(end - start - first, 8 * _WORDS_AT_ONCE) - len(piece)))
            total += _checksum(piece.view(np.uint64), (start - FIRST_OFFSET + first) // 8)
            file.write(piece.data)
    file.seek(0)
    file.write(stamp.encode().ljust(CHECKSUM_OFFSET, b"\0") + np.uint64(total % (1 << 64)).tobytes())


def _is_our_weights(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC.encode()


def emit_source(artifact: CppArtifact, saved: Saved, path: Path) -> None:
    """``path`` is a folder for ``model.cpp``, or that file's own path under another name."""
    if path.suffix in (".cc", ".cxx", ".h", ".hpp"):
        raise OptionError(f"give a folder, or a name that ends in .cpp, and not {path.name}")
    folder, name = (path.parent, path.stem) if path.suffix == ".cpp" else (path, "model")
    is_taken = Names().fresh(name) != name or name in _CMAKE_TARGETS or hasattr(ctypes.pythonapi, name)  # as by libc
    if not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name) or name.isupper() or is_taken:
        raise OptionError(f"the file's name is also its namespace, so it must be free for that in C++: {name!r} is not")
    artifact = _for_emitting(replace(artifact, signature=saved.signature))
    prepared = list(prepare_variants(artifact, saved))
    first, *others = (replace(artifact, winograd=each.winograd) for each in prepared)
    source = first.source(name, *others)
    texts, stamp = source.for_users(example_of(artifact, saved.signature))
    try:
        require_replaceable(weights := folder / f"{name}.weights", _is_our_weights)
        for file in texts:
            require_replaceable(folder / file)
        if (build := folder / "CMakeLists.txt").exists() and f"\nproject({name} " not in build.read_text():
            raise FileError(f"{build} is for another model; give each a folder of its own")
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for file, text in texts.items():
                stack.enter_context(replacing(folder / file)).write_text(signed(folder / file, text))
            with stack.enter_context(replacing(weights)).open("wb") as stream:
                _write_weights(stream, stamp, source, [each.arrays for each in prepared])
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}") from error
