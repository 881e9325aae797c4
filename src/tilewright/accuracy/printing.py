"""Prints a core as FPCore, as Python on NumPy, or as C."""

import json
import keyword
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from itertools import count
from typing import NamedTuple

from tilewright.accuracy.formula import Formula
from tilewright.accuracy.fpcore import PRECISIONS, SYMBOLS, Core, Problem
from tilewright.accuracy.operators import CONSTANTS, OPERATORS, check, float_of, is_branch
from tilewright.dtypes import F32, F64, DType
from tilewright.egraph.syntax import parse
from tilewright.egraph.terms import NAME, NUMBER, Term, call, evaluate, make, name, names_in, subterms
from tilewright.errors import OptionError

_SPELLINGS = {op: symbol for symbol, op in SYMBOLS.items()} | {"neg": "-"}
_PRECEDENCES = {"add": 2, "sub": 2, "mul": 3, "div": 3} | dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne"), 1)
_ATOM = 9
#: For a core that has a variable of the constant's name.
_UNSHADOWED = {"PI": "(acos -1)", "E": "(exp 1)", "INFINITY": "(/ 1 0)", "NAN": "(/ 0 0)"}
_C_WORDS = """alignas alignof asm auto bool case char const constexpr default do double enum extern false float goto
inline int long main nullptr register restrict short signed sizeof static struct switch true typedef typeof union
unsigned void volatile linux unix"""
_IN_NUMPY = {f"a{each}": f"np.arc{each}" for each in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_IN_NUMPY |= {"pow": "np.power", "fabs": "np.abs", "if": "np.where", "nearbyint": "np.rint"}
_IN_NUMPY |= {each: f"np.logical_{each}" for each in ("and", "or", "not")}
_IN_NUMPY |= {each: f"np.vectorize(math.{each}, otypes=[float])" for each in ("erf", "erfc")}
# Python's own raise at a pole, even in the branch that is not taken.
_IN_NUMPY |= {"tgamma": "special.gamma", "lgamma": "special.gammaln"}
_REMAINDER = "lambda x, y: math.remainder(x, y) if y and math.isfinite(x) else math.nan"
_IN_NUMPY["remainder"] = f"np.vectorize({_REMAINDER}, otypes=[float])"
_RESERVED = {
    *keyword.kwlist,
    *_C_WORDS.split(),
    *OPERATORS,
    *(f"{each}f" for each in OPERATORS),
    "np",
    "math",
    "special",
}


def _shared(root: Term, also: Collection[Term] = ()) -> list[Term]:
    uses = Counter(each for term in subterms([root]) for each in term.args)
    return [term for term in subterms([root]) if term.args and (uses[term] > 1 or term in also)]


def _temporaries(taken: Collection[str]) -> Iterator[str]:
    return (word for number in count(1) if (word := f"t{number}") not in taken)


def _exactly(value: Fraction) -> str:
    """As a decimal, if it has one that is not much longer than its ratio."""
    ratio = str(value)
    try:
        decimal = Context(prec=len(ratio), traps=[Inexact]).divide(Decimal(value.numerator), value.denominator)
    except Inexact:
        return ratio
    short = decimal.normalize(Context(prec=len(ratio)))
    text = f"{short:f}" if -5 < short.adjusted() < 7 else f"{short:e}".replace("+", "")
    return text if len(text) <= len(ratio) + 4 else ratio


def _fpcore_lines(root: Term, variables: Sequence[str]) -> list[str]:
    if is_branch(root):
        test, *sides = (_fpcore_lines(each, variables) for each in root.args)
        lines = [f"(if {' '.join(map(str.strip, test))}", *(f"  {line}" for side in sides for line in side)]
        return [*lines[:-1], f"{lines[-1]})"]

    def text(term: Term, args: Sequence[str]) -> str:
        if not args:
            word = term.value or (_UNSHADOWED.get(term.op) if term.op in variables else None) or term.op
            return _exactly(term.value) if term.op == NUMBER else str(word)
        return f"({' '.join([_SPELLINGS.get(term.op, term.op), *args])})"

    known, bindings = dict[Term, str](), []
    for term, word in zip(_shared(root), _temporaries(variables), strict=False):
        bindings.append(f"[{word} {evaluate(term, text, known)}]")
        known[term] = word
    body = evaluate(root, text, known)
    return [f"(let* ({' '.join(bindings)})", f"  {body})"] if bindings else [body]


def as_fpcore(core: Core, body: Term, remarks: Sequence[str] = (), _taken: object = None) -> str:
    variables = core.formula.variables
    head = " ".join(filter(None, ["(FPCore", core.identifier, f"({' '.join(variables)})"]))
    lines = [*(f"{key} {value}" for key, value in core.properties), *_fpcore_lines(body, variables)]
    return "\n".join([*(f";; {each}" for each in remarks), head, *(f"  {line}" for line in lines)]) + ")\n"


def core_of_expression(expression: str, precondition: str | None, precision: str | None) -> str:
    """From Python to FPCore."""
    try:
        body, condition = parse(expression), call("TRUE")
        check(Formula((), body))
    except ValueError as reason:
        raise OptionError(f"the expression {reason}") from None
    try:
        condition = parse(precondition) if precondition else condition
        check(formula := Formula(tuple(names_in(body, condition)), body, precondition=condition))
    except ValueError as reason:
        raise OptionError(f"--pre {reason}") from None
    pre = " ".join(map(str.strip, _fpcore_lines(formula.precondition, formula.variables)))
    properties = [(":pre", pre)] * (formula.precondition is not call("TRUE"))
    return as_fpcore(Core(formula, properties=properties + [(":precision", precision or "")] * bool(precision)), body)


def _identifier(text: str, taken: set[str]) -> str:
    """It is added to those that are taken."""
    word = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:48] or "formula"
    word = f"f_{word}" if word[0].isdigit() or re.match(r"(M|FP|HUGE|MATH)_", word) else word
    words = (word if number == 1 else f"{word}_{number}" for number in count(1))
    taken.add(word := next(each for each in words if each not in taken and each not in _RESERVED))
    return word


