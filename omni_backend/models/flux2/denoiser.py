"""Runs the layers before and after FLUX.2's blocks."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights
from omni_backend.models.flux2.encoder import DevEncoder, KleinEncoder
from omni_backend.models.flux2.model import Flux2Model
from omni_backend.ops.device import Placement
from omni_backend.runners.base import Runner
from omni_backend.runners.dit.joint import Grid, JointDenoiser
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.positions import position_grid, rope_cos_sin
from omni_backend.runners.dit.state import DitState

REFERENCE_SPACING = 10  # Consecutive images are this far apart on RoPE's first axis.


class Flux2Denoiser(JointDenoiser):
    diffusers_class = diffusers.Flux2Transformer2DModel
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    patch = 1

    def build_model(self, weights: Sequence[Weights], placement: Placement) -> Flux2Model:
        return Flux2Model(self.config, weights[0], placement)

    def shift(self, task: DitState, image_tokens: int) -> float:
        return compute_empirical_mu(image_tokens, task.diffusion_params.steps)

    def embed_text(self, text: Tensor) -> Tensor:
        return self.outer.context_embedder(text)

    def embed_patches(self, patches: Tensor) -> Tensor:
        return self.outer.x_embedder(patches)

    def embed_times(self, task: DitState, seq: int, times: Tensor) -> Tensor:
        scale = task.diffusion_params.guidance  # only FLUX.2-dev takes one
        guidance = None if scale is None else times.new_tensor([scale]) * 1000
        return self.outer.time_guidance_embed(times * 1000, guidance)

    def conditioning(self, time_embedding: Tensor, has_references: bool) -> Tensor:
        """Projects the modulations once for all blocks, which share them."""
        text = self.outer.double_stream_modulation_txt(time_embedding)
        image = self.outer.double_stream_modulation_img(time_embedding)
        double_stream = torch.cat([text, image, image] if has_references else [text, image])
        single_stream = self.outer.single_stream_modulation(time_embedding).expand(len(double_stream), -1)
        return torch.cat([double_stream, single_stream], dim=1)

    def cos_sin(self, text_tokens: int, grids: Sequence[Grid]) -> Tensor:
        """Computes RoPE over four axes: image index, row, column, and position in the text."""
        positions = [position_grid(0, 0, 0, range(text_tokens))]
        for number, (rows, columns) in enumerate(grids):
            positions.append(position_grid(REFERENCE_SPACING * number, range(rows), range(columns), 0))
        return rope_cos_sin(torch.cat(positions), self.config.axes_dims_rope, self.config.rope_theta, self.device)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    encoder_class = DevEncoder if checkpoint.architecture == "Flux2Pipeline" else KleinEncoder
    return load_stage(encoder_class, Flux2Denoiser, checkpoint, role, placement, config)
