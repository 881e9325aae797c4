"""Torch's sparse tensors and SciPy's sparse arrays, taken apart and put together. Neither library is needed."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.dtypes import Shape
from tilewright.errors import CallError, UnsupportedError, needing
from tilewright.runtime.arrays import Array, as_numpy, as_torch, is_ordinary, is_torch, owned_by_torch, type_name
from tilewright.runtime.formats import NAMES, SCIPY, SCIPY_MATRIX, TORCH, Format
from tilewright.runtime.reformat import reformat

#: An argument's parts are padded to so many entries, since code for any size may assume that it is not 0 or 1.
FEWEST_ENTRIES = 2
_LEAST_USED = 4  # a result that fills less than one part in so many of its buffer is copied out


def is_scipy(value: object) -> bool:
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and bool(issparse(value))


def is_sparse(value: Any) -> bool:
    return value.layout in _torch_names() if is_torch(value) else is_scipy(value)


@lru_cache(1)
def _torch_names() -> dict[Any, str]:
    return {torch_layout(name): name for name in NAMES}


def torch_layout(name: str) -> Any:
    return getattr(sys.modules["torch"], f"sparse_{name}")


def format_of(value: Any) -> Format:
    """SciPy's other formats count as CSR."""
    if is_torch(value):
        name, dense_dims = _torch_names()[value.layout], value.dense_dim()
        if not is_ordinary(value.__class__):
            raise UnsupportedError(f"a {type(value).__name__} is a kind of tensor that changes ops")
        if value.ndim != value.sparse_dim() + dense_dims:
            raise UnsupportedError(f"a batch of {name.upper()} matrices is not supported; use to_sparse_coo()")
        if not value.sparse_dim():
            raise UnsupportedError("a sparse tensor with no sparse dimension is not supported; use to_dense()")
        library = TORCH
    else:
        value = value if value.format in NAMES else value.tocsr()
        library = SCIPY_MATRIX if isinstance(value, sys.modules["scipy.sparse"].spmatrix) else SCIPY
        name, dense_dims = value.format, 0
    *_, coordinates, values = reader(library, name)(value)
    block = tuple(values.shape[1:3]) if name in ("bsr", "bsc") else ()
    return Format(name, 64 if coordinates.itemsize > 4 else 32, block, dense_dims, library)


@lru_cache(256)
def _root_positions(count: int) -> Array:
    """Nothing writes them."""
    return np.array([0, count], np.int64)


@lru_cache(256)
def _narrow_root_positions(count: int) -> Array:
    return _root_positions(count).astype(np.int32 if count < 1 << 31 else np.int64)


def _scipy_coo(x: Any) -> list[Any]:
    coordinates = x.coords
    positions = _root_positions if coordinates[-1].itemsize > 4 else _narrow_root_positions
    return [positions(len(x.data)), *coordinates, x.data]


def _torch_coo(x: Any) -> list[Any]:
    """Its values need a gradient if it does, so that the results say that they have none to give."""
    values = x._values().detach().requires_grad_() if x.requires_grad else x._values()
    return [sys.modules["torch"].from_numpy(_root_positions(x._nnz())), *x._indices().unbind(), values]


def reader(library: str, name: str) -> Callable[[Any], list[Any]]:
    """What gives the parts of such a tensor, where they lie."""
    if name == "coo":
        return _torch_coo if library == TORCH else _scipy_coo
    if library != TORCH:
        return lambda x: [x.indptr, x.indices, x.data]
    if name in ("csr", "bsr"):
        return lambda x: [x.crow_indices(), x.col_indices(), x.values()]
    return lambda x: [x.ccol_indices(), x.row_indices(), x.values()]


def padded(part: Any, entries: int) -> Any:
    array = as_numpy(part)
    array = np.concatenate([array, np.zeros((entries - len(array), *array.shape[1:]), array.dtype)])
    return as_torch(array) if is_torch(part) else array


