"""Writes a sample of a saved step. The sample of a released version is never written again."""

from pathlib import Path

from tilewright.runtime.saved import FORMAT_VERSION

SCRIPT = """
import torch
import tilewright as tw

model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 2), torch.nn.Flatten())
for parameter in model.parameters():
    parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
optimizer, example = torch.optim.SGD(model.parameters(), 0.1, 0.5), (torch.zeros(2, 1, 3, 3), torch.zeros(2, 8))
keywords = {"target": "n300", "shard": "batch", "device": "sim", "memory_budget": "1MiB"}
tw.compile_step(model, torch.nn.functional.mse_loss, optimizer, example, **keywords).save(path)
"""

if __name__ == "__main__":
    path = Path(__file__).with_name(f"step-v{FORMAT_VERSION}.tw")
    exec(compile(SCRIPT, "train.py", "exec"), {"__name__": "train", "path": path})  # no location has this folder's path
