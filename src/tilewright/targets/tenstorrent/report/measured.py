"""Matches a card's profile to a program's kernels. The profile names no ops of ours, so they are matched in order."""

from collections.abc import Sequence
from functools import cache

from tilewright.targets.tenstorrent.buffers import Kernel
from tilewright.targets.tenstorrent.demands.table import UNKNOWN
from tilewright.targets.tenstorrent.memory.checker import Launch
from tilewright.targets.tenstorrent.profile import Timing

#: How many kernels in a row either side may have that the other lacks, and how many ends of a call are tried.
_GAP, _ENDS = 12, 8
# A profile gives these the width that the model does.
_SHAPED = ("product", "convolution", "binary", "unary", "norm", "softmax", "attention")
_SKIPS = sorted(((a, b) for a in range(_GAP) for b in range(_GAP)), key=sum)


def _agree(kernel: Kernel, timing: Timing) -> bool:
    family = "unary" if kernel.family == "transcendental" else kernel.family
    if family != timing.family:
        return False
    shape = timing.shape("OUTPUT_0") if family in _SHAPED else None
    return not shape or not kernel.writes or 0 <= shape[-1] - kernel.writes.shape[-1] < 32


def matched(launches: Sequence[Launch], timings: Sequence[Timing]) -> dict[int, float]:
    """The seconds of each launch that was found, by its number. The last call counts, since the first compiles."""
    kernels = [(n, each.kernel) for n, each in enumerate(launches) if each.kernel and not each.kernel.is_transfer]
    kernels = [each for each in kernels if each[1].family != UNKNOWN]

    @cache
    def agree(ours: int, theirs: int) -> bool:
        return min(ours, theirs) >= 0 and _agree(kernels[ours][1], timings[theirs])

    def backwards(theirs: int) -> dict[int, float]:
        found, ours = {}, len(kernels) - 1
        while min(ours, theirs) >= 0:
            if skip := next(((a, b) for a, b in _SKIPS if agree(ours - a, theirs - b)), None):
                ours, theirs = ours - skip[0], theirs - skip[1]
                found[kernels[ours][0]], theirs = timings[theirs].seconds, theirs - 1
            ours -= 1
        return found

    last = len(timings) - 1
    ends = (end for end in range(last, -1, -1) if agree(len(kernels) - 1, end))
    return max(map(backwards, [last, *(end for end, _ in zip(ends, range(_ENDS), strict=False))]), key=len)
