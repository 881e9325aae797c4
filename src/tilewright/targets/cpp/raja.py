"""The passes to the raja dialect and back. The way back lets our own LLVM path run it, with no RAJA."""

from functools import partial
from typing import Any

from xdsl.dialects import cf, func, memref, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue

from tilewright.dtypes import BOOL, I32, INDEX
from tilewright.errors import require
from tilewright.ir import raja
from tilewright.ir.definition import TEXT, decode
from tilewright.ir.diagnostics import blaming
from tilewright.ir.functions import functions, is_routine
from tilewright.ir.passes import Level, Pass
from tilewright.ir.types import dtype_of, memref_type, value_type
from tilewright.loops.bufferize import Bufferize
from tilewright.loops.code import STATUS, Code
from tilewright.loops.expr import arithmetic_op
from tilewright.targets.cpp.polynomials import constant_of
from tilewright.targets.cpp.views import DIMS, built_before, flatten_accesses, reached_from, take_body

RAJA_LOOPS = Level("RAJA's loops", f"raja {Bufferize.gives.dialects}", is_formal=True)
_COMBINERS = {"max": "max", "min": "min", "sum": "add"}


def _replace(op: Any, *results: SSAValue) -> None:
    for old, new in zip(op.results, results, strict=True):
        old.replace_all_uses_with(new)
    op.parent.erase_op(op)


def _add(code: Code, op: type[Operation], operands: Any, *types: Any, **properties: Any) -> Any:
    return next(iter(code.add(op.create(operands=operands, result_types=types, properties=properties))), None)


def _view(code: Code, cast: Any) -> SSAValue:
    dynamic = iter(cast.sizes)
    sizes = [next(dynamic) if size < 0 else code.constant(size) for size in decode(cast.static_sizes)]
    layout = _add(code, raja.Layout, sizes, raja.LayoutType(), dims=cast.attributes[DIMS])
    return _add(code, raja.View, [cast.source, layout], cast.result.type)  # type: ignore[no-any-return]


def _reduce_failures(loop: Any) -> None:
    """A task cannot stop the call, on a GPU least of all. So it reports a number, and the largest is checked."""
    failures: dict[Any, list[Any]] = {}
    for op in (op for op in loop.walk() if isinstance(op, cf.AssertOp)):
        failures.setdefault((op.msg, op.attributes.get(STATUS)), []).append(op)
    if not failures:
        return
    kind = TEXT.encode("max")
    reducer = built_before(
        loop, lambda code: _add(code, raja.Reducer, [code.constant(0, I32)], raja.ReducerType(), kind=kind)
    )
    largest = built_before(after := loop.next_op, lambda code: _add(code, raja.Get, [reducer], value_type(I32)))
    # The first check has the largest number, since a later one may fail only because of it.
    for number, assertions in enumerate(reversed(failures.values()), 1):

        def report(code: Code, holds: SSAValue, number: int = number) -> None:
            failed = code.apply("arith.xori", BOOL, holds, code.constant(True, BOOL))
            code.branch(failed, lambda: _add(code, raja.Reduce, [reducer, code.constant(number, I32)]) or [], list)

        def check(code: Code, number: int = number, like: Any = assertions[0]) -> None:
            holds = code.apply("arith.cmpi", BOOL, largest, code.constant(number, I32), predicate="ne")
            code.add(like.clone({like.arg: holds}))

        built_before(after, check)
        for op in assertions:
            built_before(op, lambda code, op=op: report(code, op.arg))
            _replace(op)


def _forall(code: Code, loop: Any) -> None:
    bounds = list(zip(loop.lowerBound, loop.upperBound, strict=True))
    segments = [_add(code, raja.Range, pair, raja.SegmentType()) for pair in bounds]
    is_one = all((constant_of(low), constant_of(high)) == (0, 1) for low, high in bounds)
    properties = {"policy": TEXT.encode(raja.ONE_TASK if is_one else raja.TASKS)}
    kind, body = raja.Forall if len(segments) == 1 else raja.Kernel, take_body(loop, raja.Yield.create())
    code.add(kind.create(operands=segments, properties=properties, attributes=loop.attributes, regions=[body]))


