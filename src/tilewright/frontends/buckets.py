"""Serves many lengths with one program: the inputs are padded to a bucket's, and the results are cut back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.dtypes import I64, Shape
from tilewright.frontends.imported import Imported
from tilewright.frontends.specializing import Parametric, Sizes
from tilewright.graph.padding import ignore_padding
from tilewright.ir.functions import entries, returned
from tilewright.ir.parameters.assumptions import Assumptions, assuming
from tilewright.ir.parameters.expression import parse
from tilewright.ir.parameters.sizes import expression_of
from tilewright.ir.parameters.specialize import specialized
from tilewright.ir.types import spec_of
from tilewright.runtime import structure
from tilewright.runtime.arrays import as_numpy, is_torch
from tilewright.runtime.gradients import torch_results
from tilewright.runtime.signature import Input, check

_SMALLEST = 32  # a tile's side


def bucket_for(length: int, most: int) -> int:
    return min(max(1 << (length - 1).bit_length(), _SMALLEST), most)


def lengths_of(parametric: Parametric) -> list[str]:
    """The parameters to pad: those that are not a batch, which is the first of an input's dimensions."""
    call = parametric.signature
    if any((call.writes, call.seeded, call.checks, call.fixed, call.stores, call.layouts)):
        return []
    found = {size for shape in call.shapes for size in shape[len(shape) > 1 :]}
    return [name for name in parametric.assumptions.ranges if name in found]


def bucketed(parametric: Parametric, lengths: Sequence[str], bucket: Sizes) -> Imported:
    """It takes its tensors in order and then the true lengths, and gives a tuple. It may raise `UnsupportedError`."""
    ranges, count = parametric.assumptions.ranges, len(parametric.signature.inputs)
    padded = {name: n for name, n in bucket if name in lengths}
    fixed = tuple((name, n) for name, n in bucket if name not in lengths)
    within = {name: ranges[name]._replace(least=max(ranges[name].least, 1), example=n) for name, n in padded.items()}
    with assuming(Assumptions(within)):
        module = specialized(parametric.module, parametric.evaluator(fixed))
        ignore_padding(entries(module)[0], lengths, count)
    inputs = (*parametric.signature.inputs, *(Input(name, (), I64.numpy) for name in lengths))
    results = range(len(returned(entries(module)[0])))
    signature = replace(
        parametric.signature,
        parameters={str(number): ["tensor"] for number in range(len(inputs))},
        positional=len(inputs),
        inputs=inputs,
        results=["tuple", "", list(results), [["tensor"] for _ in results]],
    )
    return replace(parametric, module=module, signature=signature).at(bucket)


def _corner(shape: Shape) -> tuple[Any, ...]:
    return *map(slice, shape), ...


class Padded:
    """One call's sizes, and their bucket."""

    def __init__(self, parametric: Parametric, lengths: Sequence[str], sizes: Sizes) -> None:
        self._parametric, self._sizes, ranges = parametric, sizes, parametric.assumptions.ranges
        self._lengths = [dict(sizes)[name] for name in lengths]
        self.bucket = tuple((name, bucket_for(n, ranges[name].most) if name in lengths else n) for name, n in sizes)
        self.is_sound = all(self._lengths) and not any(map(parametric.broken_assumption, (sizes, self.bucket)))

    def around(self, program: Any) -> Callable[..., Any]:
        signature, evaluate = self._parametric.signature, self._parametric.evaluator(self._sizes)
        shapes = [evaluate(expression_of(spec_of(x).shape)) for x in returned(entries(self._parametric.module)[0])]
        form = structure.with_sizes(signature.results, lambda formula: ["value", evaluate(parse(formula))])

        def call(*args: Any, **kwargs: Any) -> Any:
            tensors, padded = signature.tensors(args, kwargs), []
            for x, wanted in zip(tensors, program.inputs, strict=False):
                check(wanted.name, x, wanted._spec._replace(shape=tuple(x.shape)))
                padded.append(np.zeros(wanted.shape, wanted.dtype))
                padded[-1][_corner(x.shape)] = as_numpy(x)
            results = program(*padded, *map(np.int64, self._lengths))
            cut = [x[_corner(shape)].copy() for x, shape in zip(results, shapes, strict=True)]
            return structure.rebuild(form, torch_results(cut, tensors) if any(map(is_torch, tensors)) else iter(cut))

        return call
