"""Upstream's ``#sparse_tensor.encoding`` in a file's types."""

from dataclasses import replace
from typing import Any

from xdsl import irdl
from xdsl.ir import Data

from tilewright.dtypes import I64
from tilewright.errors import UnsupportedError
from tilewright.graph.rewrite import made_by, operand_of
from tilewright.graph.simplify import splat
from tilewright.ir.sparse import Assemble, Convert, assemble, convert
from tilewright.ir.tensor import Tensor, full
from tilewright.runtime.encoding import Encoding


@irdl.irdl_attr_definition
class EncodingAttr(Data[Encoding]):
    name = "sparse_tensor.encoding"

    @classmethod
    def parse_parameter(cls, parser: Any) -> Encoding:
        raise NotImplementedError  # it is read as an unknown attribute, and `read_encoding` makes this of that

    def print_parameter(self, printer: Any) -> None:
        printer.print_string(f"<{{ {self.data} }}>")


def read_encoding(body: str, rank: int) -> EncodingAttr | None:
    """``body`` stands between the angle brackets. A tensor whose levels are all dense is an ordinary one."""
    try:
        encoding = Encoding.parse(body.strip().removeprefix("{").removesuffix("}"))
    except UnsupportedError as error:
        raise UnsupportedError(f"#{EncodingAttr.name}: {error}") from None
    if encoding.rank != rank:
        raise ValueError(f"has the rank {encoding.rank}, and its tensor {rank}")
    return EncodingAttr(encoding) if encoding.last >= 0 else None


def encoding_in(type: Any) -> Encoding | None:
    attribute = getattr(type, "encoding", None)
    return attribute.data if isinstance(attribute, EncodingAttr) else None


def _with_widths(encoding: Encoding) -> Encoding:
    return replace(encoding, position_bits=encoding.position_bits or 64, coordinate_bits=encoding.coordinate_bits or 64)


def is_empty(x: Tensor) -> bool:
    """Whether it is a sparse tensor that is known to have no entries."""
    made = made_by(operand_of(x, Convert), Assemble)
    return made is not None and splat(made.operands[0]) == 0


def stored_as(x: Tensor, type: Any) -> Tensor:
    """The value, held as the type says. One that is so but for the order of its entries is left as it is."""
    wanted, made = encoding_in(type), made_by(x, Convert, Assemble)
    if made:
        given = made.settings["encoding"] and Encoding.parse(made.settings["encoding"])
        if len({each and _with_widths(each).canonical for each in (given, wanted)}) == 1:
            return x
    if wanted and splat(x) == 0:  # finding that it has no entries would take a look at each element
        places = Encoding.coordinates(range(x.rank))
        x = assemble(places, x.shape, [*[full((2,), 0, I64)] * (x.rank + 1), full((2,), 0, x.dtype)])
    return convert(x, wanted and _with_widths(wanted))
