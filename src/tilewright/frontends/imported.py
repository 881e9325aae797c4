"""What every front end gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from tilewright.runtime.signature import Signature
from tilewright.runtime.weights import Weight


@dataclass(frozen=True)
class Imported:
    module: ModuleOp
    signature: Signature
    weights: tuple[Weight, ...]
    #: For parametric TTIR: imports the model again, for sizes that break what that assumes.
    again: "Callable[[Mapping[str, int]], Imported] | None" = None
