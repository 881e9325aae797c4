"""The short forms that StableHLO, CHLO and a few TTIR ops are printed in.

Nearly all are ``op [WORD,] operands [, key = value]... [attributes] : types``, which one rule reads.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from xdsl.dialects.builtin import FunctionType, TupleType
from xdsl.ir import Attribute, Block, Operation, Region
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.utils.mlir_lexer import MLIRTokenKind

from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.literals import Literal, held

# What the short form calls an attribute, where the generic form has another name.
_RENAMED = {
    "broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "dynamic_broadcast_in_dim": {"dims": "broadcast_dimensions"},
    "broadcast": {"sizes": "broadcast_sizes"},
    "transpose": {"dims": "permutation"},
    "reverse": {"dims": "dimensions"},
    "concatenate": {"dim": "dimension"},
    "get_dimension_size": {"dim": "dimension"},
    "iota": {"dim": "iota_dimension"},
    "dynamic_iota": {"dim": "iota_dimension"},
    "dynamic_slice": {"sizes": "slice_sizes"},
    "pad": {"low": "edge_padding_low", "high": "edge_padding_high", "interior": "interior_padding"},
    "fft": {"type": "fft_type", "length": "fft_length"},
    "rng": {"distribution": "rng_distribution"},
    "rng_bit_generator": {"algorithm": "rng_algorithm"},
    "convolution": {
        "stride": "window_strides",
        "pad": "padding",
        "lhs_dilate": "lhs_dilation",
        "rhs_dilate": "rhs_dilation",
        "reverse": "window_reversal",
    },
}
# The attributes that stand with no key, in order.
_POSITIONAL = {
    "compare": ("comparison_direction", "compare_type"),
    "composite": ("name",),
    "custom_call": ("call_target_name",),
}
_GIVES_NOTHING = ("check.", "stablehlo.return", "sdy.return", "sdy.sharding_group")
# The other ops of Shardy have forms of their own, and appear only once it has begun to partition.
_SHARDY = {"mesh", "manual_computation", "return", "reshard", "propagation_barrier"}
_SHARDY |= {"sharding_constraint", "sharding_group"}


@dataclass
class _Form:
    """An op as it is read."""

    name: str
    parser: Parser
    operands: list[UnresolvedOperand] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)

    @property
    def short(self) -> str:
        return self.name.partition(".")[2]

    def comma(self) -> bool:
        return self.parser.parse_optional_punctuation(",") is not None

    def at(self, kind: MLIRTokenKind) -> bool:
        return self.parser._current_token.kind == kind

    def value(self) -> Any:
        parser = self.parser
        if self.at(MLIRTokenKind.L_SQUARE):
            with parser._nested():  # type: ignore[attr-defined]
                items = tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, self.value))
            return (items, self.value()) if parser.parse_optional_keyword("x") else items
        if self.at(MLIRTokenKind.LESS):  # an algorithm, which says only how precise a product must be
            parser._parse_dialect_symbol_body()
            return None
        if self.at(MLIRTokenKind.BARE_IDENT) and parser._current_token.text not in (
            "true",
            "false",
            "dense",
            "dense_resource",
        ):
            return parser.parse_identifier()
        number = parser.parse_optional_number(allow_boolean=True)
        return parser.parse_attribute() if number is None else number

    def text(self, read: Callable[[], object]) -> str:
        """Of what ``read`` passes over."""
        start = self.parser.pos
        read()
        return self.parser.lexer.input.content[start : self.parser.pos].strip()

    def keyed(self) -> None:
        key = self.parser.parse_identifier()
        self.parser.parse_punctuation("=")
        self.values[_RENAMED.get(self.short, {}).get(key, key)] = self.value()

    def items(self) -> None:
        """Operands, bare words and keyed values, in any order."""
        parser, positional = self.parser, iter(_POSITIONAL.get(self.short, ("value",)))
        while not (self.at(MLIRTokenKind.COLON) or self.at(MLIRTokenKind.L_BRACE) or self.at(MLIRTokenKind.EOF)):
            start = parser.pos
            if self.at(MLIRTokenKind.PERCENT_IDENT):
                self.operands.append(parser.parse_unresolved_operand())
            elif parser.parse_optional_punctuation("(") or parser.parse_optional_punctuation(")") or self.comma():
                continue
            elif self.at(MLIRTokenKind.L_SQUARE):
                return
            elif parser.parse_optional_identifier() and self.at(MLIRTokenKind.EQUAL):
                parser._resume_from(start)
                self.keyed()
            else:
                parser._resume_from(start)
                key = next(positional, None) or parser.raise_error(f"{self.name} does not take this")
                self.values[key] = (
                    parser.parse_optional_str_literal() or parser.parse_optional_symbol_name() or self.value()
                )
                if isinstance(getattr(self.values[key], "data", None), Literal):
                    return

    def argument(self) -> Parser.Argument:
        return (self.parser.parse_argument(), self.parser.parse_optional_location())[0]

    def attributes(self) -> None:
        self.values |= self.parser.parse_optional_attr_dict()

    def types(self) -> tuple[list[Attribute], list[Attribute]]:
        """The operands' types and the results'. A list with no arrow leaves out those that repeat."""
        parser, count = self.parser, len(self.operands)
        self.attributes()
        parser.parse_punctuation(":")
        listed: list[Any] = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        if isinstance(listed[0], FunctionType):
            return list(listed[0].inputs), list(listed[0].outputs)
        if parser.parse_optional_keyword("into"):
            listed.append(parser.parse_type())
        inputs = (listed + listed[-1:] * count)[:count]
        if parser.parse_optional_punctuation("->"):
            several = parser.parse_optional_comma_separated_list(parser.Delimiter.PAREN, parser.parse_type)
            return inputs, [parser.parse_type()] if several is None else list(several)
        if self.short == "tuple" and isinstance(listed[0], TupleType):
            return list(listed[0].types), listed
        if self.short == "complex":
            return [type(listed[0])(listed[0].element_type.element_type, listed[0].shape)] * count, listed
        return inputs, [] if self.name.startswith(
            _GIVES_NOTHING
        ) else listed if self.short == "optimization_barrier" else listed[-1:]


Types = tuple[list[Attribute], list[Attribute]]


def _usual(form: _Form) -> Types:
    form.items()
    if "format" in form.values:
        bits = re.fullmatch(r"e(\d+)m(\d+)", str(form.values.pop("format")))
        bits = bits or form.parser.raise_error("expected a format such as e5m10")
        form.values |= {"exponent_bits": int(bits[1]), "mantissa_bits": int(bits[2])}
    if form.short == "dot_general":
        pairs = {kind: form.values.pop(f"{kind}_dims", ((), ())) for kind in ("batching", "contracting")}
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs.values()):
            form.parser.raise_error("expected dimensions such as [0] x [1]")
        sides = enumerate(("lhs", "rhs"))
        form.values["dot_dimension_numbers"] = {
            f"{side}_{kind}_dimensions": pairs[kind][n] for n, side in sides for kind in pairs
        }
    return form.types()


def _with_constant(form: _Form) -> Types:
    form.attributes()
    form.items()
    form.attributes()
    if form.comma():
        form.keyed()
    literal = getattr(form.values.get("value"), "data", None)
    if not isinstance(literal, Literal):
        form.parser.raise_error(f"{form.name} needs a value such as dense<1.0> : tensor<f32>")
    return ([literal.type], []) if form.operands else ([], [literal.type])


def _return(form: _Form) -> Types:
    return _usual(form) if form.at(MLIRTokenKind.PERCENT_IDENT) else ([], [])


def _slice(form: _Form) -> Types:
    parser = form.parser

    def one() -> tuple[int, int, int]:
        start, _, limit = parser.parse_integer(), parser.parse_punctuation(":"), parser.parse_integer()
        return start, limit, parser.parse_integer() if parser.parse_optional_punctuation(":") else 1

    form.items()
    ranges = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, one)
    form.values |= {
        key: tuple(each[n] for each in ranges) for n, key in enumerate(("start_indices", "limit_indices", "strides"))
    }
    return form.types()


def _tuple_element(form: _Form) -> Types:
    form.items()
    (form.values["index"],) = form.value()
    return form.types()


def _convolution(form: _Form) -> Types:
    parser = form.parser
    form.operands = list(parser.parse_op_args_list())
    parser.parse_keyword("dim_numbers")
    parser.parse_punctuation("=")
    start = parser.pos
    form.value()
    parser.parse_punctuation("->")
    form.value()
    form.values["dimension_numbers"] = parser.lexer.input.content[start : parser.pos]
    if form.comma():
        parser.parse_keyword("window")
        parser.parse_punctuation("=")
        parser.parse_comma_separated_list(parser.Delimiter.BRACES, form.keyed)
    return form.types()


def _reduce(form: _Form) -> Types:
    parser = form.parser

    def pair() -> tuple[UnresolvedOperand, UnresolvedOperand]:
        with parser.in_parens():
            operand, _, _ = (
                parser.parse_unresolved_operand(),
                parser.parse_keyword("init"),
                parser.parse_punctuation(":"),
            )
            return operand, parser.parse_unresolved_operand()

    pairs = parser.parse_comma_separated_list(parser.Delimiter.NONE, pair)
    form.operands = [each[side] for side in (0, 1) for each in pairs]
    applied = parser.parse_optional_keyword("applies") and parser.parse_identifier()
    parser.parse_keyword("across")
    form.keyed()
    inputs, outputs = form.types()
    if applied:
        block = Block(arg_types=inputs[-1:] * 2)
        block.add_op(op := parser._get_op_by_name(applied).create(operands=block.args, result_types=inputs[-1:]))
        block.add_op(parser._get_op_by_name("stablehlo.return").create(operands=op.results))
        form.regions.append(Region(block))
    else:
        parser.parse_keyword("reducer")
        arguments = [parser.parse_comma_separated_list(parser.Delimiter.PAREN, form.argument) for _ in pairs]
        form.regions.append(parser.parse_region([each[side] for side in (0, 1) for each in arguments]))
    return inputs, outputs


def _while(form: _Form) -> Types:
    parser = form.parser

    def carried() -> Parser.UnresolvedArgument:
        name, _ = parser.parse_argument(expect_type=False), parser.parse_punctuation("=")
        form.operands.append(parser.parse_unresolved_operand())
        return name

    names = parser.parse_comma_separated_list(parser.Delimiter.PAREN, carried)
    types: list[Attribute] = []
    if parser.parse_optional_punctuation(":"):
        types += parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    parser.parse_optional_attr_dict_with_keyword()
    for keyword in ("cond", "do"):
        parser.parse_keyword(keyword)
        form.regions.append(parser.parse_region([name.resolve(type) for name, type in zip(names, types, strict=True)]))
    return types, types


def _container(form: _Form) -> Types:
    form.regions.append(form.parser.parse_region())
    return [], []


def _description(form: _Form) -> Types:
    """``ttcore.device @name = <...>`` or a mesh."""
    form.values["sym_name"] = form.parser.parse_symbol_name()
    form.parser.parse_punctuation("=")
    form.values[form.short] = form.text(form.value)
    form.attributes()
    return [], []


def _manual_computation(form: _Form) -> Types:
    parser = form.parser
    form.operands = list(parser.parse_op_args_list())
    names = partial(parser.parse_comma_separated_list, parser.Delimiter.BRACES, parser.parse_str_literal)
    for key, read in (("in_shardings", form.value), ("out_shardings", form.value), ("manual_axes", names)):
        parser.parse_keyword(key)
        parser.parse_punctuation("=")
        form.values[key] = form.text(read)
    arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, form.argument)
    form.regions.append(parser.parse_region(arguments))
    return form.types()


def _cached_call(form: _Form) -> Types:
    parser = form.parser
    with parser.in_parens():
        form.values["callee"], _ = parser.parse_symbol_name(), parser.parse_punctuation(",")
        form.operands = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_unresolved_operand)
    return form.types()


_FORMS: dict[str, Callable[[_Form], Types]] = {
    "constant": _with_constant,
    "expect_eq_const": _with_constant,
    "expect_almost_eq_const": _with_constant,
    "return": _return,
    "slice": _slice,
    "get_tuple_element": _tuple_element,
    "convolution": _convolution,
    "reduce": _reduce,
    "while": _while,
    "device_module": _container,
    "cpu_module": _container,
    "device": _description,
    "mesh": _description,
    "manual_computation": _manual_computation,
    "load_cached": _cached_call,
}


def parse_short_form(name: str, op: type[Operation], parser: Parser) -> Operation:
    form, start = _Form(name, parser), parser.pos
    if name.startswith("sdy.") and form.short not in _SHARDY:
        raise UnsupportedError(
            f"{name} is not an op that can be compiled; give the module as it was before partitioning"
        )
    inputs, outputs = _FORMS.get(form.short, _usual)(form)
    operands = parser.resolve_operands(form.operands, inputs, start)
    return op.create(operands=operands, result_types=outputs, attributes=held(form.values), regions=form.regions)
