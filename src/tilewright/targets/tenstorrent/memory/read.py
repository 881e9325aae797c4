"""Reads a function of the TTNN stage as a graph to plan."""

from collections.abc import Mapping, Sequence

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilewright.ir import ttnn
from tilewright.ir.definition import TableOp
from tilewright.ir.locations import describe, module_path
from tilewright.ir.ttnn import HeldAttr, Place
from tilewright.targets.tenstorrent.choices import l1_limit
from tilewright.targets.tenstorrent.cost import host_seconds
from tilewright.targets.tenstorrent.demands import Refusal, Site, site_of
from tilewright.targets.tenstorrent.memory.graph import Graph, Op, OpCost, OpCosts
from tilewright.targets.tenstorrent.memory.interface import SHARDED
from tilewright.targets.tenstorrent.memory.lifetimes import buffer_of, is_view
from tilewright.targets.tenstorrent.options import CardOptions
from tilewright.targets.tenstorrent.phases import crosses_phases, phases_of


def planned_ops(function: func.FuncOp) -> list[Operation]:
    return [op for op in function.body.block.ops if op.results and not is_view(op)]


def name_of(op: Operation) -> str:
    return module_path(op.location) or describe(op.location)


def pin_of(value: SSAValue | None) -> Place | None:
    owner = None if value is None else buffer_of(value).owner
    pin = owner.attributes.get(ttnn.PINNED) if isinstance(owner, Operation) else None
    return pin.data.place if isinstance(pin, HeldAttr) else None


class _Reader:
    def __init__(self, function: func.FuncOp, options: CardOptions) -> None:
        self.chip, self.ops, self.steps = options.chip, planned_ops(function), OpCosts(traced=options.trace)
        self.phases = phases_of(function) if options.trace else {}
        self.numbers: dict[object, int] = {op: number for number, op in enumerate(self.ops)}
        self.inputs = [tuple({n: None for n in map(self.source, op.operands) if n is not None}) for op in self.ops]
        self.users: list[list[int]] = [[] for _ in self.ops]
        for number, inputs in enumerate(self.inputs):
            for each in inputs:
                self.users[each].append(number)
        self.sites = [self._site(op) for op in self.ops]
        #: The shards that suit each result, if its op and all its users take them.
        self.shards: list[Place | None] = []
        self._tried: dict[object, OpCost | Refusal] = {}

    def source(self, value: SSAValue | None) -> int | None:
        return None if value is None else self.numbers.get(buffer_of(value).owner)

    def _site(self, op: Operation) -> Site | None:
        """With each tensor in DRAM, but for those that the user has placed."""
        if not isinstance(op, TableOp) or isinstance(op, ttnn.ON_HOST):
            return None
        places = [pin_of(value) or ttnn.DRAM for value in (*op.arguments, op.results[0])]
        return site_of(op, self.chip).placed(places[:-1], places[-1])

    def _with(self, number: int, places: Mapping[int | None, Place | None]) -> Site:
        op, site = self.ops[number], self.sites[number]
        assert isinstance(op, TableOp) and site
        pairs = zip((*map(self.source, op.arguments), number), (*site.operands, site.out), strict=True)
        chosen = [places.get(source) or (buffer.place if buffer else ttnn.DRAM) for source, buffer in pairs]
        return site.placed(chosen[:-1], chosen[-1])

    def _refusal(self, number: int, place: Place) -> str | None:
        for each in (number, *self.users[number]):
            # An op with many inputs is a concatenation, which takes all those of one type alike.
            is_one_of_many = each != number and len(self.inputs[each]) > 8
            key = each, self.ops[number].results[0].type if is_one_of_many else number, place
            if key not in self._tried:
                self._tried[key] = self.steps[self._with(each, {number: place})]
            if isinstance(refusal := self._tried[key], Refusal):
                return f"{'its user ' * (each != number)}{self.ops[each].name}: {refusal}"
        return None

    def _is_persistent(self, op: Operation) -> bool:
        has_buffer = ttnn.held_of(op.results[0]) and not isinstance(op, ttnn.IN_PLACE)
        return bool(self.phases and has_buffer) and crosses_phases(op, self.phases)

    def _places(self, number: int) -> tuple[Sequence[Place], str | None]:
        op, site = self.ops[number], self.sites[number]
        if not site or not site.out:
            return [ttnn.DRAM], None
        if pin := pin_of(op.results[0]):
            return [pin], "the option layouts puts it there" if pin == ttnn.DRAM else None
        if self._is_persistent(op):
            return [ttnn.DRAM], "a trace takes it in or gives it out, so it keeps one address in DRAM"
        shards = self._with(number, {each: self.shards[each] for each in self.inputs[number]}).shards()
        why = self._refusal(number, ttnn.L1)
        sharded = [shards] if shards and not self._refusal(number, shards) else []
        return [ttnn.DRAM, *([] if why else [ttnn.L1]), *sharded], why

    def read(self, number: int) -> Op:
        op, site, inputs = self.ops[number], self.sites[number], self.inputs[number]
        places, why = self._places(number)
        self.shards.append(places[-1] if places[-1].is_sharded else None)
        out = site.out if site else None
        sizes = {SHARDED if x.is_sharded else x.kind: out.at(x).l1_bytes(self.chip) if out else 0 for x in places}
        positions: dict[int | None, int] = {each: position for position, each in enumerate(inputs)}
        operands = tuple(positions.get(self.source(value)) for value in getattr(op, "arguments", ()))
        seconds = host_seconds(op) if isinstance(op, func.CallOp) else 0.0
        public = op.name, name_of(op), inputs, tuple(self.users[number]), sizes
        phase = self.phases.get(op, int(isinstance(op, ttnn.COMMITS)))
        return Op(*public, site, seconds, operands, self.shards[-1], why, phase, self._is_persistent(op))


def graph_of(function: func.FuncOp, options: CardOptions) -> Graph:
    """Its ops are the function's `planned_ops`."""
    reader = _Reader(function, options)
    return Graph([reader.read(number) for number in range(len(reader.ops))], l1_limit(options), reader.steps)
