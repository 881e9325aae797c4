"""Finds the cases in a kernel's file, and checks each under many schedules against its reference."""

import linecache
import runpy
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import FileError, KernelError
from tilewright.ir.diagnostics import diagnostic
from tilewright.kernels.compiled import CompiledKernel, values_of
from tilewright.kernels.decorator import Case
from tilewright.kernels.language.source import location_of, users_code
from tilewright.kernels.sim.outcome import STEP_LIMIT
from tilewright.kernels.split import is_single
from tilewright.runtime.arrays import Array, is_tensor, is_torch, type_name


class SelfCheckingCase(ABC):
    """A case of a kernel for other hardware than a Tenstorrent core."""

    @abstractmethod
    def check(self, arch: str | None, folder: Path | None) -> tuple[dict[str, Any], str]:
        """Writes its code to the folder, if there is one. Gives what it found: for scripts, and in words."""


def cases_in(path: Path) -> list[Any]:
    if not path.is_file():
        raise FileError(f"there is no file {path}")
    linecache.checkcache(file := str(path))
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # as when Python runs the file
    with users_code(file):
        function = runpy.run_path(file, run_name=path.stem).get("cases")
        found = list(function()) if callable(function) else []
    if not found or not all(isinstance(each, Case | SelfCheckingCase) for each in found):
        raise FileError(f"{path} needs a function cases(), which yields calls such as my_kernel.case(x, y)")
    return found


def _widen(x: Any) -> Any:
    """A copy, since a reference may work in place."""
    is_float = "float" in type_name(x)
    return (x.float() if is_float else x).clone() if is_torch(x) else x.astype(np.float32 if is_float else x.dtype)


def expected_for(case: Case) -> list[Array] | None:
    if (reference := case.kernel._reference) is None:
        return None
    with users_code(case.kernel._function.__code__.co_filename):
        returned = reference(*map(_widen, case.tensors), **case.settings)
    results = returned if isinstance(returned, tuple | list) else [returned]
    if not all(map(is_tensor, results)):
        raise KernelError(f"the reference of {case} must return tensors, not {type(returned).__name__}")
    return list(map(values_of, results))


def _misses(actual: Array, expected: Array) -> Array:
    """Each element's error, relative to the sum of its size and the expected tensor's root mean square."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = expected[np.isfinite(expected)]
    with np.errstate(all="ignore"):
        misses = abs(actual - expected) / (abs(expected) + np.sqrt(np.square(finite).sum() / max(finite.size, 1)))
    return np.where((actual == expected) | np.isnan(actual) & np.isnan(expected), 0, np.nan_to_num(misses, nan=np.inf))


def compare(case: Case, actual: Sequence[Array], expected: Sequence[Array]) -> float:
    """The largest error, if it is within the kernel's tolerance."""
    code, largest = case.kernel._function.__code__, 0.0
    here = location_of(code.co_filename, code.co_firstlineno)
    if (ours := [list(x.shape) for x in actual]) != (theirs := [list(x.shape) for x in expected]):
        raise diagnostic(KernelError, here, f"the results have the shapes {ours}, and the reference gives {theirs}")
    for a, e in zip(actual, expected, strict=True):
        misses = _misses(a, e)
        if wrong := np.count_nonzero(misses > (0 if a.dtype.kind == "i" else case.kernel._tolerance)):
            worst = tuple(map(int, np.unravel_index(misses.argmax(), misses.shape)))
            message = f"{wrong:,} of {a.size:,} elements differ from the reference; {list(worst)} is {a[worst]:.6g}"
            raise diagnostic(KernelError, here, f"{message}, and should be {float(e[worst]):.6g}")
        largest = max(largest, float(misses.max()))
    return largest


class Passed(NamedTuple):
    #: None if there is no reference.
    error: float | None
    cycles: int
    seconds: float


def check(case: Case, compiled: CompiledKernel, seeds: Sequence[int], step_limit: int = STEP_LIMIT) -> Passed:
    """A single thread runs as it is written first. Only the first schedule's printing is shown."""
    for x in case.tensors:  # a tensor with no values is refused before the reference meets it
        values_of(x)
    expected, errors = expected_for(case), []
    runs = [(seeds[0], True)] * is_single(compiled._written) + [(seed, False) for seed in seeds]
    for number, (seed, as_written) in enumerate(runs):
        output = print if number == 0 else lambda _: None
        try:
            outcome = compiled._run(case.tensors, as_written, seed=seed, step_limit=step_limit, say=output)
            errors += [compare(case, outcome.results, expected)] if expected is not None else []
        except KernelError as error:
            error.args = (f"{error}\n  in {case}, " + ("as it is written" if as_written else f"with --seed {seed}"),)
            raise
    return Passed(max(errors, default=None), outcome.cycles, outcome.seconds)
