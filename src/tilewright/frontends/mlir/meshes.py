"""Finds the mesh that a function of a file is for."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation

from tilewright.chips import ONE_CHIP, Mesh
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import op_name, setting
from tilewright.options import Options, mesh_from


class MeshChoice(NamedTuple):
    """What the options say."""

    given: Mesh | None = None
    #: The target's own, for a file that says nothing.
    board: Mesh | None = None

    @classmethod
    def of(cls, options: Options) -> "MeshChoice":
        return cls(options.mesh and options.mesh_shape, None if options.mesh_shape == ONE_CHIP else options.mesh_shape)


NO_CHOICE = MeshChoice()


def _declared(function: Operation) -> Mesh | None:
    module = function.parent_op()
    while module is not None:
        for name in ("ttcore.meshes", "tt.meshes"):
            if found := re.search(r'"\s*=\s*([\dx]+)', str(module.attributes.get(name, ""))):
                return mesh_from(found[1])
        module = module.parent_op()
    return None


def _ratios(op: Operation) -> dict[object, int]:
    """For each dimension whose size is known: how many times as large it is on one side of the op as on the other."""
    sizes = zip(*(shape_of(x.type, partly=True) for x in (*op.operands[:1], *op.results[:1])), strict=False)
    return {dim: max(pair) // min(pair) for dim, pair in enumerate(sizes) if all(pair)}


def _implied(op: Operation) -> Iterator[tuple[object, int]]:
    """Axes of the mesh, each with the chips that the op's types show it to have."""
    settings = {key: setting(value) for key, value in (op.attributes | op.properties).items()}
    if isinstance(own := settings.get("mesh"), tuple):
        yield from enumerate(own)
    elif isinstance(chips := settings.get("num_devices"), int):
        yield settings.get("cluster_axis"), chips
    elif op_name(op) == "ttir.mesh_shard":
        if isinstance(dims := settings.get("shard_dims"), tuple):
            ratios = _ratios(op)
            yield from ((axis, ratios[dim]) for axis, dim in enumerate(dims) if dim in ratios and dims.count(dim) == 1)
    elif op_name(op) in ("ttir.all_gather", "ttir.reduce_scatter", "ttir.mesh_partition") and (ratios := _ratios(op)):
        yield settings.get("cluster_axis"), max(ratios.values())


def mesh_for(function: func.FuncOp, choice: MeshChoice) -> Mesh:
    """The option, else what the file states, else what its types imply, else the board's. Raises ValueError."""
    declared = _declared(function)
    if declared and choice.given and declared != choice.given:
        raise ValueError(f"is in a module for a mesh of {declared[0]}×{declared[1]}, which the option mesh contradicts")
    if known := choice.given or declared:
        return known
    spanning = [op for op in function.walk() if {"cluster_axis", "shard_dims"} & {*op.attributes, *op.properties}]
    sizes = dict(reversed([pair for op in spanning for pair in _implied(op)]))
    used = {setting(op.get_attr_or_prop("cluster_axis")) for op in spanning} & {0, 1}
    if choice.board is None and (not sizes or used - set(sizes)):
        raise ValueError("spans a mesh whose size the file does not give; give it with the option mesh, such as 1x2")
    board = choice.board or ONE_CHIP
    is_full = math.prod(sizes.values()) >= math.prod(board)  # then an axis that no op spans adds no chips
    return mesh_from([sizes.get(axis, 1 if is_full and axis not in used else board[axis]) for axis in (0, 1)])
