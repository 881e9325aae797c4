"""An NVIDIA GPU as a target."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from tilewright.errors import OptionError, UnsupportedError
from tilewright.options import ByPath, Group, Kind, ScheduleOptions, by_path, choice, is_part, option
from tilewright.runtime.arrays import Array, as_numpy, type_name
from tilewright.runtime.comparing import correlation
from tilewright.runtime.saved import Saved
from tilewright.targets.cuda.gpus import GPUS, USUAL
from tilewright.targets.interface import Artifact, Device, Target, Unit

if TYPE_CHECKING:
    from tilewright.ir.passes import Pass, Stage

_HALVES, _LEAST_PCC = ("float16", "bfloat16"), 0.999
_SPARSE_KERNEL = '"sparse.kernel"('  # found in the text, so that a cached program imports no compiler


def _device(name: str, given: Any) -> str:
    if not re.fullmatch(r"sim|cuda(:\d{1,4})?", str(given)):
        raise OptionError(f"{name} must be sim, cuda, or one GPU such as cuda:1, not {given!r}")
    return str(given)


@attrs.frozen(kw_only=True, slots=False)
class CudaOptions(ScheduleOptions):
    weight_dtype: ByPath = option(
        Group.PRECISION, by_path(choice("f32", "bf16", "int8")), "f32", "The format of the weights of matrix products."
    )
    arch: str | None = option(
        Group.TARGET, choice(*GPUS), None, f"The architecture: by default this GPU's, or else `{USUAL}`.", saved=False
    )
    device: str | None = option(
        Group.RUN,
        Kind("`sim`, `cuda` or `cuda:N`", _device),
        None,
        "What runs a call: by default, torch's current GPU.",
        saved=False,
    )


class Cuda(Target):
    title = "a GPU"
    options = CudaOptions
    translations = ("cuda_tile",)
    emits = ("python",)
    is_timed = shares_memory = takes_sizes = True
    tensor_device = "cuda"

    def pipeline(self, options: CudaOptions) -> "list[Stage]":
        from tilewright.targets.cuda.pipeline import Recipe

        return Recipe(options.arch or USUAL, weight_dtype=options.weight_dtype, options=options).pipeline()

    def passes_for_any_shape(self) -> "list[Pass]":
        from tilewright.graph.recognise import Recognise
        from tilewright.graph.simplify import Simplify

        return [Simplify(), Recognise()]

    def build(self, unit: Unit, options: CudaOptions) -> Artifact:
        from tilewright.targets.cuda.artifact import CudaArtifact

        if _SPARSE_KERNEL in unit.ttir:
            from tilewright.targets.cuda.phased import PhasedArtifact

            return PhasedArtifact(unit, options)
        artifact = CudaArtifact.of(unit, options)
        if not is_part():
            artifact.schedules.require_kernels(artifact.image.fingerprints)
        return artifact

    def device(self, options: CudaOptions) -> Device:
        from tilewright.targets.cuda.device import CudaDevice

        return CudaDevice(options.device)

    def emit(self, artifact: Any, source: Saved, path: Path, kind: str) -> None:
        from tilewright.graph.hoist import SPARSE_IS_NOT_EMITTED
        from tilewright.targets.cuda.emit import emit_folder
        from tilewright.targets.cuda.phased import PhasedArtifact

        if isinstance(artifact, PhasedArtifact):
            raise UnsupportedError(SPARSE_IS_NOT_EMITTED)
        emit_folder(artifact, source, path)

    def agreement(self, results: Sequence[Array], expected: Sequence[Array]) -> dict[str, Any]:
        """Halves are rounded at other places than in eager, and TensorFloat-32 is as narrow."""
        from tilewright.targets.cuda.finding import allows_tf32

        found = super().agreement(results, expected)
        if found["agrees"] or not (allows_tf32() or any(type_name(each) in _HALVES for each in expected)):
            return found
        pcc = min(correlation(*map(as_numpy, pair)) for pair in zip(results, expected, strict=True))
        return found | {"pcc": pcc, "agrees": pcc >= _LEAST_PCC}
