"""Kernels that are written instruction by instruction, in Python. docs/amdgpu-kernels.md is their manual."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from tilewright.errors import Error, KernelError, OptionError, require
from tilewright.ir.definition import INT64
from tilewright.ir.diagnostics import diagnostic
from tilewright.kernels.cases import SelfCheckingCase, compare, expected_for
from tilewright.kernels.language.source import location_of, remember, users_code
from tilewright.loops.threads.machine import DoesNotFitError
from tilewright.runtime.arrays import Array, as_numpy
from tilewright.runtime.signed import write_sources
from tilewright.targets.amdgpu.artifact import AmdgpuDevice
from tilewright.targets.amdgpu.assembly import PASSES, assemble
from tilewright.targets.amdgpu.builder import Builder, Signed
from tilewright.targets.amdgpu.chips import CHIPS, MOST_THREADS, USUAL
from tilewright.targets.amdgpu.dialect import INSTRUCTIONS, register_type
from tilewright.targets.amdgpu.waits import COUNTERS
from tilewright.targets.gpu import image
from tilewright.targets.gpu.device import as_our_errors
from tilewright.targets.gpu.replay import Launch, bytes_of
from tilewright.targets.gpu.target import devices

_DPP = r"quad_perm:\[[0-3](,[0-3]){3}\]|row_ror:([1-9]|1[0-5])"


class Writer:
    """What a kernel's function is given. It has a method for each instruction, which gives the result."""

    def __init__(self, code: Builder) -> None:
        self._code, self.arch, self.wave = code, code.chip.name, code.chip.wave
        self.thread, self.block = code.thread_id, code.block_id

    @contextmanager
    def _line(self, name: str, *values: Any) -> Iterator[None]:
        frame: Any = sys._getframe()
        while frame.f_globals.get("__name__") in (__name__, "contextlib"):
            frame = frame.f_back
        remember(frame.f_code.co_filename)
        here = self._code.location = location_of(frame.f_code.co_filename, frame.f_lineno)
        try:
            open_ = [each.block for each in self._code.scopes]
            for value in (x for each in values if isinstance(x := getattr(each, "value", each), SSAValue)):
                require(
                    value.owner in open_ or value.owner.parent in open_,
                    "takes a value of a loop that has ended, or of another kernel",
                )
            yield
        except ValueError as reason:
            raise reason if isinstance(reason, Error) else diagnostic(KernelError, here, f"{name} {reason}") from None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in INSTRUCTIONS:
            raise AttributeError(f"there is no instruction {name}")

        def instruction(
            *operands: Any, offset: int = 0, lds: Any = None, mask: Any = None, pin: str | None = None
        ) -> Any:
            with self._line(name, *operands, lds, mask):
                return self._code.instruction(name, *operands, offset=offset, lds=lds, mask=mask, pin=pin)

        return partial(self._across_lanes, name) if name.endswith("_dpp") else instruction

    def _across_lanes(self, name: str, *operands: Any, pin: str | None = None) -> Any:
        *values, control = operands
        with self._line(name, *values):
            is_known = re.fullmatch(_DPP, str(control))
            require(is_known, f'ends with "quad_perm:[1,0,3,2]", "row_ror:8" or the like, not {control!r}')
            return self._code.instruction(name, *values, pin=pin, modifiers=f"{control} row_mask:0xf bank_mask:0xf")

    def s_waitcnt(self, **counts: int) -> None:
        with self._line("s_waitcnt"):
            are_known = counts and all(count in range(COUNTERS.get(name, -1) + 1) for name, count in counts.items())
            require(are_known, f"takes {' or '.join(f'{name} up to {most}' for name, most in COUNTERS.items())}")
            self._code.instruction(
                "s_waitcnt", modifiers=" ".join(f"{name}({count:d})" for name, count in counts.items())
            )

    def s_nop(self, count: int = 0) -> None:
        with self._line("s_nop"):
            require(count in range(8), "takes a count from 0 to 7")
            self._code.instruction("s_nop", modifiers=f"{count:d}")

    def s_waitcnt_depctr(self, fields: int = 0x0FFF) -> None:
        with self._line("s_waitcnt_depctr"):
            require(not self._code.chip.is_cdna and fields in range(1 << 16), "is for gfx1100, and takes 16 bits")
            self._code.instruction("s_waitcnt_depctr", modifiers=f"{fields:d}")

    def neg(self, x: SSAValue | Signed) -> Signed:
        return x._replace(is_negated=not x.is_negated) if isinstance(x, Signed) else Signed(x, is_negated=True)

    def abs(self, x: SSAValue | Signed) -> Signed:
        return Signed(x.value if isinstance(x, Signed) else x, is_absolute=True)

    def range(self, *parts: Any, file: str = "v", pin: str | None = None) -> SSAValue:
        with self._line("range", *parts):
            require(
                self._code.chip.registers.get(file := pin[0] if pin else file),
                f"has no registers {file!r} on {self.arch}",
            )
            return self._code.range(parts, file, pin)

    def parts(self, value: SSAValue) -> list[SSAValue]:
        with self._line("parts", value):
            return self._code.parts(value)

    def lds(self, nbytes: int) -> SSAValue:
        with self._line("lds"):
            require(isinstance(nbytes, int) and nbytes > 0, "takes a number of bytes")
            return self._code.lds(nbytes)

    def loop(self, count: Any, *starts: Any) -> Callable[[Callable[..., Any]], Any]:
        """Decorates the body, whose name then stands for the loop's results."""

        def decorate(body: Callable[..., Any]) -> Any:
            def listed(counter: SSAValue, carried: list[SSAValue]) -> Sequence[Any]:
                made = body(counter, *carried)
                return () if made is None else made if isinstance(made, tuple | list) else [made]

            with self._line("loop", count, *starts):
                results = self._code.loop(count, starts, listed)
            return results[0] if len(results) == 1 else results

        return decorate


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
        code = Builder(chip)
        remember(file := function.__code__.co_filename)
        code.location = location_of(file, function.__code__.co_firstlineno)
        load = partial(code.pure, INSTRUCTIONS["s_load_dwordx2"], [code.arguments], register_type("s", 2))
        pointers = [load(offset=INT64.encode(8 * number)) for number in range(len(self._buffers))]
        if "waits" in self._skip:
            code.instruction("s_waitcnt", modifiers="lgkmcnt(0)")
        with users_code(file):
            function(Writer(code), *pointers, **settings)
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
