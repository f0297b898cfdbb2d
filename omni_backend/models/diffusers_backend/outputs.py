"""Calls a pipeline, and reads the pixels, the sound and the safety checker's verdict from what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import ModularPipeline
from torch import Tensor

from omni_backend.media.video import Sound

_PIXEL_FIELDS = ("images", "frames", "videos")
_SAFETY_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


@dataclass(frozen=True)
class Generated:
    pixels: Tensor  # [3, height, width] or [3, frames, height, width], from -1 to 1, on the host
    sound: Sound | None
    blanked: bool  # by the checkpoint's safety checker


def generate(pipeline: Any, arguments: dict[str, Any]) -> Generated:
    vae = getattr(pipeline, "vae", None)
    vae_dtype = vae.dtype if vae else None
    try:
        output = pipeline(**arguments, output_type="np")
    finally:
        if vae and vae.dtype != vae_dtype:  # SDXL casts its VAE to float32 while it decodes, and may fail meanwhile
            vae.to(vae_dtype)
    fields = output.values if isinstance(pipeline, ModularPipeline) else output
    outputs = next(fields[name] for name in _PIXEL_FIELDS if fields.get(name) is not None)
    pixels = torch.as_tensor(outputs[0]).movedim(-1, 0)
    flags = [fields[name][0] for name in _SAFETY_FLAGS if fields.get(name) is not None]
    return Generated(pixels=pixels.mul_(2).sub_(1), sound=_sound(pipeline, fields), blanked=any(flags))


def _sound(pipeline: Any, fields: Mapping[str, Any]) -> Sound | None:
    if fields.get("audio") is None:
        return None
    if hasattr(pipeline, "vocoder"):  # LTX-2
        rate = pipeline.vocoder.config.output_sampling_rate
    else:
        rate = fields.get("sampling_rate") or pipeline.audio_sample_rate
    samples = torch.as_tensor(fields["audio"][0]).float().cpu()
    return Sound(samples=torch.atleast_2d(samples), rate=rate)
