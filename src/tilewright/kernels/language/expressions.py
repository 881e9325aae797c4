"""Expressions. Each gives a value of the IR, or a Python object if it is known while compiling."""

import ast
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Region, SSAValue

from tilewright.ir import ttkernel
from tilewright.kernels.declarations import CircularBuffer, Inline, Tensor
from tilewright.kernels.language import intrinsics
from tilewright.kernels.language.builder import describe
from tilewright.kernels.language.scope import Cell, Scope

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda x, within: x in within,
    ast.NotIn: lambda x, within: x not in within,
}
_MIN, _MAX = min, max
# These may be called on what is known while compiling, as may the functions of `math`.
_PURE = (abs, bool, divmod, enumerate, float, int, len, max, min, range, reversed, round, sum, tuple, zip)
_COLLECTION = "a collection that is built in a thread", "build it in the kernel's function, and loop over it here"
_LACKING: dict[type, tuple[str, str]] = {
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Dict, ast.Set), _COLLECTION),
    **dict.fromkeys((ast.Yield, ast.YieldFrom, ast.Await), ("a generator", "pass data through a circular buffer")),
    ast.Lambda: ("lambda", "write a function, and mark it @inline"),
    ast.NamedExpr: (":=", "assign on a line of its own"),
    ast.JoinedStr: ("an f-string outside print and assert", "build the string in the kernel's function"),
    ast.Starred: ("* here", "name each item"),
    ast.BinOp: ("@", "write matmul_tiles"),
}


