"""The pass from TTIR to linalg."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilewright.errors import UnsupportedError
from tilewright.ir import ttir
from tilewright.ir.control import is_plumbing, outside_values, scalar_source
from tilewright.ir.definition import TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import (
    LAYER,
    as_subroutine,
    entries,
    functions,
    in_place_tags,
    plain_tags,
    replace_function,
    returned,
    updates,
)
from tilewright.ir.types import spec_of
from tilewright.loops.affine import variable
from tilewright.loops.expr import Array
from tilewright.loops.lower.control import loop_function, switch_function
from tilewright.loops.lower.table import LOWERINGS, Builder
from tilewright.loops.nest import Call, Flow, Nest, Window, new_array
from tilewright.loops.write import write


def _flat(array: Array) -> Array:
    return array.reshape(array.size)


def _called(b: Builder, callee: str, operands: Sequence[Array]) -> list[Array]:
    results = [new_array(*spec_of(result)) for result in b.op.results]
    windows = tuple(Window(each.storage, 0, each.size) for each in operands)
    b.flow.steps.append(Call(callee, windows, tuple(each.storage for each in results), b.op.location))
    return results


class _Lowering:
    def __init__(self, winograd: bool) -> None:
        self._winograd = winograd
        #: The procedures and subroutines, each after those that it calls.
        self.functions: dict[str, func.FuncOp] = {}

    def flow(self, arguments: Sequence[SSAValue], ops: Sequence[Operation], results: Sequence[SSAValue]) -> Flow:
        arrays = {argument: new_array(*spec_of(argument)) for argument in arguments}
        flow = Flow(list(arrays.values()))
        for op in ops:
            if not is_plumbing(op):
                with blaming(op.name, op.location):
                    builder = Builder(op, flow, self.functions, self._winograd)
                    arrays.update(zip(op.results, self._op(builder, arrays), strict=True))
        flow.results = [arrays[value] for value in results]
        return flow.with_steps(flow.steps)

    def _op(self, b: Builder, arrays: dict[SSAValue, Array]) -> Sequence[Array]:
        op, specs = b.op, [spec_of(result) for result in b.op.results]
        if not any(spec.size for spec in specs):
            return [new_array(*spec) for spec in specs]
        if isinstance(op, scf.WhileOp | scf.IndexSwitchOp):
            return self._control(b, op, arrays)
        if isinstance(op, func.CallOp):
            return _called(b, op.callee.string_value(), [arrays[value] for value in op.operands])
        if not isinstance(op, TableOp) or type(op) not in LOWERINGS:
            raise UnsupportedError("it has no lowering to loops")
        built = LOWERINGS[type(op)](b, *(value and arrays[value] for value in op.arguments), **op.settings)
        results = [built] if isinstance(built, Array) else built
        if [array.shape for array in results] != [spec.shape for spec in specs]:
            raise ValueError(f"gives the shape {list(results[0].shape)}, not {list(specs[0].shape)}")
        return [b.cast(array, spec.dtype) for array, spec in zip(results, specs, strict=True)]

    def _add(self, function: func.FuncOp) -> func.FuncOp:
        self.functions[function.sym_name.data] = function
        return function

    def _control(self, b: Builder, op: scf.WhileOp | scf.IndexSwitchOp, arrays: dict[SSAValue, Array]) -> list[Array]:
        outside = outside_values(op)
        fills = [value.owner for value in outside if isinstance(value.owner, ttir.Full)]
        own = [scalar_source(operand) for operand in op.operands]
        passed = [
            value for value in outside if value.owner not in fills and (op.regions[0].block.args or value not in own)
        ]

        def subroutine(
            kind: str, block: Block, first: Sequence[SSAValue], count: int | None, written: int = 0
        ) -> func.FuncOp:
            *ops, end = block.ops
            flow = self.flow(
                [*first, *passed], [*fills, *ops], [scalar_source(value) for value in end.operands[:count]]
            )
            flow.arguments, flow.results = list(map(_flat, flow.arguments)), list(map(_flat, flow.results))
            tags = in_place_tags(written, len(flow.arguments))
            return self._add(as_subroutine(write(flow, f"{kind}_{len(self.functions)}", tags=tags)))

        if isinstance(op, scf.WhileOp):
            before, after = (region.block for region in op.regions)
            parts = (
                subroutine("condition", before, before.args, 1),
                subroutine("body", after, after.args, None, len(own)),
            )
            whole = loop_function(f"loop_{len(self.functions)}", op, *parts)
        else:
            branches = [subroutine("branch", region.block, own, None) for region in op.regions]
            whole = switch_function(f"switch_{len(self.functions)}", op, branches)
        return _called(b, self._add(whole).sym_name.data, [arrays[value] for value in (*own, *passed)])

    def layer(self, function: func.FuncOp) -> func.FuncOp:
        """Each result is an array of its own, so that a caller can name it."""
        flow = self.flow(function.args, list(function.body.block.ops)[:-1], returned(function))
        made = {storage for step in flow.steps for storage in step.writes}
        for number, array in enumerate(flow.results):
            if array.storage not in made and array.size:
                flow.results[number] = new_array((array.size,), array.dtype)
                flow.steps.append(Nest(flow.results[number], array.at_offset(variable(0, array.size))))
            made.discard(array.storage)
        flow.arguments, flow.results = list(map(_flat, flow.arguments)), list(map(_flat, flow.results))
        return as_subroutine(write(flow, function.sym_name.data, tags=plain_tags(function)))


@dataclass(frozen=True)
class ToLinalg(ModulePass):
    name = "ttir-to-linalg"
    winograd: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lowering = _Lowering(self.winograd and not any(map(updates, entries(op))))  # an update cannot be made twice
        for function in (each for each in functions(op) if LAYER in each.attributes):
            replace_function(function, lowering.layer(function))
        for function in entries(op):
            flow = lowering.flow(function.args, list(function.body.block.ops)[:-1], returned(function))
            replace_function(function, write(flow, function.sym_name.data, public=True, tags=plain_tags(function)))
        op.body.block.add_ops(lowering.functions.values())
