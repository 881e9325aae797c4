"""An expression is a tree of attributes. A bound variable is a de Bruijn index, so no substitution can capture one."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

# The kinds of node that are not operators, and what each holds besides its operands.
NUMBER = "number"  # an integer; a comparison gives 1 or 0
PARAMETER = "parameter"  # a name, which whoever evaluates the expression binds
SYMBOL = "symbol"  # the name of a `param.define` in the module
VARIABLE = "variable"  # how many lambdas lie between it and its own
LAMBDA, APPLY, IF, LIST = "lambda", "apply", "if", "list"  # a lambda takes one argument


class Node(NamedTuple):
    kind: str
    operands: "tuple[Expression, ...]" = ()
    held: Any = None


@irdl_attr_definition
class Expression(Data[Node]):
    """Made by `make`, which keeps one of each, so they hash and compare in constant time."""

    name = "param.expr"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Node:
        from tilewright.ir.parameters.notation import parse

        with parser.in_angle_brackets():
            start, text = parser.pos, parser.parse_str_literal()
            try:
                return parse(text).data
            except ValueError as reason:
                parser.raise_error(f"#{cls.name} {reason}", start)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_string_literal(self.text)

    @property
    def text(self) -> str:
        from tilewright.ir.parameters.notation import spelled

        return spelled(self)

    @property
    def binders(self) -> int:
        """How many lambdas must be around it for all its variables to be bound."""
        if (count := vars(self).get("_binders")) is None:
            kind, operands, held = self.data
            inner = max((each.binders for each in operands), default=0)
            count = vars(self)["_binders"] = held + 1 if kind == VARIABLE else max(inner - (kind == LAMBDA), 0)
        return int(count)

    def walk(self) -> "Iterator[Expression]":
        """Each distinct node."""
        seen, pending = {self}, [self]
        while pending:
            yield (node := pending.pop())
            pending += (fresh := set(node.data.operands) - seen)
            seen |= fresh

    def names(self, kind: str = PARAMETER) -> list[str]:
        return sorted(node.data.held for node in self.walk() if node.data.kind == kind)


def _hash(self: Expression) -> int:
    return vars(self).get("_hash") or vars(self).setdefault("_hash", hash(self.data))  # type: ignore[no-any-return]


Expression.__hash__ = _hash  # type: ignore[method-assign,assignment]
_interned: WeakValueDictionary[Node, Expression] = WeakValueDictionary()


def make(kind: str, *operands: Expression, held: Any = None) -> Expression:
    node = Node(kind, operands, held)
    if (found := _interned.get(node)) is None:
        found = _interned[node] = Expression(node)
    return found


def parameter(name: str) -> Expression:
    return make(PARAMETER, held=name)


def literal(value: "int | tuple[Any, ...] | list[Any] | Expression") -> Expression:
    if isinstance(value, tuple | list):
        return make(LIST, *map(literal, value))
    return value if isinstance(value, Expression) else make(NUMBER, held=int(value))


def value_of(expression: Expression) -> Any:
    """A number, or a tuple of them. None for anything else."""
    kind, operands, held = expression.data
    if kind == LIST and all(each.data.kind == NUMBER for each in operands):
        return tuple(each.data.held for each in operands)
    return held if kind == NUMBER else None
