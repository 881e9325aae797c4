"""Where an op came from: a module path and a source line."""

from collections.abc import Iterable
from functools import lru_cache

from xdsl.dialects import builtin
from xdsl.dialects.builtin import UNKNOWN_LOC, ArrayAttr, FileLineColLoc, FusedLoc, LocationAttr, NameLoc
from xdsl.ir import Attribute


@lru_cache(maxsize=1024)
def located(path: str, file: str | None = None, line: int = 0, column: int = 0) -> LocationAttr:
    """The location of an op in the module ``path``, such as ``encoder.layer.0``."""
    source = FileLineColLoc(builtin.StringAttr(file), builtin.IntAttr(line), builtin.IntAttr(column)) if file else None
    if path:
        return NameLoc(builtin.StringAttr(path), source or builtin.NoneAttr())
    return source or UNKNOWN_LOC


def parts_of(location: Attribute) -> list[LocationAttr]:
    """The location of each op whose work this one does."""
    return list(location.locations) if isinstance(location, FusedLoc) else [location]  # type: ignore[call-overload,list-item]


def fused(locations: Iterable[LocationAttr]) -> LocationAttr:
    """One location for an op that does the work of several."""
    parts = (part for each in locations for part in parts_of(each))
    known = list({id(part): part for part in parts if part is not UNKNOWN_LOC}.values())
    if len(known) > 1:
        return FusedLoc(ArrayAttr(known), builtin.NoneAttr())
    return known[0] if known else UNKNOWN_LOC


def describe(location: Attribute) -> str:
    """The location as a message gives it, or nothing if it is unknown."""
    if isinstance(location, FileLineColLoc):
        column = f":{location.column.data}" if location.column.data else ""
        return f"{location.filename.data}:{location.line.data}{column}"
    if isinstance(location, NameLoc):
        source = describe(location.location)
        return f"{location.desc.data} ({source})" if source else location.desc.data
    if isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        return ", ".join(filter(None, map(describe, location.locations)))
    return ""


def at(location: Attribute) -> str:
    """The words that place a message, with their leading space."""
    where = describe(location)
    return f" at {where}" if where else ""


def module_path(location: Attribute) -> str:
    """Empty for the model's top level. Of several, it is the first one's."""
    first = next(iter(parts_of(location)), None)
    return first.desc.data if isinstance(first, NameLoc) else ""


def with_path(location: LocationAttr, old: str, new: str) -> LocationAttr:
    """With another start to its module path."""
    if isinstance(location, FusedLoc):
        return fused(with_path(part, old, new) for part in parts_of(location))
    if isinstance(location, NameLoc) and location.desc.data.startswith(old):
        return NameLoc(builtin.StringAttr(new + location.desc.data.removeprefix(old)), location.location)
    return location


def first_path(location: Attribute) -> str:
    """For an op that may do the work of several: the first module path among them, or nothing."""
    return next(filter(None, map(module_path, parts_of(location))), "")


def main_path(location: Attribute) -> str:
    """Its `first_path`, or else the first place."""
    return first_path(location) or next(filter(None, map(describe, parts_of(location))), "")
