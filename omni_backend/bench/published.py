"""Writes checkpoints without weights, for `load_format: dummy`, in a published model's size or in a small one.

The sizes were taken from copies of the published configs. The tokenizer is a stand-in with one token for each of the
benchmarks' words, so nothing is downloaded.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from omni_backend.plan.prompts import WORDS

CHAT = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant"
QWEN_TOKENS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")


def write_configs(folder: Path, configs: Mapping[str, Mapping[str, Any]]) -> Path:
    for name, config in configs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(config))
    return folder


def write_tokenizer(folder: Path, special: Sequence[str] = QWEN_TOKENS, vocabulary: int = 0, **options: Any) -> None:
    """Writes a tokenizer of whole words. Made-up words fill it up to `vocabulary` tokens."""
    known = ["<unk>", *WORDS]
    known += [f"w{number}" for number in range(vocabulary - len(known) - len(special))]
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(known)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(list(special))
    options = {"eos_token": special[1], "chat_template": CHAT} | options
    PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained(folder)


def decoder_sizes(small: bool, *, layers: int, width: int, inner: int, heads: int, kv_heads: int) -> dict[str, Any]:
    """Returns a transformer's sizes under transformers' names.

    A `small` model has fixed tiny sizes, and uses grouped-query attention if the published model does.
    """
    if small:
        return decoder_sizes(False, layers=2, width=64, inner=128, heads=4, kv_heads=4 if heads == kv_heads else 2)
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def omnigen(folder: Path, small: bool = False) -> Path:
    """Writes the configs of Shitao/OmniGen-v1-diffusers."""
    sizes = decoder_sizes(small, layers=32, width=3072, inner=8192, heads=32, kv_heads=32)
    pairs = sizes["hidden_size"] // sizes["num_attention_heads"] // 2
    transformer = {
        "num_layers": sizes.pop("num_hidden_layers"),
        **sizes,
        "vocab_size": 32064,
        "max_position_embeddings": 131072,
        "pos_embed_max_size": 32 if small else 192,
        "rope_scaling": {"short_factor": [1.0] * pairs, "long_factor": [4.0] * pairs},
    }
    vae = {
        "block_out_channels": [32] * 4 if small else [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "scaling_factor": 0.13025,
    }
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "invert_sigmas": True, "num_train_timesteps": 1}
    write_tokenizer(folder / "tokenizer", ("<|user|>", "<|end|>", "<|assistant|>", "<|diffusion|>", "<img>", "</img>"))
    return _pipeline(folder, "OmniGenPipeline", transformer, vae, scheduler)


def cosmos3(folder: Path, small: bool = False) -> Path:
    """Writes the configs of nvidia/Cosmos3-Nano."""
    transformer = {
        **decoder_sizes(small, layers=36, width=4096, inner=12288, heads=32, kv_heads=8),
        "head_dim": 16 if small else 128,
        "vocab_size": 64 if small else 151936,
        "max_position_embeddings": 262144,
        "rope_scaling": {"mrope_section": [4, 2, 2] if small else [24, 20, 20]},
    }
    vae_widths = {"base_dim": 8} if small else {"base_dim": 160, "decoder_base_dim": 256}
    vae = {
        **vae_widths,
        "z_dim": 48,
        "latents_mean": [0.0] * 48,
        "latents_std": [1.0] * 48,
        "is_residual": True,
        "in_channels": 12,
        "out_channels": 12,
        "patch_size": 2,
        "scale_factor_spatial": 16,
    }
    scheduler = {
        "_class_name": "UniPCMultistepScheduler",
        "prediction_type": "flow_prediction",
        "use_flow_sigmas": True,
        "use_karras_sigmas": True,
        "sigma_min": 0.147,
        "sigma_max": 200,
    }
    index = {
        "_class_name": "Cosmos3OmniPipeline",
        "vae": ["diffusers", "AutoencoderKLWan"],
        "enable_safety_checker": False,
    }
    write_tokenizer(folder / "text_tokenizer")
    _pipeline(folder, "Cosmos3OmniPipeline", transformer, vae, scheduler)
    return write_configs(folder, {"model_index.json": index})


def bagel(folder: Path, small: bool = False) -> Path:
    """Writes the configs of ByteDance-Seed/BAGEL-7B-MoT."""
    llm = {
        **decoder_sizes(small, layers=28, width=3584, inner=18944, heads=28, kv_heads=4),
        "vocab_size": 64 if small else 152064,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    vit = {
        **decoder_sizes(small, layers=27, width=1152, inner=4304, heads=16, kv_heads=16),
        "image_size": 980,
        "patch_size": 14,
    }
    write_tokenizer(folder)
    configs = {"config.json": {"model_type": "bagel"}, "llm_config.json": llm, "vit_config.json": vit}
    return write_configs(folder, configs)


def qwen3_8b(folder: Path, small: bool = False) -> Path:
    """Writes the config of Qwen/Qwen3-8B."""
    sizes = decoder_sizes(small, layers=36, width=4096, inner=12288, heads=32, kv_heads=8)
    return _write_qwen3(folder, {"model_type": "qwen3", **sizes, "head_dim": 128}, small)


def qwen3_8b_awq(folder: Path, small: bool = False) -> Path:
    """Writes the config of Qwen3-8B in AWQ, with 4 bits in groups of 128."""
    config = json.loads((qwen3_8b(folder, small) / "config.json").read_text())
    awq = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128, "zero_point": True}
    return write_configs(folder, {"config.json": config | {"quantization_config": awq}})


def qwen3_30b(folder: Path, small: bool = False) -> Path:
    """Writes the config of Qwen/Qwen3-30B-A3B."""
    return _write_qwen3(folder, {"model_type": "qwen3_moe", **_qwen3_30b_sizes(small), "norm_topk_prob": True}, small)


def qwen3_5_9b(folder: Path, small: bool = False) -> Path:
    """Writes the config of Qwen/Qwen3.5-9B's language model, without its image encoder."""
    sizes = decoder_sizes(small, layers=32, width=4096, inner=12288, heads=16, kv_heads=4)
    pattern = ["linear_attention"] * (1 if small else 3) + ["full_attention"]
    vocabulary = 64 if small else 248320
    config = {
        "model_type": "qwen3_5_text",
        **sizes,
        "head_dim": 256,
        "layer_types": pattern * (sizes["num_hidden_layers"] // len(pattern)),
        "linear_num_key_heads": 1 if small else 16,
        "linear_num_value_heads": 2 if small else 32,
        "linear_key_head_dim": 16 if small else 128,
        "linear_value_head_dim": 16 if small else 128,
        "linear_conv_kernel_dim": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "vocab_size": vocabulary,
        "max_position_embeddings": 262144,
        "tie_word_embeddings": False,
    }
    write_tokenizer(folder, vocabulary=vocabulary)
    return write_configs(folder, {"config.json": config})


def _write_qwen3(folder: Path, config: dict[str, Any], small: bool) -> Path:
    vocabulary = 64 if small else 151936
    common = {"vocab_size": vocabulary, "max_position_embeddings": 40960, "tie_word_embeddings": False}
    write_tokenizer(folder, vocabulary=vocabulary)
    return write_configs(folder, {"config.json": config | common})


def _qwen3_moe(
    small: bool, *, layers: int, width: int, heads: int, kv_heads: int, expert_size: int, top_k: int
) -> dict[str, Any]:
    return {
        **decoder_sizes(small, layers=layers, width=width, inner=3 * width, heads=heads, kv_heads=kv_heads),
        "head_dim": 128,
        "num_experts": 4 if small else 128,
        "num_experts_per_tok": 2 if small else top_k,
        "moe_intermediate_size": 32 if small else expert_size,
    }


def _qwen3_30b_sizes(small: bool) -> dict[str, Any]:
    return _qwen3_moe(small, layers=48, width=2048, heads=32, kv_heads=4, expert_size=768, top_k=8)


_OMNI_ROLE_TOKENS = {
    "im_start": "<|im_start|>",
    "im_end": "<|im_end|>",
    "tts_pad": "<|tts_pad|>",
    "tts_bos": "<|tts_bos|>",
    "tts_eos": "<|tts_eos|>",
    "user": "user",
    "assistant": "assistant",
}
_OMNI_MEDIA_TOKENS = {
    "image_token": "<|image_pad|>",
    "audio_token": "<|audio_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_OMNI_ROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}


def qwen3_omni(folder: Path, small: bool = False) -> Path:
    """Writes the configs of Qwen/Qwen3-Omni-30B-A3B-Instruct. What is not named here has transformers' default."""
    vocabulary = 128 if small else 152064
    special = _OMNI_ROLE_TOKENS | _OMNI_MEDIA_TOKENS
    chat = CHAT.replace("m.content", "m.content if m.content is string else m.content[-1].text") + " the"
    write_tokenizer(
        folder, list(special.values()), vocabulary, chat_template=chat, extra_special_tokens=dict(_OMNI_MEDIA_TOKENS)
    )
    # The special tokens are the last of the vocabulary.
    ids = {name: index for index, name in enumerate(special, start=vocabulary - len(special))}
    media_ids = {f"{kind}_token_id": ids[f"{kind}_token"] for kind in ("image", "audio", "video")}
    role_ids = {f"{name}_token_id": ids[name] for name in _OMNI_ROLE_TOKENS}
    thinker = _omni_thinker(small, vocabulary)
    config = {
        "model_type": "qwen3_omni_moe",
        "thinker_config": thinker | media_ids,
        "talker_config": _omni_talker(small, thinker["text_config"]) | media_ids,
        "code2wav_config": {
            **decoder_sizes(small, layers=8, width=1024, inner=3072, heads=16, kv_heads=16),
            "decoder_dim": 32 if small else 1536,
        },
        **role_ids,
    }
    preprocessor = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 128,
        "patch_size": 16,
        "merge_size": 2,
        "min_pixels": 3136,
        "max_pixels": 12845056,
    }
    return write_configs(folder, {"config.json": config, "preprocessor_config.json": preprocessor})


def _omni_thinker(small: bool, vocabulary: int) -> dict[str, Any]:
    text = _qwen3_30b_sizes(small) | {"rope_parameters": _OMNI_ROPE, "vocab_size": vocabulary}
    vision = {"out_hidden_size": text["hidden_size"]}
    audio = {"output_dim": text["hidden_size"]}
    if small:
        vision.update(depth=1, hidden_size=32, intermediate_size=32, deepstack_visual_indexes=[0], num_heads=2)
        audio.update(encoder_layers=1, d_model=40, encoder_ffn_dim=32, downsample_hidden_size=8)
    return {"text_config": text, "vision_config": vision, "audio_config": audio}


def _omni_talker(small: bool, thinker_text: dict[str, Any]) -> dict[str, Any]:
    return {
        "text_config": {
            **_qwen3_moe(small, layers=20, width=1024, heads=16, kv_heads=2, expert_size=384, top_k=6),
            "rope_parameters": _OMNI_ROPE,
            "vocab_size": 3072,
            "intermediate_size": 32 if small else 2048,
            "shared_expert_intermediate_size": 32 if small else 768,
        },
        "code_predictor_config": {
            **decoder_sizes(small, layers=5, width=1024, inner=3072, heads=16, kv_heads=8),
            "vocab_size": 2048,
            "num_code_groups": 16,
        },
        "thinker_hidden_size": thinker_text["hidden_size"],
        "accept_hidden_layer": thinker_text["num_hidden_layers"] // 2,
        "speaker_id": {"ethan": 2302},
        "spatial_merge_size": 2,
        "codec_eos_token_id": 2150,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
        "codec_pad_id": 2148,
        "codec_bos_id": 2149,
        "num_code_groups": 16,
    }


def _pipeline(
    folder: Path, name: str, transformer: Mapping[str, Any], vae: Mapping[str, Any], scheduler: Mapping[str, Any]
) -> Path:
    configs = {
        "model_index.json": {"_class_name": name},
        "transformer/config.json": transformer,
        "vae/config.json": vae,
        "scheduler/scheduler_config.json": scheduler,
    }
    return write_configs(folder, configs)
