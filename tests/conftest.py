"""Each run has a code cache of its own, each test a seed, and slow suites are sampled."""

import uuid

import lavapipe
import pytest
from hypothesis import HealthCheck, settings

lavapipe.use()
settings.register_profile(
    "sample", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("whole", settings.get_profile("sample"), max_examples=1000)


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run all of the suites that are otherwise sampled")


def pytest_configure(config):
    settings.load_profile("whole" if config.getoption("--whole") else "sample")
    config.addinivalue_line("markers", "sample(*names): without --whole, only the cases with these ids or values run")


def pytest_runtest_setup(item):
    if (sample := item.get_closest_marker("sample")) and not item.config.getoption("--whole"):
        case = getattr(item, "callspec", None)
        names = [each for each in (case.id, *case.params.values()) if isinstance(each, str)] if case else []
        if not set(names) & set(sample.args):
            pytest.skip("needs --whole")


@pytest.fixture(scope="session", autouse=True)
def own_code_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("code")))
        patch.delenv("TILEWRIGHT_TUNING_FILE", raising=False)
        yield


@pytest.fixture(autouse=True)
def tuning_file(tmp_path_factory, monkeypatch):
    """What one test tunes must not change what another compiles."""
    path = tmp_path_factory.getbasetemp() / f"tuning-{uuid.uuid4().hex}" / "tuning.json"
    monkeypatch.setenv("TILEWRIGHT_TUNING_FILE", str(path))
    return path


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)
