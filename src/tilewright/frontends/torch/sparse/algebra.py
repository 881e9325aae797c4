"""Arithmetic on sparse stand-ins: each result has the format and the type that torch or SciPy would give it."""

import operator
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.sparse import formulas
from tilewright.frontends.torch.sparse.stand_ins import as_dense, as_sparse, converted, format_in, record, sampled
from tilewright.runtime.arrays import dtype_name
from tilewright.runtime.formats import SCIPY_MATRIX, TORCH, Format

MAKE_DENSE = "make it dense first, with to_dense() or toarray()"
_MOST_ROWS = 1 << 24


def first_format(*operands: Any) -> Format:
    return next(filter(None, map(format_in, operands)))


def as_coo(form: Format, dense_dims: int = 0) -> Format:
    return replace(form, name="coo", block=(), dense_dims=dense_dims, bits=64 if form.library == TORCH else form.bits)


def promoted(*operands: Any) -> Sequence[Any]:
    """As NumPy promotes them, if the sparse ones are SciPy's."""
    if first_format(*operands).library == TORCH:
        return operands
    kinds = (np.dtype(dtype_name(x.dtype)) if isinstance(x, torch.Tensor) else x for x in operands)
    dtype = getattr(torch, np.result_type(*(1 if isinstance(x, torch.SymInt) else x for x in kinds)).name)
    return [_cast(x, dtype) if isinstance(x, torch.Tensor) else x for x in operands]


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x if x.dtype == dtype else as_sparse(x.to(dtype), form) if (form := format_in(x)) else x.to(dtype)


def refuse_matrix(form: Format, what: str) -> None:
    if form.library == SCIPY_MATRIX:
        hint = "use the sparse array classes, such as csr_array"
        raise UnsupportedError(f"{what} of a SciPy matrix is a numpy.matrix, whose * and sums differ; {hint}")


def _like(result: torch.Tensor, *operands: Any) -> torch.Tensor:
    """The result, in the format of the first sparse operand if it can have that."""
    first = next(filter(format_in, operands))
    form = first_format(first)
    is_tiled = all(size % block == 0 for size, block in zip(result.shape, form.block, strict=False))
    return as_sparse(result, form if first.ndim == result.ndim and is_tiled else as_coo(form))


def _merged(result: torch.Tensor, a: Any, as_csr: Sequence[str] = ("coo",)) -> torch.Tensor:
    """For an op that SciPy does by rows. It gives CSR for those formats, as we do unless there are very many rows."""
    form = first_format(a)
    if form.library != TORCH and form.name in as_csr and result.ndim == 2 and result.shape[0] <= _MOST_ROWS:
        return as_sparse(result, replace(form, name="csr", block=()))
    return _like(result, a)


def product(a: Any, b: Any, function: Callable[..., Any] = torch.matmul) -> torch.Tensor:
    a, b = promoted(a, b)
    result: torch.Tensor = function(a, b)
    if not (format_in(a) and format_in(b)):
        return result
    is_by_rows = first_format(a).library == TORCH and (first_format(a).name, first_format(b).name) == ("csc", "csr")
    return _merged(result, b if is_by_rows else a) if result.ndim else as_dense(result)


def add(a: Any, b: Any, function: Callable[..., Any] = torch.add, **keywords: Any) -> torch.Tensor:
    form = first_format(a, b)
    if numbers := [x for x in (a, b) if not isinstance(x, torch.Tensor)]:
        if not isinstance(numbers[0], int | float) or numbers[0]:
            raise UnsupportedError(f"a number cannot be added to a sparse tensor; {MAKE_DENSE}")
        return _like(function(a, b, **keywords), a, b)
    a, b = promoted(a, b)
    if not (format_in(a) and format_in(b)):
        refuse_matrix(form, "the sum with a dense array")
        return as_dense(function(a, b, **keywords))
    if a.shape != b.shape:
        raise ValueError(f"two sparse tensors must have one shape, not {list(a.shape)} and {list(b.shape)}")
    return _merged(function(a, b, **keywords), a)


