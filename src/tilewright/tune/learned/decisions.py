"""One decision, as an agent sees it: a graph, a place in that, what has been chosen, and what may be."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tilewright.tune.learned.graphs import Features, Graph

#: Of one knob; of the knobs that have been set, the latest; and what is told of each value.
MOST_CHOICES, REMEMBERED, CHOICE_FEATURES = 32, 16, 41


class DecisionStage(IntEnum):
    #: Which passes run, in what order, with what options.
    PASSES = 0
    #: Tiles, the order of loops, and which are parallel.
    LOOPS = 1
    #: Vectors, unrolling and prefetches.
    BODIES = 2


class Decision(NamedTuple):
    stage: DecisionStage
    graph: Graph
    #: The node of the knob, and a row for each of its choices.
    focus: int = 0
    choices: Features = np.zeros((0, CHOICE_FEATURES), np.float32)
    #: The node of each of this kernel's knobs that has been set, with the row of the choice that it was given.
    settled: Sequence[tuple[int, Features]] = ()
    #: The numbers of the actions that have run passes.
    passes: Sequence[int] = ()

    def arrays(self, pass_actions: int) -> dict[str, Any]:
        """All but the graph, in sizes that are the same for every decision."""
        choices = np.zeros((MOST_CHOICES, CHOICE_FEATURES), np.float32)
        choices[: len(self.choices)] = self.choices
        nodes, settled = np.zeros(REMEMBERED, np.int64), np.zeros((REMEMBERED, CHOICE_FEATURES), np.float32)
        for row, (node, chosen) in enumerate(self.settled[::-1][:REMEMBERED]):
            nodes[row], settled[row] = node, chosen
        return {
            "stage": np.eye(len(DecisionStage), dtype=np.float32)[self.stage],
            "focus": np.array([self.focus]),
            "choices": choices,
            "settled_nodes": nodes,
            "settled": settled,
            "passes": np.isin(np.arange(pass_actions), self.passes).astype(np.float32),
        }
