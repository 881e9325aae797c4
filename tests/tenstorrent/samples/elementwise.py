"""Samples for `demands/elementwise.py`."""

import torch
from tenstorrent.samples.table import case, precision, size, tensor
from torch import nn
from torch.nn import functional as F

_UNARY = (
    "abs acos asin asinh atan ceil cos erf erfc exp expm1 floor log log1p neg reciprocal relu rsqrt sigmoid sign sin "
    "sqrt tan tanh trunc"
)
UNARY = [getattr(torch, name) for name in _UNARY.split()]
UNARY += [F.gelu, F.hardsigmoid, F.leaky_relu, F.mish, F.relu6, F.silu, F.softsign]
UNARY += [lambda x: torch.isfinite(x).float(), lambda x: torch.logical_not(x > 0).float()]
ARITHMETIC = [torch.add, torch.sub, torch.mul, torch.div, torch.pow]
COMPARISONS = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge]
LOGICAL = [torch.logical_and, torch.logical_or, torch.logical_xor]


def any_shape(chance, most_batches=3):
    batch = [size(chance, 4) for _ in range(chance.randint(0, most_batches))]
    return [*batch, size(chance, 1024 >> len(batch)), size(chance, 1024)]


def _broadcast(chance, shape):
    """The shape itself half of the time."""
    if chance.random() < 0.5:
        return shape
    return [each if chance.random() < 0.6 else 1 for each in shape[chance.randrange(len(shape)) :]]


def _with_a_number(chance):
    op = chance.choice([*ARITHMETIC, *COMPARISONS, torch.clamp_min, torch.clamp_max])
    number = chance.choice((0.5, 1.0, 2.0, 3.0, -1.5))
    return lambda x: op(x, number).float()


def _with_a_tensor(chance):
    op = chance.choice(
        [*ARITHMETIC, *COMPARISONS, *LOGICAL, torch.maximum, torch.minimum, torch.atan2, torch.remainder]
    )
    if op in LOGICAL:
        return lambda x, y: op(x > 0, y > 1).float()
    return lambda x, y: op(x, y).float()


def _chain(chance):
    """Each kind of op, on a tensor and two that broadcast to it."""
    first, second, number = chance.choice(UNARY), chance.choice(UNARY), _with_a_number(chance)
    left, right, last = (_with_a_tensor(chance) for _ in range(3))
    return lambda x, y, z: last(right(z, second(x)), left(number(first(x)), y))


@case
def elementwise(chance):
    shape = any_shape(chance)
    others = [tensor(*_broadcast(chance, shape)) for _ in range(2)]
    return _chain(chance), [tensor(*shape), *others], precision(chance)


class _AfterLinear(nn.Module):
    def __init__(self, width, rest):
        super().__init__()
        self.linear, self.rest = nn.Linear(64, width, device="meta"), rest

    def forward(self, x, *others):
        return self.rest(self.linear(x), *others)


@case
def elementwise_on_shards(chance):
    shape = any_shape(chance, 2)
    others = [tensor(*_broadcast(chance, shape)) for _ in range(2)]
    return _AfterLinear(shape[-1], _chain(chance)), [tensor(*shape[:-1], 64), *others], precision(chance)


@case
def elementwise_into_shards(chance):
    shape, finish = any_shape(chance, 2), _chain(chance)
    arguments = [tensor(*shape), tensor(*_broadcast(chance, shape)), tensor(*shape)]
    layouts = {"add": chance.choice(("height_sharded", "width_sharded", "block_sharded"))}
    options = precision(chance) | {"layouts": layouts}
    # A sum that a comparison reads may go to the host, and then has no layout.
    return lambda x, y, z: ((x.tanh() + y.abs()) * z, finish(x, x, z)), arguments, options


@case
def integers(chance):
    ops = [torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum]
    ops += [torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor]
    (first, second), test, shape = chance.sample(ops, 2), chance.choice(COMPARISONS), any_shape(chance)
    arguments = [tensor(*each, dtype=torch.int32) for each in (shape, _broadcast(chance, shape))]
    return lambda x, y: torch.where(test(x, y), first(x, y), second(y, x)), arguments, precision(chance)


@case
def where(chance):
    shape, numbers = any_shape(chance), [chance.random() < 0.3 for _ in range(2)]

    def choose(test, x, y):
        return torch.where(test > 0, 2.0 if numbers[0] else x.exp(), -1.0 if numbers[1] else y.abs()).sin()

    return choose, [tensor(*_broadcast(chance, shape)) for _ in range(3)], precision(chance)


@case
def typecast(chance):
    options = precision(chance) | {"activation_dtype": "f32"}
    return lambda x: x.exp().bfloat16().float().sin().erfc().cos(), [tensor(*any_shape(chance))], options


@case
def rotary_embedding(chance):
    length, half = 32 * size(chance, 12), 32 * size(chance, 5)

    def rotate(x, cos, sin):
        x, cos = x.tanh(), cos.cos()
        return (x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin).abs()

    angles = [tensor(1, 1, length, 2 * half) for _ in range(2)]
    return rotate, [tensor(size(chance, 4), size(chance, 12), length, 2 * half), *angles], precision(chance)


@case
def fused_chain(chance):
    shape = any_shape(chance)
    arguments = [tensor(*shape), tensor(*_broadcast(chance, shape))]
    return lambda x, y: ((y := x.tanh() * y + 1).exp() + 2) * y.sin().abs(), arguments, {"fuse_kernels": True}
