"""What a call spends on seeing whether its model has changed. The checks are timed after a call, with cold caches."""

import statistics
import time
import warnings
from unittest.mock import patch

from printing import header, row
from six import MODELS

import tilewright as tw
from tilewright.api.hub import load_pretrained
from tilewright.runtime import pages


def milliseconds(name, turns=20):
    """The medians of a call, of its check of the Python state, and of its check of the weights."""
    model, inputs = load_pretrained(MODELS[name])
    program = tw.compile(model, (), inputs, tune=False)
    parts = lambda: program(**inputs), program._current, lambda: program._executable.bind_weights(program._weights)

    def timed(part):
        start = time.perf_counter()
        part()
        return 1e3 * (time.perf_counter() - start)

    turn_times = [[timed(parts[number]) for number in (0, 1, 2)] for _ in range(turns)]
    return map(statistics.median, zip(*turn_times, strict=True))


def main():
    header("Model", "Call, ms", "Python state, ms", "Weights, ms", "Share of the call", "Weights, if read, ms")
    for name in MODELS:
        call, state, weights = milliseconds(name)
        with patch.object(pages, "track", return_value=None), warnings.catch_warnings(action="ignore"):
            *_, read = milliseconds(name, turns=5)
        row(name, f"{call:.1f}", f"{state:.2f}", f"{weights:.2f}", f"{(state + weights) / call:.1%}", f"{read:.0f}")


if __name__ == "__main__":
    main()
