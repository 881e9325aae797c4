"""Ops that hold only settings, written as ``schedule.tile dim = 0, size = "rows * 2"``."""

from typing import Any

from xdsl.parser import Parser
from xdsl.printer import Printer

from tilewright.ir.definition import INT64, INT64_ARRAY, TEXT, Setting, TableOp, define
from tilewright.ir.parameters.expression import Expression


def _print(op: TableOp, printer: Printer) -> None:
    def setting(key: str) -> None:
        value = op.plain_settings[key]
        printer.print_string(f" {key} = ")
        if isinstance(value, str | Expression):
            printer.print_string_literal(value if isinstance(value, str) else value.text)
        else:
            printer.print_string(str(list(value) if isinstance(value, tuple) else value))

    printer.print_list([key for key in op.SETTINGS if key in op.properties], setting, ",")


def _parse(op: type[TableOp], parser: Parser) -> TableOp:
    def number() -> int:
        if abs(value := parser.parse_integer(allow_boolean=False)) >= 1 << 62:
            parser.raise_error(f"{op.name} has a number that is too large")
        return value

    def setting() -> tuple[str, Any]:
        """A value of the wrong kind is kept, for whoever reads the op to refuse."""
        if (key := parser.parse_identifier()) not in op.SETTINGS:
            parser.raise_error(f"{op.name} has no setting {key}; it takes: {', '.join(op.SETTINGS)}")
        parser.parse_punctuation("=")
        start, text = parser.pos, parser.parse_optional_str_literal()
        listed = parser.parse_optional_comma_separated_list(Parser.Delimiter.SQUARE, number) if text is None else None
        value = text if text is not None else number() if listed is None else listed
        own, plain = op.SETTINGS[key].encode, {str: TEXT, int: INT64, list: INT64_ARRAY}
        try:
            return key, (plain[type(value)].encode if own in (each.encode for each in plain.values()) else own)(value)
        except ValueError as reason:
            parser.raise_error(f"{op.name} {reason}", start)

    properties = dict(parser.parse_comma_separated_list(Parser.Delimiter.NONE, setting) if op.SETTINGS else ())
    return op.create(properties=properties)


def define_with_keywords(name: str, /, **settings: Setting) -> type[TableOp]:
    op = define(name, "", None, 0, **settings)
    op.print, op.parse = _print, classmethod(_parse)  # type: ignore[method-assign,assignment]
    return op


def with_settings(op: type[TableOp], /, **settings: Any) -> TableOp:
    properties = {key: op.SETTINGS[key].encode(value) for key, value in settings.items() if value is not None}
    return op.create(properties=properties)
