"""Turns a TTNN program back into one TTIR function that rounds as the card does, for the CPU back end to compile."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dtypes import F32
from tilewright.graph.const_eval import preparation_of
from tilewright.graph.decompose import DECOMPOSITIONS
from tilewright.graph.rewrite import rewrite
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import IN_PLACE, MAIN, RESIDENT, entries, functions, make_function, returned, tags_of
from tilewright.ir.host import CheckedIndices
from tilewright.ir.passes import GRAPH, Pass
from tilewright.ir.tensor import Tensor, building
from tilewright.ir.ttnn import FORMATS, TTNN_CALLS, held_of
from tilewright.ir.types import spec_of, tensor_type
from tilewright.targets.tenstorrent.meanings import MEANINGS, Output
from tilewright.targets.tenstorrent.rounding import rounded

#: Sees each result of the entry's ops, and gives the value to go on with.
Probe = Callable[[Operation, Tensor], Tensor]


def _held(x: Tensor, result: SSAValue, rounds: bool) -> Tensor:
    """The value as a tensor of the program holds it."""
    if (held := held_of(result)) is None:
        return x.to(spec_of(result).dtype)
    return rounded(x, held.format) if rounds else x.to(FORMATS[held.format].within.widened)


class _Run:
    """One pass over the program, which builds its ops before ``end``."""

    def __init__(self, module: ModuleOp, end: Operation, rounds: bool) -> None:
        self._functions = {function.sym_name.data: function for function in functions(module)}
        self._main, self._end, self._rounds = entries(module)[0], end, rounds

    def _on_host(self, function: func.FuncOp, arguments: Sequence[SSAValue]) -> list[SSAValue]:
        copies: dict[SSAValue, SSAValue] = dict(zip(function.args, arguments, strict=True))
        *ops, _ = function.body.block.ops
        Rewriter.insert_op([op.clone(copies) for op in ops], InsertPoint.before(self._end))
        return [copies[value] for value in returned(function)]

    def _on_card(self, function: func.FuncOp, arguments: Sequence[SSAValue], probe: Probe | None) -> list[SSAValue]:
        values: dict[SSAValue, SSAValue] = dict(zip(function.args, arguments, strict=True))
        for op in function.body.block.ops:
            if isinstance(op, func.CallOp):
                results = self._on_host(self._functions[op.callee.string_value()], [values[x] for x in op.operands])
                values.update(zip(op.results, results, strict=True))
            elif isinstance(op, TableOp) and op.results:
                held, (shape, dtype) = held_of(op.results[0]), spec_of(op.results[0])
                within = FORMATS[held.format].within if held else dtype
                out = Output(shape, F32 if within.is_float and not self._rounds else within, self._rounds)
                with building(self._end, op.location):
                    operands = (value and Tensor(values[value]) for value in op.arguments)
                    result = _held(MEANINGS[type(op)](out, *operands, **op.settings), op.results[0], self._rounds)
                    values[op.results[0]] = (probe(op, result) if probe else result).value
        return [values[value] for value in returned(function)]

    def __call__(self, arguments: Sequence[SSAValue], probe: Probe | None = None) -> list[SSAValue]:
        given, done = list(arguments), dict[Hashable, list[SSAValue]]()
        for position, argument in enumerate(self._main.args[: len(given)]):
            given[position] = _held(Tensor(given[position]), argument, self._rounds).value
        for callee, sources, result in filter(None, map(preparation_of, tags_of(self._main))):
            if (callee, sources) not in done:
                done[callee, sources] = self._on_card(self._functions[callee], [given[n] for n in sources], None)
            given.append(done[callee, sources][result])
        pairs = zip(self._on_card(self._main, given, probe), returned(self._main), strict=True)
        return [Tensor(value).to(spec_of(result).dtype).value for value, result in pairs]


def _as_module(module: ModuleOp, build: Callable[..., Sequence[SSAValue]], *, writes: bool) -> ModuleOp:
    """``build`` is given a maker of runs, and the arguments that the program had before const-eval."""
    main = entries(module)[0]
    tags = [tag for tag in tags_of(main) if not preparation_of(tag)]
    dropped = {RESIDENT} if writes else {RESIDENT, IN_PLACE}
    tags = [{key: value for key, value in tag.items() if key not in dropped} for tag in tags]
    specs = [spec_of(argument) for argument in main.args[: len(tags)]]
    block = Block([end := func.ReturnOp()], arg_types=[tensor_type(shape, dtype) for shape, dtype in specs])
    with building(end, UNKNOWN_LOC):
        results = build(partial(_Run, module, end), block.args)
    end.detach()
    function = make_function(MAIN, block, results, public=True, tags=tags)
    rewrite(function, DECOMPOSITIONS.only(CheckedIndices))
    return ModuleOp([function])


def simulated(module: ModuleOp, *, rounds: bool = True) -> ModuleOp:
    """It takes and gives what the TTIR that the program came from does."""
    return _as_module(module, lambda run, arguments: run(rounds=rounds)(arguments), writes=True)


class Simulate(Pass):
    """Turns calls of ttnn back into TTIR that rounds as the card does."""

    name = "simulate"
    takes = TTNN_CALLS
    gives = GRAPH

    def apply(self, module: ModuleOp) -> None:
        old = ModuleOp(module.detach_region(module.body))
        module.add_region((made := simulated(old)).detach_region(made.body))


def probed(module: ModuleOp, ops: Sequence[Operation], *, simulate: bool) -> ModuleOp:
    """It gives each op's result in full precision.

    With ``simulate`` it then gives each as the card computes it in the whole program, and then from exact operands.
    """

    def build(run: Callable[..., _Run], arguments: Sequence[SSAValue]) -> list[SSAValue]:
        exact, accumulated, alone = (dict[Operation, Tensor]() for _ in range(3))
        wanted = set(ops)

        def isolate(op: Operation, x: Tensor) -> Tensor:
            alone[op] = x
            return _held(exact[op], op.results[0], rounds=True) if op in wanted else x

        run(rounds=False)(arguments, exact.setdefault)
        if simulate:
            run(rounds=True)(arguments, accumulated.setdefault)
            run(rounds=True)(arguments, isolate)
        return [found[op].value for found in (exact, accumulated, alone) if found for op in ops]

    return _as_module(module, build, writes=False)
