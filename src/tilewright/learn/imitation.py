"""A first policy, from imitating where the tuner starts: the target's own passes and schedules. It times nothing."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.learn.environment import CompileEnv
from tilewright.tune.learned.decisions import Decision, DecisionStage
from tilewright.tune.learned.policy import Policy

_EPOCHS, _PROGRAMS_A_BATCH, _RATE = 12, 8, 2e-3
#: How much as likely as the default a knob's choice is to be, for each step away from it; and any other pass.
_NEIGHBOUR, _OTHER_PASS = 0.3, 0.004


class Lesson(NamedTuple):
    decision: Decision
    mask: Any
    #: The probability of each action. It is spread out, so that training can go on to explore.
    wanted: Any


def _lessons(env: CompileEnv) -> Iterator[Lesson]:
    episode = env.episode
    while not episode.is_over:
        decision, mask, action = episode.decision(), episode.mask(), episode.default_action()
        steps = abs(np.arange(len(mask)) - action)
        odds = mask * (np.where(steps, _OTHER_PASS, 1) if decision.stage is DecisionStage.PASSES else _NEIGHBOUR**steps)
        yield Lesson(decision, mask, (odds / odds.sum()).astype(np.float32))
        episode.take(action)


def imitate(
    policy: Policy, envs: list[CompileEnv], programs: int, seed: int, say: Callable[[float, str], None]
) -> None:
    episodes, random = [], np.random.default_rng(seed)
    for number in range(programs):
        say(number / programs / 2, f"drawing program {number + 1} of {programs}, to imitate the defaults")
        (env := envs[number % len(envs)]).reset(seed=int(random.integers(1 << 62)))
        episodes.append(list(_lessons(env)))
    orders = (random.permutation(programs) for _ in range(_EPOCHS))
    batches = [batch for order in orders for batch in np.array_split(order, -(-programs // _PROGRAMS_A_BATCH))]
    optimizer = torch.optim.AdamW(policy.network.parameters(), _RATE)
    for number, batch in enumerate(batches):
        share = number / len(batches)
        optimizer.param_groups[0]["lr"] = _RATE * min(20 * share + 0.05, 1 - share)
        decisions, masks, wanted = zip(*(lesson for each in batch for lesson in episodes[each]), strict=True)
        logits = policy.logits(decisions).masked_fill(~torch.from_numpy(np.stack(masks)), -1e9)
        loss = torch.nn.functional.kl_div(
            logits.log_softmax(1), torch.from_numpy(np.stack(wanted)), reduction="batchmean"
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(policy.network.parameters(), 1)
        optimizer.step()
        say(0.5 + share / 2, f"imitating the defaults: the loss is {loss.item():.3f}")
