"""One view of the tensors of NumPy, torch and JAX. Torch and JAX are used only if the caller has loaded them."""

import ctypes
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import BF16, Shape, strides_of

Array: TypeAlias = NDArray[Any]
#: The order of a tensor's dimensions in memory, unless that is row-major; and its strides, if it has gaps or repeats.
Layout: TypeAlias = tuple[Shape, Shape]
_DLPACK_CUDA = 2
_pointer_at = ctypes.c_size_t.from_address
_HARMLESS = {"__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slots__", "__firstlineno__"}
_HARMLESS |= {"__static_attributes__", "__new__", "__init__", "__repr__", "__str__", "__deepcopy__", "__reduce_ex__"}
_HARMLESS |= {"__annotate_func__", "__annotations_cache__"}


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_gpu(value: Any) -> bool:
    return is_torch(value) and bool(value.is_cuda)


def _is_foreign_to_gpu(value: Any) -> bool:
    """Whether it is another library's tensor on a GPU, which torch can take by DLPack."""
    torch = sys.modules.get("torch")
    is_foreign = (
        torch and hasattr(type(value), "__dlpack_device__") and not isinstance(value, np.ndarray | torch.Tensor)
    )
    return bool(torch and is_foreign and torch.cuda.is_available() and value.__dlpack_device__()[0] == _DLPACK_CUDA)


def _is_jax(value: object) -> bool:
    """Not a tracer, which has no values."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


@cache
def is_ordinary(kind: Any) -> bool:
    """Whether a class of torch tensors leaves every op as it is. A subclass may only add to what a tensor has."""
    torch = sys.modules["torch"]
    added = {name for each in kind.__mro__ if each not in torch.nn.Parameter.__mro__ for name in vars(each)}
    return not any(hasattr(torch.Tensor, name) for name in added - _HARMLESS)


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_torch(value) or _is_jax(value) or _is_foreign_to_gpu(value)


def plain_tensor(tensor: Any) -> Any:
    """A typed key of JAX's becomes the integers that its lowered functions take, and a tensor on a GPU torch's."""
    if _is_jax(tensor) and (jax := sys.modules["jax"]).dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key):
        tensor = jax.random.key_data(tensor)
    return sys.modules["torch"].from_dlpack(tensor) if _is_foreign_to_gpu(tensor) else tensor


def real_pairs(tensor: Any) -> Any:
    """A complex torch tensor as a program holds such a weight: with a last dimension for the two parts."""
    if is_torch(tensor) and tensor.is_complex():
        return sys.modules["torch"].view_as_real(tensor.detach().resolve_conj())
    return tensor


@cache
def dtype_name(dtype: Any) -> str:
    """An element type of NumPy's or torch's, under the name that both use."""
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def type_name(tensor: Any) -> str:
    return dtype_name(tensor.dtype)


def as_numpy(tensor: Any) -> Array:
    """The tensor's own memory as an array, whatever its strides. One on a GPU is copied to the host."""
    if is_on_gpu(tensor):
        tensor = tensor.detach().cpu()
    return memory_of(tensor.detach().clone() if is_lazy(tensor) else tensor)


def view_of(tensor: Any) -> Array:
    """As `as_numpy`; but for a tensor on a GPU, only where it lies."""
    return memory_of(tensor) if is_on_gpu(tensor) else as_numpy(tensor)


