"""Mutated files give a result or a diagnostic. `--whole` runs all of them, in a process that may crash or hang."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from frontends.mlir.mutations import COUNT, SEEDS, mutated, outcome

_SAMPLE, _BATCH = 300, 50


@pytest.mark.parametrize("name", SEEDS)
def test_each_seed_runs(name):
    assert outcome(SEEDS[name]) == "result"


def test_an_internal_error_is_no_outcome(monkeypatch):
    monkeypatch.setattr("tilewright.frontends.mlir.structure.switch", lambda *_: [][0])
    with pytest.raises(Exception, match="IndexError"):
        outcome(SEEDS["hlo_control"])


@pytest.mark.parametrize("start", range(0, _SAMPLE, _BATCH))
def test_sample(start):
    assert {"result", "InvalidIRError"} <= {outcome(mutated(number)) for number in range(start, start + _BATCH)}


@pytest.mark.sample()
def test_all_mutations():
    rows = []
    while len(rows) < COUNT:
        command = [sys.executable, "-m", "frontends.mlir.mutations", str(len(rows)), str(COUNT)]
        ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        rows += map(json.loads, ended.stdout.splitlines())
        if ended.returncode:
            rows.append([len(rows), "crash or hang", ended.stderr[-2000:]])
    print(Counter(kind for _, kind, _ in rows))
    assert {number: details for number, _, details in rows if details} == {}
