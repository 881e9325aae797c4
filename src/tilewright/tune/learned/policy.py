"""A trained network, its file, and what it proposes. docs/learning.md describes each version of the format."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from xdsl.dialects import func

from tilewright.errors import FileError, OptionError
from tilewright.ir import schedule
from tilewright.loops.knobs import Point
from tilewright.runtime.files import replacing
from tilewright.tune.learned.decisions import Decision
from tilewright.tune.learned.knobs import Knobs, Setting
from tilewright.tune.learned.network import Network

FORMAT, VERSION = "tilewright.policy", 2
SHIPPED = Path(__file__).with_name("policy.safetensors")
_NETWORK, _MOST_WIDTH, _MOST_LAYERS = "network.", 1024, 16
#: The weights for what a choice does to the order of loops.
_NEW_IN_VERSION_2 = dict.fromkeys(("settled.0.weight", "loops.choice.weight", "bodies.choice.weight"), 5)
#: How many points are drawn whole, and then how many knobs of the best. Each repeat makes the next draw bolder.
_DRAWN_WHOLE, _FREED, _TEMPERATURE, _MOST_REPEATS = 4, 2, 2, 16


@contextmanager
def one_thread() -> Iterator[None]:
    """Torch's other threads would spin while a candidate is timed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def transforms() -> list[str]:
    return [op.name for op in schedule.Schedule.operations]


@dataclass
class Policy:
    network: Network
    #: The names of the actions that run passes, and of the ops that schedules are made of.
    passes: Sequence[str]
    transforms: Sequence[str]
    #: Its ``width`` and ``layers``, and how it was made.
    facts: dict[str, Any]
    name: str = "a new policy"
    #: Whatever else its file holds, such as an optimizer's state.
    extras: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def untrained(cls, passes: Sequence[str], *, width: int, layers: int) -> Self:
        return cls(Network(len(passes), width, layers), passes, transforms(), {"width": width, "layers": layers})

    @classmethod
    def load(cls, path: str | os.PathLike[str] = SHIPPED) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                facts = json.loads(file.metadata()[FORMAT])
                if facts["version"] > VERSION:
                    raise FileError(f"{path} has format version {facts['version']}, which needs a newer Tilewright")
                if not (0 < facts["width"] <= _MOST_WIDTH and 0 <= facts["layers"] <= _MOST_LAYERS):
                    raise ValueError("its network is beyond the limits")
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            with torch.random.fork_rng([]):
                network = Network(len(facts["passes"]), facts["width"], facts["layers"])
            if not all(each.isfinite().all() for each in tensors.values()):
                raise ValueError("some of its numbers are not finite")
            own = {key.removeprefix(_NETWORK): tensors.pop(key) for key in list(tensors) if key.startswith(_NETWORK)}
            for key, columns in _NEW_IN_VERSION_2.items() if facts["version"] == 1 else ():
                own[key] = torch.nn.functional.pad(own[key], (0, columns))
            network.load_state_dict(own)
            return cls(network, facts.pop("passes"), facts.pop("transforms"), facts, os.fspath(path), tensors)
        except OSError as error:
            raise FileError(f"cannot read the policy {path}: {error.strerror or error}") from None
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FileError(f"{path} is not a policy that `tilewright learn` wrote, or is damaged: {error}") from None

    def save(self, path: Path, extras: Mapping[str, Tensor] = {}) -> None:
        facts = self.facts | {"version": VERSION, "passes": list(self.passes), "transforms": list(self.transforms)}
        tensors = {f"{_NETWORK}{key}": each for key, each in self.network.state_dict().items()} | dict(extras)
        with replacing(path) as new:
            new.write_bytes(safetensors.torch.save(tensors, {FORMAT: json.dumps(facts)}))

    def require_actions(self, passes: Sequence[str] | None = None) -> None:
        """The passes matter only where it is to choose those."""
        ours, wanted = [*self.transforms, *(self.passes if passes else ())], [*transforms(), *(passes or ())]
        if ours != wanted:
            lacks, has = (", ".join(each for each in a if each not in b) for a, b in ((wanted, ours), (ours, wanted)))
            reasons = [f"lacks {lacks}"] * bool(lacks) + [f"has {has}, which is not an action here"] * bool(has)
            reason = " and ".join(reasons) or "has them in another order"
            hint = "train one for these with `tilewright learn`"
            raise OptionError(f"the policy {self.name} is for another set of actions: it {reason}\n  hint: {hint}")

    def logits(self, decisions: Sequence[Decision], encoded: Sequence[Tensor] | None = None) -> Tensor:
        """Of the actions that run passes, and then of a knob's choices. ``encoded`` is a graph that they all share."""
        graphs = {id(each.graph): each.graph for each in decisions}
        numbers = {key: number for number, key in enumerate(graphs)}
        arrays = [each.arrays(len(self.passes)) for each in decisions]
        seen = {key: torch.from_numpy(np.stack([each[key] for each in arrays])) for key in arrays[0]}
        which = torch.tensor([numbers[id(each.graph)] for each in decisions])
        return self.network(encoded or self.network.encoder(list(graphs.values())), which, seen)[0]  # type: ignore[no-any-return]

    def _draw(self, knobs: Knobs, encoded: Any, temperature: float, kept: Point, random: np.random.Generator) -> Point:
        """A knob that is ``kept`` has that value, if the others still allow it."""
        settings: list[Setting] = []
        for name in knobs.order:
            is_legal, choices = knobs.options(settings)[1], np.array(knobs.choices[name])
            if name in kept:
                scores = -abs(choices - kept[name])
            else:
                with torch.no_grad(), one_thread():
                    logits = self.logits([knobs.decision(settings)], encoded)[0, len(self.passes) :].numpy()
                scores = logits[: len(choices)] + temperature * random.gumbel(size=len(choices))
            settings.append(knobs.choose(settings, int(np.where(is_legal, scores, -np.inf).argmax())))
        return knobs.point(settings)

    def advise(
        self, kernel: func.FuncOp, sequence: schedule.Sequence, threads: int, best: Callable[[], Point]
    ) -> Iterator[Point]:
        """Nothing is worked out until the first point is asked for."""
        yield from self.propose(Knobs(kernel, sequence, threads), best)

    def propose(self, knobs: Knobs, best: Callable[[], Point], seed: int = 0) -> Iterator[Point]:
        """Distinct points that meet the constraints. The first has the likeliest choice at each step, and a few more
        are drawn whole. Each later one is the ``best`` that has been measured, with some of its knobs drawn again."""
        random, seen, repeats = np.random.default_rng(seed), list[Point](), 0
        with torch.no_grad(), one_thread():
            encoded = self.network.encoder([knobs.graph])
        while repeats < _MOST_REPEATS:
            freed = random.choice(knobs.order, _FREED + repeats // 4)
            kept = {name: x for name, x in best().items() if name not in freed} if len(seen) >= _DRAWN_WHOLE else {}
            point = self._draw(knobs, encoded, (_TEMPERATURE + repeats / 2) * bool(seen), kept, random)
            repeats = repeats + 1 if point in seen else 0
            if not repeats:
                seen.append(point)
                yield point
