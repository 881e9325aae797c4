"""Fits our network into sb3-contrib's `MaskablePPO`, whose buffers hold only arrays of fixed sizes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import Tensor, nn

from tilewright.learn.environment import CompileEnv
from tilewright.tune.learned.decisions import MOST_CHOICES
from tilewright.tune.learned.graphs import Graph
from tilewright.tune.learned.network import Network

#: Rewards are logarithms, and are not rescaled. So a choice that is this much slower ends up 1/e as likely.
_TEMPERATURE = 0.02
_RATE, _EPOCHS, _BATCH = 5e-4, 5, 256
#: A rollout has so many steps of each environment.
STEPS = 128


class Shelf:
    """Graphs are put aside here, and an observation has only the number. A kernel's decisions all share one."""

    def __init__(self) -> None:
        self.graphs: dict[int, Graph] = {}
        self._numbers: dict[int, int] = {}
        self._counter = count()

    def number_of(self, graph: Graph) -> int:
        if id(graph) not in self._numbers:
            self._numbers[id(graph)] = number = next(self._counter) % (1 << 24)  # it must be exact in f32
            self.graphs[number] = graph
        return self._numbers[id(graph)]

    def keep_only(self, numbers: Sequence[int]) -> None:
        self.graphs = {each: self.graphs[each] for each in numbers}
        self._numbers = {id(graph): number for number, graph in self.graphs.items()}


class _Shelving(gymnasium.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: CompileEnv, shelf: Shelf) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, spaces.Dict)
        self._inner, self._shelf = env, shelf
        self.observation_space = spaces.Dict({**env.observation_space, "graph": spaces.Box(0, 1 << 24, (1,), np.int64)})

    def observation(self, observation: Any) -> Any:
        return observation | {"graph": np.array([self._shelf.number_of(self._inner.episode.decision().graph)])}


class _Outputs(BaseFeaturesExtractor):
    """The logits, and then the value."""

    def __init__(self, space: spaces.Dict, network: Network, shelf: Shelf, actions: int) -> None:
        super().__init__(space, actions + 1)
        self.network, self._shelf = network, shelf
        self._latest: tuple[list[int], Any] = [], None

    def forward(self, seen: Mapping[str, Tensor]) -> Tensor:
        numbers, which = seen["graph"][:, 0].long().unique(return_inverse=True)
        if self.training or numbers.tolist() != self._latest[0]:
            encoded = self.network.encoder([self._shelf.graphs[each] for each in numbers.tolist()])
            self._latest = [] if self.training else numbers.tolist(), encoded
        return torch.cat(self.network(self._latest[1], which, seen), 1)


class _Columns(nn.Module):
    def __init__(self, columns: slice) -> None:
        super().__init__()
        self._columns = columns

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self._columns]


class _Agent(MaskableActorCriticPolicy):
    def _build(self, lr_schedule: Callable[[float], float]) -> None:
        self._build_mlp_extractor()
        self.action_net, self.value_net = _Columns(slice(-1)), _Columns(slice(-1, None))  # type: ignore[assignment]
        self.optimizer = torch.optim.Adam(self.parameters(), lr_schedule(1))


def make_ppo(network: Network, envs: Sequence[CompileEnv], shelf: Shelf, seed: int) -> MaskablePPO:
    outputs = {"network": network, "shelf": shelf, "actions": len(envs[0].passes) + MOST_CHOICES}
    return MaskablePPO(
        _Agent,
        DummyVecEnv([lambda env=env: _Shelving(env, shelf) for env in envs]),  # type: ignore[misc]
        policy_kwargs={"net_arch": [], "features_extractor_class": _Outputs, "features_extractor_kwargs": outputs},
        learning_rate=_RATE,
        n_steps=STEPS,
        batch_size=_BATCH,
        n_epochs=_EPOCHS,
        gamma=1,
        gae_lambda=0.9,
        clip_range=0.3,
        vf_coef=1,
        normalize_advantage=False,
        ent_coef=_TEMPERATURE,
        seed=seed,
        device="cpu",
    )
