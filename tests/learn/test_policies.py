"""Training, the policy's file, and what it proposes."""

import json
from contextlib import closing
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import safetensors.torch
import torch
from commands import report, tilewright

import tilewright as tw
from tilewright.learn import ppo, training
from tilewright.learn.environment import CompileEnv
from tilewright.learn.programs import generate
from tilewright.learn.stencils import star, stencil
from tilewright.loops.knobs import values_of
from tilewright.tune.learned.policy import FORMAT, SHIPPED, Policy

VERSIONS = [Path(__file__).with_name(f"v{number}.safetensors") for number in (1, 2)]


@pytest.fixture(scope="module")
def env():
    with closing(CompileEnv()) as env:
        yield env


@pytest.fixture(scope="module")
def knobs(env):
    return env.workload(generate(np.random.default_rng(3), "linear")).default.kernels[0]


def test_the_shipped_policy_is_small_current_and_says_how_it_was_made(env):
    (policy := Policy.load()).require_actions(env.passes)
    assert SHIPPED.stat().st_size < 2e6 and policy.facts["commands"][0].startswith("tilewright learn")


@pytest.mark.parametrize("path", [SHIPPED, *VERSIONS], ids=lambda path: path.stem)
def test_proposals_are_distinct_legal_and_seeded(path, knobs):
    points, again = (
        list(islice(Policy.load(path).propose(knobs, lambda: values_of(knobs.sequence)), 10)) for _ in range(2)
    )
    assert points == again and len({tuple(each.items()) for each in points}) == 10
    assert all(knobs._constraints.complete(each, {}) == each for each in points)


def test_training_resumes_and_plots_its_curve(tmp_path, monkeypatch):
    for module in (ppo, training):
        monkeypatch.setattr(module, "STEPS", 32)
    monkeypatch.setattr(training, "_ENVIRONMENTS", 1)
    (source := tmp_path / "heat.mlir").write_text(stencil([37, 50], dict.fromkeys(star(2, 1), 0.2)))
    line = f"learn {source} -o {tmp_path}/run --imitate 2 --budget"
    (first,) = report(f"{line} 0.001s")["updates"]
    before = Policy.load(tmp_path / "run/policy.safetensors")
    updates = report(f"{line} {first['seconds'] + 0.1}s")["updates"]
    after = Policy.load(tmp_path / "run/policy.safetensors")
    assert updates[0] == first and updates[1]["episodes"] > first["episodes"] > 0
    assert not all(map(torch.equal, before.network.parameters(), after.network.parameters()))
    assert "began with 3 layers" in " ".join(tilewright(f"{line} 1s --layers 1").err.split())
    (tmp_path / "run/checkpoint.safetensors").unlink()
    assert "has a policy and no checkpoint" in " ".join(tilewright(f"{line} 0").err.split())
    assert str(tmp_path) not in json.dumps(after.facts)
    assert ElementTree.parse(tmp_path / "run/curve.svg").getroot().tag.endswith("svg")


def test_imitation_learns_the_defaults(tmp_path, env):
    (source := tmp_path / "linear.mlir").write_text(generate(np.random.default_rng(3), "linear").text)
    report(f"learn {source} -o {tmp_path} --imitate 48 --budget 0")
    (knobs, *_), policy = env.workload(str(source)).default.kernels, Policy.load(tmp_path / "policy.safetensors")
    defaults, first = values_of(knobs.sequence), next(policy.propose(knobs, dict))
    assert sum(first[name] != defaults[name] for name in first) <= 1


def changed(path, **facts):
    with safetensors.safe_open(VERSIONS[-1], "pt") as file:
        facts = json.loads(file.metadata()[FORMAT]) | facts
    safetensors.torch.save_file(safetensors.torch.load_file(VERSIONS[-1]), path, {FORMAT: json.dumps(facts)})


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: None, "cannot read the policy"),
        (lambda path: torch.save({"weight": torch.ones(2)}, path), "is not a policy"),
        (lambda path: path.write_bytes(VERSIONS[-1].read_bytes()[:-9]), "is damaged"),
        (lambda path: safetensors.torch.save_file({"weight": torch.ones(2)}, path), "is not a policy"),
        (lambda path: changed(path, width=1 << 20), "beyond the limits"),
        (lambda path: changed(path, version=99), "needs a newer Tilewright"),
        (lambda path: changed(path, transforms=["schedule.fold"]), "another set of actions.* has schedule.fold"),
    ],
)
def test_a_bad_policy_is_refused_by_name(write, words, tmp_path):
    write(path := tmp_path / "mine.safetensors")
    with pytest.raises(tw.Error, match=words) as raised:
        tw.compile(torch.relu, torch.ones(9), tune="learned", tune_policy=path)
    assert "mine.safetensors" in str(raised.value)


def test_training_refuses_a_policy_for_other_passes(env, tmp_path):
    Policy.untrained([*env.passes[1:], "shuffle"], width=4, layers=0).save(tmp_path / "old.safetensors")
    outcome = tilewright(f"learn -o {tmp_path} --start {tmp_path}/old.safetensors --budget 0")
    assert outcome.status == 1 and f"lacks {env.passes[0]} and has shuffle" in " ".join(outcome.err.split())
