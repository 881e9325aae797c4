"""A real SciPy array joins a trace when it meets a traced operand. Until then SciPy runs, like the model's Python."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from tilewright.frontends.torch.one_thread import patch_for_this_thread
from tilewright.frontends.torch.python.observer import unobserved
from tilewright.frontends.torch.sparse.scipy_arrays import TracedArray, call_method, storable
from tilewright.runtime.arrays import dtype_name

_BINARY = """__matmul__ __rmatmul__ __mul__ __rmul__ __add__ __radd__ __sub__ __rsub__ __truediv__ dot multiply maximum
    minimum __eq__ __ne__ __lt__ __le__ __gt__ __ge__"""
_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "matmul") for side in ("", "r")]


class _Methods:
    """Each takes SciPy's own method first."""

    def __init__(self) -> None:
        #: By the id of each transpose that is a view: it, its attributes as it was made, and its source.
        self._transposes: dict[int, tuple[Any, dict[str, Any], Any]] = {}

    def _operand(self, x: Any) -> Any:
        if id(x) in self._transposes:
            _, made, source = self._transposes[id(x)]
            with unobserved():
                is_as_made = all(vars(x).get(key) is value for key, value in made.items())
            if is_as_made:
                return call_method("transpose", self._operand(source))
        return storable(x)

    def binary(self, real: Callable[..., Any], name: str, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], torch.Tensor | TracedArray):
            return real(x, *args, **kwargs)
        return call_method(name, self._operand(x), *args, **kwargs)

    def transpose(self, real: Callable[..., Any], x: Any, axes: Any = None, copy: bool = False) -> Any:
        """A view needs none of the values, which would otherwise become constants of the trace."""
        if axes is not None or copy or x.format not in ("csr", "csc", "coo"):
            return real(x, axes, copy)
        with unobserved():
            made = real(x)
            self._transposes[id(made)] = made, dict(vars(made)), x
        return made


def _with_array(real: Callable[..., Any], x: torch.Tensor, other: Any) -> Any:
    if type(other) is not np.ndarray:
        return real(x, other)
    dtype = getattr(torch, np.result_type(dtype_name(x.dtype), other.dtype).name)
    return real(x.to(dtype), torch.as_tensor(other).to(dtype))


@cache
def _definitions(module: Any) -> list[tuple[type, str]]:
    kinds = (getattr(module, name) for name in dir(module) if name.endswith(("_array", "_matrix")))
    bases = {base for kind in kinds if isinstance(kind, type) for base in kind.__mro__}
    names = [*_BINARY.split(), "transpose"]
    return [(x, name) for x in bases if x.__module__.startswith("scipy") for name in names if name in vars(x)]


@contextmanager
def taking_traced_operands(has_arrays: bool) -> Iterator[None]:
    """With ``has_arrays``, the traced tensors stand for NumPy's arrays, and so may meet others."""
    module, methods = sys.modules.get("scipy.sparse"), _Methods()
    with ExitStack() as stack:
        for owner, name in _definitions(module) if module else ():
            real = vars(owner)[name]
            own = partial(methods.transpose, real) if name == "transpose" else partial(methods.binary, real, name)
            stack.enter_context(patch_for_this_thread(owner, name, own))
        for name in _OPERATORS if has_arrays else ():
            stack.enter_context(
                patch_for_this_thread(FakeTensor, name, partial(_with_array, getattr(FakeTensor, name)))
            )
        yield
