"""Writes checkpoints without weights for the diffusion transformers, as `published` does for the other models.

With `heads` of 0 a model has its published size. Otherwise it has that many heads, and is cut down to match.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omni_backend.bench.published import write_configs, write_tokenizer

Part = tuple[str, str, Mapping[str, Any]]  # its library, its class and its config


def write_pipeline(folder: Path, name: str, parts: Mapping[str, Part], **settings: Any) -> Path:
    index: dict[str, Any] = {"_class_name": name, **settings}
    for part, (library, cls, config) in parts.items():
        index[part] = [library, cls]
        if part.startswith("tokenizer"):
            write_tokenizer(folder / part, pad_token="<unk>", **config)
        else:
            file = "scheduler_config.json" if part == "scheduler" else "config.json"
            write_configs(folder, {f"{part}/{file}": config})
    return write_configs(folder, {"model_index.json": index})


def tokenizer(length: int = 131_072) -> Part:
    return "transformers", "PreTrainedTokenizerFast", {"model_max_length": length}


def euler(**settings: Any) -> Part:
    return "diffusers", "FlowMatchEulerDiscreteScheduler", settings


def language_model(layers: int, width: int, inner: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "head_dim": 128,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def t5(small: bool) -> dict[str, Any]:
    if small:
        sizes = {"num_layers": 2, "d_model": 128, "d_ff": 320, "num_heads": 2}
    else:
        sizes = {"num_layers": 24, "d_model": 4096, "d_ff": 10240, "num_heads": 64}
    return {**sizes, "feed_forward_proj": "gated-gelu"}


def _image_vae(small: bool, **settings: Any) -> Part:
    config = {
        "block_out_channels": [32] * 4 if small else [128, 256, 512, 512],
        "layers_per_block": 2,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    return "diffusers", "AutoencoderKL", config | settings


def _flux_vae(small: bool) -> Part:
    no_convolutions = {"use_quant_conv": False, "use_post_quant_conv": False}
    return _image_vae(small, latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159, **no_convolutions)


def flux(folder: Path, heads: int = 0) -> Path:
    """Writes the configs of black-forest-labs/FLUX.1-dev."""
    small = heads > 0
    text = t5(small)
    clip = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    if small:
        clip.update(hidden_size=48, intermediate_size=192, num_hidden_layers=1, vocab_size=49408)
    transformer = {
        "guidance_embeds": True,
        "joint_attention_dim": text["d_model"],
        "pooled_projection_dim": clip["hidden_size"],
    }
    if small:
        transformer.update(num_attention_heads=heads, num_layers=heads, num_single_layers=2 * heads)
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
    """Writes the configs of Qwen/Qwen-Image."""
    if heads:
        text = language_model(layers=2, width=128, inner=640, heads=1, kv_heads=1) | {"vocab_size": 1024}
        vision = {"depth": 1, "hidden_size": 32}
    else:
        text = language_model(layers=28, width=3584, inner=18944, heads=28, kv_heads=4)
        vision = {"depth": 32, "hidden_size": 1280}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    text.update(bos_token_id=0, eos_token_id=0)
    vision.update(intermediate_size=3420, out_hidden_size=text["hidden_size"])
    transformer = {"joint_attention_dim": text["hidden_size"]}
    if heads:
        transformer.update(num_attention_heads=heads, num_layers=3 * heads)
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
    """Writes the configs of Tongyi-MAI/Z-Image-Turbo."""
    if heads:
        text = language_model(layers=2, width=128, inner=480, heads=2, kv_heads=1) | {"vocab_size": 1024}
    else:
        text = language_model(layers=36, width=2560, inner=9728, heads=32, kv_heads=8)
    transformer = {"cap_feat_dim": text["hidden_size"], "axes_lens": [1536, 512, 512]}
    if heads:
        transformer |= {"dim": 128 * heads, "n_heads": heads, "n_kv_heads": heads, "n_layers": 3 * heads}
    parts = {
        "scheduler": euler(shift=3.0),
        "tokenizer": tokenizer(),
        "text_encoder": ("transformers", "Qwen3Model", text),
        "transformer": ("diffusers", "ZImageTransformer2DModel", transformer),
        "vae": _flux_vae(small=heads > 0),
    }
    return write_pipeline(folder, "ZImagePipeline", parts)


def sdxl(folder: Path, heads: int = 0) -> Path:
    """Writes the configs of stabilityai/stable-diffusion-xl-base-1.0. `heads` are those of the UNet's first level."""
    small = heads > 0
    level_heads = [(heads or 5) * factor for factor in (1, 2, 4)]
    first_clip = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    second_clip = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 20}
    if small:
        first_clip.update(hidden_size=144, intermediate_size=576, num_hidden_layers=2)
        second_clip.update(hidden_size=240, intermediate_size=960, num_hidden_layers=2)
    second_clip["projection_dim"] = second_clip["hidden_size"]
    size_embedding = 32 if small else 256  # for each of the six numbers that give an image's size and crop
    unet = {
        "sample_size": 128,
        "block_out_channels": [64 * count for count in level_heads],
        "attention_head_dim": level_heads,  # in this class, that is the number of heads
        "transformer_layers_per_block": [1, 2, 10],
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "use_linear_projection": True,
        "cross_attention_dim": first_clip["hidden_size"] + second_clip["hidden_size"],
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": size_embedding,
        "projection_class_embeddings_input_dim": 6 * size_embedding + second_clip["projection_dim"],
    }
    schedule = {
        "beta_start": 0.00085,
        "beta_end": 0.012,
        "beta_schedule": "scaled_linear",
        "timestep_spacing": "leading",
        "steps_offset": 1,
    }
    parts = {
        "scheduler": ("diffusers", "EulerDiscreteScheduler", schedule),
        "tokenizer": tokenizer(77),
        "tokenizer_2": tokenizer(77),
        "text_encoder": ("transformers", "CLIPTextModel", first_clip),
        "text_encoder_2": ("transformers", "CLIPTextModelWithProjection", second_clip),
        "unet": ("diffusers", "UNet2DConditionModel", unet),
        "vae": _image_vae(small, latent_channels=4, scaling_factor=0.13025),
    }
    return write_pipeline(folder, "StableDiffusionXLPipeline", parts)
