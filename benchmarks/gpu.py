"""On an NVIDIA GPU, in bf16: races the six reference models and SmolLM2's decoding, and prints Markdown tables.

The peers are Inductor with CUDA graphs, and ``transformers`` with a static cache, which it compiles. Tilewright runs
both as it does by default and with ``freeze=True``, since neither peer looks for changed weights.
"""

import statistics
import time

import torch
from generation import tokens_a_second
from printing import header, row
from six import MODELS
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.api.hub import load_causal
from tilewright.api.sources import open_source

TURNS, CALLS = 10, 20


def medians(runs):
    seconds = [[] for _ in runs]
    for _ in range(TURNS):
        for run, times in zip(runs, seconds, strict=True):
            for _ in range(CALLS):
                start = time.perf_counter()
                run()
                torch.cuda.synchronize()
                times.append(time.perf_counter() - start)
    return list(map(statistics.median, seconds))


def on_gpu(x, batch):
    if not torch.is_tensor(x):
        return x
    return x.expand(batch, *x.shape[1:]).to("cuda", torch.bfloat16 if x.is_floating_point() else x.dtype).contiguous()


def race(name, batch):
    source = open_source(f"hf:{MODELS[name]}", None)
    model, given = source.eager().to("cuda", torch.bfloat16), {k: on_gpu(x, batch) for k, x in source.kwargs.items()}
    programs = [tw.compile(model, (), given, target="cuda", freeze=freeze) for freeze in (False, True)]
    peer = torch.compile(model, mode="reduce-overhead", dynamic=False)
    ours, frozen, theirs = medians([lambda each=each: each(**given) for each in (*programs, peer)])
    pair = torch.stack([tree_leaves(each(**given))[0].flatten().double() for each in (programs[0], model)])
    speeds = theirs / ours, theirs / frozen
    row(name, str(batch), f"{ours * 1e3:.3f}", *(f"{x:.2f}×" for x in speeds), f"{torch.corrcoef(pair)[0, 1]:.5f}")
    torch.compiler.reset()
    return speeds


def decode():
    model, prompt = load_causal(MODELS["SmolLM2-135M"]).to("cuda", torch.bfloat16), torch.arange(100, 116).cuda()[None]
    runs = (
        tw.compile_generator(model, target="cuda"),
        lambda *x, **y: model.generate(*x, **y, cache_implementation="static"),
    )
    turns = [[tokens_a_second(each, prompt) for each in runs] for _ in range(TURNS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(f"\nSmolLM2 decodes {ours:.0f} tokens a second, which is {ours / theirs:.2f}× transformers")


@torch.no_grad()
def main():
    print(torch.cuda.get_device_name(), end="\n\n")
    header("Model", "Batch", "Tilewright, ms", "Against Inductor", "Frozen", "Correlation with eager")
    for batch in 1, 32:
        speeds = [race(name, batch) for name in MODELS]
        row(
            "Geometric mean",
            str(batch),
            "",
            *(f"{statistics.geometric_mean(x):.2f}×" for x in zip(*speeds, strict=True)),
            "",
        )
    decode()


if __name__ == "__main__":
    main()
