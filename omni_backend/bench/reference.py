"""Runs diffusers' OmniGen pipeline as a reference, and makes small random checkpoints for it."""

import io
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from omni_backend.config.settings import DEFAULT_MODEL

# The reference needs torchvision, whose wheel fails beside a CPU build of torch and then breaks transformers.
# So `make install` puts it in a folder of its own, where the server does not see it.
TORCHVISION = Path(sys.prefix, "reference")


def enable_torchvision() -> bool:
    """Makes torchvision importable, and tells whether it is. Call this before importing diffusers or transformers."""
    if TORCHVISION.is_dir() and str(TORCHVISION) not in sys.path:
        sys.path.append(str(TORCHVISION))
        if not torch.backends.cuda.is_built():  # its compiled operators cannot load, and it expects these two
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float limit) -> Tensor")
    try:
        import torchvision  # noqa: F401
    except (ImportError, RuntimeError):
        return False
    return True


def save_random_omnigen(
    folder: Path, width: int, layers: int, heads: int, short_rope_limit: int = 4096, vocabulary: str = DEFAULT_MODEL
) -> None:
    """Saves a checkpoint in OmniGen's layout and proportions, with a small VAE and `vocabulary`'s tokenizer."""
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, OmniGenPipeline, OmniGenTransformer2DModel
    from transformers import AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(vocabulary, add_bos_token=True)
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|end|>", "<|diffusion|>", "<img>", "</img>"])
    pairs = width // heads // 2
    transformer = OmniGenTransformer2DModel(
        hidden_size=width,
        num_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        intermediate_size=32 * math.ceil(width / 12),
        vocab_size=len(tokenizer),
        pad_token_id=2,
        pos_embed_max_size=128,
        original_max_position_embeddings=short_rope_limit,
        rope_scaling={
            "short_factor": torch.linspace(1, 3, pairs).tolist(),
            "long_factor": torch.linspace(1, 60, pairs).tolist(),
        },
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 16, 32, 32),
        norm_num_groups=8,
        scaling_factor=0.5,
    )
    scheduler = FlowMatchEulerDiscreteScheduler(invert_sigmas=True, num_train_timesteps=1)
    OmniGenPipeline(transformer, scheduler, vae, tokenizer).save_pretrained(folder)


class StockOmniGen:
    def __init__(self, folder: Path, dtype: str = "float32", device: str = "cpu") -> None:
        from diffusers import OmniGenPipeline

        self.pipeline = OmniGenPipeline.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
        self.pipeline.set_progress_bar_config(disable=True)

    def __call__(self, prompt: str, seed: int, images: Sequence[bytes] = (), n: int = 1, **options: Any) -> Any:
        """Generates the images of one prompt. In a batch, the pipeline would give all prompts the first's positions."""
        torch.manual_seed(seed)  # for the latents of input images
        return self.pipeline(
            prompt,
            input_images=[Image.open(io.BytesIO(image)).convert("RGB") for image in images] or None,
            num_images_per_prompt=n,
            generator=torch.Generator("cpu").manual_seed(seed),
            **options,
        ).images
