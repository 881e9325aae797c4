"""Each causal architecture of `transformers`, past its window: `model.generate`'s logits, or a refusal."""

import huggingface_hub.constants
import pytest
import torch
from generation.architectures import KINDS, WINDOW, build_small
from generation.models import assert_same, padded

import tilewright as tw

#: Besides those whose cache holds more than keys and values.
MAY_BE_REFUSED = {
    "a position or a state of its own": "cpmant gpt_neo mllama openai-gpt prophetnet rwkv xlm xlnet",
    "ties in topk": "doge",
    "does not export for all sizes": "aria_text gemma4_unified git mpt trocr",
    "complex rotary angles": "deepseek_v2 llama4 llama4_text",
}
NEW_TOKENS = 4


@pytest.mark.sample("cohere2", "mamba")
@pytest.mark.parametrize("kind", KINDS)
def test_same_logits_or_a_refusal(kind, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # some look for kernels there
    if (model := build_small(kind)) is None:
        pytest.skip("does not build small")
    try:
        generator = tw.compile_generator(model, threads=1)
    except tw.Error as error:
        if "more than keys and values" not in str(error) and kind not in " ".join(MAY_BE_REFUSED.values()).split():
            raise
        pytest.xfail(str(error).partition("\n")[0])
    length = min(4 * WINDOW + 5, generator.max_length - NEW_TOKENS)
    torch.manual_seed(0)
    inputs = padded(length, min(length, WINDOW - 2) if generator._steps.lengths.ignores_padding else length)
    assert_same(generator, model, inputs, tolerance=2e-4, max_new_tokens=NEW_TOKENS)
