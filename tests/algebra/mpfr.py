"""A second judge of FPCore, which shares no code with the product: MPFR for true values, and C's libm for floats."""

import ctypes
import ctypes.util
import math
import operator
import re
from fractions import Fraction
from functools import cache, reduce
from itertools import combinations, pairwise

import gmpy2
import numpy as np
from gmpy2 import mpfr

#: A true value is one that both precisions give. The lower holds the exact sum of any two doubles, and their squares.
PRECISIONS = 4500, 9000
_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
_CONSTANTS = {"PI": gmpy2.const_pi, "E": lambda: gmpy2.exp(1), "INFINITY": gmpy2.inf, "NAN": gmpy2.nan}
_CONSTANTS |= {"LN2": gmpy2.const_log2, "SQRT2": lambda: gmpy2.sqrt(2), "PI_2": lambda: gmpy2.const_pi() / 2}
_IN_MPFR = {"pow": operator.pow, "fabs": abs, "fmax": gmpy2.maxnum, "fmin": gmpy2.minnum, "tgamma": gmpy2.gamma}
_IN_MPFR |= {"copysign": gmpy2.copy_sign, "lgamma": lambda x: gmpy2.lgamma(x)[0], "nearbyint": gmpy2.rint}
_IN_MPFR |= {"round": gmpy2.round_away, "fdim": lambda a, b: max(a - b, mpfr(0))}


def in_mpfr(name):
    return _ARITHMETIC.get(name) or _IN_MPFR.get(name) or getattr(gmpy2, name)


def _lists(text):
    opened = [[]]
    for token in re.findall(r';.*|"(?:[^"\\]|\\.)*"|[][()]|[^][()\s]+', text):
        if token in "([":
            opened.append([])
        elif token in ")]":
            opened[-2].append(opened.pop())
        elif token[0] != ";":
            opened[-1].append(token)
    return opened[0]


@cache
def _in_libm(name, arity, kind):
    function, of = getattr(_LIBM, name + "f" * (kind is np.float32)), np.ctypeslib.as_ctypes_type(kind)
    function.restype, function.argtypes = of, [of] * arity
    return lambda *args: kind(function(*args))


class Core:
    def __init__(self, items, earlier):
        self.identifier, self._earlier = (items.pop(1) if isinstance(items[1], str) else None), earlier
        self.variables = [each if isinstance(each, str) else each[-1] for each in items[1]]
        self.properties, self.body = dict(zip(items[2:-1:2], items[3::2], strict=True)), items[-1]
        self.kind = {"binary32": np.float32, "binary64": np.float64}.get(self.properties.get(":precision", "binary64"))

    def _leaf(self, word, kind):
        if word in ("TRUE", "FALSE"):
            return word == "TRUE"
        value = _CONSTANTS[word]() if word in _CONSTANTS else mpfr(word if "x" in word else Fraction(word))
        return kind(value)

    def _value(self, form, scope, kind):
        if isinstance(form, str):
            return scope[form] if form in scope else self._leaf(form, kind)
        head, *rest = form
        if head in ("let", "let*"):
            inner = dict(scope)
            for name, bound in rest[0]:
                inner[name] = self._value(bound, inner if head == "let*" else scope, kind)
            return self._value(rest[1], inner, kind)
        if head in ("if", "!", "cast"):
            return self._value(rest[1 if head == "if" and self._value(rest[0], scope, kind) else -1], scope, kind)
        args = [self._value(each, scope, kind) for each in rest]
        if head in ("and", "or", "not"):
            return all(args) if head == "and" else any(args) == (head == "or")
        if head in _ORDERS or head == "!=":
            pairs = combinations(args, 2) if head == "!=" else pairwise(args)
            return all(_ORDERS.get(head, operator.ne)(*pair) for pair in pairs)
        if head in _ARITHMETIC:
            return (
                reduce(_ARITHMETIC[head], args)
                if args[1:] or head in "+*"
                else -args[0]
                if head == "-"
                else 1 / args[0]
            )
        if callee := self._earlier.get(head):
            return self._value(callee.body, dict(zip(callee.variables, args, strict=True)), kind)
        return (in_mpfr(head) if kind is mpfr else _in_libm(head, len(args), kind))(*args)

    def _at(self, form, point, kind):
        with np.errstate(all="ignore"):
            return self.kind(self._value(form, {name: kind(float(point[name])) for name in self.variables}, kind))

    def in_floats(self, point):
        return self._at(self.body, point, self.kind)

    def admits(self, point):
        return bool(self._at(self.properties.get(":pre", "TRUE"), point, self.kind))

    def true_value(self, point):
        """NaN where it is not a finite real number, or cannot be told."""
        found = set()
        for bits in PRECISIONS:
            with gmpy2.context(precision=bits, emax=gmpy2.get_emax_max(), emin=gmpy2.get_emin_min()) as context:
                found.add(self._at(self.properties.get(":spec", self.body), point, mpfr))
                if context.overflow or context.invalid or context.divzero:
                    return math.nan
        return found.pop() if len(found) == 1 and np.isfinite([*found]) else math.nan


def cores_in(text):
    earlier = {}
    for items in _lists(text):
        yield (core := Core(items, dict(earlier)))
        earlier[core.identifier] = core


def bits_between(found, true):
    """The logarithm of the count of floats from one to the other."""
    if np.isnan(found):
        return 8.0 * true.itemsize
    a, b = (int(abs(each).view(f"i{true.itemsize}")) * (-1 if each < 0 else 1) for each in (found, true))
    return math.log2(abs(a - b) + 1)


def mean_errors(original, improved, points):
    """In bits, at the points that meet the original's precondition and have a true value; and the count of those."""
    truths = [(each, original.true_value(each)) for each in points if original.admits(each)]
    truths = [(point, true) for point, true in truths if not np.isnan(true)]
    errors = [[bits_between(each.in_floats(x), true) for each in (original, improved)] for x, true in truths]
    return *np.mean(errors or [[math.nan] * 2], 0), len(errors)
