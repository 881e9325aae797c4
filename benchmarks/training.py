"""Races a compiled step against eager PyTorch and Inductor, and measures the peak memory of each. Linux only."""

import argparse
import copy
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from printing import header, row

import tilewright as tw
from tilewright.cli.race import Runner

BATCH = 8


def resnet18(dropout):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    example = torch.randn(BATCH, 3, 224, 224), torch.randint(1000, (BATCH,))
    return model, example, lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=1e-4)


def minilm(dropout):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = transformers.BertForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", **rates
    )
    example = torch.randint(model.config.vocab_size, (BATCH, 128)), torch.randint(2, (BATCH,))
    return model, example, lambda parameters: torch.optim.AdamW(parameters, 2e-5)


CASES = {"ResNet-18": (resnet18, 0), "MiniLM-L6": (minilm, 0), "MiniLM-L6, dropout 0.1": (minilm, 0.1)}


def loss_of(result, target):
    return F.cross_entropy(result.logits, target)


def by_autograd(forward, update, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        (loss := loss_of(forward(x), y)).backward()
        update()
        return loss.detach()

    return step


RUNTIMES = {
    "Eager": lambda model, optimizer, _: by_autograd(model, optimizer.step, optimizer),
    "Inductor": lambda model, optimizer, _: by_autograd(torch.compile(model), torch.compile(optimizer.step), optimizer),
    "torch.compile": lambda model, optimizer, _: by_autograd(
        torch.compile(model, backend="tilewright"), optimizer.step, optimizer
    ),
    "torch.compile, with the optimizer": lambda model, optimizer, _: by_autograd(
        *(torch.compile(each, backend="tilewright") for each in (model, optimizer.step)), optimizer
    ),
    "compile_step": lambda model, optimizer, example: tw.compile_step(model, loss_of, optimizer, example),
}


def built(case):
    torch.manual_seed(0)
    make, dropout = CASES[case]
    model, example, optimizer_for = make(dropout)
    return model.train(), example, optimizer_for


def started(runtime, model, example, optimizer_for):
    """After two steps, since an optimizer's first differs from the rest. Also gives the second loss."""
    start, step = time.perf_counter(), RUNTIMES[runtime](model, optimizer_for(model.parameters()), example)
    losses = [float(step(*example)) for _ in range(2)]
    return Runner(runtime, lambda: step(*example), time.perf_counter() - start), losses[-1]


def status(key):
    return (
        next(
            int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key)
        )
        / 1024
    )


def peak_memory(case, runtime):
    """In MiB, of the whole process: from its start, and over five more steps once the compiler's garbage is gone."""
    runner, _ = started(runtime, *built(case))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    at_first = status("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(5):
        runner.run()
    return max(at_first, status("VmHWM")), status("VmHWM")


def race(case, runtimes, rounds):
    model, example, optimizer_for = built(case)
    torch.compiler.reset()
    runners, losses = zip(
        *(started(each, copy.deepcopy(model), example, optimizer_for) for each in runtimes), strict=True
    )
    for _ in range(rounds):
        for runner in runners:
            runner.take_turn()
    for runner, loss in zip(runners, losses, strict=True):
        with tempfile.TemporaryDirectory() as empty:  # so that the compile counts
            command = [sys.executable, __file__, "--case", case, "--memory-of", runner.name]
            measured = subprocess.check_output(command, env=os.environ | {"TILEWRIGHT_CACHE_DIR": empty})
        times = (
            f"{runner.median * 1e3:.0f}",
            f"{runners[0].median / runner.median:.2f}×",
            f"{runner.compile_seconds:.1f}",
        )
        row(
            case,
            runner.name,
            *times,
            f"{loss:.4f}",
            *(f"{each:,.0f}" for each in json.loads(measured.splitlines()[-1])),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--runtime", choices=RUNTIMES, action="append")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--memory-of", choices=RUNTIMES, help=argparse.SUPPRESS)
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if given.memory_of:
        print(json.dumps(peak_memory(given.case[0], given.memory_of)))
        return
    header("Model", "Runtime", "Step, ms", "Speed", "First two steps, s", "Second loss", "Peak, MiB", "Later peak, MiB")
    for case in given.case or CASES:
        race(case, given.runtime or list(RUNTIMES), given.rounds)


if __name__ == "__main__":
    main()
