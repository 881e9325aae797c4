"""Stands in for an emitted module, so that the loop for a card can run the simulator's programs."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from tilewright.api.program import Program
from tilewright.frontends.torch.table import to_torch


class _SimulatedModel:
    def __init__(self, program: Program, _device: object, weights: dict[str, Any]) -> None:
        self._program, self.weights = program, weights

    def _prepare(self) -> None:
        """The program does that as it runs."""

    def run(self, state: dict[str, Any]) -> list[Any]:
        self._program(**state)
        return list(state.values())


def simulated(program: Program) -> Any:
    inputs = {each.name: (each.shape, to_torch(each._spec.dtype)) for each in program.inputs}
    return SimpleNamespace(
        INPUTS=inputs,
        WRITTEN=tuple(inputs),
        RESIDENT={name: (dtype,) for name, (_, dtype) in inputs.items()},
        PREPARATIONS=(),
        Model=partial(_SimulatedModel, program),
        upload=lambda x, _device, dtype: x.to(dtype).contiguous().clone(),
        download=lambda x, *_: x.clone(),
    )