def split(value: Any, wanted: Format, name: str) -> list[Any]:
    """Its parts in that format, as tensors of its own library. They are converted only if need be."""
    value = value if is_torch(value) or value.format in NAMES else value.tocsr()
    source = format_of(value)
    parts = given = reader(source.library, source.name)(value)
    if source.name == "coo" and len(parts) - 2 != value.ndim - source.dense_dims:
        raise CallError(f"{name} has coordinates for {len(parts) - 2} of its {value.ndim} dimensions")
    if len({len(x) for x in parts[1:]}) > 1:
        raise CallError(f"{name} has {len(parts[1]):,} coordinates for {len(parts[-1]):,} values")
    if len(parts[-1]) < FEWEST_ENTRIES and len(parts[0]) and parts[0][-1] > len(parts[-1]):  # padding would hide it
        raise CallError(f"{name} has positions beyond its {len(parts[-1])} entries")
    is_alike = (source.name, source.block, source.dense_dims) == (wanted.name, wanted.block, wanted.dense_dims)
    if not is_alike or any(type_name(x) != f"int{wanted.bits}" for x in parts[:-1]):
        parts = reformat(list(map(as_numpy, parts)), source, wanted, tuple(value.shape), name)
        parts = list(map(as_torch, parts)) if is_torch(value) else parts
    if len(parts[-1]) < FEWEST_ENTRIES:
        parts = [parts[0], *(padded(x, FEWEST_ENTRIES) for x in parts[1:])]
    if is_torch(value) and parts is not given:
        parts[-1].requires_grad_(value.requires_grad)
    return parts


def match(structure: list[Any], value: Any, path: str) -> list[Any]:
    wanted, shape = Format.from_structure(structure)
    if not is_sparse(value):
        raise CallError(f"{path} must be sparse, as it was compiled, not a dense {type(value).__name__}")
    if tuple(value.shape) != shape:
        raise CallError(f"{path} must have the shape {list(shape)}, as it was compiled, not {list(value.shape)}")
    try:
        return split(value, wanted, path)
    except UnsupportedError as reason:
        raise CallError(f"{path} cannot be passed: {reason}") from None


def _trimmed(part: Any, count: int) -> Any:
    if count == (room := part.shape[0]):
        return part
    if count * _LEAST_USED >= room:
        return part[:count]
    return part[:count].clone() if is_torch(part) else part[:count].copy()


class Joiner:
    """Makes the library's own object of parts, which may have room for more entries than they hold."""

    def __init__(self, form: Format, shape: Shape) -> None:
        self._form, self._shape, self._entry = form, shape, form.entry_shape(shape)
        #: The class of SciPy's first result, and its attributes but for the arrays.
        self._like: tuple[type, dict[str, Any]] | None = None

    def _as_torch(self, parts: Sequence[Any]) -> Any:
        torch, form, (positions, *coordinates, values) = sys.modules["torch"], self._form, map(owned_by_torch, parts)
        if form.name == "coo":
            how = {"is_coalesced": form.is_canonical or None, "check_invariants": False}
            return torch.sparse_coo_tensor(torch.stack(coordinates).long(), values, self._shape, **how)
        how = {"layout": torch_layout(form.name), "check_invariants": False}
        return torch.sparse_compressed_tensor(positions, *coordinates, values, self._shape, **how)

    def _as_scipy(self, parts: Sequence[Any]) -> Any:
        """SciPy's constructor takes as long as a small product does, so only the first result goes through it."""
        form, parts = self._form, [x if type(x) is np.ndarray else as_numpy(x) for x in parts]
        if form.dense_dims or form.name == "bsc":  # SciPy has neither
            coo = Format("coo", library=form.library)
            return Joiner(coo, self._shape)._as_scipy(reformat(parts, form, coo, self._shape, "it"))
        positions, *coordinates, values = parts
        indices = {"coords": tuple(coordinates)} if form.name == "coo" else {"indices": parts[1], "indptr": positions}
        if like := self._like:
            made: Any = object.__new__(like[0])
            vars(made).update(like[1], data=values, **indices)
            return made
        with needing("sparse", "a sparse result"):
            import scipy.sparse
        if values.dtype.itemsize == 2 and values.dtype.kind not in "iu":
            raise UnsupportedError(f"SciPy cannot hold a sparse result of {values.dtype}; pass torch tensors")
        kind = getattr(scipy.sparse, f"{form.name}_{'matrix' if form.library == SCIPY_MATRIX else 'array'}")
        made = kind((values, *indices.values()), shape=self._shape)
        if vars(made).keys() >= (arrays := {"data", *indices}):
            self._like = kind, {name: value for name, value in vars(made).items() if name not in arrays}
        return made

    def __call__(self, parts: Sequence[Any]) -> Any:
        positions, *coordinates, values = parts
        count, library = int(positions[-1]), self._form.library
        values = values.reshape(coordinates[0].shape[0], *self._entry) if self._entry else values
        gives_torch = "torch" in sys.modules and library == TORCH if library else is_torch(values)
        parts = [positions, *[_trimmed(x, count) for x in (*coordinates, values)]]
        return self._as_torch(parts) if gives_torch else self._as_scipy(parts)


def join(structure: list[Any], parts: Sequence[Any]) -> Any:
    return Joiner(*Format.from_structure(structure))(parts)
