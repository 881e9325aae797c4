"""The environment, judged by Gymnasium's checker and by an agent that knows nothing of it."""

import math
import os
import time
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from sb3_contrib import MaskablePPO
from torch import nn, randn

import tilewright as tw
from tilewright.ir.passes import PASSES, Pass
from tilewright.learn.environment import MOST_REFUSALS, PENALTY, REFUSED, CompileEnv
from tilewright.learn.programs import HELD_OUT, TRAINING, generate
from tilewright.learn.stencils import star, stencil
from tilewright.loops.knobs import with_values
from tilewright.tune.learned.decisions import DecisionStage
from tilewright.tune.learned.graphs import Edge, Kind
from tilewright.tune.learned.knobs import Knobs

NAME = "tilewright.learn:tilewright/Compile-v0"
HEAT = stencil([37, 50], dict.fromkeys(star(2, 1), 0.2))


@pytest.fixture(scope="module")
def env():
    torch.manual_seed(0)
    with closing(CompileEnv([(nn.Sequential(nn.Linear(40, 200), nn.GELU()), (randn(24, 40),))])) as env:
        yield env


def play(env, pick, **reset):
    """The stage of each decision, the last reward, and the last info."""
    env.reset(**reset)
    stages, is_over = [], False
    while not is_over:
        stages.append(env.episode.decision().stage)
        _, reward, is_over, _, info = env.step(pick(env))
    return stages, reward, info


def as_default(env):
    return env.episode.default_action()


def at_random(env):
    return env.np_random.choice(np.flatnonzero(env.action_masks()))


def lowest_knobs(env):
    return as_default(env) if env.episode.decision().stage is DecisionStage.PASSES else env.action_masks().argmax()


@pytest.mark.parametrize("observation", ["flat", "graph"])
def test_gymnasiums_checker_accepts_it(observation):
    with closing(gymnasium.make(NAME, observation=observation)) as env:
        check_env(env.unwrapped, skip_render_check=True)


def test_maskable_ppo_trains_on_it_unchanged():
    with closing(gymnasium.make(NAME, sources=[HEAT])) as env:
        agent = MaskablePPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1, seed=0)
        before = [each.clone() for each in agent.policy.parameters()]
        agent.learn(64)
    assert agent.ep_info_buffer and not all(map(torch.equal, before, agent.policy.parameters()))


def test_the_stages_come_in_order_and_the_defaults_earn_nothing(env):
    stages, reward, info = play(env, as_default)
    assert stages == sorted(stages) and set(stages) == set(DecisionStage)
    assert (reward, info["speedup"]) == (0, 1)


def test_the_same_code_is_timed_once(env):
    _, reward, info = play(env, lowest_knobs)
    count = env.episode.workload.measurements
    assert reward == max(math.log(info["speedup"]), PENALTY) != 0
    assert play(env, lowest_knobs)[1] == reward and env.episode.workload.measurements == count > 0


@pytest.mark.sample("convolution", "max_pool", "reduction", "attention", "variance", "solid_stencil")
@pytest.mark.parametrize("family", [*TRAINING, *HELD_OUT])
def test_whatever_the_masks_allow_gives_right_values(family, env):
    source = generate(np.random.default_rng(1), family, is_round=False)
    for seed in range(3):
        assert "failure" not in (info := play(env, at_random, seed=seed, options={"source": source})[2]), info


def test_a_seed_decides_the_program():
    first, again, other = (generate(np.random.default_rng(seed)) for seed in (5, 5, 6))
    assert first == again != other and not TRAINING.keys() & HELD_OUT.keys()


def test_a_stencil_is_its_weighted_sum():
    grid = np.random.default_rng(0).standard_normal((39, 52), np.float32)
    expected = 0.2 * (grid[1:-1, 1:-1] + grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])
    np.testing.assert_allclose(tw.compile(HEAT)(grid), expected, atol=1e-6)


def test_an_illegal_action_is_refused_with_its_constraint(env):
    before, _ = env.reset()
    after, reward, is_over, _, info = env.step(len(env.passes))
    assert (reward, is_over, info) == (REFUSED, False, {"refused": "knobs are set after choose-schedules"})
    assert (before == after).all()
    assert "the pass choose-schedules takes" in env.step(env.passes.index("choose-schedules"))[4]["refused"]
    reasons = set()
    while not env.episode.is_over:
        mask = env.action_masks()
        assert [env.episode.refusal(each) is None for each in range(len(mask))] == list(mask)
        reasons |= {env.episode.refusal(each) or "" for each in range(len(mask))}
        is_knob = env.episode.decision().stage is not DecisionStage.PASSES
        env.step(np.flatnonzero(mask)[-1] if is_knob else as_default(env))
    assert any("breaks" in each and "registers" in each for each in reasons), reasons
    with pytest.raises(tw.Error, match="an action is a whole number"):
        env.step(1000)