class ToRaja(Pass):
    """Turns the main function's kernels into RAJA's loops, views and reducers."""

    name = "convert-scf-to-raja"
    takes = Bufferize.gives
    gives = RAJA_LOOPS

    def apply(self, module: ModuleOp) -> None:
        for op in [op for each in reached_from(module) or functions(module) for op in each.body.ops]:
            if DIMS in op.attributes:
                _replace(op, built_before(op, lambda code, op=op: _view(code, op)))
            elif isinstance(op, scf.ParallelOp) and not op.results and {*map(constant_of, op.step)} == {1}:
                _reduce_failures(op)
                built_before(op, lambda code, op=op: _forall(code, op))
                _replace(op)


def _bounds(loop: Operation) -> tuple[list[SSAValue], list[SSAValue]]:
    ranges: list[Any] = [each.owner for each in loop.operands]
    require(ranges and all(isinstance(each, raja.Range) for each in ranges), "takes the results of raja.range")
    require(len(loop.regions[0].block.args) == len(ranges), "needs an index for each segment")
    return [each.operands[0] for each in ranges], [each.operands[1] for each in ranges]


def _parallel(code: Code, loop: Any) -> None:
    firsts, ends = _bounds(loop)
    code.add(op := scf.ParallelOp(firsts, ends, [code.constant(1)] * len(ends), take_body(loop, scf.ReduceOp())))
    op.attributes |= loop.attributes


def _serial(code: Code, loop: Any) -> None:
    ranges, old = list(zip(*_bounds(loop), loop.regions[0].block.args, strict=True)), loop.regions[0].block

    def nest(depth: int) -> list[SSAValue]:
        if depth == len(ranges):
            code.scopes[-1].block.add_ops([old.detach_op(op) for op in list(old.ops)[:-1]])
            return []
        first, end, counter = ranges[depth]
        return code.loop(end, lambda new, _: counter.replace_all_uses_with(new) or nest(depth + 1), [], first)

    nest(0)


def _in_memory(reducer: Any) -> None:
    dtype, kind = dtype_of(reducer.operands[0].type), decode(reducer.properties["kind"])
    require(kind in _COMBINERS, f"has the kind {kind!r}, which is not one of {', '.join(_COMBINERS)}")
    reducer.parent.insert_op_before(cell := memref.AllocaOp.get(memref_type(1, dtype).element_type, shape=[1]), reducer)

    def read(code: Code) -> Any:
        return _add(code, memref.LoadOp, [cell.memref, code.constant(0, INDEX)], value_type(dtype))

    def write(code: Code, value: SSAValue) -> None:
        _add(code, memref.StoreOp, [value, cell.memref, code.constant(0, INDEX)])

    combiner = arithmetic_op(_COMBINERS[kind], dtype)
    built_before(reducer, lambda code: write(code, reducer.operands[0]))
    for op in [use.operation for use in reducer.results[0].uses]:
        if isinstance(op, raja.Get):
            _replace(op, built_before(op, read))
        else:
            built_before(op, lambda code, op=op: write(code, code.apply(combiner, dtype, read(code), op.operands[1])))
            _replace(op)


def _as_one_task(function: func.FuncOp) -> None:
    block = function.body.block
    *ops, end = block.ops
    body = Region(Block([*map(block.detach_op, ops), scf.ReduceOp()], arg_types=[value_type(INDEX)]))
    built_before(end, lambda code: code.add(scf.ParallelOp(*([code.constant(n)] for n in (0, 1, 1)), body)))  # type: ignore[call-arg]


class FromRaja(Pass):
    """Lowers the raja dialect to the loops that the CPU compiles. A kernel with a reducer runs as one task."""

    name = "convert-raja-to-scf"
    takes = RAJA_LOOPS
    gives = Bufferize.gives

    def apply(self, module: ModuleOp) -> None:
        for function in functions(module):
            ops = [op for op in function.walk() if op.name.startswith("raja.")]
            is_serial = any(isinstance(op, raja.Reducer) for op in ops)
            for op in ops:
                with blaming(op.name, op.location):
                    if isinstance(op, raja.View):
                        require(isinstance(layout := op.operands[1].owner, raja.Layout), "takes a raja.layout")
                        flatten_accesses(op.results[0], op.operands[0], layout.operands)  # type: ignore[union-attr]
                    elif isinstance(op, raja.Reducer):
                        _in_memory(op)
                    elif isinstance(op, raja.Forall | raja.Kernel):
                        built_before(op, partial(_serial if is_serial else _parallel, loop=op))
                        _replace(op)
            for op in (op for op in reversed(ops) if op.parent and op.results and not op.results[0].first_use):
                op.parent.erase_op(op)  # type: ignore[union-attr]
            if is_serial and not is_routine(function):
                _as_one_task(function)
