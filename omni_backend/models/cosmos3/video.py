"""Cosmos3's stages in the video pipeline. Frames are further tokens of the same towers."""

import math
from typing import Any

from msgspec import structs

from omni_backend.config.params import MAX_VIDEO_PIXELS, VideoParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.models.cosmos3.runners import Cosmos3Denoiser, Cosmos3Prompt, check_guardrail
from omni_backend.ops.device import MemoryMeter, Placement
from omni_backend.runners.base import Runner
from omni_backend.runners.diffusion import DenoiseState

PROFILED_SIDE = 2048
PROFILED_LATENTS = 3  # at least, in time: the VAE takes less for the first two than for each further one


class Cosmos3VideoDenoiser(Cosmos3Denoiser):
    video = True
    latent_axes = (2, 3)

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(checkpoint, placement)
        self.max_num_batched_tokens = self.max_seqs * self._specs.of_params(VideoParams()).tokens

    def profile_request(self, add: Add, tokens: int) -> Add:
        """Square and guided, with as many frames as fill the step."""
        cells = min(math.ceil((tokens / self.max_seqs / PROFILED_LATENTS) ** 0.5), PROFILED_SIDE // self.cell)
        side = cells * self.cell
        stride = self._specs.stride
        latents = max(math.ceil(tokens / self.max_seqs / cells**2), PROFILED_LATENTS)
        further = min(latents - 1, (MAX_VIDEO_PIXELS // side**2 - 1) // stride)
        params = VideoParams(height=side, width=side, num_frames=further * stride + 1)
        return structs.replace(add, query=structs.replace(add.query, params=params), seqs=add.seqs * self.max_seqs)

    def profile_media(self, task: DenoiseState, tokens: int, meter: MemoryMeter, room: int) -> None:
        super().profile_media(task, tokens, meter, room)
        self.tile_side = self.tile_side or task.latents.shape[-1]  # larger frames have not been measured


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    check_guardrail(checkpoint, config)
    return Cosmos3Prompt(checkpoint, placement) if role.produces else Cosmos3VideoDenoiser(checkpoint, placement)