def test_an_agent_that_is_only_refused_comes_to_an_end(env):
    stages, reward, _ = play(env, lambda env: len(env.passes))
    assert (len(stages), reward) == (MOST_REFUSALS, PENALTY) and env.step(0)[4] == {"refused": "the episode is over"}


class OnArrival:
    """An artifact that makes a call in the process which is to time it."""

    def __init__(self, artifact, *call):
        self.image, self._call = artifact.image, call

    def __reduce__(self):
        return self._call[0], self._call[1:]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda artifact: OnArrival(artifact, os._exit, 1), "it crashed"),
        (lambda artifact: OnArrival(artifact, time.sleep, 600), "it ran too long"),
        (lambda artifact: tw.compile(HEAT.replace("2.0", "3.0"))._timed.artifact, "its values are wrong"),
        (lambda artifact: 1 / 0, "it does not compile: division by zero"),
    ],
)
def test_a_bad_candidate_ends_only_its_episode(spoil, words, monkeypatch):
    with closing(CompileEnv([HEAT], timeout=2)) as env:
        env.reset()
        kind = type(env.episode.workload._artifact)
        with monkeypatch.context() as patch:
            patch.setattr(kind, "with_scheduled", lambda *given, real=kind.with_scheduled: spoil(real(*given)))
            _, reward, info = play(env, lowest_knobs)
        assert (reward, info["failure"]) == (PENALTY, words)
        assert play(env, at_random, seed=1)[2]["speedup"] > 0


def test_a_new_pass_is_an_action_and_its_fault_is_a_penalty():
    class Sulk(Pass):
        name = "sulk"

        def apply_to(self, function):
            raise RuntimeError("not today")

    try:
        with closing(CompileEnv([HEAT])) as env:
            _, reward, info = play(env, lambda env: env.passes.index("sulk"))
    finally:
        del PASSES["sulk"]
    assert (reward, info["failure"]) == (PENALTY, "the pass sulk failed: not today")


def test_the_agent_cannot_see_a_knobs_default(env):
    (knobs,) = env.workload(env._sources[0]).default.kernels
    moved = with_values(knobs.sequence, {name: each[0] for name, each in knobs.choices.items()})
    ours, theirs = knobs.decision([]), Knobs(knobs._function, moved, knobs._threads).decision([])
    assert not moved.is_structurally_equivalent(knobs.sequence)
    np.testing.assert_equal((ours.graph, ours.arrays(1)), (theirs.graph, theirs.arrays(1)))


def test_the_graph_has_loops_and_what_they_step_through():
    with closing(CompileEnv([HEAT], observation="graph", chooses_passes=False)) as env:
        nodes, kinds, ends = env.reset()[0]["graph"]
    assert {Edge.DATA, Edge.NEXT, Edge.HOLDS, Edge.SETS, Edge.CHANGES} < set(kinds)
    assert nodes[ends[kinds == Edge.CONTIGUOUS, 0], Kind.LOOP].all() and Edge.STRIDED in kinds


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"observation": "tree"}, "must be"),
        ({"sources": []}, "a list of some"),
        ({"target": "n150"}, "only estimates"),
        ({"weight_dtype": "int8"}, "narrow-weights changes the results"),
        ({"schedule": "mine.mlir"}, "the agent chooses the schedules"),
        ({"treads": 2}, "treads"),
        ({"sources": ["absent.mlir"]}, "there is no file"),
        ({"sources": [3]}, "a source is"),
    ],
)
def test_bad_arguments_are_named(keywords, words):
    with pytest.raises(tw.Error, match=words):
        CompileEnv(**keywords).reset()


def test_a_model_that_is_gone_does_not_stand_in_for_the_next(env):
    for size in range(3, 9):
        env.reset(options={"source": (torch.relu, randn(size))})
        assert env.episode.workload._artifact.arguments[0].shape == (size,)


def test_it_runs_in_a_vector_environments_worker():
    how = {"vectorization_mode": "async", "vector_kwargs": {"context": "spawn"}}
    with closing(gymnasium.make_vec(NAME, 1, sources=[HEAT], chooses_passes=False, **how)) as envs:
        envs.reset(seed=0)
        infos = (envs.step([envs.call("action_masks")[0].argmax()])[4] for _ in range(20))
        assert next(each for each in infos if "speedup" in each)["speedup"] > 0


def test_the_loop_stage_orders_loops_and_chooses_the_parallel_ones(env):
    knobs = env.workload((lambda x, y: x.relu() + y, (torch.randn(40, 30, 50), torch.randn(30, 1)))).default.kernels[0]
    assert {knobs.stages[name] for name in ("innermost", "parallel", "innermost_0")} == {DecisionStage.LOOPS}
    settings = []
    for name in knobs.order:
        rows, is_legal = knobs.options(settings)
        if name in ("innermost", "parallel", "innermost_0"):
            assert is_legal.all() and len({row[6:].tobytes() for row in rows}) > 1
        settings.append(knobs.choose(settings, int(is_legal.argmax())))
