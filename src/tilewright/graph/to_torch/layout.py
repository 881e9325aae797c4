"""Lays generated Python out as a person would: with no needless brackets, and in lines that fit."""

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence
from importlib import resources

from tilewright.runtime.python_ast import parse_python

WIDTH = 120
INDENT = "    "


def _text(node: ast.expr) -> str:
    return ast.unparse(node).replace("'", '"')  # the only strings are our own words, and base64


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _items(items: list[tuple[str, ast.expr]], indent: str) -> list[str]:
    together = ", ".join(key + _text(node) for key, node in items)
    if len(indent + together) <= WIDTH or all(len(_text(node)) < WIDTH // 6 for _, node in items):
        return _wrap(together + ",", indent) if len(indent + together) > WIDTH else [indent + together]
    return [line for key, node in items for line in _lines(indent, key, node, ",")]


def _lines(indent: str, before: str, node: ast.expr, after: str) -> list[str]:
    text, inner = _text(node), indent + INDENT
    if isinstance(node, ast.Tuple) and not after and len(node.elts) > 1:
        text = text[1:-1]
    if len(line := indent + before + text + after) <= WIDTH or isinstance(node, ast.Constant | ast.Name):
        return [line]
    if isinstance(node, ast.List | ast.Tuple):
        opening, closing = "[]" if isinstance(node, ast.List) else "()"
        body = [line for each in node.elts for line in _lines(inner, "", each, ",")]
        is_long_list = isinstance(node, ast.List) and len(body) > 4
        body = _items([("", each) for each in node.elts], inner) if is_long_list else body
        return [indent + before + opening, *body, indent + closing + after]
    if isinstance(node, ast.Dict):
        entries = [(f"{_text(key)}: ", value) for key, value in zip(node.keys, node.values, strict=True) if key]
        body = [line for key, value in entries for line in _lines(inner, key, value, ",")]
        return [indent + before + "{", *body, indent + "}" + after]
    if isinstance(node, ast.Call):
        arguments = [("", each) for each in node.args]
        arguments += [(f"{each.arg}=" if each.arg else "**", each.value) for each in node.keywords]
        if isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Call):
            method = text[len(_text(node.func.value)) :]
            if len(method + after) < WIDTH // 2:
                return _lines(indent, before, node.func.value, method + after)
        if arguments and len(head := f"{indent}{before}{_text(node.func)}(") <= WIDTH:
            return [head, *_items(arguments, inner), f"{indent}){after}"]
    return [f"{indent}{before}(", *_wrap(text, inner), f"{indent}){after}"]


def statement(depth: int, before: str, expression: str, after: str = "") -> list[str]:
    """The lines of ``before + expression + after``."""
    return _lines(INDENT * depth, before, parse_python(expression, mode="eval").body, after)


def listing(head: str, items: Sequence[str], tail: str) -> list[str]:
    line = head + ", ".join(items) + "," * (len(items) == 1 and head.endswith("= (")) + tail
    if len(line) <= WIDTH and "\n" not in line:
        return [line]
    return [head, *(f"{INDENT}{item}," for item in items), tail]


def called_from(text: str, definitions: Mapping[str, str]) -> dict[str, str]:
    """The definitions that the text calls, directly or through each other. They keep their order."""
    needed = set[str]()
    while more := [name for name in definitions.keys() - needed if re.search(rf"(?<![\w.]){name}\(", text)]:
        needed.update(more)
        text += "".join(definitions[name] for name in more)
    return {name: source for name, source in definitions.items() if name in needed}


def read_definitions(package: str, file: str) -> dict[str, str]:
    """The functions and classes in one of a package's files of text, by name."""
    parts = (resources.files(package) / file).read_text().strip().split("\n\n\n")
    return {re.split("[ (:]", part)[1]: part for part in parts}
