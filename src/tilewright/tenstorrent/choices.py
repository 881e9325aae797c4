"""What the user chose for each op, by name or by a glob on module paths."""

import difflib
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from tilewright.errors import OptionError
from tilewright.ir.definition import TableOp
from tilewright.ir.host import SHOULD_HOIST
from tilewright.ir.locations import module_path
from tilewright.options import PRECISIONS, Options, is_part
from tilewright.tenstorrent.buffers import l1_capacity


class Precision(NamedTuple):
    weight_dtype: str
    activation_dtype: str
    math_fidelity: str
    fp32_accumulation: bool


def enclosing(op: Operation) -> list[str]:
    """The path of the op's module, and of each that holds it."""
    parts = module_path(op.location).split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def matches(glob: str, names: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for name in names)


def precision_of(op: Operation, options: Options) -> Precision:
    """Of the globs that match, the last counts."""

    def chosen(given: Any, default: Any) -> Any:
        if not isinstance(given, dict):
            return default if given is None else given
        return next((given[glob] for glob in reversed(given) if matches(glob, enclosing(op))), default)

    return Precision(*(chosen(getattr(options, name), PRECISIONS[name][0]) for name in Precision._fields))


def l1_limit(options: Options) -> int:
    """The bytes of a core's L1 that a plan may use."""
    assert options.chip is not None
    capacity, cap = l1_capacity(options.chip), options.l1_cap
    return capacity if cap is None else int(cap * capacity) if cap <= 1 else min(int(cap), capacity)


def matching(glob: str, names: Collection[str]) -> list[str]:
    is_plain = not set(glob) & set("*?[")
    return [glob] * (glob in names) if is_plain else [name for name in names if matches(glob, [name])]


def require_match(option: str, globs: Iterable[str], names: Collection[str], hint: str = "") -> None:
    for glob in globs:
        if not matching(glob, names):
            near = difflib.get_close_matches(glob, sorted(names), cutoff=0.4)
            message = f"{option} names {glob!r}, which matches no op" + f"; try {', '.join(near)}" * bool(near)
            if not is_part():
                raise OptionError(message + f"\n  hint: {hint}" * bool(hint))
            warnings.warn(f"in one graph of the model, {message}", stacklevel=2)


@dataclass(frozen=True)
class MarkNamed(ModulePass):
    """Tags the ops that ``hoist`` names, before other passes can rewrite them. A name that matches none is a slip."""

    name = "mark-named"
    options: Options

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        ops = [each for each in op.walk() if isinstance(each, TableOp)]
        for option in PRECISIONS:
            if isinstance(globs := getattr(self.options, option), dict):
                require_match(option, globs, {path for each in ops for path in enclosing(each)} | {""})
        if not self.options.hoist:
            return
        names = {each: [*enclosing(each), each.name, each.name.removeprefix("ttir.")] for each in ops}
        require_match("hoist", self.options.hoist, {name for each in names.values() for name in each})
        for each in ops:
            if any(matches(glob, names[each]) for glob in self.options.hoist):
                each.attributes[SHOULD_HOIST] = StringAttr("the option hoist names it")
