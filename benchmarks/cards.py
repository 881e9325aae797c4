"""The six reference models compiled for a card: compile time, ttnn's verdict, and the simulator's accuracy and speed.

The verdicts need TTNN_PYTHON. The simulator is raced against the CPU target in turns, in one process.
"""

import os
import statistics
import time
from contextlib import ExitStack

import torch
from printing import header, row
from six import MODELS

import tilewright as tw
from tilewright.api.hub import load_pretrained
from tilewright.ir.chips import BOARDS
from tilewright.runtime.comparing import correlation
from tilewright.targets.tenstorrent.mock.judge import Judge
from tilewright.targets.tenstorrent.summary import summary_of

ROUNDS = 5


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def measure(name, judges):
    model, inputs = load_pretrained(name)
    card, seconds = timed(tw.compile, model, (), inputs, target="n150", device="sim")
    cpu, summary = tw.compile(model, (), inputs), summary_of(card._artifact.module)
    with torch.no_grad():
        pcc = correlation(card(**inputs)[0].numpy(), model(**inputs)[0].numpy())
    cpu(**inputs)
    ratio = statistics.median(timed(card, **inputs)[1] / timed(cpu, **inputs)[1] for _ in range(ROUNDS))
    verdicts = (tw.compile(model, (), inputs, target=board)._artifact.check(judge) for board, judge in judges.items())
    counts = len(summary.device_ops), len(summary.host_ops), summary.round_trips
    return (
        f"{seconds:.1f}",
        *map(str, counts),
        f"{pcc:.4f}",
        f"{ratio:.2f}×",
        *(str(each or "accepted") for each in verdicts),
    )


def main():
    with ExitStack() as stack:
        boards = BOARDS if "TTNN_PYTHON" in os.environ else {}
        judges = {board: stack.enter_context(Judge(chip.architecture)) for board, chip in boards.items()}
        header("Model", "Compile, s", "Card ops", "Host ops", "Round trips", "PCC", "Time over the CPU's", *judges)
        for label, name in MODELS.items():
            row(label, *measure(name, judges))


if __name__ == "__main__":
    main()
