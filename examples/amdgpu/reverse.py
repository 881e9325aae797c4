"""Reverses each row of 256 numbers, through shared memory."""

import numpy as np

from tilewright import amdgcn


@amdgcn.kernel(threads=256, reference=lambda x: x[:, ::-1])
def reverse(k, x, out):
    row, own = k.lds(1024), k.v_lshlrev_b32(2, k.thread)
    offset = k.v_lshl_add_u32(k.block, 10, own)
    k.ds_write_b32(own, k.global_load_dword(offset, x), lds=row)
    k.s_barrier()
    k.global_store_dword(offset, k.ds_read_b32(k.v_sub_u32(1020, own), lds=row), out)


def cases():
    x = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    yield reverse.case(x, np.empty_like(x), blocks=3)
