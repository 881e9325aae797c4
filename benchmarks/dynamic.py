"""What shapes that vary cost: sentences of mixed lengths through MiniLM, and run-time sizes against fixed ones.

``traffic`` takes about two minutes, and ``six`` about four. With no argument it runs both.
"""

import os
import random
import re
import sys
import time
from pydoc_data.topics import topics

import torch
import transformers
from printing import header, row
from six import IMAGES, MODELS
from threads import speeds
from torch.export import Dim

import tilewright as tw
from tilewright.api.hub import load_pretrained
from tilewright.runtime.arrays import difference

SENTENCES, BATCH = 200, 8


def sentences():
    """From Python's own manual."""
    found = re.findall(r"[A-Z][^.]{10,600}\.(?= )", " ".join(" ".join(topics.values()).split()))
    return random.Random(0).sample(sorted(set(found)), SENTENCES)


def seconds(run, request):
    start = time.perf_counter()
    run(request)
    return time.perf_counter() - start


def first_pass(label, ours, eager, requests):
    """Each request goes to eager, then to Tilewright for the first time, and then to it again."""
    times = [[seconds(run, request) for run in (eager, ours, ours)] for request in requests]
    theirs, first, _ = map(sum, zip(*times, strict=True))
    stall = max(first - again for _, first, again in times)
    row(label, f"{first:.2f}", f"{theirs / first:.2f}×", f"{stall * 1e3:.0f}")


def traffic():
    name, texts = MODELS["MiniLM-L6"], sentences()
    model, tokenizer = transformers.AutoModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)

    def batches(size):
        groups = (texts[start : start + size] for start in range(0, len(texts), size))
        return [dict(tokenizer(group, padding=True, truncation=True, return_tensors="pt")) for group in groups]

    example, dims = batches(2)[0], {0: Dim("batch", min=1, max=64), 1: Dim("length", min=2, max=512)}
    header("Requests", "First pass, s", "Speed against eager", "Longest stall, ms")
    for size in 1, BATCH:
        program = tw.compile(model, (), example, dynamic_shapes=dict.fromkeys(example, dims), tune=False)
        first_pass(f"{size} at a time", lambda x, p=program: p(**x), lambda x: model(**x), batches(size))
    eager, compiled = (transformers.pipeline("feature-extraction", name, return_tensors=True) for _ in range(2))
    compiled.model.forward = torch.compile(compiled.model.forward, backend="tilewright")
    compiled(["Dynamo traces this.", "It traces this too, for any length."])
    first_pass("A pipeline under `torch.compile`", compiled, eager, texts)


def six():
    header("Model", "What varies", "Compile, s", "Speed against fixed sizes", "Error")
    for label, name in MODELS.items():
        model, inputs = load_pretrained(name)
        others = {"ResNet-50": {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, "ViT-base": {}}.get(label, {1: Dim.DYNAMIC})
        dims, start = dict.fromkeys(inputs, {0: Dim.DYNAMIC} | others), time.perf_counter()
        general = tw.compile(model, (), inputs, dynamic_shapes=dims, tune=False)
        took, fixed = time.perf_counter() - start, tw.compile(model, (), inputs, tune=False)
        speed, error = (
            speeds([fixed, general], inputs, turns=15)[1],
            difference(*([each(**inputs)[0]] for each in (general, model))),
        )
        varies = "Batch" + (", height and width" if label in IMAGES else ", length") * bool(others)
        row(label, varies, f"{took:.1f}", f"{speed:.2f}×", f"{error:.0e}")


if __name__ == "__main__":
    os.environ["TILEWRIGHT_CACHE_MB"] = "0"
    with torch.no_grad():
        for part in sys.argv[1:] or ["traffic", "six"]:
            {"traffic": traffic, "six": six}[part]()
