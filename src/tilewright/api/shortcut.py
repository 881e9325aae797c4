"""A call that is just like one which has succeeded needs none of that one's checks and conversions again."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any

import numpy as np

from tilewright.dtypes import Spec, strides_of
from tilewright.runtime import sparse, structure
from tilewright.runtime.arrays import address_of, dense_in_place, dtype_name, is_ordinary, is_torch
from tilewright.runtime.executable import Launcher
from tilewright.runtime.formats import TORCH, Format
from tilewright.runtime.signature import Signature
from tilewright.runtime.structure import Structure

#: What a shortcut gives for a call that must go the whole way, which also explains any failure.
MISSED = object()
Shortcut = Callable[[Sequence[Any]], Any]
_RECYCLED_BYTES = 1 << 20  # the allocator keeps smaller blocks by itself
_KIND = attrgetter("__class__", "shape", "strides", "dtype", "flags.aligned")


def _rebuilder(form: Structure) -> Callable[[list[Any]], Any]:
    if form[0] == "tensor":
        return list.pop
    if form[0] == "sparse":
        return sparse.Joiner(*Format.from_structure(form))
    if form[0] == "tuple" and all(child[0] == "tensor" for child in form[3]):
        return tuple
    return lambda tensors: structure.rebuild(form, iter(tensors))


def _for_torch(launcher: Launcher, form: Structure, examples: Sequence[Any]) -> Shortcut:
    """Dynamo's guards compare each tensor's class, type, layout and dispatch keys, and torch's modes too."""
    torch = sys.modules["torch"]
    guards, address, storage = torch._C._dynamo.guards, torch.Tensor.data_ptr, torch.Tensor.untyped_storage
    check = guards.TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    forward_ad, size = torch.autograd.forward_ad, torch.UntypedStorage.nbytes
    needs_gradient = torch.is_grad_enabled if any(x.requires_grad for x in examples) else bool

    def maker(number: int, spec: Spec) -> Callable[[], Any]:
        layout, dtype = (spec.shape, strides_of(spec.shape)), getattr(torch, dtype_name(spec.dtype.numpy))
        if spec.bytes < _RECYCLED_BYTES:
            return partial(guards._empty_strided_cpu, *layout, dtype)
        take = partial(launcher.workspace.storages[number].take, spec.bytes)
        return lambda: guards._empty_strided_cpu((0,), (1,), dtype).set_(take(), 0, *layout)

    makers, launch, rebuild = list(starmap(maker, enumerate(launcher.results))), launcher.launch, _rebuilder(form)

    def call(tensors: Sequence[Any]) -> Any:
        if not check(*tensors) or forward_ad._current_level >= 0 or needs_gradient():
            return MISSED
        results = [make() for make in makers]
        has_values = all(map(size, map(storage, tensors)))
        return rebuild(results) if has_values and launch(map(address, tensors), map(address, results)) else MISSED

    return call


def _for_numpy(launcher: Launcher, form: Structure, examples: Sequence[Any]) -> Shortcut:
    def maker(number: int, spec: Spec) -> Callable[[], Any]:
        if spec.bytes < _RECYCLED_BYTES:
            return partial(np.empty, spec.shape, spec.dtype.numpy)
        return lambda: spec.view(launcher.workspace.result(number, spec.bytes))

    makers = list(starmap(maker, enumerate(launcher.results)))
    kinds, classes, launch, rebuild = [*map(_KIND, examples)], [*map(type, examples)], launcher.launch, _rebuilder(form)

    def call(arrays: Sequence[Any]) -> Any:
        if list(map(type, arrays)) != classes or list(map(_KIND, arrays)) != kinds:
            return MISSED
        results = [make() for make in makers]
        return rebuild(results) if launch(map(address_of, arrays), map(address_of, results)) else MISSED

    return call


def _reader(form: Structure) -> Callable[[Any], list[Any] | None]:
    if form[0] == "tensor":
        return lambda x: [x] if hasattr(x, "shape") else None
    wanted, shape = Format.from_structure(form)
    of_torch, of_scipy = (sparse.reader(library, wanted.name) for library in (TORCH, ""))
    layouts: dict[type, Any] = {}  # for each class that has been met: torch's layout, or None for SciPy

    def read(x: Any) -> list[Any] | None:
        if (kind := type(x)) not in layouts:
            if not sparse.is_sparse(x) or (not is_ordinary(x.__class__) if is_torch(x) else x.format != wanted.name):
                return None
            layouts[kind] = sparse.torch_layout(wanted.name) if is_torch(x) else None
        if (layout := layouts[kind]) is None:
            return of_scipy(x) if x.shape == shape else None
        return of_torch(x) if x.layout is layout and x.shape == shape else None

    return read


def parts_reader(signature: Signature) -> Callable[[Sequence[Any]], list[Any] | None] | None:
    """For a program of sparse and dense tensors: what gives a call's tensors where they lie, for a shortcut to check.

    That gives None for a call that needs more, such as a conversion.
    """
    kinds = [form[0] for form in signature.parameters.values()]
    if "sparse" not in kinds or not {*kinds} <= {"sparse", "tensor"} or len(kinds) != signature.positional:
        return None
    readers = list(map(_reader, signature.parameters.values()))

    def read(args: Sequence[Any]) -> list[Any] | None:
        tensors = []
        for reader, x in zip(readers, args, strict=False):
            if (found := reader(x)) is None:
                return None
            tensors += found
        return tensors if len(args) == len(readers) else None

    return read


def shortcut_for(launcher: Launcher, form: Structure, tensors: Sequence[Any]) -> Shortcut | None:
    """For calls whose tensors are like these. ``form`` is that of the results."""
    if not tensors or not all(map(dense_in_place, tensors)):
        return None
    if all(map(is_torch, tensors)):
        return _for_torch(launcher, form, tensors) if len({*map(id, tensors)}) == len(tensors) else None
    return _for_numpy(launcher, form, tensors) if all(type(x) is np.ndarray for x in tensors) else None
