"""Generation on the CPU, against `transformers`' own."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from commands import report, tilewright
from generation.models import ARCHITECTURES, SIZES, assert_same, padded, small, word_tokenizer

import tilewright as tw


@pytest.fixture(scope="module")
def model():
    return small("llama", num_hidden_layers=3)


@pytest.fixture
def generate(model):
    return partial(tw.generate, model)


class Recorder(list):
    """A streamer."""

    def __init__(self, interrupt_at=None):
        self.interrupt_at = interrupt_at

    def put(self, tokens):
        if len(self) == self.interrupt_at:
            raise KeyboardInterrupt
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.sample("gemma2")
@pytest.mark.parametrize("kind", sorted(ARCHITECTURES.keys() - {"llama"}))
def test_architectures(kind):
    model = small(kind)
    assert_same(tw.compile_generator(model), model, padded(9, 2), max_new_tokens=8)


def test_greedy_tokens_as_the_cache_grows_to_the_context(generate, model):
    inputs = padded(40)
    assert torch.equal(generate(**inputs, max_new_tokens=120), model.generate(**inputs, max_new_tokens=120))


@pytest.mark.parametrize("length", [1, 2, 33, 34])
def test_prompts_around_a_chunk(generate, model, length):
    assert_same(generate, model, padded(length), max_new_tokens=3)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [3, 4]},
    ],
)
def test_a_padded_batch(generate, model, keywords):
    assert_same(generate, model, padded(37, 1), max_new_tokens=10, **keywords)


def test_stop_tokens_and_streaming(generate, model):
    inputs = padded(5, 3)
    free = model.generate(**inputs, max_new_tokens=9)
    stops, ours, theirs = [int(free[0, 7]), int(free[1, 10])], Recorder(), Recorder()
    tokens = generate(**inputs, max_new_tokens=9, eos_token_id=stops, streamer=ours)
    assert torch.equal(tokens, model.generate(**inputs, max_new_tokens=9, eos_token_id=stops, streamer=theirs))
    assert tokens.shape[1] < free.shape[1] and ours == theirs
    assert_same(generate, model, inputs, max_new_tokens=9, eos_token_id=stops)


def test_an_interrupt_ends_the_stream_and_harms_nothing(generate, model):
    with pytest.raises(KeyboardInterrupt):
        generate(**padded(4), max_new_tokens=50, streamer=(streamer := Recorder(interrupt_at=3)))
    assert len(streamer) == 4 and streamer[-1] == "end"
    assert_same(generate, model, padded(6), max_new_tokens=3)


def test_a_refused_option_ends_the_stream(generate):
    with pytest.raises(tw.Error, match="int4"):
        generate(**padded(4), weight_dtype="int4", streamer=(streamer := Recorder()))
    assert streamer == ["end"]


def test_calls_from_several_threads(generate, model):
    prompts = [padded(length)["input_ids"] for length in (3, 9, 20, 4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(generate, max_new_tokens=20), prompts))
    assert all(torch.equal(y, model.generate(x, max_new_tokens=20)) for x, y in zip(prompts, results, strict=True))


def test_new_weights_are_used_and_a_copy_has_no_generator(generate, model):
    generate(**padded(3), max_new_tokens=1)
    kept, twin = vars(model)["_tilewright_generator"].generator, copy.deepcopy(model)
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight.neg_()
    assert_same(generate, model, padded(6), max_new_tokens=3)
    assert vars(model)["_tilewright_generator"].generator is kept and not vars(twin)["_tilewright_generator"]


def test_prefill_and_decode_share_their_weights(generate, model):
    generate(**padded(3), max_new_tokens=1)
    steps = vars(model)["_tilewright_generator"].generator._steps
    decode, prefill = (steps.loaded(1, tokens, 128).executable._code._binder._held.values() for tokens in (1, 32))
    alone = [array.nbytes for held in prefill if not any(held is other for other in decode) for array in held]
    assert sum(alone) < 64 * 32 * 4 < sum(array.nbytes for held in prefill for array in held)


@pytest.mark.parametrize(
    ("inputs", "keywords", "words"),
    [
        (partial(padded, 161), {}, "161 tokens, and the context is 160"),
        (partial(padded, 150), {"max_new_tokens": 11}, "150 tokens, so 11 more make 161, and the context is 160"),
        (lambda: {"input_ids": torch.tensor([[5, 203]])}, {}, "token 203, and the vocabulary is 203"),
        (lambda: {"input_ids": torch.zeros(1, 0).long()}, {}, "not empty"),
        (lambda: {"input_ids": "text"}, {}, "must be integers"),
        (lambda: {name: x.flip(1) for name, x in padded(3, 2).items()}, {}, "padding_side"),
        (lambda: {"input_ids": torch.ones(1, 2).bool()}, {}, "must be integers"),
        (partial(padded, 3), {"prompt_lookup_num_tokens": 2}, "does not take prompt_lookup"),
        (partial(padded, 3), {"cache_implementation": "quantized"}, "no quantized cache"),
        (partial(padded, 3), {"generation_config": {"top_k": 2}}, "must be a GenerationConfig"),
        (partial(padded, 3), {"num_beams": 2}, "no beam search"),
        (partial(padded, 3), {"max_new_token": 2}, "max_new_token"),
        (partial(padded, 3), {"do_sample": True, "temperature": -1.0}, "temperature"),
    ],
)
def test_bad_calls(generate, inputs, keywords, words):
    with pytest.raises(tw.Error, match=words):
        generate(**inputs(), **{"max_new_tokens": 2} | keywords)


def test_models_that_are_refused(model):
    with pytest.raises(tw.Error, match="not a causal language model"):
        tw.compile_generator(model.model)
    with pytest.raises(tw.Error, match="context of 160, not 161"):
        tw.compile_generator(model, max_length=161)
    with pytest.raises(tw.Error, match=r"MambaForCausalLM .* cache of fixed size"):
        tw.compile_generator(small("mamba"))


def test_a_generator_follows_its_models_modules_and_is_freed_with_it():
    tw.generate(model := small("gpt2", num_hidden_layers=1), **padded(1), max_new_tokens=1)
    model.transformer.h[0].mlp.act = torch.nn.Tanh()
    assert_same(partial(tw.generate, model), model, padded(1), max_new_tokens=2)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_saved_generator(generate, model, tmp_path):
    generate(**padded(1), max_new_tokens=1)
    vars(model)["_tilewright_generator"].generator.save(tmp_path / "model.tw")
    assert_same(tw.load(tmp_path / "model.tw"), model, padded(7), max_new_tokens=4)


def test_a_generator_of_version_2_still_loads():
    generator = tw.load(Path(__file__).with_name("formats") / "generator-v2.tw")
    assert generator(torch.tensor([[3, 1, 4, 1, 5]])).tolist() == [
        [3, 1, 4, 1, 5, 3, 6, 3, 3, 0, 3, 6, 3]
    ]  # as the model's own generate gave


def test_the_command(model, tmp_path):
    tokenizer = word_tokenizer()
    assert len(tokenizer) == SIZES["vocab_size"]
    for each in model, tokenizer:
        each.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[1, 10, 11, 2]]), max_new_tokens=5)[0, 4:]
    outcome = tilewright(f"generate hf:{tmp_path} 'w7 w8' --max-new-tokens 5 -o {tmp_path}/saved.tw")
    assert outcome.out.strip() == tokenizer.decode(expected) and "tokens a second" in outcome.err
    torch.manual_seed(4)
    sampled = model.generate(torch.tensor([[10]]), max_new_tokens=5, do_sample=True, top_k=9)[0, 1:].tolist()
    assert (
        report(f"generate {tmp_path}/saved.tw w7 --no-chat --max-new-tokens 5 --top-k 9 --seed 4")["tokens"] == sampled
    )
