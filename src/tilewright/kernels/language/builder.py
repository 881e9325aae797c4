"""Builds a program's ops, and keeps track of which values are known while compiling."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, TypeVar

from xdsl.dialects import arith
from xdsl.dialects.builtin import UNKNOWN_LOC, IntegerAttr, LocationAttr, i1, i32
from xdsl.ir import Block, Operation, SSAValue

from tilewright.errors import KernelError
from tilewright.ir import ttkernel
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.parameters.evaluator import MOST_BITS, Evaluator
from tilewright.ir.parameters.expression import Expression, literal, make, parameter
from tilewright.ir.parameters.operators import define_operator
from tilewright.kernels.declarations import CircularBuffer, Draft, RuntimeArg, Semaphore, Tensor
from tilewright.kernels.language.source import callers

_O = TypeVar("_O", bound=Operation)
#: Python compiles at most 20 blocks within each other, and the simulator runs Python.
MOST_DEPTH, MOST_OPS = 16, 50_000
#: Each function's operator in a compile-time expression, and its op.
ARITHMETIC: dict[Callable[..., Any], tuple[str, Any]] = {
    operator.add: ("+", arith.AddiOp),
    operator.sub: ("-", arith.SubiOp),
    operator.mul: ("*", arith.MuliOp),
    operator.floordiv: ("//", arith.DivSIOp),
    operator.mod: ("%", arith.RemSIOp),
    operator.and_: (define_operator("ttkernel.bit_and", operator.and_), arith.AndIOp),
    operator.or_: (define_operator("ttkernel.bit_or", operator.or_), arith.OrIOp),
    operator.xor: (define_operator("ttkernel.bit_xor", operator.xor), arith.XOrIOp),
    operator.lshift: (define_operator("ttkernel.shift_left", lambda x, by: x << min(by, MOST_BITS)), arith.ShLIOp),
    operator.rshift: (define_operator("ttkernel.shift_right", operator.rshift), arith.ShRSIOp),
    min: ("min", arith.MinSIOp),
    max: ("max", arith.MaxSIOp),
}
COMPARISONS = {operator.eq: "eq", operator.ne: "ne", operator.lt: "slt", operator.le: "sle"}
COMPARISONS |= {operator.gt: "sgt", operator.ge: "sge"}
_IDENTITIES = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1}
_ON_BITS = (operator.and_, operator.or_, operator.xor, operator.eq, operator.ne)
_KINDS = {Tensor: "a tensor", CircularBuffer: "a circular buffer", float: "a float", str: "a string"}


def name(value: SSAValue, wanted: str) -> SSAValue:
    """A value keeps the first name that it is given."""
    if value.name_hint is None and re.fullmatch(r"[A-Za-z_]\w*", wanted, re.ASCII):
        value.name_hint = re.sub(r"_(\d+)$", r"\1", wanted)  # xDSL would drop such an ending
    return value


def describe(value: Any) -> str:
    if isinstance(value, SSAValue):
        return "an integer" if value.type in (i1, i32) else "a NoC address"
    return "None" if value is None else _KINDS.get(type(value), f"a Python {type(value).__name__}")


class KernelBuilder:
    def __init__(self, program: ttkernel.Op, draft: Draft) -> None:
        self.block = program.block
        self.location: LocationAttr = UNKNOWN_LOC
        self._draft, self._depth, self._count = draft, 0, 0
        #: The ops of the objects that the kernel's function made, and of its compile-time arguments.
        self.declared: dict[Any, ttkernel.Op] = {}
        #: What is known of a value is an expression of the compile-time arguments.
        self._known: dict[SSAValue, Expression] = {}
        self._arguments: dict[str, int] = {}
        self._evaluate = Evaluator({})

    def error(self, message: str, hint: str = "") -> KernelError:
        lines = [message, *[f"  hint: {hint}"] * bool(hint), *callers(self.location)]
        return diagnostic(KernelError, self.location, "\n".join(lines))

    def lacking(self, what: str, hint: str) -> KernelError:
        return self.error(f"the kernel language lacks {what}", hint)

    def spend(self) -> None:
        self._count += 1
        if self._count > MOST_OPS:
            raise self.error(f"the kernel has more than {MOST_OPS:,} ops", "loop over a range, which is not unrolled")

    def add(self, op: _O) -> _O:
        self.spend()
        op.location = self.location
        self.block.add_op(op)
        return op

    @contextmanager
    def within(self, block: Block) -> Iterator[None]:
        if self._depth == MOST_DEPTH:
            raise self.error(f"blocks and calls are nested more than {MOST_DEPTH} deep", "flatten or unnest them")
        outer, self.block, self._depth = self.block, block, self._depth + 1
        yield
        self.block, self._depth = outer, self._depth - 1

    def _declaration(self, x: Any) -> ttkernel.Op:
        draft = self._draft
        if isinstance(x, RuntimeArg):
            return ttkernel.RuntimeArg.make(x._values)
        if isinstance(x, Tensor):
            settings = x.shape, "", x.format, x.layout, x._position is None
            return ttkernel.Tensor.make(*settings, location=x._location)
        if x in draft.semaphores:
            return ttkernel.Semaphore.make(draft.semaphores.index(x), x.initial, location=x._location)
        if x not in draft.buffers:
            raise self.error("this was made for another kernel", "make it in this kernel's function")
        settings = draft.buffers.index(x), x.format, x.pages, x.page_bytes  # type: ignore[assignment]
        return ttkernel.CircularBuffer.make(*settings, location=x._location)

    def declare(self, x: Any, wanted: str = "") -> SSAValue:
        if x not in self.declared:
            self.declared[x] = self._declaration(x)
        return name(self.declared[x].results[0], wanted)

    def from_python(self, x: Any, wanted: str) -> Any:
        """What a thread sees of an object that it reaches by a name. An integer is a compile-time argument."""
        if isinstance(x, Integral) and not isinstance(x, bool) and -(2**31) <= int(x) < 2**31:
            key = wanted, int(x)
            value = self.declared.setdefault(key, ttkernel.CompileTimeArg.make(key[1])).results[0]
            if value not in self._known:
                unique = wanted if wanted not in self._arguments else f"{wanted}_{len(self._arguments)}"
                self._known[value], self._arguments[unique] = parameter(unique), key[1]
                self._evaluate = Evaluator(self._arguments)
            return name(value, wanted)
        return self.named(x, wanted)

    def named(self, x: Any, wanted: str) -> Any:
        if isinstance(x, Semaphore | RuntimeArg):
            return self.declare(x, wanted)
        if isinstance(x, Tensor | CircularBuffer):
            self.declare(x, wanted)
        return name(x, wanted) if isinstance(x, SSAValue) else x

    def is_known(self, x: Any) -> bool:
        if isinstance(x, tuple | list):
            return all(map(self.is_known, x))
        return x in self._known if isinstance(x, SSAValue) else not isinstance(x, Semaphore | RuntimeArg)

    def known(self, x: Any, what: str = "this") -> Any:
        if not self.is_known(x):
            raise self.error(f"{what} must be known when compiling", "compute it in the kernel's function")
        if type(x) in (tuple, list):
            return type(x)(map(self.known, x))
        return self._evaluate(self._known[x]) if isinstance(x, SSAValue) else x

    def is_integer(self, x: Any) -> bool:
        return x.type in (i1, i32) if isinstance(x, SSAValue) else isinstance(x, Integral | Semaphore | RuntimeArg)

    def integer(self, x: Any, what: str = "this", *, as_bits: bool = False) -> SSAValue:
        """``as_bits`` says that its sign will not matter."""
        x = self.named(x, "")
        if isinstance(x, SSAValue) and x.type == i1:
            return self.add(arith.ExtUIOp(x, i32)).result
        if isinstance(x, SSAValue) and x.type == i32:
            return x
        if not isinstance(x, Integral):
            hint = "a thread's own numbers are integers; give floats to the tile calls" * isinstance(x, float)
            raise self.error(f"{what} must be an integer, not {describe(x)}", hint)
        if not -(2**31) <= int(x) < 2**32:
            raise self.error(f"{x} does not fit in 32 bits")
        if int(x) >= 2**31 and not as_bits:
            raise self.error(f"{x} would be negative, since integers are signed", "the largest is 2**31 - 1")
        wrapped = (int(x) + 2**31) % 2**32 - 2**31
        self._known[value := self.add(arith.ConstantOp(IntegerAttr(wrapped, i32))).result] = literal(wrapped)
        return value

    def truth(self, x: Any) -> SSAValue:
        if isinstance(x, SSAValue) and x.type == i1:
            return x
        return self.add(arith.CmpiOp(self.integer(x, "a condition"), self.integer(0), "ne")).result

    def python(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls a Python function while compiling. Its arguments must be known."""
        known = [self.known(each, "each operand of this") for each in arguments]
        named = {key: self.known(each, key) for key, each in keywords.items()}
        try:
            return function(*known, **named)
        except Exception as error:  # the user's expression
            raise self.error(f"{type(error).__name__}: {error}") from None

    def _value(self, formula: Expression) -> int:
        try:
            return int(self._evaluate(formula))
        except ValueError as reason:
            raise self.error(f"this {reason}") from None

    def operate(self, function: Callable[..., Any], a: Any, b: Any) -> Any:
        """Applies a binary operator. On compile-time arguments the result is known, yet stays a formula in the C++."""
        a, b, formula = self.named(a, ""), self.named(b, ""), None
        if self.is_known((a, b)):
            fits = all(type(each) is int and 0 <= each < 2**31 for each in self.known((a, b)))
            if not (fits and function in ARITHMETIC and any(isinstance(each, SSAValue) for each in (a, b))):
                return self.python(function, a, b)
            operands = (self._known[each] if isinstance(each, SSAValue) else literal(each) for each in (a, b))
            if not 0 <= (result := self._value(formula := make(ARITHMETIC[function][0], *operands))) < 2**31:
                return result
        elif function not in ARITHMETIC and function not in COMPARISONS:
            hints = {operator.truediv: "write //", operator.pow: "multiply, or shift"}
            hint = hints.get(function, "compare with == or <, and join the tests with or")
            raise self.error("this operator is only for values that are known when compiling", hint)
        for x, number in ((a, b), (b, a))[: 1 + (function in (operator.add, operator.mul))]:
            if isinstance(x, SSAValue) and x.type == i32 and isinstance(number, int):
                if number == _IDENTITIES.get(function):
                    return x
                if number == 0 and function is operator.mul:
                    return 0
        a, b = (self.integer(each, "an operand", as_bits=function in _ON_BITS) for each in (a, b))
        op = arith.CmpiOp(a, b, COMPARISONS[function]) if function in COMPARISONS else ARITHMETIC[function][1](a, b)
        value: SSAValue = self.add(op).result
        if formula is not None:
            self._known[value] = formula
        return value
