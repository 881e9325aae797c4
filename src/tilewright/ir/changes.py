"""What the passes that change a program's arithmetic have done, in words. It is kept on the function."""

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, StringAttr

from tilewright.ir.definition import decode
from tilewright.ir.text import TextParser

CHANGES = "tilewright.changes"


def record(function: func.FuncOp, *changes: str) -> None:
    earlier = decode(function.attributes.get(CHANGES, ArrayAttr([])))
    function.attributes[CHANGES] = ArrayAttr(map(StringAttr, (*earlier, *changes)))


def changes_in(text: str) -> list[str]:
    """From a module's text, of which nothing else is parsed."""
    _, found, rest = text.partition(f"{CHANGES} = ")
    return list(decode(TextParser(Context(), rest).parse_attribute())) if found else []
