"""Joins modules into one. What two of them both have is kept once, and other names that clash get a number."""

from collections.abc import Iterable
from itertools import count
from typing import Any

from xdsl.dialects.builtin import ArrayAttr, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Block, Operation, Region

from tilewright.targets.vulkan.spirv.dialect import OPS, required, requirements, short_name

_MODELS = "addressing_model", "memory_model"


def _renamed(attribute: Attribute, names: dict[str, str]) -> Attribute:
    if isinstance(attribute, ArrayAttr):
        return ArrayAttr([_renamed(each, names) for each in attribute])
    return SymbolRefAttr(names[attribute.string_value()]) if isinstance(attribute, SymbolRefAttr) else attribute


def _content(op: Operation) -> tuple[Any, ...]:
    """Equal for ops that differ only in their own names."""
    numbers: dict[Any, int] = {}

    def row(each: Operation) -> tuple[Any, ...]:
        linked = each.parent, *each.operands, *each.results, *each.successors
        attributes = frozenset((key, x) for key, x in each.attributes.items() if key != "sym_name")
        return each.name, attributes, each.result_types, *(numbers.setdefault(x, len(numbers)) for x in linked)

    return tuple(map(row, op.walk()))


def combine(modules: Iterable[Operation]) -> tuple[Operation, list[dict[str, str]]]:
    """It uses them up. With the result comes what each one's symbols are now called. A symbol precedes its uses."""
    body, kept, taken = Block(), dict[Any, str](), set[str]()
    needs, models, renamings = (set[str](), set[str]()), dict[str, Attribute](), list[dict[str, str]]()
    for module in modules:
        if any(models.setdefault(key, module.attributes[key]) != module.attributes[key] for key in _MODELS):
            raise ValueError("modules with different memory models cannot be joined")
        for total, own in zip(needs, required(module), strict=True):
            total |= own
        renamings.append(names := dict[str, str]())
        modes = frozenset(
            (x.attributes["execution_mode"], x.attributes["values"]) for x in module.walk() if "values" in x.attributes
        )
        for op in list(module.regions[0].block.ops):
            op.detach()
            for each in op.walk():
                each.attributes = {key: _renamed(value, names) for key, value in each.attributes.items()}
            old = getattr(op.attributes.get("sym_name"), "data", "")
            if (key := (_content(op), short_name(op) == "func" and modes)) not in kept:
                kept[key] = old and next(x for x in (f"{old}_{n}" if n else old for n in count()) if x not in taken)
                op.attributes |= {"sym_name": StringAttr(kept[key])} if old else {}
                taken.add(kept[key])
                body.add_op(op)
            names[old] = kept[key]
    return OPS["module"].create(
        attributes=models | {"vce_triple": requirements(*needs)}, regions=[Region(body)]
    ), renamings
