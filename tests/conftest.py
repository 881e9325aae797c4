"""Each run has a code cache of its own, and each test a seed."""

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "sample", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("whole", settings.get_profile("sample"), max_examples=1000)


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run all of the suites that are otherwise sampled")


def pytest_configure(config):
    settings.load_profile("whole" if config.getoption("--whole") else "sample")


@pytest.fixture(scope="session", autouse=True)
def own_code_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("code")))
        patch.delenv("TILEWRIGHT_TUNING_FILE", raising=False)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
