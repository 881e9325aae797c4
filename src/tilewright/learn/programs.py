"""A seeded generator of small programs, by family. Some families are kept out of training, to judge a policy by."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Block

from tilewright.dtypes import F32
from tilewright.ir import ttir
from tilewright.ir.functions import MAIN, argument_tag, make_function
from tilewright.ir.tensor import Tensor, apply, building, matmul, maximum
from tilewright.ir.text import to_text
from tilewright.ir.ttcore import ArgumentType
from tilewright.ir.types import tensor_type
from tilewright.learn.stencils import Offset, box, star, stencil

#: The multiplications of a product, and the elements of any other program. Each then takes 10 µs to 1 ms.
_PRODUCTS, _ELEMENTS = (1e6, 6e7), (4e4, 1.5e6)
_MOST_ELEMENTS = 3e6
_ACTIVATIONS = ttir.Relu, ttir.Gelu, ttir.Tanh, ttir.Silu, ttir.Sigmoid


class Generated(NamedTuple):
    name: str
    text: str


class _Draft:
    def __init__(self, random: np.random.Generator, is_round: bool) -> None:
        self._random, self._is_round = random, is_round
        self.block, self.tags, self.drawn = Block([func.ReturnOp()]), list[Any](), list[int]()

    def pick(self, *choices: Any) -> Any:
        return choices[self._random.integers(len(choices))]

    def sizes(self, count: int, total: tuple[float, float], each: float = 1) -> list[int]:
        """Whose product, times ``each``, is about in that range. Some are much larger than the others."""
        logs = self._random.dirichlet([3] * count) * self._random.uniform(
            *np.log2(np.maximum(np.divide(total, each), 8))
        )
        found = [max(round(2**x), 1) for x in logs]
        if self._is_round:
            found = [self.pick(2 ** round(x), 3 * 2 ** max(round(x - math.log2(3)), 0)) for x in logs]
        self.drawn += found
        return found

    def tensor(self, *shape: int, is_weight: bool = False) -> Tensor:
        self.tags.append(
            argument_tag(f"x{len(self.tags)}", ArgumentType.PARAMETER if is_weight else ArgumentType.INPUT)
        )
        return Tensor(self.block.insert_arg(tensor_type(shape, F32), len(self.block.args)))

    def weight(self, *shape: int) -> Tensor:
        return self.tensor(*shape, is_weight=True)

    def finish(self, x: Tensor) -> Tensor:
        """Perhaps with a bias, an activation or a residual."""
        x = x + self.weight(x.shape[-1]) if self.pick(True, False) else x
        x = apply(self.pick(*_ACTIVATIONS), x) if self.pick(True, False) else x
        return x + self.tensor(*x.shape) if self.pick(True, False, False) else x

    def taps(self, offsets: Sequence[Offset]) -> dict[Offset, float]:
        return {each: self._random.uniform(0.5, 1) / len(offsets) for each in offsets}


Family = Callable[[_Draft], Tensor | str]
TRAINING, HELD_OUT = dict[str, Family](), dict[str, Family]()


def _in(table: dict[str, Family]) -> Callable[[Family], Family]:
    return lambda family: table.setdefault(family.__name__, family)


def _image(d: _Draft, pixels: int, channels: int, least: int) -> Tensor:
    height = max(round(math.sqrt(pixels)), least)
    return d.tensor(1, height, max(pixels // height, least), channels)


def _convolve(x: Tensor, weight: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
    padding, groups = weight.shape[-1] // 2 * dilation, x.shape[-1] // weight.shape[1]
    return apply(ttir.Conv2d, x, weight, None, stride=stride, padding=padding, dilation=dilation, groups=groups)


def _pool(op: Any, x: Tensor, size: int, stride: int) -> Tensor:
    return apply(op, x, kernel=size, stride=stride, dilation=1, padding=(size - 1) // 2, ceil_mode=False)


@_in(TRAINING)
def linear(d: _Draft) -> Tensor:
    rows, terms, columns = d.sizes(3, _PRODUCTS)
    return d.finish(matmul(d.tensor(rows, terms), d.weight(terms, columns)))


@_in(TRAINING)
def few_rows(d: _Draft) -> Tensor:
    terms, columns = d.sizes(2, _ELEMENTS)
    return d.finish(matmul(d.tensor(d.pick(1, 1, 2, 3, 5, 8), terms), d.pick(d.weight, d.tensor)(terms, columns)))


@_in(TRAINING)
def product(d: _Draft) -> Tensor:
    rows, terms, columns = d.sizes(3, _PRODUCTS)
    right = d.tensor(terms, columns) if d.pick(True, False) else d.tensor(columns, terms).transpose()
    return matmul(d.tensor(rows, terms), right)


@_in(TRAINING)
def batched_product(d: _Draft) -> Tensor:
    batch, rows, terms, columns = d.sizes(4, _PRODUCTS, 2)
    scores = matmul(d.tensor(batch, rows, terms), d.tensor(batch, terms, columns))
    return apply(ttir.Softmax, scores, dimension=2, numericStable=True) if d.pick(True, False, False) else scores


@_in(TRAINING)
def convolution(d: _Draft) -> Tensor:
    pixels, inputs, outputs = d.sizes(3, _PRODUCTS, (size := d.pick(1, 3, 3, 3, 5)) ** 2)
    return d.finish(_convolve(_image(d, 4 * pixels, inputs, 4), d.weight(-(-outputs // 4), inputs, size, size)))


@_in(TRAINING)
def depthwise(d: _Draft) -> Tensor:
    (pixels, channels), size = d.sizes(2, _ELEMENTS, 4), d.pick(3, 3, 5, 7)
    return d.finish(_convolve(_image(d, pixels, channels, 4), d.weight(channels, 1, size, size), d.pick(1, 1, 2)))


@_in(TRAINING)
def elementwise(d: _Draft) -> Tensor:
    x = d.tensor(*(shape := d.sizes(d.pick(1, 2, 3), _ELEMENTS)))
    for _ in range(d.pick(1, 2, 3)):
        other = d.tensor(*(d.pick(size, 1) for size in shape))
        x = d.pick(Tensor.__add__, Tensor.__mul__, maximum)(x, other)
    return d.finish(x)


@_in(TRAINING)
def reduction(d: _Draft) -> Tensor:
    x = d.tensor(*d.sizes(rank := d.pick(2, 2, 3), _ELEMENTS))
    return (abs(x) if d.pick(True, False) else x).reduce(d.pick(ttir.Sum, ttir.Max), d.pick(*range(rank)))


@_in(TRAINING)
def softmax(d: _Draft) -> Tensor:
    return apply(ttir.Softmax, d.tensor(*d.sizes(2, _ELEMENTS)), dimension=d.pick(1, 1, 0), numericStable=True)


@_in(TRAINING)
def layer_norm(d: _Draft) -> Tensor:
    rows, columns = d.sizes(2, _ELEMENTS)
    operands = d.tensor(rows, columns), d.weight(columns), d.weight(columns)
    return apply(ttir.LayerNorm, *operands, normalized_shape=(columns,), epsilon=1e-5)


@_in(TRAINING)
def transposition(d: _Draft) -> Tensor:
    order = d.pick((1, 0), (0, 2, 1), (1, 0, 2), (2, 0, 1))
    return d.tensor(*d.sizes(len(order), _ELEMENTS)).permute(*order) * 0.5


@_in(TRAINING)
def max_pool(d: _Draft) -> Tensor:
    pixels, channels = d.sizes(2, _ELEMENTS)
    return _pool(ttir.MaxPool2d, _image(d, pixels, channels, 4), d.pick(2, 3), d.pick(1, 2))


@_in(TRAINING)
def plane_stencil(d: _Draft) -> str:
    return stencil(d.sizes(2, _ELEMENTS), d.taps(d.pick(star(2, 1), star(2, 2), box(2, 1))))


@_in(HELD_OUT)
def attention(d: _Draft) -> Tensor:
    heads, length, width = d.sizes(3, (1e4, 2e5))
    q, k, v = (d.tensor(1, heads, min(length, 512), width) for _ in range(3))
    return apply(ttir.Attention, q, k, v, is_causal=False)


@_in(HELD_OUT)
def gated_layer(d: _Draft) -> Tensor:
    rows, terms, columns = d.sizes(3, _PRODUCTS, 2)
    x = d.tensor(rows, terms)
    return apply(ttir.Silu, matmul(x, d.weight(terms, columns))) * matmul(x, d.weight(terms, columns))


@_in(HELD_OUT)
def weight_gradient(d: _Draft) -> Tensor:
    rows, terms, columns = d.sizes(3, _PRODUCTS)
    return matmul(d.tensor(terms, rows).transpose(), d.tensor(terms, columns))


@_in(HELD_OUT)
def strided_convolution(d: _Draft) -> Tensor:
    (pixels, inputs, outputs), (stride, dilation) = d.sizes(3, _PRODUCTS, 9), d.pick((2, 1), (1, 2))
    return _convolve(_image(d, pixels * stride**2, inputs, 6), d.weight(outputs, inputs, 3, 3), stride, dilation)


@_in(HELD_OUT)
def distances(d: _Draft) -> Tensor:
    rows, terms, columns = d.sizes(3, _PRODUCTS, 8)
    return abs(d.tensor(rows, 1, terms) - d.tensor(1, columns, terms)).sum(2)


@_in(HELD_OUT)
def rms_norm(d: _Draft) -> Tensor:
    rows, columns = d.sizes(2, _ELEMENTS)
    x = d.tensor(rows, columns) + d.tensor(rows, columns)
    return apply(ttir.RMSNorm, x, d.weight(columns), normalized_shape=(columns,), epsilon=1e-5)


@_in(HELD_OUT)
def variance(d: _Draft) -> Tensor:
    x, dim = d.tensor(*d.sizes(3, _ELEMENTS)), d.pick(0, 1, 2)
    centred = x - x.mean(dim, keep=True)
    return (centred * centred).mean(dim)


@_in(HELD_OUT)
def log_sum_exp(d: _Draft) -> Tensor:
    x = d.tensor(*d.sizes(2, _ELEMENTS))
    return apply(ttir.Log, apply(ttir.Exp, x - x.max(1, keep=True)).sum(1)) + x.max(1)


@_in(HELD_OUT)
def average_pool(d: _Draft) -> Tensor:
    pixels, channels = d.sizes(2, _ELEMENTS, 2)
    return _pool(ttir.AvgPool2d, _image(d, pixels, channels, 6), d.pick(3, 5), d.pick(1, 2))


@_in(HELD_OUT)
def solid_stencil(d: _Draft) -> str:
    return stencil(d.sizes(3, _ELEMENTS, 2), d.taps(d.pick(star(3, 1), star(3, 2), box(3, 1))), d.pick(1, 2))


def generate(random: np.random.Generator, family: str | None = None, *, is_round: bool | None = None) -> Generated:
    """By default, of any family for training. Round sizes are powers of 2, or three times those."""
    family = family or list(TRAINING)[random.integers(len(TRAINING))]
    while True:
        draft = _Draft(random, bool(random.integers(2)) if is_round is None else is_round)
        end = draft.block.last_op
        assert end is not None
        with building(end, UNKNOWN_LOC):
            result = (TRAINING | HELD_OUT)[family](draft)
        name = f"{family} {'x'.join(map(str, draft.drawn))}"
        if isinstance(result, str):
            return Generated(name, result)
        if sum(Tensor(each).size for each in (*draft.block.args, result.value)) <= _MOST_ELEMENTS:
            draft.block.erase_op(end)
            main = make_function(MAIN, draft.block, [result.value], public=True, tags=draft.tags)
            return Generated(name, to_text(ModuleOp([main])))
