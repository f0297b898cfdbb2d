"""Runs the layers before and after Qwen-Image's blocks."""

from collections.abc import Sequence
from functools import partial

import diffusers
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.errors import StartError
from omni_backend.loading.weights import Weights
from omni_backend.models.qwen_image.encoder import QwenEncoder
from omni_backend.models.qwen_image.model import QwenImageModel
from omni_backend.ops.device import Placement
from omni_backend.runners.dit.joint import Grid, JointDenoiser
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.positions import ROPE_THETA, position_grid, rope_cos_sin
from omni_backend.runners.dit.state import DitState

UNSUPPORTED_OPTIONS = ("guidance_embeds", "use_additional_t_cond", "use_layer3d_rope")


class QwenImageDenoiser(JointDenoiser):
    diffusers_class = diffusers.QwenImageTransformer2DModel
    block_lists = ("transformer_blocks",)

    def build_model(self, weights: Sequence[Weights], placement: Placement) -> QwenImageModel:
        for option in UNSUPPORTED_OPTIONS:
            if self.config[option]:
                raise StartError(f"model: a Qwen-Image with {option} is not supported")
        return QwenImageModel(self.config, weights[0], placement)

    def embed_text(self, text: Tensor) -> Tensor:
        return self.outer.txt_in(self.outer.txt_norm(text))

    def embed_patches(self, patches: Tensor) -> Tensor:
        return self.outer.img_in(patches)

    def embed_times(self, task: DitState, seq: int, times: Tensor) -> Tensor:
        return self._embed_times(times)

    def conditioning(self, time_embedding: Tensor, has_references: bool) -> Tensor:
        """Gives the reference images timestep 0 if the config sets `zero_cond_t`, since they have no noise."""
        if not (has_references and self.config.zero_cond_t):
            return super().conditioning(time_embedding, has_references)
        at_time_zero = self._embed_times(time_embedding.new_zeros(1))
        return F.silu(torch.cat([time_embedding, time_embedding, at_time_zero]))

    def cos_sin(self, text_tokens: int, grids: Sequence[Grid]) -> Tensor:
        """Computes RoPE over three axes: image index, row and column.

        Each image's rows and columns are centred on 0. A text token has the same position on all three axes, and the
        text starts at half of the longest side of any image.
        """
        text_start = max(max(grid) for grid in grids) // 2
        positions = [text_start + torch.arange(text_tokens)[:, None].expand(-1, 3)]
        for number, (rows, columns) in enumerate(grids):
            positions.append(position_grid(number, _centred(rows), _centred(columns)))
        return rope_cos_sin(torch.cat(positions), self.config.axes_dims_rope, ROPE_THETA, self.device)

    def guide(self, task: DitState, predictions: Tensor) -> Tensor:
        """Applies guidance, and rescales each token of the result to the norm of the conditional prediction."""
        if len(predictions) == 1:
            return predictions[0]
        guided = F.pixel_unshuffle(super().guide(task, predictions), self.patch)
        unguided = F.pixel_unshuffle(predictions[0], self.patch)
        return F.pixel_shuffle(guided * (unguided.norm(dim=0) / guided.norm(dim=0)), self.patch)

    def _embed_times(self, times: Tensor) -> Tensor:
        # diffusers reads only the dtype of `hidden_states`.
        return self.outer.time_text_embed(times, hidden_states=times)


def _centred(length: int) -> range:
    return range(length // 2 - length, length // 2)


load = partial(load_stage, QwenEncoder, QwenImageDenoiser)
