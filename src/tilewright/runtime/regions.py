"""Sees every write to a range of memory: by its pages where the system tracks those, and else by reading it.

All programs share one `Region` for a range, since protecting its pages again would hide a write from the others.
"""

import ctypes
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter, call
from typing import Any

from xxhash import xxh3_128_digest as digest

from tilewright.errors import warn
from tilewright.runtime import pages
from tilewright.runtime.locks import ForkSafeLock, at_fork
from tilewright.runtime.pages import PAGE
from tilewright.runtime.weights import new_serial_number

_TRACKED_BYTES = 1 << 16  # less is as quick to read
_NEAR_BYTES = 1 << 22  # scanning a gap this wide takes about as long as starting another scan
_SAMPLE_BYTES = 256
_regions: "weakref.WeakValueDictionary[tuple[int, int], Region]" = weakref.WeakValueDictionary()
_changing = ForkSafeLock()
_GENERATION, _STAMP = attrgetter("generation"), attrgetter("st_ino", "st_size", "st_ctime_ns")


def _file_stamp(path: bytes) -> Hashable:
    """A write to a file reaches the pages that are mapped from it, and none of them shows that."""
    with suppress(OSError):
        return _STAMP(os.stat(path))
    return None


def _bytes_at(start: int, end: int) -> memoryview:
    return memoryview((ctypes.c_char * (end - start)).from_address(start))


