"""Small causal language models with seeded weights."""

import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SIZES |= {"max_position_embeddings": 160, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
#: By the model's type: what its config needs beyond those.
ARCHITECTURES = {
    "llama": GROUPED,
    "gpt2": {},
    "mistral": GROUPED | {"sliding_window": 6},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 6, "attn_implementation": "eager"},
    "gemma3_text": GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neox": {},
    "gptj": {"rotary_dim": 16},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "falcon": {},
    "gpt_bigcode": {},
    "starcoder2": {"num_key_value_heads": 1},
}


def small(kind, **changes):
    torch.manual_seed(0)
    settings = SIZES | {"initializer_range": 0.1} | ARCHITECTURES.get(kind, {}) | changes
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()


def word_tokenizer():
    """Its tokens are "pad", "user", "bot", "w0" to "w198", and one that stop strings need."""
    words = {
        word: number for number, word in enumerate(["pad", "user", "bot", *(f"w{n}" for n in range(199)), "abcdef"])
    }
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="pad"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for turn in messages %}user {{ turn.content }} {% endfor %}bot"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


def long_rope(kind, switch, **changes):
    """Its rotary factors change once a sequence is longer than ``switch``."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": switch, "factor": 4.0}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [2.0 + each for each in range(16)]}
    rope |= {"short_mscale": 1.1, "long_mscale": 1.4} if kind == "phimoe" else {}
    return small(kind, rope_parameters=rope, original_max_position_embeddings=switch, **changes)


def padded(*lengths):
    """A batch of prompts, padded on the left."""
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(2, SIZES["vocab_size"], mask.shape) * mask, "attention_mask": mask}


def assert_same(generate, model, inputs, tolerance=1e-4, **keywords):
    keywords |= {"return_dict_in_generate": True, "output_logits": True}
    results = []
    for each in generate, model.generate:
        torch.manual_seed(1)
        results.append(each(**inputs, **keywords))
    ours, theirs = results
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), atol=tolerance, rtol=0)
    assert torch.equal(ours.sequences, theirs.sequences)
