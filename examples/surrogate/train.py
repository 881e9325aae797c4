"""Trains a small network to stand in for a costly material law, and writes it as C++ for heat.cpp to call.

python train.py [openmp or raja] && cmake -B build && cmake --build build && build/heat
"""

import sys

import torch
from torch import nn

import tilewright as tw


def law(cell):
    """A conductivity, from a cell's temperature and density. heat.cpp has the same, to compare with."""
    temperature, density = cell.unbind(-1)
    return (0.2 + 0.6 * density * torch.exp(-2 * temperature) + 0.2 * temperature**2).unsqueeze(-1)


torch.manual_seed(0)
network = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
cells, optimizer = (
    torch.rand(1024, 2),
    torch.optim.LBFGS(network.parameters(), max_iter=200, line_search_fn="strong_wolfe"),
)


def loss():
    optimizer.zero_grad()
    (error := nn.functional.mse_loss(network(cells), law(cells)) * 1e3).backward()
    return error


optimizer.step(loss)
tw.compile(network, torch.rand(2), target=sys.argv[1] if sys.argv[1:] else "openmp").emit("generated/conductivity.cpp")
