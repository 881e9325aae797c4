"""Any causal architecture of `transformers`, made small from its default config, with short windows."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WINDOW, VOCABULARY, MOST_WEIGHTS = 8, 203, 20_000_000
#: Each value, with the names that configs have for it. A config gets only those that it has.
_SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    160: "max_position_embeddings n_positions max_target_positions max_seq_len",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim embed_dim dim",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_ff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size",
    32: "head_dim global_head_dim v_head_dim swa_head_dim kv_channels",
    16: "kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    WINDOW: "sliding_window attention_chunk_size window_size local_attention attention_window_size "
    "keep_window_size floor_scale index_topk",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: "n_group topk_group num_expert_group n_shared_experts first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
_VALUES = {name: value for value, names in _SMALL.items() for name in names.split()}
#: Those that a default may leave unset, though the model needs them.
_UNSET = (
    "num_key_value_heads",
    "vocab_size",
    "head_dim",
    "n_routed_experts",
    "num_experts_per_tok",
    "n_shared_experts",
)
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
#: What some need beyond those.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
}


def _small_settings(config):
    default = config.to_dict()
    depth = next((default[name] for name in _DEPTHS if isinstance(default.get(name), int)), 0)
    by_layer = {name: x for name, x in default.items() if isinstance(x, list) and len(x) == depth > 3}
    # One layer of each sort that the default has.
    sorts = {repr([x[layer] for x in by_layer.values()]): layer for layer in reversed(range(depth))}
    layers = (sorted(sorts.values())[:4] * 2)[: max(min(len(sorts), 4), 2)]
    settings = {name: [x[layer] for layer in layers] for name, x in by_layer.items()}
    settings |= {name: len(layers) for name in _DEPTHS if name in default}
    settings |= {name: x for name, x in _VALUES.items() if isinstance(default.get(name), int) and default[name] > 0}
    settings |= {name: _VALUES[name] for name in _UNSET if name in default}
    if "qk_rope_head_dim" in default and "head_dim" in default:
        settings["head_dim"] = _VALUES["qk_rope_head_dim"]
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "is_decoder": True}
    special |= {"initializer_range": 0.1, "init_std": 0.1, "use_sliding_window": True, "max_window_layers": 1}
    settings |= {name: x for name, x in special.items() if name in default}
    settings |= {"sliding_window": WINDOW} if "use_sliding_window" in default else {}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = type(part)(**_small_settings(part))
    return settings


def build_small(kind):
    """None if these settings do not give a small model that generates."""
    try:
        settings = _small_settings(transformers.AutoConfig.for_model(kind)) | _SPECIAL.get(kind, {})
        config = transformers.AutoConfig.for_model(kind, **settings)
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
                return None
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for weight in model.parameters():
            if not weight.any():  # a router of zeros has no one answer, and a gate of zeros hides its layer
                weight.data.normal_(std=0.1)
        model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=2)
    except Exception:  # the model's code
        return None
    return model
