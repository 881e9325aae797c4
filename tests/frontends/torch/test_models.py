"""Whole architectures, tiny and seeded, against eager PyTorch."""

import pytest
import torch
import transformers
from oracle import assert_matches_torch
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw

VOCABULARY = 99
WIDTHS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 49}
TEXT = WIDTHS | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CAUSAL = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
IMAGE = WIDTHS | {"image_size": 32, "patch_size": 8}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def build(architecture, **settings):
    """Biases and norms start at 0 and 1, which would hide a fault in them, so they get noise."""
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings)).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1 and not name.endswith("running_var"):
            tensor.add_(randn(tensor.shape) / 10)
    return model


def tokens(length=15):
    return torch.randint(3, VOCABULARY, (2, length))


def text(padding=0):
    mask = torch.ones(2, 15, dtype=torch.int64)
    mask[1, 15 - padding :] = 0
    return {"input_ids": tokens(), "attention_mask": mask}


def image():
    return {"pixel_values": randn(2, 3, 32, 32)}


def plain(value):
    """A result with its caches as lists of tensors."""
    if isinstance(value, transformers.EncoderDecoderCache):
        return [plain(value.self_attention_cache), plain(value.cross_attention_cache)]
    if isinstance(value, transformers.Cache):
        return [(layer.keys, layer.values) for layer in value.layers]
    return {key: plain(each) for key, each in value.items()} if isinstance(value, dict) else value


@torch.no_grad()
def assert_same_output(model, example, inputs):
    """The call's values are not the example's, so none of those can have been built in."""
    actual, expected = tw.compile(model, (), example)(**inputs), model(**inputs)
    assert type(actual) is type(expected)
    assert_close(plain(actual), plain(expected), **CLOSE)


