"""The evaluator against Python's own, which has named variables and closures, on well-typed random formulas."""

import random
import re

import numpy as np
import pytest
from torch import nn, randn

import tilewright as tw
from tilewright.ir import ttcore  # noqa: F401 (it defines ttcore.tiles)
from tilewright.ir.parameters.evaluator import Evaluator
from tilewright.ir.parameters.expression import APPLY, LAMBDA, VARIABLE, literal, make, parse

INT, INTS = "int", "ints"
UNARY = INT, INT
#: Few, so that lambdas shadow each other and the parameters. Printing gives its variables names such as x0.
NAMES = "a", "b", "x0", "f"
PARAMETERS = dict.fromkeys(("a", "b", "x0"), INT)
SYMBOLS = {
    "twice": ((UNARY, UNARY), "lambda f: lambda a: f(f(a))"),
    "scaled": (UNARY, "lambda b: b * a"),
    "triangle": (UNARY, "lambda n: 0 if n % 5 == 0 else n % 5 + @triangle(n % 5 - 1)"),
    "offset": (INT, "@scaled(b) + 1"),
}
DEFINED = {name: parse(text) for name, (_, text) in SYMBOLS.items()}
FORMS = [
    *(f"({{}} {operator} {{}})" for operator in ("+", "-", "*", "<", "==")),
    *("min({}, {})", "max({}, {})", "({} // (1 + {} % 3))", "ceildiv({}, 4)", "(-{})", "(not {})", "ttcore.tiles({})"),
    *("({} > 0 and {} > 0)", "({} > 0 or {} > 0)"),
]


class ttcore_operators:
    def tiles(size):
        return (size + 31) // 32


