"""Generation configs: given to a call, saved with a generator, and read from a checkpoint."""

import numpy as np
import pytest
import torch
import transformers
from commands import report, tilewright
from generation.models import assert_same, padded, small, word_tokenizer

import tilewright as tw

PROMPT = torch.tensor([[10, 11]])  # "w7 w8"


@pytest.fixture(scope="module")
def compiled():
    model = small("llama", num_hidden_layers=1)
    return tw.compile_generator(model), model


@pytest.fixture
def generator(compiled):
    return compiled[0]


@pytest.fixture
def model(compiled, monkeypatch):
    monkeypatch.setattr(compiled[1], "generation_config", transformers.GenerationConfig(pad_token_id=0))
    return compiled[1]


def test_a_positional_config(generator, model):
    config = transformers.GenerationConfig(max_new_tokens=6, repetition_penalty=1.7)
    expected = model.generate(PROMPT, config)
    assert torch.equal(generator(PROMPT, config), expected)
    assert torch.equal(tw.generate(model, PROMPT, config), expected)
    with pytest.raises(tw.Error, match="prompt_lookup"):
        generator(PROMPT, transformers.GenerationConfig(prompt_lookup_num_tokens=2))


@pytest.mark.parametrize("bias", [{(5,): 4.0, (5, np.int64(9)): 9.0}, [[[5], 4.0], [[5, 9], 9.0]]])
def test_a_saved_generator_keeps_its_biases(generator, model, bias, tmp_path):
    model.generation_config.update(sequence_bias=bias, watermarking_config=transformers.WatermarkingConfig(bias=0.5))
    generator.save(tmp_path / "model.tw")
    assert [5, 9] in model.generate(PROMPT, max_new_tokens=6)[0].unfold(0, 2, 1).tolist()
    assert_same(tw.load(tmp_path / "model.tw"), model, padded(3), max_new_tokens=6)


def test_every_field_survives_saving(generator, model, tmp_path):
    config = model.generation_config
    vars(config).update({name: 1 for name in vars(config) if not name.startswith("_")})
    vars(config).update(
        {"early_stopping": True, "do_sample": True, "cache_implementation": "static", "speculation_type": None},
        sequence_bias={(1, 2): float("-inf")},
        exponential_decay_length_penalty=(3, 1.5),
        assistant_ensemble_weight=0.5,
        continuous_batching_config=None,
        suppress_tokens=[7],
        begin_suppress_tokens=[8],
        bad_words_ids=[[1], [2, 3]],
        stop_strings=["é", "b"],
        cache_config={"sizes": {1: 2}},
        compile_config=transformers.CompileConfig(dynamic=True),
        watermarking_config=transformers.SynthIDTextWatermarkingConfig(ngram_len=3, keys=[4, 5]),
        an_entry_of_the_users=7,
    )
    generator.save(tmp_path / "model.tw")
    loaded = tw.load(tmp_path / "model.tw")._config
    assert vars(loaded).pop("watermarking_config").to_dict() == vars(config).pop("watermarking_config").to_dict()
    assert all(getattr(loaded, name) == value for name, value in vars(config).items() if not name.startswith("_"))


def test_a_field_that_is_not_data_is_refused(generator, model, tmp_path):
    model.generation_config.callback = print
    with pytest.raises(tw.Error, match=r"callback .* cannot be saved"):
        generator.save(tmp_path / "model.tw")


def test_the_models_own_length_need_not_fit(generator, model):
    stop = int(model.generate(PROMPT, max_new_tokens=4)[0, -1])
    model.generation_config.max_length = 500
    assert torch.equal(generator(PROMPT, eos_token_id=stop), model.generate(PROMPT, eos_token_id=stop))
    with pytest.raises(tw.Error, match="context of 160 tokens is full"):
        generator(PROMPT)


@pytest.mark.parametrize("field", ["max_length", "max_new_tokens", "stop_strings"])
def test_a_checkpoints_own_settings(generator, model, field, tmp_path):
    tokenizer = word_tokenizer()
    third = tokenizer.decode(model.generate(PROMPT, max_new_tokens=3)[0, -1:])
    model.generation_config.update(return_dict_in_generate=True, **{field: [third] if field == "stop_strings" else 7})
    for each in model, tokenizer:
        each.save_pretrained(tmp_path)
    expected = model.generate(PROMPT, tokenizer=tokenizer).sequences
    assert expected.shape[1] < 10
    assert torch.equal(generator(PROMPT, tokenizer=tokenizer).sequences, expected)
    assert report(f"generate hf:{tmp_path} 'w7 w8' --no-chat")["tokens"] == expected[0, 2:].tolist()


def test_a_prompt_beyond_the_checkpoints_length(generator, model, tmp_path):
    model.generation_config.max_length = 2
    generator.save(tmp_path / "model.tw")
    word_tokenizer().save_pretrained(tmp_path)
    line = f"generate {tmp_path}/model.tw 'w7 w8' --no-chat --tokenizer {tmp_path}"
    assert "max_length of 2" in tilewright(line).err
    assert len(report(f"{line} --max-new-tokens 3")["tokens"]) == 3
