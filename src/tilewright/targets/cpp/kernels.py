"""Writes a kernel as a C++ function: its dimensions, its loop over tasks, and its loads and stores."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any

from xdsl.dialects import func, memref, omp
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from tilewright.dtypes import DType
from tilewright.ir import raja
from tilewright.ir.definition import decode
from tilewright.ir.types import dtype_of, spec_of
from tilewright.loops.apply_schedule import FLUSH_DENORMALS
from tilewright.loops.arena import aligned
from tilewright.loops.code import STATUS, THREADS
from tilewright.runtime.status import Status
from tilewright.targets.cpp.names import Names
from tilewright.targets.cpp.polynomials import constant_of
from tilewright.targets.cpp.spellings import Kind, Text, call, negation
from tilewright.targets.cpp.statements import Statements, wrap_line
from tilewright.targets.cpp.views import BUFFER_POSITIONS, DIMS, accesses_of

_TASK_LOOPS = omp.WsLoopOp, raja.Forall, raja.Kernel
_POLICIES = {raja.TASKS: "Tasks", raja.ONE_TASK: "OneTask"}
_REDUCERS = {"max": "ReduceMax", "min": "ReduceMin", "sum": "ReduceSum"}


class Shared:
    """What the functions of one source file have in common."""

    def __init__(self, sizes: dict[str, str]) -> None:
        #: The field of ``Sizes`` for each parameter.
        self.sizes = sizes
        self.names = Names()
        self.functions: set[tuple[str, DType]] = set()
        #: A failure's status is the position of its message, counted from 1.
        self.messages: list[str] = []

    def status(self, assertion: Any) -> str:
        if STATUS in assertion.attributes:
            status = decode(assertion.attributes[STATUS])
            return "inexact" if status == Status.INEXACT else str(status)
        if assertion.msg.data not in self.messages:
            self.messages.append(assertion.msg.data)
        return str(self.messages.index(assertion.msg.data) + 1)


def element_of(buffer: Any) -> str:
    return Kind(dtype_of(buffer.type.element_type)).element


def roots_of(buffer: Any) -> set[SSAValue]:
    """The arguments or allocations whose memory it may be."""
    sources = (
        []
        if isinstance(buffer, BlockArgument)
        else [x for x in buffer.owner.operands if isinstance(x.type, MemRefType)]
    )
    return {root for each in sources for root in roots_of(each)} or {buffer}


def written_by(function: func.FuncOp, of_callee: Callable[[str], Collection[int]]) -> set[int]:
    """The positions of the arguments that it may write."""

    def targets(op: Operation) -> Iterator[SSAValue]:
        if isinstance(op, func.CallOp):
            yield from (op.operands[position] for position in of_callee(op.callee.string_value()))
        elif isinstance(op, memref.CopyOp) or (type(op) in BUFFER_POSITIONS and not op.results):
            yield op.operands[BUFFER_POSITIONS.get(type(op), 1)]

    roots = {root for buffer in {x for op in function.walk() for x in targets(op)} for root in roots_of(buffer)}
    return {each.index for each in function.args if each in roots}


def definition(name: str, parameters: Sequence[tuple[str, str]], body: Statements) -> str:
    """Of a function that takes the team, and then parameters of these types and names."""
    text, used = body.finish()
    listed = (f"{'[[maybe_unused]] ' * (x not in used)}{type} {x}" for type, x in [("Team", "team"), *parameters])
    return f"{wrap_line(f'''void {name}({', '.join(listed)}) {{''')}\n{text}\n}}\n"


class TeamStatements(Statements):
    """For a function that has a ``team``, and must not hide the names ``around`` it."""

    def __init__(self, shared: Shared, around: Collection[str] = ()) -> None:
        super().__init__(Names(around), shared.functions)
        self.shared = shared

    def param_value(self, op: Any) -> None:
        name = op.of.data
        self.texts[op.results[0]] = Text(
            "Index{team.threads}" if name == THREADS else f"team.sizes.{self.shared.sizes[name]}"
        )


class KernelWriter(TeamStatements):
    def __init__(self, function: func.FuncOp, shared: Shared, words: Sequence[str], written: Collection[int]) -> None:
        """``words`` are for the names of its arguments."""
        super().__init__(shared)
        self._function, self._written = function, written
        #: The name of each array that has loads or stores, and of each dimension's constant.
        self._arrays: dict[SSAValue, str] = {}
        self._constants = cache(self.names.fresh)
        #: For a loop's counter: the dimension that it steps through, with that one's size and the step.
        self._steps: dict[SSAValue, tuple[str, Any, int]] = {}
        self._views = {
            op.results[0]: op for op in function.body.ops if DIMS in op.attributes or isinstance(op, raja.View)
        }
        viewed, self._parameters = {op.operands[0] for op in self._views.values()}, list[tuple[str, str]]()
        for argument, word in zip(function.args, words, strict=True):
            name = self._arrays[argument] = self.names.fresh(word)
            self.texts[argument] = Text(name := self.names.fresh(f"{name}_data") if argument in viewed else name)
            self._parameters.append((f"{self._element(argument)}*", name))
        scratch = [op.result for op in function.walk() if isinstance(op, memref.ViewOp)]
        self._is_mixed, self._scratch_bytes = len(set(map(element_of, scratch))) > 1, 0

    def _element(self, argument: Any) -> str:
        return f"{'const ' * (argument.index not in self._written)}{element_of(argument)}"

    def _dimensions(self, view: Any) -> list[tuple[str, Any]]:
        """The word and the size of each. A size is a number, or a value."""
        if isinstance(view, raja.View):
            layout: Any = view.operands[1].owner
            words, sizes = layout.properties["dims"], [constant_of(each) or each for each in layout.operands]
        else:
            words, sizes = view.attributes[DIMS], [view.sizes[0] if x < 0 else x for x in decode(view.static_sizes)]
        return list(zip(decode(words), sizes, strict=True))

    def _declare_dimensions(self) -> None:
        sizes = {word: size for view in self._views.values() for word, size in self._dimensions(view)}
        for word, size in sizes.items():
            type, text = ("constexpr", size) if isinstance(size, int) else ("const", self[size])
            self.add(f"{type} Index {self._constants(word)} = {text};", self._constants(word))
        for value, view in self._views.items():
            for op, place in accesses_of(value):
                for (word, size), index in zip(self._dimensions(view), op.operands[place + 1 :], strict=False):
                    terms = [(x[0], k) for x, k in self.polynomials(index).items() if len(x) == 1 and k > 0]
                    for counter, step in terms if not word.startswith("extent") else ():
                        self._steps.setdefault(counter, (word, size, step))

    def counter(self, value: SSAValue, count: SSAValue, *, is_task: bool = False) -> tuple[str, Text]:
        if value not in self._steps:
            return super().counter(value, count, is_task=is_task)
        (word, size, step), text = self._steps[value], self[count]
        if isinstance(size, int) and constant_of(count) == -(-size // step):
            name = self._constants(word)
            text = Text(name) if step == 1 else call("ceil_div", name, step)
        one = word.partition("_")[0].removesuffix("s")
        return self.name_counter(
            value, [one] if step == 1 else [f"{one}_{'tile' if is_task else 'block'}", f"{one}_step"]
        ), text

    def _tasks(self, loop: Any) -> tuple[str, Block]:
        """What opens the body of its lambda, and the body."""
        nest: Any = loop.body.block.first_op if isinstance(loop, omp.WsLoopOp) else loop
        ends = nest.upperBound if nest is not loop else [each.owner.operands[1] for each in loop.operands]
        firsts = nest.lowerBound if nest is not loop else [each.owner.operands[0] for each in loop.operands]
        assert not any(map(constant_of, firsts))
        pairs = zip(nest.regions[0].block.args, ends, strict=True)
        counters = [(self.counter(value, end, is_task=True), value.first_use) for value, end in pairs]
        indices = ", ".join(f"{'[[maybe_unused]] ' * (not is_used)}Index {name}" for (name, _), is_used in counters)
        counts, body = [count.text for (_, count), _ in counters], nest.regions[0].block
        if nest is not loop:
            return f"for_each_task(team, {{{', '.join(counts)}}}, [=]({indices})", body
        policy, task = _POLICIES[decode(loop.properties["policy"])], f"[=] RAJA_HOST_DEVICE({indices})"
        segments = ", ".join(f"Segment(0, {count})" for count in counts)
        if isinstance(loop, raja.Forall):
            return f"for_each_task<{policy}>(team, {segments}, {task}", body
        return f"for_each_task<{policy}>(team, RAJA::make_tuple({segments}), {task}", body

    def text(self, name: str) -> str:
        ops = list(self._function.body.ops)
        ((place, loop),) = (pair for pair in enumerate(ops) if isinstance(pair[1], _TASK_LOOPS))
        own = [op for op in ops[:place] if op.results and isinstance(op.results[0].type, MemRefType)]
        self.ops(
            op
            for op in [*ops[:place], loop]
            if op not in own and not isinstance(op, (raja.Range, raja.Layout, *_TASK_LOOPS))
        )
        self._declare_dimensions()
        opening, body = self._tasks(loop)
        with self.braces(opening, "});"):
            if FLUSH_DENORMALS in self._function.attributes:
                self.add("[[maybe_unused]] const FlushDenormals flushing;")
            self.ops(own)
            self.ops(body.ops)
        self.ops(ops[place + 1 :])
        return definition(name, self._parameters, self)

    def _is_inlined(self, value: Any, text: Text) -> bool:
        return value.owner.parent is not self._function.body.block and super()._is_inlined(value, text)

    def raja_view(self, op: Any) -> None:
        buffer, words = op.operands[0], [self._constants(word) for word, _ in self._dimensions(op)]
        name = self._arrays[op.results[0]] = self._arrays[buffer]
        self.add(f"const View<{self._element(buffer)}, {len(words)}> {call(name, self[buffer], *words)};", name)

    memref_reinterpret_cast = raja_view

    def memref_alloca(self, op: Any) -> None:
        """A tile may be larger than a thread's stack."""
        offset, self._scratch_bytes = (
            self.size(self._scratch_bytes),
            self._scratch_bytes + aligned(spec_of(op.memref).bytes),
        )
        self.texts[op.memref] = Text(name := self.names.fresh("scratch"))
        self.add(f"char* const {name} = team.scratch(){'' if offset.text == '0' else f' + {offset}'};", name)

    def memref_view(self, op: Any) -> None:
        type, name = element_of(op.result), self.names.fresh("tile", numbered=True)
        self.texts[op.result] = Text(name)
        self.add(f"{type}* const {name} = at<{type}>({self[op.source]}, {self[op.byte_shift]});", name)

    def _place(self, op: Operation) -> str:
        buffer, *rest = op.operands[BUFFER_POSITIONS[type(op)] :]
        if buffer not in self._views:
            return f"{self[buffer].within(0)}[{self[rest[0]]}]"
        return call(
            self._arrays[buffer], *(self[each] for each in rest[: len(self._dimensions(self._views[buffer]))])
        ).text

    def _is_punned(self, op: Operation) -> bool:
        return self._is_mixed and not all(
            isinstance(x, BlockArgument) for x in roots_of(op.operands[BUFFER_POSITIONS[type(op)]])
        )

    def _load(self, op: Operation, text: Text) -> None:
        buffer = op.operands[0]
        self.define(op.results[0], text, self._arrays.get(buffer, "held").rstrip("_"), reads=True)

    def _lanes_in(self, mask: Any) -> Text:
        """A mask tests each lane's number against how many are in use."""
        numbers, limit = mask.owner.operands
        assert mask.owner.name == "arith.cmpi" and constant_of(numbers) is not None
        return self[limit.owner.source.owner.operands[0]]

    def memref_load(self, op: Any) -> None:
        self._load(op, Text(f"read(&{self._place(op)})" if self._is_punned(op) else self._place(op)))

    def vector_load(self, op: Any) -> None:
        self._load(op, Text(f"load<{self.kind(op.results[0]).lanes}>(&{self._place(op)})"))

    def vector_maskedload(self, op: Any) -> None:
        self._load(
            op,
            call(
                f"load_first<{self.kind(op.results[0]).lanes}>", f"&{self._place(op)}", self._lanes_in(op.operands[-2])
            ),
        )

    def vector_gather(self, op: Any) -> None:
        self._load(op, call("gather", *(self[each] for each in op.operands[:3])))

    def memref_store(self, op: Any) -> None:
        place, value = self._place(op), self[op.operands[0]]
        self.add(f"write(&{place}, {value});" if self._is_punned(op) else f"{place} = {value};")

    def vector_store(self, op: Any) -> None:
        self.add(f"store(&{self._place(op)}, {self[op.operands[0]]});")

    def vector_maskedstore(self, op: Any) -> None:
        self.add(f"store_first(&{self._place(op)}, {self[op.operands[-1]]}, {self._lanes_in(op.operands[-2])});")

    def memref_prefetch(self, op: Any) -> None:
        self.add(f"prefetch({self[op.memref]}, {self[op.index]});")

    def cf_assert(self, op: Any) -> None:
        self.add(f"if ({negation(self[op.arg])}) team.fail({self.shared.status(op)});")

    def raja_reducer(self, op: Any) -> None:
        self.texts[op.results[0]] = Text(name := self.names.fresh("failure"))
        type = f"RAJA::{_REDUCERS[decode(op.properties['kind'])]}<Reduction, {self.kind(op.operands[0])}>"
        self.add(f"{type} {name}({self[op.operands[0]]});")

    def raja_reduce(self, op: Any) -> None:
        kind, (reducer, value) = decode(op.operands[0].owner.properties["kind"]), (self[x] for x in op.operands)
        self.add(f"{reducer} += {value};" if kind == "sum" else f"{reducer}.{kind}({value});")

    def raja_get(self, op: Any) -> None:
        self.define(op.results[0], Text(f"{self[op.operands[0]]}.get()"), "worst", reads=True)
