"""Finds the source of a thread's function, and places in it."""

import ast
import linecache
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from xdsl.dialects.builtin import FusedLoc, LocationAttr

from tilewright.errors import Error, FileError, KernelError
from tilewright.ir.diagnostics import diagnostic, note, remember_source
from tilewright.ir.locations import located
from tilewright.runtime.python_ast import parse_python


def location_of(file: str, line: int, offset: int | None = None) -> LocationAttr:
    """``offset`` is in bytes of UTF-8, as Python gives it. Without one, the place is the start of the statement."""
    text = linecache.getline(file, line)
    before = len(text) - len(text.lstrip()) if offset is None else len(text.encode()[:offset].decode(errors="ignore"))
    return located("", file, line, before + 1)


def callers(location: LocationAttr) -> list[str]:
    """For a place in an inlined function: a note on each call that leads to it."""
    places: Any = location.locations if isinstance(location, FusedLoc) else ()
    return [note(each, "called from here") for each in list(places)[1:]]


def remember(file: str) -> str:
    """The file's text, which diagnostics can quote from now on."""
    remember_source(file, text := "".join(linecache.getlines(file)))
    return text


@contextmanager
def users_code(file: str) -> Iterator[None]:
    """Reports an exception of the user's own Python at the last line of the file that it passed through."""
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
        what = f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and error.filename == file and error.lineno:
            lines, what = [error.lineno], f"SyntaxError: {error.msg}"
        if not lines:
            raise FileError(f"{file} failed: {what}") from error
        remember(file)
        raise diagnostic(KernelError, location_of(file, lines[-1]), what) from error


@lru_cache(maxsize=16)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    found = (node for node in ast.walk(parse_python(text)) if isinstance(node, ast.FunctionDef))
    return {(node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])): node for node in found}


def definition_of(function: Callable[..., Any]) -> ast.FunctionDef:
    if (code := getattr(function, "__code__", None)) is None:
        raise KernelError(f"a thread must be a function that def makes, not {type(function).__name__}")
    linecache.checkcache(code.co_filename)
    try:
        return _definitions(remember(code.co_filename))[code.co_name, code.co_firstlineno]
    except (KeyError, SyntaxError):
        hint = "  hint: write it with a plain def, in a file or a notebook, and reload the file after an edit"
        where = location_of(code.co_filename, code.co_firstlineno)
        raise diagnostic(KernelError, where, f"cannot find the source of {code.co_name}\n{hint}") from None
