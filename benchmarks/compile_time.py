"""A warm compile against a bare export, and compile time against depth. Each figure comes from a fresh process."""

import os
import subprocess
import sys
import tempfile
import time

from printing import header, row
from six import MODELS


def measure(what, source):
    import torch
    import transformers

    import tilewright as tw
    from tilewright.api.hub import example_inputs, load_pretrained

    if source.isdigit():
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 1000}
        model = transformers.LlamaModel(
            transformers.LlamaConfig(num_hidden_layers=int(source), use_cache=False, **sizes)
        )
        inputs = example_inputs(model.eval())
        tw.compile(torch.relu, (torch.ones(1),))  # so that imports do not flatter the ratio
    else:
        model, inputs = load_pretrained(source)
    start = time.perf_counter()
    torch.export.export(model, (), inputs) if what == "export" else tw.compile(model, (), inputs)
    print(time.perf_counter() - start)


def main():
    with tempfile.TemporaryDirectory() as cache:

        def seconds(what, source):
            environment = os.environ | {"TILEWRIGHT_CACHE_DIR": cache}
            return float(subprocess.check_output([sys.executable, __file__, what, source], env=environment))

        header("Model", "Export, s", "Cold, s", "Warm, s", "Warm less export, s")
        for name, model in MODELS.items():
            export, cold, warm = seconds("export", model), seconds("compile", model), seconds("compile", model)
            row(name, *(f"{each:.1f}" for each in (export, cold, warm, warm - export)))
        shallow, deep = seconds("compile", "10"), seconds("compile", "100")
        print(f"\nA Llama of 10 layers: {shallow:.1f} s; of 100: {deep:.1f} s ({deep / shallow:.1f}×)")


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
