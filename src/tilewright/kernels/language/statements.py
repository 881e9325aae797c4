"""Statements. A loop over a range stays a loop; one over a tuple is unrolled, and a known ``if`` is resolved."""

import ast
import inspect
import operator
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Region

from tilewright.ir import ttkernel
from tilewright.kernels.declarations import Inline
from tilewright.kernels.language.builder import name
from tilewright.kernels.language.expressions import OPERATORS, Expressions
from tilewright.kernels.language.intrinsics import OneThread
from tilewright.kernels.language.scope import Cell, Scope

_OUTSIDE = "move it to the kernel's function"
_LACKING: dict[type, tuple[str, str]] = {
    ast.Break: ("break", "write a while loop, and test a flag in it"),
    ast.Continue: ("continue", "put the rest of the loop under an if"),
    ast.Return: ("return, but as the last statement of a function", "put what follows under an else"),
    **dict.fromkeys((ast.For, ast.While), ("else on a loop", "put its code after the loop")),
    ast.Try: ("try", "test with if, or assert"),
    ast.Raise: ("raise", "write assert"),
    ast.Match: ("match", "write if and elif"),
    ast.FunctionDef: ("def within a thread", f"{_OUTSIDE}, and mark it @inline"),
    ast.Delete: ("del", "leave it out"),
    ast.With: ("with, but on UNPACK, MATH or PACK in a compute thread", "make the calls one by one"),
    ast.AugAssign: ("assignment to an item or an attribute", "use a plain name, or l1_store"),
    **dict.fromkeys((ast.Global, ast.Nonlocal), ("shared variables", "use a semaphore or a mailbox")),
    **dict.fromkeys((ast.Import, ast.ImportFrom), ("import", "move it to the top of the file")),
    ast.ClassDef: ("class", _OUTSIDE),
}


def _assigned_within_blocks(statements: Sequence[ast.stmt]) -> set[str]:
    """The names that loops and branches among them assign, but for the loops' own counters."""
    nodes = [node for each in statements if hasattr(each, "body") for node in ast.walk(each)]
    counters = {each for node in nodes if isinstance(node, ast.For) for each in ast.walk(node.target)}
    stored = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return {node.id for node in stored if node not in counters}


def _reads(node: ast.AST, key: str) -> bool:
    """Whether it uses the name outside the loops that count with it."""
    if isinstance(node, ast.For) and isinstance(node.target, ast.Name) and node.target.id == key:
        return _reads(node.iter, key)
    is_it = isinstance(node, ast.Name) and node.id == key
    return is_it or any(_reads(each, key) for each in ast.iter_child_nodes(node))


