"""Asks Linux which pages of this process have been written. It needs Linux 6.7; elsewhere no method is available.

The numbers and layouts are those of the kernel's ``linux/userfaultfd.h`` and ``linux/fs.h``.
"""

import ctypes
import mmap
import os
import platform
import re
import struct
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewright.runtime.locks import process

if sys.platform == "linux":
    from fcntl import ioctl

PAGE = mmap.PAGESIZE
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}  # the system call
_USER_MODE_ONLY = 1  # which needs no privilege
_API, _REGISTER, _UNREGISTER, _WRITE_PROTECT = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06
_VERSION, _UNPOPULATED, _ASYNC = 0xAA, 1 << 13, 1 << 15
_PAGEMAP_SCAN, _POPULATE_READ = 0xC0606610, 22
_WRITTEN, _FILE, _PRESENT, _SWAPPED = (1 << bit for bit in range(1, 5))
_RUN_BYTES = 24  # of each run of pages that a scan reports


class Method(NamedTuple):
    """The pages that a scan is to report, as the last four fields of its request."""

    inverted: int
    all_of: int
    any_of: int
    reported: int


#: The kernel clears a page's protection at its first write. It does so by itself: no thread of ours is woken.
PROTECTED = Method(0, _WRITTEN, 0, _WRITTEN)
#: A page of a private mapping is still the file's until its first write. This needs no ``userfaultfd``, which some
#: containers forbid, but it cannot be reset.
MAPPED = Method(_FILE, _FILE, _PRESENT | _SWAPPED, _FILE)


@cache
def _pagemap(_process: int) -> int | None:
    with suppress(OSError):
        if sys.platform == "linux":
            return os.open("/proc/self/pagemap", os.O_RDONLY | os.O_CLOEXEC)
    return None


@cache
def _protector(_process: int) -> int | None:
    """A forked child needs its own: its parent's would still act on the parent."""
    if _pagemap(process()) is None or platform.machine() not in _USERFAULTFD:
        return None
    handle: int = ctypes.CDLL(None).syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
    if handle < 0:
        return None
    try:
        ioctl(handle, _API, struct.pack("3Q", _VERSION, _UNPOPULATED | _ASYNC, 0))
    except OSError:
        os.close(handle)
        return None
    return handle


class Scan:
    """One question about a range of pages, to be asked again and again, by one thread at a time."""

    def __init__(self, method: Method, start: int, end: int, most_runs: int = 1) -> None:
        self._runs, self._end = ctypes.create_string_buffer(most_runs * _RUN_BYTES), end
        fields = 96, 0, start, end, 0, ctypes.addressof(self._runs), most_runs, 0, *method  # a pm_scan_arg
        self._request = (ctypes.c_uint64 * 12)(*fields)

    def __call__(self) -> bytes | None:
        """The runs of written pages; or None if there are too many, or the system cannot say."""
        with suppress(OSError):
            if (pagemap := _pagemap(process())) is not None:
                count = ioctl(pagemap, _PAGEMAP_SCAN, self._request)
                return self._runs[: count * _RUN_BYTES] if self._request[4] == self._end else None  # type: ignore[return-value]
        return None


def is_clean(method: Method, start: int, end: int) -> bool:
    return Scan(method, start, end)() == b""


def _advise(start: int, end: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def prefer_huge(start: int, count: int) -> None:
    if sys.platform == "linux":
        _advise(-(-start // PAGE) * PAGE, (start + count) // PAGE * PAGE, mmap.MADV_HUGEPAGE)


def populate(start: int, end: int) -> None:
    """Maps a file's pages in bulk. Once they are protected, each would take a fault of its own to read."""
    if _protector(process()) is not None:
        _advise(start, end, _POPULATE_READ)


def track(start: int, end: int) -> Method | None:
    """The method by which the next write to these pages will show."""
    with suppress(OSError):
        if (protector := _protector(process())) is not None:
            ioctl(protector, _REGISTER, struct.pack("4Q", start, end - start, 2, 0))
            ioctl(protector, _WRITE_PROTECT, struct.pack("3Q", start, end - start, 1))
            return PROTECTED
    return MAPPED if is_clean(MAPPED, start, end) else None


def untrack(start: int, end: int) -> None:
    with suppress(OSError):
        if (protector := _protector(process())) is not None:
            ioctl(protector, _UNREGISTER, struct.pack("2Q", start, end - start))


class Mapping(NamedTuple):
    start: int
    end: int
    #: Whether another process may write it, which would leave no trace in this one's pages.
    is_shared: bool
    #: The path of the file behind it, if any.
    file: bytes


def mappings() -> list[Mapping]:
    """Those that are shared or have a file."""
    if _pagemap(process()) is None:
        return []
    found = re.findall(rb"(?m)^(\w+)-(\w+) ...(.) \S+ \S+ \d+ *(/.*)?", Path("/proc/self/maps").read_bytes())
    return [Mapping(int(a, 16), int(b, 16), kind == b"s", file) for a, b, kind, file in found if kind == b"s" or file]
