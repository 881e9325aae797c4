"""Sees any write to weights on the GPU, however it was made: one kernel sums each of them, piece by piece."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tilewright.dtypes import I32, I64
from tilewright.ir.functions import MAIN
from tilewright.loops.affine import ZERO, Affine, variables
from tilewright.loops.calls import CallWriter
from tilewright.loops.expr import position, select
from tilewright.loops.kernel import FusedKernel, kernel_function
from tilewright.loops.nest import Call, Flow, Nest, new_array
from tilewright.runtime.arrays import bounds, memory_of
from tilewright.targets.cuda.pipeline import Recipe
from tilewright.targets.gpu.image import Image
from tilewright.targets.gpu.replay import ALIGNMENT, Span

_PIECE_WORDS, _FEWEST_PIECES = 1 << 14, 64
_ALL_MEMORY = 1 << 60
_GOLDEN = 0x9E3779B97F4A7C15


@cache
def _image(pieces: int, arch: str) -> Image:
    """It takes memory as words, and each piece's start and length. Each word is weighed by an odd hash of its place."""
    memory, table, sums = new_array((_ALL_MEMORY,), I32), new_array((pieces, 2), I64), new_array((pieces,), I64)
    piece, word = variables((pieces, _PIECE_WORDS))
    place, start, length = position(word).to(I64), table.at(piece, ZERO), table.at(piece, Affine(1))
    mixed = (place + 1) * _GOLDEN
    weight = (mixed ^ mixed >> 29) * _GOLDEN | 1
    term = select(place < length, memory.at_offset(ZERO, start + place.minimum(length - 1)).to(I64) * weight, 0)
    kernel = FusedKernel([memory, table], [Nest(sums, term, (_PIECE_WORDS,), "arith.addi")], 1)
    call = Call("checksum", (memory.storage.whole, table.storage.whole), (sums.storage,))
    main = CallWriter(Flow([memory, table], [call], [sums])).function(MAIN, public=True)
    return Recipe(arch).compile(ModuleOp([main, kernel_function(kernel, call.callee)]), after="fused")


class Checksums:
    def __init__(self, tensors: Mapping[int, Any], arch: str, load: Callable[[Image], Any]) -> None:
        ranges = {number: bounds(memory_of(tensor)) for number, tensor in tensors.items()}
        base = min(start for start, _ in ranges.values()) // ALIGNMENT * ALIGNMENT
        words = [((start - base) // I32.bytes, -((base - end) // I32.bytes)) for start, end in ranges.values()]
        pieces = [[(at, min(end - at, _PIECE_WORDS)) for at in range(start, end, _PIECE_WORDS)] for start, end in words]
        rows = [row for each in pieces for row in each]
        count = max(1 << (len(rows) - 1).bit_length(), _FEWEST_PIECES)
        self._ranges = dict(zip(ranges, pairwise(accumulate(map(len, pieces), initial=0)), strict=True))
        self._table, self._code = (
            np.array(rows + [(rows[0][0], 1)] * (count - len(rows)), np.int64),
            load(_image(count, arch)),
        )
        self._base, self._storages = base, [tensor.untyped_storage() for tensor in tensors.values()]
        self._last: tuple[bytes, dict[int, Hashable]] = b"", {}

    def __call__(self) -> dict[int, Hashable]:
        self._code.call([Span(self._base, _ALL_MEMORY), self._table], [sums := np.empty(len(self._table), np.int64)])
        if (data := sums.tobytes()) != self._last[0]:
            self._last = data, {number: sums[start:end].tobytes() for number, (start, end) in self._ranges.items()}
        return self._last[1]
