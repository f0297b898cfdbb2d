"""As `published`, for the diffusion transformers. With `heads`, a model has so many and is cut down to match."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_backend.bench.published import write_configs, write_tokenizer

Part = tuple[str, str, Mapping[str, Any]]  # its library, its class and its config
_BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}


def write_pipeline(folder: Path, name: str, parts: Mapping[str, Part], **settings: Any) -> Path:
    index: dict[str, Any] = {"_class_name": name, **settings}
    for part, (library, cls, config) in parts.items():
        index[part] = [library, cls]
        if part.startswith("tokenizer"):
            write_tokenizer(folder / part, pad_token="<unk>", **config)
        else:
            write_configs(folder, {f"{part}/{'scheduler_' * (part == 'scheduler')}config.json": config})
    return write_configs(folder, {"model_index.json": index})


def tokenizer(length: int = 131_072) -> Part:
    return "transformers", "PreTrainedTokenizerFast", {"model_max_length": length}


def euler(**settings: Any) -> Part:
    return "diffusers", "FlowMatchEulerDiscreteScheduler", settings


def language_model(layers: int, width: int, inner: int, heads: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "head_dim": 128}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def t5(small: bool) -> dict[str, Any]:
    sizes = (2, 128, 320, 2) if small else (24, 4096, 10240, 64)
    names = "num_layers", "d_model", "d_ff", "num_heads"
    return dict(zip(names, sizes, strict=True)) | {"feed_forward_proj": "gated-gelu"}


def _flux_vae(small: bool) -> Part:
    config = {"block_out_channels": [32] * 4 if small else [128, 256, 512, 512], "layers_per_block": 2, **_BLOCKS}
    config |= {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    return "diffusers", "AutoencoderKL", config | {"use_quant_conv": False, "use_post_quant_conv": False}


def flux(folder: Path, heads: int = 0) -> Path:
    """black-forest-labs/FLUX.1-dev"""
    small, text = bool(heads), t5(bool(heads))
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    clip |= {"hidden_size": 48, "intermediate_size": 192, "num_hidden_layers": 1, "vocab_size": 49408} if small else {}
    transformer = {"guidance_embeds": True, "joint_attention_dim": text["d_model"]}
    transformer |= {"pooled_projection_dim": clip["hidden_size"]}
    transformer |= {"num_attention_heads": heads, "num_layers": heads, "num_single_layers": 2 * heads} if small else {}
    parts = {
        "scheduler": euler(use_dynamic_shifting=True, shift=3.0),
        "tokenizer": tokenizer(77),
        "tokenizer_2": tokenizer(512),
        "text_encoder": ("transformers", "CLIPTextModel", clip),
        "text_encoder_2": ("transformers", "T5EncoderModel", text),
        "transformer": ("diffusers", "FluxTransformer2DModel", transformer),
        "vae": _flux_vae(small),
    }
    return write_pipeline(folder, "FluxPipeline", parts)


def qwen_image(folder: Path, heads: int = 0) -> Path:
    """Qwen/Qwen-Image"""
    text = language_model(2, 128, 640, 1, 1) | {"vocab_size": 1024} if heads else language_model(28, 3584, 18944, 28, 4)
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    vision = {"depth": 1, "hidden_size": 32} if heads else {"depth": 32, "hidden_size": 1280}
    vision |= {"intermediate_size": 3420, "out_hidden_size": text["hidden_size"]}
    transformer = {"joint_attention_dim": text["hidden_size"]}
    transformer |= {"num_attention_heads": heads, "num_layers": 3 * heads} if heads else {}
    encoder = {"text_config": text, "vision_config": vision}
    parts = {
        "scheduler": euler(use_dynamic_shifting=True, shift_terminal=0.02, max_image_seq_len=8192, max_shift=0.9),
        "tokenizer": tokenizer(),
        "text_encoder": ("transformers", "Qwen2_5_VLForConditionalGeneration", encoder),
        "transformer": ("diffusers", "QwenImageTransformer2DModel", transformer),
        "vae": ("diffusers", "AutoencoderKLQwenImage", {"base_dim": 8 if heads else 96}),
    }
    return write_pipeline(folder, "QwenImagePipeline", parts)


def z_image(folder: Path, heads: int = 0) -> Path:
    """Tongyi-MAI/Z-Image-Turbo"""
    text = language_model(2, 128, 480, 2, 1) | {"vocab_size": 1024} if heads else language_model(36, 2560, 9728, 32, 8)
    transformer = {"cap_feat_dim": text["hidden_size"], "axes_lens": [1536, 512, 512]}
    if heads:
        transformer |= {"dim": 128 * heads, "n_heads": heads, "n_kv_heads": heads, "n_layers": 3 * heads}
    parts = {
        "scheduler": euler(shift=3.0),
        "tokenizer": tokenizer(),
        "text_encoder": ("transformers", "Qwen3Model", text),
        "transformer": ("diffusers", "ZImageTransformer2DModel", transformer),
        "vae": _flux_vae(bool(heads)),
    }
    return write_pipeline(folder, "ZImagePipeline", parts)
