"""What a model sees in the place of a SciPy array that is traced."""

import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.overrides import handle_torch_function

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.sparse import algebra, storage
from tilewright.frontends.torch.sparse.algebra import first_format, refuse_matrix
from tilewright.frontends.torch.sparse.functions import FUNCTIONS, ZERO_PRESERVING, diagonal
from tilewright.frontends.torch.sparse.stand_ins import as_dense, as_sparse, converted, format_in, merged, sampled
from tilewright.runtime.arrays import dtype_name
from tilewright.runtime.formats import SCIPY_MATRIX, TORCH
from tilewright.runtime.sparse import is_scipy


def _torch_type(dtype: Any) -> Any:
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else getattr(torch, np.dtype(dtype).name)


def _astype(x: Any, dtype: Any, casting: str = "unsafe", copy: bool = True) -> torch.Tensor:
    return as_sparse(x.to(_torch_type(dtype)), first_format(x))


def _reduced(name: str, x: Any, axis: Any = None, dtype: Any = None, **keywords: Any) -> torch.Tensor:
    form, axis = first_format(x), keywords.pop("dim", axis)
    if keywords.keys() - {"keepdim"}:
        raise UnsupportedError(f"{', '.join(keywords)} is not supported in a reduction of a SciPy array")
    if name in ("amax", "amin"):
        result = getattr(x, name)(() if axis is None else axis, axis is not None and form.library == SCIPY_MATRIX)
        return converted(result, algebra.as_coo(form)) if result.ndim else result
    if axis is not None:
        refuse_matrix(form, f"the {name} along an axis")
    dtype = _torch_type(dtype) or (torch.float64 if name == "mean" and not x.is_floating_point() else None)
    if dtype and x.is_floating_point() and not dtype.is_floating_point and axis is not None:  # SciPy casts the sums
        return algebra.reduction(name, x, axis, **keywords).to(dtype)
    is_unsigned = dtype is None and np.dtype(dtype_name(x.dtype)).kind == "u"
    result = algebra.reduction(name, merged(x) if (name, axis) == ("sum", None) else x, axis, dtype=dtype, **keywords)
    return result.to(torch.uint64) if is_unsigned else result


def _transpose(x: Any, axes: Any = None, copy: Any = False) -> Any:
    if isinstance(axes, int):  # as torch has it
        return FUNCTIONS["transpose"](x, axes, copy)
    return algebra.permute(x, axes or range(x.ndim)[::-1])


def _power(x: Any, n: Any, dtype: Any = None) -> torch.Tensor:
    return algebra.power(_astype(x, dtype) if dtype else x, n)


def _raised(x: Any, n: Any) -> torch.Tensor:
    if first_format(x).library != SCIPY_MATRIX:
        return algebra.power(x, n)
    if not isinstance(n, int) or n < 1:
        raise UnsupportedError("a SciPy matrix may be raised only to a positive whole number")
    return reduce(algebra.product, [x] * (n - 1), as_sparse(x, first_format(x)))


def _dot(x: Any, other: Any) -> torch.Tensor:
    if getattr(other, "ndim", 0) > 2 or x.ndim > 2:
        raise UnsupportedError("dot is supported for vectors and matrices; use @ or torch.einsum")
    return algebra.product(x, other) if getattr(other, "ndim", 0) else algebra.multiply(x, other)


def _todense(x: Any) -> torch.Tensor:
    refuse_matrix(first_format(x), "todense()")
    return as_dense(x)


def _in_format(name: str, x: Any, copy: bool = False) -> torch.Tensor:
    if name not in ("csr", "csc", "coo", first_format(x).name):
        raise UnsupportedError(f"a traced SciPy array cannot be given the format {name}")
    return storage.reformatted(name, x)


def _mapped(name: str, x: Any) -> torch.Tensor:
    """NumPy takes integers to floats of its own choice."""
    is_exact = name in ("abs", "neg", "sign", "ceil", "floor", "trunc") or x.is_floating_point()
    dtype = x.dtype if is_exact else _torch_type(np.promote_types(dtype_name(x.dtype), np.float32))
    return sampled(x, getattr(torch, name)(merged(x).to(dtype)))


