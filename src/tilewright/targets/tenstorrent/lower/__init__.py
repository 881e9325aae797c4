"""The pass from TTIR to TTNN. Calls of host functions stay as they are."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from tilewright.graph.const_eval import fixed_values
from tilewright.graph.rewrite import is_dead
from tilewright.ir import ttir, ttnn
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import (
    entries,
    make_function,
    replace_function,
    resident,
    returned,
    tags_of,
    updates,
)
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import card_type, held_of
from tilewright.options import Options
from tilewright.targets.tenstorrent.builder import Builder, held, on_card

# The first lowering that fits is taken, so those that fuse come before the plain ones.
from tilewright.targets.tenstorrent.lower import (
    products,
    transformer,
    scalars,
    elementwise,
    movement,
    decoding,
    collectives,
)  # noqa: F401  # isort: skip
from tilewright.targets.tenstorrent.lower.table import LOWERINGS as LOWERINGS
from tilewright.targets.tenstorrent.memory.lifetimes import overwritten_by


def _lower(b: Builder, op: TableOp) -> SSAValue:
    out, operands = Tensor(op.results[0]), [value and Tensor(value) for value in op.arguments]
    tried = (lowering(b, out, *operands, **op.settings) for lowering in LOWERINGS[type(op)])
    value = next(value for value in tried if value is not None)
    return b.reshape(value, on_card(out.shape)) if held_of(value) else value


def _left_in(b: Builder, argument: SSAValue, x: Tensor) -> SSAValue:
    """A resident argument's new value goes in its buffer, which a trace can then take again."""
    value = b.card(x, held(argument).format, held(argument).layout)
    return value if overwritten_by(value) is argument else b.insert(ttnn.Copy, [argument, value], argument.type)


@dataclass(frozen=True)
class ToTTNN(ModulePass):
    name = "ttir-to-ttnn"
    options: Options

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in entries(op):
            replace_function(function, self._function(function))

    def _function(self, function: func.FuncOp) -> func.FuncOp:
        block, kept = Block(), resident(function)
        for x in map(Tensor, function.args):
            type = card_type(on_card(x.shape), x.dtype, kept[x.value]) if x.value in kept else x.value.type
            block.insert_arg(type, len(block.args))
        fixed = fixed_values(function)
        b = Builder(block, fixed, self.options, is_step=bool(kept))
        b.copies = {old: {kept.get(old): new} for old, new in zip(function.args, block.args, strict=True)}
        for op in function.body.block.ops:
            b.stand_for(op)
            if isinstance(op, ttir.Full):
                b.copies[op.results[0]] = {}
            elif isinstance(op, TableOp):
                value = _lower(b, op)
                b.copies[op.results[0]] = {held_of(value): value}
            elif isinstance(op, func.CallOp):
                block.add_op(call := op.clone({value: b.host(Tensor(value)) for value in op.operands}))
                b.copies |= {old: {None: new} for old, new in zip(op.results, call.results, strict=True)}
        stays = {result: block.args[n] for result, n in updates(function).items() if function.args[n] in kept}
        results = [
            _left_in(b, stays[number], x) if number in stays else b.host(x)
            for number, x in enumerate(map(Tensor, returned(function)))
        ]
        lowered = make_function(function.sym_name.data, block, results, public=True, tags=tags_of(function))
        for op in reversed(list(block.ops)[:-1]):
            if is_dead(op):
                block.erase_op(op)
        return lowered
