"""Makes one function of the layers that are alike, so that the passes up to fusion take time for only one of them."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.graph.const_eval import fixed_values, outline, work_of
from tilewright.graph.rewrite import is_dead
from tilewright.ir import ttir
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import LAYER, argument_tag
from tilewright.ir.locations import located, module_path, with_path
from tilewright.ir.passes import PARAMETRIC_GRAPH, Pass
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import spec_of

_LAYER = re.compile(r"(.*?\.|)\d+(?=\.|$)")
#: Fusion folds these into whatever reads them, so each function that needs one gets a copy.
_FREE = (ttir.Full, ttir.Arange, ttir.Constant, ttir.Reshape, ttir.Broadcast, ttir.Permute, ttir.SliceStatic)
_FEWEST_LAYERS, _FEWEST_OPS = 2, 4


class _Layer(NamedTuple):
    path: str
    #: Its own ops, and those with the free ones that they need.
    own: list[Operation]
    ops: list[Operation]
    taken: list[SSAValue]
    given: list[SSAValue]


def _path(op: Operation) -> str:
    """That of the outermost numbered module around it."""
    found = _LAYER.match(module_path(op.location))
    return found[0] if found else ""


def _runs(ops: list[Operation]) -> Iterator[tuple[str, list[Operation]]]:
    """A layer runs from its first op to its last, and so takes in any module that it borrows."""
    paths, start = list(map(_path, ops)), 0
    ends = {path: number + 1 for number, path in enumerate(paths) if path}
    while start < len(ops):
        yield paths[start], ops[start : (end := ends.get(paths[start], start + 1))]
        start = end


def _users(value: SSAValue) -> Iterator[Operation]:
    for use in value.uses:
        yield from _users(use.operation.results[0]) if isinstance(use.operation, _FREE) else [use.operation]


def _layer(path: str, own: list[Operation]) -> _Layer:
    ops, taken, members = dict[Operation, None](), dict[SSAValue, None](), set(own)

    def add(op: Operation) -> None:
        for value in (value for value in op.operands if value.owner not in ops):
            add(value.owner) if isinstance(value.owner, _FREE) else taken.setdefault(value)
        ops[op] = None

    for op in own:
        add(op)
    given: list[SSAValue] = [each for op in own for each in op.results if not members.issuperset(_users(each))]
    return _Layer(path, own, list(ops), list(taken), given)


def _structure(layer: _Layer, fixed: set[SSAValue]) -> Hashable:
    values = (*layer.taken, *(result for op in layer.ops for result in op.results))
    number = {value: position for position, value in enumerate(values)}.__getitem__
    ops = ((type(op), work_of(op), *map(spec_of, op.results), *map(number, op.operands)) for op in layer.ops)
    return *((spec_of(value), value in fixed) for value in layer.taken), *ops, *map(number, layer.given)


def _function(layer: _Layer, fixed: set[SSAValue], name: str) -> func.FuncOp:
    """Its ops' paths have ``*`` for the layer's number."""
    pattern = re.sub(r"\d+$", "*", layer.path)
    tags = [argument_tag("", ArgumentType.PARAMETER) if value in fixed else {} for value in layer.taken]
    function = outline(name, layer.taken, layer.ops, layer.given, tags=tags)
    for copy, op in zip(function.body.block.ops, layer.ops, strict=False):
        copy.location = with_path(op.location, layer.path, pattern)
    function.attributes[LAYER] = StringAttr(pattern)
    return function


def _call(layer: _Layer, callee: func.FuncOp) -> None:
    call = func.CallOp(callee.sym_name.data, layer.taken, [value.type for value in layer.given])
    call.location = located(layer.path)
    Rewriter.insert_op(call, InsertPoint.before(layer.own[0]))
    for old, new in zip(layer.given, call.results, strict=True):
        old.replace_all_uses_with(new)


class ShareLayers(Pass):
    """Makes one function of the layers that are alike."""

    name = "share-layers"
    takes = PARAMETRIC_GRAPH

    def apply_to(self, function: func.FuncOp) -> None:
        block = function.body.block
        ops = [each for each in list(block.ops)[:-1] if not isinstance(each, _FREE)]
        if not all(isinstance(each, TableOp) for each in ops):
            return
        fixed = fixed_values(function)
        # The first and the last stay, to be fused with what lies around them.
        layers = [_layer(path, run) for path, run in _runs(ops) if len(run) >= _FEWEST_OPS][1:-1]
        structures = [_structure(layer, fixed) for layer in layers]
        counts, made = Counter(structures), dict[Hashable, func.FuncOp]()
        shared = [pair for pair in zip(layers, structures, strict=True) if counts[pair[1]] >= _FEWEST_LAYERS]
        for layer, structure in shared:
            if structure not in made:
                made[structure] = _function(layer, fixed, f"layer_{len(made)}")
        for layer, structure in reversed(shared):  # a layer's call must exist before what it takes is replaced
            _call(layer, made[structure])
        replaced = {op for layer, _ in shared for op in layer.own}
        for op in reversed(list(block.ops)):
            if op in replaced or (isinstance(op, _FREE) and is_dead(op)):
                block.erase_op(op)
        Rewriter.insert_op(list(made.values()), InsertPoint.before(function))
