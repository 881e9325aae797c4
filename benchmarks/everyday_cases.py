"""A function of the everyday sweep, and how its shapes and values are drawn from a seed."""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from everyday_checks import value_error

SIZES = ("small", "large")
DTYPES = {"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16, "i32": torch.int32, "i64": torch.int64}
SINGLE = ("f32",)
WIDE = ("f32", "f64")
FLOATS = (*WIDE, "bf16")
INTEGERS = ("i32", "i64")
NUMBERS = (*FLOATS, *INTEGERS)
SPREAD = 0.15  # how far a drawn extent may be from its stated one


def any_values(shape, dtype):
    return torch.randn(shape, dtype=dtype) if dtype.is_floating_point else torch.randint(-99, 100, shape, dtype=dtype)


def positive_values(shape, dtype):
    return torch.rand(shape, dtype=dtype) + 0.5 if dtype.is_floating_point else torch.randint(1, 50, shape, dtype=dtype)


KINDS = {
    "any": any_values,
    "positive": positive_values,
    "probability": lambda shape, dtype: (0.02 + 0.96 * torch.rand(shape)).to(dtype),
    "signed_unit": lambda shape, dtype: (1.96 * torch.rand(shape) - 0.98).to(dtype),
    "near_one": lambda shape, dtype: (1 + 0.01 * torch.randn(shape)).to(dtype),
    "weight": lambda shape, dtype: (torch.randn(shape) / math.sqrt(math.prod(shape[1:]))).to(dtype),
    "sorted": lambda shape, dtype: any_values(shape, dtype).sort().values,
    "mask": lambda shape, _: torch.rand(shape) < 0.7,
    "byte": lambda shape, _: torch.randint(256, shape, dtype=torch.uint8),
    "below": lambda shape, _, bound: torch.randint(bound, shape),
    "distinct_below": lambda shape, _, bound: torch.randperm(bound)[: math.prod(shape)].reshape(shape),
}


class Operands:
    """The arguments of a function, such as ``Operands("m 8*n, below m: k", m=(20, 1000), n=(2, 50), k=(9, 300))``.

    Commas separate the tensors. Each is a shape, after one of `KINDS` and a colon if its values matter. A name stands
    for a small and a large extent, and is drawn near one of them. A number stays as it is.
    """

    def __init__(self, tensors, **extents):
        self.tensors, self.extents = tensors, extents

    def __call__(self, tensors):
        """Other tensors with the same extents."""
        return Operands(tensors, **self.extents)

    def draw(self, size, dtype, chance):
        index = SIZES.index(size)
        drawn = {
            name: round(both[index] * chance.uniform(1 - SPREAD, 1 + SPREAD)) for name, both in self.extents.items()
        }

        def extent(product):
            return math.prod(drawn.get(factor) or int(factor) for factor in product.split("*"))

        def tensor(text):
            values, _, shape = text.rpartition(":")
            kind, *bounds = values.split() or ["any"]
            return KINDS[kind](tuple(map(extent, shape.split())), dtype, *map(extent, bounds))

        return tuple(map(tensor, self.tensors.split(",")))


@dataclass(frozen=True)
class Function:
    name: str
    #: A function of tensors, or a module.
    run: Callable
    operands: Operands
    #: The first is the usual one.
    dtypes: tuple[str, ...] = FLOATS
    #: One of everyday_checks.py's measures.
    error: Callable = value_error


@dataclass(frozen=True)
class Case:
    """A function at one size and type."""

    function: Function
    size: str
    dtype: str
    run: Callable
    args: tuple[torch.Tensor, ...]


def draw_case(function, size, dtype, seed):
    """The shapes depend on the seed, the name and the size alone, so one function can be run again by itself."""
    chance, run = random.Random(f"{seed} {function.name} {size}"), function.run
    torch.manual_seed(chance.getrandbits(32))
    if isinstance(run, torch.nn.Module):
        run = copy.deepcopy(run).to(DTYPES[dtype]).eval()
        for weight in run.parameters():
            torch.nn.init.normal_(weight, std=weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.5)
    return Case(function, size, dtype, run, function.operands.draw(size, DTYPES[dtype], chance))
