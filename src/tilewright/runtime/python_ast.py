"""Parses Python while other threads may be doing the same."""

import ast
from typing import Any


def parse_python(text: str, mode: str = "exec") -> Any:
    """CPython 3.11.7 counts the tree's depth for all threads in one variable, and fails a parse that another overlaps.

    A lock would not keep other libraries' parses out, so it tries again.
    """
    while True:
        try:
            return ast.parse(text, mode=mode)
        except SystemError as error:
            if "recursion depth mismatch" not in str(error):
                raise