class _Code(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class _Writer:
    """For the languages that write arithmetic between its operands."""

    def __init__(self, core: Core, literal: Callable[[float], str], function: Callable[..., _Code]) -> None:
        self._dtype, self._literal, self._function, taken = core.formula.dtype, literal, function, set[str]()
        self.variables = {each: _identifier(each, taken) for each in core.formula.variables}
        self._temporaries = _temporaries(taken)

    def _code(self, term: Term, args: Sequence[_Code]) -> _Code:
        if term.op == NAME:
            return _Code(self.variables[term.value])
        if not args:
            value = self._dtype.convert(float_of(term.value) if term.op == NUMBER else CONSTANTS[term.op])
            return _Code(self._literal(value), 4 if value < 0 else _ATOM)
        if term.op == "neg":
            return _Code(f"-{args[0].within(_ATOM)}", 4)
        if (level := _PRECEDENCES.get(term.op)) and (term.op != "div" or names_in(term)):
            return _Code(f"{args[0].within(level)} {_SPELLINGS[term.op]} {args[1].within(level + 1)}", level)
        return self._function(term.op, *args)

    def statements(self, root: Term, also: Collection[Term] = ()) -> tuple[Mapping[str, str], str]:
        """Temporaries for what is shared, and then its value."""
        known, bindings = dict[Term, _Code](), {}
        for term in _shared(root, also):
            bindings[word := next(self._temporaries)] = evaluate(term, self._code, known).text
            known[term] = _Code(word)
        return bindings, evaluate(root, self._code, known).text


def _digits(value: float, dtype: DType) -> str:
    return str(dtype.numpy.type(value))


def _heading(core: Core, remarks: Sequence[str], mark: str) -> list[str]:
    return [f"{mark} {each}" for each in (*[json.dumps(core.title)] * bool(core.title), *remarks)]


def as_python(core: Core, body: Term, remarks: Sequence[str], taken: set[str]) -> str:
    dtype = core.formula.dtype

    def literal(value: float) -> str:
        return _digits(value, dtype).replace("inf", "np.inf").replace("nan", "np.nan")

    def function(op: str, *args: _Code) -> _Code:
        texts = [each.text for each in args]
        if op == "round":
            return _Code("np.trunc({0}) + np.trunc(2 * np.fmod({0}, 1))".format(*texts), 2)
        return _Code(f"{_IN_NUMPY.get(op, f'np.{op}'.replace('div', 'divide'))}({', '.join(texts)})")

    writer, kind = _Writer(core, literal, function), f"np.{dtype.numpy.name}"
    bindings, value = writer.statements(
        body, {x for term in subterms([body]) if term.op == "if" for x in term.args[1:]}
    )
    lines = [
        *_heading(core, remarks, "#"),
        f"def {_identifier(core.title, taken)}({', '.join(writer.variables.values())}):",
    ]
    lines += ["    from scipy import special", ""] * any(each.op.endswith("gamma") for each in subterms([body]))
    lines += [f"    {each} = np.asarray({each}, {kind})" for each in writer.variables.values()]
    lines += ['    with np.errstate(all="ignore"):', *(f"        {word} = {text}" for word, text in bindings.items())]
    return "\n".join([*lines, f"        return {kind}({value})", ""])


def as_c(core: Core, body: Term, remarks: Sequence[str], taken: set[str]) -> str:
    dtype = core.formula.dtype
    kind, suffix = ("float", "f") if dtype is F32 else ("double", "")

    def literal(value: float) -> str:
        return _digits(value, dtype) + suffix if math.isfinite(value) else str(value).upper().replace("INF", "INFINITY")

    def function(op: str, *args: _Code) -> _Code:
        forms = {"if": "{} ? {} : {}", "and": "{} && {}", "or": "{} || {}", "not": "!{}", "div": "{} / {}"}
        if op in forms:
            return _Code(forms[op].format(*(each.within(_ATOM if op in ("not", "div") else 1) for each in args)), 0)
        return _Code(f"{op}{suffix}({', '.join(each.text for each in args)})")

    writer = _Writer(core, literal, function)

    def block(term: Term) -> list[str]:
        bindings, value = writer.statements(term.args[0] if is_branch(term) else term)
        lines = [f"const {kind} {word} = {text};" for word, text in bindings.items()]
        if not is_branch(term):
            return [*lines, f"return {value};"]
        return [*lines, f"if ({value}) {{", *(f"    {line}" for line in block(term.args[1])), "}", *block(term.args[2])]

    identifier = _identifier(f"improved {core.title}", taken)  # so that it is no function of C's library
    arguments = ", ".join(f"{kind} {each}" for each in writer.variables.values()) or "void"
    unused = [f"(void){word};" for each, word in writer.variables.items() if name(each) not in subterms([body])]
    lines = [*_heading(core, remarks, "//"), f"{kind} {identifier}({arguments}) {{"]
    return "\n".join([*lines, *(f"    {line}" for line in (*unused, *block(body))), "}", ""])


class Language(NamedTuple):
    prologue: str
    #: Takes a core, its new body, remarks, and the names that earlier functions have taken.
    printer: Callable[[Core, Term, Sequence[str], set[str]], str]
    lacking: tuple[str, ...] = ()
    dtypes: tuple[DType, ...] = F32, F64

    def adapt(self, core: Core | Problem) -> Core | Problem:
        """As the language would compute it, so that the errors that are measured are those of the printed code."""
        if isinstance(core, Problem):
            return core
        if core.formula.dtype not in self.dtypes:
            return Problem(core.offset, "this core must be binary32 or binary64 to be printed as code")

        def spelled(term: Term, args: Sequence[Term]) -> Term:
            return args[0] * args[1] + args[2] if term.op in self.lacking else make(term.op, tuple(args), term.value)

        return core._replace(formula=core.formula._replace(body=evaluate(core.formula.body, spelled)))


LANGUAGES = {
    "fpcore": Language("", as_fpcore, dtypes=tuple(PRECISIONS.values())),
    "python": Language("import math\n\nimport numpy as np\n\n", as_python, lacking=("fma",)),
    "c": Language("#include <math.h>\n", as_c),
}
