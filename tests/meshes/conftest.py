"""The mock of an n300, and one chip that stands for a mesh and gives values."""

import pytest
from tenstorrent.real_ttnn import Runner

from tilewright.targets.tenstorrent.mock.judge import Judge


@pytest.fixture(scope="session")
def n300():
    with Judge("wormhole_b0", (1, 2)) as judge:
        yield judge


@pytest.fixture(scope="session")
def chip_by_chip():
    with Runner("n150") as runner:
        yield runner
