"""Random formulas of up to three operands, in every mix of formats, against NumPy on the dense values."""

import random

import numpy as np
import pytest
from levels import encodings, pack, unpack
from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Block

from tilewright.dtypes import BY_NUMPY_NAME, Spec
from tilewright.graph.sparse.forms import Forms
from tilewright.graph.sparse.outline import outline
from tilewright.ir import sparse
from tilewright.ir.functions import argument_tag, make_function
from tilewright.ir.tensor import Tensor, building, matmul, maximum, where
from tilewright.ir.text import parse_ttir, to_text
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import tensor_type
from tilewright.runtime.weights import ArrayWeight
from tilewright.targets.cpu.host import on_host


def run(formula, operands, result=None, weights=(), room=1 << 12):
    """Each operand is an array, or an encoding with a shape and parts. ``result`` is an encoding, or None for dense."""
    groups = [[x] if isinstance(x, np.ndarray) else x[2] for x in operands]
    arrays, fixed = [x for each in groups for x in each], [n in weights for n, each in enumerate(groups) for _ in each]
    specs = [Spec(x.shape, BY_NUMPY_NAME[x.dtype.name]) for x in arrays]
    block = Block([end := func.ReturnOp()], arg_types=[tensor_type(*each) for each in specs])
    with building(end, UNKNOWN_LOC):
        given = map(Tensor, block.args)
        tensors = [
            next(given) if isinstance(x, np.ndarray) else sparse.assemble(*x[:2], [next(given) for _ in x[2]])
            for x in operands
        ]
        value = formula(*tensors)
        value = sparse.convert(value, result := result(value.shape) if callable(result) else result)
    end.detach()
    tags = [argument_tag(f"x{n}", ArgumentType.PARAMETER if x else ArgumentType.INPUT) for n, x in enumerate(fixed)]
    function = make_function("main", block, [value.value], public=True, tags=tags)
    (encoding,) = outline(function, lambda: room)
    image = on_host(parse_ttir(to_text(ModuleOp([function]), generic=True)), threads=2)
    held = {n: ArrayWeight(f"x{n}", specs[n], x) for n, x in enumerate(arrays) if fixed[n]}
    found = image({n: x for n, x in enumerate(arrays) if not fixed[n]}, held)
    return unpack(found, result if encoding.canonical == encoding else encoding, value.shape) if result else found[0]


def aligned(x, letters, wanted):
    """With a dimension for each wanted letter, of size 1 if it lacks that."""
    order = sorted(range(len(letters)), key=lambda dim: wanted.index(letters[dim]))
    shape = [x.shape[letters.index(each)] if each in letters else 1 for each in wanted]
    return x.transpose(order).reshape(shape) if isinstance(x, np.ndarray) else x.permute(*order).reshape(*shape)


def _on(op, ours):
    return lambda *x: op(*x) if isinstance(x[0], np.ndarray) else ours(*x)


BINARY = [lambda a, b: a * b] * 3 + [lambda a, b: a + b, lambda a, b: a - b, _on(np.maximum, maximum)]
UNARY = [lambda a: a] * 5 + [
    abs,
    lambda a: -a,
    lambda a: a * 2,
    lambda a: a * a,
    _on(lambda a: a * (a > 1), lambda a: where(a > 1, a, 0)),
]


#: With these, small operands go the ways of large ones: many tasks, long rows, sorting by digits, and no workspace.
SMALL_LIMITS = {
    "stored._FEW_CYCLES": 2,
    "stored._MANY_CYCLES": 64,
    "order._FEWEST_ROWS": 0,
    "order._ROWS_PER_ENTRY": 0.02,
    "convert._DIGIT_BITS": 2,
    "convert._BUCKETS_PER_ENTRY": 0,
    "appended._MOST_RANKED": 3,
    "placed._LONG_ROW": 0,
    "placed._BEYOND_CACHE": 0,
    "dense_results._FEWEST_SHARED": 0,
    "operands._MUCH_REUSE": 0,
    "sliced._WINDOW": 16,
}


