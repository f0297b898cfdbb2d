"""Cosmos3's stages in the video pipeline. Frames are further tokens of the same towers."""

import math
from dataclasses import replace
from typing import Any

from msgspec import structs

from omni_backend.config.params import MAX_VIDEO_PIXELS, VideoParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.models.cosmos3.runners import MAX_SEQS, Cosmos3Denoiser, Cosmos3Prompt, check_guardrail
from omni_backend.ops.device import MemoryMeter, Placement
from omni_backend.runners.base import Runner
from omni_backend.runners.diffusion import DenoiseState

MAX_PROFILED_SIDE = 2048
MIN_PROFILED_LATENT_FRAMES = 3  # the VAE takes less memory for the first two than for each further one


class Cosmos3VideoDenoiser(Cosmos3Denoiser):
    video = True
    latent_axes = (2, 3)

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(checkpoint, placement)
        default_video = self._specs.of_params(VideoParams())
        self.spec = replace(self.spec, max_num_batched_tokens=MAX_SEQS * default_video.tokens)

    def profile_request(self, add: Add, tokens: int) -> Add:
        """Asks for a square, guided video with as many frames as fill the step."""
        seq_tokens = tokens / MAX_SEQS
        cells = math.ceil((seq_tokens / MIN_PROFILED_LATENT_FRAMES) ** 0.5)  # along each side
        cells = min(cells, MAX_PROFILED_SIDE // self.cell)
        side = cells * self.cell
        stride = self._specs.stride
        latent_frames = max(math.ceil(seq_tokens / cells**2), MIN_PROFILED_LATENT_FRAMES)
        max_frames = MAX_VIDEO_PIXELS // side**2
        further_latent_frames = min(latent_frames - 1, (max_frames - 1) // stride)
        params = VideoParams(height=side, width=side, num_frames=further_latent_frames * stride + 1)
        return structs.replace(add, query=structs.replace(add.query, params=params), seqs=add.seqs * MAX_SEQS)

    def profile_media(self, task: DenoiseState, tokens: int, meter: MemoryMeter, room: int) -> None:
        super().profile_media(task, tokens, meter, room)
        self.tile_side = self.tile_side or task.latents.shape[-1]  # larger frames have not been measured


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    check_guardrail(checkpoint, config)
    return Cosmos3Prompt(checkpoint, placement) if role.produces else Cosmos3VideoDenoiser(checkpoint, placement)
