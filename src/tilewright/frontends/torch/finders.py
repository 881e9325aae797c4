"""Finds a weight in the user's model at each call, since the model may replace it or the module that holds it."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.frontends.torch.export import Exported
from tilewright.runtime.weights import Route


@dataclass(frozen=True)
class Finder:
    root: Any
    path: Sequence[str]
    name: str
    #: The tensor itself, if no module holds it.
    constant: Any = None

    @classmethod
    def of(cls, exported: Exported, target: str) -> "Finder":
        *path, name = target.split(".")
        if isinstance((finder := cls(exported.root, path, name))(), torch.Tensor):
            return finder
        program = exported.program
        return cls(None, (), name, (program.constants if target in program.constants else program.state_dict)[target])

    def __call__(self) -> Any:
        if self.constant is not None:
            return self.constant
        owner = self.root
        try:
            for step in self.path:
                owner = owner._modules[step]
            found = owner._parameters.get(self.name)
            return owner._buffers.get(self.name, vars(owner).get(self.name)) if found is None else found
        except (KeyError, AttributeError):
            return None

    def route(self) -> Route | None:
        """Each entry that a call reads. None where a module keeps them in something other than its own dicts."""
        route: Route = []
        owner = self.root
        for number, key in enumerate([*self.path, self.name] if self.constant is None else []):
            for name in ("_modules",) if number < len(self.path) else ("_parameters", "_buffers"):
                if type(table := vars(owner).get(name)) not in (dict, OrderedDict):
                    return None
                route += [(owner, name), (table, key)]
                if table.get(key) is not None:
                    break
            else:
                route.append((vars(owner), key))
            owner = table.get(key)
        return route


def still_tied(finders: Sequence[Finder]) -> Any:
    """The one tensor that several names had, or None once they have come apart."""
    tensor = finders[0]()
    for find in finders[1:]:
        if (other := find()) is None or tensor is None or not (other is tensor or other.is_set_to(tensor)):
            return None
    return tensor


def tied_route(finders: Sequence[Finder]) -> Route | None:
    routes = [finder.route() for finder in finders]
    if None in routes or any(finder() is not finders[0]() for finder in finders):
        return None
    return [step for route in routes for step in route or ()]
