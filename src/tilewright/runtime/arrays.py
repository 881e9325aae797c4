"""One view of the tensors of NumPy, torch and JAX. Torch and JAX are used only if the caller has loaded them."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.dtypes import BF16

Array: TypeAlias = NDArray[Any]


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_jax(value: object) -> bool:
    """Not a tracer, which has no values."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_torch(value) or _is_jax(value)


def key_data(tensor: Any) -> Any:
    """A typed key of JAX's as the integers that its lowered functions take. Any other tensor stays as it is."""
    if _is_jax(tensor) and (jax := sys.modules["jax"]).dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(tensor)
    return tensor


def real_pairs(tensor: Any) -> Any:
    """A complex torch tensor as a program holds such a weight: with a last dimension for the two parts."""
    if is_torch(tensor) and tensor.is_complex():
        return sys.modules["torch"].view_as_real(tensor.detach().resolve_conj())
    return tensor


def type_name(tensor: Any) -> str:
    """The element type under the name that both libraries use."""
    return str(tensor.dtype).removeprefix("torch.") if is_torch(tensor) else str(tensor.dtype.name)


def as_numpy(tensor: Any) -> Array:
    """The tensor's own memory as an array, whatever its strides."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    torch = sys.modules["torch"]
    tensor = tensor.detach().resolve_neg()
    array: Array = (
        tensor.view(torch.int16).numpy().view(BF16.numpy) if tensor.dtype is torch.bfloat16 else tensor.numpy()
    )
    return array


def as_torch(array: Array) -> Any:
    """The array's own memory as a tensor."""
    torch = sys.modules["torch"]
    if array.dtype == BF16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dense(array: Array) -> Array:
    """The array as native code reads it: row-major, aligned and in native byte order. Copied only if need be."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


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


def bounds(array: Array) -> tuple[int, int]:
    """The first address of its memory, and the one after the last."""
    start = array.__array_interface__["data"][0]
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
