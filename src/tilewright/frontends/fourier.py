"""Fourier transforms in n log n: Stockham's passes, each of them small matmuls, and Bluestein's for a large prime.

None of them scales its result.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import UnsupportedError
from tilewright.frontends.complex_numbers import Complex, as_complex, conjugate, each_part, product
from tilewright.ir.tensor import Tensor, concat, matmul
from tilewright.runtime.arrays import Array

#: Makes a table of roots a tensor of the program.
Constant = Callable[[Array], Tensor]
_LARGEST_MATRIX = 64
_FIRST_RADIX, _RADIX = 16, 8  # the first gives the later passes the width of their vectors
_LONGEST_FOLDED = 2048  # up to this length, a later pass has its twiddle factors folded into its matrices
_LONGEST = 1 << 24  # its table of roots is made when compiling


def _roots(powers: Array, order: int) -> Array:
    """Powers of the root of unity that the forward transform uses. Those on an axis are exact."""
    roots = np.exp(-2j * np.pi * (powers % order) / order)
    return np.asarray(np.where(4 * powers % order == 0, roots.round(), roots))


def _table(constant: Constant, values: Array, dtype: DType) -> Complex:
    return Complex(*(constant(x.astype(dtype.numpy)) for x in (values.real, values.imag)))


def _by_chirp(constant: Constant, x: Complex) -> Complex:
    """As a circular convolution, whose length can be a power of two."""
    size, dtype = x.real.shape[-1], x.real.dtype
    length, chirp = 1 << (2 * size - 2).bit_length(), _roots(np.arange(size) ** 2, 2 * size)
    kernel = np.concatenate([chirp, np.zeros(length - 2 * size + 1), chirp[:0:-1]]).conj()
    factors = _table(constant, chirp, dtype)
    spectrum = _forward(constant, each_part(product(x, factors), lambda part: part.pad({1: (0, length - size)})))
    spectrum = product(spectrum, _table(constant, np.fft.fft(kernel) / length, dtype))
    convolved = conjugate(_forward(constant, conjugate(spectrum)))
    return product(each_part(convolved, lambda part: part.slice(1, 0, size)), factors)


def _radices(size: int) -> list[int] | None:
    """Its factors, one for each pass; or None if it has a large prime."""
    found: list[int] = []
    while size > 1:
        factors = [n for n in range(2, _LARGEST_MATRIX + 1) if size % n == 0]
        if not factors:
            return None
        wanted = _RADIX if found else _FIRST_RADIX
        found.append(
            size if size <= 2 * wanted else min(factors, key=lambda n: abs(math.log(n / wanted)) + (n < wanted))
        )
        size //= found[-1]
    return found


def _parts(x: Tensor, dim: int) -> Complex:
    return Complex(*(x.narrow(dim, n, 1).reshape(*x.shape[:dim], *x.shape[dim + 1 :]) for n in range(2)))


def _joined(x: Complex, dim: int) -> Tensor:
    return concat([x.real.unsqueeze(dim), x.imag.unsqueeze(dim)], dim)


def _pass(constant: Constant, x: Tensor, radix: int) -> Tensor:
    """On (rows, places left to transform, real and imaginary part, frequencies so far)."""
    (count, size, _, done), steps = x.shape, np.arange(radix)
    rest = size // radix
    is_folded = rest == 1 or (done > 1 and size <= _LONGEST_FOLDED)
    twiddles, roots = _roots(np.outer(np.arange(rest), steps), size), _roots(np.outer(steps, steps), radix)
    roots = twiddles[:, :, None] * roots if is_folded else roots[None]
    matrices = constant(np.block([[roots.real, -roots.imag], [roots.imag, roots.real]]).astype(x.dtype.numpy))
    x = x.reshape(count, radix, rest, 2, done).permute(0, 2, 3, 1, 4).reshape(count, rest, 2 * radix, done)
    x = matmul(matrices, x) if done > 1 else matmul(x.reshape(count, rest, 2 * radix), matrices.transpose())
    x = x.reshape(count, rest, 2, radix, done)
    if not is_folded:
        x = _joined(product(_parts(x, 2), _table(constant, twiddles[:, :, None], x.dtype)), 2)
    return x.reshape(count, rest, 2, radix * done)


def _forward_pairs(constant: Constant, x: Tensor) -> Complex:
    """Transforms each row of (rows, places, real and imaginary part)."""
    count, size, _ = x.shape
    if (radices := _radices(size)) is None:
        return _by_chirp(constant, _parts(x, 2))
    x = x.reshape(count, size, 2, 1)
    for radix in radices:
        x = _pass(constant, x, radix)
    return _parts(x.reshape(count, 2, size), 1)


def _forward(constant: Constant, x: Complex) -> Complex:
    return _forward_pairs(
        constant, concat([x.real, x.imag], 1).reshape(x.real.shape[0], 2, x.real.shape[1]).transpose()
    )


def _mix(constant: Constant, x: Complex, mirrored: Complex, own: Array) -> Complex:
    """Between the spectrum of a real signal and that of its samples taken in pairs, as complex numbers."""
    a, b = (product(y, _table(constant, k, x.real.dtype)) for y, k in ((x, own), (conjugate(mirrored), 1 - own)))
    return Complex(a.real + b.real, a.imag + b.imag)


def _real_forward(constant: Constant, x: Tensor) -> Complex:
    """The first half of each row's spectrum, by a transform of half the length."""
    count, size = x.shape
    half = size // 2
    if size % 2 or half == 1:
        return each_part(_forward(constant, as_complex(x)), lambda part: part.narrow(1, 0, half + 1))
    z = _forward_pairs(constant, x.reshape(count, half, 2))
    inner = each_part(z, lambda part: part.narrow(1, 1, half - 1))
    factors = (1 - 1j * _roots(np.arange(1, half), size)) / 2
    inner, first = (
        _mix(constant, inner, each_part(inner, lambda part: part.flip(1)), factors),
        each_part(z, lambda part: part.narrow(1, 0, 1)),
    )
    return Complex(
        concat([first.real + first.imag, inner.real, first.real - first.imag], 1), inner.imag.pad({1: (1, 1)})
    )


