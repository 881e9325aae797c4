"""Emitted source files. Each carries a checksum, which tells it from anything that a user wrote or edited."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from tilewright.errors import FileError
from tilewright.runtime.files import replacing


def _checksum_label(path: Path) -> str:
    comment = "#" if path.suffix in (".py", ".txt") else "//"
    return f"\n\n{comment} Tilewright replaces this file only while it has this checksum: "


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def signed(path: Path, text: str) -> str:
    return f"{text}{_checksum_label(path)}{_checksum(text)}\n"


def is_signed(path: Path) -> bool:
    text, _, checksum = path.read_text(encoding="utf-8", errors="replace").rpartition(_checksum_label(path))
    return _checksum(text) == checksum.strip()


def require_replaceable(path: Path, is_ours: Callable[[Path], bool] = is_signed) -> None:
    if (path.exists() or path.is_symlink()) and not (path.is_file() and is_ours(path)):
        raise FileError(f"{path} was not written by emit, or has been edited; move it, or choose another folder")


def write_sources(folder: Path, texts: Mapping[str, str]) -> None:
    try:
        for name in texts:
            require_replaceable(folder / name)
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for name, text in texts.items():
                stack.enter_context(replacing(folder / name)).write_text(signed(folder / name, text), encoding="utf-8")
    except OSError as error:
        raise FileError(f"cannot write to {folder}: {error.strerror}") from error
