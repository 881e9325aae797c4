"""The card's number formats and its multiplier, as TTIR formulas."""

from collections.abc import Callable

from tilewright.dtypes import BF16, F32, I32
from tilewright.ir.chips import SRCA_BITS, SRCB_BITS
from tilewright.ir.control import repeat
from tilewright.ir.formulas import bitcast, clamp, isinf, round_to_even, shift_right
from tilewright.ir.tensor import Tensor, full, minimum, rows_at, where
from tilewright.ir.ttnn import FORMATS, TILE_SIDE

LARGEST_BF16 = (2 - 2.0**-7) * 2.0**127
_BLOCK = 16
_FRACTION_BITS = 23
# The left operand of a product goes to the register SrcB, and the right one to SrcA.
_LEFT_BITS, _RIGHT_BITS = SRCB_BITS, SRCA_BITS


def _block_float(x: Tensor, bits: int) -> Tensor:
    """A significand is shifted to its block's top exponent, dropping bits, then rounded to even, up to a limit."""
    width = x.shape[-1]
    padded = x.to(F32).pad({-1: (0, -width % _BLOCK)})
    raw = bitcast(padded.reshape(padded.size // _BLOCK, _BLOCK), I32)
    exponent = shift_right(raw, _FRACTION_BITS) & 0xFF
    shared = exponent.max(-1, keep=True)
    significand = where(exponent.eq(0), 0, raw & (1 << _FRACTION_BITS) - 1 | 1 << _FRACTION_BITS)
    fraction = shift_right(significand, shared - exponent).to(F32) * 2.0 ** (bits - _FRACTION_BITS - 1)
    magnitude = minimum(round_to_even(fraction), 2**bits - 1) * 2.0 ** (1 - bits)
    magnitude *= bitcast(shared * (1 << _FRACTION_BITS), F32)
    signed = where((raw < 0) & magnitude.ne(0), -magnitude, magnitude)
    return signed.reshape(*padded.shape).slice(-1, 0, width).to(BF16)


def rounded(x: Tensor, format: str) -> Tensor:
    """The values that the card would hold, in a type that holds them exactly."""
    held = FORMATS[format]
    return _block_float(x, held.block_bits) if held.block_bits else x.to(held.within)


def kept_finite(x: Tensor) -> Tensor:
    """As an upload does it, since bf16 would round the largest f32, which masks are made of, to infinity."""
    return where(isinf(x), x, clamp(x, -LARGEST_BF16, LARGEST_BF16)) if x.dtype is F32 else x


def _leading(x: Tensor, bits: int) -> Tensor:
    """With all but so many significant bits cut off."""
    spare = (8 if x.dtype is BF16 else 24) - bits
    return bitcast(bitcast(x.to(F32), I32) & -1 << 24 - bits, F32).to(x.dtype) if spare > 0 else x


def phases(a: Tensor, b: Tensor, fidelity: str) -> list[tuple[Tensor, Tensor]]:
    """Pairs of operands whose products add up to what the multiplier gives."""
    a, b = _leading(a, _LEFT_BITS[1]), _leading(b, _RIGHT_BITS[1])
    if fidelity == "hifi4":
        return [(a, b)]
    high_a, high_b = _leading(a, _LEFT_BITS[0]), _leading(b, _RIGHT_BITS[0])
    if fidelity == "hifi3":
        return [(high_a, b), (where(isinf(a), 0, a - high_a), high_b)]
    return [(high_a, b if fidelity == "hifi2" else high_b)]


def _by_tiles(x: Tensor, dim: int) -> Callable[[Tensor], Tensor]:
    """A function from a counter to that run of 32 along the dimension."""
    dim %= x.rank
    padded = x.pad({dim: (0, -x.shape[dim] % TILE_SIDE)})
    runs = padded.reshape(*x.shape[:dim], padded.shape[dim] // TILE_SIDE, TILE_SIDE, *x.shape[dim + 1 :]).move(dim, 0)
    table = runs.reshape(runs.shape[0], runs.size // runs.shape[0])
    return lambda counter: rows_at(table, counter).reshape(*runs.shape[1:])


def summed_in_bf16(
    product: Callable[[Tensor, Tensor], Tensor], a: Tensor, dim_a: int, b: Tensor, dim_b: int, shape: tuple[int, ...]
) -> Tensor:
    """A product whose running sum is rounded to bf16 after each tile of the dimensions that it contracts."""
    left, right = _by_tiles(a, dim_a), _by_tiles(b, dim_b)

    def step(counter: Tensor, sums: list[Tensor]) -> list[Tensor]:
        return [(sums[0].to(F32) + product(left(counter), right(counter))).to(BF16)]

    return repeat(-(-a.shape[dim_a] // TILE_SIDE), step, [full(shape, 0, BF16)])[0].to(F32)
