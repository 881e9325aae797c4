"""Finds the communities of a generated graph with Kipf and Welling's graph convolution network.

Eager PyTorch trains it on one graph. The compiled network then labels another, and is checked against eager.
"""

import argparse
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw

NODES, CLASSES, FEATURES = 2000, 4, 32


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(FEATURES, 64), nn.Linear(64, CLASSES)

    def forward(self, adjacency, x):
        return adjacency @ self.second((adjacency @ self.first(x)).relu())


def communities():
    """Gives a normalized adjacency matrix, features that only hint at each node's class, and the classes."""
    labels = torch.randint(CLASSES, (NODES,))
    edges = torch.randint(NODES, (2, 16 * NODES))
    edges = edges[:, (labels[edges[0]] == labels[edges[1]]) | (torch.rand(edges.shape[1]) < 0.1)]
    edges = torch.cat([edges, edges.flip(0), torch.arange(NODES).expand(2, -1)], 1)
    weights = edges[0].bincount()[edges].prod(0).rsqrt()
    adjacency = torch.sparse_coo_tensor(edges, weights, (NODES, NODES), check_invariants=True).to_sparse_csr()
    return adjacency, F.one_hot(labels, FEATURES) + torch.randn(NODES, FEATURES), labels


def train(model, adjacency, x, labels):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(adjacency, x), labels).backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu", help="another, such as n150, leaves the sparse products to its host")
    target = parser.parse_args().target
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.manual_seed(0)
    model, (adjacency, x, labels) = Network(), communities()
    train(model, adjacency, x, labels)

    with torch.no_grad():
        program = tw.compile(model.eval(), (adjacency, x), target=target)
        adjacency, x, labels = communities()  # it has another number of edges
        scores, expected = program(adjacency, x), model(adjacency, x)
    right, alone = ((each.argmax(1) == labels).float().mean() for each in (scores, x[:, :CLASSES]))
    error = (scores - expected).abs().max() / expected.abs().max()
    print(f"graph:      {NODES:,} nodes, {len(adjacency.values()):,} entries")
    print(f"accuracy:   {right:.1%}, where a node's own features give {alone:.1%}")
    print(f"difference: {error:.1e} of eager's largest score")
    return 0 if error <= (1e-5 if target == "cpu" else 2e-2) else "the scores differ"


if __name__ == "__main__":
    sys.exit(main())
