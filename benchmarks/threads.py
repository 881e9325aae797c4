"""The speed of each count of threads, against one thread's. The programs take turns, call for call."""

import statistics
import time

from printing import header, row
from six import MODELS

import tilewright as tw
from tilewright.api.hub import load_pretrained

COUNTS = (1, 2, 32)


def speeds(programs, inputs, turns=30):
    """Of each against the first: the median of the ratios within a turn."""

    def seconds(program):
        start = time.perf_counter()
        program(**inputs)
        return time.perf_counter() - start

    times = [[seconds(program) for program in programs] for _ in range(turns)]
    return [statistics.median(turn[0] / turn[number] for turn in times) for number in range(len(programs))]


def main():
    header("Model", *(f"{count} threads" for count in COUNTS[1:]))
    for name in ("BERT-base", "ResNet-50"):
        model, inputs = load_pretrained(MODELS[name])
        programs = [tw.compile(model, (), inputs, threads=count, tune=False) for count in COUNTS]
        row(name, *(f"{speed:.2f}×" for speed in speeds(programs, inputs)[1:]))


if __name__ == "__main__":
    main()
