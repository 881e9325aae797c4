"""What a function's instructions say about the names that it uses."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

_remembered = lru_cache(maxsize=4096)
_MATCH_CLASS = dis.opmap["MATCH_CLASS"]
_WRITERS = ("__setitem__", "__delitem__", "__iadd__", "setitem", "heap", "insort")
#: Stands for a key, where a list is only added to.
APPENDS = object()
_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD")


@_remembered
def _decoded(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PRECALL")]


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    return [(each.opname, each.argval) for each in _decoded(code)]


@_remembered
def constant_name(code: CodeType, offset: int) -> str | None:
    """The second argument of the call at that offset, such as one of ``getattr``, if it is a constant."""
    *before, call = (each for each in _decoded(code) if each.offset <= offset)
    if call.opname != "CALL" or call.argval not in (2, 3):
        return None
    name, *rest = before[1 - call.argval :]
    is_simple = all(each.opname in ("LOAD_CONST", "LOAD_FAST", "LOAD_DEREF") for each in rest)
    ways_in = {each.argval for each in _decoded(code) if each.opcode in dis.hasjrel}
    is_straight = not any(name.offset <= each <= offset for each in ways_in)
    return name.argval if name.opname == "LOAD_CONST" and is_simple and is_straight else None


def writes_items(code: CodeType) -> bool:
    """Whether it may change a container other than by a named method, as with ``x[i] = y`` or ``x += y``."""
    is_in_place = any(x.opname == "BINARY_OP" and x.argrepr in ("+=", "*=", "|=") for x in _decoded(code))
    is_indexed = any(x.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE") for x in _decoded(code))
    return is_in_place or is_indexed or any(name.startswith(_WRITERS) for name in code.co_names)


def globals_of(code: CodeType) -> set[str]:
    return {name for op, name in _instructions(code) if op.endswith(("_GLOBAL", "_NAME")) and op != "IMPORT_NAME"}


def imports_of(code: CodeType, module: str) -> Iterator[str]:
    """The full names that its imports may stand for, in a module of that name."""
    parts = module.split(".")
    for op, name in _instructions(code):
        if op == "IMPORT_NAME":
            yield from (".".join(filter(None, [*parts[:count], name])) for count in range(len(parts) + 1))


def matches_classes(code: CodeType) -> bool:
    """Such a pattern reads attributes that no instruction names."""
    return _MATCH_CLASS in code.co_code[::2]


def mentions(code: CodeType, name: str) -> bool:
    return name in code.co_names or name in code.co_freevars or name in code.co_consts


def may_assign(code: CodeType, name: str) -> bool:
    """Whether it may assign or delete an attribute or a variable of that name."""
    stores = (each for op, each in _instructions(code) if op.startswith(("STORE_", "DELETE_")))
    return mentions(code, name) and (name in code.co_consts or name in stores)


def constant_keys(code: CodeType, name: str) -> set[Any] | None:
    """The constant keys with which it indexes what has that name, or None if it does anything else with it."""
    instructions, keys = _instructions(code), set()
    for index, (_, value) in enumerate(instructions):
        if type(value) is str and value == name:
            match instructions[index + 1 : index + 5]:
                case [("LOAD_CONST", key), ("BINARY_SUBSCR" | "STORE_SUBSCR", _), *_]:
                    keys.add(key)
                case [(lookup, "get"), ("LOAD_CONST", key), ("CALL", 1), _] if lookup in _LOOKUPS:
                    keys.add(key)
                case [(lookup, "get"), ("LOAD_CONST", key), ("LOAD_CONST", _), ("CALL", 2)] if lookup in _LOOKUPS:
                    keys.add(key)
                case [(lookup, "append"), *_] if lookup in _LOOKUPS:
                    keys.add(APPENDS)
                case _:
                    return None
    return keys
