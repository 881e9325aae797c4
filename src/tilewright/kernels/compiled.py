"""A kernel for one set of shapes, settings and target."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import ml_dtypes

from tilewright.errors import CallError, OptionError
from tilewright.ir import ttkernel
from tilewright.ir.chips import Chip
from tilewright.ir.text import to_text
from tilewright.kernels import pipeline
from tilewright.kernels.language.program import Argument
from tilewright.kernels.metalium import launch
from tilewright.kernels.sim.outcome import STEP_LIMIT, Outcome, simulate
from tilewright.runtime.arrays import Array, as_numpy, is_tensor, is_torch, type_name
from tilewright.runtime.files import as_path
from tilewright.runtime.signed import write_sources


def argument_of(x: Any) -> Argument:
    if not is_tensor(x):
        hint = "  hint: pass any other value by keyword"
        raise CallError(f"a kernel's arguments are torch tensors or NumPy arrays, not {type(x).__name__}\n{hint}")
    return Argument(tuple(x.shape), type_name(x))


def values_of(x: Any) -> Array:
    """NumPy cannot view torch's 8-bit floats."""
    if is_torch(x) and (x.device.type != "cpu" or str(x.layout) != "torch.strided"):
        raise CallError(f"the simulator needs dense tensors on the CPU, not a {x.layout} one on {x.device}")
    return as_numpy(x.float() if is_torch(x) and type_name(x).startswith("float8") else x)


def _like(values: Array, dtype: str, as_torch: bool) -> Any:
    if not as_torch:
        return values.astype(getattr(ml_dtypes, dtype, dtype))
    import torch

    return torch.from_numpy(values.copy()).to(getattr(torch, dtype))


@dataclass(frozen=True)
class Simulation:
    #: As the kernel's function returns them: one tensor, or a tuple of several.
    results: Any
    #: An estimate from the chip's stated rates.
    cycles: int
    seconds: float


class CompiledKernel:
    def __init__(self, written: ttkernel.Op, chip: Chip) -> None:
        self._written, self._chip, self._program = written, chip, pipeline.lowered(written)
        tensors = ttkernel.declared(written, ttkernel.Tensor)
        self._arguments = [Argument(op["shape"], op["dtype"]) for op in tensors if not op["is_result"]]
        self._result_types = [op["dtype"] for op in tensors if op["is_result"]]

    def _run(self, tensors: Sequence[Any], as_written: bool, **options: Any) -> Outcome:
        if (given := list(map(argument_of, tensors))) != self._arguments:
            wanted, got = (
                ", ".join(f"{dtype}{list(shape)}" for shape, dtype in each) for each in (self._arguments, given)
            )
            raise CallError(f"the kernel was compiled for ({wanted}), and is given ({got})")
        program = pipeline.unsplit(self._written) if as_written else self._program
        return simulate(program, self._chip, list(map(values_of, tensors)), **options)

    def simulate(
        self,
        *tensors: Any,
        seed: int = 0,
        step_limit: int = STEP_LIMIT,
        trace: str | os.PathLike[str] | None = None,
        as_written: bool = False,
        output: Callable[[str], None] = print,
    ) -> Simulation:
        """Raises a `KernelError` at the first hazard.

        ``seed`` chooses the schedule, and ``trace`` names a file for Perfetto, which a hazard cuts short. With
        ``as_written`` a single thread runs unsplit. ``output`` is given each line that the kernel prints.
        """
        for name, value in ("seed", seed), ("step_limit", step_limit):
            if not isinstance(value, Integral) or value < 0:
                raise OptionError(f"{name} must be a whole number, not {value!r}")
        outcome = self._run(tensors, as_written, seed=int(seed), step_limit=step_limit, trace=trace, say=output)
        as_torch = any(map(is_torch, tensors))
        results = [_like(x, dtype, as_torch) for x, dtype in zip(outcome.results, self._result_types, strict=True)]
        return Simulation(tuple(results) if results[1:] else results[0], outcome.cycles, outcome.seconds)

    def __call__(self, *tensors: Any) -> Any:
        return self.simulate(*tensors).results

    def ir(self, stage: str = "configured") -> str:
        """The TTKernel text: as ``written``, ``split`` into threads, or ``configured`` with its inits."""
        if stage not in (stages := [each.name for each in pipeline.STAGES]):
            raise OptionError(f"there is no stage {stage!r}; the stages are: {', '.join(stages)}")
        return to_text(pipeline.lowered(self._written, stage))

    def emit(self, folder: str | os.PathLike[str]) -> None:
        """Writes each thread's C++, and a ``kernel.py`` that launches them and needs only ttnn and torch."""
        write_sources(as_path(folder), launch.module(self._program))
