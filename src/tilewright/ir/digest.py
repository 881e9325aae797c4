"""Hashes of IR, which are equal for functions that do the same, whatever they and their callees are named."""

import hashlib
from collections.abc import Mapping

from xdsl.dialects.builtin import SymbolRefAttr
from xdsl.ir import Attribute, Operation

from tilewright.ir.definition import decode

#: On a function whose body may have been dropped: the hash of what that did.
DIGEST = "tilewright.digest"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def digest_of(root: Operation, symbols: Mapping[str, Operation]) -> str:
    """``symbols`` has the functions and constants that it may refer to."""
    if DIGEST in root.attributes:
        return str(decode(root.attributes[DIGEST]))

    def spelled(value: Attribute) -> str:
        return digest_of(symbols[value.string_value()], symbols) if isinstance(value, SymbolRefAttr) else str(value)

    numbers, parts = dict[object, int](), []
    for op in root.walk():
        blocks = [block for region in op.regions for block in region.blocks]
        for value in (*op.results, *(argument for block in blocks for argument in block.args)):
            numbers[value] = len(numbers)
        settings = {key: spelled(each) for key, each in op.properties.items() if key not in ("sym_name", "msg")}
        shape = [str(type) for type in op.result_types], [len(block.ops) for block in blocks]
        parts.append((op.name, settings, shape, [str(x.type) if op is root else numbers[x] for x in op.operands]))
    return digest(repr(parts))
