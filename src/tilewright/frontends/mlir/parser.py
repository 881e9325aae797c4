"""xDSL's parser, taught what real files hold: location aliases, huge constants, and dialects that it does not know.

An op of a graph dialect is parsed but not interpreted. `importer` gives it its meaning, and checks it.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    UNKNOWN_LOC,
    Builtin,
    LocationAttr,
    ModuleOp,
    ShapedType,
    TensorType,
    UnregisteredAttr,
)
from xdsl.ir import Attribute, BlockArgument, Operation, Region, SSAValue, TypeAttribute
from xdsl.ir.affine import AffineMap
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.lexer import Span
from xdsl.utils.mlir_lexer import MLIRTokenKind

from tilewright.errors import Error, InvalidIRError, UnsupportedError
from tilewright.frontends import linalg
from tilewright.frontends.linalg.forms import SemiAffineParser
from tilewright.frontends.mlir.encodings import EncodingAttr, read_encoding
from tilewright.frontends.mlir.limits import DEEPEST_NESTING, LARGEST_ALIAS
from tilewright.frontends.mlir.literals import Literal, SparseLiteral
from tilewright.frontends.mlir.syntax import parse_short_form
from tilewright.ir.definition import PythonValue
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.locations import located
from tilewright.ir.parameters.dialect import Param
from tilewright.ir.parameters.expression import Expression
from tilewright.ir.text import TextParser

_SHORT_NAMES = {"module": "builtin.module", "return": "func.return", "call": "func.call"}
_SHORT_NAMES |= {f"util.{name}": f"func.{name}" for name in ("func", "return", "call")}  # as IREE calls them
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]++|\\.)*+"?)|//[^\n]*')
_LITERAL = re.compile(r'(?:[^>"]++|"[^"\n]*+")*+')
_SIZES = re.compile(r"(?:(?:\d{1,30}|\?)\s*x\s*)*+")
_RESOURCE = re.compile(r'(?<![\w.$-])([\w.$-]++)"?\s*+:\s*+"(0x[^"]*+)"')


class _Alias(NamedTuple):
    name: str


class Part(NamedTuple):
    """A file's text, or the piece of it that begins at a line."""

    text: str
    file: str
    line: int = 1


class Places:
    """Turns positions in a part into lines and columns of its file."""

    def __init__(self, part: Part) -> None:
        self._part, self._line_starts = part, [0, *(match.end() for match in re.finditer("\n", part.text))]

    def location(self, position: int, label: str = "") -> LocationAttr:
        line = bisect_right(self._line_starts, position) - 1
        return located(label, self._part.file, self._part.line + line, position - self._line_starts[line] + 1)


def without_comments(text: str) -> str:
    """All else keeps its line and column."""
    return _STRING_OR_COMMENT.sub(r"\1", text)


