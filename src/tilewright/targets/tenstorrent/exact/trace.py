"""Follows the needs back from the sinks and the state, and finds the ops that must not run in bf16."""

from collections.abc import Sequence
from functools import reduce

from xdsl.dialects import func
from xdsl.ir import BlockArgument, Operation, SSAValue

from tilewright.graph.rewrite import made_by
from tilewright.graph.simplify import splat
from tilewright.ir import host, ttir
from tilewright.ir.functions import returned, updates
from tilewright.ir.tensor import Tensor
from tilewright.targets.tenstorrent.exact import needs, traits
from tilewright.targets.tenstorrent.exact.needs import Need
from tilewright.targets.tenstorrent.exact.sinks import wants_of
from tilewright.targets.tenstorrent.exact.traits import SUMS, TOTALS, Survey, floats_read, is_epsilon, is_layer

#: A result of these has the sign of its operand, and near zero the same relative error.
_ODD = (ttir.Tanh, ttir.Expm1, ttir.Log1P, ttir.Erf, ttir.Asinh, ttir.Atan, ttir.Softsign, ttir.Cbrt, ttir.LeakyRelu)


def _is_counter(x: Tensor) -> bool:
    """Whether it is a scalar argument plus something, as state is that the caller passes back in."""
    made = made_by(x, *SUMS)
    return x.size == 1 and made is not None and any(isinstance(each.value, BlockArgument) for each in made.operands)


def state_of(function: func.FuncOp, written: int, survey: Survey) -> list[Tensor]:
    """The results that a later call reads. A generator's state is in the formats that it chose."""
    results, updated = list(map(Tensor, returned(function))), updates(function)
    holds = {number: survey.resident.get(function.args[position]) for number, position in updated.items()}
    return [
        x
        for number, x in enumerate(results)
        if x.dtype.is_float and (number in updated or number >= len(results) - written or _is_counter(x))
        if not (held := holds.get(number)) or held.format == "f32"
    ]


class Trace:
    def __init__(self, survey: Survey, state: Sequence[Tensor]) -> None:
        self._survey, self._needs = survey, dict[SSAValue, Need]()
        #: The ops that must not run in bf16.
        self.exact: dict[Operation, Need] = {}
        #: Those among them whose results are needed exactly. The rest are only sinks.
        self.suppliers: set[Operation] = set()
        for x in state:
            self._ask(x, needs.STATE)
        for op in reversed(survey.ops):
            self._visit(op)

    def _ask(self, x: Tensor, need: Need) -> bool:
        if suffers := self._survey.suffers(x, need):
            self._needs[x.value] = needs.joined(need, self._needs.get(x.value, need))
        return suffers

    def _keep(self, op: Operation, need: Need) -> None:
        self.exact[op] = need
        for x in floats_read(op):
            self._ask(x, need)

    def _visit(self, op: Operation) -> None:
        if host.IN_F32 in op.attributes:  # an optimizer's formulas, which take their gradients as they come
            self.exact[op] = needs.STATE
            return
        asked = [self._needs[x] for x in op.results if x in self._needs]
        need = reduce(needs.joined, asked) if asked else None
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
        if isinstance(op, ttir.Subtract) and need is needs.MAGNITUDE and 1 in map(splat, terms):
            return True  # an estimate too may be known to stay below 1
        if not isinstance(op, SUMS + TOTALS + traits.PRODUCTS) or any(self._survey[x].is_estimate for x in terms):
            return False
        if isinstance(op, ttir.Add) and need is needs.MAGNITUDE and any(map(is_epsilon, terms)):
            return False
        return isinstance(op, ttir.Subtract) or not all(self._survey[x].is_nonnegative for x in terms)

    def _passes_on(self, op: Operation, need: Need) -> bool:
        """One term that is not zero decides the sign of a total, but hardly its size."""
        keeps_sign = isinstance(op, (*traits.SELECTIONS, *traits.SCALINGS, *_ODD, ttir.Add))
        return keeps_sign or (isinstance(op, TOTALS) and need is needs.SIGN)

    def _fragility(self, op: Operation) -> Need | None:
        """Why the op must be exact though no sink reads it: it returns a fragile value, or does arithmetic on one."""
        for result in op.results:
            is_returned = any(isinstance(use.operation, func.ReturnOp) for use in result.uses)
            if is_returned and (found := self._survey[Tensor(result)].fragility):
                return found
        if is_layer(op) or not (type(op) in ttir.ELEMENTWISE or isinstance(op, traits.PRODUCTS)):
            return None
        if isinstance(op, SUMS):  # it may cancel, as x - floor(x) does
            terms = [self._survey[x] for x in floats_read(op)]
            found = next((each.fragility for each in terms if each.fragility), None)
            return None if any(each.is_estimate for each in terms) else found
        fragilities = [self._survey[x].fragility for x in self._survey.varying(op)]
        return fragilities[0] if fragilities and all(fragilities) else None
