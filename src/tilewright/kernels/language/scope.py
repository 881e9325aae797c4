"""The names that a thread's code can see, and its place in the source."""

import ast
import builtins
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, SSAValue

from tilewright.ir.locations import fused
from tilewright.kernels.language.builder import KernelBuilder
from tilewright.kernels.language.source import definition_of, location_of

_BUILTINS = dict(vars(builtins))  # torch.export replaces min and max while it traces


class Cell(NamedTuple):
    """What a name stands for if a loop or a branch assigns it again."""

    variable: SSAValue


class Scope:
    """One function, as it is being compiled."""

    def __init__(
        self, b: KernelBuilder, function: Callable[..., Any], kind: str, caller: LocationAttr | None = None
    ) -> None:
        self.b, self.definition, self._file = b, definition_of(function), function.__code__.co_filename
        #: The kind of thread, or within a ``with`` the one of a compute kernel's three.
        self.kind = kind
        self.names: ChainMap[str, Any] = ChainMap()
        self._caller, self._own = caller, {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        captured = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value
                captured[name] = cell.cell_contents
        self._outer = ChainMap(captured, function.__globals__, _BUILTINS)

    @contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        outer, here = self.b.location, location_of(self._file, node.lineno, node.col_offset)
        self.b.location = fused([here, self._caller]) if self._caller else here
        yield
        self.b.location = outer

    @contextmanager
    def within(self, block: Block) -> Iterator[None]:
        self.names = self.names.new_child()
        with self.b.within(block):
            yield
        self.names = self.names.parents

    def forget(self, name: str) -> None:
        """After a loop, Python would give its counter's last value, not the one from before."""
        if name in self.names:
            self.names.maps[next(n for n, each in enumerate(self.names.maps) if name in each)].pop(name)

    def find(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        if name in self._own:
            hint = "a name lasts to the end of its loop or branch, so give it a value before that"
            raise self.b.error(f"{name} has no value here", hint)
        if name not in self._outer:
            raise self.b.error(f"{name} is not defined")
        return self.b.from_python(self._outer[name], name)