class Expressions:
    def __init__(self, scope: Scope, inline: Callable[[Inline, list[Any], dict[str, Any]], Any]) -> None:
        self._scope, self._b, self._inline = scope, scope.b, inline

    def __call__(self, node: ast.expr) -> Any:
        with self._scope.at(node):
            return self._value(node)

    def _value(self, node: ast.expr) -> Any:
        b = self._b
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                found = self._scope.find(name)
                return b.add(ttkernel.Load.make(found.variable)).results[0] if isinstance(found, Cell) else found
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(node, ast.Tuple) else list)(self._spread(items))
            case ast.Attribute(owner, name):
                return self._attribute(self(owner), name)
            case ast.Subscript(owner, index):
                items, position = self(owner), b.known(self(index), "an index")
                return b.python(lambda: items[position])
            case ast.Slice(lower, upper, step):
                return b.python(slice, *(each and self(each) for each in (lower, upper, step)))
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return b.operate(OPERATORS[type(op)], self(left), self(right))
            case ast.UnaryOp(op, operand):
                return self._unary(op, self(operand))
            case ast.Compare(left, ops, rights):
                return self._compare(self(left), ops, rights)
            case ast.BoolOp(op, [first, *rest]):
                x, others = self(first), partial(self._value, ast.BoolOp(op, rest) if rest[1:] else rest[0])
                return self._choose(x, *((others, lambda: x) if isinstance(op, ast.And) else (lambda: x, others)))
            case ast.IfExp(test, body, orelse):
                return self._choose(self(test), partial(self, body), partial(self, orelse))
            case ast.Call():
                return self._call(node)
        raise b.lacking(*_LACKING.get(type(node), (type(node).__name__, "compute it in the kernel's function")))

    def _spread(self, nodes: list[ast.expr]) -> list[Any]:
        found = []
        for node in nodes:
            found += self.items(self(node.value)) if isinstance(node, ast.Starred) else [self(node)]
        return found

    def items(self, x: Any) -> list[Any]:
        """The items of a sequence whose length is known while compiling."""
        if not isinstance(x, tuple | list | dict | range | Iterator):
            raise self._b.error(f"{describe(x)} has no items", "loop over a range, a tuple or a list")
        return self._b.python(lambda: list(x))  # type: ignore[no-any-return]

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, SSAValue):
            raise self._b.error(f"{describe(owner)} has no attribute {name}")
        found = self._b.python(lambda: getattr(owner, name))
        if isinstance(owner, Tensor | CircularBuffer):
            return self._b.from_python(found, f"{self._b.declare(owner).name_hint or 'its'}_{name}")
        return found

    def _unary(self, op: ast.unaryop, x: Any) -> Any:
        if self._b.is_known(x):
            functions = {ast.Not: operator.not_, ast.USub: operator.neg, ast.UAdd: operator.pos}
            return self._b.python(functions.get(type(op), operator.invert), x)  # type: ignore[arg-type]
        if isinstance(op, ast.Not):
            return self._b.operate(operator.eq, x, 0)
        return x if isinstance(op, ast.UAdd) else self._b.operate(operator.sub, -isinstance(op, ast.Invert), x)

    def _compare(self, left: Any, ops: list[ast.cmpop], rights: list[ast.expr]) -> Any:
        right = self(rights[0])
        if isinstance(ops[0], ast.Is | ast.IsNot) and (left is None or right is None):
            result = OPERATORS[type(ops[0])](left, right)
        else:
            result = self._b.operate(OPERATORS[type(ops[0])], left, right)
        if not ops[1:]:
            return result
        return self._choose(result, partial(self._compare, right, ops[1:], rights[1:]), lambda: False)

    def _choose(self, test: Any, *sides: Callable[[], Any]) -> Any:
        """Only the side that is chosen is evaluated."""
        b = self._b
        if b.is_known(test):
            return sides[not b.python(bool, test)]()
        condition, blocks = b.truth(test), [Block(), Block()]
        for side, block in zip(sides, blocks, strict=True):
            with b.within(block):
                value = b.integer(side(), "what is chosen at run time")
                if any(not op.results or op.name == "ttkernel.mailbox_read" for op in block.ops):
                    raise b.error("a call with an effect cannot be part of a condition", "write an if statement")
                b.add(scf.YieldOp(value))
        return b.add(scf.IfOp(condition, [i32], Region(blocks[0]), Region(blocks[1]))).results[0]

    def text(self, nodes: list[ast.expr]) -> tuple[str, list[SSAValue]]:
        """What print would show for them, with ``{}`` for each value that is not yet known."""
        values: list[SSAValue] = []

        def part(node: ast.expr) -> str:
            if isinstance(node, ast.JoinedStr):
                return "".join(map(part, node.values))
            if isinstance(node, ast.FormattedValue) and (node.format_spec or node.conversion != -1):
                raise self._b.lacking("format specifications", "write plain {value}")
            if self._b.is_known(x := self(node.value if isinstance(node, ast.FormattedValue) else node)):
                return str(self._b.known(x)).replace("{", "{{").replace("}", "}}")
            values.append(self._b.integer(x, "what is printed"))
            return "{}"

        return " ".join(map(part, nodes)), values

    def _call(self, node: ast.Call) -> Any:
        b, function = self._b, self(node.func)
        if function is print and not node.keywords:
            b.add(ttkernel.Print.make(*self.text(node.args)))
            return None
        if any(each.arg is None for each in node.keywords):
            raise b.lacking("**", "name each argument")
        arguments, keywords = self._spread(node.args), {str(each.arg): self(each.value) for each in node.keywords}
        if isinstance(function, intrinsics.Intrinsic):
            return intrinsics.call(b, function, self._scope.kind, arguments, keywords)
        if isinstance(function, Inline):
            return self._inline(function, arguments, keywords)
        if any(function is each for each in (_MIN, _MAX)) and arguments[1:] and not keywords:
            return reduce(partial(b.operate, function), arguments)
        if len(arguments) == 2 and function is divmod:
            return tuple(b.operate(each, *arguments) for each in (operator.floordiv, operator.mod))
        if len(arguments) == 1 and function is abs and not b.is_known(arguments):
            return b.operate(_MAX, arguments[0], b.operate(operator.sub, 0, arguments[0]))
        if any(function is each for each in (enumerate, len, reversed, tuple, zip)):  # they do not look at the items
            plain = [b.known(each) if isinstance(each, SSAValue) else each for each in arguments]
            return b.python(lambda: function(*plain, **keywords))
        if any(function is each for each in (*_PURE, *vars(math).values())):
            return b.python(function, *arguments, **keywords)
        hint = "mark it @inline, or call it in the kernel's function and use the result here"
        raise b.error(f"a thread cannot call {ast.unparse(node.func)}", hint)
