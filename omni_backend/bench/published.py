"""Checkpoints without weights, for `load_format: dummy`: the published models' sizes, and small ones of the same kind.

The sizes are those of copies of the published configs. The tokenizer is a stand-in with one token for each of the
benchmarks' words, so nothing is fetched.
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
    """Made-up words fill it to `vocabulary` tokens."""
    known = ["<unk>", *WORDS]
    known += [f"w{number}" for number in range(vocabulary - len(known) - len(special))]
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(known)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(list(special))
    options = {"eos_token": special[1], "chat_template": CHAT} | options
    PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained(folder)


def _decoder(layers: int, width: int, inner: int, heads: int, kv_heads: int, small: bool) -> dict[str, int]:
    sizes = (2, 64, 128, 4, 4 if heads == kv_heads else 2) if small else (layers, width, inner, heads, kv_heads)
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    return dict(zip(names, sizes, strict=True))


def omnigen(folder: Path, small: bool = False) -> Path:
    """Shitao/OmniGen-v1-diffusers"""
    sizes = _decoder(32, 3072, 8192, 32, 32, small)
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
    """nvidia/Cosmos3-Nano"""
    transformer = {
        **_decoder(36, 4096, 12288, 32, 8, small),
        "head_dim": 16 if small else 128,
        "vocab_size": 64 if small else 151936,
        "max_position_embeddings": 262144,
        "rope_scaling": {"mrope_section": [4, 2, 2] if small else [24, 20, 20]},
    }
    vae = {
        **({"base_dim": 8} if small else {"base_dim": 160, "decoder_base_dim": 256}),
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
    }
    scheduler |= {"use_karras_sigmas": True, "sigma_min": 0.147, "sigma_max": 200}
    write_tokenizer(folder / "text_tokenizer")
    index: dict[str, object] = {"_class_name": "Cosmos3OmniPipeline", "vae": ["diffusers", "AutoencoderKLWan"]}
    index["enable_safety_checker"] = False
    _pipeline(folder, "Cosmos3OmniPipeline", transformer, vae, scheduler)
    return write_configs(folder, {"model_index.json": index})


def bagel(folder: Path, small: bool = False) -> Path:
    """ByteDance-Seed/BAGEL-7B-MoT"""
    llm: dict[str, Any] = {**_decoder(28, 3584, 18944, 28, 4, small), "vocab_size": 64 if small else 152064}
    llm |= {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    vit = _decoder(27, 1152, 4304, 16, 16, small) | {"image_size": 980, "patch_size": 14}
    write_tokenizer(folder)
    return write_configs(
        folder, {"config.json": {"model_type": "bagel"}, "llm_config.json": llm, "vit_config.json": vit}
    )


def qwen3_8b(folder: Path, small: bool = False) -> Path:
    """Qwen/Qwen3-8B"""
    config: dict[str, Any] = {"model_type": "qwen3", **_decoder(36, 4096, 12288, 32, 8, small), "head_dim": 128}
    config |= {"vocab_size": 64 if small else 151936, "max_position_embeddings": 40960, "tie_word_embeddings": False}
    write_tokenizer(folder, vocabulary=config["vocab_size"])
    return write_configs(folder, {"config.json": config})


def _qwen3_moe(
    layers: int, width: int, heads: int, kv_heads: int, inner: int, top_k: int, small: bool
) -> dict[str, Any]:
    config: dict[str, Any] = {**_decoder(layers, width, 3 * width, heads, kv_heads, small), "head_dim": 128}
    experts = (4, 2, 32) if small else (128, top_k, inner)
    return config | dict(zip(("num_experts", "num_experts_per_tok", "moe_intermediate_size"), experts, strict=True))


def qwen3_30b(folder: Path, small: bool = False) -> Path:
    """Qwen/Qwen3-30B-A3B"""
    config = {"model_type": "qwen3_moe", **_qwen3_moe(48, 2048, 32, 4, 768, 8, small), "norm_topk_prob": True}
    config |= {"vocab_size": 64 if small else 151936, "max_position_embeddings": 40960, "tie_word_embeddings": False}
    write_tokenizer(folder, vocabulary=config["vocab_size"])
    return write_configs(folder, {"config.json": config})


def qwen3_omni(folder: Path, small: bool = False) -> Path:
    """Qwen/Qwen3-Omni-30B-A3B-Instruct. What is not named here is transformers' default."""
    media = {f"{kind}_token": f"<|{kind}_pad|>" for kind in ("image", "audio", "video")}
    media |= {
        f"{kind}_{end}_token": f"<|{kind}_{word}|>"
        for kind in ("vision", "audio")
        for end, word in (("bos", "start"), ("eos", "end"))
    }
    roles = {name: f"<|{name}|>" for name in ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos")}
    roles |= {"user": "user", "assistant": "assistant"}
    vocabulary = 128 if small else 152064
    special = [*roles.values(), *media.values()]
    chat = CHAT.replace("m.content", "m.content if m.content is string else m.content[-1].text") + " the"
    write_tokenizer(folder, special, vocabulary, chat_template=chat, extra_special_tokens=media)
    ids = {name: vocabulary - len(special) + at for at, name in enumerate((*roles, *media))}
    marks = {f"{kind}_token_id": ids[f"{kind}_token"] for kind in ("image", "audio", "video")}
    rope: dict[str, Any] = {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
    }
    text = _qwen3_moe(48, 2048, 32, 4, 768, 8, small) | rope | {"vocab_size": vocabulary}
    width = text["hidden_size"]
    talker = _qwen3_moe(20, 1024, 16, 2, 384, 6, small) | rope | {"vocab_size": 3072}
    thinker = {"text_config": text, "vision_config": {"out_hidden_size": width}, "audio_config": {"output_dim": width}}
    if small:
        thinker["vision_config"] |= {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "deepstack_visual_indexes": [0],
            "num_heads": 2,
        }
        thinker["audio_config"] |= {
            "encoder_layers": 1,
            "d_model": 40,
            "encoder_ffn_dim": 32,
            "downsample_hidden_size": 8,
        }
    codes = {
        "codec_eos_token_id": 2150,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
    }
    codes |= {"codec_pad_id": 2148, "codec_bos_id": 2149, "num_code_groups": 16}
    config = {
        "model_type": "qwen3_omni_moe",
        "thinker_config": thinker | marks,
        "talker_config": {
            "text_config": talker
            | {"intermediate_size": 32 if small else 2048, "shared_expert_intermediate_size": 32 if small else 768},
            "code_predictor_config": _decoder(5, 1024, 3072, 16, 8, small)
            | {"vocab_size": 2048, "num_code_groups": 16},
            "thinker_hidden_size": width,
            "accept_hidden_layer": text["num_hidden_layers"] // 2,
            "speaker_id": {"ethan": 2302},
            "spatial_merge_size": 2,
            **codes,
            **marks,
        },
        "code2wav_config": _decoder(8, 1024, 3072, 16, 16, small) | {"decoder_dim": 32 if small else 1536},
        **{f"{name}_token_id": ids[name] for name in roles},
    }
    senses = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128, "patch_size": 16}
    senses |= {"merge_size": 2, "min_pixels": 3136, "max_pixels": 12845056}
    return write_configs(folder, {"config.json": config, "preprocessor_config.json": senses})


def _pipeline(folder: Path, name: str, *configs: Mapping[str, Any]) -> Path:
    files = ("transformer/config.json", "vae/config.json", "scheduler/scheduler_config.json")
    return write_configs(folder, {"model_index.json": {"_class_name": name}, **dict(zip(files, configs, strict=True))})
