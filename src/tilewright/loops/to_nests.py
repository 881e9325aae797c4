"""The pass from TTIR to loop nests."""

from collections.abc import Hashable, Sequence
from dataclasses import field, replace
from typing import Any

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from tilewright.dtypes import F32, Spec
from tilewright.errors import UnsupportedError, require
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.exact_products import may_round
from tilewright.ir import ttir
from tilewright.ir.control import is_plumbing, outside_values, scalar_source
from tilewright.ir.definition import TableOp
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import (
    LAYER,
    as_subroutine,
    entries,
    functions,
    loop_body_tags,
    plain_tags,
    replace_function,
    returned,
    updates,
)
from tilewright.ir.parameters.assumptions import LARGEST_DIMENSION
from tilewright.ir.parameters.sizes import is_symbolic, same
from tilewright.ir.passes import PARAMETRIC_GRAPH, Level, Pass, knob
from tilewright.ir.schedule import Chosen
from tilewright.ir.types import signless, spec_of
from tilewright.loops.affine import variable
from tilewright.loops.expr import CONSTANT, LOAD, Array, Expr, Storage, constant, loading, make, rewrite
from tilewright.loops.flow_op import NESTS, flow_function
from tilewright.loops.lower.control import loop_function, switch_function
from tilewright.loops.lower.table import LOWERINGS, NestBuilder
from tilewright.loops.nest import Call, Flow, Nest, Step, new_array
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.sizes import at_least
from tilewright.runtime.arrays import Array as Values


def _flat(flow: Flow) -> Flow:
    """As a subroutine takes and gives its tensors."""
    arguments, results = ([array.storage.flat for array in arrays] for arrays in (flow.arguments, flow.results))
    return replace(flow, arguments=arguments, results=results)


def _signless(flow: Flow) -> Flow:
    """Lowerings choose their ops by each type's sign. From here on, as in MLIR, only the ops have one."""
    twins: dict[Storage, Storage] = {}

    def storage(old: Storage) -> Storage:
        return twins.setdefault(old, Storage(old.size, signless(old.dtype))) if old.dtype.kind == "unsigned" else old

    def array(old: Array) -> Array:
        return Array(storage(old.storage), old.shape)

    def expr(old: Expr) -> Expr:
        dtype = signless(old.dtype)
        if old.op == "arith.bitcast" and old.args[0].dtype is dtype:
            return old.args[0]
        if dtype is old.dtype:
            return old
        if old.op == LOAD:
            return loading(old, old.data._replace(array=array(old.data.array)))
        return constant(old.data, dtype) if old.op == CONSTANT else make(old.op, old.args, dtype, old.data)

    def step(old: Step) -> Step:
        if isinstance(old, Nest):
            return replace(old, result=array(old.result), body=rewrite(old.body, expr))
        operands = tuple(each._replace(storage=storage(each.storage)) for each in old.operands)
        return replace(old, operands=operands, results=tuple(map(storage, old.results)))

    constants = {storage(old): values for old, values in flow.constants.items()}
    return Flow([*map(array, flow.arguments)], [*map(step, flow.steps)], [*map(array, flow.results)], constants)


def _has_elements(spec: Spec) -> bool:
    """For sizes that come at run time, the answer becomes an assumption. So does the limit on a dimension."""
    for size in filter(is_symbolic, spec.shape):
        require(size <= LARGEST_DIMENSION, f"has a dimension beyond the limit of {LARGEST_DIMENSION:,}")
    return all(at_least(size, 1) or size > 0 for size in spec.shape)


def _called(b: NestBuilder, callee: str, operands: Sequence[Array]) -> list[Array]:
    results = [new_array(*spec_of(result)) for result in b.op.results]
    windows = tuple(each.storage.whole for each in operands)
    b.steps.append(Call(callee, windows, tuple(each.storage for each in results), b.op.location))
    return results


def _rounding(step: Step) -> Step:
    if isinstance(step, Nest) and step.combiner and (step.body.op, step.body.dtype) == ("arith.mulf", F32):
        return replace(step, tf32=True)
    return step


