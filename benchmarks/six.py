"""Races the reference models, each in a process of its own, and prints Markdown tables.

With no first argument it takes the six at batch 1 and a 1024³ matmul; with ``batch`` the six at batch 8; and with
``others`` four more architectures. Any flags go to ``tilewright bench``. Each takes ten to twenty minutes, most of them
the other runtimes' compiles.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

from printing import header, row

MODELS = {
    "ResNet-50": "microsoft/resnet-50",
    "BERT-base": "google-bert/bert-base-uncased",
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "GPT-2": "openai-community/gpt2",
    "ViT-base": "google/vit-base-patch16-224",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
IMAGES = ("ResNet-50", "ViT-base")
EXAMPLES = Path(__file__).parent.parent / "examples" / "models.py"
BRIEFLY = ("--rounds", "5", "--peers", "inductor,onnxruntime,openvino")
SETS = {
    "six": {name: [f"hf:{model}"] for name, model in MODELS.items()},
    "batch": {
        name: [f"hf:{model}", "--shape", "8x3x224x224" if name in IMAGES else "8x128", *BRIEFLY]
        for name, model in MODELS.items()
    },
    "others": {
        "MobileNetV2": [f"{EXAMPLES}:mobilenet"],
        "ConvNeXt-T": [f"{EXAMPLES}:convnext"],
        "Whisper-tiny": ["hf:openai/whisper-tiny"],
        "wav2vec 2.0": ["hf:facebook/wav2vec2-base-960h"],
    },
}


def bench(*arguments):
    command = [sys.executable, "-m", "tilewright", "bench", "--cold", "--json", "--tune", "false", *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["runtimes"]


def ratios(race, key="median_ms"):
    return {peer: each[key] / race["tilewright"][key] for peer, each in race.items() if peer != "tilewright"}


def main(arguments):
    chosen, flags = (arguments[0], arguments[1:]) if arguments[:1] and arguments[0] in SETS else ("six", arguments)
    races, table = {}, []
    for name, source in SETS[chosen].items():
        race = races[name] = bench(*source, *flags)
        ours, found = race["tilewright"], ratios(race)
        table.append(found := found | {"Fastest peer": min(found.values())})
        if len(table) == 1:
            header("Model", "Tilewright, ms", "Of FMA peak", *found, "Error")
        cells = (f"{found[peer]:.2f}×" if peer in found else "" for peer in table[0])
        row(name, f"{ours['median_ms']:.1f}", f"{ours['share_of_peak']:.0%}", *cells, f"{ours['error'] or 0:.0e}")
    means = (statistics.geometric_mean(each[peer] for each in table if peer in each) for peer in table[0])
    row("Geometric mean", "", "", *(f"{mean:.2f}×" for mean in means), "")
    if chosen == "six":
        matmul = bench(f"{EXAMPLES}:matmul", *flags, "--peers", "eager")
        speed, share = ratios(matmul)["eager"], matmul["tilewright"]["share_of_peak"]
        print(f"\n1024³ matmul: {speed:.2f}× torch.mm, {share:.0%} of peak")
    if timed := {name: race for name, race in races.items() if "inductor" in race}:
        print()
        header("Model", "Tilewright, s", "Inductor, s", "Ratio")
    for name, race in timed.items():
        seconds = (f"{race[each]['compile_seconds']:.1f}" for each in ("tilewright", "inductor"))
        row(name, *seconds, f"{ratios(race, 'compile_seconds')['inductor']:.1f}×")


if __name__ == "__main__":
    main(sys.argv[1:])
