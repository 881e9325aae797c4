"""A program as the planner sees it: ops by number, each with the places that its result may have and what they cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from tilewright.ir import ttnn
from tilewright.ir.ttnn import Place
from tilewright.targets.tenstorrent.cost import total_seconds
from tilewright.targets.tenstorrent.demands import Refusal, Site
from tilewright.targets.tenstorrent.demands.transfers import to_dram
from tilewright.targets.tenstorrent.heap import Event, Tally, events_of, own_peak, tally_of
from tilewright.targets.tenstorrent.memory.interface import DRAM, L1, SHARDED


class OpCost(NamedTuple):
    """What an op costs in time and in L1, with its tensors in given places."""

    events: tuple[Event, ...]
    seconds: float
    #: The L1 that it needs beside its operands.
    peak: int
    #: Its tensors' bytes in DRAM, which settle ties.
    traffic: int
    tally: Tally


@dataclass(frozen=True)
class Op:
    """A `PolicyOp`, with what it takes to cost it."""

    name: str
    path: str
    inputs: tuple[int, ...]
    users: tuple[int, ...]
    #: For each place that its result may have, the bytes that it takes of a core's L1.
    places: Mapping[str, int]
    #: None for an op of the host, which takes ``host_seconds``.
    site: Site | None
    host_seconds: float
    #: For each operand of the site, its position in ``inputs``; None if it is an argument, or not on the card.
    operands: tuple[int | None, ...]
    shards: Place | None
    #: Why its result cannot be in L1.
    why_dram: str | None
    #: Ops run in the order of their phases.
    phase: int
    is_persistent: bool

    @property
    def is_pinned(self) -> bool:
        return DRAM not in self.places

    def place(self, place: str) -> Place:
        return self.shards if place == SHARDED and self.shards else ttnn.L1 if place == L1 else ttnn.DRAM


class OpCosts(dict[Site, OpCost | Refusal]):
    """A cache. Layers repeat, so a model has few distinct sites."""

    def __init__(self, *, traced: bool) -> None:
        self._traced = traced

    def __missing__(self, site: Site) -> OpCost | Refusal:
        try:
            kernels = site.kernels()
        except Refusal as refusal:
            return self.setdefault(site, refusal.with_traceback(None))
        chip, traffic = site.chip, sum(each.bytes for each in site.buffers if each.place == ttnn.DRAM)
        seconds, peak = total_seconds(kernels, chip, traced=self._traced), own_peak(kernels, chip)
        return self.setdefault(site, OpCost(events_of(kernels, chip), seconds, peak, traffic, tally_of(kernels, chip)))


class Graph:
    def __init__(self, ops: Sequence[Op], l1_bytes: int, steps: OpCosts) -> None:
        self.ops, self.l1_bytes, self._steps = tuple(ops), l1_bytes, steps
        self._known: list[dict[tuple[str, ...], OpCost | None]] = [{} for _ in ops]
        self._spills: dict[tuple[int, str], OpCost] = {}

    def step(self, number: int, places: tuple[str, ...]) -> OpCost | None:
        """``places`` are those of its inputs, then its result's. None if the op does not take them together."""
        known = self._known[number]
        if places not in known:
            op = self.ops[number]
            if op.site is None:
                return OpCost((), op.host_seconds, 0, 0, Tally(0, 0, None))
            given = [self.ops[each].place(place) for each, place in zip((*op.inputs, number), places, strict=True)]
            operands = [ttnn.DRAM if position is None else given[position] for position in op.operands]
            step = self._steps[op.site.placed(operands, given[-1])]
            known[places] = step if isinstance(step, OpCost) else None
        return known[places]

    def spill(self, number: int, place: str) -> OpCost:
        if (number, place) not in self._spills:
            op = self.ops[number]
            assert op.site is not None
            self._spills[number, place] = cast(OpCost, self._steps[to_dram(op.site, op.place(place))])
        return self._spills[number, place]

    def floor(self, number: int) -> str:
        """The place that a result can always fall back to."""
        places = self.ops[number].places
        return DRAM if DRAM in places else next(iter(places))