def is_lazy(tensor: Any) -> bool:
    """Whether its values are not those in its memory."""
    return is_torch(tensor) and bool(tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def memory_of(tensor: Any) -> Array:
    """The tensor's memory as an array, never a copy. If `is_lazy`, that does not hold its values.

    For a tensor on a GPU it has the addresses, to compare with others, and must never be read.
    """
    if not is_torch(tensor):
        return np.asarray(tensor)
    dtype = np.dtype(type_name(tensor))
    if not tensor.numel() or tensor._is_zerotensor():
        return np.empty(0 if tensor.numel() else tensor.shape, dtype)
    strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
    return viewed(tensor.untyped_storage(), tensor.data_ptr(), tuple(tensor.shape), dtype, strides)


def viewed(storage: Any, start: int, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None) -> Array:
    """Memory of a torch storage. ``Tensor.numpy`` would leave that unable to be resized, for good."""
    interface = {"data": (start, False), "shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage)).view(dtype)


def layout_of(tensor: Any) -> Layout:
    """NumPy's layouts that torch lacks count as row-major, as their copies would be."""
    if is_torch(tensor):
        strides, is_plain = tuple(tensor.stride()), tensor.is_contiguous()
    else:
        array = np.asarray(tensor)
        strides = tuple(step // array.itemsize for step in array.strides)
        is_plain = array.flags.c_contiguous or any(step < 0 or step % array.itemsize for step in array.strides)
    if is_plain:
        return (), ()
    order = tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))
    steps = zip(order, strides_of(tuple(tensor.shape[dim] for dim in order)), strict=True)
    return order, () if all(tensor.shape[dim] == 1 or strides[dim] == step for dim, step in steps) else strides


def as_torch(array: Array) -> Any:
    """The array's own memory as a tensor."""
    torch = sys.modules["torch"]
    if array.dtype == BF16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def owned_by_torch(array: Array) -> Any:
    """A tensor that can be resized, as eager's results can. It is a copy, unless the array is a whole torch storage."""
    if is_torch(array):
        return array
    torch, owner = sys.modules["torch"], array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    dtype = getattr(torch, type_name(array))
    storage = getattr(owner, "result", None)
    if storage is not None and array.flags.c_contiguous and storage.nbytes() == array.nbytes:
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, array.shape)
    tensor = torch.empty(array.shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), address_of(values := dense(array)), values.nbytes)
    return tensor


def dense_in_place(tensor: Any) -> bool:
    """Whether native code can read it where it lies: row-major, aligned and in native byte order."""
    array = memory_of(tensor)
    return not is_lazy(tensor) and array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def dense(array: Array) -> Array:
    """The array as native code reads it. Copied only if need be."""
    return array if dense_in_place(array) else np.array(array, array.dtype.newbyteorder("="), order="C")


def difference(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest difference in any result, over that result's largest value. NaNs and infinities must match."""
    if [tuple(each.shape) for each in actual] != [tuple(each.shape) for each in expected]:
        return float("inf")
    worst = 0.0
    for pair in zip(actual, expected, strict=True):
        ours, theirs = (as_numpy(each).astype(np.float64) for each in pair)
        finite = np.isfinite(theirs)
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True) or not np.isfinite(ours[finite]).all():
            return float("inf")
        largest = np.abs(theirs[finite]).max(initial=0)
        worst = max(worst, float(np.abs(ours[finite] - theirs[finite]).max(initial=0) / (largest or 1)))
    return worst


def address_of(array: Array) -> int:
    """That of its first element. It is the first field of NumPy's ``PyArrayObject``, which is part of its ABI."""
    return _pointer_at(id(array) + object.__basicsize__).value


def bounds(array: Array) -> tuple[int, int]:
    """The first address of its memory, and the one after the last."""
    start = address_of(array)
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return start + sum(min(each, 0) for each in reaches), start + sum(max(each, 0) for each in reaches) + array.itemsize


def overlapping(arrays: Mapping[int, Array]) -> Iterator[tuple[int, int]]:
    """The pairs of keys whose arrays share memory. Only those whose ranges of addresses meet are compared."""
    reaching: list[tuple[int, int]] = []
    for (start, end), key in sorted((bounds(array), key) for key, array in arrays.items() if array.size):
        reaching = [each for each in reaching if each[0] > start]
        yield from ((other, key) for _, other in reaching if np.shares_memory(arrays[other], arrays[key]))
        reaching.append((end, key))
