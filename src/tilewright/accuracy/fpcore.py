"""Reads FPCore, the format of FPBench and Herbie."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce
from itertools import combinations, pairwise
from typing import NamedTuple

from tilewright.accuracy.formula import Formula
from tilewright.accuracy.operators import ARITIES, CONSTANTS, check
from tilewright.dtypes import F16, F32, F64
from tilewright.egraph.syntax import LARGEST_EXPONENT, exact, parse
from tilewright.egraph.terms import Term, call, name, number, substitute
from tilewright.errors import require

PRECISIONS = {"binary64": F64, "binary32": F32, "binary16": F16}
SYMBOLS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
SYMBOLS |= {"==": "eq", "!=": "ne"}
_CONSTANTS = {"LN2": "log(2)", "LN10": "log(10)", "LOG2E": "1 / log(2)", "LOG10E": "1 / log(10)", "PI_2": "pi / 2"}
_CONSTANTS |= {"PI_4": "pi / 4", "M_1_PI": "1 / pi", "M_2_PI": "2 / pi", "M_2_SQRTPI": "2 / sqrt(pi)"}
_CONSTANTS |= {"SQRT2": "sqrt(2)", "SQRT1_2": "sqrt(0.5)"}
_TOKEN = re.compile(r'\s+|;[^\n]*|#\|.*?\|#|(?P<token>[()\[\]]|"(?:[^"\\]|\\.)*"|[^\s()\[\];"]+|")', re.DOTALL)
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,12})?", re.IGNORECASE | re.ASCII)
_RATIO = re.compile(r"[-+]?\d{1,4000}/0*[1-9]\d{0,4000}", re.ASCII)
_HEXADECIMAL = re.compile(r"([-+]?)0x([0-9a-f]*)\.?([0-9a-f]*)(?:p([-+]?\d{1,4}))?", re.IGNORECASE)
_MOST_NESTING = 200


class Datum(NamedTuple):
    """A word, or a list in brackets. It lies between two offsets of the text."""

    word: str
    items: Sequence["Datum"]
    start: int
    end: int


class Problem(NamedTuple):
    offset: int
    reason: str


class Core(NamedTuple):
    formula: Formula
    offset: int = 0
    identifier: str = ""
    #: By keyword, each as it was written.
    properties: Sequence[tuple[str, str]] = ()

    @property
    def title(self) -> str:
        text = dict(self.properties).get(":name", self.identifier)
        return re.sub(r"\\(.)", r"\1", text[1:-1]) if text.startswith('"') else text


class _Refusal(Exception):
    def __init__(self, datum: Datum, reason: str) -> None:
        self.problem = Problem(datum.start, reason)


def _data(text: str) -> Iterator[Datum | Problem]:
    """A bracket that is left open spoils only its own core, since the word FPCore starts another."""
    opened: list[tuple[int, list[Datum]]] = []
    for found in (each for each in _TOKEN.finditer(text) if each["token"]):
        token, datum = found["token"], None
        if token == "FPCore" and len(opened) > 1 and not opened[-1][1]:
            yield Problem(opened[0][0], "this bracket is not closed")
            opened = opened[-1:]
        if token in "([":
            opened.append((found.start(), []))
        elif token not in ")]":
            datum = Datum(token, (), *found.span())
        elif opened:
            datum = Datum("", opened[-1][1], opened.pop()[0], found.end())
        else:
            yield Problem(found.start(), "this bracket closes nothing")
        if datum and opened:
            opened[-1][1].append(datum)
        elif datum:
            yield datum
    yield from (Problem(start, "this bracket is not closed") for start, _ in opened[:1])


def _number(word: str) -> Fraction | None:
    if (found := _HEXADECIMAL.fullmatch(word)) and (digits := found[2] + found[3]):
        return int(found[1] + digits, 16) * Fraction(2) ** (int(found[4] or 0) - 4 * len(found[3]))
    return exact(word) if _DECIMAL.fullmatch(word) else Fraction(word) if _RATIO.fullmatch(word) else None


def _split(items: Sequence[Datum]) -> tuple[list[tuple[str, Datum]], Datum]:
    """Properties, and then one thing."""
    require(len(items) % 2 and all(each.word.startswith(":") for each in items[:-1:2]), "needs properties, then a body")
    return [(key.word, value) for key, value in zip(items[:-1:2], items[1::2], strict=True)], items[-1]


def _operation(word: str, args: Sequence[Term]) -> Term:
    op = SYMBOLS.get(word, word)
    if word in SYMBOLS and op not in ("add", "sub", "mul", "div") and len(args) > 1:
        pairs = combinations(args, 2) if op == "ne" else pairwise(args)
        return reduce(partial(call, "and"), (call(op, *pair) for pair in pairs))
    if op in ("sub", "div") and len(args) == 1:
        return -args[0] if op == "sub" else 1 / args[0]
    if op in ("add", "sub", "mul", "div", "and", "or") and args:
        return reduce(partial(call, op), args)
    if op == "fdim" and len(args) == 2:
        return call("fmax", args[0] - args[1], 0)
    require(op in ARITIES and word not in (*SYMBOLS.values(), "neg"), "is not an operator that is supported")
    require(ARITIES[op] == len(args), f"takes {ARITIES[op]} arguments, not {len(args)}")
    return call(op, *args)


class _Reader:
    def __init__(self, precision: str, earlier: Mapping[str, Formula]) -> None:
        self._precision, self._earlier = precision, earlier

    def plain(self, datum: Datum) -> Datum:
        """Without an annotation, which must change nothing."""
        if not datum.items or datum.items[0].word != "!":
            return datum
        properties, inner = _split(datum.items[1:])
        self.check(properties)
        return self.plain(inner)

    def check(self, properties: Sequence[tuple[str, Datum]]) -> None:
        for key, value in properties:
            if key == ":precision" and value.word != self._precision:
                raise _Refusal(value, "a core must have one precision throughout")
            if key == ":round" and value.word != "nearestEven":
                raise _Refusal(value, "only rounding to nearestEven is supported")

    def _word(self, word: str, scope: Mapping[str, Term]) -> Term:
        if (value := _number(word)) is not None:
            return number(value)
        require(word in scope or word in CONSTANTS or word in _CONSTANTS, "is not a variable, a number or a constant")
        return scope.get(word) or (call(word) if word in CONSTANTS else parse(_CONSTANTS[word]))

    def _form(self, head: str, rest: Sequence[Datum], scope: Mapping[str, Term], read: Callable[..., Term]) -> Term:
        if head in ("let", "let*"):
            are_pairs = len(rest) == 2 and all(len(x.items) == 2 and x.items[0].word for x in rest[0].items)
            require(are_pairs and not rest[0].word, "needs pairs of a name and a value, and then a body")
            inner = dict(scope)
            for key, value in (each.items for each in rest[0].items):
                inner[key.word] = read(value, inner if head == "let*" else scope)
            return read(rest[1], inner)
        require(
            head not in ("while", "while*", "for", "for*", "tensor", "tensor*"), "is a loop, which is not supported"
        )
        args = [read(each, scope) for each in rest]
        if head == "digits":
            are_whole = len(args) == 3 and all(isinstance(x.value, Fraction) and x.value.denominator == 1 for x in args)
            require(are_whole and abs(args[1].value) <= LARGEST_EXPONENT and 1 < args[2].value <= 256, "is malformed")
            return number(args[0].value * args[2].value ** args[1].value)
        if callee := self._earlier.get(head):
            require(len(args) == len(callee.variables), f"takes {len(callee.variables)} arguments, not {len(args)}")
            require(callee.dtype is PRECISIONS[self._precision], "has another precision")
            return substitute(callee.body, dict(zip(map(name, callee.variables), args, strict=True)))
        return args[0] if head == "cast" and len(args) == 1 else _operation(head, args)

    def term(self, datum: Datum, scope: Mapping[str, Term], depth: int = 0) -> Term:
        if depth > _MOST_NESTING:
            raise _Refusal(datum, f"brackets are nested beyond the limit of {_MOST_NESTING}")
        head = "!"
        try:
            datum = self.plain(datum)
            head = datum.word or (datum.items[0].word if datum.items else "")
            require(head, "this list must start with an operator")
            if datum.word:
                return self._word(head, scope)
            return self._form(head, datum.items[1:], scope, partial(self.term, depth=depth + 1))
        except ValueError as reason:
            raise _Refusal(datum, f"{head} {reason}".strip()) from None


def _core(datum: Datum, text: str, earlier: Mapping[str, Formula]) -> Core:
    if not datum.items or datum.items[0].word != "FPCore":
        raise _Refusal(datum, "expected (FPCore (ARGUMENTS) ...)")
    identifier = datum.items[1].word if len(datum.items) > 1 else ""
    rest = datum.items[1 + bool(identifier) :]
    require(rest and not rest[0].word, "needs a list of arguments")
    properties, body = _split(rest[1:])
    given = dict(properties)
    if (precision := given[":precision"].word if ":precision" in given else "binary64") not in PRECISIONS:
        raise _Refusal(given[":precision"], f"the precision must be one of {', '.join(PRECISIONS)}")
    reader = _Reader(precision, earlier)
    reader.check(properties)
    variables = tuple(reader.plain(each).word for each in rest[0].items)
    require(all(each and _number(each) is None for each in variables), "must have only plain names as its arguments")
    require(len(set(variables)) == len(variables), "has two arguments of one name")
    scope = {each: name(each) for each in variables}
    pre, spec = (reader.term(given[key], scope) if key in given else None for key in (":pre", ":spec"))
    formula = Formula(variables, reader.term(body, scope), PRECISIONS[precision], pre or call("TRUE"), spec)
    check(formula)
    return Core(formula, datum.start, identifier, [(key, text[x.start : x.end]) for key, x in properties])


def read_cores(text: str) -> Iterator[Core | Problem]:
    earlier: dict[str, Formula] = {}
    for datum in _data(text):
        if isinstance(datum, Problem):
            yield datum
            continue
        try:
            core = _core(datum, text, earlier)
            earlier[core.identifier] = core.formula
            yield core
        except _Refusal as refusal:
            yield refusal.problem
        except ValueError as reason:
            yield Problem(datum.start, f"this core {reason}")
