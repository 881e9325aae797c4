"""Modules to MLIR text and back."""

from io import StringIO
from typing import Any

from xdsl.context import Context
from xdsl.dialects import arith, func, scf, tensor
from xdsl.dialects.builtin import AnyFloat, Builtin, ModuleOp, VectorType
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException

from tilewright.errors import FileError, InvalidIRError
from tilewright.ir import host
from tilewright.ir.definition import OpaqueBody
from tilewright.ir.locations import at
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import Param, assumptions_of
from tilewright.ir.sparse import Sparse
from tilewright.ir.ttcore import TTCore
from tilewright.ir.ttir import TTIR
from tilewright.ir.ttnn import HeldAttr

_ESCAPES = {byte: f"\\{byte:02X}" for byte in (*range(0x20), ord('"'), *range(0x7F, 0x100))} | {ord("\\"): "\\\\"}


class _AttributePrinter(Printer):
    def print_bytes_literal(self, bytestring: bytes) -> None:
        """xDSL's takes a call for each byte."""
        self.print_string(f'"{bytestring.decode("latin-1").translate(_ESCAPES)}"')


class _Printer(_AttributePrinter):
    """Spells each attribute once: types and locations repeat, and they are most of the text."""

    def __init__(self, stream: StringIO, generic: bool) -> None:
        super().__init__(stream, print_generic_format=generic, print_debuginfo=generic)
        self._spellings: dict[int, tuple[Attribute, str]] = {}

    def print_op(self, op: Operation) -> None:
        if isinstance(op, func.FuncOp) and isinstance(body := next(iter(op.body.walk()), None), OpaqueBody):
            op = body.as_ops()
        # xDSL's short form leaves out the type of a vector condition, which MLIR then takes to be a scalar.
        generic = self.print_generic_format
        self.print_generic_format |= op.name == "arith.select" and isinstance(op.operands[0].type, VectorType)
        super().print_op(op)
        self.print_generic_format = generic

    def print_attribute(self, attribute: Attribute) -> None:
        if self.printing_location:
            super().print_attribute(attribute)
            return
        if id(attribute) not in self._spellings:
            _AttributePrinter(stream := StringIO()).print_attribute(attribute)
            self._spellings[id(attribute)] = attribute, stream.getvalue()
        self.print_string(self._spellings[id(attribute)][1])


def to_text(op: Operation, *, generic: bool = False) -> str:
    """The op as MLIR text. The generic form is complete: it has the locations too."""
    stream = StringIO()
    _Printer(stream, generic).print_op(op)
    return stream.getvalue() + "\n"


class TextParser(Parser):
    """MLIR prints a string that is not ASCII as escaped bytes, which xDSL would not take for a string."""

    class _TensorLiteralElement(Parser._TensorLiteralElement):
        def to_type(self, parser: Any, type: Any) -> Any:
            """A float in hexadecimal is its bits. xDSL prints some so, and would read them as an integer."""
            if isinstance(type, AnyFloat) and isinstance(self.value, int) and self.span.text.lower().startswith("0x"):
                return type.unpack(self.value.to_bytes(type.compile_time_size, "little"), 1)[0]
            return super().to_type(parser, type)

    def parse_optional_bytes_literal(self) -> bytes | None:
        return None

    def parse_optional_str_literal(self) -> str | None:
        data = super().parse_optional_bytes_literal()
        return super().parse_optional_str_literal() if data is None else data.decode(errors="replace")


def parse_ttir(text: str, name: str = "<text>") -> ModuleOp:
    """Reads and verifies a TTIR module."""
    context = Context()
    for dialect in (Builtin, func.Func, scf.Scf, tensor.Tensor, arith.Arith, TTIR, TTCore, host.Host, Sparse, Param):
        context.load_dialect(dialect)
    context.load_attr_or_type(HeldAttr)
    try:
        module = TextParser(context, text, name).parse_module()
    except (ParseError, VerifyException) as error:
        raise InvalidIRError(str(error)) from None
    assumptions = assumptions_of(module)
    for op in module.walk():
        try:
            with assuming(assumptions):
                op.verify(verify_nested_ops=False)
        except VerifyException as error:
            raise InvalidIRError(f"{name}: {error}{at(op.location)}") from None
        if isinstance(op, host.TileKernel) and (version := op.settings["version"]) != host.KERNEL_VERSION:
            raise FileError(f"the program has a kernel of format version {version}, which needs a newer Tilewright")
    return module
