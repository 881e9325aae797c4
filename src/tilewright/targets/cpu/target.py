"""The CPU as a target."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from tilewright.options import SWITCH, ByPath, Group, ScheduleOptions, by_path, choice, is_part, option
from tilewright.runtime.limits import threads_for
from tilewright.runtime.saved import Saved
from tilewright.targets.interface import Artifact, Device, Target, Unit

if TYPE_CHECKING:
    from tilewright.ir.passes import Pass, Stage
    from tilewright.targets.cpu.artifact import CpuArtifact

CPUS = ("native", "x86-64", "avx2", "avx512", "neon", "sve", "sve512")


@attrs.frozen(kw_only=True, slots=False)
class CpuOptions(ScheduleOptions):
    weight_dtype: ByPath = option(
        Group.PRECISION, by_path(choice("f32", "bf16", "int8")), "f32", "The format of the weights of matrix products."
    )
    sparsify: bool = option(
        Group.PRECISION, SWITCH, False, "Leaves out the zeros of pruned weights, wherever that is faster."
    )
    cpu: str = option(Group.TARGET, choice(*CPUS), "native", "The processor to compile for.", saved=False)


class Cpu(Target):
    title = "the CPU"
    options = CpuOptions
    translations: ClassVar[Collection[str]] = ("llvm", "asm")
    emits: ClassVar[Collection[str]] = ("object",)
    is_timed = shares_memory = takes_sizes = emits_any_sizes = True

    def pipeline(self, options: CpuOptions) -> "list[Stage]":
        from tilewright.targets.cpu.machine import machine_for
        from tilewright.targets.cpu.pipeline import Recipe

        return Recipe(machine_for(options.cpu), weight_dtype=options.weight_dtype, options=options).pipeline()

    def passes_for_any_shape(self) -> "list[Pass]":
        from tilewright.graph.recognise import Recognise
        from tilewright.graph.simplify import Simplify

        return [Simplify(), Recognise()]

    def _artifact_type(self) -> "type[CpuArtifact]":
        from tilewright.targets.cpu.artifact import CpuArtifact

        return CpuArtifact

    def build(self, unit: Unit, options: CpuOptions) -> Artifact:
        artifact = self._artifact_type().planned(unit, options)
        artifact.image = artifact.fetch_or_compile(unit.take_module)
        if not is_part():
            artifact.schedules.require_kernels(artifact.image.fingerprints)
        return artifact

    def device(self, options: CpuOptions) -> Device:
        from tilewright.targets.cpu.executable import CpuDevice

        return CpuDevice(threads_for(options.threads))

    def emit(self, artifact: Any, source: Saved, path: Path, kind: str) -> None:
        from tilewright.targets.cpu.c_object import emit_object

        emit_object(artifact, source, path)
