"""Keeps bf16 away from what must be exact: indices, angles, comparisons, poles, margins and state.

Needs start at the sinks and flow back, until they meet a value that bf16 holds exactly or that is already a layer's
estimate. The ops on the way go to the host where that adds no round trip, and else run in f32.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from tilewright.chips import Chip
from tilewright.graph.rewrite import made_by
from tilewright.ir import host, ttir
from tilewright.ir.control import is_plumbing, read_by
from tilewright.ir.functions import entries, returned, updates
from tilewright.ir.tensor import Tensor
from tilewright.tenstorrent.exact import needs
from tilewright.tenstorrent.exact.needs import Need
from tilewright.tenstorrent.exact.sinks import wants_of
from tilewright.tenstorrent.exact.traits import (
    PRODUCTS,
    SCALINGS,
    SELECTIONS,
    SUMS,
    TOTALS,
    Survey,
    floats_read,
    is_epsilon,
    is_layer,
)
from tilewright.tenstorrent.limits import refusal

#: A result of these has the sign of its operand, and near zero the same relative error.
_ODD = (ttir.Tanh, ttir.Expm1, ttir.Log1P, ttir.Erf, ttir.Asinh, ttir.Atan, ttir.Softsign, ttir.Cbrt, ttir.LeakyRelu)


def _is_counter(x: Tensor) -> bool:
    """Whether it is a scalar argument plus something, as state is that the caller passes back in."""
    made = made_by(x, *SUMS)
    return x.size == 1 and made is not None and any(isinstance(each.value, BlockArgument) for each in made.operands)


def _state(function: func.FuncOp, written: int, survey: Survey) -> list[Tensor]:
    """The results that a later call reads. A generator's state is in the formats that it chose."""
    results, updated = list(map(Tensor, returned(function))), updates(function)
    holds = {number: survey.resident.get(function.args[position]) for number, position in updated.items()}
    return [
        x
        for number, x in enumerate(results)
        if x.dtype.is_float and (number in updated or number >= len(results) - written or _is_counter(x))
        if not (held := holds.get(number)) or held.format == "f32"
    ]


class _Trace:
    """Follows the needs back through a function."""

    def __init__(self, ops: Sequence[Operation], survey: Survey, state: Sequence[Tensor]) -> None:
        self._survey, self._needs = survey, dict[SSAValue, Need]()
        #: The ops that must not run in bf16.
        self.exact: dict[Operation, Need] = {}
        #: Those among them whose results are needed exactly. The rest are only sinks.
        self.suppliers: set[Operation] = set()
        for x in state:
            self._ask(x, needs.STATE)
        for op in reversed(ops):
            self._visit(op)

    def _ask(self, x: Tensor, need: Need) -> bool:
        if suffers := self._survey[x].suffers(need):
            # A sign looks further back than a magnitude does.
            self._needs[x.value] = max(need, self._needs.get(x.value, need), key=lambda n: (*n[:2], n is needs.SIGN))
        return suffers

    def _keep(self, op: Operation, need: Need) -> None:
        self.exact[op] = need
        for x in floats_read(op):
            self._ask(x, need)

    def _visit(self, op: Operation) -> None:
        if host.IN_F32 in op.attributes:  # an optimizer's formulas, which take their gradients as they come
            self.exact[op] = needs.STATE
            return
        need = max((self._needs[x] for x in op.results if x in self._needs), default=None)
        if need and (need.every_bit or self._cancels(op, need)):
            self._keep(op, need._replace(every_bit=True))
            self.suppliers.add(op)
        elif fragility := self._fragility(op):
            self._keep(op, fragility)
        elif need and self._passes_on(op, need):
            for x in floats_read(op):
                self._ask(x, need)
        for x, wanted in wants_of(op, self._survey):
            if self._ask(x, wanted) and wanted.every_bit:
                self.exact.setdefault(op, wanted)

    def _cancels(self, op: Operation, need: Need) -> bool:
        """Whether terms of unlike signs may meet in it. If one is an estimate, so is whatever they leave."""
        terms = floats_read(op)
        if not isinstance(op, SUMS + TOTALS + PRODUCTS) or any(self._survey[x].is_estimate for x in terms):
            return False
        if isinstance(op, ttir.Add) and need is needs.MAGNITUDE and any(map(is_epsilon, terms)):
            return False
        return isinstance(op, ttir.Subtract) or not all(self._survey[x].is_nonnegative for x in terms)

    def _passes_on(self, op: Operation, need: Need) -> bool:
        """One term that is not zero decides the sign of a total, but hardly its size."""
        return isinstance(op, (*SELECTIONS, *SCALINGS, *_ODD, ttir.Add)) or (
            isinstance(op, TOTALS) and need is needs.SIGN
        )

    def _fragility(self, op: Operation) -> Need | None:
        """That of a value which it returns, or does arithmetic on with nothing coarser."""
        for result in op.results:
            is_returned = any(isinstance(use.operation, func.ReturnOp) for use in result.uses)
            if is_returned and (found := self._survey[Tensor(result)].fragility):
                return found
        if is_layer(op) or not (type(op) in ttir.ELEMENTWISE or isinstance(op, PRODUCTS)):
            return None
        operands = [self._survey[x] for x in self._survey.varying(op)]
        found = next((each.fragility for each in operands if each.fragility), None)
        if isinstance(op, SUMS):  # it may cancel, as x - floor(x) does
            return None if any(each.is_estimate for each in operands) else found
        return found if all(each.fragility for each in operands) else None


