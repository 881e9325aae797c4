"""What a profile counts. How long anything takes is for the benchmarks."""

import json
from itertools import pairwise

import pytest
from commands import report, tilewright
from torch import nn, randn

import tilewright as tw
from tilewright.tune import profile


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr("tilewright.targets.cpu.roofline.peak_flops", lambda *_: 1e11)
    monkeypatch.setattr("tilewright.targets.cpu.roofline.memory_speed", lambda *_: 1e10)
    blocks = [nn.Sequential(nn.Linear(200, 200), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(5000, 200), nn.Sequential(*blocks))
    tw.compile(model, randn(300).abs().long()).save(path := tmp_path / "model.tw")
    return path


def test_each_kernel_has_its_modules_and_its_work(saved, tmp_path):
    found = report(f"bench {saved} --rounds 1 --perfetto {tmp_path}/trace.json")["profile"]
    lookup, product = sorted(found["kernels"], key=lambda each: each["calls"])
    assert (product["modules"], product["calls"], product["extents"]) == (["1.*.0"], 3, "300x200 / 200")
    assert product["gflops"] * product["ms"] * 1e6 == pytest.approx(3 * 2 * 300 * 200 * 200)
    assert product["share_of_roofline"] == pytest.approx(product["gflops"] / 100)
    assert lookup["gbytes_per_second"] * lookup["ms"] * 1e6 == pytest.approx(300 * (8 + 2 * 200 * 4))
    assert product["share"] + lookup["share"] == pytest.approx(1)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (track,) = (each["tid"] for each in events if each["ph"] == "M" and each["args"]["name"] == "kernels")
    slices = [each for each in events if each["ph"] == "X"]
    kernels = [each for each in slices if each["tid"] == track]
    assert [each["name"] for each in kernels] == ["0", "1.0.0", "1.1.0", "1.2.0"]
    assert all(first["ts"] + first["dur"] <= second["ts"] + 1e-6 for first, second in pairwise(kernels))
    assert {each["name"] for each in slices if each["tid"] != track} == {lookup["name"], product["name"]}


def test_a_log_that_overflows_says_so(saved, monkeypatch):
    monkeypatch.setattr(profile, "_MOST_RECORDS", 3)
    status, out, _ = tilewright(f"bench {saved} --rounds 1 --profile --threads 1")
    assert (status, "GFLOP/s" in out, "only the start" in out) == (0, True, True)
