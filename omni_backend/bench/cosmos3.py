"""Runs diffusers' Cosmos3 pipeline as a reference, and makes small random checkpoints for it."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any

import torch

from omni_backend.bench.contest import Cost
from omni_backend.bench.machine import flops
from omni_backend.bench.work import shape_of
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.loading.checkpoint import Checkpoint

TEMPLATE_TOKENS = 45  # in SmolLM2's vocabulary; the negative sequence has only these
PIXELS_PER_TOKEN = 32  # along each side
LATENT_CHANNELS = 48


def save_random_cosmos3(
    folder: Path, width: int, layers: int, heads: int, vocabulary: str = DEFAULT_MODEL, **settings: Any
) -> None:
    """Saves a checkpoint in Cosmos3-Nano's layout and proportions, with a small VAE and `vocabulary`'s tokenizer."""
    from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, Cosmos3OmniTransformer, UniPCMultistepScheduler
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(vocabulary)
    tokenizer.add_tokens(["<|vision_start|>"], special_tokens=True)
    pairs = width // heads // 2
    spatial_pairs = pairs * 5 // 16
    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(heads // 4, 2),
        "head_dim": 2 * pairs,
        "vocab_size": len(tokenizer),
        "rope_scaling": {"mrope_section": [pairs - 2 * spatial_pairs, spatial_pairs, spatial_pairs]},
    }
    transformer = Cosmos3OmniTransformer(**sizes | settings)
    vae = AutoencoderKLWan(
        base_dim=8,
        z_dim=LATENT_CHANNELS,
        num_res_blocks=1,
        latents_mean=torch.linspace(-0.5, 0.5, LATENT_CHANNELS).tolist(),
        latents_std=torch.linspace(0.4, 1.2, LATENT_CHANNELS).tolist(),
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
    )
    # Freshly initialised attention is nearly uniform, and would hide a wrong position or mask.
    generator = torch.Generator().manual_seed(0)
    for name, weight in [*transformer.named_parameters(), *vae.named_parameters()]:
        weight.data.normal_(generator=generator)
        if "norm" in name:
            weight.data.mul_(0.2).add_(1.5 if ".self_attn." in name else 1)
        elif "embed_tokens" not in name:
            weight.data.mul_(0.1 if weight.ndim == 1 else weight[0].numel() ** -0.5)
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, use_karras_sigmas=True, sigma_min=0.147, sigma_max=200
    )
    pipeline = Cosmos3OmniPipeline(transformer, tokenizer, vae, scheduler, enable_safety_checker=False)
    pipeline.save_pretrained(folder, max_shard_size=transformer.num_parameters() * 2)


class StockCosmos3:
    def __init__(self, folder: Path, dtype: str = "float32", device: str = "cpu") -> None:
        from diffusers import Cosmos3OmniPipeline

        self.pipeline = Cosmos3OmniPipeline.from_pretrained(
            folder, dtype=getattr(torch, dtype), enable_safety_checker=False, sound_tokenizer=None, use_safetensors=True
        ).to(device)
        self.pipeline.set_progress_bar_config(disable=True)
        self._scheduler = self.pipeline.scheduler

    def __call__(self, prompt: str, seed: int, **options: Any) -> Any:
        return [frames[0] for frames in self.videos(prompt, seed, num_frames=1, **options)]

    def videos(self, prompt: str, seed: int, n: int = 1, flow_shift: float | None = None, **options: Any) -> Any:
        """Returns the frames of `n` videos. The pipeline makes one in each call, so the calls share a generator."""
        shifted = {"flow_shift": flow_shift, "use_karras_sigmas": False} if flow_shift else {}
        self.pipeline.scheduler = self._scheduler.from_config(self._scheduler.config, **shifted)
        generator = torch.Generator("cpu").manual_seed(seed)
        return [self.pipeline(prompt, generator=generator, **options).video for _ in range(n)]


def cosmos3_cost(folder: Path, lengths: Sequence[int], size: int, steps: int, prompt_once: bool = True) -> Cost:
    """Returns the transformer's arithmetic for the mean image, as `image_cost` does for OmniGen."""
    shape = shape_of(Checkpoint(folder).read_json("transformer/config.json"))
    image_tokens = ceil(size / PIXELS_PER_TOKEN) ** 2
    total = 0.0
    for length in lengths:
        prompt = length + TEMPLATE_TOKENS
        seq_lengths = (prompt, TEMPLATE_TOKENS)
        total += steps * sum(flops(shape, image_tokens, image_tokens + text) for text in seq_lengths)
        if prompt_once:
            total += flops(shape, prompt, prompt / 2)
        else:
            total += steps * sum(flops(shape, text, text / 2) for text in seq_lengths)
    return Cost(total / len(lengths))
