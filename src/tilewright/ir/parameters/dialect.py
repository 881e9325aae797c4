"""The param dialect: ops at a module's top that declare its parameters and symbols, and say what must hold of them."""

from collections.abc import Iterable
from typing import Any

from xdsl import irdl
from xdsl.dialects.builtin import IndexType, ModuleOp, StringAttr
from xdsl.ir import Dialect, Operation

from tilewright.ir.definition import INT64, TEXT, Setting, TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.keywords import define_with_keywords, with_settings
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION, Assumptions, Range
from tilewright.ir.parameters.expression import Expression, literal, parse

#: An expression, given as one, as its text or as its value.
EXPRESSION = Setting(lambda value: parse(value) if isinstance(value, str) else literal(value))

# A parameter. Where one shape is wanted, as by `emit`, it has the value of its `example`.
Declare = define_with_keywords(
    "param.declare", name=TEXT, least=INT64(0), most=INT64(LARGEST_DIMENSION), example=INT64(None)
)
# What `@name` stands for. It may use parameters and symbols, itself included.
Define = define_with_keywords("param.define", name=TEXT, value=EXPRESSION)
# A call whose sizes make this false is refused.
Require = define_with_keywords("param.require", holds=EXPRESSION, because=TEXT(""))
# The module was built for the sizes that make this true. The model may be right for others too.
Assume = define_with_keywords("param.assume", holds=EXPRESSION)


@irdl.irdl_op_definition
class Value(irdl.IRDLOperation):
    """In code that takes its sizes at run time: a parameter's value in this call."""

    name = "param.value"
    of = irdl.prop_def(StringAttr)
    result = irdl.result_def(IndexType)
    assembly_format = "$of attr-dict"


PARAM_OPS = (Declare, Define, Require, Assume)
Param = Dialect("param", [*PARAM_OPS, Value], [Expression])


def _settings(op: TableOp) -> dict[str, Any]:
    kinds = {TEXT.encode: str, INT64.encode: int, EXPRESSION.encode: Expression}
    for key, setting in op.SETTINGS.items():
        if setting.required and key not in op.properties:
            raise ValueError(f"needs its {key}")
        if key in op.properties and not isinstance(op.plain_settings[key], kinds[setting.encode]):
            raise ValueError(f"has a {key} of the wrong kind")
    return op.plain_settings


def symbols_in(ops: Iterable[Operation]) -> dict[str, Expression]:
    found: dict[str, Expression] = {}
    for op in ops:
        if isinstance(op, Define):
            with blaming(op.name, op.location):
                if (name := _settings(op)["name"]) in found:
                    raise ValueError(f"defines @{name} a second time")
                found[name] = op.plain_settings["value"]
    return found


def _range(name: str, least: int, most: int, example: int | None) -> Range:
    found = Range(least, most, min(max(least, 2), most) if example is None else example)
    if parse(name).names() != [name] or not 0 <= least <= found.example <= most <= LARGEST_DIMENSION:
        raise ValueError("needs a name that a formula can use, and 0 <= least <= example <= most < 2**31")
    return found


def assumptions_of(module: Operation) -> Assumptions:
    ops: list[Any] = [op for op in module.regions[0].ops if isinstance(op, PARAM_OPS)]
    ranges: dict[str, Range] = {}
    for op in (op for op in ops if isinstance(op, Declare)):
        with blaming(op.name, op.location):
            if (name := _settings(op)["name"]) in ranges:
                raise ValueError(f"declares {name} a second time")
            ranges[name] = _range(**op.settings)
    found = Assumptions(ranges, symbols_in(ops))
    for op in (op for op in ops if isinstance(op, (Require, Assume))):
        with blaming(op.name, op.location):
            if found.example(holds := found.fold(_settings(op)["holds"])) in (0, ()):
                raise ValueError("does not hold for the parameters' examples")
        if isinstance(op, Assume):
            found.conditions[holds] = None
        else:
            found.requirements[holds] = op.plain_settings["because"]
    return found


def without_declarations(module: ModuleOp) -> ModuleOp:
    for op in [op for op in module.ops if isinstance(op, PARAM_OPS)]:
        module.body.block.detach_op(op)
    return module


def declared(module: ModuleOp, assumptions: Assumptions) -> ModuleOp:
    """The module, with these in the place of what it declared."""
    ops = [
        with_settings(Declare, name=name, least=least, most=most if most < LARGEST_DIMENSION else None, example=example)
        for name, (least, most, example) in assumptions.ranges.items()
    ]
    ops += [with_settings(Require, holds=holds, because=why or None) for holds, why in assumptions.requirements.items()]
    ops += [with_settings(Assume, holds=holds) for holds in assumptions.conditions]
    first = without_declarations(module).body.block.first_op
    assert first is not None
    module.body.block.insert_ops_before(ops, first)
    return module
