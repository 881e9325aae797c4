"""Which of a program's pruned weights are quicker to multiply sparsely."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from tilewright.dtypes import F32
from tilewright.graph.sparse.pruned import Candidate, candidates, densities
from tilewright.ir.functions import entries
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Weights
from tilewright.runtime.weights import read
from tilewright.targets.cpu.host import on_host
from tilewright.targets.cpu.machine import Machine

_FEWEST_ELEMENTS, _MARGIN = 1 << 14, 0.8
#: Where a dense weight's element costs 1: an entry, with many vectors and with few; and transposing one of theirs.
_ENTRY, _ENTRY_FOR_FEW, _TRANSPOSING = 3.6, 5, 24


def _is_quicker(candidate: Candidate, density: float, machine: Machine) -> bool:
    weight, is_few = candidate.weight, candidate.vectors < 2 * machine.lanes(F32)
    cost = density * weight.size * (_ENTRY_FOR_FEW if is_few else _ENTRY) + sum(weight.shape) * _TRANSPOSING
    return weight.size >= _FEWEST_ELEMENTS and cost < _MARGIN * weight.size


def worth_sparsifying(module: ModuleOp, weights: Weights, machine: Machine) -> tuple[int, ...]:
    """The numbers of those candidates."""

    def run(counter: ModuleOp, positions: Sequence[int]) -> Sequence[Array]:
        return on_host(counter, None)({number: read(weights[each]) for number, each in enumerate(positions)}, {})

    with assuming(assumptions_of(module)):
        found = zip(candidates(main := entries(module)[0]), densities(main, run), strict=True)
        return tuple(number for number, pair in enumerate(found) if _is_quicker(*pair, machine))
