"""Shares a function for one chip among a mesh.

Along each axis of the mesh, a value is whole or is split in one dimension. A strategy says where splits start: at the
inputs' batch, or at a linear layer's columns and attention's heads. Each op then keeps its operands' split if it can,
and else gathers them. So a layer that takes split columns sums over them, and ends in its block's one ``all_reduce``.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from tilewright.errors import OptionError
from tilewright.graph.mesh.layers import is_layer, layer_weights, prepare_heads
from tilewright.graph.mesh.splits import NO_SPLIT, UNCUT, Cut, Split, dims_of, is_plain, local_shape, resplit
from tilewright.graph.mesh.ways import Way, can_share, ways_of
from tilewright.graph.paths import chosen_for, require_paths
from tilewright.graph.rewrite import rewrite
from tilewright.ir import ttir
from tilewright.ir.control import outside_values
from tilewright.ir.definition import TableOp, decode
from tilewright.ir.functions import IN_PLACE, NAME, entries, resident, tags_of, updates
from tilewright.ir.locations import at, module_path
from tilewright.ir.mesh import WHOLE, all_reduce, mesh_of, sharded, unsharded
from tilewright.ir.passes import Pass
from tilewright.ir.tensor import Tensor, build, building
from tilewright.options import ByPath, Mesh

_ON_EVERY_CHIP = Way((), WHOLE)


def _indivisible(name: str, x: Tensor, dim: int, chips: int, hint: str) -> OptionError:
    problem = f"{chips} chips cannot share dimension {dim} of {name}, whose shape is {list(x.shape)}"
    return OptionError(f"{problem}\n  hint: {hint}")


def _way_round(op: Operation) -> str:
    """The glob covers the same module of every numbered layer."""
    if not (glob := re.sub(r"(?<=\.)\d+(?=\.)", "*", module_path(op.location))):
        return 'give a mesh that divides it, or shard="batch"'
    return f'leave its module whole, with shard={{"*": "tensor", "{glob}": "none"}}, or give shard="batch"'


class _Partitioner:
    def __init__(self, function: func.FuncOp, mesh: Mesh, strategies: Sequence[ByPath]) -> None:
        self._function, self._mesh, self._strategies = function, mesh, strategies
        self._left_whole = prepare_heads(function, self._sharers)
        self._fixed = layer_weights(function)
        self._tags: dict[SSAValue, Any] = dict(zip(function.args, tags_of(function), strict=True))
        #: What the host has whole: the arguments, and the indices and masks that are made of them alone.
        self._at_hand = self._fixed | set(function.args) - set(resident(function))
        #: For each value that is split: how, and its copies so far.
        self._splits: dict[SSAValue, Split] = {}
        self._copies: dict[SSAValue, dict[Split, Tensor]] = {}

    def _is_by_tensor(self, op: Operation, axis: int) -> bool:
        return self._mesh[axis] > 1 and chosen_for(op, self._strategies[axis], "none") == "tensor"

    def _sharers(self, op: Operation) -> int:
        return math.prod(chips for axis, chips in enumerate(self._mesh) if self._is_by_tensor(op, axis))

    def _name(self, value: SSAValue) -> str | None:
        """Of the argument that it is, or that it is a rearrangement of."""
        while isinstance(value.owner, ttir.Permute | ttir.Reshape | ttir.Typecast):
            value = value.owner.operands[0]
        return decode(self._tags[value][NAME]) if NAME in self._tags.get(value, ()) else None

    def _split_the_batch(self) -> None:
        """The first input that has dimensions gives the batch's size, unless it is broadcast against the others."""
        inputs = [Tensor(x) for x, tag in self._tags.items() if x not in self._fixed and IN_PLACE not in tag]
        inputs = [x for x in inputs if x.rank and x.value.first_use]
        axes = [axis for axis in (0, 1) if self._strategies[axis] == "batch" and self._mesh[axis] > 1]
        if not axes or not inputs:
            return
        first = next((x for x in inputs if x.shape[0] > 1), inputs[0])
        if first.shape[0] % (chips := math.prod(self._mesh[axis] for axis in axes)):
            other_way = "" if resident(self._function) else ', or shard="tensor"'
            hint = f"give a batch that is a multiple of {chips}{other_way}"
            raise _indivisible(f"the input {self._name(first.value)}", first, 0, chips, hint)
        split = tuple(Cut(0) if axis in axes else UNCUT for axis in (0, 1))
        for x in (x for x in inputs if x.shape[0] == first.shape[0]):
            self._splits[x.value], self._copies[x.value] = split, {NO_SPLIT: x}

    def _as(self, value: SSAValue, wanted: Split) -> Tensor:
        copies = self._copies.setdefault(value, {NO_SPLIT: Tensor(value)})
        if wanted in copies:
            return copies[wanted]
        if value in self._at_hand and is_plain(wanted):  # the host sends each chip only its part
            copies[wanted] = sharded(copies[NO_SPLIT], dims_of(wanted), self._mesh)
        else:
            split, x = next(iter(copies.items()))
            copies[wanted] = resplit(x, split, wanted, self._mesh)
        return copies[wanted]

    def _keeping(self, op: TableOp, ways: Sequence[Way], axis: int) -> Iterator[Way]:
        """The ways in which an operand keeps its cut, the largest operand's first."""
        split = [(n, value) for n, value in enumerate(op.arguments) if value in self._splits]
        for n, value in sorted(split, key=lambda pair: -Tensor(pair[1]).size):
            if (cut := self._splits[value][axis]) != UNCUT:
                yield from (way._replace(runs=cut.runs) for way in ways if way.cut_of(n).dim == cut.dim)

    def _starting(self, op: TableOp, ways: Sequence[Way], axis: int) -> Iterator[Way]:
        """The way in which a strategy of tensors starts a split at this op, if it does."""
        is_attention = isinstance(op, ttir.Attention) and op.results[0] not in self._fixed
        can_start = ways and (is_attention or is_layer(op, self._fixed)) and op not in self._left_whole
        if not (can_start and self._is_by_tensor(op, axis)):
            return
        for value, dim, role in zip(op.arguments, ways[0].operands, op.OPERANDS, strict=False):
            if value and dim != WHOLE and Tensor(value).shape[dim] % (chips := self._mesh[axis]):
                name = self._name(value) or f"the {role} of {op.name}{at(op.location)}"
                raise _indivisible(name, Tensor(value), dim, chips, _way_round(op))
        yield ways[0]

    def _ways(self, op: TableOp) -> list[Way]:
        """One for each axis. A split that an operand has is kept if it can be, before another starts."""
        ways, chosen = ways_of(op), [_ON_EVERY_CHIP] * 2
        for axis in (0, 1):
            candidates = chain(self._keeping(op, ways, axis), self._starting(op, ways, axis))
            pairs = ([*chosen[:axis], way, *chosen[axis + 1 :]] for way in candidates)
            chosen = next((pair for pair in pairs if can_share(op, pair, self._mesh)), chosen)
        return chosen

    def _partition_op(self, op: TableOp, ways: Sequence[Way]) -> None:
        split, settings = tuple(way.result_cut for way in ways), op.settings
        outs, kind, bias = list(map(Tensor, op.results)), type(op), None
        if self._at_hand.issuperset(op.results):
            self._splits |= dict.fromkeys(op.results, split)
            return
        wanted = (tuple(way.cut_of(n) for way in ways) for n in range(len(op.arguments)))
        parts = [self._as(x, each) if x else None for x, each in zip(op.arguments, wanted, strict=True)]
        shape, dims = local_shape(outs[0].shape, split, self._mesh), dims_of(split)
        if kind is ttir.Reshape:
            settings["shape"] = shape
        elif kind is ttir.SliceStatic:
            settings["begins"] = [0 if dim in dims else n for dim, n in enumerate(settings["begins"])]
            settings["ends"] = [shape[dim] if dim in dims else n for dim, n in enumerate(settings["ends"])]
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

    def _gather_operands(self, op: Operation, values: Sequence[SSAValue]) -> None:
        whole = {value: self._as(value, NO_SPLIT).value for value in values if value in self._splits}
        for each in op.walk() if whole else ():
            each.operands = [whole.get(value, value) for value in each.operands]

    def _join_results(self, end: Operation) -> None:
        """The host joins the parts of a result, unless that stays on the chips."""
        kept, arguments = resident(self._function), self._function.args
        stays = {result for result, position in updates(self._function).items() if arguments[position] in kept}
        for number, value in enumerate(end.operands):
            if value in self._splits and value not in self._at_hand:
                split, x = next(iter(self._copies[value].items()))
                is_for_host = number not in stays and NO_SPLIT not in self._copies[value] and is_plain(split)
                whole = unsharded(x, dims_of(split), self._mesh) if is_for_host else self._as(value, NO_SPLIT)
                end.operands[number] = whole.value

    def run(self) -> None:
        self._split_the_batch()
        *ops, end = self._function.body.block.ops
        for op in ops:
            with building(op, op.location):
                is_of_hosts = isinstance(op, TableOp) and op.operands and self._at_hand.issuperset(op.operands)
                if is_of_hosts and not Tensor(op.results[0]).dtype.is_float:
                    self._at_hand.update(op.results)
                if isinstance(op, TableOp) and set(ways := self._ways(op)) != {_ON_EVERY_CHIP}:
                    self._partition_op(op, ways)
                else:
                    self._gather_operands(op, [*op.operands, *(outside_values(op) if op.regions else ())])
        with building(end, end.location):
            self._join_results(end)
        rewrite(self._function)


class Partition(Pass):
    """Shares a model among the chips of a mesh."""

    name = "partition"
    mesh: Mesh
    #: The option ``shard``: one strategy, or one for each axis.
    shard: Any

    def apply(self, module: ModuleOp) -> None:
        if mesh_of(module):
            raise OptionError("shard is for a model for one chip, and this one has collectives of its own")
        strategies = self.shard if isinstance(self.shard, list) else [self.shard] * 2
        for strategy in strategies:
            require_paths("shard", strategy, module.walk())
        for function in entries(module):
            _Partitioner(function, self.mesh, strategies).run()
