"""Terms as Python expressions: rules and formulas are written so, and shown so."""

import ast
from decimal import Decimal
from fractions import Fraction
from functools import partial, reduce
from itertools import pairwise

from tilewright.egraph.terms import NAME, NUMBER, Term, call, name, number

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_LOGIC = {ast.And: "and", ast.Or: "or"}
_OPERATORS: dict[type[ast.AST], str] = {**_ARITHMETIC, **_COMPARISONS, **_LOGIC}  # type: ignore[dict-item]
_SYNTAX = {op: kind for kind, op in _OPERATORS.items()}
_MODULES = ("math", "np", "numpy", "torch")
_CONSTANTS = {"pi": "PI", "e": "E", "inf": "INFINITY", "nan": "NAN"}
_SYNONYMS = {"abs": "fabs", "max": "fmax", "min": "fmin", "power": "pow", "gamma": "tgamma", "where": "if"}
_SYNONYMS |= {f"arc{each}": f"a{each}" for each in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
#: The ops of MLIR whose names differ from their operators', without the dialect.
OPERATOR_NAMES = {"subtract": "sub", "multiply": "mul", "abs": "fabs", "maximum": "fmax", "minimum": "fmin"}
LARGEST_EXPONENT = 9999


def exact(decimal: str) -> Fraction:
    """The number as it is written, which need not be a float."""
    if abs((value := Decimal(decimal)).adjusted()) > LARGEST_EXPONENT:
        raise ValueError(f"has a number beyond the limit of 1e±{LARGEST_EXPONENT}")
    return Fraction(value)


def _term(node: ast.expr, text: str) -> Term:
    read = partial(_term, text=text)
    match node:
        case ast.Constant(bool(value)):
            return call("TRUE" if value else "FALSE")
        case ast.Constant(int(value)):
            return number(value)
        case ast.Constant(float()):
            return number(exact(str(ast.get_source_segment(text, node))))
        case ast.Name(word):
            return call("PI") if word == "pi" else name(word)
        case ast.Attribute(ast.Name(module), word) if module in _MODULES and word in _CONSTANTS:
            return call(_CONSTANTS[word])
        case ast.UnaryOp(ast.USub() | ast.UAdd() | ast.Not() as op, operand):
            x = read(operand)
            return -x if isinstance(op, ast.USub) else call("not", x) if isinstance(op, ast.Not) else x
        case ast.BinOp(ast.Constant(int(a)) | ast.UnaryOp(ast.USub(), ast.Constant(int(a))), ast.Div(), right) if (
            isinstance(right, ast.Constant) and type(right.value) is int and right.value
        ):
            return number(Fraction(a if isinstance(node.left, ast.Constant) else -a, right.value))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return call(_OPERATORS[type(op)], read(left), read(right))
        case ast.BoolOp(op, values):
            return reduce(partial(call, _OPERATORS[type(op)]), map(read, values))
        case ast.Compare(left, ops, others) if all(type(op) in _OPERATORS for op in ops):
            pairs = zip(ops, pairwise(map(read, [left, *others])), strict=True)
            return reduce(partial(call, "and"), (call(_OPERATORS[type(op)], *pair) for op, pair in pairs))
        case ast.IfExp(test, body, otherwise):
            return call("if", read(test), read(body), read(otherwise))
        case ast.Call(ast.Name(word), args, []):
            return call(_SYNONYMS.get(word, word), *map(read, args))
        case ast.Call(ast.Attribute(ast.Name(module), word), args, []) if module in _MODULES:
            return call(_SYNONYMS.get(word, word), *map(read, args))
    hint = "; a power is written **" * isinstance(getattr(node, "op", None), ast.BitXor)
    raise ValueError(f"has `{ast.unparse(node)}`, which is not arithmetic{hint}")


def parse(text: str) -> Term:
    """Nothing is run. A `ValueError` has a reason that follows a name for the text."""
    try:
        return _term(ast.parse(text := text.strip(), mode="eval").body, text)
    except SyntaxError as error:
        raise ValueError(f"is not a Python expression: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise ValueError("is nested too deeply") from None


def _literal(value: Fraction) -> ast.expr:
    if value < 0:
        return ast.UnaryOp(ast.USub(), _literal(-value))
    if value.denominator == 1 and value < 10**6:
        return ast.Constant(int(value))
    is_ratio = not 1e-320 < value < 1e308 or (value.denominator < 10**9 and Fraction(str(float(value))) != value)
    if is_ratio and value.denominator & (value.denominator - 1):
        return ast.BinOp(ast.Constant(value.numerator), ast.Div(), ast.Constant(value.denominator))
    return ast.Constant(float(value) if value < 1e308 else int(value))


def _expression(term: Term) -> ast.expr:
    kind, args = _SYNTAX.get(term.op), list(map(_expression, term.args))
    if term.op in (NUMBER, NAME):
        return _literal(term.value) if term.op == NUMBER else ast.Name(term.value)
    if kind and issubclass(kind, ast.operator):
        return ast.BinOp(args[0], kind(), args[1])
    if kind and issubclass(kind, ast.cmpop):
        return ast.Compare(args[0], [kind()], [args[1]])
    if kind and issubclass(kind, ast.boolop):
        return ast.BoolOp(kind(), list(args))
    if term.op in ("neg", "not"):
        return ast.UnaryOp(ast.USub() if term.op == "neg" else ast.Not(), args[0])
    if term.op == "if":
        return ast.IfExp(*args)
    if not args:
        words = {op: f"math.{word}" for word, op in _CONSTANTS.items()} | {"PI": "pi"}
        return ast.Name(words.get(term.op, term.op.title()))
    return ast.Call(ast.Name("abs" if term.op == "fabs" else term.op), list(args), [])


def spell(term: Term) -> str:
    """For a message. What is shared is written out at each use."""
    return ast.unparse(_expression(term))
