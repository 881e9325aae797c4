"""The agents: a head for each stage, over one message-passing network."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.nn import GATv2Conv, global_max_pool, global_mean_pool

from tilewright.tune.learned.decisions import CHOICE_FEATURES, MOST_CHOICES, DecisionStage
from tilewright.tune.learned.graphs import NODE_FEATURES, Edge, Graph

_ATTENTION_HEADS = 4


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class Encoder(nn.Module):
    """With no layers, each node sees only its own features."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.first = _perceptron(NODE_FEATURES, width, width)
        settings = {"heads": _ATTENTION_HEADS, "edge_dim": 2 * len(Edge), "add_self_loops": False}
        self.layers = nn.ModuleList(GATv2Conv(width, width // _ATTENTION_HEADS, **settings) for _ in range(layers))
        self.updates = nn.ModuleList(_perceptron(2 * width, width, width) for _ in range(layers))

    def forward(self, graphs: Sequence[Graph]) -> tuple[Tensor, Tensor, Tensor]:
        """A row for every node; the first row of each graph; and a row for each graph as a whole."""
        counts = np.array([len(each.nodes) for each in graphs])
        starts = counts.cumsum() - counts
        ends = torch.from_numpy(np.concatenate([x.ends + start for x, start in zip(graphs, starts, strict=True)])).T
        kinds = torch.from_numpy(np.concatenate([each.kinds for each in graphs]))
        both_ways, labels = (
            torch.cat([ends, ends.flip(0)], 1),
            torch.eye(2 * len(Edge))[torch.cat([kinds, kinds + len(Edge)])],
        )
        nodes = self.first(torch.from_numpy(np.concatenate([each.nodes for each in graphs])))
        for layer, update in zip(self.layers, self.updates, strict=True):
            nodes = nodes + update(torch.cat([nodes, layer(nodes, both_ways, labels)], 1))
        owners = torch.from_numpy(np.arange(len(graphs)).repeat(counts))
        wholes = torch.cat([pool(nodes, owners, len(graphs)) for pool in (global_mean_pool, global_max_pool)], 1)
        return nodes, torch.from_numpy(starts), wholes


class KnobHead(nn.Module):
    """Scores each choice by what it does, so that one head serves every knob."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.context, self.choice = nn.Linear(2 * width, width), nn.Linear(CHOICE_FEATURES, width)
        self.score = nn.Sequential(nn.ReLU(), _perceptron(width, width, 1))

    def forward(self, context: Tensor, choices: Tensor) -> Tensor:
        owner, number = choices[..., 0].nonzero(as_tuple=True)  # most rows are padding
        scores = self.score(self.context(context)[owner] + self.choice(choices[owner, number]))[:, 0]
        return torch.zeros(len(context), MOST_CHOICES).index_put((owner, number), scores)


class Network(nn.Module):
    def __init__(self, pass_actions: int, width: int, layers: int) -> None:
        super().__init__()
        self.encoder, self.settled = Encoder(width, layers), _perceptron(width + CHOICE_FEATURES, width, width)
        self.context = nn.Sequential(_perceptron(5 * width + len(DecisionStage), 2 * width, 2 * width), nn.ReLU())
        self.passes = _perceptron(2 * width + pass_actions, width, pass_actions)
        self.loops, self.bodies, self.value = KnobHead(width), KnobHead(width), _perceptron(2 * width, width, 1)

    def forward(self, encoded: Sequence[Tensor], which: Tensor, seen: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For a batch of decisions, each on the graph of that number: the logits of the actions, and the value."""
        nodes, starts, wholes = encoded
        first, is_set = starts[which, None], seen["settled"][..., :1]
        settled = torch.cat([nodes[first + seen["settled_nodes"].long()], seen["settled"]], 2)
        settled = self.settled(settled) * is_set
        focus = nodes[first + seen["focus"].long()][:, 0]
        context = self.context(torch.cat([wholes[which], focus, settled[:, 0], settled.sum(1) / 4, seen["stage"]], 1))
        heads = ((self.loops, DecisionStage.LOOPS), (self.bodies, DecisionStage.BODIES))
        knobs = sum(head(context, seen["choices"] * seen["stage"][:, stage, None, None]) for head, stage in heads)
        passes = self.passes(torch.cat([context, seen["passes"]], 1))
        return torch.cat([passes, knobs], 1), self.value(context)  # type: ignore[list-item]
