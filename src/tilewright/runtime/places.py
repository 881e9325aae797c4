"""Source files as a written file names them: by their path within their package, which is the same on any machine."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

_ROOT = r"[A-Za-z]:[\\/]" if os.name == "nt" else "/"
# The file of a place, as a message spells it (`at /a/b.py:7`), as MLIR does (`"/a/b.py":7:0`), or as MLIR within a
# string of MLIR does. The root comes before what must precede it, so that a search can skip to each one.
_ABSOLUTE = re.compile(
    rf"""{_ROOT}(?:(?<![^\s("]{_ROOT})|(?<=\\22{_ROOT}))(?![\s/*])(?:(?! /|\\22)[^"\n])+?(?=(?:"|\\+22)?:\d)"""
)


@lru_cache(maxsize=256)
def _within_package(file: str) -> str:
    path = Path(file)
    packages = list(takewhile(lambda folder: os.path.isfile(folder / "__init__.py"), path.parents))
    return path.relative_to((packages or [path])[-1].parent).as_posix()


def without_folders(text: str) -> str:
    """With each place's absolute path cut down, to ``transformers/masking_utils.py:7`` or ``train.py:7``."""
    return _ABSOLUTE.sub(lambda found: _within_package(found[0]), text)


def folder_restorer(source: str) -> Callable[[str], str]:
    """Undoes `without_folders` in a message, for the files that the source names. Two of one name both stay short."""
    files: dict[str, list[str]] = {}
    for file in set(_ABSOLUTE.findall(source)):
        files.setdefault(_within_package(file), []).append(file)
    known = {short: whole for short, (whole, *others) in files.items() if not others}
    pattern = re.compile(rf"(?<![^\s(])(?:{'|'.join(map(re.escape, known))})(?=:\d)")
    return lambda message: pattern.sub(lambda found: known[found[0]], message) if known else message
