"""Writes an emitted program's files, unless a user has written or edited what stands there."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import safetensors

from tilewright.errors import FileError
from tilewright.runtime.arrays import Array
from tilewright.runtime.files import replacing
from tilewright.runtime.saved import write_tensors
from tilewright.runtime.signed import require_replaceable, signed

_WRITER = {"writer": "tilewright.emit"}


def _is_our_weights(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return bool(file.metadata() == _WRITER)
    except safetensors.SafetensorError:
        return False


def write_folder(
    folder: Path, texts: Mapping[str, str], tensors: Mapping[str, Mapping[str, Array]], data: Mapping[str, bytes] = {}
) -> None:
    """``texts`` has each source file, ``tensors`` each safetensors file by its stem, and ``data`` files whose names
    are hashes of what they hold."""
    sources = {folder / name: text for name, text in texts.items()}
    stores = {folder / f"{stem}.safetensors": arrays for stem, arrays in tensors.items()}
    try:
        for source in sources:
            require_replaceable(source)
        for store in stores:
            require_replaceable(store, _is_our_weights)
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for source, text in sources.items():
                source.parent.mkdir(exist_ok=True)
                stack.enter_context(replacing(source)).write_text(signed(source, text), encoding="utf-8")
            for name, contents in data.items():
                (folder / name).parent.mkdir(exist_ok=True)
                with replacing(folder / name, durable=False) as temporary:
                    temporary.write_bytes(contents)
            for store, arrays in stores.items():
                write_tensors(stack.enter_context(replacing(store)), arrays, _WRITER)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot write to {folder}: {getattr(error, 'strerror', None) or error}") from error
