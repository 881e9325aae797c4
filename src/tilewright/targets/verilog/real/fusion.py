"""Fuses nests as suits hardware, where each stored tensor is a memory and each rounding is logic."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir.locations import fused
from tilewright.loops.affine import unflatten, variables
from tilewright.loops.expr import (
    CONSTANT,
    GUARD,
    LOAD,
    Expr,
    Storage,
    loads,
    make,
    replaced,
    substitute,
    unguarded_loads,
    walk,
)
from tilewright.loops.nest import Flow, Nest, Step, with_producers
from tilewright.targets.verilog.real.kernels import TOTAL

_LARGEST_BODY = 160


class Group(NamedTuple):
    """A formula, and any fold whose `TOTAL` it takes. The two nests have one result."""

    formula: Nest
    fold: Nest | None = None


def _size(body: Expr) -> int:
    return sum(1 for _ in walk(body))


def without_views(flow: Flow) -> Flow:
    """A nest that only moves elements becomes the addresses of its readers."""
    views, steps = dict[Storage, Nest](), list[Step]()
    for step in flow.steps:
        if isinstance(step, Nest):
            step = replace(step, body=with_producers(step.body, views))
            moves = all(x.op in (GUARD, CONSTANT) or (x.op == LOAD and not x.args) for x in walk(step.body))
            if moves and not step.combiner and _size(step.body) <= _LARGEST_BODY:
                views[step.result.storage] = step
        steps.append(step)
    return flow.with_steps(steps)


def _inlined(producer: Nest, load: Expr, reader: Nest) -> Expr:
    """The producer's body at the element that is loaded. Any reduction of its own follows the reader's dimensions."""
    indices = *unflatten(load.data.offset, producer.shape), *variables(producer.reduction, len(reader.shape))
    return substitute(producer.body, dict(enumerate(indices)))


class _Fuser:
    def __init__(self, nests: Sequence[Nest], kept: Collection[Storage], format_of: Callable[[Nest], Hashable]) -> None:
        self.nests, self._kept, self._format_of = {nest.result.storage: nest for nest in nests}, kept, format_of
        self.folds: dict[Storage, Nest] = {}
        self._readers = defaultdict[Storage, set[Storage]](set)
        for nest in nests:
            for storage in nest.reads:
                self._readers[storage].add(nest.result.storage)

    def _only_use(self, producer: Nest) -> tuple[Nest, Expr] | None:
        """Its one reader and the load, if that reads no element twice and wants the same format."""
        if (storage := producer.result.storage) in self._kept or len(self._readers[storage]) != 1:
            return None
        reader = self.nests[next(iter(self._readers[storage]))]
        uses = [each for each in loads(reader.body) if each.data.array.storage is storage]
        is_move = reader.body in uses and not reader.combiner
        is_alike = is_move or self._format_of(reader) == self._format_of(producer)
        return (
            (reader, uses[0])
            if len(uses) == 1 and not uses[0].args and reader.points <= storage.size and is_alike
            else None
        )

    def _merge(self, producer: Nest, reader: Nest, body: Expr) -> None:
        location = fused(
            [reader.location, producer.location] if reader.combiner else [producer.location, reader.location]
        )
        self.nests[reader.result.storage] = replace(reader, body=body, location=location)
        del self.nests[producer.result.storage]
        for storage in producer.reads:
            self._readers[storage] ^= {producer.result.storage}
            self._readers[storage].add(reader.result.storage)

    def inline_maps(self, *, into_folds: bool) -> None:
        """Each unit of a fold gets a copy of its term, so a function or a division stays out."""
        for storage in reversed(list(self.nests)):
            producer = self.nests[storage]
            if producer.combiner or storage in self.folds or not (use := self._only_use(producer)):
                continue
            is_costly = any(x.op.startswith("math.") or x.op == "arith.divf" for x in walk(producer.body))
            fits = _size(producer.body) + _size(use[0].body) <= _LARGEST_BODY
            if fits and (into_folds and not is_costly if use[0].combiner else not into_folds):
                self._merge(producer, use[0], replaced(use[0].body, use[1], _inlined(producer, use[1], use[0])))

    def join_folds(self) -> None:
        """A fold's reader takes its total before it is stored."""
        for producer in [nest for nest in self.nests.values() if nest.combiner]:
            if (use := self._only_use(producer)) and not use[0].combiner and use[0].result.storage not in self.folds:
                reader, load = use
                if load in unguarded_loads(reader.body):
                    fold = replace(producer, result=reader.result, body=_inlined(producer, load, reader))
                    self.folds[reader.result.storage] = fold
                    self._merge(producer, reader, replaced(reader.body, load, make(TOTAL, (), load.dtype)))

    def groups(self) -> list[Group]:
        def alone(nest: Nest) -> Group:
            return Group(Nest(nest.result, make(TOTAL, (), nest.body.dtype), location=nest.location), nest)

        return [alone(nest) if nest.combiner else Group(nest, self.folds.get(x)) for x, nest in self.nests.items()]


def fuse(nests: Sequence[Nest], kept: Collection[Storage], format_of: Callable[[Nest], Hashable]) -> list[Group]:
    fuser = _Fuser(nests, kept, format_of)
    fuser.inline_maps(into_folds=False)
    # A map between two folds joins the first, where there is one copy of it.
    totals = {nest.result.storage for nest in nests if nest.combiner}
    held = {x for x, nest in fuser.nests.items() if not totals.isdisjoint(nest.reads) and x not in totals}
    fuser = _Fuser(list(fuser.nests.values()), {*kept, *held}, format_of)
    fuser.inline_maps(into_folds=True)
    fuser.join_folds()
    return fuser.groups()
