"""From an e-graph to the program that a target estimates to be fastest."""

import math
from collections.abc import Hashable, Iterator
from itertools import chain

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilewright.egraph.extract import Choice, Selection, bottom_up, cost_of, extract, needed
from tilewright.errors import InvalidIRError
from tilewright.graph.algebra.costs import CostModel, bytes_of, product_sizes
from tilewright.ir.changes import record
from tilewright.ir.definition import TableOp
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.equivalence import EGRAPH, Equivalences, graph_in, inputs_of
from tilewright.ir.functions import weights
from tilewright.ir.host import must_run
from tilewright.ir.locations import describe
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass

#: An estimate is rough. So a change must save this share of what it replaces, and all together this share of the whole.
_LOCAL_MARGIN, _WHOLE_MARGIN = 0.05, 0.02
#: Work on weights is done once. This only makes the cheaper of two such forms win.
_SECONDS_A_PREPARED_BYTE = 1e-18


class Extraction:
    """Numbers an e-graph's classes, and lists each one's members with the oldest first."""

    def __init__(self, function: func.FuncOp) -> None:
        self._graph = graph = Equivalences(function)
        self._ops, self.classes = graph.ops(), graph.classes()
        self.numbers = {each: number for number, each in enumerate(self.classes)}
        ages = {op: age for age, op in enumerate(self._ops, 1)}
        self.members = [sorted(graph.members(each), key=lambda x: ages.get(x.owner, 0)) for each in self.classes]  # type: ignore[arg-type]
        self.choices = [[Choice(0, self._args(each.owner)) for each in members] for members in self.members]
        self._effects = [op for op in self._ops if must_run(op) or not op.results]
        self.roots = [number for op in (*self._effects, graph.end) for number in self._args(op)]
        everything = range(len(self.classes))
        self.original = bottom_up(self.choices, everything, (), lambda n, k, _: ages.get(self.members[n][k].owner, 0))  # type: ignore[arg-type]
        if not self.original.keys() >= {*self.roots}:
            raise diagnostic(InvalidIRError, graph.graph.location, "a result of the e-graph depends only on itself")
        given = set(weights(function))
        ways = [
            [choice for x, choice in zip(members, choices, strict=True) if x in given or x.owner in ages]
            for members, choices in zip(self.members, self.choices, strict=True)
        ]
        #: The classes that depend only on weights.
        self.fixed = set(bottom_up(ways, everything, (), lambda *_: 0))

    @property
    def fixed_classes(self) -> set[SSAValue]:
        return {self.classes[each] for each in self.fixed}

    def _args(self, op: object) -> tuple[int, ...]:
        return tuple(self.numbers[each] for each in inputs_of(op)) if isinstance(op, Operation) else ()

    def bypassed(self) -> dict[Operation, float]:
        """The ops of the original that even `original` lacks, as ``log(exp(a))`` is lost to ``a``, with their costs."""
        kept = {self.members[n][k].owner for n, k in needed(self.choices, self.original, self.roots).items()}
        pairs = zip(chain(*self.members), chain(*self.choices), strict=True)
        costs = {member.owner: choice.cost for member, choice in pairs}
        return {op: costs[op] for op in self._graph.original_ops() if op.results and op not in kept}

    def price(self, model: CostModel) -> None:
        known: dict[Hashable, float] = {}

        def seconds(member: SSAValue, choice: Choice) -> float:
            if not isinstance(op := member.owner, TableOp):
                return 0
            if self.fixed.issuperset(choice.args):
                return _SECONDS_A_PREPARED_BYTE * (bytes_of(member) + math.prod(product_sizes(op) or [1]))
            is_fixed = tuple(self.numbers[each] in self.fixed for each in op.operands)
            if (key := (type(op), is_fixed, *op.operand_types, *op.result_types, *op.properties.items())) not in known:
                known[key] = model(op, is_fixed)
            return known[key]

        for members, choices in zip(self.members, self.choices, strict=True):
            choices[:] = [each._replace(cost=seconds(x, each)) for x, each in zip(members, choices, strict=True)]

    def _in_order(self, chosen: Selection) -> Iterator[Operation]:
        """That of the original, with each new op just before its first use."""
        makers = {self.classes[number]: self.members[number][each].owner for number, each in chosen.items()}
        old = {self.members[n][k].owner for n, k in needed(self.choices, self.original, self.roots).items()}
        effects, wanted = set(self._effects), list[object]()
        for op in self._ops:
            wanted += [op] if op in effects else [makers.get(self._graph.class_of(x)) for x in op.results if op in old]
        done: set[object] = set()
        pending = [*wanted, *map(makers.get, self._graph.end.operands)][::-1]
        while pending:
            if not isinstance(top := pending[-1], Operation) or top in done:
                pending.pop()
            elif missing := [x for y in inputs_of(top) if isinstance(x := makers[y], Operation) and x not in done]:
                pending += missing[::-1]
            else:
                done.add(top)
                yield top

    def keep(self, chosen: Selection) -> None:
        """Puts those members in the place of the e-graph."""
        graph, chosen = self._graph.graph, needed(self.choices, chosen, self.roots)
        ops, outer = list(self._in_order(chosen)), graph.parent
        assert outer is not None
        for number, each in chosen.items():
            self.classes[number].replace_all_uses_with(self.members[number][each])
        outer.insert_ops_before(list(map(self._graph.block.detach_op, ops)), graph)
        for result, value in zip(graph.results, self._graph.end.operands, strict=True):
            result.replace_all_uses_with(value)
        outer.erase_op(graph, safe_erase=False)


class Extract(Pass):
    """Keeps the program in an e-graph that the target estimates to be fastest, or else the original."""

    name = "extract"
    takes, gives = EGRAPH, PARAMETRIC_GRAPH
    model: CostModel

    def apply_to(self, function: func.FuncOp) -> None:
        if not graph_in(function):
            return
        (found := Extraction(function)).price(self.model)
        original = needed(found.choices, found.original, found.roots)
        chosen = extract(found.choices, found.roots, found.original, _LOCAL_MARGIN)
        if cost_of(found.choices, chosen) >= cost_of(found.choices, original) * (1 - _WHOLE_MARGIN):
            chosen = original
        bypassed = found.bypassed()
        replaced = (found.members[n][k].owner for n, k in sorted(original.items()) if chosen.get(n, k) != k)
        changed = [op for op in (*bypassed, *replaced) if isinstance(op, Operation)]
        places = dict.fromkeys(describe(op.location) or "an op" for op in changed)
        before, after = cost_of(found.choices, original) + sum(bypassed.values()), cost_of(found.choices, chosen)
        gain = f"is estimated to be {before / after:.2f} times as fast" if after else "needs no work"
        verdict = f"the result {gain}" if changed else "nothing was estimated to be faster, so the program is as it was"
        record(function, *(f"{each}: computed another way" for each in places), f"saturate: {verdict}")
        found.keep(chosen)
