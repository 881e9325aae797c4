"""PyTorch's own samples pass for the ops that `opinfo.toml` claims: a seeded choice, or all of them with --whole."""

import random

import pytest
import torch
from frontends.torch import opinfo_share
from frontends.torch.opinfo_share import (
    CLAIMED,
    KNOWN_FAILURES,
    dtypes_of,
    operators,
    outcomes,
    samples_of,
    telling_samples,
)

import tilewright as tw


def assert_passes(name, dtype, whole):
    """A known failure must have samples that pass, too."""
    case, telling = f"{name}:{dtype}", outcomes(name, telling_samples(name, dtype))
    first = next(telling, "no sample has anything to compare")
    assert first is None or (case in KNOWN_FAILURES and None in telling), f"{case}: {first}"
    if whole:
        failures = [failure for failure in outcomes(name, samples_of(name, dtype)) if failure]
        if case in KNOWN_FAILURES:
            assert failures, f"{case} passes: take it off the list of known failures"
        else:
            assert not failures, case


@pytest.mark.parametrize("name", CLAIMED)
def test_op(name, request):
    whole, dtypes = request.config.getoption("--whole"), dtypes_of(name)
    assert dtypes, "it takes none of the types that are tested"
    passing = [dtype for dtype in dtypes if f"{name}:{dtype}" not in KNOWN_FAILURES]
    for dtype in dtypes if whole else random.Random(name).sample(passing or dtypes, 1):
        assert_passes(name, dtype, whole)


def raising(x):
    raise RuntimeError


@pytest.mark.parametrize("op", [raising, lambda x: x.new_empty(0), lambda x: [], torch.rand_like])
def test_an_op_that_compares_nothing_fails(op, monkeypatch):
    monkeypatch.setattr(operators()["exp"], "op", op)
    with pytest.raises(AssertionError, match="anything to compare"):
        assert_passes("exp", "float32", whole=False)


def test_the_lists_name_real_ops():
    assert set(CLAIMED) <= set(operators())
    assert set(CLAIMED) >= opinfo_share.RANDOM | opinfo_share.UNINITIALISED
    assert {case.partition(":")[0] for case in KNOWN_FAILURES} <= set(CLAIMED)


def test_a_slightly_wrong_result_fails(monkeypatch):
    sample, expected = next(samples_of("exp", "float32"))
    monkeypatch.setattr(tw, "compile", lambda *_: lambda x: [torch.exp(x) * 1.0001])
    with pytest.raises(AssertionError):
        opinfo_share.check("exp", sample, expected)
