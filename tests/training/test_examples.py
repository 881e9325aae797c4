"""The examples of training, run as their docstrings say."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    return done


def test_a_cnn_learns_the_digits_on_the_cpu_and_on_a_simulated_card(tmp_path):
    said = python(EXAMPLES / "train_digits.py", "--plot", tmp_path / "loss.png").stdout
    shares = {target: float(share) for target, share in re.findall(r"(\w+): ([\d.]+)%", said)}
    assert shares.keys() == {"cpu", "n150"} and min(shares.values()) >= 95
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_two_processes_reach_the_weights_of_one_with_the_doubled_batch(tmp_path):
    example, torchrun = EXAMPLES / "train_distributed.py", ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "TILEWRIGHT_CACHE_DIR": str(tmp_path / "code")}
    done = python(*torchrun, *loopback, example, "--save", tmp_path / "weights.pt", **environment)
    assert "eagerly" not in done.stderr
    assert sum(each.is_file() for each in (tmp_path / "code").rglob("*")) >= 2  # a program for each pass

    model, batches = runpy.run_path(example)["problem"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), model.state_dict())
