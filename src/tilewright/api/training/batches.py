"""The shapes of batch that a step takes: its example's, and those that ``dynamic_shapes`` allows."""

from dataclasses import replace
from typing import Any

from tilewright.errors import CallError
from tilewright.frontends.specializing import Parametric
from tilewright.frontends.torch.convert import convert
from tilewright.frontends.torch.examples import Example, describe
from tilewright.frontends.torch.trace import trace
from tilewright.runtime.signature import check


class Batches:
    def __init__(self, batch: dict[str, Any], dynamic_shapes: Any) -> None:
        self.example = describe(batch, len(batch), dynamic_shapes)
        self.inputs, self._ranges = self.example.signature.inputs, None
        if any(self.example.dims):
            # The step's own code may serve fewer sizes than were declared, as a function that only takes them does not.
            taker = convert(trace(lambda *_: (), self.example))
            if taker.signature.shapes:
                self._ranges = Parametric(taker.module, taker.signature, ())
                self.inputs = taker.signature.declared

    def example_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example:
        """Refuses a batch that the step does not take."""
        tensors, inputs = self.example.signature.tensors(args, kwargs), self.example.signature.inputs
        if self._ranges is not None:
            self._ranges.sizes_for([tuple(x.shape) for x in tensors])
            inputs = tuple(replace(each, shape=tuple(x.shape)) for each, x in zip(inputs, tensors, strict=True))
        for x, wanted in zip(tensors, inputs, strict=True):
            if x.shape[1:] == wanted.shape[1:] and x.shape[:1] != wanted.shape[:1]:
                hint = "give the loader drop_last=True, or compile the step with dynamic_shapes"
                raise CallError(f"{wanted.name} must be {wanted._spec}, not {list(x.shape)}\n  hint: {hint}")
            check(wanted.name, x, wanted._spec)
        return self.example.like(tensors)
