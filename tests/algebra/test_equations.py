"""Each rule on tensors. Torch evaluates its left side as written, and its right is built as the compiler builds it."""

import random
from contextlib import suppress
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from oracle import run_emitted
from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Block

from tilewright.dtypes import F64
from tilewright.egraph.rules import rule
from tilewright.egraph.terms import NAME, NUMBER, evaluate, names_in, subterms
from tilewright.graph.algebra.equations import EQUATIONS, WEIGHTS
from tilewright.graph.algebra.operators import OPERATORS, Cut, Norm, Window
from tilewright.graph.algebra.typing import TensorKind, TensorTyping
from tilewright.graph.to_torch.torch_module import torch_module
from tilewright.ir import ttir
from tilewright.ir.functions import MAIN, make_function
from tilewright.ir.parameters.assumptions import Assumptions
from tilewright.ir.tensor import Tensor, building, full
from tilewright.ir.types import tensor_type


def convolve(x, weight, window):
    (top, bottom), (left, right) = window.padding
    x = F.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
    return F.conv2d(x, weight, None, window.stride, 0, window.dilation, window.groups).permute(0, 2, 3, 1)


def along(dim, x, function):
    """A tensor that is broadcast along a dimension stays as it is."""
    return function(x) if x.ndim >= -dim and x.shape[dim] > 1 else x


class OutOfRange(Exception):
    """No op of TTIR has such a cut."""


def part(x, cut):
    if (taken := x.movedim(cut.dim, 0)[cut.first :: cut.step][: cut.length]).shape[0] < cut.length:
        raise OutOfRange
    return taken.movedim(0, cut.dim)


def normalize(x, norm):
    return (F.layer_norm if norm.op is ttir.LayerNorm else F.rms_norm)(x, norm.shape, eps=norm.epsilon)


IN_TORCH = {
    "fabs": abs,
    "cbrt": lambda x: x.sign() * abs(x) ** (1 / 3),
    "transpose": lambda x: torch.atleast_2d(x).mT if x.ndim else x,
    "conv": convolve,
    "normalize": normalize,
    "sum": lambda x, dim: along(dim, x, lambda x: x.sum(dim, True)),
    "mean": lambda x, dim: along(dim, x, lambda x: x.mean(dim, True)),
    "slice": lambda x, cut: along(cut.dim, x, lambda x: part(x, cut)),
    "concat": lambda a, b, dim: torch.cat([a, b], dim),
    "rows_as": lambda x, shape: x.reshape(*shape[:-1], -1),
    "batches_as": lambda x, shape: x.reshape((*shape[:-2], *x.shape[-2:])),
}
MATRICES = [(), (4,), (1, 4), (4, 1), (4, 4), (4, 4), (2, 4), (4, 2), (4, 4, 4), (4, 1, 4), (1, 4, 4), (2, 2, 4, 4)]
IMAGES = [
    (2, 4, 4, 4),
    (2, 4, 4, 4),
    (2, 4, 4, 4),
    (1, 5, 4, 2),
    (2, 1, 1, 4),
    (2, 1, 4, 4),
    (1, 4, 4, 4),
    (2, 4, 4, 1),
]
FILTERS = [
    (4, 4, 1, 1),
    (4, 4, 1, 1),
    (4, 4, 3, 3),
    (4, 2, 3, 3),
    (4, 2, 1, 1),
    (4, 4, 1, 3),
    (2, 4, 3, 3),
    (4, 1, 3, 3),
]
PADDINGS = [((0, 0), (0, 0))] * 3 + [((1, 1), (1, 1))] * 2 + [((0, 0), (1, 1)), ((2, 2), (2, 2)), ((2, 0), (0, 2))]


def window(draws):
    stride, dilation = (draws.choice([(1, 1)] * 4 + [(2, 2)]) for _ in range(2))
    return Window(stride, draws.choice(PADDINGS), dilation, draws.choice([1, 1, 1, 2, 4]))


