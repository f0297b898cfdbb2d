"""Saves a tiny random checkpoint of any of transformers' architectures. It shares no code with the start-up check."""

import dataclasses

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

# transformers lists Mistral 4's language model among the image-text models.
IMAGE_TEXT = [name for name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name != "mistral4"]
CAUSAL = [name for name in [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral4"] if name not in IMAGE_TEXT]
VOCAB_SIZE = 768
WINDOW = 6
MAX_PARAMETERS = 30e6


def same(value, names):
    return dict.fromkeys(names.split(), value)


# A config takes those of these that it has.
TEXT_SIZES = {
    **same(VOCAB_SIZE, "vocab_size vocab_size_per_layer_input"),
    **same(64, "hidden_size word_embed_proj_dim embedding_size"),
    **same(96, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim intermediate_size_mlp dff n_inner"),
    **same(96, "dense_intermediate_size prefix_dense_intermediate_size"),
    **same(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    **same(32, "kv_lora_rank q_lora_rank moe_shared_expert_intermediate_size"),
    **same(4, "num_hidden_layers decoder_layers num_layers num_attention_heads decoder_attention_heads"),
    **same(4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **same(2, "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts n_group"),
    **same(16, "head_dim v_head_dim hidden_size_per_layer_input"),
    **same(8, "rotary_dim qk_rope_head_dim qk_nope_head_dim"),
    **same(WINDOW, "sliding_window attention_chunk_size index_topk floor_scale"),
    **same(1, "topk_group first_k_dense_replace bos_token_id"),
    **same(2, "eos_token_id"),
    **same(0, "pad_token_id"),
    "n_shared_experts": 1,
    "max_position_embeddings": 8192,
    "is_decoder": True,
    "use_sliding_window": True,
    "max_window_layers": 2,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
# What a model type needs beyond those. None leaves a setting at its default.
TEXT_OPTIONS = {
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.5},
    "dbrx": {
        "d_model": 64,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "cohere_compass_text": {"rope_parameters": {kind: dict(MROPE) for kind in ("full_attention", "sliding_attention")}},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32]},
    "prophetnet": {"num_hidden_layers": None, "num_encoder_layers": 1, "num_decoder_layers": 1},
    "youtu": {"pad_token_id": None},  # its `from_pretrained` overwrites the padding token's saved embedding with zeros
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "longcat_flash": {"head_dim": 8, "num_layers": 2, "num_hidden_layers": None, "zero_expert_num": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi4_multimodal": {
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
        "audio_config": {"hidden_size": 32, "intermediate_size": 32, "num_blocks": 1, "nemo_conv_channels": 32},
    },
    "moss_transcribe_diarize": {"audio_config": {"d_model": 32, "encoder_layers": 1, "encoder_ffn_dim": 32}},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 128.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.5,
        }
    },
}


def fields_of(config_class):
    names = {field.name for field in dataclasses.fields(config_class)}
    return names | {alias for alias, name in config_class.attribute_map.items() if name in names}


def text_options(config_class):
    fields = fields_of(config_class)
    sizes = {name: value for name, value in TEXT_SIZES.items() if name in fields}
    if "kv_lora_rank" in fields:  # latent attention sets its own head sizes
        sizes.pop("head_dim", None)
        sizes["num_key_value_heads"] = 4
    options = sizes | TEXT_OPTIONS.get(config_class.model_type, {})
    return {name: value for name, value in options.items() if value is not None}


def causal_config(model_type, **options):
    default = AutoConfig.for_model(model_type)
    if isinstance(text := getattr(default, "text_config", None), PreTrainedConfig):
        options = {"text_config": type(text)(**text_options(type(text))).to_dict()} | TEXT_OPTIONS.get(model_type, {})
        return type(default)(**options)
    return type(default)(**text_options(type(default)) | options)


def auto_class(config):
    is_image_text = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if is_image_text else AutoModelForCausalLM


def save_random(folder, config):
    """Saves a model whose attention is far from uniform, and whose biases and norms are not neutral."""
    with torch.device("meta"):
        if (count := auto_class(config).from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"these sizes leave it {count} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1:
                inputs = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
                weight.normal_(std=1.2 / max(inputs, 1) ** 0.5)
            else:
                weight += 0.2 * (weight.abs().mean() or 1) * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def load_reference(folder):
    config = AutoConfig.from_pretrained(folder)
    return auto_class(config).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
