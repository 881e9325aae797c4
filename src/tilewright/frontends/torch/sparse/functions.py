"""The table of torch's functions that take or make a sparse tensor, by name. Any other is refused."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.sparse import algebra, formulas, storage
from tilewright.frontends.torch.sparse.algebra import MAKE_DENSE, as_coo, first_format
from tilewright.frontends.torch.sparse.stand_ins import (
    as_dense,
    as_sparse,
    converted,
    format_in,
    parts_in,
    record,
    sampled,
)
from tilewright.runtime.formats import NAMES, SCIPY_MATRIX
from tilewright.runtime.sparse import torch_layout

#: The stand-in's own answer is right.
_DESCRIPTIONS = """shape size dim ndim ndimension numel nelement len dtype device itemsize element_size is_cpu is_cuda
    is_meta is_nested is_quantized is_floating_point is_complex repr format hash"""
_CASTS = "to type_as float double half bfloat16 int long bool clone detach cpu positive pos conj"
#: Each gives zero for zero.
ZERO_PRESERVING = """abs absolute neg negative sign sgn signbit sqrt square ceil floor round trunc fix frac sin tan asin
    arcsin atan arctan sinh tanh asinh arcsinh atanh arctanh expm1 log1p erf erfinv deg2rad rad2deg isnan isinf isposinf
    isneginf nan_to_num relu relu6 leaky_relu gelu silu elu"""
_COMPRESSED = [name for name in NAMES if name != "coo"]
#: They need no sparse operand.
MAKERS = {torch.sparse_coo_tensor, torch.sparse_compressed_tensor, torch.Tensor.to_sparse, torch.Tensor.to_sparse_coo}
MAKERS |= {getattr(torch, f"sparse_{name}_tensor") for name in _COMPRESSED}
MAKERS |= {getattr(torch.Tensor, f"to_sparse_{name}") for name in _COMPRESSED}


def _times(a: Any, b: Any) -> torch.Tensor:
    """To SciPy's matrix classes, this is the product of matrices."""
    is_product = first_format(a, b).library == SCIPY_MATRIX and all(getattr(x, "ndim", 0) for x in (a, b))
    return algebra.product(a, b) if is_product else algebra.multiply(a, b)


def _linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    if not format_in(bias) and not (format_in(input) and format_in(weight)):
        return torch.nn.functional.linear(input, weight, bias)
    weight = _transpose(weight) if format_in(weight) else weight.t()
    return algebra.product(input, weight) if bias is None else algebra.added_product(bias, input, weight)


def _sparse_mm(a: Any, b: Any, reduce: str = "sum") -> torch.Tensor:
    if reduce == "sum":
        return algebra.product(a, b, torch.mm)
    if reduce not in ("mean", "amax", "max", "amin", "min") or format_in(b) or not b.is_floating_point():
        raise ValueError(f"reduce={reduce!r} must be sum; or for a dense matrix of floats, mean, amax or amin")
    return record(formulas.aggregated, (a, b, reduce), torch.mm(a, b).shape, b.dtype, None)


def diagonal(x: Any, offset: int = 0) -> torch.Tensor:
    if x.ndim != 2:
        raise UnsupportedError(f"a diagonal is supported for a sparse matrix, and not for {x.ndim} dimensions")
    shape = torch.diagonal(x, offset).shape
    return record(formulas.diagonal, (x, offset, shape[0]), shape, x.dtype, None)


def _sparse_sum(x: Any, dim: Any = None, *, dtype: Any = None) -> torch.Tensor:
    return algebra.reduction("sum", x, dim, dtype=dtype or (None if x.dtype is torch.bool else x.dtype))


def _sampled_addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    if format_in(mat1) or format_in(mat2):
        raise UnsupportedError("sampled_addmm needs two dense matrices")
    product = torch.mm(mat1, mat2) if alpha == 1 else torch.mm(mat1, mat2) * alpha
    return _mask(product + (input if beta == 1 else input * beta) if beta else product, input)


def _mask(x: Any, mask: Any) -> torch.Tensor:
    if not format_in(mask) or x.shape != mask.shape:
        raise ValueError(f"the mask must be sparse, and of the shape {list(x.shape)}")
    is_coo = first_format(mask).name == "coo" and not ((parts := parts_in(mask)) and parts.is_coalesced)
    return record(formulas.masked, (x, mask), x.shape, x.dtype, format_in(mask)) if is_coo else sampled(mask, x)


def _softmax(is_log: bool, input: Any, dim: int, dtype: Any = None) -> torch.Tensor:
    x = as_sparse(input.to(dtype), first_format(input)) if dtype else input
    if not x.is_floating_point() or not -x.ndim <= dim < x.ndim:
        raise ValueError(f"softmax needs floats, and one of their {x.ndim} dimensions")
    return record(formulas.softmax, (x, dim, is_log), x.shape, x.dtype, format_in(x))


def _transpose(x: Any, dim0: int = 0, dim1: int = -1) -> torch.Tensor:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return algebra.permute(x, order)


def _permute(x: Any, *order: Any, dims: Any = None) -> torch.Tensor:
    return algebra.permute(x, dims or (order if isinstance(order[0], int) else order[0]))


def _t(x: Any) -> torch.Tensor:
    if x.ndim > 2:
        raise ValueError(f"t() needs a matrix, not {x.ndim} dimensions")
    return _transpose(x)


def _resized(name: str, x: Any, dim: int) -> torch.Tensor:
    if (form := first_format(x)).dense_dims:
        raise UnsupportedError(f"{name} of a hybrid sparse tensor is not supported")
    result = getattr(x, name)(dim)
    return as_sparse(result, as_coo(form)) if result.ndim else as_dense(result)


