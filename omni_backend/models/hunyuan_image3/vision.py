"""Encodes a reference image. It stands in a sequence twice: as the VAE's clean latents, and as SigLIP2's features."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import Siglip2ImageProcessorPil, Siglip2VisionConfig, Siglip2VisionModel

from omni_backend.models.hunyuan_image3.rope import grid_positions, text_positions
from omni_backend.models.hunyuan_image3.settings import Settings
from omni_backend.models.hunyuan_image3.vae import Encoder
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.prefill import image_digest, image_pixels

_SIGLIP_SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_act",
    "layer_norm_eps",
    "num_channels",
    "num_patches",
    "patch_size",
)


class ResizedImage(NamedTuple):
    ratio: int
    pixels: Tensor  # for the VAE, as [3, height, width] in bytes
    patches: Tensor  # for SigLIP2, padded to a fixed number
    patch_grid: tuple[int, int]


@dataclass(frozen=True)
class ReferenceImage:
    """Its tokens are the latents, a separator, and the patches with their padding."""

    resized: ResizedImage
    noise: Tensor  # with which its latents are sampled

    @property
    def latent_tokens(self) -> int:
        return self.noise[0].numel()

    @property
    def patch_tokens(self) -> int:
        return len(self.resized.patches)

    @property
    def digest(self) -> bytes:
        digest = hashlib.sha256(image_digest(self.resized.pixels, self.noise))
        digest.update(repr((self.resized.ratio, self.resized.patch_grid)).encode())
        digest.update(self.resized.patches.numpy().tobytes())
        return digest.digest()

    def positions(self, start: int) -> Tensor:
        """Returns its tokens' positions, if the first has the index `start`. Padding has the positions of text."""
        first_patch = self.latent_tokens + 1
        positions = text_positions(start + torch.arange(first_patch + self.patch_tokens))
        positions[: self.latent_tokens] = grid_positions(start, *self.noise.shape[1:])
        of_patches = grid_positions(start + first_patch, *self.resized.patch_grid)
        positions[first_patch : first_patch + len(of_patches)] = of_patches
        return positions


class ImageProcessor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._siglip_processor = Siglip2ImageProcessorPil.from_dict(settings.model["vit_processor"])

    def resize(self, image: Image.Image) -> ResizedImage:
        ratio = self._settings.nearest_ratio(image.height, image.width)
        pixels = image_pixels(_resize_and_crop(image, *self._settings.size(ratio)))
        inputs = self._siglip_processor(image, return_tensors="pt", input_data_format="channels_last")
        rows, columns = inputs["spatial_shapes"][0].tolist()
        return ResizedImage(ratio, pixels, patches=inputs["pixel_values"][0], patch_grid=(rows, columns))

    def with_noise(self, image: ResizedImage, generator: torch.Generator) -> ReferenceImage:
        latent_shape = (self._settings.vae["latent_channels"], *self._settings.grid(image.ratio))
        return ReferenceImage(image, noise=torch.randn(latent_shape, generator=generator))


class Vision(nn.Module):
    """Holds the two encoders. The modules' names are the checkpoint's."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        vit = settings.model["vit"]
        siglip_settings = {name: vit[name] for name in _SIGLIP_SETTINGS if name in vit}
        self.vae = nn.ModuleDict({"encoder": Encoder(settings.vae)})
        self.vision_model = Siglip2VisionModel(Siglip2VisionConfig(**siglip_settings | {"vision_use_head": False}))
        aligner: list[nn.Module] = [nn.Linear(vit["hidden_size"], settings.hidden_size)]
        for _ in range(settings.model["vit_aligner"]["depth"] - 1):
            aligner += [nn.GELU(), nn.Linear(settings.hidden_size, settings.hidden_size)]
        self.vision_aligner = nn.ModuleDict({"layers": nn.Sequential(*aligner)})

    def encode_latents(self, image: ReferenceImage, placement: Placement) -> Tensor:
        pixels = upload(image.resized.pixels / 127.5 - 1, placement.device).to(placement.dtype)
        noise = upload(image.noise, placement.device).to(placement.dtype)
        return self.vae["encoder"](pixels, noise)

    def encode_patches(self, image: ReferenceImage, placement: Placement) -> Tensor:
        """Returns SigLIP2's features as [patches, hidden_size]."""
        rows, columns = image.resized.patch_grid
        patches = upload(image.resized.patches, placement.device).to(placement.dtype)
        is_real = torch.arange(len(patches), device=placement.device) < rows * columns
        output = self.vision_model(patches[None], is_real[None], torch.tensor([[rows, columns]]))
        return self.vision_aligner["layers"](output.last_hidden_state[0])


def _resize_and_crop(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scales an image until it covers that size, and cuts out its middle."""
    scale = max(height / image.height, width / image.width)
    image = image.resize((round(scale * image.width), round(scale * image.height)), Image.Resampling.LANCZOS)
    left = round((image.width - width) / 2)
    top = round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
