"""Runs the layers before and after FLUX.1's blocks."""

from collections.abc import Sequence
from functools import partial

import diffusers
import torch
from torch import Tensor

from omni_backend.loading.weights import Weights
from omni_backend.models.flux.encoder import FluxEncoder
from omni_backend.models.flux.model import FluxModel
from omni_backend.ops.device import Placement
from omni_backend.runners.dit.joint import Grid, JointDenoiser
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.positions import ROPE_THETA, position_grid, rope_cos_sin
from omni_backend.runners.dit.state import DitState


class FluxDenoiser(JointDenoiser):
    diffusers_class = diffusers.FluxTransformer2DModel
    block_lists = ("transformer_blocks", "single_transformer_blocks")

    def build_model(self, weights: Sequence[Weights], placement: Placement) -> FluxModel:
        return FluxModel(self.config, weights[0], placement)

    def embed_text(self, text: Tensor) -> Tensor:
        return self.outer.context_embedder(text)

    def embed_patches(self, patches: Tensor) -> Tensor:
        return self.outer.x_embedder(patches)

    def embed_times(self, task: DitState, seq: int, times: Tensor) -> Tensor:
        pooled = task.inputs[f"pooled.{seq}"].to(self.dtype)
        if self.config.guidance_embeds:
            guidance = times.new_tensor([task.diffusion_params.guidance])
            return self.outer.time_text_embed(times * 1000, guidance * 1000, pooled)
        return self.outer.time_text_embed(times * 1000, pooled)

    def cos_sin(self, text_tokens: int, grids: Sequence[Grid]) -> Tensor:
        """Computes RoPE over three axes: image index, row and column. Every text token has the position (0, 0, 0)."""
        positions = [torch.zeros(text_tokens, 3, dtype=torch.int64)]
        for number, (rows, columns) in enumerate(grids):
            positions.append(position_grid(number, range(rows), range(columns)))
        return rope_cos_sin(torch.cat(positions), self.config.axes_dims_rope, ROPE_THETA, self.device)


load = partial(load_stage, FluxEncoder, FluxDenoiser)
