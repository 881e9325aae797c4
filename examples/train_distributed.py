"""Trains a compiled model in several processes, each on its share of every batch.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH, STEPS = 32, 20


def problem():
    """The same model and the same batches in every process."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4))
    inputs = torch.randn(STEPS, BATCH, 16)
    return model, zip(inputs, (inputs @ torch.randn(16, 4)).argmax(-1), strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", help="a file for the trained weights")
    given = parser.parse_args()

    dist.init_process_group("gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    model, batches = problem()
    # torchrun leaves each process one thread of torch's. With more, the processes would fight over the cores.
    options = {"threads": torch.get_num_threads()}
    shared = DistributedDataParallel(torch.compile(model, backend="tilewright", options=options))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    for number, (x, y) in enumerate(batches, 1):
        optimizer.zero_grad()
        loss = F.cross_entropy(shared(x[rank::processes]), y[rank::processes])
        loss.backward()
        optimizer.step()
        if rank == 0 and number % 5 == 0:
            print(f"step {number}: loss {loss.item():.3f} on the first process's share")
    if rank == 0 and given.save:
        torch.save(model.state_dict(), given.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
