"""The learning curve."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tilewright.runtime.files import replacing

_SMOOTHED = 10


class Update(NamedTuple):
    #: Up to its end.
    seconds: float
    episodes: int
    #: Of its own episodes: the geometric mean of their speedups, and how many failed.
    speed: float
    failures: int


def plot(path: Path, updates: Sequence[Update]) -> None:
    axes = (figure := Figure((6.4, 3.4), layout="constrained")).subplots()
    episodes, logs = [each.episodes for each in updates], np.log([each.speed for each in updates])
    recent = [np.exp(logs[max(end - _SMOOTHED, 0) : end].mean()) for end in range(1, len(logs) + 1)]
    axes.plot(episodes, np.exp(logs), ".", alpha=0.35, label="one update")
    axes.plot(episodes, recent, color="C0", label=f"the last {_SMOOTHED}")
    axes.axhline(1, color="grey", linewidth=1, label="the defaults")
    axes.set(xlabel="Episodes", ylabel="Speed of a sampled candidate")
    axes.legend(loc="lower right")
    with replacing(path) as new:
        figure.savefig(new, format="svg", metadata={"Date": None, "Creator": None})
