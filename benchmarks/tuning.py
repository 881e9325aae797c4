"""A minute of tuning from three starts, each raced against the default schedules. The argument names the model."""

import os
import re
import sys
import tempfile

from printing import header, row
from six import MODELS
from threads import speeds

import tilewright as tw
from tilewright.api.hub import load_pretrained


def poor(text):
    """Every knob at its smallest choice."""
    return re.sub(r"value = \d+, choices = \[(\d+)", r"value = \1, choices = [\1", text)


def disguised(text):
    """With other names for the knobs, the search cannot try the machine's default values."""
    names = "|".join(set(re.findall(r'knob name = "(\w+)"', text)))
    return re.sub(r'"[^"\n]*"', lambda quoted: re.sub(rf"\b({names})\b", r"my_\1", quoted[0]), text)


def main(name="MiniLM-L6"):
    model, inputs = load_pretrained(MODELS[name])
    default = tw.compile(model, (), inputs, tune=False)
    text = poor(default.ir("schedule"))
    header("Start", "Before", "After")
    for start, schedule in {"The default": None, "Poor": text, "Poor, with its knobs renamed": disguised(text)}.items():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TILEWRIGHT_TUNING_FILE"] = f"{folder}/tuning.json"
            programs = [tw.compile(model, (), inputs, schedule=schedule, tune=tune) for tune in (False, "60s")]
        row(start, *(f"{speed:.2f}×" for speed in speeds([default, *programs], inputs, 60)[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
