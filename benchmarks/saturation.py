"""Races ``saturate=True`` against the defaults, on the six reference models and on three that have algebra to find.

Arguments choose models by name. Each compile is cold, and the one with the option goes first.
"""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from printing import header, row
from six import MODELS
from threads import speeds
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.api.hub import load_pretrained

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import models

OTHERS = {
    "RepVGG-A0": models.repvgg,
    "Linear attention": models.linear_attention,
    "MiniLM-L6 with LoRA, rank 64": partial(models.lora, 64, MODELS["MiniLM-L6"]),
    "SmolLM2-135M with LoRA, rank 64": partial(models.lora, 64, MODELS["SmolLM2-135M"]),
    "BERT-base with LoRA, rank 64": models.lora,
    "BERT-base with LoRA, rank 16": partial(models.lora, 16),
}


def load(name):
    if name in MODELS:
        return load_pretrained(MODELS[name])
    model, (x,) = OTHERS[name]()
    return model, {"input_ids" if "LoRA" in name else "input": x}


def compile_cold(model, inputs, **options):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"], start = folder, time.perf_counter()
        return tw.compile(model, (), inputs, tune=False, **options), time.perf_counter() - start


def main(names):
    compile_cold(torch.nn.Linear(2, 2), {"input": torch.ones(1, 2)})  # so that no row pays for the compiler's imports
    header("Model", "Speed", "Added to the compile, s", "Error", "Changed")
    for name in names or (*MODELS, *OTHERS):
        model, inputs = load(name)
        (ours, after), (plain, before) = (compile_cold(model, inputs, saturate=each) for each in (True, False))
        with torch.no_grad():
            found, expected = (tree_leaves(each(**inputs))[0] for each in (ours, model))
        error, is_changed = (found - expected).abs().max() / expected.abs().max(), "as it was" not in ours.changes()[-1]
        speed = speeds([plain, ours], inputs, 100)[1]
        row(name, f"{speed:.2f}×", f"{after - before:.1f}", f"{error:.0e}", "yes" if is_changed else "no")


if __name__ == "__main__":
    main(sys.argv[1:])