def added_product(given: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    """With a ``beta`` of 0 the given tensor is not read."""
    terms = [product(a, b) if format_in(a) or format_in(b) else a @ b, given]
    terms = [
        x if k == 1 else multiply(x, k) if format_in(x) else x * k for x, k in zip(terms, (alpha, beta), strict=True)
    ]
    if not beta:
        return terms[0] if format_in(given) or not format_in(terms[0]) else as_dense(terms[0])
    return add(terms[1], terms[0]) if any(map(format_in, terms)) else terms[0] + terms[1]


def multiply(a: Any, b: Any) -> torch.Tensor:
    a, b = promoted(a, b)
    if format_in(a) and format_in(b):
        return _merged(a * b, a)
    is_scaled = any(not isinstance(x, torch.Tensor) or not x.ndim for x in (a, b))
    form = first_format(a, b)
    return _like(a * b, a, b) if is_scaled or form.library == TORCH else as_sparse(a * b, as_coo(form))


def divide(a: Any, b: Any, **keywords: Any) -> torch.Tensor:
    if format_in(b):
        raise UnsupportedError(f"a division by a sparse tensor divides by its zeros; {MAKE_DENSE}")
    if first_format(a).library == TORCH:
        return sampled(a, torch.div(a, b, **keywords))
    if not isinstance(b, torch.Tensor) or not b.ndim:
        return sampled(a, a.double() / b)
    return multiply(a, 1 / (b if b.is_floating_point() else b.double()))


def power(a: Any, exponent: Any) -> torch.Tensor:
    if not isinstance(exponent, int | float) or not exponent:
        raise UnsupportedError(f"a sparse tensor's exponent must be a number other than 0; {MAKE_DENSE}")
    return sampled(a, promoted(a, exponent)[0] ** exponent)


def keeping_zero(name: str, a: Any, b: Any) -> torch.Tensor:
    """A comparison, a maximum or a minimum. It must give zero where the sparse operands have no entry."""
    a, b = promoted(a, b)
    zeros = [0 if format_in(x) else x for x in (a, b)]
    on_numbers = getattr(operator, name, None) or {"maximum": max, "minimum": min}[name]
    if (
        not all(isinstance(x, int | float) for x in zeros)
        or on_numbers(*zeros)
        or zeros[1] != zeros[1]
        or not format_in(a)
    ):
        raise UnsupportedError(f"this {name} would not keep a sparse tensor's zeros; {MAKE_DENSE}")
    if format_in(b):
        result = getattr(torch, name)(a, b)
    else:
        result = sampled(a, getattr(torch, name)(a, b if hasattr(operator, name) else a.new_full((), b)))
    return _merged(result, a, as_csr=("coo", "bsr"))


def reduction(name: str, x: Any, dim: Any = None, keepdim: bool = False, **keywords: Any) -> torch.Tensor:
    """Eager's sums over some sparse dimensions are sparse. What it lacks is sparse if two dimensions are left."""
    form, dim, keepdim = first_format(x), keywords.pop("axis", dim), keywords.pop("keepdims", keepdim)
    listed = range(x.ndim) if dim is None or dim in ((), []) else [dim] if isinstance(dim, int) else dim
    result: torch.Tensor = getattr(torch, name)(x, list(listed), keepdim, **keywords)
    dims, outer = {each % x.ndim for each in listed}, x.ndim - form.dense_dims
    left = outer - len({each for each in dims if each < outer})
    is_sum = name == "sum" and form.library == TORCH and dim is not None
    if is_sum and keepdim and form.name != "coo" and not form.block and not form.dense_dims:
        return converted(result, replace(form, name="csr"))
    if is_sum and keepdim:
        return converted(result, as_coo(form, form.dense_dims))
    is_sparse = left >= (1 if is_sum else 2) and (form.library == TORCH or name not in ("sum", "mean"))
    if is_sparse:
        return converted(result, as_coo(form, 0 if keepdim else result.ndim - left))
    return result if x.ndim - len(dims) < 2 else as_dense(result)


def permute(x: Any, order: Sequence[int]) -> torch.Tensor:
    result, form = x.permute(*order), first_format(x)
    order, outer = [dim % x.ndim for dim in order], x.ndim - form.dense_dims
    if any(dim >= outer for dim in order[:outer]):
        raise UnsupportedError("a sparse dimension cannot change places with a dense one")
    if not order[0]:
        return as_sparse(result, form)
    is_kept = form.block and form.library != TORCH  # SciPy has no BSC
    return as_sparse(result, replace(form.transposed, name=form.name) if is_kept else form.transposed)


def _terms(equation: str, operands: Sequence[Any]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters in the place of an ellipsis."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    spare, terms = "".join(sorted(set(string.ascii_letters) - set(equation))), given.split(",")
    counts = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    dots = spare[: max(counts)]
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, counts, strict=True)]
    wanted = wanted.replace("...", dots)
    if [len(term) for term in terms] != [x.ndim for x in operands] or not set(wanted) <= set("".join(terms)):
        raise ValueError(f"the equation {equation} does not fit its operands")
    if any(len(set(term)) < len(term) for term in (*terms, wanted)):
        raise UnsupportedError("an einsum with a sparse operand cannot repeat a label within a term")
    return terms, wanted


def einsum(equation: Any, *operands: Any) -> torch.Tensor:
    """The dense operands that share no label with a sparse one are contracted afterwards, as matrix products."""
    if not isinstance(equation, str):
        raise UnsupportedError("an einsum with a sparse operand needs its equation as text")
    operands = tuple(promoted(*(operands[0] if isinstance(operands[0], list | tuple) else operands)))
    if len({x.dtype for x in operands}) > 1:
        raise RuntimeError("einsum needs operands of one type")
    terms, wanted = _terms(equation, operands)
    pairs, sizes = list(zip(terms, operands, strict=True)), dict[str, Any]()
    for label, size in (each for term, x in pairs for each in zip(term, x.shape, strict=True)):
        sizes[label] = torch.broadcast_shapes((size,), (sizes.get(label, 1),))[0]
    patterns = [set(term) for term, x in pairs if format_in(x)]
    inside = set[str]().union(*patterns)
    is_sparse = len(wanted) > 1 and (set(wanted) <= inside or any(len(x) > 1 and x <= set(wanted) for x in patterns))
    first = [(term, x) for term, x in pairs if is_sparse or inside & set(term)]
    first.sort(key=lambda pair: not format_in(pair[1]))
    later = [(term, x) for term, x in pairs if not is_sparse and not inside & set(term)]
    met, needed = "".join(term for term, _ in first), wanted + "".join(term for term, _ in later)
    kept = "".join(label for label in dict.fromkeys(needed) if label in met)
    given = [x for _, x in first], [term for term, _ in first], kept
    result = record(formulas.contracted, given, [sizes[label] for label in kept], operands[0].dtype, None)
    if is_sparse:
        return converted(result, first_format(_like(result, *operands)))
    result = as_dense(result)
    rest = ",".join([kept, *(term for term, _ in later)])
    return torch.einsum(f"{rest}->{wanted}", result, *(x for _, x in later)) if later else result
