"""The ops of the `sparse` dialect, as `program.ir` prints them. Nothing that they claim of their indices is trusted."""

from collections.abc import Sequence

from xdsl.dialects import func
from xdsl.ir import Block, Region

from tilewright.dtypes import Shape
from tilewright.errors import require
from tilewright.frontends.linalg.sizes import require_shape
from tilewright.frontends.mlir.attributes import size
from tilewright.frontends.mlir.limits import never_stored
from tilewright.frontends.mlir.table import Source, reads
from tilewright.ir import sparse
from tilewright.ir.tensor import Tensor, building, cursor
from tilewright.runtime.encoding import COMPRESSED, DENSE, Encoding


def assemble_any(encoding: Encoding, shape: Shape, parts: Sequence[Tensor]) -> Tensor:
    """From parts that a file gives. Their lengths are checked here, and their indices when the program runs."""

    def take(wanted: int, what: str) -> None:
        found = next(given).size
        require_shape([found], [wanted], f"needs {wanted} {what}, not {found}")

    require(len(parts) == len(encoding.roles), f"needs {len(encoding.roles)} parts, not {len(parts)}")
    require(encoding.last >= 0, "needs a compressed level")
    encoding.require_fit(shape)
    given, parents = iter(parts), 1
    for number, level in enumerate(encoding.levels[: encoding.last + 1]):
        if level.kind == DENSE:
            parents *= level.size(shape)
        elif level.kind == COMPRESSED:
            take(parents + 1, f"positions for level {number}")
            parents = next(given).size
        else:
            take(parents, f"coordinates for level {number}")
    values, each = parts[-1], encoding.entry_size(shape)
    if values.rank > 1 and values.size == values.shape[0] * each:
        require_shape(values.shape[:1], [parents], f"needs values for {parents} entries, not {values.shape[0]}")
    else:
        take(parents * each, "values")
    return sparse.assemble(encoding.loose, shape, parts)


def _encoding(source: Source) -> Encoding | None:
    return Encoding.parse(source.settings["encoding"]) if "encoding" in source.settings else None


@reads(sparse.Assemble.name)
def assemble(source: Source, *parts: Tensor) -> Tensor:
    return assemble_any(Encoding.parse(source.settings["encoding"]), source.integers("shape"), parts)


@reads(sparse.Convert.name)
def convert(source: Source, x: Tensor) -> Tensor:
    return sparse.convert(x, _encoding(source))


@reads(sparse.Stored.name)
def stored(source: Source, x: Tensor) -> Tensor:
    return sparse.stored(x)


@reads(sparse.Kernel.name)
def kernel(source: Source, *operands: Tensor) -> list[Tensor]:
    """Its body is outlined again, as a function of its own, since a kernel's code relies on what that ensures."""
    from tilewright.graph.sparse.outline import outline

    require(len(source.op.regions) == 1, "needs a body")
    (before, location), end = cursor(), func.ReturnOp()
    block = Block([end], arg_types=[x.value.type for x in operands])
    function = func.FuncOp("kernel", (block.arg_types, ()), Region(block))
    with never_stored(), building(end, location):
        results = source.walker.region(source.op.regions[0], list(map(Tensor, block.args)))
        require(len(results) == 1, "needs a body that yields one value")
        end.operands = [sparse.convert(results[0], _encoding(source)).value]
    outline(function, lambda: size(source, "entries"))
    for argument, x in zip(block.args, operands, strict=True):
        argument.replace_all_uses_with(x.value)
    parts = list(map(Tensor, end.operands))
    block.erase_op(end)
    assert before.parent is not None
    before.parent.insert_ops_before([block.detach_op(op) for op in list(block.ops)], before)
    return parts