_OPERATORS = "matmul rmatmul mul rmul add radd sub rsub truediv rtruediv eq ne lt le gt ge"
METHODS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": FUNCTIONS[name] for name in _OPERATORS.split()},
    **{name: FUNCTIONS[name] for name in ("multiply", "maximum", "minimum")},
    **{name: partial(_mapped, name) for name in ZERO_PRESERVING.split() if hasattr(np, name)},
    "__abs__": partial(_mapped, "abs"),
    "__neg__": partial(_mapped, "neg"),
    "rint": partial(_mapped, "round"),
    "__pow__": _raised,
    "power": _power,
    "dot": _dot,
    **{name: partial(_reduced, name) for name in ("sum", "mean")},
    **{name: partial(_reduced, f"a{name}") for name in ("max", "min")},
    "diagonal": lambda x, k=0: diagonal(x, k),
    "trace": lambda x, offset=0: diagonal(x, offset).sum(),
    "count_nonzero": FUNCTIONS["count_nonzero"],
    "transpose": _transpose,
    "astype": _astype,
    **dict.fromkeys(("copy", "conj", "conjugate"), lambda x, copy=True: as_sparse(x, first_format(x))),
    "toarray": as_dense,
    "todense": _todense,
    **{f"to{name}": partial(_in_format, name) for name in ("csr", "csc", "coo")},
    "tobsr": lambda x, blocksize=None, copy=False: storage.reformatted("bsr", x, blocksize),
    "asformat": lambda x, format, copy=False: _in_format(format or first_format(x).name, x),
}


def storable(x: Any) -> Any:
    """An array of diagonals becomes a constant in CSR."""
    return x.tocsr() if is_scipy(x) and x.format == "dia" else x


def call_method(name: str, array: Any, *args: Any, **kwargs: Any) -> Any:
    """The trace intercepts this as it does torch's own functions. NumPy's operands become constants."""
    given = [torch.as_tensor(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else storable(x) for x in args]
    if any(isinstance(x, np.matrix) for x in args):
        raise UnsupportedError("a numpy.matrix is not supported as an operand; use numpy.asarray")
    if name in ("__pow__", "power"):
        given = [x.item() if isinstance(x, np.generic) else x for x in args]
    return handle_torch_function(call_method, (), name, array, *given, **kwargs)


class TracedArray:
    """To ``isinstance`` it is of SciPy's own class. It has torch's methods too."""

    __slots__ = ("stand_in",)
    stand_in: torch.Tensor
    __array_ufunc__ = None  # NumPy's operators then leave the work to it

    def __init__(self, stand_in: torch.Tensor) -> None:
        object.__setattr__(self, "stand_in", stand_in)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        kind = "matrix" if first_format(self.stand_in).library == SCIPY_MATRIX else "array"
        return getattr(sys.modules["scipy.sparse"], f"{self.format}_{kind}")

    @property
    def format(self) -> str:
        return first_format(self.stand_in).name

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stand_in.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(dtype_name(self.stand_in.dtype))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not (
            hasattr(self.__class__, name) or hasattr(torch.Tensor, name) or name in _PARTS
        ):
            raise AttributeError(f"a SciPy array has no attribute {name}")
        if name in _PARTS or not hasattr(torch.Tensor, name):
            raise UnsupportedError(f"{name} is not supported for a SciPy array that is traced")
        return getattr(self.stand_in, name)

    def __torch_function__(self, *_: Any, **__: Any) -> Any:
        """Torch's functions take it for having this. The trace's own mode comes first."""
        raise UnsupportedError("a SciPy array has been kept from a trace that has ended")


def _refuse(what: str) -> Callable[..., None]:
    def method(*_: Any, **__: Any) -> None:
        raise UnsupportedError(f"{what} a SciPy array that is traced is not supported")

    return method


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: call_method(name, self, *args, **kwargs)


_PARTS = ("data", "indices", "indptr", "coords", "row", "col", "size", "nnz")
_REFUSED = {
    **dict.fromkeys(("__setattr__", "__setitem__", "__imul__", "__itruediv__"), "writing to"),
    **dict.fromkeys(("__getitem__", "__iter__"), "indexing"),
    **dict.fromkeys(("__array__", "__bool__"), "reading the values of"),
}
for _name, _function in {x: _method(x) for x in METHODS}.items() | {x: _refuse(y) for x, y in _REFUSED.items()}.items():
    setattr(TracedArray, _name, _function)


def as_model_sees(x: Any) -> Any:
    return TracedArray(x) if (form := format_in(x)) and form.library != TORCH else x
