"""Options that name ops by globs on their module paths."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any

from xdsl.ir import Attribute, Operation

from tilewright.errors import OptionError, warn
from tilewright.ir.locations import module_path, parts_of
from tilewright.options import ByPath, is_part


def _enclosing(location: Attribute) -> list[str]:
    names = module_path(location).split(".")
    return [".".join(names[:count]) for count in range(1, len(names) + 1)]


def enclosing(op: Operation) -> list[str]:
    """The path of each module whose work the op does, and of each that holds one of those."""
    return list(dict.fromkeys(path for part in parts_of(op.location) for path in _enclosing(part)))


def matches(glob: str, names: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for name in names)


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
            warn(f"in one graph of the model, {message}")


def chosen_for(op: Operation, given: ByPath, default: Any) -> Any:
    """Of the globs that match, the last counts. One for a layer alone beats those for what was folded into it."""
    if not isinstance(given, dict):
        return default if given is None else given
    own, *folded = map(_enclosing, parts_of(op.location))
    for_layer = [glob for glob in given if matches(glob, own)]
    for_folded = [glob for glob in given if any(matches(glob, paths) for paths in folded)]
    counted = for_layer if set(for_layer) - set(for_folded) else for_folded
    return given[counted[-1]] if counted else default


def require_paths(option: str, given: ByPath, ops: Iterable[Operation]) -> None:
    if isinstance(given, dict):
        require_match(option, given, {path for op in ops for path in enclosing(op)} | {""})
