"""Const-eval: whatever depends only on the weights moves to functions of its own, which run once.

The pass knows no dialect, so it can run after layouts are chosen and take the packing with it. Each connected piece
becomes one function, which is run again only when one of its own weights changes.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Block, BlockArgument, Operation, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from tilewright.dtypes import Spec
from tilewright.ir import sparse
from tilewright.ir.definition import INT64, INT64_ARRAY, decode
from tilewright.ir.digest import digest_of
from tilewright.ir.functions import MAIN, entries, make_function, rebuilt, replace_function, tags_of, weights
from tilewright.ir.host import must_run
from tilewright.ir.passes import Pass
from tilewright.runtime.executable import Entries, Entry, Preparation

# The tags of an argument that const-eval adds: the function that makes it, the entry's arguments that the function
# takes, and which of its results this is.
PREPARED_BY, SOURCES, RESULT = "tilewright.prepared_by", "tilewright.sources", "tilewright.result"


def weight_only(function: func.FuncOp, may_move: Callable[[Operation], bool]) -> list[Operation]:
    known: set[SSAValue] = set(weights(function))
    found = []
    for op in function.body.block.ops:
        if op.results and known.issuperset(op.operands) and may_move(op) and not must_run(op):
            known.update(op.results)
            found.append(op)
    return found


def fixed_values(function: func.FuncOp) -> set[SSAValue]:
    """The weights, and what depends on nothing else."""
    return {*weights(function), *(result for op in weight_only(function, bool) for result in op.results)}


def outline(name: str, taken: Sequence[SSAValue], ops: Iterable[Operation], given: Any, **how: Any) -> func.FuncOp:
    """A function from the values ``taken`` to those ``given``, with a copy of each op. ``how`` is `make_function`'s."""
    block = Block(arg_types=[value.type for value in taken])
    copies = dict[SSAValue, SSAValue](zip(taken, block.args, strict=True))
    block.add_ops([op.clone(copies) for op in ops])
    return make_function(name, block, [copies[value] for value in given], **how)


def work_of(op: Operation) -> Hashable:
    """All that it does to its operands."""
    return digest_of(op, {}) if isinstance(op, sparse.Kernel) else tuple(op.properties.items())


def structure_of(function: func.FuncOp, callee: Callable[[str], Hashable] = str) -> Hashable:
    """Equal for functions that do the same. ``callee`` gives what stands for a function that it calls."""
    block = function.body.block
    numbers = {value: n for n, value in enumerate((*block.args, *(r for op in block.ops for r in op.results)))}

    def settings(op: Operation) -> Hashable:
        return callee(op.callee.string_value()) if isinstance(op, func.CallOp) else work_of(op)

    ops = ((op.name, settings(op), *op.result_types, *(numbers[v] for v in op.operands)) for op in block.ops)
    return *block.arg_types, *ops


class ConstEval(Pass):
    """Each level of IR has a subclass, which says what may move."""

    def computes(self, op: Operation) -> bool:
        """Whether an op does any work. The others, such as views and constants, stay wherever they are used."""
        return True

    def may_move(self, op: Operation) -> bool:
        return True

    def apply(self, module: ModuleOp) -> None:
        distinct: dict[Hashable, func.FuncOp] = {}
        for function in entries(module):
            self._split(function, distinct)
        module.body.block.add_ops(distinct.values())

    def _pieces(self, ops: list[Operation]) -> list[list[Operation]]:
        """The connected sets of ops that do work, each in order and with the free ops that it uses."""
        order = {op: position for position, op in enumerate(ops)}
        sets = DisjointSet(working := [op for op in ops if self.computes(op)])
        needs: dict[Operation, set[Operation]] = {op: {op} for op in working}
        for op in working:
            pending = [op]
            while pending:
                for source in (operand.owner for operand in pending.pop().operands):
                    if source in needs:
                        sets.union(op, source)  # type: ignore[arg-type]
                    elif isinstance(source, Operation):
                        needs[op].add(source)
                        pending.append(source)
        pieces: dict[Operation, set[Operation]] = {}
        for op in working:
            pieces.setdefault(sets.find(op), set()).update(needs[op])
        return [sorted(piece, key=order.__getitem__) for piece in pieces.values()]

    def _split(self, function: func.FuncOp, distinct: dict[Hashable, func.FuncOp]) -> None:
        block, tags = function.body.block, tags_of(function)
        ops = weight_only(function, self.may_move)
        static, needed = set(ops), set[SSAValue]()
        for op in reversed(list(block.ops)):
            if op not in static or (not self.computes(op) and not needed.isdisjoint(op.results)):
                needed.update(op.operands)
        moved: list[tuple[SSAValue, dict[str, Attribute]]] = []
        for piece in self._pieces(ops):
            results: list[SSAValue] = [r for op in piece if self.computes(op) for r in op.results if r in needed]
            sources = list(dict.fromkeys(x for op in piece for x in op.operands if isinstance(x, BlockArgument)))
            outlined = outline(f"prepare_{len(distinct)}", sources, piece, results, public=True)
            callee = SymbolRefAttr(distinct.setdefault(structure_of(outlined), outlined).sym_name)
            tag = {PREPARED_BY: callee, SOURCES: INT64_ARRAY.encode([source.index for source in sources])}
            moved += [(result, tag | {RESULT: INT64.encode(number)}) for number, result in enumerate(results)]
        for result, _ in moved:
            result.replace_all_uses_with(block.insert_arg(result.type, len(block.args)))
        for op in reversed(ops):
            if not any(result.first_use for result in op.results):
                block.erase_op(op)
        replace_function(function, rebuilt(function, function.sym_name.data, [*tags, *(tag for _, tag in moved)]))


def preparation_of(tag: Mapping[str, Attribute]) -> tuple[str, tuple[int, ...], int] | None:
    """For an argument that const-eval added: the function that makes it, its sources, and which result it is."""
    if not isinstance(callee := tag.get(PREPARED_BY), SymbolRefAttr):
        return None
    return callee.string_value(), decode(tag[SOURCES]), decode(tag[RESULT])


def entries_of(
    module: ModuleOp,
    arguments: list[Spec],
    results: list[Spec],
    sizes: Callable[[func.FuncOp, int], tuple[list[int], int]],
) -> Entries:
    """``sizes`` gives the bytes of the results and of the arena, for a function that has so many arguments."""
    symbols = {name.data: op for op in module.ops if isinstance(name := op.properties.get("sym_name"), StringAttr)}
    named, preparations = {each.sym_name.data: each for each in entries(module)}, dict[Hashable, Preparation]()
    tags = list(map(preparation_of, tags_of(main := named[MAIN])))
    for position, (name, sources, result) in ((position, tag) for position, tag in enumerate(tags) if tag):
        if (name, sources) not in preparations:
            entry = Entry(name, digest_of(named[name], symbols), *sizes(named[name], len(sources)))
            preparations[name, sources] = Preparation(entry, list(sources), [])
        preparations[name, sources].targets.append([position, result])
    used = [bool(argument.first_use) for argument in main.args[: len(arguments) + sum(map(bool, tags))]]
    return Entries(Entry(MAIN, "", *sizes(main, len(used))), list(preparations.values()), used, arguments, results)
