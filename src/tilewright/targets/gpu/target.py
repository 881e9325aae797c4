"""What every GPU does as a target."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from tilewright.errors import OptionError, UnsupportedError
from tilewright.options import ByPath, Group, Kind, ScheduleOptions, by_path, choice, is_part, option
from tilewright.runtime.arrays import Array, as_numpy, type_name
from tilewright.runtime.comparing import correlation
from tilewright.runtime.saved import Saved
from tilewright.targets.interface import Artifact, Target, Unit

if TYPE_CHECKING:
    from tilewright.ir.passes import Pass, Stage
    from tilewright.targets.gpu.artifact import GpuArtifact

_HALVES, _LEAST_PCC = ("float16", "bfloat16"), 0.999


class Lack(NamedTuple):
    """Some ops that the host must run. They are found in the text, so that a cached program imports no compiler."""

    #: Matches within the line of such an op, in the generic form.
    pattern: str
    reason: str


NO_SPARSE = Lack(r'"sparse\.kernel"\(', "only the host has kernels for sparse tensors")
NO_WIDE_ATOMICS = Lack(
    r'"ttir\.scatter"\(.*reduce_type<(sum|max|min)>.*-> tensor<[^>]*64>', "the GPU has no 64-bit atomics"
)
NO_DOUBLES = Lack(r'[<x]f64>|"ttir\.cum(sum|prod)"\(.*-> tensor<[^>]*f\d+>', "the GPU has no f64")


def devices(*names: str) -> Kind:
    """For the option ``device``. The last name may have a number."""
    listed = f"{', '.join(f'`{each}`' for each in names)} or `{names[-1]}:N`"

    def convert(name: str, given: Any) -> str:
        if not re.fullmatch(rf"{'|'.join(names)}(:\d{{1,4}})?", str(given)):
            raise OptionError(f"{name} must be {', '.join(names)}, or one GPU such as {names[-1]}:1, not {given!r}")
        return str(given)

    return Kind(listed, convert)


@attrs.frozen(kw_only=True, slots=False)
class GpuOptions(ScheduleOptions):
    weight_dtype: ByPath = option(
        Group.PRECISION, by_path(choice("f32", "bf16", "int8")), "f32", "The format of the weights of matrix products."
    )


class GpuTarget(Target):
    emits = ("python",)
    is_timed = takes_sizes = True

    @abstractmethod
    def artifact(self, ttir: str, options: Any) -> "GpuArtifact":
        """It has no code until that is asked for."""

    def write_folder(self, artifact: Any, source: Saved, path: Path) -> None:
        artifact.write_folder(source, path)

    def lacks(self, options: Any) -> Sequence[Lack]:
        return [NO_SPARSE]

    def is_rough(self) -> bool:
        """Whether products of f32 are rounded as halves are."""
        return False

    def pipeline(self, options: Any) -> "list[Stage]":
        return self.artifact("", options).recipe.pipeline()  # type: ignore[no-any-return]

    def passes_for_any_shape(self) -> "list[Pass]":
        from tilewright.graph.recognise import Recognise
        from tilewright.graph.simplify import Simplify

        return [Simplify(), Recognise()]

    def compiled(self, unit: Unit, options: Any) -> "GpuArtifact":
        artifact = self.artifact(unit.ttir, options)
        artifact.image = artifact.fetch_or_compile(unit.take_module)
        return artifact

    def build(self, unit: Unit, options: Any) -> Artifact:
        if lacks := [each for each in self.lacks(options) if re.search(each.pattern, unit.ttir)]:
            from tilewright.targets.gpu.phased import PhasedArtifact

            return PhasedArtifact(unit, options, lacks, self.compiled)
        artifact = self.compiled(unit, options)
        if not is_part():
            artifact.schedules.require_kernels(artifact.image.fingerprints)
        return artifact

    def emit(self, artifact: Any, source: Saved, path: Path, kind: str) -> None:
        from tilewright.graph.hoist import SPARSE_IS_NOT_EMITTED
        from tilewright.targets.gpu.phased import PhasedArtifact

        if isinstance(artifact, PhasedArtifact):
            other = f"a program that runs in part on the host cannot be emitted: {artifact.reason}"
            raise UnsupportedError(SPARSE_IS_NOT_EMITTED if NO_SPARSE in artifact.lacks else other)
        self.write_folder(artifact, source, path)

    def agreement(self, results: Sequence[Array], expected: Sequence[Array]) -> dict[str, Any]:
        """Halves are rounded at other places than in eager."""
        found = super().agreement(results, expected)
        if found["agrees"] or not (self.is_rough() or any(type_name(each) in _HALVES for each in expected)):
            return found
        pcc = min(correlation(*map(as_numpy, pair)) for pair in zip(results, expected, strict=True))
        return found | {"pcc": pcc, "agrees": pcc >= _LEAST_PCC}
