"""Terms: an operator with its arguments, an exact number, or a name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from threading import Lock
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

NUMBER, NAME = "#number", "#name"
Operand: TypeAlias = "Term | Fraction | int"
_T = TypeVar("_T")


def _binary(op: str, reflected: bool = False) -> Callable[["Term", Operand], "Term"]:
    return (lambda a, b: call(op, b, a)) if reflected else lambda a, b: call(op, a, b)


class Term:
    """Equal terms are one object, so a term is a graph in which what is shared stands once."""

    __slots__ = ("__weakref__", "args", "op", "value")
    op: str
    args: tuple["Term", ...]
    #: A number's `Fraction`, or a name's text.
    value: Any

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)

    def __neg__(self) -> "Term":
        return number(-self.value) if self.op == NUMBER else call("neg", self)

    def __reduce__(self) -> Any:
        return make, (self.op, self.args, self.value)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})" if self.value is None else str(self.value)


_known: WeakValueDictionary[Any, Term] = WeakValueDictionary()
_making = Lock()


def make(op: str, args: tuple[Term, ...] = (), value: Any = None) -> Term:
    with _making:
        if (term := _known.get(key := (op, args, value))) is None:
            term = _known[key] = Term()
            term.op, term.args, term.value = key
    return term


def number(value: Fraction | float) -> Term:
    return make(NUMBER, value=Fraction(value))


def name(text: str) -> Term:
    return make(NAME, value=text)


def call(op: str, *args: Operand) -> Term:
    return make(op, tuple(each if isinstance(each, Term) else number(each) for each in args))


def subterms(roots: Iterable[Term], known: Mapping[Term, Any] = {}) -> list[Term]:
    """Each once, and after its arguments. Those that are ``known`` are left out, with what only they use."""
    found: dict[Term, None] = {}
    pending = list(roots)[::-1]
    while pending:
        term = pending[-1]
        missing = [] if term in known else [each for each in term.args if each not in found and each not in known]
        if missing:
            pending += missing[::-1]
        elif pending.pop() not in known:
            found[term] = None
    return list(found)


def evaluate(root: Term, meaning: Callable[[Term, Sequence[_T]], _T], known: dict[Term, _T] | None = None) -> _T:
    """``meaning`` takes a term and its arguments' values. ``known`` has values to start from, and gains the rest."""
    known = {} if known is None else known
    for term in subterms([root], known):
        known[term] = meaning(term, [known[each] for each in term.args])
    return known[root]


def substitute(root: Term, replacements: Mapping[Term, Term]) -> Term:
    return evaluate(root, lambda term, args: make(term.op, tuple(args), term.value), dict(replacements))


def names_in(*roots: Term) -> list[str]:
    return [term.value for term in subterms(roots) if term.op == NAME]


def conjuncts(condition: Term) -> list[Term]:
    return [part for each in condition.args for part in conjuncts(each)] if condition.op == "and" else [condition]
