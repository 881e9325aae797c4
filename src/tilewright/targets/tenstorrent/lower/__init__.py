"""The pass from TTIR to TTNN. Calls of host functions stay as they are."""

from xdsl.dialects import func
from xdsl.ir import Block, SSAValue

from tilewright.graph.const_eval import fixed_values
from tilewright.graph.rewrite import is_dead
from tilewright.ir import ttir, ttnn
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import make_function, replace_function, resident, returned, tags_of, updates
from tilewright.ir.passes import DEVICE_GRAPH, Pass
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import TTNN_CALLS, card_type, held_of
from tilewright.targets.tenstorrent.lower.lowerer import LOWERINGS, Lowerer, held, on_card
from tilewright.targets.tenstorrent.memory.lifetimes import overwritten_by
from tilewright.targets.tenstorrent.options import CardOptions

# The first lowering that fits is taken, so those that fuse come before the plain ones.
from . import products, transformer, elementwise, movement  # noqa: F401  # isort: skip


def _lower(b: Lowerer, op: TableOp) -> SSAValue:
    out, operands = Tensor(op.results[0]), [value and Tensor(value) for value in op.arguments]
    tried = (lowering(b, out, *operands, **op.settings) for lowering in LOWERINGS[type(op)])
    value: SSAValue = next(value for value in tried if value is not None)
    return b.reshape(value, on_card(out.shape)) if held_of(value) else value


def _left_in(b: Lowerer, argument: SSAValue, x: Tensor) -> SSAValue:
    """A resident argument's new value goes in its buffer, which a trace can then take again."""
    value = b.card(x, held(argument).format, held(argument).layout)
    return value if overwritten_by(value) is argument else b.insert(ttnn.Copy, [argument, value], argument.type)


class ToTTNN(Pass):
    """Lowers the device's ops to calls of ttnn."""

    name = "ttir-to-ttnn"
    takes = DEVICE_GRAPH
    gives = TTNN_CALLS
    options: CardOptions

    def apply_to(self, function: func.FuncOp) -> None:
        block, kept = Block(), resident(function)
        for x in map(Tensor, function.args):
            type = card_type(on_card(x.shape), x.dtype, kept[x.value]) if x.value in kept else x.value.type
            block.insert_arg(type, len(block.args))
        fixed = fixed_values(function)
        b = Lowerer(block, fixed, self.options, is_step=bool(kept))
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
        replace_function(function, lowered)
