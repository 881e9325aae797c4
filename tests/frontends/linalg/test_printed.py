"""The linalg that we print means to upstream what our program computes, and we can read it back."""

import re
from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from frontends.linalg.functions import DTYPES, joined, spec
from frontends.linalg.runner import needs_upstream, run_ours, run_upstream, signature
from random_graphs import Graph
from samplers import numbers, vision
from torch import nn, randn

import tilewright as tw

pytestmark = needs_upstream


def indexing(x, i):
    return x.gather(1, i) + F.embedding(i[:, 0], x), x.argmax(1), F.pad(x, (2, 1), value=3.0), x


def serial(x, i):
    return x.cumsum(0), *x.sort(1, descending=True), x.scatter_add(1, i, x)


MODELS = {
    "vision": vision,
    "transformer": lambda: (nn.TransformerEncoderLayer(64, 4, 300, activation="gelu").eval(), (randn(37, 2, 64),)),
    "indexing": lambda: (indexing, (randn(21, 21), torch.randint(21, (21, 21)))),
    "serial": lambda: (serial, (randn(21, 21), torch.randint(21, (21, 21)))),
    "numbers": lambda: (numbers, (randn(5, 19), torch.randint(9, (5, 19)))),
}


def without_weights(model, inputs):
    """A function that takes the weights too, so that what is printed has the same arguments as the program."""
    weights = dict(model.state_dict()) if isinstance(model, nn.Module) else {}

    def function(*given):
        values = dict(zip(weights, given[len(inputs) :], strict=True))
        return torch.func.functional_call(model, values, given[: len(inputs)]) if weights else model(*given)

    return function, (*inputs, *weights.values())


def with_prepared(text):
    """The fused stage also takes what is computed once. This gives it a main function that makes those first."""
    pattern = r"prepared_by = (@\w+), tilewright.sources = array<i64:? ?(.*?)>, tilewright.result = (\d+)"
    if not (prepared := re.findall(pattern, text)):
        return text
    (takes, gives), lines = signature(text), []
    own = takes[: -len(prepared)]
    for number, (name, sources, _) in enumerate(prepared):
        inputs, outputs = signature(text, name)
        operands = joined(f"%a{n}" for n in re.findall(r"\d+", sources))
        lines.append(f"%p{number}:{len(outputs)} = call {name}({operands}) : ({joined(inputs)}) -> ({joined(outputs)})")
    operands = [*(f"%a{n}" for n in range(len(own))), *(f"%p{n}#{each[2]}" for n, each in enumerate(prepared))]
    results = joined(f"%r{n}" for n in range(len(gives)))
    lines.append(f"{results} = call @rest({joined(operands)}) : ({joined(takes)}) -> ({joined(gives)})")
    head = f"func.func @main({joined(f'%a{n}: {type}' for n, type in enumerate(own))}) -> ({joined(gives)}) {{"
    rest = text[: text.rindex("}")].replace("@main(", "@rest(")
    return "\n".join([rest, head, *lines, f"return {results} : {joined(gives)}", "}", "}"])


def as_printed(x, type):
    """Printed integers have no sign."""
    shape, element = spec(type)
    return x.contiguous().reshape(-1).view(torch.uint8).numpy().view(DTYPES[element]).reshape(shape)


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind in "iub":
            np.testing.assert_array_equal(a, b)
        else:
            rounding = {2: 1e-2, 4: 1e-4, 8: 1e-9}[a.dtype.itemsize]
            a, b = a.astype(np.float64), b.astype(np.float64)
            np.testing.assert_allclose(a, b, rtol=rounding, atol=rounding * np.abs(b[np.isfinite(b)]).max(initial=0))


def check(model, inputs, change=lambda text: text):
    function, inputs = without_weights(model, inputs)
    program = tw.compile(function, inputs)
    results = program(*inputs)
    for stage in ("linalg", "fused"):
        text = change(with_prepared(program.ir(stage)))
        takes, gives = signature(text)
        given = [as_printed(x, type) for x, type in zip(inputs, takes, strict=True)]
        leaves = [results] if isinstance(results, torch.Tensor) else results
        ours = [as_printed(x, type) for x, type in zip(leaves, gives, strict=True)]
        assert_close(ours, run_upstream(text, given))
        if "memref" in text:
            with pytest.raises(tw.Error, match=r"(memref|bufferization|scf)\.\w+ is not an op that can be compiled"):
                tw.compile(text)
        else:
            assert_close(ours, run_ours(text, given))


@pytest.mark.sample("vision", "indexing", "serial", "numbers")
@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    check(*MODELS[name]())


@pytest.mark.sample("0", "1")
@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed):
    graph = Graph(Random(seed), 5, exact=seed % 2 == 0)
    check(graph.model, graph.inputs)


def test_the_oracle_notices_a_wrong_text():
    with pytest.raises(AssertionError, match="Not equal"):
        check(torch.add, (randn(4), randn(4)), lambda text: text.replace("arith.addf", "arith.subf"))