class _Parser(TextParser):
    def __init__(self, context: Context, part: Part) -> None:
        text = without_comments(part.text)
        self._lines, self._depth = Places(part._replace(text=text)), 0
        self._resources: dict[str, str] = {}
        self._short_forms: dict[str, type[Operation]] = {}
        # A location is kept for its name alone, and an alias may be defined after its use.
        self._label: str | _Alias | None = None
        self._aliases: dict[str, str | _Alias | None] = {}
        self._places: list[tuple[Operation, int, str | _Alias | None]] = []
        # The length and the depth of each alias, were those that it uses written out.
        self._extents: dict[str, tuple[int, int]] = {}
        super().__init__(context, text, part.file)
        self.ssa_values = ChainMap()  # type: ignore[assignment]

    @contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > DEEPEST_NESTING:
            self.raise_error(f"this is nested beyond the limit of {DEEPEST_NESTING} levels")
        yield
        self._depth -= 1

    def parse_optional_type(self) -> TypeAttribute | None:
        with self._nested():
            return super().parse_optional_type()

    def parse_optional_attribute(self) -> Attribute | None:
        with self._nested():
            return super().parse_optional_attribute()

    def parse_operation(self) -> Operation:
        start = self.pos
        with self._nested():
            try:
                op = super().parse_operation()
            except UnsupportedError as error:
                if error.reason is not None:
                    raise
                raise diagnostic(UnsupportedError, self._lines.location(start), str(error)) from None
        self._places.append(
            (op, start, self._label if self.lexer.input.content.rfind("loc(", start, self.pos) >= 0 else None)
        )
        self._label = None
        return op

    def parse_optional_region(self, arguments: Sequence[Parser.Argument] | None = None) -> Region | None:
        """xDSL copies the names in scope for each region, which takes quadratic time unless that copy is of none."""
        outer: Any = self.ssa_values
        self.ssa_values = outer.new_child()
        region = super().parse_optional_region(arguments)
        self.ssa_values = outer
        return region

    def resolve_operand(self, operand: UnresolvedOperand, type: Any) -> Any:
        """A graph has no forward references, and xDSL would report this one at the end of the file."""
        if operand.operand_name not in self.ssa_values:
            self.raise_error(f"%{operand.operand_name} is not defined before this use", operand.span)
        return super().resolve_operand(operand, type)

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        super()._register_ssa_definition(name, values, span)
        if values and isinstance(values[0], BlockArgument) and values[0].name_hint:
            values[0]._name = name  # inputs are passed by this name, so it keeps a suffix such as _1

    def _parse_dialect_symbol_body(self) -> str:
        """Spaces are dropped, or two spellings of one quantized type would be two types."""
        return re.sub(r" ?([,:]) ?", r"\1", " ".join(super()._parse_dialect_symbol_body().split()))

    def _parse_tensor_attrs(self) -> Any:
        """In one step, which is quicker, and allows spaces around each ``x``."""
        sizes: Any = _SIZES.match(self.lexer.input.content, self.pos)
        if self._current_token.kind == MLIRTokenKind.STAR:
            return super()._parse_tensor_attrs()
        self._resume_from(sizes.end())
        shape = [DYNAMIC_INDEX if size == "?" else int(size) for size in re.findall(r"\d+|\?", sizes[0])]
        type = TensorType(self.parse_type(), shape)
        has_encoding, start = self.parse_optional_punctuation(","), self.pos
        encoding = self.parse_attribute() if has_encoding else None
        if isinstance(encoding, UnregisteredAttr) and encoding.attr_name.data == EncodingAttr.name:
            try:
                sparse = read_encoding(encoding.value.data, len(shape))
            except ValueError as reason:
                self.raise_error(f"#{EncodingAttr.name} {reason}", start)
            return TensorType(type.element_type, shape, sparse) if sparse else type
        # Any other encoding is a layout on a device, which does not change the values.
        return TensorType(type.element_type, shape, encoding) if isinstance(encoding, Expression) else type

    def parse_affine_map(self) -> AffineMap:
        return SemiAffineParser(self._parser_state).parse_affine_map()

    def _get_op_by_name(self, name: str) -> type[Operation]:
        name = _SHORT_NAMES.get(name, name)
        if "." not in name:
            start = self.lexer.input.content.rfind(name, 0, self.pos)
            self.raise_error(f"there is no op named {name!r}", start if start >= 0 else self.pos)
        op: Any = self.ctx.get_op(name)
        if op.name == name:
            return op  # type: ignore[no-any-return]
        if name not in self._short_forms:
            form = linalg.load() if name.partition(".")[0] in linalg.DIALECTS else parse_short_form
            parse = classmethod(lambda cls, parser: form(name, cls, parser))
            self._short_forms[name] = type(op.__name__, (op,), {"parse": parse})
        return self._short_forms[name]

    def _parse_label(self) -> str | _Alias | None:
        """Reads any location, and gives the first name in it."""
        with self._nested():
            if alias := self._parse_optional_token(MLIRTokenKind.HASH_IDENT):
                return _Alias(alias.text)
            if (name := self.parse_optional_str_literal()) is not None:
                if self._current_token.kind != MLIRTokenKind.COLON:
                    self.parse_optional_comma_separated_list(self.Delimiter.PAREN, self._parse_label)
                    return name
                while self.parse_optional_punctuation(":") or self.parse_optional_keyword("to"):
                    self.parse_optional_integer()
                return None
            kind = self.parse_keyword_in(("unknown", "callsite", "fused"), " in a location")
            if kind == "callsite":
                with self.in_parens():
                    return (self._parse_label(), self.parse_keyword("at"), self._parse_label())[0]
            if kind == "fused":
                self.parse_optional_comma_separated_list(self.Delimiter.ANGLE, self.parse_attribute)
                return next(
                    filter(None, self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_label)), None
                )
            return None

    def _parse_location(self) -> LocationAttr:
        self._label = self._parse_label()
        return UNKNOWN_LOC

    def _parse_alias_def(self) -> None:
        """Aliases of aliases can nest without brackets, and a few lines of them can stand for billions of items."""
        name, self._label = self._current_token.span, None
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        self._aliases[name.text] = self._label
        if self.attribute_aliases[name.text] is UNKNOWN_LOC:
            return
        words = re.findall(r"[#!][\w.$-]+", self.lexer.input.content[name.end : self.pos])
        used = [self._extents[word] for word in words if word in self._extents]
        size, depth = sum(size for size, _ in used), max((depth for _, depth in used), default=0)
        if size > LARGEST_ALIAS or depth >= DEEPEST_NESTING:
            limits = f"{DEEPEST_NESTING} levels and {LARGEST_ALIAS:,} characters"
            self.raise_error(f"the aliases in this one expand beyond the limits of {limits}", name)
        self._extents[name.text] = size + self.pos - name.end, depth + 1

    def _parse_literal(self, resources: dict[str, str] | None, kind: type[Literal] = Literal) -> Any:
        if self._current_token.kind != MLIRTokenKind.LESS:
            self.raise_error("expected '<'")
        text: Any = _LITERAL.match(self.lexer.input.content, self._current_token.span.end)
        self._resume_from(text.end())
        self.parse_punctuation(">")
        self.parse_punctuation(":")
        start, type = self.pos, self.parse_type()
        if not isinstance(type, ShapedType):
            self.raise_error(f"a constant needs a tensor type, not {type}", start)
        return PythonValue(kind(text[0], type, resources))

    def _parse_optional_builtin_parametrized_attr(self) -> Any:
        if self.parse_optional_keyword("sparse"):
            return self._parse_literal(None, SparseLiteral)
        return super()._parse_optional_builtin_parametrized_attr()

    def _parse_builtin_dense_attr(self) -> Any:
        return self._parse_literal(None)

    def _parse_builtin_dense_resource_attr(self) -> Any:
        return self._parse_literal(self._resources)

    def _parse_builtin_opaque_attr(self) -> Any:
        return self._parse_literal({})  # how older files spell an elided constant

    def _parse_file_metadata_dictionary(self) -> None:
        text = self.lexer.input.content
        if (end := text.find("#-}", self.pos)) < 0:
            self.raise_error("the resources have no closing '#-}'")
        self._resources.update(_RESOURCE.findall(text, self.pos, end))
        self._resume_from(end + 3)

    def _resolved(self, label: str | _Alias | None) -> str:
        for _ in range(DEEPEST_NESTING):
            if not isinstance(label, _Alias):
                return label or ""
            label = self._aliases.get(label.name)
        return ""

    def run(self) -> ModuleOp:
        module = self.parse_module()
        for op, position, label in self._places:
            op.location = self._lines.location(position, self._resolved(label))
        return module