class Region:
    #: The generation of the last to change.
    latest = -1

    def __init__(self, owner: Any, start: int, end: int, mappings: Callable[[], Sequence[pages.Mapping]]) -> None:
        """``owner`` keeps the memory alive."""
        self._owner, self._whole = owner, [_bytes_at(start, end)]
        #: Its whole pages. It shares those at its ends with other things, so the bytes there are always read.
        self.pages = first, last = -(-start // PAGE) * PAGE, end // PAGE * PAGE
        self.can_track, self.files = last - first >= _TRACKED_BYTES, list[bytes]()
        if self.can_track:
            within = [each for each in mappings() if each.start < last and first < each.end]
            taken = (each.pages for each in _regions.values() if each.can_track)
            self.can_track = not any(x.is_shared for x in within) and not any(a < last and first < b for a, b in taken)
            self.files = [each.file for each in within if each.file]
        self.file_stamps = list(map(_file_stamp, self.files))
        self.method: pages.Method | None = None
        self.generation = new_serial_number()
        #: The bytes that no method vouches for, and their digests when they were last looked at.
        self.pieces, self.digests = self._whole, list[bytes]()
        self.is_reported, self._changes_in_a_row = False, 0
        if self.can_track:
            self.pieces = [_bytes_at(start, first + _SAMPLE_BYTES), _bytes_at(last, end)]
            pages.populate(first, last)
            weakref.finalize(self, pages.untrack, first, last).atexit = False

    @property
    def is_slow(self) -> bool:
        return not self.can_track and self._whole[0].nbytes >= _TRACKED_BYTES + 2 * PAGE

    @property
    def is_settled(self) -> bool:
        """Whether its next change will show in its pages or its pieces."""
        return self.method is not None or not self.can_track

    def track(self) -> None:
        self.method = pages.track(*self.pages)
        if self.method is None:
            self.can_track, self.pieces = False, self._whole

    def count_as_changed(self) -> None:
        self.generation = Region.latest = new_serial_number()
        self.method = None

    def is_clean(self) -> bool:
        return not self.can_track or (self.method is not None and pages.is_clean(self.method, *self.pages))

    def look(self) -> int:
        """A number that is the same only for the same bytes.

        A weight that is being trained changes between any two calls. While its pieces prove that, its pages are left
        unprotected, or the optimizer would take a fault on each.
        """
        digests, stamps = list(map(digest, self.pieces)), list(map(_file_stamp, self.files))
        if digests == self.digests and stamps == self.file_stamps and self.is_clean():
            self._changes_in_a_row = 0
            return self.generation
        self.count_as_changed()
        self.file_stamps = stamps
        self._changes_in_a_row = self._changes_in_a_row + 1 if digests != self.digests else 0
        if self.can_track and self._changes_in_a_row < 3:
            self.track()
            digests = list(map(digest, self.pieces))
        self.digests = digests
        return self.generation


class _Scans:
    """The tracked pages of many regions, in a few scans. Their answers stay the same until a page is written."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._scans: list[pages.Scan] = []
        for method in (pages.PROTECTED, pages.MAPPED):
            spans: list[list[int]] = []
            for first, last in sorted({each.pages for each in regions if each.method is method}):
                # Pages in a gap are reported as written, or not, for reasons of their own. That only costs a look.
                if spans and first - spans[-1][1] <= _NEAR_BYTES:
                    spans[-1][1:] = last, spans[-1][2] + 1
                else:
                    spans.append([first, last, 1])
            self._scans += [pages.Scan(method, first, last, 16 * count) for first, last, count in spans]
        self._answers = list(map(call, self._scans))

    def __len__(self) -> int:
        return len(self._scans)

    def unchanged(self) -> bool:
        return None not in self._answers and list(map(call, self._scans)) == self._answers


class Regions:
    """The regions of a program's weights. One thread at a time may ask."""

    def __init__(self, places: Sequence[tuple[Any, int, int]]) -> None:
        """Each place has what keeps the memory alive, its first address, and the one after its last."""
        mappings = cache(pages.mappings)
        with _changing:
            self._regions = [
                _regions.get((start, end)) or _regions.setdefault((start, end), Region(owner, start, end, mappings))
                for owner, start, end in places
            ]
        self._generations: list[Hashable] = []
        self._scans: _Scans | None = None
        self._latest: int | None = None

    def _unchanged(self) -> bool:
        """The generations come last: another program changes one before it protects those pages again."""
        is_unchanged = (
            self._scans is not None
            and (not self._scans or self._scans.unchanged())
            and list(map(digest, self._pieces)) == self._digests
            and (not self._files or all(_file_stamp(file) == stamp for file, stamp in self._files))
        )
        if is_unchanged and (latest := Region.latest) != self._latest:
            is_unchanged = list(map(_GENERATION, self._regions)) == self._generations
            self._latest = latest if is_unchanged else None
        return is_unchanged

    def generations(self) -> list[Hashable]:
        """A number for each region's bytes. While none changes, it is the same list."""
        if self._unchanged():
            return self._generations
        with _changing:
            regions = self._regions
            generations: list[Hashable] = [each.look() for each in regions]
            self._pieces: list[memoryview] = [piece for each in regions for piece in each.pieces]
            self._digests: list[bytes] = [found for each in regions for found in each.digests]
            self._files: set[tuple[bytes, Hashable]] = {
                pair for each in regions for pair in zip(each.files, each.file_stamps, strict=True)
            }
            # The answers are a baseline only if every page was still clean after they were given.
            scans = _Scans(regions) if all(each.is_settled for each in regions) else None
            self._scans = scans if scans is not None and all(each.is_clean() for each in regions) else None
        if generations != self._generations:
            self._generations = generations
        self._report_slow()
        return self._generations

    def _report_slow(self) -> None:
        if slow := [each for each in self._regions if each.is_slow and not each.is_reported]:
            for each in slow:
                each.is_reported = True
            warn(
                "each call reads weights to see whether they have changed, since this system does not track writes "
                "to their memory; freeze=True would save that time"
            )


def _before_fork() -> None:
    """A child inherits no protection, and so no record of the writes that are still unseen."""
    with _changing:
        for region in _regions.values():
            if not region.is_clean():
                region.count_as_changed()


def _after_fork() -> None:
    for region in _regions.values():
        if region.method is not None:
            region.track()


at_fork(before=_before_fork, after_in_child=_after_fork)
