"""The decorator that makes a kernel of a function."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from numbers import Real
from typing import Any

from tilewright.errors import OptionError
from tilewright.ir.chips import Chip, chip_for
from tilewright.kernels.compiled import CompiledKernel, argument_of
from tilewright.kernels.language.program import Argument, build


class Kernel:
    """Calling it with torch tensors or NumPy arrays simulates it. Other keywords go to its function."""

    def __init__(self, function: Callable[..., Any], reference: Callable[..., Any] | None, tolerance: float) -> None:
        if not inspect.isfunction(function):
            raise OptionError(f"@kernel is for a function, not {type(function).__name__}")
        if not isinstance(tolerance, Real) or not tolerance >= 0:
            raise OptionError(f"tolerance must be a number that is not negative, not {tolerance!r}")
        functools.update_wrapper(self, function)
        self._function: Callable[..., Any] = function
        self._reference: Callable[..., Any] | None = reference
        self._tolerance: float = float(tolerance)

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return self._function.__qualname__

    def _compile(self, arguments: Sequence[Argument], settings: Mapping[str, Any], chip: Chip) -> CompiledKernel:
        return CompiledKernel(build(self._function, arguments, settings, chip), chip)

    def compile(self, *tensors: Any, target: Any = "n150", **settings: Any) -> CompiledKernel:
        """Only the tensors' shapes and types matter."""
        return self._compile(list(map(argument_of, tensors)), settings, chip_for(target))

    def __call__(self, *tensors: Any, target: Any = "n150", **settings: Any) -> Any:
        return self.compile(*tensors, target=target, **settings)(*tensors)

    def case(self, *tensors: Any, target: Any = None, **settings: Any) -> "Case":
        """A call for ``tilewright kernel`` to check. With a target, it is for that card alone."""
        return Case(self, tensors, settings, None if target is None else chip_for(target))


@dataclass(frozen=True)
class Case:
    kernel: Kernel
    tensors: tuple[Any, ...]
    settings: Mapping[str, Any]
    chip: Chip | None

    def __str__(self) -> str:
        shown = [f"{dtype}{list(shape)}" for shape, dtype in map(argument_of, self.tensors)]
        shown += [f"{key}={value!r}" for key, value in self.settings.items()]
        return f"{self.kernel._function.__name__}({', '.join(shown)})"


def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    reference: Callable[..., Any] | None = None,
    tolerance: float = 0.02,
) -> Any:
    """Marks a function that is given tensors, declares buffers and threads, and returns what it makes with `empty`.

    ``reference`` takes the same arguments, with floats as f32, and says what the kernel means. An element agrees
    with it if it is off by at most ``tolerance`` times the sum of its own size and the result's root mean square.
    """
    enter = functools.partial(Kernel, reference=reference, tolerance=tolerance)
    return enter if function is None else enter(function)


def custom_op(kernel: Kernel, /, *, target: Any = "n150", **settings: Any) -> Callable[..., Any]:
    """A function of torch tensors that a model may call.

    In eager PyTorch it simulates the kernel on ``target``. A model that is compiled for a card launches the kernel, and
    one for the CPU runs its reference.
    """
    if not isinstance(kernel, Kernel):
        raise OptionError(f"custom_op takes a function that is marked @kernel, not {type(kernel).__name__}")
    op: Callable[..., Any] = import_module("tilewright.kernels.torch_op").CustomOp(kernel, chip_for(target), settings)
    return op
