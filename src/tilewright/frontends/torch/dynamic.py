"""``dynamic_shapes``: from the user's form to one for flat tensors, and from the export's symbols to parameters."""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import Dim

from tilewright.errors import OptionError
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION, Range
from tilewright.runtime.structure import Structure, count

#: For one tensor: what the user gave for each dimension that may vary.
Dims = dict[int, Any]


def _of_tensor(given: Any, name: str, rank: int) -> Dims:
    if not isinstance(given, Mapping) and not (isinstance(given, tuple | list) and len(given) == rank):
        raise OptionError(f"dynamic_shapes needs a dict of dimensions for {name}, or a tuple of {rank}, not {given!r}")
    dims: Dims = {}
    for dim, each in given.items() if isinstance(given, Mapping) else enumerate(given):
        if not isinstance(dim, int) or not -rank <= dim < rank:
            raise OptionError(f"dynamic_shapes names dimension {dim!r} of {name}, which has {rank}")
        if not isinstance(each, Dim | type(Dim.AUTO) | int | None):
            raise OptionError(f"dynamic_shapes takes a torch.export.Dim for dimension {dim} of {name}, not {each!r}")
        if each is not None and not isinstance(each, int):
            dims[dim % rank] = each
    return dims


def _leaves(structure: Structure, given: Any, path: str) -> Iterator[tuple[str, Any]]:
    if given is None or structure[0] == "tensor":
        yield from [(path, given)] * count(structure)
        return
    if structure[0] == "sparse":
        raise OptionError(
            f"dynamic_shapes has {given!r} for {path}, which is sparse; only its number of entries varies"
        )
    if len(structure) < 4:
        raise OptionError(f"dynamic_shapes has {given!r} for {path}, which is not a tensor")
    keys, children = structure[2:]
    if isinstance(given, tuple | list) and len(given) == len(keys):
        given = dict(zip(keys, given, strict=True))
    if not isinstance(given, Mapping) or not set(given) <= set(keys):
        raise OptionError(f"dynamic_shapes must have an entry for each of {keys}{f' in {path}' * bool(path)}")
    for key, child in zip(keys, children, strict=True):
        yield from _leaves(child, given.get(key), f"{path}.{key}" if path else str(key))


def without_star(given: Any, star: str, names: Sequence[str], first: int) -> Any:
    """Torch's form has one entry for ``*star``, which takes the arguments from ``first`` on. Ours has one for each."""
    rest = names[first:]
    if isinstance(given, Mapping) and isinstance(given.get(star), tuple | list) and len(given[star]) == len(rest):
        return {key: each for key, each in given.items() if key != star} | dict(zip(rest, given[star], strict=True))
    group = given[first] if isinstance(given, tuple | list) and len(given) > first else None
    is_nested = isinstance(group, tuple | list) and any(isinstance(each, Mapping | tuple | list) for each in group)
    return [*given[:first], *group, *given[first + 1 :]] if group and is_nested and len(group) == len(rest) else given


def flat_dims(given: Any, parameters: Mapping[str, Structure], tensors: Sequence[torch.Tensor]) -> list[Dims]:
    if isinstance(given, torch.export.ShapesCollection):
        return [_of_tensor(given[x], "a tensor", x.ndim) for x in tensors]
    leaves = _leaves(["dict", "", list(parameters), list(parameters.values())], given, "")
    pairs = zip(leaves, tensors, strict=True)
    return [{} if spec is None else _of_tensor(spec, name, x.ndim) for (name, spec), x in pairs]


def traceable_shapes(shapes: Sequence[Sequence[int]], dims: Sequence[Dims]) -> list[list[int]]:
    """Export takes a size of 0 or 1 to be fixed, so such an example is traced at 2."""
    found = [list(shape) for shape in shapes]
    places = [(shape, dim, each) for shape, own in zip(found, dims, strict=True) for dim, each in own.items()]
    small = [each for shape, dim, each in places if type(each) is Dim and shape[dim] < 2 <= each.max]
    for shape, dim, each in places:
        if any(getattr(each, "root", None) is root for root in small):
            shape[dim] = each.fn(2)
        elif shape[dim] < 2 and (any(each is root for root in small) or each == Dim.DYNAMIC):
            shape[dim] = 2
    return found


@dataclass
class Parameters:
    environment: Any = None
    #: Each of torch's symbols in the inputs' shapes, with its name and its range.
    symbols: dict[Any, tuple[str, Range]] = field(default_factory=dict)

    #: What the model's own branches took for granted, which torch has answered as if no size could be 1.
    branches: Sequence[Any] = ()

    @property
    def ranges(self) -> dict[str, Range]:
        return dict(self.symbols.values())

    def add(self, symbol: Any, wanted: str, bounds: Any, example: int, *, declared: bool) -> None:
        """Torch gives 2 as the least of a size that it has inferred, and lets 1 pass."""
        name = re.sub(r"\W+|^(?=\d)", "_", wanted, flags=re.ASCII)
        while name in self.ranges or keyword.iskeyword(name):
            name += "_"
        least = 1 if bounds.lower == 2 and not declared else max(int(bounds.lower), 0)
        self.symbols[symbol] = name, Range(least, int(min(bounds.upper, LARGEST_DIMENSION)), example)


def parameters_of(tensors: Mapping[str, torch.Tensor], dims: Sequence[Dims], ranges: Mapping[Any, Any]) -> Parameters:
    """``tensors`` are the graph's inputs, by name. Without ``dims``, only a range with a top counts as declared."""
    found = Parameters()
    for number, (name, tensor) in enumerate(tensors.items()):
        shape: Sequence[Any] = tensor.shape
        for dim, size in ((dim, size) for dim, size in enumerate(shape) if isinstance(size, torch.SymInt)):
            found.environment, given = size.node.shape_env, dims[number].get(dim) if dims else None
            given = getattr(given, "root", given)
            for symbol in size.node.expr.free_symbols - found.symbols.keys():
                bounds = ranges.get(symbol) or found.environment.var_to_range[symbol]
                declared = getattr(given, "min", None) is not None if dims else bounds.upper < LARGEST_DIMENSION
                example = int(found.environment.guarding_hint_or_throw(symbol))
                found.add(symbol, getattr(given, "__name__", f"{name}_{dim}"), bounds, example, declared=declared)
    return found
