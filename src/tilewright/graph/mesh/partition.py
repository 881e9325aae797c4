"""Shares a function for one chip among a mesh.

Along each axis of the mesh, a value is whole or is split in one dimension. A strategy says where splits start: at the
inputs' batch, or at a linear layer's columns and attention's heads. Each op then keeps its operands' split if it can,
and else gathers them. So a layer that takes split columns sums over them, and ends in its block's one ``all_reduce``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilewright.chips import Mesh
from tilewright.errors import OptionError
from tilewright.graph.const_eval import fixed_values
from tilewright.graph.mesh.ways import WAYS, Way
from tilewright.graph.paths import chosen_for, require_paths
from tilewright.graph.rewrite import rewrite
from tilewright.ir import shapes, ttir
from tilewright.ir.control import outside_values
from tilewright.ir.definition import TableOp, decode
from tilewright.ir.functions import IN_PLACE, NAME, entries, resident, tags_of, updates
from tilewright.ir.locations import at
from tilewright.ir.mesh import WHOLE, all_gather, all_reduce, mesh_of, partition, sharded, unsharded
from tilewright.ir.tensor import Tensor, build, building
from tilewright.options import ByPath

#: For each axis of the mesh, the dimension that it shares.
Split = tuple[int, ...]
_NO_SPLIT: Split = WHOLE, WHOLE
_ON_EVERY_CHIP = Way((), WHOLE)


def _local(shape: Sequence[int], split: Split, mesh: Mesh) -> tuple[int, ...]:
    return shapes.mesh_shard(tuple(shape), shard_direction="full_to_shard", shard_dims=split, mesh=mesh)


class _Partitioner:
    def __init__(self, function: func.FuncOp, mesh: Mesh, strategies: Sequence[ByPath]) -> None:
        self._function, self._mesh, self._strategies = function, mesh, strategies
        self._fixed = fixed_values(function)
        self._tags: dict[SSAValue, Any] = dict(zip(function.args, tags_of(function), strict=True))
        #: What the host has whole: the arguments, and the indices and masks that are made of them alone.
        self._at_hand = self._fixed | set(function.args) - set(resident(function))
        #: For each value that is split: how, and its copies so far.
        self._splits: dict[SSAValue, Split] = {}
        self._copies: dict[SSAValue, dict[Split, Tensor]] = {}

    def _name(self, value: SSAValue) -> str | None:
        """Of the argument that it is, or that it is a rearrangement of."""
        while isinstance(value.owner, ttir.Permute | ttir.Reshape | ttir.Typecast):
            value = value.owner.operands[0]
        return decode(self._tags[value][NAME]) if NAME in self._tags.get(value, ()) else None

    def _refuse(self, name: str, x: Tensor, dim: int, chips: int, hint: str) -> OptionError:
        problem = f"{chips} chips cannot share dimension {dim} of {name}, whose shape is {list(x.shape)}"
        return OptionError(f"{problem}\n  hint: {hint}")

    def _split_the_batch(self) -> None:
        """The first input that has dimensions gives the batch's size, unless it is broadcast against the others."""
        inputs = [Tensor(x) for x, tag in self._tags.items() if x not in self._fixed and IN_PLACE not in tag]
        inputs = [x for x in inputs if x.rank and x.value.first_use]
        split = tuple(
            0 if way == "batch" and n > 1 else WHOLE for way, n in zip(self._strategies, self._mesh, strict=True)
        )
        if split == _NO_SPLIT or not inputs:
            return
        first = next((x for x in inputs if x.shape[0] > 1), inputs[0])
        if first.shape[0] % (chips := self._chips(split, 0)):
            hint = f"give a batch that is a multiple of {chips}" + ', or shard="tensor"' * (
                not resident(self._function)
            )
            raise self._refuse(f"the input {self._name(first.value)}", first, 0, chips, hint)
        for x in (x for x in inputs if x.shape[0] == first.shape[0]):
            self._splits[x.value], self._copies[x.value] = split, {_NO_SPLIT: x}

    def _chips(self, split: Split, dim: int) -> int:
        return (self._mesh[0] if split[0] == dim else 1) * (self._mesh[1] if split[1] == dim else 1)

    def _as(self, value: SSAValue, wanted: Split) -> Tensor:
        copies = self._copies.setdefault(value, {_NO_SPLIT: Tensor(value)})
        if wanted not in copies and value in self._at_hand and _NO_SPLIT in copies:
            copies[wanted] = sharded(copies[_NO_SPLIT], wanted, self._mesh)  # the host sends each chip only its part
        elif wanted not in copies:
            split, x = next(iter(copies.items()))
            # Where both axes share a dimension, the columns' parts lie within the rows'.
            same = [split[0] == wanted[0], split[1] == wanted[1] and (split[1] == split[0]) == (wanted[1] == wanted[0])]
            for axis in (axis for axis in (1, 0) if not same[axis] and split[axis] != WHOLE):
                x = all_gather(x, split[axis], axis, self._mesh)
            for axis in (axis for axis in (0, 1) if not same[axis] and wanted[axis] != WHOLE):
                x = partition(x, wanted[axis], axis, self._mesh)
            copies[wanted] = x
        return copies[wanted]

    def _started(self, op: TableOp, operands: Sequence[Tensor | None], ways: Sequence[Way], axis: int) -> Way:
        """The way in which a strategy of tensors starts a split at this op, if it does."""
        weight = operands[1] if isinstance(op, ttir.Matmul | ttir.Linear) else None
        is_layer = weight is not None and weight.rank == 2 and weight.value in self._fixed
        is_wanted = chosen_for(op, self._strategies[axis], "none") == "tensor" and op.results[0] not in self._fixed
        if not (is_wanted and ways and (is_layer or isinstance(op, ttir.Attention))):
            return _ON_EVERY_CHIP
        for x, dim, role in zip(operands, ways[0].operands, op.OPERANDS, strict=False):
            if x and dim != WHOLE and x.shape[dim] % (chips := self._mesh[axis]):
                name = self._name(x.value) or f"the {role} of {op.name}{at(op.location)}"
                hint = 'leave its module whole, as in shard={"*": "tensor", "lm_head": "none"}, or shard by batch'
                raise self._refuse(name, x, dim, chips, hint)
        return ways[0]

    def _ways(self, op: TableOp, operands: Sequence[Tensor | None]) -> list[Way]:
        """One for each axis. The largest operand that is split keeps its split, if the op can."""
        out, chosen = Tensor(op.results[0]), list[Way]()
        ways = list(WAYS[type(op)](out, *operands, **op.settings)) if type(op) in WAYS and out.size else []
        given = sorted(
            ((n, x) for n, x in enumerate(operands) if x and x.value in self._splits), key=lambda each: -each[1].size
        )
        for axis, chips in enumerate(self._mesh):

            def divides(way: Way, chips: int = chips) -> bool:
                chips *= self._mesh[0] if chosen == [way] else 1
                pairs = (*zip(operands, way.operands, strict=False), (out, way.result))
                return all(x.shape[dim] % chips == 0 for x, dim in pairs if x and dim != WHOLE)

            def is_apart(way: Way) -> bool:
                """Two ways may not meet in one dimension of a tensor, unless they are the same."""
                dims = (way.result, *way.operands), *((each.result, *each.operands) for each in chosen if each != way)
                return len(dims) == 1 or not any(a == b != WHOLE for a, b in zip(*dims, strict=False))

            kept = (way for n, x in given for way in ways if way.dim_of(n) == self._splits[x.value][axis] != WHOLE)
            way = next(filter(is_apart, filter(divides, kept)), None)
            way = way or (self._started(op, operands, ways, axis) if chips > 1 else _ON_EVERY_CHIP)
            chosen.append(way if divides(way) and is_apart(way) else _ON_EVERY_CHIP)
        return chosen

    def _shared(self, op: TableOp, operands: Sequence[Tensor | None], ways: Sequence[Way]) -> None:
        split, settings = tuple(way.result for way in ways), op.settings
        outs, kind, bias = list(map(Tensor, op.results)), type(op), None
        if self._at_hand.issuperset(op.results):
            self._splits |= dict.fromkeys(op.results, split)
            return
        parts = [x and self._as(x.value, tuple(way.dim_of(n) for way in ways)) for n, x in enumerate(operands)]
        shape = _local(outs[0].shape, split, self._mesh)
        if kind is ttir.Reshape:
            settings["shape"] = shape
        elif kind is ttir.SliceStatic:
            settings["begins"] = [0 if dim in split else n for dim, n in enumerate(settings["begins"])]
            settings["ends"] = [shape[dim] if dim in split else n for dim, n in enumerate(settings["ends"])]
        elif kind is ttir.Linear and any(way.combine for way in ways):  # the bias is added once, to the total
            kind, bias = ttir.Matmul, parts.pop()
        results = build(kind, parts, shape, [x.dtype for x in outs], **settings)
        results[0].value.owner.attributes.update(op.attributes)  # type: ignore[union-attr]
        for out, x in zip(outs, results, strict=True):
            for axis, how in enumerate(way.combine for way in ways):
                x = all_reduce(x, "sum" if how == "mean" else how, axis, self._mesh) if how else x
                x = x / self._mesh[axis] if how == "mean" else x
            self._copies[out.value] = {split: x + bias.to(x.dtype) if bias else x}
            self._splits[out.value] = split

    def _whole(self, op: Operation, values: Sequence[SSAValue]) -> None:
        whole = {value: self._as(value, _NO_SPLIT).value for value in values if value in self._splits}
        for each in op.walk() if whole else ():
            each.operands = [whole.get(value, value) for value in each.operands]

    def _returned(self, end: Operation) -> None:
        """The host joins the parts of a result, unless that stays on the chips."""
        kept = resident(self._function)
        stays = {
            result for result, position in updates(self._function).items() if self._function.args[position] in kept
        }
        for number, value in enumerate(end.operands):
            if value in self._splits and value not in self._at_hand:
                split, x = next(iter(self._copies[value].items()))
                is_joined = number in stays or _NO_SPLIT in self._copies[value]
                end.operands[number] = (
                    self._as(value, _NO_SPLIT) if is_joined else unsharded(x, split, self._mesh)
                ).value

    def run(self) -> None:
        self._split_the_batch()
        *ops, end = self._function.body.block.ops
        for op in ops:
            with building(op, op.location):
                operands = [value and Tensor(value) for value in getattr(op, "arguments", ())]
                if self._at_hand.issuperset(op.operands) and operands and not Tensor(op.results[0]).dtype.is_float:
                    self._at_hand.update(op.results)
                if isinstance(op, TableOp) and set(ways := self._ways(op, operands)) != {_ON_EVERY_CHIP}:
                    self._shared(op, operands, ways)
                else:
                    self._whole(op, [*op.operands, *(outside_values(op) if op.regions else ())])
        with building(end, end.location):
            self._returned(end)
        rewrite(self._function)


@dataclass(frozen=True)
class Partition(ModulePass):
    name = "partition"

    mesh: Mesh
    #: The option ``shard``: one strategy, or one for each axis.
    shard: Any

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if mesh_of(op):
            raise OptionError("shard is for a model for one chip, and this one has collectives of its own")
        strategies = self.shard if isinstance(self.shard, list) else [self.shard] * 2
        for strategy in strategies:
            require_paths("shard", strategy, op.walk())
        for function in entries(op):
            _Partitioner(function, self.mesh, strategies).run()
