"""Each test has a tuning file of its own."""

import pytest


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNING_FILE", str(path := tmp_path / "results" / "tuning.json"))
    return path
