"""The part of a program that is for a card: its TTNN, and the ways to run that."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import OptionError, ResourceError
from tilewright.ir.functions import entries, kept_weights
from tilewright.ir.mesh import mesh_of
from tilewright.ir.text import parse_ttir, to_text
from tilewright.options import CARD_STAGES, PLANNING, Options
from tilewright.runtime import cache as code_cache
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Executable
from tilewright.runtime.limits import threads_for
from tilewright.runtime.saved import Saved
from tilewright.runtime.weights import Weight, read
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.machine import host
from tilewright.targets.cpu.pipeline import compile_module, exclusively, lower_for_card, planned, printed
from tilewright.targets.tenstorrent import accuracy
from tilewright.targets.tenstorrent.card import OnCard, has_card, require_ttnn
from tilewright.targets.tenstorrent.emit.folder import write_folder
from tilewright.targets.tenstorrent.emit.source import Source, model_source
from tilewright.targets.tenstorrent.memory.lifetimes import shortfall
from tilewright.targets.tenstorrent.mock.judge import Judge, Rejection
from tilewright.targets.tenstorrent.profile import Timing
from tilewright.targets.tenstorrent.report import Report
from tilewright.targets.tenstorrent.report.facts import facts_of
from tilewright.targets.tenstorrent.simulate import probed, simulated


@cache
def _say_once_that_it_is_simulated() -> None:
    warnings.warn('there is no Tenstorrent card, so this runs on a simulator; device="sim" asks for that', stacklevel=7)


class TooLargeError(ResourceError):
    """The card lacks the DRAM. A report can still say where it would go."""

    def __init__(self, reason: str, lowered: "Lowered | None" = None) -> None:
        super().__init__(reason)
        self.lowered = lowered

    def __reduce__(self) -> Any:
        return TooLargeError, self.args


class Lowered:
    """A TTNN module. It needs no weights, and what only running needs is made on first use."""

    def __init__(self, saved: Saved, module: ModuleOp, options: Options) -> None:
        assert options.chip is not None
        self._ttir, self.signature, self.options, self.chip = saved.ttir, saved.signature, options, options.chip
        if options.device == "ttnn":
            require_ttnn()
        self.unplanned = lower_for_card(module, options, "unplanned", len(self.signature.writes))
        self.module = planned(self.unplanned, options)
        #: The positions of the weights that each call writes, and that stay on the card.
        self.kept = frozenset(kept_weights(entries(self.module)[0], len(self.signature.inputs)))
        if reason := shortfall(self.module, self.chip):
            raise TooLargeError(reason, self)

    @cached_property
    def source(self) -> Source:
        return model_source(
            self.module, self.signature, self.chip, traced=bool(self.options.trace), mesh=self.options.mesh_shape
        )

    @property
    def _unplanned_options(self) -> Options:
        """A plan moves values, and changes none."""
        return replace(self.options, **dict.fromkeys((*PLANNING, "freeze")))

    @cached_property
    def simulation(self) -> Image:
        key = code_cache.key(f"{self._unplanned_options.to_json()}\n{self._ttir}", host())
        if (image := code_cache.fetch(key)) is None:
            with exclusively():
                module = simulated(self.unplanned)
            code_cache.store(key, image := compile_module(module, host()))
        return image

    def uses_ttnn(self) -> bool:
        if self.options.device is None and not has_card():
            _say_once_that_it_is_simulated()
            return False
        return self.options.device != "sim"

    def text(self, module: ModuleOp, stage: str) -> str:
        """``module`` is the TTIR that this came from, and is used up."""
        if stage not in CARD_STAGES:
            raise OptionError(f"there is no stage {stage!r}; for a card the stages are: {', '.join(CARD_STAGES)}")
        if stage == "python":
            return self.source.text
        if stage == "ttnn":
            return to_text(self.module)
        if stage == "simulated":
            return printed(simulated(self.unplanned))
        return printed(lower_for_card(module, self.options, stage, len(self.signature.writes)))

    def emit(self, folder: Path, weights: Mapping[int, Weight]) -> None:
        arrays = {self.source.arguments[position]: read(weight) for position, weight in weights.items()}
        write_folder(folder, {"model.py": self.source.text}, arrays)

    def report(self, profile: Sequence[Timing] | None) -> Report:
        return Report(facts_of(self.unplanned, self.module, self.options, profile))

    def check(self, judge: Judge) -> Rejection | None:
        return judge(self.module, self.source)

    def per_op(self, arguments: dict[int, Array], weights: dict[int, Weight]) -> list[accuracy.OpError]:
        """A probe makes tensors of its own, which only DRAM is sure to have room for."""
        if self.options.shard or mesh_of(parse_ttir(self._ttir)):
            raise OptionError("errors by op are for a program that is not sharded; compile it for one chip")
        module = planned(self.unplanned, replace(self._unplanned_options, policy="dram"))
        ops, on_card = accuracy.computing_ops(module), self.uses_ttnn()
        image = compile_module(probed(module, ops, simulate=not on_card), host())
        results = [*Executable(image, threads_for(self.options.threads))(arguments, weights)]
        if on_card:
            card = OnCard(model_source(module, self.signature, self.chip, ops, mesh=self.options.mesh_shape))
            results += accuracy.through_ttnn(card, results, arguments, weights)
        return accuracy.compared(ops, results)


class CardExecutable:
    """Called as an `Executable` is, on a card or on the simulator."""

    def __init__(self, lowered: Lowered) -> None:
        self.lowered, self.kept = lowered, lowered.kept

    @cached_property
    def _runner(self) -> Executable | OnCard:
        if self.lowered.uses_ttnn():
            return OnCard(self.lowered.source)
        return Executable(self.lowered.simulation, threads_for(self.lowered.options.threads))

    def unbound(self) -> "CardExecutable":
        return CardExecutable(self.lowered)

    def __call__(self, arguments: dict[int, Array], weights: dict[int, Weight]) -> Sequence[Array]:
        """It gives no new values for the state that it keeps."""
        if isinstance(self._runner, OnCard) or not self.kept:
            return self._runner(arguments, weights)
        state = {position: read(weights[position]) for position in self.kept}
        results = self._runner(arguments | state, {n: each for n, each in weights.items() if n not in state})
        count = len(results) - len(writes := self.lowered.signature.writes)
        return [
            *results[:count],
            *(x for position, x in zip(writes, results[count:], strict=True) if position not in state),
        ]

    def load(self) -> None:
        """Does now what the first call would do at length."""
        _ = self._runner

    def sync(self) -> None:
        if isinstance(runner := vars(self).get("_runner"), OnCard) and self.kept:
            runner.sync()
