"""Which of a program's pruned weights are quicker to multiply sparsely."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from tilewright.graph.sparse.pruned import Candidate, candidates, densities
from tilewright.ir.functions import entries
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Weights
from tilewright.runtime.weights import read
from tilewright.targets.cpu.host import on_host
from tilewright.targets.cpu.machine import Machine

_FEWEST_ELEMENTS = 1 << 14


def _is_quicker(candidate: Candidate, density: float, machine: Machine) -> bool:
    """In cycles for each element of the weight."""
    return density < 0.35 and candidate.weight.size >= _FEWEST_ELEMENTS


def worth_sparsifying(module: ModuleOp, weights: Weights, machine: Machine) -> tuple[int, ...]:
    """The numbers of those candidates."""

    def run(counter: ModuleOp, positions: Sequence[int]) -> Sequence[Array]:
        return on_host(counter, None)({number: read(weights[each]) for number, each in enumerate(positions)}, {})

    with assuming(assumptions_of(module)):
        found = zip(candidates(main := entries(module)[0]), densities(main, run), strict=True)
        return tuple(number for number, pair in enumerate(found) if _is_quicker(*pair, machine))
