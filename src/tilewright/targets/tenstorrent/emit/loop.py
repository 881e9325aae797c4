"""The text of ``generate.py``, the loop around a prefill and a decode step."""

from collections.abc import Sequence
from importlib import resources

from tilewright.graph.to_torch.layout import listing
from tilewright.targets.tenstorrent.emit.source import ModelFile

_HEAD = '''"""Text generation on a Tenstorrent card, written by Tilewright.

device = generate.open_device()
try:
    new_tokens = generate.Generator(device)([prompt_tokens], max_new_tokens=32)
finally:
    ttnn.close_device(device)
"""

import importlib.util
from pathlib import Path

import torch
'''
_BODY = (resources.files("tilewright.targets.tenstorrent.emit") / "generate.py.txt").read_text()


def prepared_alike(prefill: ModelFile, decode: ModelFile) -> dict[str, str]:
    names = {fingerprint: name for name, fingerprint in decode.fingerprints.items()}
    return {name: names[fingerprint] for name, fingerprint in prefill.fingerprints.items() if fingerprint in names}


def loop_text(
    prefill: ModelFile,
    decode: ModelFile,
    max_length: int,
    stop_tokens: Sequence[int],
    switches: Sequence[int] = (),
    restarts: Sequence[int] = (),
    *,
    ragged: bool = True,
) -> str:
    same = [f'"{ours}": "{theirs}"' for ours, theirs in prepared_alike(prefill, decode).items()]
    lines = [
        f"MAX_LENGTH = {int(max_length)}",
        *listing("STOP_TOKENS = [", [str(int(token)) for token in stop_tokens], "]"),
        "# From each of these lengths on, the model has other rotary angles.",
        f"SWITCHES = {list(map(int, switches))}",
        "# At each of these, it fills its caches again from the whole text.",
        f"RESTARTS = {list(map(int, restarts))}",
        "# Whether the prompts of a batch may differ in length.",
        f"RAGGED = {bool(ragged)}",
        "# The functions of prefill.py that prepare weights as one of decode.py does.",
        *listing("SAME = {", same, "}"),
    ]
    return "\n".join([_HEAD, *lines, "", "", _BODY])
