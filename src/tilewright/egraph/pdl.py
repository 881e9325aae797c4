"""Reads rules that are written in PDL, MLIR's dialect for patterns, as equations."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction

from xdsl.context import Context
from xdsl.dialects import pdl
from xdsl.dialects.builtin import Builtin, DenseIntOrFPElementsAttr, FloatAttr, IntegerAttr
from xdsl.ir import SSAValue
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from tilewright.egraph.syntax import OPERATOR_NAMES, spell
from tilewright.egraph.terms import Term, call, name, number
from tilewright.errors import OptionError, require

_DIALECTS = "ttir", "arith", "math"
_FLOAT_OPS = {f"{op}f": op for op in ("add", "sub", "mul", "div", "neg", "pow")}
_FLOAT_OPS |= {"absf": "fabs", "maximumf": "fmax", "minimumf": "fmin"}


def is_pdl(text: str) -> bool:
    return bool(re.search(r"\bpdl\.pattern\b", text))


def _constant(op: pdl.OperationOp) -> Term:
    given = dict(zip((each.data for each in op.attributeValueNames), op.attribute_values, strict=True))
    source = given.get("value", given.get("fill_value"))
    value = source.owner.value if source and isinstance(source.owner, pdl.AttributeOp) else None
    values: Sequence[float] = value.get_values() if isinstance(value, DenseIntOrFPElementsAttr) else []
    values = [value.value.data] if isinstance(value, FloatAttr | IntegerAttr) else values
    require(len(set(values)) == 1, "has a constant that is not one given number")
    return number(Fraction(values[0]))


def _term(value: SSAValue, names: dict[SSAValue, Term]) -> Term:
    op = value.owner
    if isinstance(op, pdl.OperandOp):
        return names.setdefault(value, name(f"x{len(names)}"))
    if isinstance(op, pdl.ResultOp) and not op.index.value.data:
        return _term(op.parent_, names)
    require(isinstance(op, pdl.OperationOp) and op.opName, "may use only operands, and the results of named ops")
    assert isinstance(op, pdl.OperationOp) and op.opName
    dialect, _, word = op.opName.data.partition(".")
    require(dialect in _DIALECTS, f"uses {op.opName.data}, which is not of {' or '.join(_DIALECTS)}")
    if word in ("constant", "full"):
        return _constant(op)
    require(not op.attribute_values, f"gives {op.opName.data} attributes, which a rule cannot match")
    return call((OPERATOR_NAMES | _FLOAT_OPS).get(word, word), *(_term(each, names) for each in op.operand_values))


def _equation(pattern: pdl.PatternOp) -> str:
    for op in pattern.walk():
        require(not op.name.startswith("pdl.apply_native"), "calls native code, which is not supported")
        is_constrained = isinstance(op, pdl.TypeOp) and op.constantType is not None
        require(not is_constrained, "asks for one type, and a rule holds for all")
    rewrite = pattern.body.block.last_op
    found = [op for op in pattern.walk() if isinstance(op, pdl.ReplaceOp)]
    require(isinstance(rewrite, pdl.RewriteOp) and len(found) == 1, "must replace one op")
    replacements = [found[0].repl_operation] if found[0].repl_operation else found[0].repl_values
    require(len(replacements) == 1 and found[0].op_value is rewrite.root, "must replace its root with one value")  # type: ignore[union-attr]
    names: dict[SSAValue, Term] = {}
    return spell(call("eq", _term(found[0].op_value, names), _term(replacements[0], names)))


def equations_in(text: str) -> Iterator[str]:
    context = Context()
    for dialect in Builtin, pdl.PDL:
        context.load_dialect(dialect)
    try:
        (module := Parser(context, text, "the rules").parse_module()).verify()
    except (ParseError, DiagnosticException) as error:
        raise OptionError(f"the rules are not valid PDL: {error}") from None
    for position, pattern in enumerate((op for op in module.walk() if isinstance(op, pdl.PatternOp)), 1):
        try:
            yield _equation(pattern)
        except (ValueError, OverflowError) as reason:
            raise OptionError(
                f"the pattern {pattern.sym_name.data if pattern.sym_name else position} {reason}"
            ) from None
