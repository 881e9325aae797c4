"""``rng_bit_generator``: Philox and Threefry (Salmon, Moraes, Dror and Shaw, 2011), with XLA's order of bits."""

import math

from tilewright.dtypes import BY_NAME, U32, U64, Shape
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.mlir.attributes import word
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import Source, reads, storage_type
from tilewright.ir import formulas as f
from tilewright.ir import shapes, ttir
from tilewright.ir.tensor import Tensor, arange, concat, elementwise

_PHILOX_MULTIPLIERS, _PHILOX_STEPS, _PHILOX_ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_THREEFRY_ROTATIONS, _THREEFRY_PARITY, _THREEFRY_KEYINGS = ((13, 15, 26, 6), (17, 29, 16, 24)), 0x1BD11BDA, 5


def _words(x: Tensor) -> list[Tensor]:
    """The low one first."""
    return [x.to(U32), f.shift_right(x, 32).to(U32)]


def _join_words(low: Tensor, high: Tensor) -> Tensor:
    return low.to(U64) | elementwise(ttir.LogicalLeftShift, high.to(U64), 32)


def _interleave(parts: list[Tensor], dim: int, shape: Shape) -> Tensor:
    woven = concat([part.unsqueeze(dim + 1) for part in parts], dim + 1)
    return woven.reshape(*shapes.with_size(shape, dim, len(parts) * parts[0].shape[dim])).slice(dim, 0, shape[dim])


def _philox(state: list[Tensor], shape: Shape, wide: bool) -> tuple[list[Tensor], Tensor]:
    """A state of two words uses its key as the high half of its counter."""
    key, low, high = (*state, state[0])[:3]
    count = -(-math.prod(shape) // (2 if wide else 4))
    counters, keys = low + arange(count).to(U64), _words(key)
    x = [*_words(counters), *_words(high + (counters < low).to(U64))]
    for _ in range(_PHILOX_ROUNDS):
        first, second = (_words(part.to(U64) * by) for part, by in zip(x[::2], _PHILOX_MULTIPLIERS, strict=True))
        x = [second[1] ^ x[1] ^ keys[0], second[0], first[1] ^ x[3] ^ keys[1], first[0]]
        keys = [each + step for each, step in zip(keys, _PHILOX_STEPS, strict=True)]
    values = _interleave([_join_words(*x[:2]), _join_words(*x[2:])] if wide else x, 0, (math.prod(shape),))
    return [key, low + count, high + (low + count < low).to(U64)][: len(state)], values


def _threefry(state: list[Tensor], shape: Shape, wide: bool) -> tuple[list[Tensor], Tensor]:
    """A counter gives two narrow values, which are neighbours along the first even dimension, or else the longest."""
    shape = shape or (1,)
    dim = next((dim for dim, size in enumerate(shape) if size % 2 == 0), shape.index(max(shape)))
    grid = shape if wide else shapes.with_size(shape, dim, -(-shape[dim] // 2))
    keys, (a, b) = _words(state[0]), _words((state[1] + arange(math.prod(grid)).to(U64)).reshape(*grid))
    keys.append(keys[0] ^ keys[1] ^ _THREEFRY_PARITY)
    a, b = a + keys[0], b + keys[1]
    for n in range(1, _THREEFRY_KEYINGS + 1):
        for by in _THREEFRY_ROTATIONS[1 - n % 2]:
            a += b
            b = a ^ (elementwise(ttir.LogicalLeftShift, b, by) | f.shift_right(b, 32 - by))
        a, b = a + keys[n % 3], b + keys[(n + 1) % 3] + n
    values = _join_words(a, b) if wide else _interleave([a, b], dim, shape)
    return [state[0], state[1] + math.prod(grid), *state[2:]], values


@reads("stablehlo.rng_bit_generator")
def rng_bit_generator(source: Source, state: Tensor, *, shape: Shape | None = None) -> list[Tensor]:
    algorithm = word(source, "rng_algorithm", ("DEFAULT", "PHILOX", "THREE_FRY"))
    require(state.shape in ((2,), (3,)) and state.dtype.bits == 64, "needs a state of two or three 64-bit integers")
    shape = shape_of(source.op.results[-1].type) if shape is None else shape
    dtype = storage_type(source.op.results[-1].type)
    require(dtype.kind != "bool", "does not give i1")
    words = [f.bitcast(state, U64).slice(0, n, n + 1) for n in range(state.size)]
    words, values = (_threefry if algorithm == "THREE_FRY" else _philox)(words, shape, dtype.bits == 64)
    values = f.bitcast(values.to(BY_NAME[f"ui{dtype.bits}"]), dtype)
    return [f.bitcast(concat(words, 0), state.dtype), values.reshape(*shape)]


@reads("stablehlo.rng")
def rng(source: Source, *_: Tensor) -> Tensor:
    raise UnsupportedError("it draws from a hidden state; use numbers that come from a key, as in jax.random")
