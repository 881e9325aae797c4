"""The printer, against xDSL's own."""

from xdsl.dialects.builtin import ModuleOp, StringAttr

from tilewright.ir.text import parse_ttir, to_text


def test_any_string_is_spelled_as_xdsl_spells_it_and_is_read_back():
    name = StringAttr("".join(map(chr, range(300))) + "层😀")
    text = to_text(ModuleOp([], {"name": name}), generic=True)
    assert str(name) in text
    assert parse_ttir(text).attributes["name"] == name
