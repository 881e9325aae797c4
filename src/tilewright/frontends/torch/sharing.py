"""Weights that share memory which the model writes. They become views of one weight, so that each sees the write."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.geometry import storage_of
from tilewright.frontends.torch.recorder import Recorder
from tilewright.runtime.arrays import bounds, overlapping, view_of


class SharedMemoryError(Exception):
    """The trace took these for separate tensors, and must be made again."""

    def __init__(self, groups: list[list[torch.Tensor]]) -> None:
        self.groups = groups


def require_separate(tensors: Sequence[torch.Tensor], written: Collection[int]) -> None:
    """``written`` has positions among the tensors."""
    arrays = {position: view_of(x) for position, x in enumerate(tensors) if written and not x.is_meta}
    pairs = [pair for pair in overlapping(arrays) if pair[0] in written or pair[1] in written]
    if any(storage_of(tensors[a]) != storage_of(tensors[b]) for a, b in pairs):
        raise UnsupportedError("the model writes memory that two tensors reach through separate storages")
    storages = dict.fromkeys(storage_of(tensors[a]) for a, _ in pairs)
    if groups := [[x for x in tensors if storage_of(x) == storage] for storage in storages]:
        raise SharedMemoryError(groups)


class Shared:
    def __init__(self, members: Sequence[torch.Tensor]) -> None:
        if any(x.dtype != members[0].dtype for x in members):
            raise UnsupportedError("the model writes memory that it also holds as another type")
        self.members, self.first, size = members, members[0], members[0].itemsize
        starts, ends = zip(*(bounds(view_of(x)) for x in members), strict=True)
        self._lead, self._count = (self.first.data_ptr() - min(starts)) // size, (max(ends) - min(starts)) // size
        self.whole = self.around(lambda: self.first)

    def around(self, find_first: Callable[[], Any]) -> torch.Tensor:
        """All their memory, as a vector."""
        first: torch.Tensor = find_first().detach()
        return first.as_strided((self._count,), (1,), first.storage_offset() - self._lead)

    def enter(self, recorder: Recorder) -> None:
        def view(x: torch.Tensor, start: int) -> torch.Tensor:
            with recorder.recording(), torch._C.DisableTorchFunction():
                if x.is_contiguous():
                    return base()[start : start + x.numel()].view(x.shape)
                return base().as_strided(x.shape, x.stride(), start)

        base = cache(partial(recorder.weight, self.whole))
        recorder.views.update(map(id, self.members))
        for x in self.members:
            recorder.makers[id(x)] = partial(view, x, int(x.storage_offset() - self.whole.storage_offset()))
