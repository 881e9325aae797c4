"""What the instructions that cross lanes do. Each array has a row for each wave, and a column for each lane."""

import re
from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import BY_NUMPY_NAME
from tilewright.runtime.arrays import Array
from tilewright.targets.amdgpu.isa import Row

_ROW = 16


def dpp_sources(modifiers: str, wave: int) -> Array:
    lanes = np.arange(wave)
    if found := re.search(r"quad_perm:\[(.*?)\]", modifiers):
        return np.asarray(lanes & ~3 | np.array(found[1].split(","), int)[lanes & 3])
    if found := re.search(r"row_ror:(\d+)", modifiers):
        return lanes & -_ROW | (lanes - int(found[1])) % _ROW
    raise ValueError(f"the simulator knows quad_perm and row_ror, and not {modifiers}")


def product(row: Row, first: Sequence[Array], second: Sequence[Array], sums: Sequence[Array]) -> list[Array] | None:
    """Each operand is its registers. It gives None if the halves of an RDNA wave differ in one, as they must not."""
    dtype, count, is_cdna = BY_NUMPY_NAME[row.meaning].numpy, len(sums), "mfma" in row.name
    held = [np.stack(each, -1) for each in (first, second)]
    if not is_cdna and not all(np.array_equal(each[:, :_ROW], each[:, _ROW:]) for each in held):
        return None
    groups = (
        each.view(dtype).astype(np.float64).reshape(len(each), -1, _ROW, each.shape[-1] * 4 // dtype.itemsize)
        for each in held
    )
    a, b = (each[:, : 4 if is_cdna else 1].swapaxes(1, 2).reshape(len(each), _ROW, -1) for each in groups)
    whole = a @ b.swapaxes(1, 2)
    rows = whole.reshape(len(a), -1, count, _ROW).swapaxes(1, 2) if is_cdna else whole.reshape(len(a), count, -1, _ROW)
    return [
        (rows[:, n].reshape(len(a), -1) + each.view(np.float32)).astype(np.float32).view(np.uint32)
        for n, each in enumerate(sums)
    ]
