"""Turns a thread into a Python generator, which yields each call and is sent its result.

The generated text holds only numbered names and integers. All that a user wrote stays in the tables beside it.
"""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from xdsl.dialects import arith, scf
from xdsl.ir import Block, Operation, SSAValue

from tilewright.errors import KernelError
from tilewright.ir import ttkernel
from tilewright.ir.definition import decode
from tilewright.ir.metalium_calls import DATA
from tilewright.kernels.sim import noc, signals, tensix  # noqa: F401 (they fill the table of handlers)
from tilewright.kernels.sim.actors import HANDLERS, Handler, handles
from tilewright.kernels.sim.hazards import Hazard
from tilewright.kernels.sim.machine import Processor

_FORMULAS = {"addi": "{} + {}", "subi": "{} - {}", "muli": "{} * {}", "divsi": "{} // {}", "remsi": "{} % {}"}
_FORMULAS |= {"andi": "{} & {}", "ori": "{} | {}", "xori": "{} ^ {}", "shli": "{} << {}", "shrsi": "{} >> {}"}
_FORMULAS |= {"minsi": "min({}, {})", "maxsi": "max({}, {})", "extui": "int({})"}
_DIVISIONS = "divsi", "remsi"
# Where C++ and Python would differ, or the result is undefined.
_DOMAINS = dict.fromkeys(_DIVISIONS, "{} >= 0 and {} > 0") | dict.fromkeys(["shli", "shrsi"], "0 <= {1} < 32")
_MAY_OVERFLOW = ("addi", "subi", "muli", "shli")
_NO_STEP = "a step that is found at run time must be positive"


class Instruction(NamedTuple):
    op: Operation
    #: None for a loop, which only counts against the step limit: its one argument is the number of passes.
    handler: Handler | None


Coroutine = Generator[tuple[Instruction, tuple[Any, ...]], Any, None]


def _undefined(op: Operation, a: int, b: int) -> KernelError:
    name = op.name.removeprefix("arith.")
    why = "needs a number that is not negative, and a positive divisor" if name in _DIVISIONS else "leaves 32 bits"
    return Hazard.ARITHMETIC.at(op, f"{_FORMULAS[name].format(a, b)} {why}")


@handles("print")
def _print(t: Processor, text: str, values: list[int]) -> None:
    t.core.machine.say(f"({t.core.x}, {t.core.y}) {t.role}: {text.format(*values)}")


@handles("assert")
def _assert(t: Processor, condition: int, text: str, values: list[int]) -> None:
    if not condition:
        raise t.fault(Hazard.ASSERTION, f"fails the assertion: {text.format(*values)}")


class _Translator:
    def __init__(self, kind: str, role: str) -> None:
        self._kind, self._role, self._names = kind, role, dict[SSAValue, str]()
        self.known: dict[str, Any] = {"undefined": _undefined}

    def name(self, x: SSAValue) -> str:
        return self._names.setdefault(x, f"v{len(self._names)}")

    def _argument(self, x: Any) -> str:
        if isinstance(x, SSAValue):
            return self.name(x)
        if isinstance(x, list):
            return f"[{', '.join(map(self.name, x))}]"
        self.known[name := f"k{len(self.known)}"] = x
        return name

    def _yield(self, op: Operation, handler: Handler | None, *arguments: str) -> str:
        return f"yield {self._argument(Instruction(op, handler))}, ({''.join(f'{each}, ' for each in arguments)})"

    def _roles(self, op: ttkernel.Op) -> list[str]:
        """The roles whose parts of the call this thread runs. A single thread runs several."""
        if isinstance(op, ttkernel.Print) and self._kind == ttkernel.COMPUTE and not ttkernel.is_guarded(op):
            return [self._role] * (self._role == ttkernel.MATH)
        if self._role != ttkernel.SINGLE:
            return [self._role] * (self._role in op.THREADS or not op.THREADS)
        return [self._role] if not op.THREADS or {*op.THREADS} & {*DATA} else list(op.THREADS)

    def block(self, block: Block) -> Iterator[str]:
        yield "    pass"
        for op in block.ops:
            yield from (f"    {line}" for line in self._statement(op))

    def _statement(self, op: Operation) -> Iterator[str]:
        operands, result = [self.name(x) for x in op.operands], self.name(op.results[0]) if op.results else "_"
        match op:
            case arith.ConstantOp():
                yield f"{result} = {int(decode(op.value))}"
            case arith.CmpiOp():
                yield f"{result} = {f' {ttkernel.COMPARISONS[op.predicate.value.data]} '.join(operands)}"
            case scf.ForOp():
                yield f"if {operands[2]} < 1: raise {self._argument(Hazard.ARITHMETIC.at(op, _NO_STEP))}"
                yield self._yield(op, None, f"len(range({', '.join(operands)}))")
                yield f"for {self.name(op.body.block.args[0])} in range({', '.join(operands)}):"
                yield from self.block(op.body.block)
            case scf.WhileOp():
                yield "while True:"
                yield f"    {self._yield(op, None, '1')}"
                yield from (line for region in op.regions for line in self.block(region.block))
            case scf.ConditionOp():
                yield f"if not {operands[0]}: break"
            case scf.IfOp():
                yield f"if {operands[0]}:"
                yield from self.block(op.true_region.block)
                yield "else:"
                yield from self.block(op.false_region.block)
            case scf.YieldOp():
                yield from (f"{self.name(op.parent_op().results[0])} = {each}" for each in operands)  # type: ignore[union-attr]
            case ttkernel.Op():
                yield from self._call(op, operands, result)
            case _:
                name = op.name.removeprefix("arith.")
                fail = f"raise undefined({self._argument(op)}, {', '.join(operands)})"
                if name in _DOMAINS:
                    yield f"if not ({_DOMAINS[name].format(*operands)}): {fail}"
                yield f"{result} = {_FORMULAS[name].format(*operands)}"
                if name in _MAY_OVERFLOW:
                    yield f"if not -2147483648 <= {result} <= 2147483647: {fail}"

    def _call(self, op: ttkernel.Op, operands: list[str], result: str) -> Iterator[str]:
        if type(op) in (ttkernel.Variable, ttkernel.Load):
            yield f"{result} = {operands[0]}"
        elif type(op) is ttkernel.Store:
            yield " = ".join(operands)
        elif type(op) is ttkernel.Only:
            yield f"if {op['thread'] == self._role}:"
            yield from self.block(op.block)
        else:
            for role in self._roles(op):
                handler = HANDLERS.get((op.word(), role)) or HANDLERS[op.word(), None]
                yield f"{result} = {self._yield(op, handler, *map(self._argument, op.arguments))}"


def translate(thread: ttkernel.Op, role: str, declarations: list[ttkernel.Op]) -> Callable[..., Coroutine]:
    """The function takes what each declaration stands for on one core."""
    translator = _Translator(thread["kind"], role)
    head = f"def run({', '.join(translator.name(each.results[0]) for each in declarations)}):"
    exec("\n".join([head, "    yield from ()", *translator.block(thread.block)]), translator.known)
    return translator.known["run"]  # type: ignore[no-any-return]
