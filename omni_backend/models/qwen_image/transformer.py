"""Qwen-Image's transformer. All its blocks have weights of their own for the text."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.errors import StartError
from omni_backend.layers.block import Shape
from omni_backend.layers.dit.block import DitLayer
from omni_backend.layers.linear import Linear
from omni_backend.models.qwen_image.encoder import QwenEncoder
from omni_backend.runners.dit.joint import Grid, JointTransformer, branch_of
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.dit.transformer import at, grid


class QwenTransformer(JointTransformer):
    model_class = diffusers.QwenImageTransformer2DModel
    block_lists = ("transformer_blocks",)

    def shape(self, layers: int) -> Shape:
        config = self.config
        width = self.model.inner_dim
        for option in ("guidance_embeds", "use_additional_t_cond", "use_layer3d_rope"):
            if config[option]:
                raise StartError(f"model: a Qwen-Image with {option} is not supported")
        heads = config.num_attention_heads
        return Shape(
            layers, width, 4 * width, heads, heads, config.attention_head_dim, 1e-6, qk_norm=True, branched=True
        )

    def layer(self, block: Any) -> DitLayer:
        sides = (False, block.img_mlp.net, block.img_mod[1]), (True, block.txt_mlp.net, block.txt_mod[1])
        image, text = (
            branch_of(block.attn, text, Linear.of(mlp[0].proj), Linear.of(mlp[2]), modulation=Linear.of(modulation))
            for text, mlp, modulation in sides
        )
        return DitLayer(image, text)

    def embed_text(self, text: Tensor) -> Tensor:
        return self.model.txt_in(self.model.txt_norm(text))

    def embed_image(self, patches: Tensor) -> Tensor:
        return self.model.img_in(patches)

    def embed_times(self, task: DitState, seq: int, times: Tensor) -> Tensor:
        return self.model.time_text_embed(times, times)  # the second only for its dtype

    def conditioning(self, time: Tensor, has_references: bool) -> Tensor:
        if not (has_references and self.config.zero_cond_t):
            return super().conditioning(time, has_references)
        zero = time.new_zeros(1)  # the references have no noise
        return F.silu(torch.cat([time, time, self.model.time_text_embed(zero, zero)]))

    def cos_sin(self, text_tokens: int, grids: Sequence[Grid]) -> Tensor:
        """Each image lies about the origin, and the text goes along the diagonal from beyond them."""
        images = [grid(at(n), *(range(side // 2 - side, side // 2) for side in each)) for n, each in enumerate(grids)]
        text = max(map(max, grids)) // 2 + torch.arange(text_tokens)[:, None].expand(-1, 3)
        return self.rope(torch.cat([text, *images]), self.config.axes_dims_rope, 10_000)

    def guide(self, task: DitState, seqs: Tensor) -> Tensor:
        """Each token keeps the norm that the prompt alone gives it."""
        if len(seqs) == 1:
            return seqs[0]
        guided, own = (F.pixel_unshuffle(x, self.patch) for x in (super().guide(task, seqs), seqs[0]))
        return F.pixel_shuffle(guided * (own.norm(dim=0) / guided.norm(dim=0)), self.patch)


load = partial(load_stage, QwenEncoder, QwenTransformer)
