"""The peers of the sparse benchmark. Each has a method for a case, which prepares it and gives the call to time.

A peer writes into memory that it holds, wherever its interface allows. In conjugate gradients it updates its vectors
in place, but multiplies the first direction each time, so that a long run never converges to subnormal numbers.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import weakref
from ctypes import byref, c_float, c_int, c_void_p
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
from scipy.linalg import blas


class MissingError(Exception):
    """A peer is not installed."""


def to_torch(x):
    if not sp.issparse(x):
        return torch.from_numpy(x)
    parts = map(torch.from_numpy, (x.indptr, x.indices, x.data))
    return torch.sparse_csr_tensor(*parts, x.shape, check_invariants=False)


def _empty(*shape):
    """Aligned to a cache line, which NumPy's own are not."""
    return torch.empty(shape).numpy()


def aligned(x):
    return torch.tensor(x).numpy()


def _with_values(a, values):
    return sp.csr_array((values, a.indices, a.indptr), a.shape)


class SciPy:
    """It has one thread, however many the others get."""

    _CHUNK = 1024  # entries, whose gathered rows stay in the cache

    def __init__(self, threads):
        pass

    def spmv(self, a, x):
        return partial(a.__matmul__, x)

    spmm = spgemm = spmv

    def sampled(self, s, u, v):
        rows, result = s.tocoo().row, _with_values(s, _empty(s.nnz))

        def call():
            for start in range(0, s.nnz, self._CHUNK):
                part = slice(start, start + self._CHUNK)
                np.einsum("ij,ij->i", u.take(rows[part], 0), v.take(s.indices[part], 0), out=result.data[part])
            result.data *= s.data
            return result

        return call

    def layer(self, a, x, w, b):
        def call():
            y = a @ (x @ w)
            y += b
            return np.maximum(y, 0, out=y)

        return call

    def cg(self, a, x, r, p, rr):
        x, r, following, rr = *map(aligned, (x, r, p)), float(rr)

        def call():
            q = a @ p
            alpha = rr / blas.sdot(p, q)
            blas.saxpy(p, x, a=alpha)
            blas.saxpy(q, r, a=-alpha)
            reached = blas.sdot(r, r)
            return x, r, blas.saxpy(r, blas.sscal(reached / rr, following)), reached

        return call


class Torch:
    def __init__(self, threads):
        torch.set_num_threads(threads)

    def spmv(self, a, x):
        y = torch.zeros(a.shape[0])
        return partial(torch.addmv, y, to_torch(a), to_torch(x), beta=0, out=y)

    def spmm(self, a, x):
        y = torch.zeros(a.shape[0], x.shape[1])
        return partial(torch.addmm, y, to_torch(a), to_torch(x), beta=0, out=y)

    def spgemm(self, a, b):
        return partial(torch.mm, to_torch(a), to_torch(b))

    def sampled(self, s, u, v):
        s, u, v = map(to_torch, (s, u, v))
        result, columns = s.clone(), v.T

        def call():
            torch.sparse.sampled_addmm(result, u, columns, beta=0, out=result).values().mul_(s.values())
            return result

        return call

    def layer(self, a, x, w, b):
        a, x, w, b = map(to_torch, (a, x, w, b))
        hidden, y = torch.empty_like(x), torch.empty(a.shape[0], len(b))
        return lambda: torch.addmm(b, a, torch.mm(x, w, out=hidden), out=y).relu_()

    def cg(self, a, x, r, p, rr):
        x, r, following, p, rr = *map(torch.tensor, (x, r, p)), to_torch(p), float(rr)
        multiply = self.spmv(a, p.numpy())

        def call():
            q = multiply()
            alpha = rr / p.dot(q).item()
            x.add_(p, alpha=alpha)
            reached = r.sub_(q, alpha=alpha).dot(r).item()
            return x, r, torch.add(r, following, alpha=reached / rr, out=following), reached

        return call


def _pointers(*arrays):
    """Each keeps its array alive."""
    return [x.ctypes.data_as(c_void_p) for x in arrays]


def _returning(result, function, *arguments):
    return lambda: (function(*arguments), result)[1]


class _Handle(c_void_p):
    """A matrix that a library holds."""

    def destroyed_by(self, destroy, *kept):
        weakref.finalize(self, lambda address, _: destroy(c_void_p(address)), self.value, kept)
        return self


class Foreign:
    """A product that a library holds. It is read only to be checked."""

    def __init__(self, handle, shape, parts):
        self._handle, self._shape, self._parts = handle, shape, parts

    def tocsr(self):
        def read(address, kind, count):
            return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(kind)), (count,)).copy()

        positions, coordinates, values = self._parts(self._handle)
        count = (positions := read(positions, c_int, self._shape[0] + 1))[-1]
        return sp.csr_array((read(values, c_float, count), read(coordinates, c_int, count), positions), self._shape)