def _real_inverse(constant: Constant, x: Complex, size: int) -> Tensor:
    (count, _), half = x.real.shape, size // 2
    if size % 2 or half == 1:
        rest = conjugate(each_part(x, lambda part: part.narrow(1, 1, size - half - 1).flip(1)))
        return _forward(constant, Complex(concat([x.real, rest.real], 1), -concat([x.imag, rest.imag], 1))).real
    x = Complex(x.real, x.imag.narrow(1, 1, half - 1).pad({1: (1, 1)}))  # those of the two ends count for nothing
    own, mirrored = (
        each_part(x, lambda part: part.narrow(1, 0, half)),
        each_part(x, lambda part: part.narrow(1, 1, half).flip(1)),
    )
    z = _mix(constant, own, mirrored, (1 + 1j * _roots(-np.arange(half), size)) / 2)
    return _joined(conjugate(_forward(constant, conjugate(z))), 2).reshape(count, size) * 2


def _rows(x: Tensor, dim: int) -> Tensor:
    if (size := int(x.shape[dim])) > _LONGEST:
        raise UnsupportedError(f"a length of {size:,} is beyond the limit of {_LONGEST:,}")
    return x.move(dim, -1).reshape(x.size // size, size)


def _from_rows(rows: Tensor, like: Tensor, dim: int) -> Tensor:
    others = [size for number, size in enumerate(like.shape) if number != dim % like.rank]
    return rows.reshape(*others, rows.shape[1]).move(-1, dim)


def transform(constant: Constant, x: Complex, dims: Sequence[int], inverse: bool) -> Complex:
    x = conjugate(x) if inverse else x
    for dim in dims:
        x = each_part(
            _forward(constant, each_part(x, partial(_rows, dim=dim))), partial(_from_rows, like=x.real, dim=dim)
        )
    return conjugate(x) if inverse else x


def half_spectrum(constant: Constant, x: Tensor, dims: Sequence[int]) -> Complex:
    """Of a real signal. It is halved along the last of the dimensions."""
    *others, last = dims
    half = each_part(_real_forward(constant, _rows(x, last)), partial(_from_rows, like=x, dim=last))
    return transform(constant, half, others, False)


def real_signal(constant: Constant, x: Complex, dims: Sequence[int], size: int) -> Tensor:
    """The inverse of `half_spectrum`. It has that size along the last of the dimensions."""
    *others, last = dims
    x = each_part(transform(constant, x, others, True), lambda part: part.slice(last, 0, size // 2 + 1))
    return _from_rows(_real_inverse(constant, each_part(x, partial(_rows, dim=last)), int(size)), x.real, last)
