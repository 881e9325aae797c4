"""On a card, lengths that share a bucket share a program, and the padding changes no result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from dynamic_programs import Function, assert_agrees
from torch import randn
from torch.export import Dim

import tilewright as tw
from tilewright.api import variants
from tilewright.errors import UnsupportedError
from tilewright.frontends.buckets import bucket_for, bucketed

LENGTH = Dim("length", max=64)
TABLE = torch.linspace(-1, 1, 256).reshape(64, 4)


def attend(x, **settings):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], **settings)


#: Of a tensor of (2, length, 4).
PADDABLE = {
    "reductions": lambda x: (x.mean(1), x.softmax(1), (x - 9).amax(1), x.amin((0, 1)), x.argmax(1), x.prod(1)),
    "variance": lambda x: x.var(1),
    "truths": lambda x: ((x > -1).all(1), (x != x).any(1)),
    "products": lambda x: (x.mT @ x, (x @ x.mT).softmax(-1) @ x, F.linear(x, TABLE)),
    "attention": lambda x: (attend(x), attend(x, is_causal=True)),
    "masked attention": lambda x: (
        attend(x, attn_mask=(x @ x.mT)[:, None]),
        attend(x, attn_mask=x[:, None, None, :, 0] > 0),
    ),
    "ends": lambda x: (x[:, 0], x[:, -1]),
    "positions": lambda x: x + TABLE[: x.shape[1]] + F.embedding(torch.arange(x.shape[1]), TABLE) / x.shape[1],
    "merged rows": lambda x: (x.flatten(0, 1).mean(0), x.flatten(0, 1).softmax(0).view_as(x)),
    "lookups": lambda x: (x.gather(1, x.argmax(1, keepdim=True)), x[torch.arange(2), x[..., 0].argmin(1)]),
    "roll": lambda x: x.roll(1, 1),
    "prepended": lambda x: ((y := torch.cat([x[:, :1] * 2, x], 1)).softmax(1), y.mean(1), y.diff(dim=1), y[:, -1]),
    "scan": lambda x: x.cumsum(1),
    "norm": lambda x: F.layer_norm(x, [4]).log_softmax(1),
}
UNPADDABLE = {
    "flip": lambda x: x.flip(1),
    "sort": lambda x: x.sort(1).values,
    "join": lambda x: torch.cat([x, x], 1).cumsum(1).sum(1),
    "appended": lambda x: torch.cat([x, x[:, :1]], 1),
    "interleaved": lambda x: x.flatten(1).cumsum(1).view_as(x),
    "convolution": lambda x: F.conv1d(x.mT, TABLE[:12].reshape(4, 4, 3), padding=1),
    "a flat argmax": lambda x: x.argmax(),
}


def padded_on_the_cpu(function):
    """The program for a bucket of 32, as a card would be given it."""
    variants = tw.compile(Function(function), (randn(2, 6, 4),), dynamic_shapes=[{1: LENGTH}])._variants
    return variants.program(bucketed(variants.imported, ["length"], (("length", 32),)))


def assert_ignores_padding(program, function):
    for length in 1, 5, 32:
        x = randn(2, length, 4)
        results = program(F.pad(x, (0, 0, 0, 32 - length), value=np.nan), torch.tensor(length))
        expected = function(x)
        for ours, theirs in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
            torch.testing.assert_close(ours[tuple(map(slice, theirs.shape))], theirs, equal_nan=True)


@pytest.mark.sample("reductions", "products", "attention", "ends", "prepended")
@pytest.mark.parametrize("name", PADDABLE)
def test_nan_in_the_padding_reaches_no_result(name):
    assert_ignores_padding(padded_on_the_cpu(PADDABLE[name]), PADDABLE[name])


@pytest.mark.sample("sort", "convolution")
@pytest.mark.parametrize("name", UNPADDABLE)
def test_an_op_that_would_mix_in_the_padding_is_refused(name):
    with pytest.raises(UnsupportedError, match="mix padding"):
        padded_on_the_cpu(UNPADDABLE[name])


def test_buckets_are_powers_of_two_within_the_range():
    assert [bucket_for(length, 100) for length in (1, 32, 33, 64, 65, 100)] == [32, 32, 64, 64, 100, 100]


@pytest.fixture
def built(monkeypatch):
    """The shape of the first input of each program that is made."""
    shapes, assembled = [], variants.build_program

    def counted(*args, **kwargs):
        program = assembled(*args, **kwargs)
        shapes.append(program.inputs[0].shape)
        return program

    monkeypatch.setattr(variants, "build_program", counted)
    return shapes


def on_a_card(model, *args):
    return tw.compile(model, args, dynamic_shapes=[{1: LENGTH}] * len(args), target="n150", device="sim")


def test_lengths_share_their_buckets_program(built):
    model = Function(lambda x: (x.mean(1), x.softmax(1), (x - 3).amax(1)))
    program = on_a_card(model, randn(2, 6, 4))
    for length in 1, 9, 32, 33, 50:
        assert_agrees(program, model, randn(2, length, 4), tolerance=0.03)
    assert built[1:] == [(2, 32, 4), (2, 64, 4)]


def test_what_cannot_be_padded_gets_its_exact_shape(built):
    model = Function(UNPADDABLE["flip"])
    assert_agrees(on_a_card(model, randn(2, 6, 4)), model, randn(2, 9, 4), tolerance=0.03)
    assert built[1:] == [(2, 9, 4)]


class Text(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}
        config = getattr(transformers, f"{name}Config")(vocab_size=50, use_cache=False, **sizes)
        self.model = getattr(transformers, f"{name}Model")(config)

    def forward(self, ids, mask=None):
        return self.model(ids, attention_mask=mask).last_hidden_state


@pytest.mark.sample("Bert masked")
@pytest.mark.parametrize("case", ["Bert", "Bert masked", "Llama", "Llama masked", "GPT2", "GPT2 masked"])
def test_a_text_model_has_one_program_for_a_bucket(case, built):
    name, *masked = case.split()

    def tokens(length):
        ids, mask = torch.randint(50, (2, length)), torch.arange(length) < torch.tensor([[length], [length // 2 + 1]])
        return (ids, mask.long()) if masked else (ids,)

    program = on_a_card(model := Text(name).eval(), *tokens(6))
    for length in 1, 7, 32:
        assert_agrees(program, model, *tokens(length), tolerance=0.08)
    assert built[1:] == [(2, 32)]