class Eigen:
    _HEADERS = Path("/usr/include/eigen3")
    # Its product with a vector is much slower with -O3 -march=native.
    _FLAGS = ("-O2", "-mavx2", "-mfma", "-fopenmp", "-DNDEBUG", "-shared", "-fPIC")

    def __init__(self, threads):
        if not self._HEADERS.exists():
            raise MissingError(f"there is no {self._HEADERS}; install libeigen3-dev")
        with tempfile.TemporaryDirectory() as folder:
            source, built = Path(__file__).with_name("sparse_eigen.cpp"), Path(folder) / "eigen.so"
            try:
                subprocess.run(["g++", *self._FLAGS, f"-I{self._HEADERS}", source, "-o", built], check=True)
            except FileNotFoundError:
                raise MissingError("there is no g++") from None
            self._library = library = ctypes.CDLL(str(built))
        library.create.restype, library.spgemm.restype, library.cg.restype = _Handle, _Handle, c_float
        library.set_threads(threads)

    def _matrix(self, a):
        return self._library.create(*a.shape, *_pointers(a.indptr, a.indices, a.data)).destroyed_by(
            self._library.destroy
        )

    def _parts(self, handle):
        self._library.parts(handle, found := (c_void_p * 3)())
        return found

    def spmv(self, a, x):
        return _returning(y := _empty(a.shape[0]), self._library.spmv, self._matrix(a), *_pointers(x, y))

    def spmm(self, a, x):
        y = _empty(a.shape[0], width := x.shape[1])
        return _returning(y, self._library.spmm, self._matrix(a), width, *_pointers(x, y))

    def spgemm(self, a, b):
        library, shape, operands = self._library, (a.shape[0], b.shape[1]), [*map(self._matrix, (a, b))]
        return lambda: Foreign(library.spgemm(*operands).destroyed_by(library.destroy), shape, self._parts)

    def sampled(self, s, u, v):
        result = _with_values(s, _empty(s.nnz))
        return _returning(result, self._library.sampled, self._matrix(s), u.shape[1], *_pointers(u, v, result.data))

    def layer(self, a, x, w, b):
        hidden, y = _empty(*x.shape), _empty(a.shape[0], len(b))
        return _returning(y, self._library.layer, self._matrix(a), len(b), *_pointers(x, w, b, hidden, y))

    def cg(self, a, x, r, p, rr):
        x, r, following, q = map(aligned, (x, r, p, p))
        step = partial(self._library.cg, self._matrix(a), *_pointers(x, r, p, following, q), c_float(rr))
        return lambda: (x, r, following, step())


class _Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


_GENERAL, _PLAIN, _ROW_MAJOR, _MANY_CALLS = _Description(20, 40, 50), 10, 101, 1_000_000
_ONE, _ZERO = c_float(1), c_float(0)


def _require_success(status):
    if status:
        raise RuntimeError(f"MKL has failed with the status {status}")


class Mkl:
    """Its inspector has seen each matrix before the timing. It has no sampled product."""

    def __init__(self, threads):
        os.environ["MKL_THREADING_LAYER"] = "GNU"  # torch's OpenMP: the idle threads of a second would take the cores
        if not (found := sorted(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))):
            raise MissingError("there is no libmkl_rt; pip install mkl")
        self._library = ctypes.CDLL(str(found[-1]))
        self._library.cblas_sdot.restype = c_float
        self._library.MKL_Set_Num_Threads(threads)

    def _matrix(self, a, hint=None, *settings):
        library, parts = self._library, _pointers(a.indptr, a.indptr[1:], a.indices, a.data)
        _require_success(library.mkl_sparse_s_create_csr(byref(handle := _Handle()), 0, *a.shape, *parts))
        if hint:
            _require_success(library[f"mkl_sparse_set_{hint}_hint"](handle, _PLAIN, _GENERAL, *settings, _MANY_CALLS))
            _require_success(library.mkl_sparse_optimize(handle))
        return handle.destroyed_by(library.mkl_sparse_destroy, parts)

    def _parts(self, handle):
        found = [*(c_int() for _ in range(3)), *(c_void_p() for _ in range(4))]
        _require_success(self._library.mkl_sparse_s_export_csr(handle, *map(byref, found)))
        return found[3], found[5], found[6]

    def spmv(self, a, x):
        source, target = _pointers(x, y := _empty(a.shape[0]))
        arguments = _PLAIN, _ONE, self._matrix(a, "mv"), _GENERAL, source, _ZERO, target
        return _returning(y, self._library.mkl_sparse_s_mv, *arguments)

    def spmm(self, a, x):
        source, target = _pointers(x, y := _empty(a.shape[0], width := x.shape[1]))
        matrix = self._matrix(a, "mm", _ROW_MAJOR, width)
        arguments = _PLAIN, _ONE, matrix, _GENERAL, _ROW_MAJOR, source, width, width, _ZERO, target, width
        return _returning(y, self._library.mkl_sparse_s_mm, *arguments)

    def spgemm(self, a, b):
        library, shape, operands = self._library, (a.shape[0], b.shape[1]), [*map(self._matrix, (a, b))]

        def call():
            _require_success(library.mkl_sparse_spmm(_PLAIN, *operands, byref(handle := _Handle())))
            return Foreign(handle.destroyed_by(library.mkl_sparse_destroy), shape, self._parts)

        return call

    def layer(self, a, x, w, b):
        multiply = self.spmm(a, hidden := _empty(*x.shape))
        x, w, b, hidden, y = map(to_torch, (x, w, b, hidden, multiply()))

        def call():
            torch.mm(x, w, out=hidden)  # which is MKL's too
            multiply()
            return y.add_(b).relu_()

        return call

    def cg(self, a, x, r, p, rr):
        library, count, rr, product = self._library, len(p), float(rr), c_float()
        vectors, matrix = [*map(aligned, (x, r, p))], self._matrix(a, "dotmv")
        x, r, following, p, q = _pointers(*vectors, p, _empty(count))

        def call():
            library.mkl_sparse_s_dotmv(_PLAIN, _ONE, matrix, _GENERAL, p, _ZERO, q, byref(product))
            alpha = rr / product.value
            library.cblas_saxpy(count, c_float(alpha), p, 1, x, 1)
            library.cblas_saxpy(count, c_float(-alpha), q, 1, r, 1)
            reached = library.cblas_sdot(count, r, 1, r, 1)
            library.cblas_saxpby(count, _ONE, r, 1, c_float(reached / rr), following, 1)
            return *vectors, reached

        return call


PEERS = {"SciPy": SciPy, "Eigen": Eigen, "torch": Torch, "MKL": Mkl}
