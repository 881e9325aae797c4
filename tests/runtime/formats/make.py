"""Writes the sample of the current format. The sample of a released version is never written again."""

from pathlib import Path

import torch

import tilewright as tw
from tilewright.runtime.saved import FORMAT_VERSION

MODEL = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)
        self.linear.weight.data = torch.randint(-4, 5, (2, 3)).float()
        self.linear.bias.data = torch.randint(-4, 5, (2,)).float()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, *, scale, log):
        torch._assert_async(x.isfinite().all(), "x must be finite")
        y = self.linear(x.contiguous().add_(0)) * scale
        log["last"] = y[0]
        self.total.add_(y.sum(0))
        return {"y": y, "summary": (y.argmax(1), [self.total + 0, None])}
"""

if __name__ == "__main__":
    torch.manual_seed(0)
    names = {"torch": torch}
    exec(compile(MODEL, "model.py", "exec"), names)  # so that the locations hold no path of this machine
    program = tw.compile(names["Model"](), (torch.zeros(2, 3),), {"scale": 2, "log": {}})
    program.save(Path(__file__).with_name(f"v{FORMAT_VERSION}.tw"))
