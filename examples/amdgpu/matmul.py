"""A product of f16 matrices on the matrix cores. Each wave makes 16 × 16 results, and ``b`` is transposed."""

import numpy as np

from tilewright import amdgcn


@amdgcn.kernel(threads=64, reference=lambda a, b, **_: a @ b.T, tolerance=1e-3)
def matmul(k, a, b, out, *, columns, terms):
    """A lane holds four terms of a row of each operand, and four rows of a column of the result."""
    lane, quarter = k.v_and_b32(15, k.thread), k.v_lshrrev_b32(4, k.thread)
    across = (columns // 16).bit_length() - 1
    first_row = k.s_lshl_b32(k.s_lshr_b32(k.block, across), 4)
    column = k.v_add_u32(k.s_lshl_b32(k.s_and_b32(k.block, columns // 16 - 1), 4), lane)
    left, right = (
        k.v_lshl_add_u32(quarter, 3, k.v_mul_lo_u32(x, 2 * terms)) for x in (k.v_add_u32(first_row, lane), column)
    )

    @k.loop(terms // 16, k.range(0, 0, 0, 0, pin="a[0:3]"))
    def sums(step, sums):
        start = k.s_lshl_b32(step, 5)
        pieces = (k.global_load_dwordx2(k.v_add_u32(start, offset), base) for offset, base in ((left, a), (right, b)))
        return k.v_mfma_f32_16x16x16_f16(*pieces, sums)

    row = k.v_lshl_add_u32(quarter, 2, first_row)
    corner = k.v_lshl_add_u32(column, 2, k.v_mul_lo_u32(row, 4 * columns))
    for number, each in enumerate(k.parts(sums)):
        k.global_store_dword(corner, k.v_accvgpr_read_b32(each), out, offset=4 * columns * number)


def cases():
    a, b = (np.random.default_rng(rows).standard_normal((rows, 128)).astype(np.float16) for rows in (48, 64))
    yield matmul.case(a, b, np.empty((48, 64), np.float32), blocks=12, arch="gfx942", columns=64, terms=128)
