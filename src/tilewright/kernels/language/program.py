"""Runs a kernel's function, and compiles what it declares."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.dialects import arith, scf
from xdsl.ir import Operation

from tilewright.dtypes import Shape
from tilewright.errors import CallError
from tilewright.ir import metalium_calls, ttkernel
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TEXT
from tilewright.ir.ttnn import TILE
from tilewright.kernels.declarations import DRAFT, MOST_ELEMENTS, Draft, Tensor
from tilewright.kernels.formats import FORMAT_OF, HOST_TYPES
from tilewright.kernels.language.builder import KernelBuilder
from tilewright.kernels.language.scope import Scope
from tilewright.kernels.language.source import location_of, remember, users_code
from tilewright.kernels.language.statements import Statements

_WITHOUT_EFFECT = (ttkernel.Load, *metalium_calls.ADDRESSING, metalium_calls.PRODUCING[2], metalium_calls.CONSUMING[2])


class Argument(NamedTuple):
    shape: Shape
    dtype: str


def _is_dead(op: Operation) -> bool:
    if any(result.first_use for result in op.results):
        return False
    if isinstance(op, ttkernel.Store):
        return not any(isinstance(use.operation, ttkernel.Load) for use in op.operands[0].uses)
    if isinstance(op, ttkernel.Variable | ttkernel.CompileTimeArg | ttkernel.RuntimeArg):
        return True
    if isinstance(op, scf.IfOp | scf.ForOp | ttkernel.Only):
        return bool(op.results) or all(isinstance(each, scf.YieldOp) for r in op.regions for each in r.ops)
    return isinstance(op, _WITHOUT_EFFECT) or type(op) in arith.Arith.operations


def remove_dead_code(program: Operation) -> None:
    has_changed = True
    while has_changed:
        has_changed = False
        for op in list(program.walk(reverse=True, region_first=True)):
            if op.parent is not None and _is_dead(op):
                op.parent.erase_op(op)
                has_changed = True


def _run(function: Callable[..., Any], draft: Draft, arguments: Sequence[Tensor], settings: Mapping[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(*arguments, **settings)
    except TypeError as error:
        raise CallError(f"{function.__name__}{inspect.signature(function)}: {error}") from None
    token = DRAFT.set(draft)
    try:
        with users_code(function.__code__.co_filename):
            return function(*arguments, **settings)
    finally:
        DRAFT.reset(token)


def _tensors(b: KernelBuilder, given: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """The arguments, each in the form that the threads use, and then the results."""
    used = [x for x in b.declared if isinstance(x, Tensor) and any(b.declared[x].results[0].uses)]
    chosen = []
    for position, argument in enumerate(given):
        first, *others = [x for x in used if x._position == position] or [argument]
        if others:
            b.location = others[0]._location
            raise b.error("the threads use an argument in two forms", "write x = x.held_as(...) once")
        chosen.append(first)
    if any(x not in (*chosen, *results) for x in used):
        raise b.error("a thread uses a tensor that is neither an argument nor returned")
    return [*chosen, *results]


def build(
    function: Callable[..., Any], arguments: Sequence[Argument], settings: Mapping[str, Any], chip: Chip
) -> ttkernel.Op:
    """The program as it was written: neither split nor configured."""
    code, draft = function.__code__, Draft(chip)
    remember(code.co_filename)
    here = location_of(code.co_filename, code.co_firstlineno)
    for position, (shape, dtype) in enumerate(arguments, 1):
        if dtype not in FORMAT_OF:
            raise CallError(f"argument {position} is {dtype}, and a kernel takes {', '.join(FORMAT_OF)}")
        if not 0 < math.prod(shape) < MOST_ELEMENTS:
            raise CallError(f"argument {position} has the shape {list(shape)}; a kernel takes 1 to 2**29 - 1 elements")
    given = [Tensor(shape, FORMAT_OF[dtype], TILE, n, here) for n, (shape, dtype) in enumerate(arguments)]
    returned = _run(function, draft, given, settings)
    results = list(returned) if isinstance(returned, tuple | list) else [returned]
    program = ttkernel.Program.make(function.__name__, chip.architecture, *draft.grid or (1, 1), location=here)
    b = KernelBuilder(program, draft)
    b.location = here
    if not results or sorted(map(id, results)) != sorted(map(id, draft.results)):
        raise b.error(f"{function.__name__} must return each tensor that it makes with empty(), once")
    if not draft.threads:
        raise b.error(f"{function.__name__} has no thread", "mark a function in it @reader, @compute or @writer")
    for kind, (body, options) in draft.threads.items():
        scope = Scope(b, body, kind)
        with scope.at(scope.definition):
            if inspect.signature(body).parameters:
                raise b.error("a thread takes no arguments", "it sees the names of the kernel's function")
            with b.within(b.add(ttkernel.Thread.make(kind, *options)).block):
                try:
                    Statements(scope).function({})
                except RecursionError:
                    raise b.error("this expression is too deep", "give its parts names") from None
    tensors, names = _tensors(b, given, results), [*code.co_varnames[: code.co_argcount], *[""] * len(given)]
    dtypes = [*(each.dtype for each in arguments), *(HOST_TYPES[x.format] for x in results)]
    for x, dtype in zip(tensors, dtypes, strict=True):
        b.declare(x, "result" if x._position is None else names[x._position])
        b.declared[x].properties["dtype"] = TEXT.encode(dtype)
        if x.format == "e4m3" and chip.architecture != "blackhole":
            raise b.error("an argument is e4m3, which only Blackhole has", "use held_as, or the target p150")
    others = [op for x, op in b.declared.items() if not isinstance(x, Tensor)]
    others.sort(key=lambda op: (op.name, op.settings.get("index", 0)))
    assert program.block.first_op is not None
    program.block.insert_ops_before([*(b.declared[x] for x in tensors), *others], program.block.first_op)
    remove_dead_code(program)
    return program
