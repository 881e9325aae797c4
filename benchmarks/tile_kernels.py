"""Times the tile simulator, and shows what fuse_kernels does to the six models on n150. It needs TTNN_PYTHON."""

import statistics
import sys
from pathlib import Path

import torch
from cards import ROUNDS, timed
from printing import header, row
from six import MODELS

import tilewright as tw
from tilewright.api.hub import load_pretrained
from tilewright.runtime.comparing import correlation
from tilewright.targets.tenstorrent.mock.judge import Judge

sys.path.insert(0, str(Path(__file__).parents[1] / "examples/kernels"))

import matmul
import matmul_multicast


def simulator():
    """With the compile, and every check."""
    a, b = torch.randn(2, 512, 512).bfloat16()
    kernels = {"one core": matmul.matmul, "8×8 cores": matmul_multicast.matmul}
    rounds = [[timed(kernel, a, b)[1] for kernel in kernels.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(kernels, zip(*rounds, strict=True), strict=True):
        print(f"A 512³ matmul on {name}: {statistics.median(seconds):.1f} s, and at most {max(seconds):.1f} s")


def fusion(name, judge):
    model, inputs = load_pretrained(name)
    plain, fused = (tw.compile(model, (), inputs, target="n150", device="sim", fuse_kernels=x) for x in (False, True))
    with torch.no_grad():
        pcc = correlation(fused(**inputs)[0].numpy(), model(**inputs)[0].numpy())
    before, after = plain.report().to_json(), fused.report().to_json()
    ratio = after["estimated_seconds"] / before["estimated_seconds"]
    verdict = str(fused._artifact.check(judge) or "accepted")
    return str(before["device_ops"]), str(after["device_ops"]), f"{ratio:.2f}×", f"{pcc:.4f}", verdict


def main():
    simulator()
    header("Model", "Card ops", "Fused", "Estimated time", "PCC", "ttnn")
    with Judge("wormhole_b0") as judge:
        for label, name in MODELS.items():
            row(label, *fusion(name, judge))


if __name__ == "__main__":
    main()
