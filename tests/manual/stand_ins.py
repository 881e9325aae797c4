"""Tiny models in place of the hub's. transformers takes a folder that has a model's name before the model itself."""

import string

import tokenizers
import transformers
from generation.models import small

_TEXT = {"num_hidden_layers": 1, "max_position_embeddings": 512}


def _resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


def _bert():
    config = transformers.BertConfig(
        vocab_size=203, hidden_size=64, intermediate_size=64, num_attention_heads=2, **_TEXT
    )
    return transformers.BertModel(config)


STAND_INS = {
    "microsoft/resnet-50": _resnet,
    "google-bert/bert-base-uncased": _bert,
    "openai-community/gpt2": lambda: small("gpt2", **_TEXT),
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda: small("llama", num_hidden_layers=1),
}


def save_all(folder):
    letters = {each: number for number, each in enumerate(["<pad>", *string.printable])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    for name, make in STAND_INS.items():
        for each in make(), tokenizer:
            each.save_pretrained(folder / name)
