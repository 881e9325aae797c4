"""The search, on a clock of the test's own. Candidates are really compiled and run, but their times are made up."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from commands import report, tilewright
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.targets.cpu.machine import host
from tilewright.targets.tuning_file import store
from tilewright.tune import rig, track, tuner


@pytest.fixture
def clock(monkeypatch):
    """Each build takes a second. The fewer its rows, the faster a candidate is, which no default would choose."""
    clock, build = SimpleNamespace(points=[], in_model=0.5, spoil=lambda point, result: result), rig.Rig.build

    def built(self, sequence, point):
        clock.points.append(dict(point))
        candidate = build(self, sequence, point)
        assert candidate.time() > 0
        return replace(candidate, time=lambda: point.get("rows", 1), results=[clock.spoil(point, *candidate.results)])

    def race(self, rival):
        return track.Race({kernel.fingerprint: [clock.in_model] * 5 for kernel in rival.kernels}, [clock.in_model] * 5)

    monkeypatch.setattr(rig.Rig, "build", built)
    monkeypatch.setattr(track.Track, "_race", race)
    monkeypatch.setattr(tuner, "time", SimpleNamespace(perf_counter=lambda: len(clock.points)))
    return clock


@pytest.fixture(scope="module")
def linear():
    torch.manual_seed(0)
    return nn.Linear(40, 72), randn(24, 40)


def rows(program):
    return int(re.search(r'"rows", value = (\d+)', program.ir("schedule"))[1])


def test_a_winner_is_right_and_later_compiles_use_it(clock, linear):
    model, x = linear
    default, tuned = tw.compile(model, x), tw.compile(model, x, tune=25)
    assert rows(tw.compile(model, x)) == rows(tuned) < rows(default) == rows(tw.compile(model, x, tune=False))
    assert tw.compile(model, x)._artifact.image.code == tuned._artifact.image.code != default._artifact.image.code
    assert_close(tuned(x), model(x).detach())
    assert all(point["rows"] * point["vectors"] + point["vectors"] < 32 for point in clock.points)
    assert len({point["vectors"] for point in clock.points}) > 1  # each had its weights packed anew, and agreed


def test_a_winner_that_loses_in_the_model_is_dropped(clock, linear):
    clock.in_model = 1.01
    assert rows(tw.compile(*linear, tune=15)) == rows(tw.compile(*linear)) == rows(tw.compile(*linear, tune=False))
    assert min(point["rows"] for point in clock.points) < rows(tw.compile(*linear))


def test_a_candidate_with_wrong_values_never_wins(clock, linear):
    default = rows(tw.compile(*linear))
    clock.spoil = lambda point, result: result + 0.01 * (point["rows"] < default)
    with pytest.warns(UserWarning, match="gave other values"):
        assert rows(tw.compile(*linear, tune=15)) == default


def test_an_interrupted_search_resumes(clock, linear):
    def interrupt(point, result):
        if len(clock.points) == 12:
            raise KeyboardInterrupt
        return result

    clock.spoil = interrupt
    with pytest.raises(KeyboardInterrupt):
        tw.compile(*linear, tune=60)
    earlier = clock.points[:11]
    tuned = tw.compile(*linear, tune=15)
    assert clock.points[13] == min(earlier, key=lambda point: point["rows"])
    assert sum(point in earlier for point in clock.points[12:]) <= 4  # the start, and the best three
    assert rows(tuned) <= clock.points[13]["rows"]


def test_a_users_own_problem_is_searched_and_is_not_shared(clock, linear, tmp_path):
    default = tw.compile(*linear)
    text = re.sub(
        r'"rows", value = \d+, choices = \[.*\]', '"rows", value = 5, choices = [2, 3, 4]', default.ir("schedule")
    )
    text = text.replace("schedule.flush_denormals", 'schedule.constraint holds = "rows != 2"')
    tuned = tw.compile(*linear, schedule=text, tune=30)
    assert {point["rows"] for point in clock.points} <= {3, 4, 5}
    tuned.save(tmp_path / "tuned.tw")
    assert rows(tuned) == rows(tw.load(tmp_path / "tuned.tw")) == 3
    assert rows(tw.compile(*linear)) == rows(default)


def test_tuning_changes_no_state(clock):
    model, x = nn.Sequential(nn.Linear(9, 20), nn.BatchNorm1d(20)), randn(16, 9)
    tw.compile(model, x, tune=4)
    assert clock.points
    assert model[1].num_batches_tracked == 0


def test_the_command_shows_what_changed(clock, linear, tmp_path):
    tw.compile(*linear).save(source := tmp_path / "linear.tw")
    found = report(f"tune {source} --budget 0.4m -o {tmp_path}/best.mlir")
    (kernel,) = found["kernels"]
    assert found["after_ms"] == found["before_ms"] / 2
    assert rows(tw.compile(*linear, schedule=tmp_path / "best.mlir", tune=False)) == kernel["changed"]["rows"][1]
    status, out, err = tilewright(f"tune {source} --budget 5")
    assert (status, "trial" in err, "whole model" in out) == (0, True, True)


def test_on_the_real_clock_the_results_stay_right():
    model, x = (
        nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoderLayer(32, 2, 48)).eval(),
        torch.randint(50, (20, 2)),
    )
    assert_close(tw.compile(model, x, tune="2s")(x), model(x).detach())


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tune": "soon"}, "such as 90s"),
        ({"tune": -1}, "above 0"),
        ({"tune": 5, "target": "n150"}, "is for the CPU"),
        ({"tune": 5, "cpu": "sve512"}, "which this one lacks"),
        ({"cpu": "z80"}, "must be one of native"),
        ({"schedule": 3}, "path or its text"),
        ({"schedule": "absent.mlir"}, "cannot read absent.mlir"),
    ],
)
def test_bad_options(linear, options, reason):
    with pytest.raises(tw.Error, match=reason):
        tw.compile(*linear, **options)


@pytest.mark.parametrize("flags", ["--budget 0s", "--budget 5parsecs", "--target n150", "--tune 5s", "--tune false"])
def test_bad_usage(flags):
    assert tilewright(f"tune model.tw {flags}").status == 2


def test_a_file_that_cannot_be_written_is_refused_before_the_search(clock, linear, tuning_file):
    tuning_file.parent.write_text("not a folder")
    with pytest.raises(tw.Error, match="cannot write tuning results"):
        tw.compile(*linear, tune=9)
    assert not clock.points


def test_other_models_keep_their_cached_code(linear, monkeypatch):
    code = tw.compile(*linear, threads=1)._artifact.image.code
    store(host().key(1), {"another kernel": {"schedule": "text"}})
    monkeypatch.delattr("tilewright.targets.cpu.pipeline.Recipe.compile")
    assert tw.compile(*linear, threads=1)._artifact.image.code == code


def test_the_policy_proposes_ten_points_and_the_best_is_kept(clock, linear):
    model, x = linear
    default, tuned = tw.compile(model, x), tw.compile(model, x, tune="learned")
    assert 11 <= len(clock.points) < 16 and clock.points[0]["rows"] == rows(default)
    assert rows(tuned) == min(point["rows"] for point in clock.points)
    assert_close(tuned(x), model(x).detach())


def test_the_search_can_go_on_from_the_policys_points(clock, linear, tuning_file):
    tw.compile(*linear, tune="learned")
    proposed, clock.points = clock.points, []
    tuning_file.unlink()
    tw.compile(*linear, tune="learned+25s")
    assert clock.points[: len(proposed)] == proposed != clock.points


def test_the_policy_does_not_erase_what_a_search_has_found(clock, linear, tuning_file):
    def scores():
        (kernel,) = (x for cpu in json.loads(tuning_file.read_text())["cpus"].values() for x in cpu.values())
        return {tuple(point[1:]) for search in kernel["searches"].values() for point in search["points"]}

    tw.compile(*linear, tune=25)
    searched = scores()
    tw.compile(*linear, tune="learned+40s")
    assert searched < scores()


def test_the_policy_passes_over_a_choice_that_divides_by_zero(clock, linear):
    text = re.sub(r'("rows", value = \d+, choices = \[)', r"\g<1>0, ", tw.compile(*linear).ir("schedule"))
    assert rows(tw.compile(*linear, schedule=text, tune="learned")) > 0 and len(clock.points) > 5
