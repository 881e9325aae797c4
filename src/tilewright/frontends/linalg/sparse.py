"""The ``sparse_tensor`` ops on whole tensors, and sparse constants."""

import numpy as np

from tilewright.dtypes import BY_NAME, I64
from tilewright.errors import require
from tilewright.frontends.linalg.sizes import require_shape
from tilewright.frontends.mlir.encodings import encoding_in
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.literals import SparseLiteral
from tilewright.frontends.mlir.table import Source, op_name, reads
from tilewright.frontends.ttir.sparse import assemble_any
from tilewright.ir.sparse import assemble, stored
from tilewright.ir.tensor import Tensor
from tilewright.runtime.encoding import Encoding

_CONVERT = "sparse_tensor.convert"


@reads(_CONVERT)
def convert(source: Source, x: Tensor) -> Tensor:
    """The importer stores each result as its type says."""
    wanted = source.op.results[0].type
    require_shape(x.shape, shape_of(wanted, partly=True), f"cannot convert {list(x.shape)} to {wanted}")
    return x.to(source.dtype)


@reads("sparse_tensor.number_of_entries")
def number_of_entries(source: Source, x: Tensor) -> Tensor:
    require(encoding_in(source.op.operands[0].type), "needs a tensor with a compressed level")
    return stored(x).to(I64).sum()


@reads("sparse_tensor.assemble")
def from_parts(source: Source, *parts: Tensor) -> Tensor:
    """The coordinates of a COO region may be the columns of one matrix."""
    if not (encoding := encoding_in(source.op.results[0].type)):
        raise ValueError("needs a result with a compressed level")
    *indices, values = parts
    columns = [
        x.narrow(1, n, 1) if x.rank == 2 else x for x in indices for n in range(x.shape[1] if x.rank == 2 else 1)
    ]
    unsigned = [x.to(BY_NAME[f"ui{x.dtype.bits}"]) if x.dtype.name in ("i8", "i16") else x for x in columns]
    return assemble_any(encoding, source.shape, [*unsigned, values])


def _is_kept_sparse(source: Source) -> bool:
    """Whether nothing needs a constant's zeros."""
    result = source.op.results[0]
    is_converted = all(op_name(use.operation) == _CONVERT for use in result.uses)
    return bool(encoding_in(result.type)) or (is_converted and result.first_use is not None)


def sparse_constant(source: Source) -> Tensor | None:
    """None unless the op's value is a list of entries that can stay one."""
    if not isinstance(literal := source.settings["value"], SparseLiteral) or not _is_kept_sparse(source):
        return None
    coordinates, values = literal.entries(source.dtype)
    parts = [source.walker.constant(x, x.shape) for x in (np.array([0, len(values)]), *coordinates, values)]
    shape = literal.type.get_shape()
    return assemble(Encoding.coordinates(range(len(shape))).loose, shape, parts)
