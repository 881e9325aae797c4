"""``fft``."""

import math

from tilewright.frontends.complex_numbers import Complex, as_complex, each_part
from tilewright.frontends.fourier import half_spectrum, real_signal, transform
from tilewright.frontends.mlir.attributes import FLOATS, require, require_kind, word
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir.tensor import Tensor, full
from tilewright.runtime.arrays import Array


@reads("stablehlo.fft", any_value=True)
def fft(source: Source, operand: Tensor | Complex) -> Tensor | Complex:
    kind, lengths = word(source, "fft_type", ("FFT", "IFFT", "RFFT", "IRFFT")), source.integers("fft_length")
    is_real = isinstance(operand, Tensor)
    require(is_real == (kind == "RFFT"), "needs a real operand for RFFT, and a complex one otherwise")
    x = as_complex(operand)
    require_kind(FLOATS, x.real)
    require(0 < len(lengths) <= min(x.real.rank, 3), "needs 1 to 3 lengths, and an operand of at least that rank")
    half = lengths[-1] and lengths[-1] // 2 + 1
    wanted = (*lengths[:-1], half) if kind == "IRFFT" else lengths
    require(x.real.shape[-len(lengths) :] == wanted, f"needs an operand that ends in {list(wanted)}")
    if not x.real.size:
        zeros = full(source.shape, 0, source.dtype)
        return zeros if kind == "IRFFT" else Complex(zeros, zeros)
    x, dims = each_part(x, Tensor.widen), range(x.real.rank - len(lengths), x.real.rank)

    def constant(values: Array) -> Tensor:
        return source.walker.constant(values, values.shape)

    def scaled(part: Tensor) -> Tensor:
        return (part / math.prod(lengths) if kind.startswith("I") else part).to(source.dtype)

    if kind == "IRFFT":
        return scaled(real_signal(constant, x, dims, lengths[-1]))
    x = half_spectrum(constant, x.real, dims) if kind == "RFFT" else transform(constant, x, dims, kind == "IFFT")
    return each_part(x, scaled)
