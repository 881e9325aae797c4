"""Windows, rotary embeddings and other things that depend on a position, against `transformers`' own generation."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from generation.models import GROUPED, assert_same, long_rope, padded, small
from transformers import masking_utils

import tilewright as tw

ONE_LAYER = {"num_hidden_layers": 1}
ROPES = {
    "dynamic": {"factor": 4.0},
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 40},
    "llama3": {"factor": 4.0, "original_max_position_embeddings": 40, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


@pytest.fixture(scope="module")
def switching(request):
    """Phi-3 computes its keys again at the switch, Llama keeps them, and PhiMoE branches on the length."""
    model = long_rope(request.param, 45, num_key_value_heads=2, num_local_experts=3)
    return tw.compile_generator(model), model


@pytest.mark.parametrize("lengths", [(10,), (41,), (45,), (46,), (70,), (43, 4), (50, 4)], ids=str)
@pytest.mark.sample("phi3", "llama")
@pytest.mark.parametrize("switching", ["phi3", "llama", "phimoe"], indirect=True)
def test_long_rope_around_its_switch(switching, lengths):
    assert_same(*switching, padded(*lengths), max_new_tokens=8)


@pytest.mark.parametrize("switching", ["phi3", "llama"], indirect=True)
def test_long_rope_with_spare_padding_or_no_cache(switching):
    spare = {name: x[1:] for name, x in padded(47, 42).items()}
    assert_same(*switching, spare, max_new_tokens=8)
    assert_same(*switching, spare, max_new_tokens=8, use_cache=False)


@pytest.mark.parametrize("switching", ["phi3"], indirect=True)
def test_a_saved_generator_switches(switching, tmp_path):
    switching[0].save(tmp_path / "model.tw")
    assert_same(tw.load(tmp_path / "model.tw"), switching[1], padded(42), max_new_tokens=8)


@pytest.mark.parametrize(("switch", "max_length"), [(20, 20), (20, 21), (135, 160)])
@pytest.mark.sample("20-21")
def test_a_switch_near_the_end_of_a_cache(switch, max_length):
    model = long_rope("llama", switch, **ONE_LAYER)
    assert_same(tw.compile_generator(model, max_length), model, padded(9), max_new_tokens=max_length - 9)


def test_rotary_modules_that_switch_at_different_lengths():
    rope = {name: long_rope("llama", at).config.rope_parameters for name, at in (("sliding", 12), ("full", 17))}
    model = small("gemma3_text", rope_parameters={f"{name}_attention": each for name, each in rope.items()})
    assert_same(tw.compile_generator(model), model, padded(9), max_new_tokens=14)


@pytest.mark.sample("dynamic")
@pytest.mark.parametrize("kind", ROPES)
def test_scaled_rope_to_the_end_of_the_context(kind):
    rope = {"rope_type": kind, "rope_theta": 1e4} | ROPES[kind]
    model = small("llama", rope_parameters=rope, max_position_embeddings=50, **ONE_LAYER)
    model(padded(90)["input_ids"])  # dynamic rope keeps the frequencies of this length
    generator = tw.compile_generator(model)
    assert_same(generator, model, padded(36), max_new_tokens=14)
    with pytest.raises(tw.Error, match="context is 50"):
        generator(**padded(36), max_new_tokens=15)


def test_angles_that_change_with_each_length_are_refused():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = small("llama", rope_parameters=rope, max_position_embeddings=50, **ONE_LAYER)
    model.config = copy.deepcopy(model.config)
    model.config.max_position_embeddings = 100
    with pytest.raises(tw.Error, match="max_length of at most 50"):
        tw.compile_generator(model)


def test_other_code_that_reads_the_longest_position_is_refused():
    def scale(_module, _args, given, result):
        return result * torch.where(given["position_ids"].max() > 100, -1, 1)

    model = small("llama", **ONE_LAYER)
    model.model.layers[0].register_forward_hook(scale, with_kwargs=True)
    with pytest.raises(tw.Error, match="length of the longest sequence"):
        tw.compile_generator(model)


def test_compiling_leaves_the_model_and_transformers_as_they_were():
    model = long_rope("llama", 8, **ONE_LAYER)
    rotary, table = model.model.rotary_emb, dict(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS)
    before = set(vars(rotary)), rotary.inv_freq._version, model.config._experts_implementation
    tw.compile_generator(model)
    assert (set(vars(rotary)), rotary.inv_freq._version, model.config._experts_implementation) == before
    assert dict(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS) == table


def test_another_thread_keeps_its_masks():
    model, other, inputs, found = small("llama", **ONE_LAYER), small("mistral"), padded(20, 9), []

    def run_the_other(*_):
        if not torch.compiler.is_exporting():
            with ThreadPoolExecutor(1) as pool:
                found.append(pool.submit(other, **inputs).result().logits)

    model.model.norm.register_forward_hook(run_the_other)
    tw.compile_generator(model)
    assert found and all(torch.equal(each, other(**inputs).logits) for each in found)


def test_a_window_that_the_config_derives():
    model = small("modernbert-decoder", local_attention=80, cls_token_id=1, sep_token_id=2)
    generator, inputs = tw.compile_generator(model), padded(60, 36)
    assert_same(generator, model, inputs, max_new_tokens=8)
    inputs["attention_mask"][0, 50] = 0
    with pytest.raises(tw.Error, match="padding between its tokens"):
        generator(**inputs, max_new_tokens=8)
    assert_same(generator, model, {name: x[:, 30:] for name, x in inputs.items()}, max_new_tokens=8)


@pytest.mark.sample("chunks")
@pytest.mark.parametrize("kind", ["chunks", "overlay"])
def test_a_mask_of_the_models_own(kind, monkeypatch):
    def create(**given):
        if kind == "chunks":
            return masking_utils.create_chunked_causal_mask(**given)
        return masking_utils.create_causal_mask(**given, and_mask_function=lambda b, h, q, k: (q - k) % 3 != 1)

    monkeypatch.setattr("transformers.models.llama.modeling_llama.create_causal_mask", create)
    model = small("llama", **({"attention_chunk_size": 40} if kind == "chunks" else {}))
    assert_same(tw.compile_generator(model), model, padded(50, 37), max_new_tokens=8)


def test_a_window_that_only_the_models_cache_has_ends_the_context():
    model = small("llama", sliding_window=12, **ONE_LAYER)
    generator = tw.compile_generator(model)
    assert_same(generator, model, padded(5), max_new_tokens=8)
    with pytest.raises(tw.Error, match="context is 13"):
        generator(**padded(5), max_new_tokens=9)
    with pytest.raises(tw.Error, match="at most 13"):
        tw.compile_generator(model, 14)


def test_a_mask_that_looks_ahead_is_refused():
    with pytest.raises(tw.Error, match="see those after it"):
        tw.compile_generator(small("llama", is_causal=False, **ONE_LAYER))


def test_a_model_that_counts_positions_from_its_cache_takes_no_padding():
    model = small("bart", decoder_layers=2, decoder_attention_heads=2, decoder_ffn_dim=48, init_std=0.1)
    generator = tw.compile_generator(model)
    assert_same(generator, model, padded(36, 36), max_new_tokens=5)
    with pytest.raises(tw.Error, match="counts padding"):
        generator(**padded(36, 30), max_new_tokens=5)


def test_sinks_and_experts():
    model = small("gpt_oss", num_local_experts=3, num_experts_per_tok=2, sliding_window=35, **GROUPED)
    assert_same(tw.compile_generator(model), model, padded(40), max_new_tokens=5)


def test_a_router_that_only_ties_is_refused():
    model = small("mixtral", num_key_value_heads=1, num_local_experts=4, **ONE_LAYER)
    torch.nn.init.zeros_(model.model.layers[0].mlp.gate.weight)
    with pytest.raises(tw.Error, match="equal values topk"):
        tw.compile_generator(model)