class _Lowering:
    def __init__(self, policy: LoopPolicy, winograd: bool, tf32: bool, chosen: Chosen) -> None:
        self._policy, self._winograd, self._tf32, self._chosen = policy, winograd, tf32, chosen
        #: The procedures and subroutines, each after those that it calls.
        self.functions: dict[str, func.FuncOp] = {}

    def flow(self, arguments: Sequence[SSAValue], ops: Sequence[Operation], results: Sequence[SSAValue]) -> Flow:
        arrays = {argument: new_array(*spec_of(argument)) for argument in arguments}
        for argument in arguments:
            _has_elements(spec_of(argument))
        given, steps, constants = list(arrays.values()), list[Step](), dict[Storage, Values]()
        shared: dict[Hashable, Any] = {}
        for op in ops:
            if not is_plumbing(op):
                with blaming(op.name, op.location):
                    builder = NestBuilder(
                        op, steps, constants, self.functions, self._policy, self._winograd, shared, self._chosen
                    )
                    first = len(steps)
                    arrays.update(zip(op.results, self._op(builder, arrays), strict=True))
                if self._tf32 and may_round(op):
                    steps[first:] = map(_rounding, steps[first:])
        return _signless(Flow(given, [], [arrays[value] for value in results], constants).with_steps(steps))

    def _op(self, b: NestBuilder, arrays: dict[SSAValue, Array]) -> Sequence[Array]:
        op, specs = b.op, [spec_of(result) for result in b.op.results]
        if not sum(map(_has_elements, specs)):
            return [new_array(*spec) for spec in specs]
        if isinstance(op, scf.WhileOp | scf.IndexSwitchOp):
            return self._control(b, op, arrays)
        if isinstance(op, func.CallOp):
            return _called(b, op.callee.string_value(), [arrays[value] for value in op.operands])
        if not isinstance(op, TableOp) or type(op) not in LOWERINGS:
            raise UnsupportedError("it has no lowering to loops")
        lower = self._policy.lowerings.get(type(op), LOWERINGS[type(op)])
        built = lower(b, *(value and arrays[value] for value in op.arguments), **op.settings)
        results = [built] if isinstance(built, Array) else built
        if not all(same(array.shape, spec.shape) for array, spec in zip(results, specs, strict=True)):
            raise ValueError(f"gives the shape {list(results[0].shape)}, not {list(specs[0].shape)}")
        return [b.cast(array.reshape(*spec.shape), spec.dtype) for array, spec in zip(results, specs, strict=True)]

    def _add(self, function: func.FuncOp) -> func.FuncOp:
        self.functions[function.sym_name.data] = function
        return function

    def _control(
        self, b: NestBuilder, op: scf.WhileOp | scf.IndexSwitchOp, arrays: dict[SSAValue, Array]
    ) -> list[Array]:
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
            tags = loop_body_tags(written, len(flow.arguments)) if written else []
            return self._add(as_subroutine(flow_function(_flat(flow), f"{kind}_{len(self.functions)}", tags=tags)))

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
        steps, results = [*flow.steps], [*flow.results]
        for number, array in enumerate(flow.results):
            if array.storage not in made and array.size:
                results[number] = new_array((array.size,), array.dtype)
                steps.append(Nest(results[number], array.at_offset(variable(0, array.size))))
            made.discard(array.storage)
        flow = _flat(replace(flow, steps=steps, results=results))
        return as_subroutine(flow_function(flow, function.sym_name.data, tags=plain_tags(function)))


class ToNests(Pass):
    """Lowers the primitive ops to loop nests, which are printed as linalg."""

    name = "ttir-to-linalg"
    takes = Level(
        "decomposed TTIR",
        PARAMETRIC_GRAPH.dialects,
        lambda op: type(op) in DECOMPOSITIONS and type(op) not in LOWERINGS,
    )
    gives = NESTS
    policy: LoopPolicy
    #: Whether a convolution may use Winograd's method. The call must then be made again if it stops as inexact.
    winograd: bool = knob(False, True)
    #: Whether a matrix product or a convolution may round its f32 operands to TensorFloat-32.
    tf32: bool = False
    #: A sparse kernel's knobs decide how its operands are laid out, so they are read here.
    chosen: Chosen = field(default_factory=dict)

    def apply(self, module: ModuleOp) -> None:
        can_repeat = not any(map(updates, entries(module)))  # an update in place cannot be made twice
        lowering = _Lowering(self.policy, self.winograd and can_repeat, self.tf32, self.chosen)
        for function in (each for each in functions(module) if LAYER in each.attributes):
            replace_function(function, lowering.layer(function))
        for function in entries(module):
            flow = lowering.flow(function.args, list(function.body.block.ops)[:-1], returned(function))
            nests = flow_function(flow, function.sym_name.data, public=True, tags=plain_tags(function))
            replace_function(function, nests)
        module.body.block.add_ops(lowering.functions.values())
