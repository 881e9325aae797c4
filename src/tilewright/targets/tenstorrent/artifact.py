"""A program for a card: its TTNN, and the ways to run that."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import OptionError, TooLargeError, UnsupportedError, warn
from tilewright.graph.hoist import SPARSE_IS_NOT_EMITTED
from tilewright.ir.functions import entries, kept_weights, types_of
from tilewright.ir.mesh import mesh_of
from tilewright.ir.passes import Compilation
from tilewright.ir.spelling import printed
from tilewright.ir.text import parse_ttir, to_text
from tilewright.options import Group
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Executable, Weights
from tilewright.runtime.saved import Saved
from tilewright.runtime.weights import read
from tilewright.targets.cpu.host import Image, cached_for_host, load, on_host
from tilewright.targets.folder import write_folder
from tilewright.targets.interface import Artifact, Device, Unit
from tilewright.targets.tenstorrent import accuracy
from tilewright.targets.tenstorrent.card import OnCard, has_card, require_ttnn
from tilewright.targets.tenstorrent.emit.source import ModelFile, model_source
from tilewright.targets.tenstorrent.memory.lifetimes import shortfall
from tilewright.targets.tenstorrent.mock.judge import Judge, Rejection
from tilewright.targets.tenstorrent.options import CardOptions
from tilewright.targets.tenstorrent.pipeline import pipeline, plan_memory
from tilewright.targets.tenstorrent.profile import read_profile
from tilewright.targets.tenstorrent.report import Report
from tilewright.targets.tenstorrent.report.facts import facts_of
from tilewright.targets.tenstorrent.simulate import probed
from tilewright.targets.tenstorrent.summary import summary_of

_REASONS_SHOWN = 12


@cache
def _say_once_that_it_is_simulated() -> None:
    warn('there is no Tenstorrent card, so this runs on a simulator; device="sim" asks for that')


class CardArtifact(Artifact):
    """What only running needs is made on first use."""

    options: CardOptions

    def __init__(self, unit: Unit, options: CardOptions) -> None:
        self._ttir, self.signature, main = unit.ttir, unit.signature, entries(module := unit.take_module())[0]
        if (spanned := mesh_of(main)) and spanned != options.mesh_shape:
            if options.mesh is not None:
                raise OptionError(
                    f"the program's collectives are for a mesh of {spanned[0]}×{spanned[1]}, and no other"
                )
            options = options.replace(mesh=spanned)
        self.options, self.chip, (self.arguments, self.results) = options, options.chip, types_of(main)
        if options.device == "ttnn":
            require_ttnn()
        self._stages = pipeline(options, len(self.signature.writes))
        self.unplanned = Compilation(module, self._stages).run_to("unplanned")
        self.module = self.unplanned.clone().run_to("ttnn").module
        #: The positions of the weights that each call writes, and that stay on the card.
        self.kept = frozenset(kept_weights(entries(self.module)[0], len(self.signature.inputs)))
        if reason := shortfall(self.module, self.chip):
            raise TooLargeError(reason, self)

    @cached_property
    def source(self) -> ModelFile:
        options = self.options
        return model_source(self.module, self.signature, self.chip, traced=options.trace, mesh=options.mesh_shape)

    def _as_simulated(self) -> ModuleOp:
        """TTIR that rounds as the card does. It starts from before the memory plan, which changes no value."""
        return self.unplanned.clone().skip_to("ttnn").run_to("simulated").module

    @cached_property
    def simulator(self) -> Image:
        choices = self.options.given(Group.TARGET, Group.PRECISION), len(self.signature.writes)
        return cached_for_host(f"{choices}\n{self._ttir}", self._as_simulated)

    def uses_ttnn(self) -> bool:
        if self.options.device is None and not has_card():
            _say_once_that_it_is_simulated()
            return False
        return self.options.device != "sim"

    def text(self, stage: str) -> str:
        if stage in ("python", "ttnn"):
            return self.source.text if stage == "python" else to_text(self.module)
        if stage == "simulated":
            return printed(self._as_simulated())
        return printed(Compilation(parse_ttir(self._ttir), self._stages).run_to(stage).module)

    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        found = summary_of(self.module)
        lines = [
            f"{len(found.device_ops):,} ops on the card and {len(found.host_ops):,} on the host, "
            f"{found.weight_bytes / 2**20:,.1f} MiB of weights and {found.activation_bytes / 2**20:,.1f} MiB of "
            "activations in DRAM"
        ]
        reasons = Counter((each.op, each.reason) for each in found.host_ops)
        lines += [f"  host: {count} × {op}: {reason}" for (op, reason), count in reasons.most_common(_REASONS_SHOWN)]
        lines += [f"  and {len(reasons) - _REASONS_SHOWN} more kinds"] * (len(reasons) > _REASONS_SHOWN)
        counts = {"device_ops": len(found.device_ops), "host_ops": len(found.host_ops)}
        return found._asdict() | counts | {"hoisted": [each._asdict() for each in found.host_ops]}, "\n".join(lines)

    def emit(self, folder: Path, weights: Weights) -> None:
        if self.source.sparse:
            raise UnsupportedError(SPARSE_IS_NOT_EMITTED)
        arrays = {self.source.arguments[position]: read(weight) for position, weight in weights.items()}
        write_folder(folder, {"model.py": self.source.text}, {"weights": arrays})

    def report(self, profile: Path | None) -> Report:
        return Report(
            facts_of(self.unplanned.module, self.module, self.options, read_profile(profile) if profile else None)
        )

    def judge(self) -> Judge:
        return Judge(self.chip.architecture, self.options.mesh_shape)

    def check(self, judge: Judge | None = None) -> Rejection | None:
        with nullcontext(judge) if judge else self.judge() as judge:
            return judge(self.module, self.source)

    def errors_by_op(self, arguments: dict[int, Array], weights: Weights) -> list[accuracy.OpError]:
        """A probe makes tensors of its own, which only DRAM is sure to have room for."""
        if self.options.shard or mesh_of(parse_ttir(self._ttir)):
            raise OptionError("errors by op are for a program that is not sharded; compile it for one chip")
        in_dram = self.options.replace(policy="dram", l1_cap=None, layouts=None, trace=None)
        module = plan_memory(self.unplanned.module, in_dram)
        ops, on_card = accuracy.computing_ops(module), self.uses_ttnn()
        results = [*on_host(probed(module, ops, simulate=not on_card), self.options.threads)(arguments, weights)]
        if on_card:
            card = OnCard(model_source(module, self.signature, self.chip, ops, mesh=self.options.mesh_shape))
            results += accuracy.through_ttnn(card, results, arguments, weights)
        return accuracy.compared(ops, results)


class CardOrSimulator(Device):
    """Which of the two is settled at a program's first call, so that compiling needs neither."""

    def load(self, artifact: CardArtifact) -> Executable:
        return _CardExecutable(artifact)


class _CardExecutable(Executable):
    def __init__(self, artifact: CardArtifact) -> None:
        self.artifact, self.kept = artifact, artifact.kept

    @cached_property
    def _runner(self) -> Callable[[dict[int, Array], Weights], Sequence[Array]]:
        card = self.artifact
        threads = card.options.threads
        return OnCard(card.source, threads) if card.uses_ttnn() else load(card.simulator, threads)

    def __call__(self, arguments: dict[int, Array], weights: Weights) -> Sequence[Array]:
        if isinstance(self._runner, OnCard) or not self.kept:
            return self._runner(arguments, weights)
        state = {position: read(weights[position]) for position in self.kept}
        results = self._runner(arguments | state, {n: each for n, each in weights.items() if n not in state})
        count = len(results) - len(writes := self.artifact.signature.writes)
        return [
            *results[:count],
            *(x for position, x in zip(writes, results[count:], strict=True) if position not in state),
        ]

    def warm_up(self) -> None:
        _ = self._runner

    def sync(self) -> None:
        if isinstance(runner := vars(self).get("_runner"), OnCard) and self.kept:
            runner.sync()