SETTINGS = {
    **dict.fromkeys(("sum", "mean", "concat"), lambda draws: -draws.randint(1, 4)),
    **dict.fromkeys(("reshape", "rows_as", "batches_as"), lambda draws: draws.choice([*MATRICES, (16, 4), (8, 2)])),
    "slice": lambda draws: Cut(-draws.randint(1, 4), *draws.choice([(0, 1, 1), (1, 1, 3), (0, 2, 1), (1, 2, 2)])),
    "normalize": lambda draws: Norm(draws.choice([ttir.LayerNorm, ttir.RMSNorm]), draws.choice([(4,), (4, 4)]), 1e-5),
    "conv": window,
}


def draw_types(checked, draws):
    terms = subterms([checked.left])
    settings = {term.args[-1].value: SETTINGS[term.op] for term in terms if term.op in SETTINGS}
    filters = {term.args[1].value for term in terms if term.op == "conv"}

    def draw(name):
        if name in settings:
            return settings[name](draws)
        shapes = FILTERS if name in filters else IMAGES if filters and name in "xy" else MATRICES
        return TensorKind(draws.choice(shapes), name in WEIGHTS or draws.random() < 0.3)

    return {name: draw(name) for name in names_in(checked.left)}


def admitted(checked):
    typing, draws, seen = TensorTyping(F64, lambda: Assumptions({})), random.Random(0), set()
    for _ in range(40_000):
        words = tuple(map(typing.word_for, (types := draw_types(checked, draws)).values()))
        if words not in seen and typing.admits(checked, words):
            yield types
        seen.add(words)


def in_torch(side, values):
    def meaning(term, args):
        if term.op in (NAME, NUMBER):
            return values[term.value] if term.op == NAME else torch.tensor(float(term.value), dtype=torch.float64)
        return (IN_TORCH.get(term.op) or getattr(torch, term.op, None) or getattr(F, term.op))(*args)

    return evaluate(side, meaning)


def as_built(side, values):
    tensors = {name: each for name, each in values.items() if isinstance(each, torch.Tensor)}
    block = Block([end := func.ReturnOp()], arg_types=[tensor_type(tuple(x.shape), F64) for x in tensors.values()])
    known = values | dict(zip(tensors, map(Tensor, block.args), strict=True))

    def meaning(term, args):
        if term.op in (NAME, NUMBER):
            return known[term.value] if term.op == NAME else full((), float(term.value), F64)
        return OPERATORS[term.op](*args)

    with building(end, UNKNOWN_LOC):
        result = evaluate(side, meaning)
    block.erase_op(end)
    source = torch_module(ModuleOp([make_function(MAIN, block, [result.value], public=True)]), 1, (), {})
    return torch.as_tensor(run_emitted(source, [each.numpy() for each in tensors.values()])[0])


def check(checked, most):
    count = 0
    for types in islice(admitted(checked), most):
        values = {name: torch.randn(x.shape).double() if isinstance(x, TensorKind) else x for name, x in types.items()}
        with suppress(OutOfRange):
            torch.testing.assert_close(as_built(checked.right, values), in_torch(checked.left, values), equal_nan=True)
            count += 1
    assert count >= 3


@pytest.mark.parametrize("checked", EQUATIONS, ids=lambda each: each.text)
def test_a_rule_holds_for_the_shapes_that_it_admits(checked, request):
    check(checked, 300 if request.config.getoption("--whole") else 12)


@pytest.mark.parametrize(
    "text",
    [
        "conv(x, w, p) + conv(y, w, p) == conv(x + y, w, p)",
        "a @ b == b @ a",
        "(a @ b) * s == a @ (b * s)",
        "sum(a + b, d) == sum(a, d) + sum(b, d)",
    ],
)
def test_a_wrong_rule_is_found(text):
    with pytest.raises(AssertionError, match="not close"):
        check(rule(text), 100)
