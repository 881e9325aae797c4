"""The Gymnasium environment. docs/learning.md describes its actions, observations and rewards."""

import math
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tilewright.api.sources import Source, open_source
from tilewright.errors import OptionError, require
from tilewright.learn.episode import Episode
from tilewright.learn.moves import moves_in
from tilewright.learn.programs import Generated, generate
from tilewright.learn.timer import Timer
from tilewright.learn.workload import Workload
from tilewright.targets import options_from, target_for
from tilewright.tune.learned.decisions import MOST_CHOICES, Decision, DecisionStage
from tilewright.tune.learned.graphs import BOUND, NODE_FEATURES, Edge, Graph

#: The reward for a candidate that fails, which no slow one goes below; and for an action that is refused.
PENALTY, REFUSED = -3.0, -0.05
MOST_REFUSALS = 20
_KEPT_WORKLOADS, _MOST_NODES = 4, 1 << 31


def _opened(source: Any) -> Source:
    if isinstance(source, Generated) or (isinstance(source, str) and "func.func" in source):
        return Source(getattr(source, "text", source))
    if isinstance(source, str | os.PathLike):
        return open_source(os.fspath(source))
    if not isinstance(source, tuple) or len(source) not in (2, 3):
        raise OptionError("a source is MLIR text, a SOURCE as the command line takes it, or (model, args)")
    model, args, *more = source
    return Source(model, tuple(args) if isinstance(args, tuple | list) else (args,), *more)


def _flat(decision: Decision, arrays: dict[str, Any]) -> Any:
    nodes = decision.graph.nodes
    parts = nodes.mean(0), nodes.max(0), nodes[decision.focus], *(arrays[key] for key in ("stage", "passes", "choices"))
    return np.concatenate([*parts, arrays["settled"][:4]], None)


class CompileEnv(gymnasium.Env[Any, Any]):
    def __init__(
        self,
        sources: Sequence[Any] | Callable[[np.random.Generator], Any] = generate,
        *,
        observation: str = "flat",
        chooses_passes: bool = True,
        repeats: int = 1,
        timeout: float = 10.0,
        render_mode: None = None,
        **keywords: Any,
    ) -> None:
        """``keywords`` are options of `tilewright.compile`."""
        try:
            require(observation in ("flat", "graph"), f'observation must be "flat" or "graph", not {observation!r}')
            require(
                isinstance(repeats, int) and repeats > 0 and (timeout or 0) > 0, "repeats and timeout must be above 0"
            )
            require(not keywords.get("schedule"), "the agent chooses the schedules, so there is no option schedule")
            require(
                callable(sources) or (isinstance(sources, list) and sources),
                "sources must be a function, or a list of some",
            )
            require(render_mode is None, "there is nothing to render")
        except ValueError as reason:
            raise OptionError(str(reason)) from None
        self._sources, self._keywords = sources, keywords | {"tune": False}
        if not (target := target_for(keywords.get("target", "cpu"))).is_timed:
            raise OptionError(f"rewards are measured times, and those for {target.title} are only estimates")
        #: The names of the actions that run passes, which come first.
        self.passes = [each.name for each in moves_in(target.pipeline(options_from(self._keywords)))]
        usual = {
            each.name for each in moves_in(target.pipeline(options_from({"target": keywords.get("target", "cpu")})))
        }
        if chooses_passes and (more := [each for each in self.passes if each not in usual]):
            hint = "give chooses_passes=False"
            raise OptionError(f"the pass {more[0]} changes the results, so an agent may not skip it\n  hint: {hint}")
        self._is_flat, self._chooses_passes, self._repeats = observation == "flat", chooses_passes, repeats
        self._timer, self._workloads = Timer(timeout), OrderedDict[object, tuple[Any, Workload]]()
        self._episodes_left = self._refusals = 0
        self.episode: Episode
        self.action_space = spaces.Discrete(len(self.passes) + MOST_CHOICES)
        self.observation_space = self._observation_space()

    def _observation_space(self) -> spaces.Space[Any]:
        def like(array: Any) -> spaces.Box:
            low, high = (0, _MOST_NODES) if array.dtype == np.int64 else (-BOUND, BOUND)
            return spaces.Box(low, high, array.shape, array.dtype)

        blank = Decision(
            DecisionStage.PASSES, Graph(np.zeros((1, NODE_FEATURES), np.float32), *np.zeros((2, 0), np.int64))
        )
        arrays = blank.arrays(len(self.passes))
        if self._is_flat:
            return like(_flat(blank, arrays))
        graph = spaces.Graph(like(blank.graph.nodes[0]), spaces.Discrete(len(Edge)))
        return spaces.Dict({"graph": graph, **{key: like(each) for key, each in arrays.items()}})

    def _observe(self) -> Any:
        arrays = (decision := self.episode.decision()).arrays(len(self.passes))
        if self._is_flat:
            return _flat(decision, arrays)
        return {"graph": spaces.GraphInstance(*(each.copy() for each in decision.graph)), **arrays}

    def workload(self, source: Any) -> Workload:
        """The latest few are kept, with their measurements. So is each source, or another could take its `id`."""
        key = source if isinstance(source, Generated | str | os.PathLike) else id(source)
        if key not in self._workloads:
            opened = _opened(source)
            example = (opened.args, opened.kwargs) if opened.args or opened.kwargs else None
            name = getattr(source, "name", source if isinstance(source, str) and "\n" not in source else "a program")
            self._workloads[key] = source, Workload(name, opened.compile(**self._keywords)._trial(example), self._timer)
            if len(self._workloads) > max(_KEPT_WORKLOADS, 0 if callable(self._sources) else len(self._sources)):
                self._workloads.popitem(last=False)
        self._workloads.move_to_end(key)
        return self._workloads[key][1]

    def _draw(self) -> Workload:
        sources, random = self._sources, self.np_random
        return self.workload(sources(random) if callable(sources) else sources[int(random.integers(len(sources)))])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if options and "source" in options:
            workload, self._episodes_left = self.workload(options["source"]), 0
        elif seed is not None or not self._episodes_left:
            workload, self._episodes_left = self._draw(), self._repeats - 1
        else:
            workload, self._episodes_left = self.episode.workload, self._episodes_left - 1
        workload.drop_spare_forms()
        is_whole = self._chooses_passes or not workload.default.kernels  # or else there would be nothing to decide
        self.episode, self._refusals = Episode(workload, self.passes, chooses_passes=is_whole), 0
        return self._observe(), {"program": workload.name}

    def action_masks(self) -> Any:
        if not hasattr(self, "episode"):
            raise gymnasium.error.ResetNeeded("call reset before action_masks")
        return self.episode.mask()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise OptionError(f"an action is a whole number below {len(self.passes) + MOST_CHOICES}, not {action!r}")
        if reason := self.episode.refusal(action := int(action)):
            self._refusals += 1
            if is_over := self._refusals >= MOST_REFUSALS or self.episode.is_over:
                self.episode.give_up("too many actions were refused")
            return self._observe(), PENALTY if is_over else REFUSED, is_over, False, {"refused": reason}
        info: dict[str, Any] = {"action": self.episode.take(action)}
        if not self.episode.is_over:
            return self._observe(), 0.0, False, False, info
        speedup, failure = self.episode.outcome()
        info |= {"program": self.episode.workload.name} | ({"failure": failure} if failure else {"speedup": speedup})
        return self._observe(), PENALTY if failure else max(math.log(speedup), PENALTY), True, False, info

    def close(self) -> None:
        self._timer.close()
