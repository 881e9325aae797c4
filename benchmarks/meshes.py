"""BERT-base on an n300, by batch and by tensor: ttnn's verdict, the traffic, and the simulator against one chip.

The verdicts need TTNN_PYTHON.
"""

import os
from contextlib import nullcontext

import torch
import transformers
from six import row

import tilewright as tw
from tilewright.runtime.comparing import correlation
from tilewright.targets.tenstorrent.mock.judge import Judge

MODEL, TOKENS = "google-bert/bert-base-uncased", 128
TEXTS = [
    "A compiler turns a model into calls that a card can run, and plans where each tensor lives. " * 8,
    "The second text is shorter than the first, so its mask hides some padding. " * 4,
]


def measure(model, inputs, shard, judge):
    program = tw.compile(model, (), inputs, target="n300", device="sim", shard=shard)
    facts = program.report().to_json()
    figures = [
        str(facts["collectives"]),
        *(f"{facts[name] / 2**20:.1f}" for name in ("collective_bytes", "weight_bytes")),
        f"{facts['estimated_seconds'] * 1e3:.1f}",
        str(program._artifact.check(judge) or "accepted") if judge else "",
    ]
    return program(**inputs)[0].numpy(), figures


def main():
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = dict(tokenizer(TEXTS, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"))
    with torch.no_grad():
        eager = model(**inputs)[0].numpy()
    one_chip = tw.compile(model, (), inputs, target="n150", device="sim")(**inputs)[0].numpy()
    headings = "shard", "PCC with one chip", "PCC with torch", "Collectives", "Sent, MiB", "Weights, MiB"
    row(*headings, "Estimate, ms", "check")
    row(*["---"] * (len(headings) + 2))
    with Judge("wormhole_b0", (1, 2)) if "TTNN_PYTHON" in os.environ else nullcontext() as judge:
        for shard in (None, "batch", "tensor"):
            result, figures = measure(model, inputs, shard, judge)
            row(shard or "none", *(f"{correlation(result, other):.5f}" for other in (one_chip, eager)), *figures)


if __name__ == "__main__":
    main()
