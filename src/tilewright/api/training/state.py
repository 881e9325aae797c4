"""What a step reads and writes of a torch model and its optimizer."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.api.training.optimizers import STEP
from tilewright.dtypes import Shape, Spec
from tilewright.ir.ttnn import TILE_SIDE
from tilewright.runtime.watch import Watch
from tilewright.runtime.weights import LiveWeight, new_serial_number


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


@dataclass(frozen=True)
class Arrangement:
    """How a card holds a tensor. In tiles, each 3×3 filter would be padded to 32×32, so filters become one matrix."""

    shape: Shape

    @property
    def _is_filter(self) -> bool:
        return len(self.shape) > 2 and max(self.shape[2:]) < TILE_SIDE

    @property
    def _order(self) -> Shape:
        """The taps, the inputs and then the outputs, as a product with patches takes them."""
        return (*range(2, len(self.shape)), 1, 0) if self._is_filter else tuple(range(len(self.shape)))

    @property
    def held(self) -> Shape:
        return (torch.Size(self.shape[1:]).numel(), self.shape[0]) if self._is_filter else self.shape

    def to_card(self, x: Any) -> Any:
        """This and `from_card` take a torch tensor or a `Tensor`."""
        return x.permute(*self._order).reshape(*self.held) if self._is_filter else x

    def from_card(self, x: Any) -> Any:
        if not self._is_filter:
            return x
        return x.reshape(*(self.shape[dim] for dim in self._order)).permute(
            *map(self._order.index, range(len(self.shape)))
        )


class Staged:
    """The host's copy of what a card keeps. It is made again when the user changes the model's own tensor."""

    def __init__(self, source: LiveWeight, *, is_frozen: bool) -> None:
        self._source, self._arrangement, self._is_frozen = source, Arrangement(source.spec.shape), is_frozen
        self.name, self.spec = source.name, Spec(self._arrangement.held, source.spec.dtype)
        self._watch, self._seen = Watch(), dict[int, Hashable]()
        self._copy: Any = None
        self._serial = 0

    def _is_changed(self) -> bool:
        return self._watch.stamps({0: self._source}) != self._seen

    def refresh(self) -> None:
        if self._is_changed():
            self._seen, self._serial = self._watch.stamps({0: self._source}), new_serial_number()
            with torch.inference_mode(False):
                own = self._arrangement.to_card(self._source.tensor().detach())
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
            values = self._arrangement.from_card(self._copy)
            if self._source.assign is None:
                self._source.tensor().detach().copy_(values)
            else:
                self._source.assign(values.clone())
            self._seen = self._watch.stamps({0: self._source})
        self.refresh()
