"""Finds the mesh that a function of a file is for."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue

from tilewright.errors import UnsupportedError
from tilewright.frontends.mlir.limits import shape_of
from tilewright.frontends.mlir.table import op_name, setting, text_of
from tilewright.graph.mesh.presharded import Presharded, presharded
from tilewright.ir.functions import returned, tags_of
from tilewright.options import MOST_CHIPS, ONE_CHIP, Mesh, Options, mesh_from


class MeshChoice(NamedTuple):
    """What the options say."""

    given: Mesh | None = None
    #: The target's own, for a file that says nothing.
    board: Mesh | None = None

    @classmethod
    def of(cls, options: Options) -> "MeshChoice":
        return cls(options.mesh and options.mesh_shape, None if options.mesh_shape == ONE_CHIP else options.mesh_shape)


NO_CHOICE = MeshChoice()
_TAKE_WHOLE = ("ttir.mesh_shard", "sdy.manual_computation")


def _declared(function: Operation) -> Mesh | None:
    module = function.parent_op()
    while module is not None:
        for name in ("ttcore.meshes", "tt.meshes"):
            if found := re.search(r'"\s*=\s*([\dx]+)', str(module.attributes.get(name, ""))):
                return mesh_from(found[1])
        module = module.parent_op()
    return None


def named_meshes(op: Operation) -> dict[str, dict[str, int]]:
    """Shardy's meshes in the op's module, with the size of each axis."""
    while op.name != "builtin.module" and (parent := op.parent_op()):
        op = parent
    meshes = {}
    for each in (each for each in op.regions[0].ops if op_name(each) == "sdy.mesh"):
        text = text_of(each, "mesh")
        axes = {name: int(size) for name, size in re.findall(r'"([^"]*)" ?= ?(\d{1,9})', text)}
        if axes and "device_ids" in text:
            raise UnsupportedError("a mesh that lists its devices is not supported")
        meshes[text_of(each, "sym_name")] = axes
    return meshes


def _for_shardy(function: func.FuncOp) -> Mesh | None:
    """Its largest mesh, with all axes after the first as the columns."""
    if not (meshes := [[*axes.values()] for axes in named_meshes(function).values()]):
        return None
    sizes = max(meshes, key=math.prod)
    if not 0 < (chips := math.prod(sizes)) <= MOST_CHIPS:
        raise UnsupportedError(f"a mesh of {chips} devices is beyond the limit of {MOST_CHIPS} chips")
    return (sizes[0], chips // sizes[0]) if len(sizes) > 1 else (1, chips)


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
    if known := choice.given or declared or _for_shardy(function):
        return known
    spanning = [op for op in function.walk() if {"cluster_axis", "shard_dims"} & {*op.attributes, *op.properties}]
    sizes = dict(reversed([pair for op in spanning for pair in _implied(op)]))
    used = {setting(op.get_attr_or_prop("cluster_axis")) for op in spanning} & {0, 1}
    if choice.board is None and (not sizes or used - set(sizes)):
        raise ValueError("spans a mesh whose size the file does not give; give it with the option mesh, such as 1x2")
    board = choice.board or ONE_CHIP
    is_full = math.prod(sizes.values()) >= math.prod(board)  # then an axis that no op spans adds no chips
    return mesh_from([sizes.get(axis, 1 if is_full and axis not in used else board[axis]) for axis in (0, 1)])


def _is_shard(value: SSAValue, tag: Mapping[str, Attribute]) -> bool:
    """Before tt-mlir has partitioned a function, and in older files, such a tensor has the type of the whole."""
    is_tagged = any(key.endswith(".shard_status") and setting(tag[key]) == "presharded" for key in tag)
    neighbours = [use.operation for use in value.uses] if isinstance(value, BlockArgument) else [value.owner]
    is_whole = any(isinstance(op, Operation) and op_name(op) in _TAKE_WHOLE for op in neighbours)
    return is_tagged and not is_whole and not {"sdy.sharding", "mhlo.sharding"} & set(tag)


def presharded_in(function: func.FuncOp, choice: MeshChoice) -> Presharded | None:
    """None unless the function is known to be for several chips, and takes or gives their shards."""
    if own := presharded(function):
        return own
    result_tags = [tag.data for tag in function.res_attrs or ()]
    arguments, results = (
        tuple(n for n, pair in enumerate(zip(values, tags, strict=False)) if _is_shard(*pair))
        for values, tags in ((function.args, tags_of(function)), (returned(function), result_tags))
    )
    with suppress(ValueError):
        if (arguments or results) and (mesh := mesh_for(function, choice)) != ONE_CHIP:
            return Presharded(mesh, arguments, results)
    return None
