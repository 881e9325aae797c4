"""A program with ops for the host. Its phases run one after another, and hand on their results in the host's memory."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from xdsl.ir import Operation

from tilewright.errors import CallError, UnsupportedError
from tilewright.graph.mesh.unroll import UnrollMesh
from tilewright.graph.paths import enclosing, matching, require_paths
from tilewright.ir.functions import entries, types_of
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.passes import Compilation
from tilewright.ir.spelling import printed
from tilewright.ir.text import parse_ttir, to_text
from tilewright.options import is_scheduled
from tilewright.runtime.arrays import Array, as_numpy, is_on_gpu
from tilewright.runtime.executable import Executable, Weights
from tilewright.runtime.saved import Saved
from tilewright.targets.cpu.host import Image, cached_for_host, graph_passes, load
from tilewright.targets.gpu.artifact import GpuArtifact
from tilewright.targets.gpu.phases import Phase, phases_of
from tilewright.targets.gpu.target import Lack
from tilewright.targets.interface import Artifact, Device, Unit


def _options_for(phase: Phase, options: Any) -> Any:
    """Without the globs that are for other phases."""
    if not isinstance(options.weight_dtype, dict):
        return options
    paths = {path for op in phase.module.walk() for path in enclosing(op)} | {""}
    own = {glob: dtype for glob, dtype in options.weight_dtype.items() if matching(glob, paths)}
    return options.replace(weight_dtype=own or "f32")


class PhasedArtifact(Artifact):
    def __init__(
        self, unit: Unit, options: Any, lacks: Sequence[Lack], build: Callable[[Unit, Any], GpuArtifact]
    ) -> None:
        self.lacks, self.reason, self._build = lacks, "; ".join(each.reason for each in lacks), build
        self.options, self._ttir, module = options, unit.ttir, unit.take_module()
        if is_scheduled(options):
            raise self.refuse(f"tuning or schedules for a program that runs in part on the host ({self.reason})")
        if assumptions_of(module).ranges:
            raise UnsupportedError(f"a program that runs in part on the host needs its sizes fixed ({self.reason})")
        self.arguments, self.results = types_of(entries(module)[0])
        require_paths("weight_dtype", options.weight_dtype, module.walk())
        self.phases, self.returned = phases_of(
            entries(Compilation(module).run(UnrollMesh(), *graph_passes()).module)[0], cache(self._refusal)
        )
        self._texts = [to_text(phase.module, generic=True) for phase in self.phases]
        self.code = [self._compile(*each, unit) for each in zip(self.phases, self._texts, strict=True)]

    def _refusal(self, op: Operation) -> str | None:
        text = to_text(op, generic=True)
        return next((each.reason for each in self.lacks if re.search(each.pattern, text)), None)

    def _compile(self, phase: Phase, ttir: str, whole: Unit) -> Image | GpuArtifact:
        if phase.is_on_host:
            return cached_for_host(ttir, lambda: phase.module)
        unit = whole._replace(ttir=ttir, take_module=lambda: phase.module, weights=_own(whole.weights, phase))
        return self._build(unit, _options_for(phase, self.options))

    def text(self, stage: str) -> str:
        """Each phase in turn. The host's are shown as TTIR."""
        if stage == "ttir":
            return printed(parse_ttir(self._ttir))
        return "\n".join(
            f"// Phase {number}, on the GPU.\n{code.text(stage)}"
            if isinstance(code, GpuArtifact)
            else f"// Phase {number}, on the host.\n{printed(parse_ttir(ttir))}"
            for number, (code, ttir) in enumerate(zip(self.code, self._texts, strict=True))
        )

    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        on_host = sum(phase.is_on_host for phase in self.phases)
        facts = {"gpu_phases": len(self.phases) - on_host, "host_phases": on_host}
        return facts, f"{facts['gpu_phases']:,} phases on the GPU and {on_host:,} on the host: {self.reason}"

    def loaded_on(self, device: Device) -> Executable:
        return _PhasedExecutable(self, device)


def _own(values: dict[int, Any], phase: Phase) -> dict[int, Any]:
    """By their positions among its arguments."""
    return {position: values[number] for position, number in enumerate(phase.takes) if number in values}


class _PhasedExecutable(Executable):
    def __init__(self, artifact: PhasedArtifact, device: Device) -> None:
        self.artifact, threads = artifact, artifact.options.threads
        self._runners = [load(x, threads) if isinstance(x, Image) else device.load(x) for x in artifact.code]

    def gpu_argument(self, name: str, tensor: Any) -> Any:
        raise CallError(
            f"{name} is on {tensor.device}; a program that runs in part on the host needs every tensor on the CPU"
        )

    def bind_weights(self, weights: Weights) -> None:
        for weight in weights.values():
            if is_on_gpu(tensor := weight.tensor()):
                self.gpu_argument(f"the weight {weight.name}", tensor)

    def __call__(self, arguments: dict[int, Array], weights: Weights) -> Sequence[Array]:
        values = dict(arguments)
        for phase, run in zip(self.artifact.phases, self._runners, strict=True):
            values.update(zip(phase.gives, map(as_numpy, run(_own(values, phase), _own(weights, phase))), strict=True))
        return [values[number] for number in self.artifact.returned]