def parsed(part: Part, read: Callable[[], ModuleOp], position: Callable[[], int]) -> ModuleOp:
    """Runs a parser on the part without its comments, and makes a diagnostic of whatever stops it."""
    cause: Exception
    try:
        return read()
    except Error:
        raise
    except ParseError as error:
        start, message, cause = error.span.start, error.msg, error
    except VerifyException as error:
        start, message, cause = position(), str(error), error
    except RecursionError as error:
        start, message, cause = position(), "this is nested too deeply", error
    except Exception as error:  # on malformed text, xDSL raises many kinds besides its own
        start, message, cause = position(), f"cannot read this ({error})", error
    text = without_comments(part.text).rstrip()
    message = re.sub(r"(?i)could not parse entire input!|^ in block definition", "expected an op", message[:300])
    message = re.sub(r"^[A-Z](?=[a-z])", lambda first: first[0].lower(), message).replace("\n", " ")
    if start >= len(text):
        start, message = len(text), f"the text ends too soon: {message}"
    elif not (" " <= text[start] <= "~" or text[start] in "\t\n"):  # it may not show in the source line
        kind = "a terminal's colour code" if text[start] == "\x1b" else unicodedata.name(text[start], "unnamed").lower()
        message = f"unexpected character U+{ord(text[start]):04X} ({kind}); remove it"
    place = Places(part._replace(text=text)).location(start)
    raise diagnostic(InvalidIRError, place, message) from cause


def parse_source(part: Part) -> ModuleOp:
    """Each op's location is its place in the text, under the name that the text gives it."""
    context = Context(allow_unregistered=True)
    for dialect in (Builtin, func.Func, Param):
        context.load_dialect(dialect)
    parsers: list[_Parser] = []

    def read() -> ModuleOp:
        parsers.append(_Parser(context, part))
        return parsers[0].run()

    return parsed(part, read, lambda: parsers[0].pos if parsers else 0)
