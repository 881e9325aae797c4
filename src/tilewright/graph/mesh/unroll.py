"""Turns a function for a mesh into one that does every chip's work. Chips whose values are the same share their ops."""

from collections.abc import Hashable
from itertools import product

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.rewrite import rewrite
from tilewright.ir import ttir
from tilewright.ir.control import outside_values
from tilewright.ir.mesh import WHOLE, mesh_of, shard_dims
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.tensor import Tensor, building, concat
from tilewright.ir.ttcore import ShardDirection
from tilewright.options import Mesh

Chip = tuple[int, int]


class _Unroller:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._chips = mesh, list(product(range(mesh[0]), range(mesh[1])))
        self._copies: dict[SSAValue, dict[Chip, SSAValue]] = {}

    def _on(self, chip: Chip, value: SSAValue) -> SSAValue:
        return self._copies[value][chip] if value in self._copies else value

    def _part(self, value: SSAValue, dims: Chip, chip: Chip) -> SSAValue:
        x = Tensor(self._on(chip, value))
        for dim, chips, index in zip(dims, self._mesh, chip, strict=True):
            x = x if dim == WHOLE else x.narrow(dim, index * (count := x.shape[dim] // chips), count)
        return x.value

    def _whole(self, value: SSAValue, dims: Chip) -> SSAValue:
        rows, columns = (range(1 if dim == WHOLE else chips) for dim, chips in zip(dims, self._mesh, strict=True))

        def joined(parts: list[Tensor], dim: int) -> Tensor:
            return parts[0] if dim == WHOLE else concat(parts, dim)

        lines = [joined([Tensor(self._on((row, n), value)) for n in columns], dims[1]) for row in rows]
        return joined(lines, dims[0]).value

    def _each_chip(self, op: Operation) -> dict[Chip, list[SSAValue]] | None:
        """Its results on each chip, or None if it stays as it is."""
        if isinstance(op, ttir.MeshShard):
            source, dims = op.operands[0], shard_dims(op.settings)
            if op.settings["shard_direction"] == ShardDirection.SHARD_TO_FULL:
                return dict.fromkeys(self._chips, [self._whole(source, dims)])  # noqa: RUF024
            parts: dict[Hashable, SSAValue] = {}

            def part(chip: Chip) -> SSAValue:
                key = self._on(chip, source), *(n for n, dim in zip(chip, dims, strict=True) if dim != WHOLE)
                return parts.get(key) or parts.setdefault(key, self._part(source, dims, chip))

            return {chip: [part(chip)] for chip in self._chips}
        reads = [x for x in (*op.operands, *(outside_values(op) if op.regions else ())) if x in self._copies]
        clones: dict[tuple[SSAValue, ...], Operation] = {}
        found = {}
        for chip in self._chips if reads else ():
            if (given := tuple(self._on(chip, x) for x in reads)) not in clones:
                clones[given] = op.clone(dict(zip(reads, given, strict=True)))
                op.parent.insert_op_before(clones[given], op)  # type: ignore[union-attr]
            found[chip] = [*clones[given].results]
        return found or None  # type: ignore[return-value]

    def run(self, function: func.FuncOp) -> None:
        *ops, end = function.body.block.ops
        replaced = []
        for op in ops:
            with building(op, op.location):
                if found := self._each_chip(op):
                    replaced.append(op)
                    for number, result in enumerate(op.results):
                        self._copies[result] = {chip: results[number] for chip, results in found.items()}
        end.operands = [self._on((0, 0), value) for value in end.operands]
        for op in reversed(replaced):
            function.body.block.erase_op(op)


class UnrollMesh(Pass):
    """Does the work of every chip of a mesh, one after another."""

    name = "unroll-mesh"
    takes = PARAMETRIC_GRAPH

    def apply_to(self, function: func.FuncOp) -> None:
        if mesh := mesh_of(function):
            rewrite(function, DECOMPOSITIONS.only(*ttir.COLLECTIVES))
            _Unroller(mesh).run(function)