def case(seed):
    draw, generator = random.Random(seed), np.random.default_rng(seed)
    sizes = {letter: draw.choice([1, 2, 5, 6, 6, 12, 12, 19, 42]) for letter in "ijkl"}
    dtype, count = draw.choice([np.float32, np.float32, np.float64, np.int32]), draw.choice([1, 2, 2, 2, 3, 3])
    words = [
        "".join(
            draw.sample("ijkl"[: draw.choice([2, 3, 3, 4])] + "", 2)
            if draw.random() < 0.7
            else draw.sample("ijkl", draw.choice([1, 3]))
        )
        for _ in range(count)
    ]
    letters = sorted({*"".join(words)})
    dense, operands = [], []
    for number, word in enumerate(words):
        shape = tuple(sizes[letter] for letter in word)
        values = generator.integers(-3, 4, shape) * (
            generator.random(shape) < draw.choice([0, 0.1, 0.1, 0.3, 0.3, 0.9])
        )
        dense.append(values.astype(dtype))
        encoding, is_loose = draw.choice(encodings(shape)), draw.random() < 0.6
        parts = pack(
            dense[-1], encoding, draw if is_loose and draw.random() < 0.6 else None, draw.choice([np.int32, np.int64])
        )
        operands.append(
            dense[-1] if number and draw.random() < 0.3 else (encoding.loose if is_loose else encoding, shape, parts)
        )
    unary, binary = [draw.choice(UNARY) for _ in range(count + 1)], [draw.choice(BINARY) for _ in range(count)]
    kept = draw.sample(letters, min(draw.choice([0, 1, 1, 2, 2, 2, 3, 3]), len(letters)))
    gone, how = tuple(dim for dim, x in enumerate(letters) if x not in kept), draw.choice(["sum"] * 5 + ["max"])

    def formula(*tensors):
        total, *others = (f(aligned(x, word, letters)) for f, x, word in zip(unary, tensors, words, strict=False))
        for combine, other in zip(binary, others, strict=False):
            total = combine(total, other)
        total = unary[-1](total)
        if gone and isinstance(total, Tensor) and not is_sparse(total):
            total = sparse.convert(total, None)
        total = getattr(total, how)(gone) if gone else total
        return aligned(
            np.asarray(total) if isinstance(total, np.generic) else total, [x for x in letters if x in kept], kept
        )

    shape = tuple(sizes[letter] for letter in kept)
    result = draw.choice(encodings(shape)) if kept and draw.random() < 0.6 else None
    result = result.loose if result and draw.random() < 0.3 else result
    return formula, dense, operands, result, [number for number in range(count) if draw.random() < 0.3]


def is_sparse(x):
    return Forms().encoding_of(x) is not None


def check(seed):
    formula, dense, operands, result, weights = case(seed)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SMALL_LIMITS.items() if seed % 2 else ():
            patch.setattr(f"tilewright.loops.sparse.{name}", value)
        np.testing.assert_array_equal(run(formula, operands, result, weights, room=1 << 18), formula(*dense))


@pytest.mark.sample(*map(str, (*range(60), 327, 486, 1066)))
@pytest.mark.parametrize("seed", range(1500))
def test_a_random_formula(seed):
    check(seed)


def _transposed(x):
    return x.T if isinstance(x, np.ndarray) else x.permute(1, 0)


STEPS = [
    lambda x, y: x + _transposed(y),
    lambda x, y: x * _transposed(y),
    lambda x, y: x * x + y,
    lambda x, y: abs(x) - y,
    lambda x, y: x * y.sum(1).reshape(y.shape[0], 1),
    lambda x, y: x * y.max(0),
    _on(np.matmul, matmul),
]


@pytest.mark.sample(*map(str, range(8)))
@pytest.mark.parametrize("seed", range(300))
def test_a_random_chain_that_uses_its_operands_again(seed):
    draw, generator, shape = random.Random(seed), np.random.default_rng(seed), (12, 12)
    dense = [generator.integers(-2, 3, shape) * (generator.random(shape) < 0.25) for _ in range(2)]
    operands = [
        (each.loose, shape, pack(x, each, draw))
        for x, each in zip(dense, draw.sample(encodings(shape), 2), strict=True)
    ]
    steps = [(draw.choice(STEPS), draw.randrange(count)) for count in range(2, 5)]

    def formula(*values):
        for step, other in steps:
            values += (step(values[-1], values[other]),)
        return values[-1]

    result, weights = draw.choice([None, *encodings(shape)]), draw.choice([[], [], [0], [1]])
    np.testing.assert_array_equal(run(formula, operands, result, weights, room=1 << 17), formula(*dense))
