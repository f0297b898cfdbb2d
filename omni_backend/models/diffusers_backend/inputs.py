"""Holds what one request needs for its call of a pipeline."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers import LTXImageToVideoPipeline

from omni_backend.media.images import decode_image
from omni_backend.models.diffusers_backend.call import Call, CallThread
from omni_backend.models.diffusers_backend.request_copy import copy_for_request
from omni_backend.runners.diffusion import TokenCounts


@dataclass(frozen=True, kw_only=True)
class CallInputs:
    pipeline: Any  # the one that all requests share
    arguments: dict[str, Any]
    references: tuple[bytes, ...]  # image files, since decoded they may be far larger
    seed: int
    guider_scales: dict[str, float]  # by the guider's name, if the pipeline has guiders in place of a guidance_scale
    steps: int
    token_counts: TokenCounts
    step_tokens: int
    frames: int | None  # of a video
    fps: float | None

    def call_arguments(self) -> dict[str, Any]:
        generator = torch.Generator(_generator_device(self.pipeline)).manual_seed(self.seed)
        arguments = self.arguments | {"generator": generator}
        images = [decode_image("image", file) for file in self.references]
        if images:
            arguments["image"] = images if len(images) > 1 else images[0]
        return arguments

    def start(self, thread: CallThread) -> Call:
        return Call(copy_for_request(self.pipeline, self.guider_scales), self.call_arguments, self.seed, thread)


def _generator_device(pipeline: Any) -> torch.device:
    """Returns the CPU, so that a seed gives the same noise everywhere, unless the pipeline would fail with that."""
    if isinstance(pipeline, LTXImageToVideoPipeline) and pipeline.vae.config.timestep_conditioning:
        return pipeline.vae.device  # it draws the noise for its VAE there
    return torch.device("cpu")
