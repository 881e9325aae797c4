"""Sparse tensors in TTIR. A function takes and gives only their parts, which are dense.

A front end writes the dense formula over `assemble`, `convert` and `stored`. `graph.sparse` then moves each formula
into a `Kernel`, so no other pass ever meets a value that is too large to store.
"""

from collections.abc import Sequence
from typing import Any

from xdsl import irdl
from xdsl.ir import Attribute, Dialect
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure

from tilewright.dtypes import BOOL, Shape
from tilewright.errors import require
from tilewright.ir.definition import FLAG, INT64, INT64_ARRAY, TEXT, TableOp, define
from tilewright.ir.tensor import Tensor, apply
from tilewright.runtime.encoding import Encoding

#: The parameter for the entries of a result that has no bound, as in a product of two sparse matrices. A call that
#: needs more stops with `Status.FULL`.
ROOM = "room"


def _assembled(*parts: Shape, encoding: str, shape: Shape, **_: Any) -> Shape:
    (parsed := Encoding.parse(encoding)).require_fit(shape)
    require(len(parts) == len(parsed.roles), f"needs {len(parsed.roles)} parts, not {len(parts)}")
    require(all(len(each) == 1 for each in parts), "needs parts that are flat")
    return tuple(shape)


def _converted(shape: Shape, *, encoding: str | None) -> Shape:
    if encoding is not None:
        Encoding.parse(encoding).require_fit(shape)
    return shape


#: Its indices are checked before they are used, unless a kernel has made them. A weight is worth laying out anew.
Assemble = define(
    "sparse.assemble",
    "parts*",
    _assembled,
    1,
    encoding=TEXT,
    shape=INT64_ARRAY,
    checked=FLAG(False),
    weight=FLAG(False),
)
Convert = define("sparse.convert", "input", _converted, 1, encoding=TEXT(None))
Stored = define("sparse.stored", "input", lambda shape: shape)


@irdl.irdl_op_definition
class Kernel(TableOp):
    """One formula of sparse and dense tensors. With an ``encoding`` it gives parts, with room for so many ``entries``.

    If it ``grows``, that is `ROOM`. Each product, each reduction and the result are wrapped in a ``where`` that says
    which entries they need.
    """

    name = "sparse.kernel"
    inputs = irdl.var_operand_def()
    outputs = irdl.var_result_def()
    encoding = irdl.opt_prop_def(Attribute)
    entries = irdl.opt_prop_def(Attribute)
    grows = irdl.opt_prop_def(Attribute)
    body = irdl.region_def("single_block")
    traits = irdl.traits_def(Pure(), IsolatedFromAbove())


Kernel.OPERANDS, Kernel.SETTINGS = ("inputs*",), {"encoding": TEXT(None), "entries": INT64(0), "grows": FLAG(False)}
Kernel.RESULTS, Kernel.SHAPE_RULE, Kernel.SEGMENTED = 1, None, False
Yield = define("sparse.yield", "value", None, 0)
Yield.traits = irdl.traits_def(IsTerminator())

Sparse = Dialect("sparse", [Assemble, Convert, Stored, Kernel, Yield], [])


def assemble(encoding: Encoding, shape: Shape, parts: Sequence[Tensor], **flags: bool) -> Tensor:
    """The tensor that has those parts, which may have any shapes, and indices of any width."""
    for part, (role, _) in zip(parts[:-1], encoding.roles, strict=False):
        require(part.dtype.kind in ("signed", "unsigned"), f"needs integer {role}, not {part.dtype}")
    if encoding.last >= 0:
        wanted = next(encoding.parts(shape, BOOL, 0)).size
        require(parts[0].size == wanted, f"needs {wanted} positions for the shape {list(shape)}, not {parts[0].size}")
    flat = (each.reshape(each.size) for each in parts)
    return apply(Assemble, *flat, dtype=parts[-1].dtype, encoding=str(encoding), shape=shape, **flags)


def convert(x: Tensor, encoding: Encoding | None) -> Tensor:
    """The same values, stored so, or with None dense. A dense tensor's zeros are left out.

    A sum of sparse terms keeps an entry wherever it has a term, even if it would otherwise be dense.
    """
    return apply(Convert, x, encoding=encoding and str(encoding))


def stored(x: Tensor) -> Tensor:
    """Where a sparse tensor has an entry, which may hold zero."""
    return apply(Stored, x, dtype=BOOL)
