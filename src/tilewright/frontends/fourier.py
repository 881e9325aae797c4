"""Fourier transforms in n log n: Cooley and Tukey's splits down to small matmuls, and Bluestein's for a large prime.

None of them scales its result.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.dtypes import DType
from tilewright.errors import UnsupportedError
from tilewright.frontends.complex_numbers import Complex, as_complex, conjugate, each_part, product
from tilewright.ir.tensor import Tensor, concat, matmul
from tilewright.runtime.arrays import Array

#: Makes a table of roots a tensor of the program.
Constant = Callable[[Array], Tensor]
_LARGEST_MATRIX = 64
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


def _forward(constant: Constant, x: Complex) -> Complex:
    """Transforms each row of a matrix."""
    (count, size), dtype = x.real.shape, x.real.dtype
    radix = max(n for n in range(1, _LARGEST_MATRIX + 1) if size % n == 0)
    if radix == 1:
        return x if size == 1 else _by_chirp(constant, x)
    rest, steps = size // radix, np.arange(radix)
    matrix = _table(constant, _roots(np.outer(steps, steps), radix), dtype)
    if rest == 1:
        return product(x, matrix, matmul)
    x = product(each_part(x, lambda part: part.reshape(count, radix, rest).transpose()), matrix, matmul)
    x = product(x, _table(constant, _roots(np.outer(np.arange(rest), steps), size), dtype))
    x = _forward(constant, each_part(x, lambda part: part.transpose().reshape(count * radix, rest)))
    return each_part(x, lambda part: part.reshape(count, radix, rest).transpose().reshape(count, size))


def _along(constant: Constant, x: Complex, dim: int, inverse: bool) -> Complex:
    x = each_part(x, lambda part: part.move(dim, -1))
    if (size := int((shape := x.real.shape)[-1])) > _LONGEST:
        raise UnsupportedError(f"a length of {size:,} is beyond the limit of {_LONGEST:,}")
    rows = each_part(x, lambda part: part.reshape(math.prod(shape[:-1]), size))
    rows = conjugate(_forward(constant, conjugate(rows))) if inverse else _forward(constant, rows)
    return each_part(rows, lambda part: part.reshape(*shape).move(-1, dim))


def _mirror_spectrum(x: Complex, dim: int, size: int) -> Complex:
    """The whole spectrum of a real signal, from its first half."""
    x = each_part(x, lambda part: part.slice(dim, 0, size // 2 + 1))
    rest = conjugate(each_part(x, lambda part: part.slice(dim, 1, size - size // 2).flip(dim)))
    return Complex(concat([x.real, rest.real], dim), concat([x.imag, rest.imag], dim))


def transform(constant: Constant, x: Complex, dims: Sequence[int], inverse: bool) -> Complex:
    for dim in dims:
        x = _along(constant, x, dim, inverse)
    return x


def half_spectrum(constant: Constant, x: Tensor, dims: Sequence[int]) -> Complex:
    """Of a real signal. It is halved along the last of the dimensions."""
    *others, last = dims
    whole = _along(constant, as_complex(x), last, False)
    half = each_part(whole, lambda part: part.slice(last, 0, x.shape[last] // 2 + 1))
    return transform(constant, half, others, False)


def real_signal(constant: Constant, x: Complex, dims: Sequence[int], size: int) -> Tensor:
    """The inverse of `half_spectrum`. It has that size along the last of the dimensions."""
    *others, last = dims
    return _along(constant, _mirror_spectrum(transform(constant, x, others, True), last, size), last, True).real
