"""Generation for a card: on the simulator against torch, and the emitted loop on real ttnn."""

import json
import os
import runpy
import subprocess

import pytest
import torch
from commands import report
from generation.models import long_rope, padded, small

import tilewright as tw
from tilewright.targets.tenstorrent.generation import simulated_module


@pytest.fixture(scope="module")
def model():
    return small("llama", hidden_size=128, head_dim=64, num_hidden_layers=1)


@pytest.fixture(scope="module")
def generator(model):
    return tw.compile_generator(model, target="n150", device="sim")


def lowest_correlation(generator, model):
    """Of the logits, over the steps of a fixed text."""
    text = padded(40, 37)

    def forced(before, scores):
        return torch.nn.functional.one_hot(text["input_ids"][:, before.shape[1]], scores.shape[1]).float()

    prompts = {name: x[:, :20] for name, x in text.items()}
    keywords = {
        "max_new_tokens": 20,
        "logits_processor": [forced],
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    ours, theirs = (torch.cat(each(**prompts, **keywords).logits) for each in (generator, model.generate))
    return min(torch.corrcoef(torch.stack(pair))[0, 1] for pair in zip(ours, theirs, strict=True))


def test_logits_at_each_step_of_a_fixed_text(generator, model):
    assert lowest_correlation(generator, model) > 0.99


CHANGING = {
    "window": lambda: small("mistral", num_hidden_layers=1),
    "switch": lambda: long_rope("llama", 27, num_hidden_layers=1),
    "restart": lambda: long_rope("phi3", 27, num_hidden_layers=1),
}


@pytest.mark.sample("switch")
@pytest.mark.parametrize("name", CHANGING)
def test_logits_past_a_window_or_a_switch(name):
    model = CHANGING[name]()
    assert lowest_correlation(tw.compile_generator(model, target="n150", device="sim"), model) > 0.99


def test_the_emitted_loop_fills_its_caches_again_at_a_switch(tmp_path):
    model, text = CHANGING["restart"](), padded(31)["input_ids"]
    generator = tw.compile_generator(model, 32, target="n150", device="sim")
    generator.emit(tmp_path)
    decode, prefill = (simulated_module(generator._steps.loaded(1, tokens, 32)) for tokens in (1, 32))
    loop = runpy.run_path(str(tmp_path / "generate.py"))["Generator"](None, {}, decode, prefill)
    loop.start(text[:, :25].tolist())
    for length in range(25, 32):
        loop.step(None if length == 25 else text[:, length - 1])
        expected = model(text[:, :length]).logits[0, -1].detach()
        assert torch.corrcoef(torch.stack([loop.logits()[0], expected]))[0, 1] > 0.99


@pytest.mark.parametrize("name", ["gpt2", "window", "switch"])
def test_a_causal_step_stays_on_the_card(name):
    """A window that is longer than the generator hides nothing."""
    model = CHANGING[name]() if name in CHANGING else small(name, num_hidden_layers=1)
    text = tw.compile_generator(model, 6 if name == "window" else None, target="n150").ir("python")
    forward = text.partition("def forward(")[2].partition("\n\n\n")[0]
    assert "attention_decode(" in forward and not any(call in forward for call in ("upload(", "download(", "host_"))


def test_the_card_chooses_what_its_logits_say(generator):
    inputs = padded(9, 4)
    logits = generator(**inputs, max_new_tokens=6, return_dict_in_generate=True, output_logits=True).logits
    assert torch.equal(generator(**inputs, max_new_tokens=6)[:, 9:], torch.stack(logits, 1).argmax(-1))


def test_the_emitted_folder(generator, tmp_path):
    generator.emit(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "generate.py",
        "prefill.py",
        "decode.py",
        "weights.safetensors",
    }
    assert runpy.run_path(str(tmp_path / "generate.py"))["MAX_LENGTH"] == 160
    forward = (tmp_path / "decode.py").read_text().partition("def forward(")[2].partition("\n\n\n")[0]
    assert all(call in forward for call in ("update_cache(", "attention_decode(", "argmax(", "plus_one("))
    assert not any(call in forward for call in ("upload(", "download(", "host_"))
    assert "scaled_dot_product_attention_decode" in str(generator.report().to_json())


@pytest.mark.skipif(not os.environ.get("TTNN_PYTHON"), reason="needs ttnn")
@pytest.mark.parametrize("board", ["n150", "p150"])
def test_ttnn_accepts_the_loop(generator, board, tmp_path):
    generator.save(tmp_path / "model.tw")
    assert report(f"check {tmp_path}/model.tw --target {board}")["accepted"]


SCRIPT = """
import json, sys, ttnn, generate
prompt, text = json.loads(sys.argv[1])
device = generate.open_device()
loop = generate.Generator(device)
loop.start([prompt])
found = []
for tokens in [None, *text]:
    loop.step(tokens and [tokens])
    found.append(loop.logits()[0].tolist())
json.dump([found, loop([prompt], 3)], open("found.json", "w"))
ttnn.close_device(device)
"""


@pytest.mark.skipif(not os.environ.get("TT_METAL_SIMULATOR"), reason="needs Tenstorrent's simulator, for Wormhole")
def test_the_emitted_loop_on_tenstorrents_simulator(generator, model, tmp_path):
    generator.emit(tmp_path)
    text = padded(134)["input_ids"]  # the prompt is longer than the prefill
    given = json.dumps([text[0, :130].tolist(), text[0, 130:].tolist()])
    subprocess.run([os.environ["TTNN_PYTHON"], "-c", SCRIPT, given], cwd=tmp_path, check=True)
    logits, tokens = json.loads((tmp_path / "found.json").read_text())
    pairs = zip(torch.tensor(logits), model(text).logits[0, 129:].detach(), strict=True)
    assert min(torch.corrcoef(torch.stack(pair))[0, 1] for pair in pairs) > 0.99
    assert tokens == model.generate(text[:, :130], max_new_tokens=3)[:, 130:].tolist()