def _for_host(ops: Sequence[Operation], survey: Survey, trace: _Trace, chip: Chip) -> dict[Operation, Need]:
    """The host is exact in every op, so it takes those that come before any layer or that border on its own work."""
    moved: dict[Operation, Need] = {}
    early: dict[object, Need] = {}

    def may_move(op: Operation) -> bool:
        return bool(op.operands) and not isinstance(op, ttir.MESH_OPS) and host.IN_F32 not in op.attributes

    def is_on_host(op: object) -> bool:
        if not isinstance(op, Operation) or isinstance(op, (func.ReturnOp, *ttir.MESH_OPS)):
            return False
        return op in moved or op.parent is not ops[0].parent or refusal(op, chip) is not None

    for op in reversed(ops):
        need = trace.exact.get(op)
        if need and op in trace.suppliers and survey[Tensor(op.results[0])].layers <= need.layers:
            early[op] = need
        if op in early:  # whatever it reads comes along, or that would go to the card and back
            early |= {x.owner: early[op] for x in read_by(op) if x.owner not in early}
        users = (use.operation for result in op.results for use in result.uses)
        # Even in f32, the card's multiplier reads only some of the bits.
        if may_move(op) and (op in early or (need and (isinstance(op, PRODUCTS) or all(map(is_on_host, users))))):
            moved[op] = need or early[op]
    for op in filter(may_move, ops):
        if op in trace.exact and op not in moved:
            sources = [x for x in read_by(op) if x not in survey.fixed]
            made = [x.owner for x in sources if x in survey.resident or not isinstance(x, BlockArgument)]
            if made and all(map(is_on_host, made)):
                moved[op] = trace.exact[op]
    return moved


@dataclass(frozen=True)
class KeepExact(ModulePass):
    name = "keep-exact"
    chip: Chip
    #: How many of the last results are new values of arguments, whether or not they are tagged so.
    written: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in entries(op):
            ops = [each for each in list(function.body.block.ops)[:-1] if not is_plumbing(each)]
            survey = Survey(function, ops)
            trace = _Trace(ops, survey, _state(function, self.written, survey))
            moved = _for_host(ops, survey, trace, self.chip)
            for each, need in (trace.exact | moved).items():
                if each.operands and refusal(each, self.chip) is None:
                    each.attributes[host.SHOULD_HOIST if each in moved else host.WHY_F32] = StringAttr(need.reason)
