"""Writes one function of the vector stage as LLVM text.

A kernel becomes ``void(ptr arguments, i64 first task, i64 end task, ptr scratch, ptr team)``, and an entry function
``void(ptr buffers, ptr team)``. The first argument of each is an array of pointers.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects import func, scf
from xdsl.ir import Block, Operation, SSAValue

from tilewright.dtypes import BOOL, I8, I32, Size
from tilewright.ir.definition import decode
from tilewright.ir.functions import is_routine
from tilewright.ir.parameters.assumptions import in_force
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.types import spec_of
from tilewright.loops.apply_schedule import FLUSH_DENORMALS
from tilewright.loops.arena import aligned
from tilewright.loops.code import STATUS, TASKS, THREADS, Code
from tilewright.targets.cpu.image import symbol
from tilewright.targets.cpu.llvm_values import SPELLINGS, WORD, Instructions, Type, Value, literal, type_of
from tilewright.targets.cpu.team import Team


@dataclass
class LLVMModule:
    #: The symbols of the kernels that are compiled apart from the rest.
    apart: dict[str, str] = field(default_factory=dict)
    #: The message of each check; a failure's status is its position, counted from 1.
    checks: list[str] = field(default_factory=list)
    #: Each `Status` that it may stop with, once for each place.
    statuses: list[int] = field(default_factory=list)
    #: The scratch memory that one thread needs for each function.
    scratch_bytes: dict[str, Size] = field(default_factory=dict)
    #: The tasks of each kernel, and the functions in which a check can fail.
    tasks: dict[str, int] = field(default_factory=dict)
    fallible: set[str] = field(default_factory=set)
    #: Each call of a kernel. A log names it by its position here.
    calls: list[func.CallOp] = field(default_factory=list)

    def symbol(self, name: str) -> str:
        return self.apart.get(name) or symbol(name)


def task_count(loop: scf.ParallelOp) -> Size:
    owners: list[Any] = [bound.owner for bound in loop.upperBound]
    return decode(loop.attributes[TASKS]) if TASKS in loop.attributes else math.prod(decode(x.value) for x in owners)


class Function(Instructions):
    def __init__(self, module: LLVMModule, declarations: dict[str, str]) -> None:
        super().__init__(declarations)
        self._module = module
        self._values: dict[SSAValue, Value] = {}
        self._scratch = 0
        self._is_routine = False

    def body(self, function: func.FuncOp) -> list[str]:
        block = function.body.block
        self._is_routine = is_routine(function)
        if self._is_routine:
            widest = max(len(op.operands) for op in function.walk())
            self.do(f"%passed = alloca [{widest} x ptr]")
        if FLUSH_DENORMALS in function.attributes:
            self.do("%mode = call i64 @tw_flush_denormals()")
        for argument in block.args:
            if argument.first_use:
                self._values[argument] = self.let(None, f"load ptr, {self._slot('%arguments', argument.index)}")
        self._block(block)
        if FLUSH_DENORMALS in function.attributes:
            self.do("call void @tw_set_mode(i64 %mode)")
        self.do("br label %return")
        self._label("return")
        self.do("ret void")
        self._module.scratch_bytes[function.sym_name.data] = self._scratch
        return self.lines

    def _slot(self, array: str, position: int) -> Value:
        return self.let(None, f"getelementptr ptr, ptr {array}, i64 {position}")

    def _label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def _close(self) -> str:
        """Moves on to a new block, whose name a phi can use."""
        self.do(f"br label %{(name := self.fresh('b'))}")
        self._label(name)
        return name

    def _block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        """Writes the block's ops, and gives what its terminator yields."""
        self._values.update(zip(block.args, arguments, strict=False))
        *ops, terminator = block.ops
        self._ops(ops)
        return [self._values[operand] for operand in terminator.operands]

    def _ops(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            operands = [self._values[operand] for operand in op.operands]
            if op.name in _STATEMENTS:
                results = _STATEMENTS[op.name](self, op, *operands) or []
            else:
                results = [SPELLINGS[op.name.partition(".")[2]](self, op, type_of(op.results[0].type), *operands)]
            self._values.update(zip(op.results, results, strict=True))

    def _size(self, size: Size) -> Value:
        if not is_symbolic(size):
            return literal(size, WORD)
        value = Code(block := Block()).constant(size)
        self._ops(block.ops)
        return self._values[value]

    def parameter(self, op: Any) -> list[Value]:
        if op.of.data == THREADS:
            field = self.let(None, f"getelementptr {Type(I8)}, ptr %team, i64 {Team.threads.offset}")
            return [self.let(WORD, f"load {WORD}, {field}")]
        sizes = self.let(None, f"getelementptr {Type(I8)}, ptr %team, i64 {Team.sizes.offset}")
        slot = self._slot(self.let(None, f"load ptr, {sizes}").name, list(in_force().ranges).index(op.of.data))
        return [self.let(WORD, f"load {WORD}, {slot}")]

    def _loop(
        self, first: Value, end: Value, carried: Sequence[Value], body: Callable[..., list[Value]]
    ) -> list[Value]:
        before, head, done = self._close(), self.fresh("loop"), self.fresh("done")
        self.do(f"br {self.binary('icmp slt', first, end)}, label %{head}, label %{done}")
        self._label(head)
        phis, starts = len(self.lines), [first, *carried]
        current = [Value(self.fresh(), value.type) for value in starts]
        following = body(*current)
        latch = self._close()
        following.insert(0, self.binary("add nuw nsw", current[0], 1))
        self.do(f"br {self.binary('icmp slt', following[0], end)}, label %{head}, label %{done}")
        merges = [
            f"phi {a.type} [{a.name}, %{before}], [{b.name}, %{latch}]" for a, b in zip(starts, following, strict=True)
        ]
        self.lines[phis:phis] = [f"  {value.name} = {merge}" for value, merge in zip(current, merges, strict=True)]
        self._label(done)
        return [self.let(value.type, merge) for value, merge in zip(carried, merges[1:], strict=True)]

    def for_(self, op: scf.ForOp, first: Value, end: Value, _step: Value, *carried: Value) -> list[Value]:
        return self._loop(first, end, carried, lambda *current: self._block(op.body.block, current))

    def parallel(self, op: scf.ParallelOp, *_: Value) -> None:
        def task(number: Value) -> list[Value]:
            counters = []
            for count in reversed([self._values[bound] for bound in op.upperBound[1:]]):
                counters.append(self.binary("urem", number, count))
                number = self.binary("udiv", number, count)
            return self._block(op.body.block, [number, *counters[::-1]])

        self._loop(Value("%first", WORD), Value("%end", WORD), [], task)

    def while_(self, op: scf.WhileOp, *starts: Value) -> list[Value]:
        before, head, body, done = self._close(), *(self.fresh(name) for name in ("while", "do", "done"))
        self.do(f"br label %{head}")
        self._label(head)
        phis, current = len(self.lines), [Value(self.fresh(), value.type) for value in starts]
        holds, *passed = self._block(op.before_region.block, current)
        self.do(f"br {holds}, label %{body}, label %{done}")
        self._label(body)
        following, latch = self._block(op.after_region.block, passed), self._close()
        self.do(f"br label %{head}")
        self.lines[phis:phis] = [
            f"  {value.name} = phi {a.type} [{a.name}, %{before}], [{b.name}, %{latch}]"
            for value, a, b in zip(current, starts, following, strict=True)
        ]
        self._label(done)
        return passed

    def if_(self, op: scf.IfOp, condition: Value) -> list[Value]:
        *arms, join = (self.fresh(name) for name in ("then", "else", "join"))
        self.do(f"br {condition}, label %{arms[0]}, label %{arms[1]}")
        yields = []
        for arm, region in zip(arms, op.regions, strict=True):
            self._label(arm)
            values, last = self._block(region.block), self._close()
            yields.append([(value.type, f"[{value.name}, %{last}]") for value in values])
            self.do(f"br label %{join}")
        self._label(join)
        return [self.let(type, f"phi {type} {a}, {b}") for (type, a), (_, b) in zip(*yields, strict=True)]

    def check(self, op: Any, condition: Value) -> None:
        checks, own = self._module.checks, op.attributes.get(STATUS)
        if own is not None:
            self._module.statuses.append(decode(own))
        elif op.msg.data not in checks:
            checks.append(op.msg.data)
        passed, failed = self.fresh("passed"), self.fresh("failed")
        self.do(f"br {condition}, label %{passed}, label %{failed}")
        self._label(failed)
        self.do(f"call void @tw_fail(ptr %team, i64 {checks.index(op.msg.data) + 1 if own is None else decode(own)})")
        self.do(f"br label %{'return' if self._is_routine else passed}")
        self._label(passed)

    def _address(self, buffer: SSAValue, index: Value) -> Value:
        return self.let(None, f"getelementptr {Type(spec_of(buffer).dtype)}, {self._values[buffer]}, {index}")

    def load(self, op: Operation, _buffer: Value, index: Value) -> list[Value]:
        type = type_of(op.results[0].type)
        return [self.let(type, f"load {type}, {self._address(op.operands[0], index)}, align {type.dtype.bytes}")]

    def store(self, op: Operation, value: Value, _buffer: Value, index: Value) -> None:
        assert value.type
        self.do(f"store {value}, {self._address(op.operands[1], index)}, align {value.type.dtype.bytes}")

    def masked_load(self, op: Operation, _buffer: Value, index: Value, mask: Value, filler: Value) -> list[Value]:
        assert filler.type
        name, alignment = f"llvm.masked.load.{filler.type.suffix}.p0", literal(filler.type.dtype.bytes, Type(I32))
        return [self.call(filler.type, name, self._address(op.operands[0], index), alignment, mask, filler)]

    def masked_store(self, op: Operation, _buffer: Value, index: Value, mask: Value, value: Value) -> None:
        assert value.type
        name, alignment = f"llvm.masked.store.{value.type.suffix}.p0", literal(value.type.dtype.bytes, Type(I32))
        self.call(None, name, value, self._address(op.operands[0], index), alignment, mask)

    def gather(
        self, op: Operation, _buffer: Value, base: Value, steps: Value, _mask: Value, result: Value
    ) -> list[Value]:
        """Lane by lane: the gather instruction is slower than this on many x86 cores."""
        assert result.type and steps.type
        start, scalar = self._address(op.operands[0], base), Type(result.type.dtype)
        for lane in range(result.type.lanes):
            step = self.let(Type(steps.type.dtype), f"extractelement {steps}, i64 {lane}")
            address = self.let(None, f"getelementptr {scalar}, {start}, {step}")
            element = self.let(scalar, f"load {scalar}, {address}, align {scalar.dtype.bytes}")
            result = self.let(result.type, f"insertelement {result}, {element}, i64 {lane}")
        return [result]

    def prefetch(self, op: Any, _buffer: Value, index: Value) -> None:
        self.do(
            f"call void @llvm.prefetch.p0({self._address(op.memref, index)}, i32 0, i32 {decode(op.locality)}, i32 1)"
        )

    def alloca(self, op: Operation, *_: Value) -> list[Value]:
        """A tile may be larger than a thread's stack, so it goes in the thread's scratch memory."""
        offset, self._scratch = self._scratch, self._scratch + aligned(spec_of(op.results[0]).bytes)
        return self.view(op, Value("%scratch"), self._size(offset))

    def view(self, op: Operation, buffer: Value, offset: Value) -> list[Value]:
        return [buffer if offset.name == "0" else self.let(None, f"getelementptr {Type(I8)}, {buffer}, {offset}")]

    def copy(self, op: Operation, source: Value, target: Value) -> None:
        count = self._size(spec_of(op.operands[1]).bytes)
        self.do(f"call void @tw_copy(ptr %team, {source}, {target}, {count})")

    def call_function(self, op: func.CallOp, *buffers: Value) -> None:
        for position, buffer in enumerate(buffers):
            self.do(f"store {buffer}, {self._slot('%passed', position)}")
        name = op.callee.string_value()
        if name in self._module.tasks:
            tasks, number = self._size(self._module.tasks[name]), len(self._module.calls)
            self.do(
                f"call void @tw_run(ptr %team, ptr @{self._module.symbol(name)}, ptr %passed, {tasks}, i64 {number})"
            )
            self._module.calls.append(op)
        else:
            self.do(f"call void @{symbol(name)}(ptr %passed, ptr %team)")
        if name in self._module.fallible:  # nothing more may run, or an update in place would use a wrong index
            failed, onward = self.let(Type(BOOL), "call i1 @tw_failed(ptr %team)"), self.fresh("onward")
            self.do(f"br {failed}, label %return, label %{onward}")
            self._label(onward)


_STATEMENTS: dict[str, Callable[..., list[Value] | None]] = {
    "scf.for": Function.for_,
    "scf.parallel": Function.parallel,
    "scf.while": Function.while_,
    "scf.if": Function.if_,
    "arith.select": lambda to, op, *operands: [to.select(*operands)],  # of buffers too
    "cf.assert": Function.check,
    "func.call": Function.call_function,
    "memref.alloca": Function.alloca,
    "memref.copy": Function.copy,
    "memref.get_global": lambda to, op: [Value(f"@{symbol(op.name_.string_value())}")],
    "memref.load": Function.load,
    "memref.prefetch": Function.prefetch,
    "memref.store": Function.store,
    "memref.view": Function.view,
    "vector.gather": Function.gather,
    "param.value": Function.parameter,
    "vector.maskedload": Function.masked_load,
    "vector.maskedstore": Function.masked_store,
    "vector.load": Function.load,
    "vector.store": Function.store,
}
