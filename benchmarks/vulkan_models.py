"""The six models on the Vulkan device: their errors against eager, and their speed against IREE's on the same driver.

The arguments name the models to race, and those need iree-import-onnx, iree-compile and iree-benchmark-module on PATH.
IREE's times leave out its inputs' upload and its results' download, and ours include both.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from printing import header, row
from six import MODELS

import tilewright as tw
from tilewright.api.hub import load_pretrained

TURNS = 3


class First(torch.nn.Module):
    def __init__(self, model, keywords):
        super().__init__()
        self.model, self.keywords = model, keywords
        self.names = [name for name, each in keywords.items() if torch.is_tensor(each)]

    def forward(self, *tensors):
        return self.model(**self.keywords | dict(zip(self.names, tensors, strict=True)))[0]


def iree(model, tensors, folder):
    """Gives what times one call."""
    torch.onnx.export(model, tensors, folder / "model.onnx", external_data=False, verbose=False)
    subprocess.run(["iree-import-onnx", "model.onnx", "-o", "model.mlir"], cwd=folder, check=True)
    flags = "--iree-hal-target-device=vulkan", "--iree-opt-level=O3", "--iree-input-demote-i64-to-i32"
    subprocess.run(["iree-compile", "model.mlir", *flags, "-o", "model.vmfb"], cwd=folder, check=True)
    for number, each in enumerate(tensors):
        each.numpy().tofile(folder / f"{number}.bin")
    command = ["iree-benchmark-module", "--module=model.vmfb", "--device=vulkan", "--function=main_graph"]
    command += ["--benchmark_format=json", "--benchmark_min_time=1x", "--benchmark_repetitions=2"]
    types = ("x".join([*map(str, x.shape), "f32" if x.is_floating_point() else "i64"]) for x in tensors)
    command += [f"--input={each}=@{number}.bin" for number, each in enumerate(types)]

    def seconds():
        timed = json.loads(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL))["benchmarks"][1]
        return timed["real_time"] * {"us": 1e-6, "ms": 1e-3}[timed["time_unit"]]

    return seconds


def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.no_grad()
def main(raced):
    header("Model", "Error", "A call, ms", "IREE's, ms", "Speed")
    for name in raced or MODELS:
        model = First(*load_pretrained(MODELS[name])).eval()
        tensors = tuple(model.keywords[each] for each in model.names)
        program, expected = tw.compile(model, tensors, target="vulkan", tune=False), model(*tensors)
        error = (program(*tensors) - expected).abs().max() / expected.abs().max()
        with tempfile.TemporaryDirectory() as folder:
            peers = [iree(model, tensors, Path(folder))] if raced else []
            turns = [[timed(lambda: program(*tensors)), *(each() for each in peers)] for _ in range(TURNS)]  # noqa: B023
        times = [f"{1000 * statistics.median(each):,.0f}" for each in zip(*turns, strict=True)]
        row(
            name,
            f"{error:.0e}",
            *times,
            *([f"{statistics.median(b / a for a, b in turns):.1f}×"] if raced else ["", ""]),
        )


if __name__ == "__main__":
    main(sys.argv[1:])
