"""Cuts a function that the GPU cannot run whole into phases: whole programs, for the host and the GPU in turn."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from tilewright.graph.const_eval import weight_only
from tilewright.graph.hoist import Hoist
from tilewright.ir.control import outside_values
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import IN_PLACE, MAIN, make_function, returned, tags_of


class Phase(NamedTuple):
    is_on_host: bool
    module: ModuleOp
    #: The numbers of its arguments and results. The whole function's arguments have their positions.
    takes: list[int]
    gives: list[int]


def _outline(
    whole: func.FuncOp, ops: Sequence[Operation], given: Sequence[SSAValue], placed: Collection[Operation]
) -> tuple[ModuleOp, list[SSAValue]]:
    """With the values that it takes. It has a copy of each op that it needs and that is not ``placed``."""
    block, copies, taken = Block(), dict[SSAValue, SSAValue](), list[SSAValue]()

    def need(values: Sequence[SSAValue]) -> None:
        for value in (each for each in values if each not in copies):
            if isinstance(value.owner, Operation) and value.owner not in placed:
                copy(value.owner)
            else:
                copies[value] = block.insert_arg(value.type, len(taken))
                taken.append(value)

    def copy(op: Operation) -> None:
        need([*op.operands, *outside_values(op)])
        block.add_op(op.clone(copies))

    for op in ops:
        copy(op)
    need(given)
    own = [{key: each for key, each in tag.items() if key != IN_PLACE} for tag in tags_of(whole)]
    tags = [own[value.index] if isinstance(value, BlockArgument) else {} for value in taken]
    return ModuleOp([make_function(MAIN, block, [copies[x] for x in given], public=True, tags=tags)]), taken


def phases_of(function: func.FuncOp, refusal: Callable[[Operation], str | None]) -> tuple[list[Phase], list[int]]:
    """With the numbers of the function's results.

    Dense work on the weights alone is copied into each phase that needs it, whose own const-eval then runs it once.
    """
    aside = weight_only(function, lambda op: isinstance(op, TableOp) and not refusal(op))
    hoist = Hoist(lambda ops: {op: reason for op in ops if (reason := refusal(op))}, const_eval="device")
    groups, results = hoist.phases(function, set(aside)), returned(function)
    placed, numbers = {op for _, ops in groups for op in ops}, {x: n for n, x in enumerate[SSAValue](function.args)}
    phases, wanted = list[Phase](), set(results)

    def number(key: object) -> int:
        return numbers.setdefault(key, len(numbers))  # type: ignore[arg-type]

    def prepend(is_on_host: bool, ops: Sequence[Operation], given: Sequence[SSAValue], gives: list[int]) -> None:
        module, taken = _outline(function, ops, given, placed)
        phases.insert(0, Phase(is_on_host, module, list(map(number, taken)), gives))
        wanted.update(taken)

    # A result shares memory with nothing else, so a last phase makes those that no other does.
    others = {n: x for n, x in enumerate(results) if x.owner not in placed or x in results[:n]}
    if others:
        prepend(True, [], list(others.values()), list(map(number, others)))
    for is_on_host, ops in reversed(groups):
        given = [x for op in ops for x in op.results if x in wanted] or [*ops[-1].results]  # it may only assert
        prepend(is_on_host, ops, given, list(map(number, given)))
    return phases, [number(n if n in others else x) for n, x in enumerate(results)]
