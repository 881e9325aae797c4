"""Tenstorrent's cards as a target."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.ir.chips import is_description
from tilewright.runtime.arrays import Array
from tilewright.runtime.comparing import correlation
from tilewright.runtime.saved import Saved
from tilewright.targets.interface import Artifact, Device, StateLayout, Target, Unit
from tilewright.targets.tenstorrent.options import CardOptions

if TYPE_CHECKING:
    from tilewright.ir.passes import Pass, Stage
    from tilewright.targets.generation import GenerationLoop

_LEAST_PCC = 0.99


class Tenstorrent(Target):
    title = "a card"
    options = CardOptions
    translations = emits = ("python",)
    has_reports = runs_tile_kernels = pads_lengths = True

    def is_described_by(self, given: Any) -> bool:
        return is_description(given)

    def pipeline(self, options: CardOptions) -> "list[Stage]":
        from tilewright.targets.tenstorrent.pipeline import pipeline

        return pipeline(options)

    def passes(self, options: CardOptions) -> "list[Pass]":
        from tilewright.kernels.pipeline import STAGES
        from tilewright.targets.tenstorrent.tt_mlir import BackendPipeline

        return [*super().passes(options), BackendPipeline(options), *(x for stage in STAGES for x in stage.passes)]

    def build(self, unit: Unit, options: CardOptions) -> Artifact:
        from tilewright.targets.tenstorrent.artifact import CardArtifact

        return CardArtifact(unit, options)

    def device(self, options: CardOptions) -> Device:
        from tilewright.targets.tenstorrent.artifact import CardOrSimulator

        return CardOrSimulator()

    def emit(self, artifact: Any, source: Saved, path: Path, kind: str) -> None:
        artifact.emit(path, dict(enumerate(source.weights, len(source.signature.inputs))))

    def require_checker(self) -> None:
        from tilewright.targets.tenstorrent.mock.environment import ttnn_package

        ttnn_package()

    def state_layout(self) -> StateLayout:
        from tilewright.targets.tenstorrent.training import TiledState

        return TiledState()

    def generation_loop(self) -> "type[GenerationLoop]":
        from tilewright.targets.tenstorrent.generation import CardLoop

        return CardLoop

    def agreement(self, results: Sequence[Array], expected: Sequence[Array]) -> dict[str, Any]:
        pcc = min(map(correlation, results, expected), default=1.0)
        return super().agreement(results, expected) | {"pcc": pcc, "agrees": pcc >= _LEAST_PCC}