def _dropout(x: Any, p: float = 0.5, training: bool = True, **_: Any) -> Any:
    if p and training:
        raise UnsupportedError("dropout of a sparse tensor is supported only in eval mode")
    return x


def _flipped(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b, **keywords: function(b, a, **keywords)


_subtract = partial(algebra.add, function=torch.sub)
_ROWS: dict[str, Callable[..., Any]] = {
    "matmul linalg_matmul": algebra.product,
    "rmatmul": _flipped(algebra.product),
    "mm spmm dsmm": partial(algebra.product, function=torch.mm),
    **{name: partial(algebra.product, function=getattr(torch, name)) for name in ("mv", "bmm", "dot")},
    "_sparse_mm": _sparse_mm,
    "smm": lambda a, b: converted(torch.mm(a, b), as_coo(first_format(a))),
    "hspmm": lambda a, b: converted(torch.mm(a, b), as_coo(first_format(a), dense_dims=1)),
    "addmm addmv _sparse_addmm": algebra.added_product,
    "linear": _linear,
    "sparse_sampled_addmm": _sampled_addmm,
    "sparse_mask": _mask,
    "count_nonzero": lambda x: algebra.reduction("sum", algebra.keeping_zero("ne", x, 0)),
    "einsum": algebra.einsum,
    "add": algebra.add,
    "radd": _flipped(algebra.add),
    "sub subtract": _subtract,
    "rsub": _flipped(_subtract),
    "mul": _times,
    "rmul": _flipped(_times),
    "multiply": algebra.multiply,
    "div divide true_divide truediv": algebra.divide,
    "rdiv rtruediv": _flipped(algebra.divide),
    "pow": algebra.power,
    **{
        name: partial(algebra.keeping_zero, name) for name in ("maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{name: partial(algebra.reduction, name) for name in ("sum", "mean", "amax", "amin", "any", "all")},
    "_sparse_sum": _sparse_sum,
    "_sparse_softmax": partial(_softmax, False),
    "_sparse_log_softmax": partial(_softmax, True),
    "t": _t,
    "T H": lambda x: algebra.permute(x, range(x.ndim)[::-1]),
    "mT mH": lambda x: _transpose(x, -2, -1),
    "transpose swapaxes swapdims": _transpose,
    "permute": _permute,
    **{name: partial(_resized, name) for name in ("unsqueeze", "squeeze")},
    "dropout": _dropout,
    "to_dense": lambda x, dtype=None, masked_grad=None: as_dense(x).to(dtype or x.dtype),
    "to_sparse to_sparse_coo": storage.to_sparse,
    **{f"to_sparse_{name}": partial(storage.to_unblocked, name) for name in ("csr", "csc")},
    **{f"to_sparse_{name}": partial(storage.reformatted, name) for name in ("bsr", "bsc")},
    "coalesce": storage.coalesce,
    "sparse_coo_tensor": storage.from_coordinates,
    "sparse_compressed_tensor": storage.from_compressed,
    **{f"sparse_{name}_tensor": partial(storage.from_compressed, layout=torch_layout(name)) for name in _COMPRESSED},
    **{name: partial(storage.part, name) for name in storage.PART_METHODS},
    "_nnz": lambda x: storage.known_parts("_nnz", x)[-1].shape[0],
    "is_coalesced": lambda x: parts.is_coalesced if (parts := parts_in(x)) else True,
    "layout": lambda x: torch_layout(first_format(x).name),
    "is_sparse": lambda x: first_format(x).name == "coo",
    "is_sparse_csr": lambda x: first_format(x).name == "csr",
    "sparse_dim": lambda x: x.ndim - first_format(x).dense_dims,
    "dense_dim": lambda x: first_format(x).dense_dims,
}
FUNCTIONS = {name: row for names, row in _ROWS.items() for name in names.split()}


def _name_of(function: Any) -> str:
    name: str = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return name.strip("_") if name.endswith("__") else name.partition(".")[0]


def refuse_gradients(name: str, operands: Sequence[Any]) -> None:
    if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in operands):
        raise UnsupportedError(f"a gradient cannot pass through {name} with a sparse tensor")


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], leaves: Sequence[Any]) -> Any:
    name, form = _name_of(function), format_in(args[0]) if args else None
    is_torchs = (getattr(function, "__module__", None) or "torch").startswith(("torch", "tilewright"))
    kwargs = {key: value for key, value in kwargs.items() if key != "out" or value is not None}
    if name in _DESCRIPTIONS.split() or (name in _CASTS.split() and args and not form):
        return function(*args, **kwargs)
    refuse_gradients(name, leaves)
    if name in ("add_", "sub_") and not form:
        return function(args[0], *(as_dense(x) if format_in(x) else x for x in args[1:]), **kwargs)
    if name.endswith("_") or name in ("setitem", "set") or kwargs.get("inplace") or "out" in kwargs:
        raise UnsupportedError(f"{name} writes in place, which is not supported with a sparse tensor")
    if is_torchs and name in FUNCTIONS:
        return FUNCTIONS[name](*args, **kwargs)
    if is_torchs and form and name in _CASTS.split():
        return as_sparse(function(*args, **kwargs), form)
    if is_torchs and form and name in ZERO_PRESERVING.split():
        return sampled(args[0], function(*args, **kwargs))
    hint = f"use torch.sparse.{name}, or " * name.endswith("softmax") + MAKE_DENSE
    raise UnsupportedError(f"{name} is not supported for a sparse tensor; {hint}")
