"""The pieces that the short forms of upstream's ops are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.builtin import IndexType, UnregisteredOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineExpr
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.parser.affine_parser import AffineParser
from xdsl.utils.mlir_lexer import MLIRToken, MLIRTokenKind

from tilewright.frontends.mlir.literals import held
from tilewright.frontends.mlir.table import op_name

#: In a list of offsets or sizes, it stands for the next operand.
DYNAMIC = -(1 << 63)
INDEX = IndexType()


def new_op(name: str, operands: Sequence[SSAValue], types: Sequence[Attribute], **values: Any) -> Operation:
    """An op that the text implies and does not spell."""
    return UnregisteredOp.with_name(name).create(operands=operands, result_types=types, attributes=held(values))


def element_of(type: Any) -> Any:
    return getattr(type, "element_type", type)


class SemiAffineParser(AffineParser):
    """xDSL's own refuses to multiply or divide by a symbol."""

    def _create_binop_expr(self, lhs: AffineExpr, rhs: AffineExpr, binop: MLIRToken) -> AffineExpr:
        kinds = AffineBinaryOpKind
        if binop.text == "-":
            return AffineBinaryOpExpr(kinds.Add, lhs, AffineBinaryOpExpr(kinds.Mul, rhs, AffineExpr.constant(-1)))
        return AffineBinaryOpExpr(next(kind for kind in kinds if kind.get_token() == binop.text), lhs, rhs)


@dataclass
class Form:
    """An op as it is read, with its attributes under the names that the generic form gives them."""

    name: str
    parser: Parser
    operands: list[SSAValue] = field(default_factory=list)
    results: list[Attribute] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)

    def at(self, kind: MLIRTokenKind) -> bool:
        return self.parser._current_token.kind == kind

    def takes(self, word: str) -> bool:
        """Passes over a keyword or a punctuation mark, if it comes next."""
        return self.parser.parse_optional_characters(word) is not None

    def expect(self, *words: str) -> None:
        for word in words:
            self.parser.parse_characters(word)

    def name_of_value(self) -> UnresolvedOperand:
        return self.parser.parse_unresolved_operand()

    def names(self) -> list[UnresolvedOperand]:
        """There may be none."""
        if not self.at(MLIRTokenKind.PERCENT_IDENT):
            return []
        return self.parser.parse_comma_separated_list(Parser.Delimiter.NONE, self.name_of_value)

    def add(self, names: Sequence[UnresolvedOperand], types: Sequence[Attribute]) -> None:
        self.operands += self.parser.resolve_operands(names, types, self.parser.pos)

    def indices(self, delimiter: Parser.Delimiter = Parser.Delimiter.SQUARE) -> None:
        names = self.parser.parse_optional_comma_separated_list(delimiter, self.name_of_value) or []
        self.add(names, [INDEX] * len(names))

    def integers(self) -> tuple[int, ...]:
        return tuple(self.parser.parse_comma_separated_list(Parser.Delimiter.SQUARE, self.parser.parse_integer))

    def mixed(self, key: str, delimiter: Parser.Delimiter = Parser.Delimiter.SQUARE) -> None:
        """A list such as ``[%i, 4]``."""

        def one() -> int:
            if not self.at(MLIRTokenKind.PERCENT_IDENT):
                return self.parser.parse_integer()
            self.add([self.name_of_value()], [INDEX])
            return DYNAMIC

        self.values[key] = tuple(self.parser.parse_comma_separated_list(delimiter, one))

    def attributes(self) -> None:
        self.values |= self.parser.parse_optional_attr_dict()

    def types(self, *separators: str) -> list[Any]:
        """What ends most forms: the attributes, a colon, and types."""
        self.attributes()
        self.expect(":")
        types = [self.parser.parse_type()]
        while any(map(self.takes, (",", *separators))):
            types.append(self.parser.parse_type())
        return types

    def arrow(self) -> list[Attribute]:
        """The types after an arrow, if there is one."""
        if not self.takes("->"):
            return []
        several = self.parser.parse_optional_comma_separated_list(Parser.Delimiter.PAREN, self.parser.parse_type)
        return [self.parser.parse_type()] if several is None else list(several)

    def typed_operands(self) -> int:
        """Reads ``%a, %b : A, B``, and gives their count."""
        if names := self.names():
            self.add(names, self.types())
        return len(names)

    def group(self, keyword: str) -> int:
        """Reads ``ins(%a, %b : A, B)``, if it comes next."""
        if not self.takes(keyword):
            return 0
        with self.parser.in_parens():
            return self.typed_operands()

    def assignments(self) -> tuple[list[Parser.UnresolvedArgument], list[UnresolvedOperand]]:
        """Reads ``(%argument = %initial, ...)``, if it comes next."""

        def one() -> tuple[Parser.UnresolvedArgument, UnresolvedOperand]:
            argument = self.parser.parse_argument(expect_type=False)
            self.expect("=")
            return argument, self.name_of_value()

        pairs = self.parser.parse_optional_comma_separated_list(Parser.Delimiter.PAREN, one) or []
        return [argument for argument, _ in pairs], [initial for _, initial in pairs]

    def region(self, arguments: Sequence[Parser.Argument] | None = None, end: str | None = None) -> None:
        """``end`` is a terminator that the text may leave out."""
        self.regions.append(region := self.parser.parse_region(arguments))
        if end and not region.blocks:
            region.add_block(Block())
        if end and ((last := region.blocks[-1].last_op) is None or op_name(last) != end):
            region.blocks[-1].add_op(new_op(end, [], []))
