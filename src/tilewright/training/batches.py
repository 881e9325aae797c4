"""The shapes of batch that a step takes: its example's, and those that ``dynamic_shapes`` allows."""

from dataclasses import replace
from typing import Any

from tilewright.errors import CallError
from tilewright.frontends.specializing import Parametric
from tilewright.frontends.torch.convert import convert
from tilewright.frontends.torch.export import TRACING, describe, export
from tilewright.runtime.signature import Signature, check


class Batches:
    def __init__(self, example: dict[str, Any], dynamic_shapes: Any) -> None:
        parameters, inputs, _ = describe(example)
        self.example, self.inputs = Signature(parameters, len(example), inputs, ["tensor"]), inputs
        self._ranges: Parametric | None = None
        if dynamic_shapes is not None:
            # Each shape is traced on its own, so all that is parametric is a function that takes the batch.
            with TRACING:
                taker = convert(export(lambda **_: (), (), example, dynamic_shapes))
            if taker.signature.shapes:
                self._ranges = Parametric(taker.module, taker.signature, ())
                self.inputs = taker.signature.declared

    def signature_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
        """Refuses a batch that the step does not take."""
        tensors, inputs = self.example.tensors(args, kwargs), self.example.inputs
        if self._ranges is not None:
            self._ranges.sizes_for([tuple(x.shape) for x in tensors])
            inputs = tuple(replace(each, shape=tuple(x.shape)) for each, x in zip(inputs, tensors, strict=True))
        for x, wanted in zip(tensors, inputs, strict=True):
            if x.shape[1:] == wanted.shape[1:] and x.shape[:1] != wanted.shape[:1]:
                hint = "give the loader drop_last=True, or compile the step with dynamic_shapes"
                raise CallError(f"{wanted.name} must be {wanted._spec}, not {list(x.shape)}\n  hint: {hint}")
            check(wanted.name, x, wanted._spec)
        return self.example if inputs == self.example.inputs else replace(self.example, inputs=inputs)
