"""Kernels that are written instruction by instruction, in Python. docs/amdgpu-kernels.md is their manual."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import KernelError, OptionError
from tilewright.ir.definition import INT64
from tilewright.kernels.cases import SelfCheckingCase, compare, expected_for
from tilewright.kernels.language.source import location_of, remember, users_code
from tilewright.loops.threads.machine import DoesNotFitError
from tilewright.runtime.arrays import Array, as_numpy
from tilewright.runtime.signed import write_sources
from tilewright.targets.amdgpu.artifact import AmdgpuDevice
from tilewright.targets.amdgpu.assembly import PASSES, assemble
from tilewright.targets.amdgpu.builder import KernelBuilder
from tilewright.targets.amdgpu.chips import CHIPS, MOST_THREADS, USUAL
from tilewright.targets.amdgpu.dialect import INSTRUCTIONS, register_type
from tilewright.targets.amdgpu.writer import Value, Writer
from tilewright.targets.gpu import image
from tilewright.targets.gpu.device import as_our_errors
from tilewright.targets.gpu.replay import Launch, bytes_of
from tilewright.targets.gpu.target import devices


class Kernel:
    def __init__(
        self,
        function: Callable[..., None],
        *,
        threads: int,
        outputs: int,
        reference: Any,
        tolerance: float,
        skip: Collection[str],
    ) -> None:
        if unknown := set([skip] if isinstance(skip, str) else skip) - set(PASSES):
            raise OptionError(f"there is no pass {min(unknown)}; the passes are {', '.join(PASSES)}")
        self._function, self._threads, self._outputs, self._skip = (
            function,
            threads,
            outputs,
            [skip] if isinstance(skip, str) else skip,
        )
        self._reference, self._tolerance = reference, tolerance
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._buffers = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]

    def compile(self, *, arch: str = USUAL, **settings: Any) -> image.Kernel:
        """It has the assembly as ``text``, and its registers and occupancy among its ``facts``."""
        if arch not in CHIPS:
            raise OptionError(f"arch must be one of {', '.join(CHIPS)}, not {arch!r}")
        chip, function = CHIPS[arch], self._function
        if self._threads not in range(chip.wave, MOST_THREADS + 1, chip.wave):
            raise OptionError(f"threads must be a multiple of {chip.wave} on {arch}, and at most {MOST_THREADS}")
        code = KernelBuilder(chip)
        remember(file := function.__code__.co_filename)
        code.location = location_of(file, function.__code__.co_firstlineno)
        load = partial(code.pure, INSTRUCTIONS["s_load_dwordx2"], [code.arguments], register_type("s", 2))
        pointers = [load(offset=INT64.encode(8 * number)) for number in range(len(self._buffers))]
        if "waits" in self._skip:
            code.instruction("s_waitcnt", modifiers="lgkmcnt(0)")
        with users_code(file):
            function(Writer(code), *map(Value, pointers), **settings)
        try:
            return assemble(
                code.body, function.__name__, chip, threads=self._threads, buffers=len(pointers), skip=self._skip
            )
        except DoesNotFitError as error:
            (refusal := KernelError(*error.args)).line = error.line
            raise refusal from None

    def _run(
        self, compiled: image.Kernel, tensors: Sequence[Any], blocks: int, device: str | None
    ) -> tuple[list[Array], Any]:
        if len(tensors) != len(self._buffers) or not isinstance(blocks, int) or blocks < 1:
            raise OptionError(f"{self._function.__name__} takes {', '.join(self._buffers)}, and at least one block")
        arrays, own = [np.array(as_numpy(each), order="C") for each in tensors], AmdgpuDevice(device)
        with as_our_errors(), (gpu := own.gpu).current():
            spans, loaded = list(map(own.wrap, arrays)), gpu.load(compiled)
            gpu.launch(Launch(loaded, blocks, spans, ()), 0)
            for array, span in zip(arrays, spans, strict=True):
                gpu.download(bytes_of(array), span, 0)
        return arrays[len(arrays) - self._outputs :], loaded

    def __call__(
        self, *tensors: Any, blocks: int = 1, arch: str = USUAL, device: str | None = None, **settings: Any
    ) -> Any:
        """Gives the outputs as new arrays. The tensors stay as they are."""
        device = device and devices("sim", "hip").convert("device", device)
        outputs = self._run(self.compile(arch=arch, **settings), tensors, blocks, device)[0]
        return outputs[0] if len(outputs) == 1 else outputs

    def case(self, *tensors: Any, blocks: int = 1, arch: str | None = None, **settings: Any) -> "Case":
        return Case(self, tensors, blocks, arch, settings)


@dataclass(frozen=True)
class Case(SelfCheckingCase):
    kernel: Kernel
    given: Sequence[Any]
    blocks: int
    arch: str | None
    settings: dict[str, Any]

    @property
    def tensors(self) -> Sequence[Any]:
        return self.given[: len(self.given) - self.kernel._outputs]

    def __str__(self) -> str:
        return f"{self.kernel._function.__name__}({', '.join('x'.join(map(str, each.shape)) for each in self.given)})"

    def check(self, arch: str | None, folder: Any) -> tuple[dict[str, Any], str]:
        compiled = self.kernel.compile(arch=(arch := self.arch or arch or USUAL), **self.settings)
        if folder:
            write_sources(folder, {f"{compiled.symbol}.s": compiled.text})
        outputs, simulated = self.kernel._run(compiled, self.given, self.blocks, "sim")
        error = None if (expected := expected_for(self)) is None else compare(self, outputs, expected)  # type: ignore[arg-type]
        facts = {key: compiled.facts[key] for key in ("vgprs", "agprs", "sgprs", "lds_bytes", "occupancy")}
        words = (
            "{vgprs} VGPRs, {agprs} AGPRs, {sgprs} SGPRs, {lds_bytes:,} bytes of LDS, {occupancy} waves a SIMD".format(
                **facts
            )
        )
        verdict = "no reference" if error is None else f"error {error:.1e}"
        summary = f"no hazard on {arch}, {verdict}, {words}, about {simulated.cycles:,} cycles"
        return {"target": arch, "error": error, "cycles": simulated.cycles, **facts}, summary


def kernel(
    *, threads: int, outputs: int = 1, reference: Any = None, tolerance: float = 1e-4, skip: Collection[str] = ()
) -> Callable[[Callable[..., None]], Kernel]:
    return partial(Kernel, threads=threads, outputs=outputs, reference=reference, tolerance=tolerance, skip=skip)
