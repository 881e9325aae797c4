"""An expression is a tree of attributes. Its text is in Python's notation, as in ``ceildiv(length, 32) * @side``.

A lambda's variable is held as a number (a de Bruijn index) and not as a name, so no substitution can capture one.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import count, pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from tilewright.ir.parameters.operators import OPERATORS
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.python_ast import parse_python

# The kinds of node that are not operators, and what each holds besides its operands.
NUMBER = "number"  # an integer; a comparison gives 1 or 0
PARAMETER = "parameter"  # a name, which whoever evaluates the expression binds
SYMBOL = "symbol"  # the name of a `param.define` in the module
VARIABLE = "variable"  # how many lambdas lie between it and its own
LAMBDA, APPLY, IF, LIST = "lambda", "apply", "if", "list"  # a lambda takes one argument

LONGEST = 2000  # characters
_SYMBOLS = "__symbols__"  # Python has no @name, so that is read as an attribute of this
_ARITHMETIC = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "//": ast.FloorDiv, "%": ast.Mod}
_COMPARISONS = {"<": ast.Lt, "<=": ast.LtE, ">": ast.Gt, ">=": ast.GtE, "==": ast.Eq, "!=": ast.NotEq}
_UNARY = {"neg": ast.USub, "not": ast.Not}
_LOGICAL = {"and": ast.And, "or": ast.Or}
_NAMES: dict[type, str] = {kind: name for name, kind in (_ARITHMETIC | _COMPARISONS | _UNARY | _LOGICAL).items()}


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
        return unparse(self)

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
_interning = ForkSafeLock()  # a weak dictionary's setdefault is not atomic


def make(kind: str, *operands: Expression, held: Any = None) -> Expression:
    node = Node(kind, operands, held)
    if (found := _interned.get(node)) is None:
        with _interning:
            found = _interned.setdefault(node, Expression(node))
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


def _chain(kind: str, parts: list[Expression]) -> Expression:
    return reduce(lambda left, right: make(kind, left, right), parts)


def _from_ast(node: ast.expr, bound: tuple[str, ...]) -> Expression:
    """``bound`` has the lambdas' variables, innermost first."""

    def each(*nodes: ast.expr) -> list[Expression]:
        return [_from_ast(inner, bound) for inner in nodes]

    match node:
        case ast.Constant(value=int() as value):
            return literal(value)
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() as value)):
            return literal(-value)
        case ast.Name(id=name):
            return make(VARIABLE, held=bound.index(name)) if name in bound else parameter(name)
        case ast.Attribute(ast.Name(id=owner), name) if owner == _SYMBOLS:
            return make(SYMBOL, held=name)
        case ast.BinOp(left, op, right) if type(op) in _NAMES:
            return make(_NAMES[type(op)], *each(left, right))
        case ast.UnaryOp(op, operand) if type(op) in _NAMES:
            return make(_NAMES[type(op)], *each(operand))
        case ast.BoolOp(op, values):
            return _chain(_NAMES[type(op)], each(*values))
        case ast.Compare(left, ops, others) if all(type(op) in _NAMES for op in ops):
            pairs = zip(ops, pairwise(each(left, *others)), strict=True)
            return _chain("and", [make(_NAMES[type(op)], *pair) for op, pair in pairs])
        case ast.IfExp(test, chosen, otherwise):
            return make(IF, *each(test, chosen, otherwise))
        case ast.Tuple(items) | ast.List(items):
            return make(LIST, *each(*items))
        case ast.Subscript(items, index):
            return make("item", *each(items, index))
        case ast.Lambda(ast.arguments([], [_, *_] as variables, None, [], [], None, []), body):
            inner = _from_ast(body, (*(variable.arg for variable in reversed(variables)), *bound))
            return reduce(lambda inside, _: make(LAMBDA, inside), variables, inner)
        case ast.Call(callee, [_, *_] as arguments, []):
            if (name := ast.unparse(callee)) in OPERATORS and name not in bound:
                return make(name, *each(*arguments))
            return _chain(APPLY, each(callee, *arguments))
    raise ValueError(f"has {_ast_text(node)!r} in a formula, which is not arithmetic on whole numbers")


@lru_cache(maxsize=4096)
def parse(text: str, *, is_ours: bool = False) -> Expression:
    if len(text) > LONGEST and not is_ours:
        raise ValueError(f"has a formula of more than {LONGEST:,} characters")
    try:
        root = parse_python(re.sub(r"@(?=\w)", f" {_SYMBOLS}.", text).strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise ValueError(f"cannot read the formula {text!r}") from None
    try:
        return _from_ast(root, ())
    except RecursionError:
        raise ValueError("has a formula that is nested too deeply") from None


def _to_ast(expression: Expression, bound: tuple[str, ...], taken: set[str]) -> ast.expr:
    kind, operands, held = expression.data
    if kind == LAMBDA:
        name = next(name for number in count() if (name := f"x{number}") not in taken and name not in bound)
        body = _to_ast(operands[0], (name, *bound), taken)
        return ast.Lambda(ast.arguments([], [ast.arg(name)], None, [], [], None, []), body)
    parts: list[Any] = [_to_ast(each, bound, taken) for each in operands]
    if kind == NUMBER:
        return ast.Constant(held) if held >= 0 else ast.UnaryOp(ast.USub(), ast.Constant(-held))
    if kind in (PARAMETER, SYMBOL):
        return ast.Name(held if kind == PARAMETER else f"@{held}")
    if kind == VARIABLE:
        return ast.Name(bound[held] if held < len(bound) else "_")
    if kind in _ARITHMETIC:
        return ast.BinOp(parts[0], _ARITHMETIC[kind](), parts[1])
    if kind in _COMPARISONS:
        return ast.Compare(parts[0], [_COMPARISONS[kind]()], parts[1:])
    if kind in _UNARY:
        return ast.UnaryOp(_UNARY[kind](), parts[0])
    if kind in _LOGICAL:
        return ast.BoolOp(_LOGICAL[kind](), parts)
    if kind == APPLY:
        return ast.Call(parts[0], parts[1:], [])
    if kind == "item" and len(parts) == 2:
        return ast.Subscript(*parts)
    return ast.IfExp(*parts) if kind == IF else ast.List(parts) if kind == LIST else ast.Call(ast.Name(kind), parts, [])


def _ast_text(node: ast.expr) -> str:
    return ast.unparse(node).replace(f"{_SYMBOLS}.", "@")


@lru_cache(maxsize=4096)
def unparse(expression: Expression) -> str:
    """The expression as text. Its lambdas' variables get names that no parameter has."""
    return _ast_text(_to_ast(expression, (), set(expression.names())))
