"""Imports a model whose shapes vary. The front end's own lowerings run once, on symbolic sizes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewright.dtypes import Shape
from tilewright.errors import Error
from tilewright.frontends.imported import Imported
from tilewright.ir.parameters.assumptions import Assumptions, assuming
from tilewright.ir.parameters.dialect import declared
from tilewright.ir.parameters.expression import parameter
from tilewright.ir.parameters.sizes import is_symbolic, size_of
from tilewright.runtime.signature import Input
from tilewright.runtime.structure import with_sizes

#: Imports the model with each parameter standing for a size, which may be symbolic.
Import = Callable[[Mapping[str, Any]], Imported]


def parameter_sizes(names: Iterable[str]) -> dict[str, Any]:
    return {name: size_of(parameter(name)) for name in names}


def parametric(
    assumptions: Assumptions, at: Import, again: Import, shapes: Sequence[Shape], example: tuple[Input, ...]
) -> Imported:
    """Where some lowering cannot work on symbols, the TTIR is that of the example, and assumes its sizes."""
    sizes = parameter_sizes(assumptions.ranges)
    with assuming(assumptions):
        try:
            imported = at(sizes)
        except (Error, TypeError, ValueError, AttributeError):  # a true fault of the model is met again
            assumptions.forget()
            imported = at({name: int(size) for name, size in sizes.items()})
    signature = replace(
        imported.signature,
        inputs=example,
        results=with_sizes(imported.signature.results, lambda size: ["size", repr(size)]),
        shapes=tuple(tuple(repr(size) if is_symbolic(size) else size for size in shape) for shape in shapes),
    )
    return Imported(declared(imported.module, assumptions), signature, imported.weights, again)
