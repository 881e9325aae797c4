"""The dialect allows a little more than tt-mlir does. Before a module is printed, that is spelled tt-mlir's way."""

import math
from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.dtypes import BOOL
from tilewright.ir import host, shapes, ttir
from tilewright.ir.functions import entries
from tilewright.ir.meaning import inlined
from tilewright.ir.parameters.assumptions import assuming
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.ir.tensor import Tensor, building, full, where
from tilewright.ir.text import to_text
from tilewright.ir.ttcore import MeshesAttr
from tilewright.ir.windows import weight_gradient
from tilewright.ir.writes import restore_writes


def _even_padding(op: Any) -> None:
    """tt-mlir's conv3d pads both sides of a dimension alike."""
    if len(shapes.per_dimension(op.settings["padding"], 3)) > 3:
        pairs = shapes.paddings(op.settings["padding"], 3)
        extra = {dim: (low - min(low, high), high - min(low, high)) for dim, (low, high) in enumerate(pairs, 1)}
        op.operands[0] = Tensor(op.operands[0]).pad(extra).value
        op.properties["padding"] = op.SETTINGS["padding"].encode(tuple(map(min, pairs)))


def _added_mask(op: Any) -> None:
    """tt-mlir adds a mask to the scores, whatever its type."""
    if (mask := op.arguments[3]) and Tensor(mask).dtype is BOOL:
        op.operands[3] = where(Tensor(mask), full((), 0, Tensor(op.operands[0]).dtype), -math.inf).value


def _by_its_meaning(op: Any) -> None:
    op.results[0].replace_all_uses_with(inlined(op.settings["meaning"], list(map(Tensor, op.operands))).value)
    op.parent.erase_op(op)


def _as_a_product(op: Any) -> None:
    op.results[0].replace_all_uses_with(weight_gradient(*map(Tensor, op.operands), **op.settings).value)
    op.parent.erase_op(op)


_RESPELLINGS: dict[type[Operation], Callable[[Any], None]] = {
    host.TileKernel: _by_its_meaning,
    host.WeightGradient: _as_a_product,
    ttir.Conv3d: _even_padding,
    ttir.Attention: _added_mask,
}


def _one_mesh(module: ModuleOp) -> None:
    """Where its functions have different meshes, each op keeps its own."""
    spanning = [op for op in module.walk() if isinstance(op, ttir.MESH_OPS)]
    if len(meshes := {op.settings["mesh"] for op in spanning}) == 1:
        module.attributes[MeshesAttr.name] = MeshesAttr("x".join(map(str, meshes.pop())))
        for op in spanning:
            del op.properties["mesh"]


def printed(module: ModuleOp, *, generic: bool = False) -> str:
    """The module's text, as other tools read it. The module is used up."""
    with assuming(assumptions_of(module)):
        for function in entries(module):
            for kind, respell in _RESPELLINGS.items():
                for op in [op for op in function.walk() if type(op) is kind]:
                    with building(op, op.location):
                        respell(op)
            restore_writes(function)
        _one_mesh(module)
        return to_text(module, generic=generic)
