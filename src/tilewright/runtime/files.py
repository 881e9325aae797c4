"""Replaces a file whole or not at all."""

import glob
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tilewright.errors import OptionError

_DRAFT = f"{'[0-9a-f]' * 8}.part"
_ABANDONED_SECONDS = 3600


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"expected a file's path, not {type(path).__name__}")
    return Path(path)


def _lock(draft: Path, stack: ExitStack) -> bool:
    """Whether it took a lock, which lasts until the stack closes or the process dies. Raises if another has it."""
    if sys.platform == "win32":
        return False
    import fcntl

    stack.callback(os.close, descriptor := os.open(draft, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:  # the file system has no locks
        return False
    return True


def remove_abandoned_drafts(folder: Path, pattern: str) -> None:
    """What killed processes left of the files whose names match. With no locks, age says whether a writer lives."""
    for draft in folder.glob(f".{pattern}.{_DRAFT}"):
        with suppress(OSError), ExitStack() as stack:
            if _lock(draft, stack) or time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


@contextmanager
def _draft_folder(beside: Path) -> Iterator[Path]:
    """A folder, since a writer such as safetensors makes temporary files of its own next to the one that it writes."""
    stem = beside.name[-100:]
    remove_abandoned_drafts(beside.parent, glob.escape(stem))
    while True:
        (folder := beside.with_name(f".{stem}.{secrets.token_hex(4)}.part")).mkdir()
        with ExitStack() as stack:
            try:
                _lock(folder, stack)
                folder.stat()
            except (BlockingIOError, FileNotFoundError):  # before it was locked, another save took it for abandoned
                continue
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
            return


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Gives a path to write, which takes the place of ``path`` if the block ends well."""
    path = Path(os.path.realpath(path))
    with _draft_folder(path) as folder:
        (temporary := folder / path.name).touch()
        mode = temporary.stat().st_mode
        yield temporary
        shutil.copymode(path, temporary) if path.exists() else temporary.chmod(mode)
        if durable:
            descriptor = os.open(temporary, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        os.replace(temporary, path)
