"""Trains a policy, in a folder from which a run that was stopped goes on."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
import xxhash
from stable_baselines3.common.callbacks import BaseCallback

from tilewright.errors import FileError, OptionError
from tilewright.learn.curve import Update, plot
from tilewright.learn.environment import CompileEnv
from tilewright.learn.imitation import imitate
from tilewright.learn.ppo import STEPS, Shelf, make_ppo
from tilewright.learn.programs import generate
from tilewright.tune.learned.policy import Policy, one_thread

CHECKPOINT, POLICY, CURVE = "checkpoint.safetensors", "policy.safetensors", "curve.svg"
#: Only some environments choose passes, since each new order of those must be run, which takes as long as timing it.
_ENVIRONMENTS, _CHOOSING_PASSES, _REPEATS, _WIDTH = 8, 2, 8, 64


class _Tally(BaseCallback):
    def __init__(self, say: Callable[[], None]) -> None:
        super().__init__()
        self.rewards, self.failures, self._say = list[float](), 0, say

    def _on_step(self) -> bool:
        for reward, is_over, info in zip(*(self.locals[key] for key in ("rewards", "dones", "infos")), strict=True):
            self.rewards += [float(reward)] * bool(is_over)
            self.failures += "failure" in info
        self._say()
        return True


@dataclass
class Training:
    folder: Path
    #: Of PPO, over all runs in the folder.
    seconds: float
    #: For a new folder: a policy to start from; or else the new one's layers, and the programs that it imitates on.
    start: Path | None = None
    layers: int = 3
    imitated: int = 1000
    seed: int = 0
    sources: Sequence[Any] = ()
    #: The options to compile with. Environments take them in turn.
    keywords: Sequence[Mapping[str, Any]] = ({},)
    #: What is recorded as having made the policy.
    command: str = ""
    say: Callable[[float, str], None] = field(default=lambda share, doing: None)

    def _environment(self, number: int) -> CompileEnv:
        keywords = self.keywords[number % len(self.keywords)]
        sources, chooses = list(self.sources) or generate, number < _CHOOSING_PASSES
        return CompileEnv(sources, observation="graph", chooses_passes=chooses, repeats=_REPEATS, **keywords)

    def _first_policy(self, envs: list[CompileEnv]) -> Policy:
        began = time.perf_counter()
        torch.manual_seed(self.seed)
        policy = (
            Policy.load(self.start)
            if self.start
            else Policy.untrained(envs[0].passes, width=_WIDTH, layers=self.layers)
        )
        if self.imitated and not self.start:
            imitate(policy, envs, self.imitated, self.seed, self.say)
        policy.extras = {}
        facts: dict[str, Any] = {"commands": [], "earlier_seconds": 0, "updates": []} | policy.facts
        spent = time.perf_counter() - began + sum(Update(*each).seconds for each in facts["updates"][-1:])
        policy.facts = facts | {"earlier_seconds": facts["earlier_seconds"] + round(spent), "updates": []}
        policy.facts["origin"] = self._origin
        return policy

    @property
    def _origin(self) -> str:
        if self.start and self.start.is_file():
            return f"from the policy whose hash is {xxhash.xxh32_hexdigest(self.start.read_bytes())}"
        return f"with {self.layers} layers, imitating {self.imitated}"

    def _save(self, policy: Policy, optimizer: torch.optim.Optimizer) -> None:
        state = optimizer.state_dict()["state"]
        try:
            policy.save(self.folder / CHECKPOINT, {f"{n}.{key}": x for n in state for key, x in state[n].items()})
            policy.save(self.folder / POLICY)
            plot(self.folder / CURVE, [Update(*each) for each in policy.facts["updates"]])
        except OSError as error:
            raise FileError(f"cannot write to {self.folder}: {error.strerror}") from None

    def _improve(self, policy: Policy, envs: list[CompileEnv]) -> None:
        updates, shelf = policy.facts["updates"], Shelf()
        ppo = make_ppo(policy.network, envs, shelf, random.Random(f"{self.seed} {len(updates)}").getrandbits(31))
        optimizer, state = ppo.policy.optimizer, dict[int, dict[str, Any]]()
        for name, tensor in policy.extras.items():
            state.setdefault(int(name.partition(".")[0]), {})[name.partition(".")[2]] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self._save(policy, optimizer)
        last = Update(*updates[-1]) if updates else Update(0, 0, math.nan, 0)
        began = time.perf_counter() - last.seconds

        def say() -> None:
            speed = f", the latest at {last.speed:.2f}x the defaults" if updates else ""
            self.say(min((time.perf_counter() - began) / self.seconds, 1), f"{last.episodes:,} episodes{speed}")

        for number in count():
            if time.perf_counter() - began >= self.seconds:
                return
            ppo.learn(STEPS * len(envs), tally := _Tally(say), reset_num_timesteps=not number)
            shelf.keep_only([shelf.number_of(each.episode.decision().graph) for each in envs])
            speed = round(math.exp(statistics.fmean(tally.rewards)), 4) if tally.rewards else last.speed
            seconds, episodes = round(time.perf_counter() - began, 1), last.episodes + len(tally.rewards)
            updates.append(last := Update(seconds, episodes, speed, tally.failures))
            self._save(policy, optimizer)

    def run(self) -> Policy:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"cannot make the folder {self.folder}: {error.strerror}") from None
        with ExitStack() as stack, one_thread():
            envs = [stack.enter_context(closing(self._environment(number))) for number in range(_ENVIRONMENTS)]
            checkpoint = self.folder / CHECKPOINT
            if (self.folder / POLICY).exists() and not checkpoint.exists():
                hint = f"to go on from it, give another folder and --start {self.folder / POLICY}"
                raise FileError(f"{self.folder} has a policy and no checkpoint\n  hint: {hint}")
            policy = Policy.load(checkpoint) if checkpoint.exists() else self._first_policy(envs)
            policy.require_actions(envs[0].passes)
            if (origin := policy.facts.get("origin", "elsewhere")) != self._origin:
                hint = "give the flags that it began with, or another folder"
                raise OptionError(f"the run in {self.folder} began {origin}, not {self._origin}\n  hint: {hint}")
            policy.facts["commands"] = list(dict.fromkeys([*policy.facts["commands"], self.command]))
            self._improve(policy, envs)
        return policy
