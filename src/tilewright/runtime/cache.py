"""Compiled code kept on disk between processes.

An entry appears by a rename and carries a checksum, so writers that race or are killed leave nothing that a reader
would trust. The cache is an optimization: when it cannot be read or written, compiling goes on without it.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import platformdirs

from tilewright.errors import OptionError
from tilewright.runtime.files import remove_abandoned_drafts, replacing

_SUFFIX = ".twcode"
_DEFAULT_MEGABYTES = 512


def _directory() -> Path:
    return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or platformdirs.user_cache_path("tilewright"))


def _limit() -> float:
    text = os.environ.get("TILEWRIGHT_CACHE_MB") or _DEFAULT_MEGABYTES
    try:
        return float(text) * 2**20
    except ValueError:
        raise OptionError(f"TILEWRIGHT_CACHE_MB must be a number, not {text!r}") from None


@cache
def _compiler_version() -> bytes:
    """The compiler's own source, since a checkout changes without a new version number."""
    root, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(path for pattern in ("*.py", "*.ll", "*.txt") for path in root.rglob(pattern)):
        digest.update(path.read_bytes())
    digest.update(" ".join(map(metadata.version, ("llvmlite", "xdsl"))).encode())
    return digest.digest()


def _key(identity: str) -> str:
    return hashlib.sha256(_compiler_version() + identity.encode()).hexdigest()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


@dataclass(frozen=True)
class Shelf:
    """Entries of one kind."""

    folder: str
    #: Their limit, as a share of the cache's.
    share: float

    def fetch(self, identity: str) -> bytes | None:
        """``identity`` spells out all that decides the code, but for the compiler's version."""
        path = _directory() / self.folder / f"{(key := _key(identity))}{_SUFFIX}"
        try:
            stored = path.read_bytes() if _limit() > 0 else b""
        except OSError:
            return None
        if stored[:32] != _checksum(key, stored[32:]):
            return None
        with suppress(OSError):
            os.utime(path)  # the time of last use decides what is evicted
        return stored[32:]

    def store(self, entries: Mapping[str, bytes]) -> None:
        directory, room = _directory() / self.folder, _limit() * self.share
        if not (fitting := {_key(identity): data for identity, data in entries.items() if len(data) <= room}):
            return
        with suppress(OSError):
            for each in _directory(), directory:
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
            for key, data in fitting.items():
                with replacing(directory / f"{key}{_SUFFIX}", durable=False) as temporary:
                    temporary.write_bytes(_checksum(key, data) + data)
            _evict(directory, room)


#: Whole programs load with no compiler. Single kernels shorten the compile of a program that has some of them.
PROGRAMS, KERNELS = Shelf("", 1), Shelf("kernels", 1 / 16)
FORMULAS = Shelf("formulas", 1 / 256)


def _evict(directory: Path, room: float) -> None:
    remove_abandoned_drafts(directory, f"*{_SUFFIX}")
    found = []
    for item in os.scandir(directory):
        with suppress(OSError):  # another process may be evicting too
            if item.name.endswith(_SUFFIX):
                found.append((item.stat().st_mtime, item.stat().st_size, item.path))
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(path)
