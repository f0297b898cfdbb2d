"""A reference image goes into a row twice: as clean latents, and as SigLIP2 sees it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import Siglip2ImageProcessorPil, Siglip2VisionConfig, Siglip2VisionModel

from omni_backend.models.hunyuan_image3.backbone import grid_positions, text_positions
from omni_backend.models.hunyuan_image3.patches import Patches
from omni_backend.models.hunyuan_image3.settings import Settings
from omni_backend.models.hunyuan_image3.vae import Encoder
from omni_backend.ops.device import Placement, upload

_TOWER = {
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act", "layer_norm_eps"),
    *("num_channels", "num_patches", "patch_size"),
}

Scaled = tuple[int, Tensor, Mapping[str, Tensor]]  # a ratio, the pixels for the VAE, and those for the vision model


@dataclass(frozen=True)
class Reference:
    """Its tokens are the latents, a separator, and the patches with their padding."""

    ratio: int
    pixels: Tensor  # [3, height, width], in bytes
    noise: Tensor  # samples its latents
    patches: Tensor
    grid: tuple[int, int]  # of the patches

    @property
    def cells(self) -> int:
        return self.noise[0].numel()

    @property
    def digest(self) -> bytes:
        content = b"".join(part.numpy().tobytes() for part in (self.pixels, self.noise, self.patches))
        return hashlib.sha256(repr((self.ratio, self.grid)).encode() + content).digest()

    def positions(self, start: int) -> Tensor:
        positions, later = text_positions(start, self.cells + 1 + len(self.patches)), self.cells + 1
        positions[: self.cells] = grid_positions(start, *self.noise.shape[1:])
        positions[later : later + self.grid[0] * self.grid[1]] = grid_positions(start + later, *self.grid)
        return positions


class Vision(nn.Module):
    """The modules' names are the checkpoint's."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        config, self._settings = settings.model, settings
        self._processor = Siglip2ImageProcessorPil.from_dict(config["vit_processor"])
        self.vae = nn.ModuleDict({"encoder": Encoder(settings.vae)})
        tower = {key: value for key, value in config["vit"].items() if key in _TOWER}
        self.vision_model = Siglip2VisionModel(Siglip2VisionConfig(**tower | {"vision_use_head": False}))
        layers: list[nn.Module] = [nn.Linear(config["vit"]["hidden_size"], settings.width)]
        for _ in range(config["vit_aligner"]["depth"] - 1):
            layers += [nn.GELU(), nn.Linear(settings.width, settings.width)]
        self.vision_aligner = nn.ModuleDict({"layers": nn.Sequential(*layers)})

    def read(self, scaled: Scaled, generator: torch.Generator) -> Reference:
        ratio, pixels, seen = scaled
        noise = torch.randn(self._settings.vae["latent_channels"], *self._settings.grid(ratio), generator=generator)
        height, width = seen["spatial_shapes"][0].tolist()
        return Reference(ratio, pixels, noise, seen["pixel_values"][0], (height, width))

    def scale(self, image: Image.Image) -> Scaled:
        ratio = self._settings.nearest_ratio(image.height, image.width)
        pixels = torch.from_numpy(np.array(_covering(image, *self._settings.size(ratio)))).permute(2, 0, 1)
        return ratio, pixels, self._processor(image, return_tensors="pt", input_data_format="channels_last")

    def tokens(self, image: Reference, patches: Patches, separator: Tensor, placement: Placement) -> Tensor:
        device, dtype = placement.device, placement.dtype
        pixels, noise, seen = (
            upload(x, device).to(dtype) for x in (image.pixels / 127.5 - 1, image.noise, image.patches)
        )
        latents = patches.tokens(self.vae["encoder"](pixels, noise), torch.zeros(1, device=device))
        real = torch.arange(len(seen), device=device) < image.grid[0] * image.grid[1]
        features = self.vision_model(seen[None], real[None], torch.tensor([image.grid])).last_hidden_state[0]
        return torch.cat([latents, separator, self.vision_aligner["layers"](features)])


def _covering(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scaled until it covers that size, and cut to its middle."""
    scale = max(height / image.height, width / image.width)
    image = image.resize((round(scale * image.width), round(scale * image.height)), Image.Resampling.LANCZOS)
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