class Statements:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._b, self._value = scope, scope.b, Expressions(scope, self._inline)
        # The statements that may run after this one while its names last, by nesting.
        self._later: list[Sequence[ast.stmt]] = []
        self._around: list[ast.stmt] = []

    def function(self, arguments: dict[str, Any]) -> Any:
        """Compiles the body, and gives what it returns."""
        *body, last = self._scope.definition.body
        self._later = [self._scope.definition.body]
        for key, value in arguments.items():
            self._bind(key, value)
        self._later = []
        self._run(body if isinstance(last, ast.Return) else [*body, last])
        return self._value(last.value) if isinstance(last, ast.Return) and last.value else None

    def _inline(self, callee: Inline, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        bound = self._b.python(lambda: inspect.signature(callee.function).bind(*arguments, **keywords))
        bound.apply_defaults()
        with self._b.within(self._b.block):
            scope = Scope(self._b, callee.function, self._scope.kind, self._b.location)
            return Statements(scope).function(bound.arguments)

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for position, statement in enumerate(statements):
            self._later.append(statements[position + 1 :])
            self._around.append(statement)
            with self._scope.at(statement):
                self._statement(statement)
            self._around.pop()
            self._later.pop()

    def _block(self, block: Block, statements: Sequence[ast.stmt], names: dict[str, Any] | None = None) -> Region:
        later, self._later = self._later, [statements]
        with self._scope.within(block):
            for key, value in (names or {}).items():
                self._scope.names[key] = None  # it hides an outer name
                self._bind(key, value)
            self._later = []
            self._run(statements)
            if block.parent is None:
                self._b.add(scf.YieldOp())
        self._later = later
        return block.parent or Region(block)

    def _bind(self, key: str, value: Any) -> None:
        b, names = self._b, self._scope.names
        if isinstance(cell := names.get(key), Cell):
            b.add(ttkernel.Store.make(cell.variable, b.integer(value, f"{key}, which changes at run time,")))
        elif key in names and key not in names.maps[0]:
            raise b.error(f"only an integer can change at run time, and {key} is not one", "use a new name here")
        elif b.is_integer(value) and any(key in _assigned_within_blocks(each) for each in self._later):
            names[key] = Cell(name(b.add(ttkernel.Variable.make(b.integer(value))).results[0], key))
        else:
            names[key] = b.named(value, key)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            if len(items := self._value.items(value)) != len(target.elts):
                raise self._b.error(f"{len(items)} values cannot be given {len(target.elts)} names")
            for each, item in zip(target.elts, items, strict=True):
                self._assign(each, item)
        else:
            raise self._b.lacking(*_LACKING[ast.AugAssign])

    def _statement(self, node: ast.stmt) -> None:
        b, value = self._b, self._value
        match node:
            case ast.Pass():
                pass
            case ast.Expr(expression):
                value(expression)
            case ast.Assign(targets, expression):
                result = value(expression)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, expression):
                if expression:
                    self._assign(target, value(expression))
            case ast.AugAssign(ast.Name() as target, op, expression) if type(op) in OPERATORS:
                self._assign(target, b.operate(OPERATORS[type(op)], value(target), value(expression)))
            case ast.Assert(test, message):
                condition = b.integer(b.python(bool, x) if b.is_known(x := value(test)) else x)
                said = value.text([message or ast.copy_location(ast.Constant(ast.unparse(test)), test)])
                b.add(ttkernel.Assert.make(condition, *said))
            case ast.If(test, body, orelse):
                if b.is_known(x := value(test)):
                    self._run(body if b.python(bool, x) else orelse)
                else:
                    b.add(scf.IfOp(b.truth(x), [], self._block(Block(), body), self._block(Block(), orelse)))
            case ast.While(test, body, []):
                with b.within(before := Block()):
                    b.add(scf.ConditionOp(b.truth(value(test))))
                b.add(scf.WhileOp([], [], Region(before), self._block(Block(), body)))
            case ast.For(ast.Name(key), ast.Call(function, bounds, []), body, []) if value(function) is range:
                self._count(key, [value(each) for each in bounds], body)
            case ast.For(target, items, body, []):
                for item in value.items(value(items)):
                    b.spend()
                    self._assign(target, item)
                    self._run(body)
            case ast.With([ast.withitem(context, None)], body) if (
                isinstance(thread := value(context), OneThread) and self._scope.kind == ttkernel.COMPUTE
            ):
                self._scope.kind = thread.name
                self._block(b.add(ttkernel.Only.make(thread.name)).block, body)
                self._scope.kind = ttkernel.COMPUTE
            case _:
                raise b.lacking(*_LACKING.get(type(node), (type(node).__name__, _OUTSIDE)))

    def _count(self, key: str, bounds: list[Any], body: list[ast.stmt]) -> None:
        b = self._b
        if not 1 <= len(bounds) <= 3:
            raise b.error("range takes one to three arguments")
        loops = (each for each in self._around[:-1] if isinstance(each, ast.For | ast.While))
        if key in self._scope.names and any(_reads(each, key) for each in loops):
            raise b.error(f"an outer loop uses {key}, which this would change", "give this counter another name")
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        block = Block(arg_types=[i32])
        counter = block.args[0]
        if b.is_known(step) and b.python(operator.not_, step):
            raise b.error("a range's step cannot be zero")
        if b.is_known(step) and b.python(operator.lt, step, 0):  # scf counts only upwards
            start, stop, step = (b.operate(operator.sub, 0, each) for each in (start, stop, step))
            with b.within(block):
                counter = b.operate(operator.sub, 0, counter)
        start, stop, step = (b.integer(each, "a range's bound") for each in (start, stop, step))
        b.add(scf.ForOp(start, stop, step, [], self._block(block, body, {key: counter})))
        self._scope.forget(key)
