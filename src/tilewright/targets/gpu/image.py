"""A program for a GPU apart from its weights: its kernels, and the plan that launches them."""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.runtime.executable import Entries
from tilewright.targets.sizes import Shapes, evaluator
from tilewright.targets.timing import KernelFacts

#: In a plan, a number that depends on sizes is a dict of this key, with the text of its formula.
FORMULA = "formula"


class Kernel(NamedTuple):
    symbol: str
    text: str
    #: What an assembler is given, if that is not the text; and what the driver is, which a simulator may do without.
    bytecode: bytes = b""
    binary: bytes = b""
    #: What else a launch must know.
    facts: Mapping[str, Any] = {}


def _changed(data: Any, change: Callable[[dict[str, Any]], Any]) -> Any:
    return json.loads(json.dumps(data), object_hook=change)


@dataclass(frozen=True)
class Image(Entries):
    """Its specs are those for one set of sizes."""

    #: As `replay` describes it. The next two lists go by the positions of its kernels.
    plan: dict[str, Any]
    code: list[Kernel]
    kernels: list[KernelFacts]
    constants: list[bytes]
    #: As for `Timed`.
    calls: list[tuple[int, str]]
    #: Each result that is written over an argument, with that argument's position.
    updates: list[list[int]]
    shapes: Shapes | None
    sizes: Mapping[str, int]

    @property
    def fingerprints(self) -> set[str]:
        return {kernel.fingerprint for kernel in self.kernels}

    def settled_plan(self) -> dict[str, Any]:
        """With numbers for its formulas."""
        if self.shapes is None:
            return self.plan | {"sizes": []}
        value, sizes = evaluator(self.sizes), [self.sizes[name] for name in self.shapes.parameters]
        return {**_changed(self.plan, lambda x: value(x[FORMULA]) if FORMULA in x else x), "sizes": sizes}

    def at(self, sizes: Mapping[str, int]) -> "Image | None":
        """The same code for other sizes; or None if it has taken something for granted that they break."""
        assert self.shapes
        specs = self.shapes.specs_at(evaluator(sizes), self)
        return specs and replace(self, arguments=specs[0], results=specs[1], sizes=dict(sizes))

    def with_places(self, respell: Callable[[str], str]) -> "Image":
        plan = _changed(self.plan, lambda x: x | {"checks": [*map(respell, x["checks"])]} if "checks" in x else x)
        return replace(self, plan=plan, calls=[(kernel, respell(place)) for kernel, place in self.calls])

    def to_bytes(self) -> bytes:
        fields = self.to_json() | {"shapes": self.shapes and vars(self.shapes)}
        return json.dumps(fields, default=lambda data: base64.b64encode(data).decode()).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Image":
        fields = cls.read_fields(json.loads(data))
        fields["code"] = [Kernel(*x[:2], *map(base64.b64decode, x[2:4]), x[4]) for x in fields["code"]]  # type: ignore[call-arg]
        fields["kernels"] = [KernelFacts(*each) for each in fields["kernels"]]
        fields["constants"] = list(map(base64.b64decode, fields["constants"]))
        fields["calls"] = [tuple(each) for each in fields["calls"]]
        fields["shapes"] = fields["shapes"] and Shapes(**fields["shapes"])
        return cls(**fields)