TEXT_MODELS = [
    ("BertModel", TEXT),
    ("BertForMaskedLM", TEXT | {"attn_implementation": "eager"}),
    ("RobertaForSequenceClassification", TEXT),
    ("DebertaV2Model", TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8}),
    ("MPNetModel", TEXT),
    ("ModernBertModel", TEXT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    ("GPT2LMHeadModel", TEXT),
    ("LlamaForCausalLM", CAUSAL),
    ("LlamaForCausalLM", CAUSAL | {"attn_implementation": "eager", "tie_word_embeddings": True}),
    ("MistralForCausalLM", CAUSAL | {"sliding_window": 4}),
    ("Qwen3ForCausalLM", CAUSAL),
    ("Gemma2ForCausalLM", CAUSAL),
    ("GPTNeoXForCausalLM", TEXT),
    ("BloomForCausalLM", TEXT),
    ("OPTForCausalLM", TEXT | {"ffn_dim": 49}),
]
IMAGE_MODELS = [
    ("ViTForImageClassification", IMAGE),
    ("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [16, 36], "depths": [2, 1]}),
    ("ConvNextModel", {"num_stages": 2, "hidden_sizes": [8, 17], "depths": [1, 1], "layer_scale_init_value": 1.0}),
    ("MobileNetV2Model", {"depth_multiplier": 0.25, "initializer_range": 0.2}),
    ("SwinModel", {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}),
    ("CLIPVisionModel", IMAGE),
]


@pytest.mark.sample("BertModel", "DebertaV2Model", "GPT2LMHeadModel", "LlamaForCausalLM", "Gemma2ForCausalLM")
@pytest.mark.parametrize(("architecture", "settings"), TEXT_MODELS, ids=[name for name, _ in TEXT_MODELS])
def test_text_with_a_padding_mask(architecture, settings):
    assert_same_output(build(architecture, **settings), text(), text(padding=6))


@pytest.mark.sample("ViTForImageClassification", "ResNetForImageClassification", "MobileNetV2Model")
@pytest.mark.parametrize(("architecture", "settings"), IMAGE_MODELS, ids=[name for name, _ in IMAGE_MODELS])
def test_images(architecture, settings):
    assert_same_output(build(architecture, **settings), image(), image())


def test_t5():
    model = build("T5ForConditionalGeneration", vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=49, num_layers=1)
    assert_same_output(model, *(text(padding) | {"decoder_input_ids": tokens(5)} for padding in (0, 6)))


def test_wav2vec2():
    stem = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
    assert_same_output(build("Wav2Vec2Model", **WIDTHS, **stem), *({"input_values": randn(1, 400)} for _ in range(2)))


@torch.no_grad()
@pytest.mark.parametrize(("architecture", "settings"), [("GPT2LMHeadModel", TEXT), ("LlamaForCausalLM", CAUSAL)])
def test_the_default_cache_serves_the_next_token(architecture, settings):
    model, ids = build(architecture, **settings), tokens()
    prompt, last, expected = ids[:, :-1], ids[:, -1:], model(ids).logits[:, -1:]
    prefill = tw.compile(model, (prompt,))
    assert_close(model(last, cache=prefill(prompt).past_key_values).logits, expected, **CLOSE)
    step = {"input_ids": last, "cache": prefill(prompt).past_key_values}
    result = tw.compile(model, (), step)(**step)
    assert_close(result.logits, expected, **CLOSE)
    assert result.past_key_values.get_seq_length() == 15


@torch.no_grad()
def test_a_saved_model_gives_its_output_class(tmp_path):
    model, inputs = build("GPT2LMHeadModel", **TEXT), text()
    tw.compile(model, (), inputs).save(tmp_path / "gpt2.tw")
    actual, expected = tw.load(tmp_path / "gpt2.tw")(**inputs), model(**inputs)
    assert type(actual) is type(expected)
    assert_close(plain(actual), plain(expected), **CLOSE)


@torch.no_grad()
def test_a_write_to_tied_weights_reaches_both_uses():
    model, ids = build("GPT2LMHeadModel", **TEXT), tokens()
    assert model.lm_head.weight is model.transformer.wte.weight
    program = tw.compile(model, (ids,))
    model.lm_head.weight.normal_()
    assert_close(program(ids).logits, model(ids).logits, **CLOSE)


@torch.no_grad()
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast"])
def test_low_precision_is_as_accurate_as_eagers(precision):
    model, ids = build("LlamaForCausalLM", **CAUSAL), tokens()
    truth = model(ids).logits
    model.to(torch.float32 if precision == "autocast" else getattr(torch, precision))
    with torch.autocast("cpu", enabled=precision == "autocast"):
        actual, expected = tw.compile(model, (ids,))(ids).logits, model(ids).logits
    assert actual.dtype == expected.dtype != torch.float32
    assert (actual - truth).norm() < 1.5 * (expected - truth).norm()


def test_autocast_and_no_grad_regions():
    def model(x, weight):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            low = x @ weight
            with torch.autocast("cpu", enabled=False):
                full = x @ weight
        with torch.enable_grad():
            return low, full, low + full

    x, weight = torch.randint(-9, 9, (5, 17)).float(), torch.randint(-99, 99, (17, 3)).float()
    low, full, _ = assert_matches_torch(model, x, weight, rtol=0, atol=0)(x, weight)
    assert not torch.equal(low.float(), full)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("settings", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True}])
def test_recurrent_layers(kind, settings):
    assert_matches_torch(kind(5, 17, **settings).eval(), randn(4, 3, 5))


def test_a_transformer_encoder_with_padding():
    layer = nn.TransformerEncoderLayer(16, 2, 47, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval(), text(6)["attention_mask"] == 0
    assert_matches_torch(model, randn(2, 15, 16), src_key_padding_mask=padding)


def test_a_transformer_decoder_with_a_causal_mask():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(16, 2, 47, norm_first=True), 1).eval()
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    assert_matches_torch(model, randn(5, 2, 16), randn(15, 2, 16), tgt_mask=mask, tgt_is_causal=True)


@torch.no_grad()
@pytest.mark.filterwarnings("error:tilewright runs this eagerly")
@pytest.mark.parametrize(
    "mask", [nn.Transformer.generate_square_subsequent_mask(5), torch.eye(5).bool()], ids=["causal", "any"]
)
def test_a_transformer_with_a_mask_and_no_hint(mask):
    model = nn.Transformer(16, 2, 1, 1, 20, batch_first=True).eval()
    assert_matches_torch(model, randn(2, 5, 16), randn(2, 5, 16), mask, mask, **CLOSE)


def test_generation_under_torch_compile():
    model, ids = build("LlamaForCausalLM", **CAUSAL | {"num_hidden_layers": 1}), tokens()
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options)
    model.forward = torch.compile(model.forward, backend="tilewright")
    assert_close(model.generate(ids, **options).logits, expected.logits, **CLOSE)
