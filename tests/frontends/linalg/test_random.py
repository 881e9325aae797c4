"""Seeded random programs give the values that ``mlir-runner`` gives."""

import pytest
from frontends.linalg.random_programs import RandomProgram
from frontends.linalg.runner import FORMS, assert_match_upstream, needs_upstream

pytestmark = needs_upstream
_BATCH = 10
# A body that never reads its out writes only a diagonal, and upstream leaves the other elements uninitialised.
_UNDEFINED = (481,)


@pytest.mark.sample("0", "1", "2")
@pytest.mark.parametrize("batch", range(100))
def test_random_programs(batch):
    seeds = [seed for seed in range(batch * _BATCH, (batch + 1) * _BATCH) if seed not in _UNDEFINED]
    assert_match_upstream([RandomProgram(seed) for seed in seeds], list(FORMS)[batch % len(FORMS)])
