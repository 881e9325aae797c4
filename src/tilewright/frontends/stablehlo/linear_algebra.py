"""Cholesky, LU and triangular solves: StableHLO's ops, and the LAPACK calls that JAX makes for them on a CPU.

A small matrix is a loop over its columns. A large one is split in two, so that most of the work is matmuls.
"""

import math

from tilewright.dtypes import I32
from tilewright.errors import require
from tilewright.frontends.mlir.attributes import FLOATS, require_kind, structure, word
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir import formulas as f
from tilewright.ir import shapes, ttir
from tilewright.ir.control import State, repeat
from tilewright.ir.tensor import Tensor, apply, arange, concat, full, matmul, where

_SMALL = 64
_MOST_SPLITS = 3  # each doubles the code


def _line(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """One row or column of each matrix."""
    return apply(ttir.Gather, x, index.expand(*shapes.with_size(x.shape, x.rank + dim, 1)), dim=x.rank + dim)


def _grid(x: Tensor) -> tuple[Tensor, Tensor]:
    return arange(x.shape[-2]).unsqueeze(1), arange(x.shape[-1])


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    dim, middle = x.rank + dim, x.shape[dim] // 2
    return x.slice(dim, 0, middle), x.slice(dim, middle, None)


def _quarters(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All but the upper right."""
    top, bottom = _halves(a, -2)
    return _halves(top, -1)[0], *_halves(bottom, -1)


def _substitute(a: Tensor, b: Tensor, unit: bool, splits: int = _MOST_SPLITS) -> Tensor:
    """Solves ``a @ x = b``, reading only the lower triangle."""
    if a.shape[-1] > _SMALL and splits:
        (first, between, last), (top, bottom) = _quarters(a), _halves(b, -2)
        top = _substitute(first, top, unit, splits - 1)
        return concat([top, _substitute(last, bottom - matmul(between, top), unit, splits - 1)], -2)
    rows, _ = _grid(a)

    def eliminate(n: Tensor, state: State) -> State:
        column, row = _line(a, -1, n), _line(state[0], -2, n)
        solved = row if unit else row / _line(column, -2, n)
        return [where(rows > n, state[0] - column * solved, where(rows.eq(n), solved, state[0]))]

    return repeat(a.shape[-1], eliminate, [b])[0] if b.size else b


def _factor(a: Tensor, splits: int = _MOST_SPLITS) -> Tensor:
    """The lower Cholesky factor. From the first pivot that is not positive, its diagonal is NaN."""
    if a.shape[-1] > _SMALL and splits:
        first, between, last = _quarters(a)
        first = _factor(first, splits - 1)
        solved = _substitute(first, between.transpose(), False, splits - 1)
        last = _factor(last - matmul(solved.transpose(), solved), splits - 1)
        return concat([first.pad({-1: (0, last.shape[-1])}), concat([solved.transpose(), last], -1)], -2)
    rows, columns = _grid(a)

    def eliminate(n: Tensor, state: State) -> State:
        column = _line(state[0], -1, n)
        pivot = _line(column, -2, n)
        column /= f.sqrt(where(pivot > 0, pivot, math.nan))
        return [where(columns > n, state[0] - column * column.transpose(), where(columns.eq(n), column, state[0]))]

    return where(rows >= columns, repeat(a.shape[-1], eliminate, [a])[0], 0)


def _require_square(a: Tensor) -> None:
    require_kind(FLOATS, a)
    require(a.rank >= 2 and a.shape[-1] == a.shape[-2], f"needs square matrices, not {list(a.shape)}")


def _first(flags: Tensor) -> Tensor:
    """LAPACK's ``info``: where on the diagonal a flag is first set, counting from 1, or else 0."""
    rows, columns = _grid(flags)
    beyond = flags.shape[-1] + 1
    return (where(flags & rows.eq(columns), columns + 1, beyond).reduce(ttir.Min, (-2, -1)) % beyond).to(I32)


def _cholesky(a: Tensor, lower: bool) -> tuple[Tensor, Tensor]:
    _require_square(a)
    if not a.size:
        return a, full(a.shape[:-2], 0, I32)
    factor = _factor((a if lower else a.transpose()).widen()).to(a.dtype)
    return factor if lower else factor.transpose(), _first(f.isnan(factor))


def _solve(a: Tensor, b: Tensor, *, left: bool, lower: bool, unit: bool, transposed: bool) -> Tensor:
    _require_square(a)
    require_kind(FLOATS, a, b)
    fits = a.rank == b.rank and a.shape[:-1] == (*b.shape[:-2], b.shape[-2 if left else -1])
    require(fits, f"cannot solve for {list(b.shape)} with {list(a.shape)}")
    if transposed == left:
        a, lower = a.transpose(), not lower
    # Read backwards, an upper triangle is a lower one.
    flipped = () if lower else (-2, -1)
    x = _substitute(a.widen().flip(*flipped), (b if left else b.transpose()).widen().flip(*flipped[:1]), unit)
    x = x.flip(*flipped[:1]).to(b.dtype)
    return x if left else x.transpose()


@reads("stablehlo.cholesky")
def cholesky(source: Source, a: Tensor) -> Tensor:
    factor, info = _cholesky(a, bool(source.settings.get("lower")))
    return where(info.eq(0).reshape(*info.shape, 1, 1), factor, math.nan)


@reads("stablehlo.triangular_solve")
def triangular_solve(source: Source, a: Tensor, b: Tensor) -> Tensor:
    left, lower, unit = (bool(source.settings[key]) for key in ("left_side", "lower", "unit_diagonal"))
    transposed = word(source, "transpose_a", ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT")) != "NO_TRANSPOSE"
    return _solve(a, b, left=left, lower=lower, unit=unit, transposed=transposed)


def _is(source: Source, key: str, letter: str) -> bool:
    """LAPACK's options are letters."""
    config = "mhlo.backend_config" if "mhlo.backend_config" in source.settings else "backend_config"
    return bool(structure(source, config)[key] == ord(letter))


@reads("@lapack_spotrf_ffi", "@lapack_dpotrf_ffi")
def potrf(source: Source, a: Tensor) -> list[Tensor]:
    lower = _is(source, "uplo", "L")
    (factor, info), (rows, columns) = _cholesky(a, lower), _grid(a)
    return [where(rows >= columns if lower else rows <= columns, factor, a), info]


@reads("@lapack_strsm_ffi", "@lapack_dtrsm_ffi")
def trsm(source: Source, a: Tensor, b: Tensor, alpha: Tensor | None = None) -> Tensor:
    left, lower, unit = _is(source, "side", "L"), _is(source, "uplo", "L"), _is(source, "diag", "U")
    b = b * alpha if alpha else b
    return _solve(a, b, left=left, lower=lower, unit=unit, transposed=not _is(source, "trans_x", "N"))


@reads("@lapack_sgetrf_ffi", "@lapack_dgetrf_ffi")
def getrf(source: Source, a: Tensor) -> list[Tensor]:
    """LU with partial pivoting: both factors in one matrix, the row that each was swapped with, and ``info``."""
    require_kind(FLOATS, a)
    require(a.rank >= 2, "needs matrices")
    (rows, columns), batch, steps = _grid(a), a.shape[:-2], min(a.shape[-2:])
    swaps = full((*batch, steps), 0, I32)
    if not a.size:
        return [a, swaps, full(batch, 0, I32)]

    def eliminate(n: Tensor, state: State) -> State:
        x, swaps = state
        best = where(rows >= n, abs(_line(x, -1, n)), -1).reduce(ttir.Argmax, -2, keep=True)
        row = _line(x, -2, best)
        x = where(rows.eq(n), row, where(rows.eq(best), _line(x, -2, n), x))
        pivot = _line(row, -1, n)
        factors = _line(x, -1, n) / where(pivot.eq(0), 1, pivot)
        below = where(columns > n, x - factors * row, where(columns.eq(n), factors, x))
        return [where(rows > n, below, x), where(arange(steps).eq(n), (best + 1).to(I32).reshape(*batch, 1), swaps)]

    factors, swaps = repeat(steps, eliminate, [a, swaps])
    return [factors, swaps, _first(factors.eq(0))]
