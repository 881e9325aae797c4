"""What a step reads and writes of a torch model and its optimizer."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch

from tilewright.api.training.optimizers import STEP
from tilewright.dtypes import Spec
from tilewright.runtime.watch import Watch
from tilewright.runtime.weights import LiveWeight, new_serial_number
from tilewright.targets.interface import StateLayout


class OptimizerState:
    """Torch makes a parameter's state at its first step. Until then, zeros are kept here."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._zeros = optimizer, dict[tuple[torch.Tensor, str], torch.Tensor]()

    def has(self, parameter: torch.Tensor, name: str) -> bool:
        return self._optimizer.state.get(parameter, {}).get(name) is not None

    def find(self, parameter: torch.Tensor, name: str) -> Any:
        if self.has(parameter, name):
            self._zeros.pop((parameter, name), None)
            return self._optimizer.state[parameter][name]
        if (parameter, name) not in self._zeros:
            with torch.inference_mode(False):
                like = torch.zeros((), dtype=torch.float32) if name == STEP else parameter.detach()
                self._zeros[parameter, name] = torch.zeros_like(like)
        return self._zeros[parameter, name]

    def hand_over(self, trained: Callable[[], Collection[int]]) -> None:
        """After a step, for the parameters that it has trained, which go by their ids."""
        ids = trained() if self._zeros else ()
        for parameter, name in [key for key in self._zeros if id(key[0]) in ids]:
            self._optimizer.state[parameter][name] = self._zeros.pop((parameter, name))


class Staged:
    """The host's copy of what a device keeps. It is made again when the user changes the model's own tensor."""

    def __init__(self, source: LiveWeight, layout: StateLayout, *, is_frozen: bool) -> None:
        self._source, self._layout, self._is_frozen = source, layout, is_frozen
        self.name, self.spec = source.name, Spec(layout.held_shape(source.spec.shape), source.spec.dtype)
        self._watch, self._seen = Watch(), dict[int, Hashable]()
        self._copy: Any = None
        self._serial = 0

    def _is_changed(self) -> bool:
        return self._watch.stamps({0: self._source}) != self._seen

    def refresh(self) -> None:
        if self._is_changed():
            self._seen, self._serial = self._watch.stamps({0: self._source}), new_serial_number()
            with torch.inference_mode(False):
                own = self._layout.to_device(self._source.tensor().detach())
                self._copy = own.clone(memory_format=torch.contiguous_format)

    def tensor(self) -> Any:
        if self._copy is None or not self._is_frozen:
            self.refresh()
        return self._copy

    @property
    def serial(self) -> int:
        self.tensor()
        return self._serial

    def write_back(self) -> None:
        """Unless the user has since changed the model's own, which then counts."""
        if self._copy is not None and not self._is_changed():
            values = self._layout.from_device(self._copy, self._source.spec.shape)
            if self._source.assign is None:
                self._source.tensor().detach().copy_(values)
            else:
                self._source.assign(values.clone())
            self._seen = self._watch.stamps({0: self._source})
        self.refresh()
