"""Rotary embeddings as tables, which the model's own modules fill.

Const-eval computes a table once, and a step looks its positions up. Some modules, such as long rope, give other angles
once the sequence is long enough. Each length at which that happens is a *switch*, found by calling the module, and the
lengths between two switches are a *regime*. A table has a cache's worth of rows for each regime.
"""

import copy
import inspect
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError

_MOST_SWITCHES = 4
#: A module's path, and its arguments other than tensors, such as the type of layer.
Key = tuple[str, str]


class _Branches(TorchFunctionMode):
    """Notes which way each test of a tensor goes. Given those notes, it answers from them, as a trace cannot."""

    def __init__(self, known: Sequence[bool] | None = None) -> None:
        super().__init__()
        self.taken: list[bool] = []
        self._known = known

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__bool__:
            return function(*args, **kwargs or {})
        self.taken.append(function(*args) if self._known is None else self._known[len(self.taken)])
        return self.taken[-1]


@dataclass(frozen=True)
class _ModuleCall:
    """One call of a module, to be made again at other positions."""

    path: str
    module: torch.nn.Module
    forward: Callable[..., Any]
    arguments: inspect.BoundArguments

    @property
    def key(self) -> Key:
        given = self.arguments.arguments.values()
        return self.path, repr([each for each in given if not isinstance(each, torch.Tensor)])

    @property
    def position_ids(self) -> Any:
        return self.arguments.arguments.get("position_ids")

    def as_made(self) -> Any:
        return self.forward(*self.arguments.args, **self.arguments.kwargs)

    def run(self, **changed: Any) -> Any:
        """On a copy of the module, since one that switches keeps its frequencies and its length as attributes."""
        twin = copy.copy(self.module)
        vars(twin).update({name: each.copy() for name, each in vars(twin).items() if isinstance(each, dict | set)})
        twin._buffers.update({name: x.clone() for name, x in twin._buffers.items() if x is not None})
        is_method = getattr(self.forward, "__self__", None) is self.module
        forward = partial(self.forward.__func__, twin) if is_method else self.forward  # type: ignore[attr-defined]
        arguments = inspect.BoundArguments(self.arguments.signature, self.arguments.arguments | changed)
        return forward(*arguments.args, **arguments.kwargs)

    def at(self, positions: torch.Tensor) -> Any:
        """For one user. A model with several axes of position gives text the same position on each."""
        return self.run(position_ids=positions.expand(*self.position_ids.shape[:-2], 1, -1))


@contextmanager
def _intercept(model: torch.nn.Module, answer: Callable[[_ModuleCall], Any]) -> Iterator[None]:
    """Hands ``answer`` each call of an innermost module that takes ``position_ids``."""

    def forward(path: str, module: torch.nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return answer(_ModuleCall(path, module, own, inspect.signature(own).bind(*args, **kwargs)))

    with ExitStack() as stack:
        for path, module in model.named_modules():
            if not module._modules and "position_ids" in inspect.signature(module.forward).parameters:
                stack.enter_context(patch.object(module, "forward", partial(forward, path, module, module.forward)))
        yield


def _equal(one: Any, other: Any) -> bool:
    return all(map(torch.equal, pytree.tree_leaves(one), pytree.tree_leaves(other)))


def _is_table(call: _ModuleCall, positions: torch.Tensor) -> bool:
    """Whether it was given the model's positions, and gives a row for each, whatever its other tensors hold."""
    given = call.position_ids
    if not isinstance(given, torch.Tensor) or given.shape[-2:] != positions.shape or (given != positions).any():
        return False
    others = {name: x for name, x in call.arguments.arguments.items() if isinstance(x, torch.Tensor) and x is not given}
    try:
        rows = pytree.tree_leaves(call.at(positions[0].repeat(2)))
        are_rows = all(x.shape[:2] == (1, 2 * positions.shape[1]) for x in rows)
        return are_rows and _equal(call.run(), call.run(**{name: x + 1 for name, x in others.items()}))
    except Exception:  # the model's code, which wants as many positions as tokens
        return False


def _switches(call: _ModuleCall, longest: int) -> list[int]:
    def angles(length: int) -> Any:
        """Those of position 1, in a sequence of that length."""
        return pytree.tree_map(lambda x: x[:, 0], call.at(torch.tensor([1, length - 1])))

    found = [2]
    while not _equal(before := angles(found[-1]), angles(longest)):
        if len(found) > _MOST_SWITCHES:
            raise UnsupportedError(
                f"the angles of {call.path} change with each length from {found[1]:,} on\n"
                f"  hint: give compile_generator a max_length of at most {found[1] - 1:,}"
            )
        lengths = range(found[-1], longest + 1)
        found.append(lengths[bisect_left(lengths, True, key=lambda length: not _equal(before, angles(length)))])
    return found[1:]


def _branches(call: _ModuleCall, length: int) -> list[bool]:
    branches = _Branches()
    with branches:
        call.at(torch.tensor([length - 1]))
    return branches.taken


@dataclass(frozen=True)
class Tables:
    """What a trace needs to know to fill a model's tables. It holds none of the model's objects."""

    longest: int
    switches: tuple[int, ...]
    #: For each call that is a table: the branches that it takes in each regime.
    branches: Mapping[Key, Sequence[Sequence[bool]]]

    def _look_up(self, rows: torch.Tensor, capacity: int, call: _ModuleCall) -> Any:
        if call.key not in self.branches:
            if self.switches and any(path == call.path for path, _ in self.branches):
                raise UnsupportedError(f"{call.path} takes other arguments from one step to the next")
            return call.as_made()
        parts = []
        for beyond, known in zip((*self.switches, self.longest + 1), self.branches[call.key], strict=True):
            with _Branches(known):  # the module takes the length from the largest position
                parts.append(call.at(torch.arange(capacity).clamp(max=beyond - 2)))
        return pytree.tree_map(lambda *each: _rows(torch.cat([x[0] for x in each]), rows), *parts)

    def in_use(self, model: torch.nn.Module, rows: torch.Tensor, capacity: int) -> AbstractContextManager[None]:
        """Meanwhile, the model's rotary modules give these rows of their tables."""
        return _intercept(model, partial(self._look_up, rows, capacity))

    def left_unchanged(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        """Meanwhile, they compute as they always do, but keep nothing of it."""
        return _intercept(model, lambda call: call.run() if call.key in self.branches else call.as_made())


def _rows(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if table.is_complex():
        return torch.view_as_complex(_rows(torch.view_as_real(table), rows))
    return functional.embedding(rows, table.flatten(1)).reshape(*rows.shape, *table.shape[1:])


def find_tables(model: torch.nn.Module, longest: int, run: Callable[[torch.Tensor], object]) -> Tables:
    """``run`` runs the model at some positions."""
    calls: dict[Key, list[_ModuleCall]] = {}

    def note(call: _ModuleCall) -> Any:
        calls.setdefault(call.key, []).append(call)
        return call.run()

    positions = torch.tensor([[0, 1, max(longest - 2, 1)]])
    with _intercept(model, note), suppress(IndexError):  # learned positions may end before an unnamed context does
        run(positions)
    tables = {key: alike[0] for key, alike in calls.items() if all(_is_table(call, positions) for call in alike)}
    switches = sorted({length for call in tables.values() for length in _switches(call, longest)})
    branches = {key: [_branches(call, length) for length in (2, *switches)] for key, call in tables.items()}
    return Tables(longest, tuple(switches), branches)
