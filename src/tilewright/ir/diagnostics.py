"""Errors that point at a place: its file, line and column, and the source line itself where that is known."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, FusedLoc, NameLoc
from xdsl.ir import Attribute
from xdsl.utils.exceptions import DiagnosticException

from tilewright.errors import Error, InvalidIRError
from tilewright.ir.locations import at

_E = TypeVar("_E", bound=Error)
_WIDEST_LINE = 160
_MOST_SOURCES = 8
#: What a reader raises when an attribute or an operand is not of the kind that the op takes.
_MALFORMED = LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, DiagnosticException, struct.error
# The texts that were read last, by name. A pass that fails long after the parse can still show the line.
_sources: dict[str, str] = {}


def remember_source(name: str, text: str) -> None:
    _sources.pop(name, None)
    _sources[name] = text
    for oldest in list(_sources)[:-_MOST_SOURCES]:
        _sources.pop(oldest, None)


def _position(location: Attribute) -> FileLineColLoc | None:
    if isinstance(location, NameLoc):
        return _position(location.location)
    if isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        return next(filter(None, map(_position, location.locations)), None)
    return location if isinstance(location, FileLineColLoc) and location.column.data else None


def _excerpt(file: str, line: int, column: int) -> list[str]:
    lines = _sources.get(file, "").split("\n", line)
    if file not in _sources or len(lines) < line:
        return []
    text = "".join(char if char.isprintable() else " " for char in lines[line - 1])
    start = max(column - 1 - _WIDEST_LINE // 2, 0)
    before, after = "..." * (start > 0), "..." * (len(text) > start + _WIDEST_LINE)
    shown = before + text[start : start + _WIDEST_LINE].rstrip() + after
    return [shown, " " * (len(before) + column - 1 - start) + "^"]


def _format_at(position: FileLineColLoc, severity: str, message: str) -> list[str]:
    file, line, column = position.filename.data, position.line.data, position.column.data
    return [f"{file}:{line}:{column}: {severity}: {message}", *_excerpt(file, line, column)]


def diagnostic(kind: type[_E], location: Attribute, message: str) -> _E:
    """An error at the location. Any lines of the message after the first, such as a hint, follow the source line."""
    position = _position(location)
    first, *rest = message.split("\n")
    if position is None:
        error = kind("\n".join([first + at(location), *rest]))
    else:
        error = kind("\n".join([*_format_at(position, "error", first), *rest]))
        error.line = position.line.data
    error.reason = first
    return error


def note(location: Attribute, message: str) -> str:
    """Lines that add another place to a diagnostic."""
    position = _position(location)
    return f"note: {message}" if position is None else "\n".join(_format_at(position, "note", message))


@contextmanager
def blaming(name: str, location: Attribute) -> Iterator[None]:
    """Reports what goes wrong within as a fault of one op. A `ValueError` carries a reason that follows its name."""
    try:
        yield
    except Error as error:
        if error.reason is not None:
            raise
        raise diagnostic(type(error), location, f"{name}: {error}") from None
    except ValueError as reason:
        raise diagnostic(InvalidIRError, location, f"{name} {reason}") from reason
    except _MALFORMED as error:
        raise diagnostic(InvalidIRError, location, f"{name} is malformed ({type(error).__name__}: {error})") from error