def naive(text, values):
    scope = {"ceildiv": lambda a, b: -(-a // b), "ttcore": ttcore_operators, **values}
    for name, (_, body) in SYMBOLS.items():
        scope[f"symbol_{name}"] = eval(body.replace("@", "symbol_"), scope)
    value = eval(text.replace("@", "symbol_"), scope)
    return tuple(value) if isinstance(value, list) else value


def formula(rng, type, scope, depth):
    """Text of that type. ``scope`` has the type of each name."""

    def part(type, scope=scope):
        return formula(rng, type, scope, depth - 1)

    known = [name for name in scope if scope[name] == type] + [f"@{s}" for s in SYMBOLS if SYMBOLS[s][0] == type]
    roll = rng.random()
    if known and (roll < 0.1 or (depth <= 0 and roll < 0.85)):
        return rng.choice(known)
    if depth > 0 and roll < 0.5:
        argument = rng.choice([INT, INT, INTS, UNARY, (UNARY, INT)])
        return f"{part((argument, type))}({part(argument)})"
    if depth > 0 and roll < 0.58:
        return f"({part(type)} if {part(INT)} else {part(type)})"
    if isinstance(type, tuple):
        name = rng.choice(NAMES)
        return f"(lambda {name}: {part(type[1], scope | {name: type[0]})})"
    if type == INTS:
        return f"[{part(INT)}, {part(INT)}]"
    if depth <= 0:
        return str(rng.randint(0, 9))
    if roll < 0.65:
        return f"{part(INTS)}[{part(INT)} % 2]"
    form = rng.choice(FORMS)
    return form.format(*(part(INT) for _ in range(form.count("{}"))))


@pytest.fixture
def cases(request):
    rng, count = random.Random(0), 1000 if request.config.getoption("--whole") else 100
    texts = (formula(rng, rng.choice([INT, INT, INTS]), PARAMETERS, 4) for _ in range(count))
    return [(text, {name: rng.randint(-9, 40) for name in PARAMETERS}, rng) for text in texts]


def test_it_agrees_with_closures(cases):
    for text, values, _ in cases:
        assert Evaluator(values, DEFINED)(parse(text)) == naive(text, values), text


def test_evaluating_a_part_and_then_the_rest(cases):
    for text, values, rng in cases:
        first = {name: values[name] for name in rng.sample(list(values), rng.randrange(3))}
        left = Evaluator(first, DEFINED).fold(parse(text))
        assert not set(left.names()) & set(first)
        assert Evaluator(values, DEFINED)(left) == naive(text, values), text


def test_a_parameter_may_stand_for_a_formula_of_others(cases):
    """All are substituted at once, and no lambda captures a name in what is put under it."""
    for text, values, rng in (case for case in cases if "@" not in case[0]):
        given = {name: rng.choice(["b + 1", "a * x0", "(lambda a: a - b)(x0)"]) for name in ("a", "b")}
        left = Evaluator({name: parse(each) for name, each in given.items()}).fold(parse(text))
        inner = values | {name: naive(each, values) for name, each in given.items()}
        assert Evaluator(values)(left) == naive(text, inner), text


def test_a_parameter_may_stand_for_a_variable_that_is_bound_outside():
    body = Evaluator({"a": make(VARIABLE, held=0)}).fold(parse("lambda b: (lambda c: a * 100 + b * 10 + c + a)(3)"))
    applied = make(APPLY, make(APPLY, make(LAMBDA, body), literal(1)), literal(2))
    assert Evaluator({})(applied) == 124


def test_printing_and_parsing_give_the_same_formula(cases):
    for text, values, _ in cases:
        for expression in parse(text), Evaluator({"a": values["a"]}, DEFINED).fold(parse(text)):
            assert naive(expression.text, values) == naive(text, values), text
            assert len(expression.text) > 2000 or parse(expression.text) is expression, text


def test_a_symbol_that_calls_itself_last_needs_no_stack():
    symbols = {"count": parse("lambda n, total: total if n == 0 else @count(n - 1, total + n)")}
    assert Evaluator({}, symbols)(parse("@count(1500, 0)")) == sum(range(1501))


def test_what_is_not_used_is_not_evaluated():
    assert Evaluator({"a": 0})(parse("(lambda x: 1)(1 // a) + (2 if a == 0 else 1 // a) + (a and 1 // a)")) == 3


def test_formulas_agree_with_python():
    rng, names = random.Random(0), {"min": min, "max": max, "ceildiv": lambda a, b: -(-a // b)}
    forms = "({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "({} <= {} < 9)", "min({}, {})"
    forms += "ceildiv({}, {})", "({} if a else {})", "(not {} or -{} > 0)"

    def formula(depth):
        return rng.choice(forms).format(formula(depth - 1), formula(depth - 1)) if depth else rng.choice("ab037")

    for text in (formula(3) for _ in range(300)):
        knobs = {"a": rng.randint(-3, 3), "b": rng.randint(1, 99)}
        try:
            expected = eval(text, names | knobs)
        except ZeroDivisionError:
            with pytest.raises(ValueError, match="divides by zero"):
                Evaluator(knobs)(parse(text))
        else:
            assert Evaluator(knobs)(parse(text)) == expected


#: What @f is defined as, and what is then said of @f(2).
FAULTS = [
    ("lambda n: n + [1]", "ill-typed: .* has a list where it needs a number"),
    ("lambda n: n(n)", "ill-typed"),
    ("3", "ill-typed: .* has a number where it needs a function"),
    ("lambda n, m: n", "ill-typed"),
    ("lambda n: 6 // (n - 2)", "divides by zero"),
    ("lambda n: [1, 2][n]", "takes item 2 of a list of 2"),
    ("lambda n: @f(n)", "does not end"),
    ("lambda n: 1 + @f(n + 1)", "does not end"),
    ("lambda n: @g", "uses @g, which no param.define defines"),
]
MODULE = """
"param.define"() <{{name = "f", value = #param.expr<"{}">}}> : () -> ()
func.func @main(%x: tensor<?xf32, #param.expr<"[@f(2)]">>) -> tensor<?xf32, #param.expr<"[@f(2)]">> {{
  return %x : tensor<?xf32, #param.expr<"[@f(2)]">>
}}
"""


@pytest.fixture(scope="module")
def scheduled():
    model, args = nn.Linear(32, 32), (randn(8, 32),)
    text = tw.compile(model, args).ir("schedule")

    def with_definition(body):
        define = f'param.define name = "f", value = "{body}"\n'
        edited, count = re.subn(
            r'(schedule\.unroll .*factor = )"rows"', lambda m: f'{define}{m[1]}"@f(2)"', text, count=1
        )
        assert count
        return tw.compile(model, args, schedule=edited)

    return with_definition


@pytest.mark.parametrize(("body", "reason"), FAULTS)
def test_a_fault_is_reported(body, reason, scheduled):
    with pytest.raises(ValueError, match=reason):
        Evaluator({}, {"f": parse(body)})(parse("@f(2)"))
    with pytest.raises(tw.Error, match=rf":\d+:\d+: error: .*({reason})"):
        scheduled(body)
    with pytest.raises(tw.Error, match=rf":\d+:\d+: error: .*({reason})"):
        tw.compile(MODULE.format(body))


def test_the_same_texts_compile_with_a_sound_definition(scheduled):
    body = "lambda n: 1 if n == 0 else 2 * @f(n - 1)"
    scheduled(body)
    assert tw.compile(MODULE.format(body))(np.ones(4, np.float32)).shape == (4,)
