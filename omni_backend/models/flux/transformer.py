"""FLUX.1's transformer: blocks with weights of their own for the text, and then blocks that have one set."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor

from omni_backend.layers.block import Shape
from omni_backend.layers.dit.block import Branch, DitLayer
from omni_backend.layers.linear import Linear
from omni_backend.layers.sharding import part_of_inputs
from omni_backend.models.flux.encoder import FluxEncoder
from omni_backend.runners.dit.joint import Grid, JointTransformer, branch_of
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.dit.transformer import at, grid


class FluxTransformer(JointTransformer):
    model_class = diffusers.FluxTransformer2DModel
    block_lists = "transformer_blocks", "single_transformer_blocks"

    def shape(self, layers: int) -> Shape:
        heads = self.config.num_attention_heads
        head_dim = self.config.attention_head_dim
        width = heads * head_dim
        return Shape(layers, width, 4 * width, heads, heads, head_dim, 1e-6, qk_norm=True, branched=True)

    def layer(self, block: Any) -> DitLayer:
        if hasattr(block, "ff"):
            sides = (False, block.ff.net, block.norm1), (True, block.ff_context.net, block.norm1_context)
            image, text = (
                branch_of(
                    block.attn, text, Linear.of(mlp[0].proj), Linear.of(mlp[2]), modulation=Linear.of(norm.linear)
                )
                for text, mlp, norm in sides
            )
            return DitLayer(image, text)
        attention = block.attn
        both = Linear.of(block.proj_out)
        width = self.model.inner_dim
        q, k, v, up, modulation = map(
            Linear.of, (attention.to_q, attention.to_k, attention.to_v, block.proj_mlp, block.norm.linear)
        )
        out = part_of_inputs(both, slice(0, width))
        down = part_of_inputs(both, slice(width, None))
        norms = attention.norm_q.weight, attention.norm_k.weight
        return DitLayer(Branch(q, k, v, out, *norms, up, down, modulation=modulation), parallel=True)

    def embed_text(self, text: Tensor) -> Tensor:
        return self.model.context_embedder(text)

    def embed_image(self, patches: Tensor) -> Tensor:
        return self.model.x_embedder(patches)

    def embed_times(self, task: DitState, seq: int, times: Tensor) -> Tensor:
        guidance = [times.new_tensor([task.drawing.guidance]) * 1000] * self.config.guidance_embeds
        return self.model.time_text_embed(times * 1000, *guidance, task.inputs[f"pooled.{seq}"].to(self.dtype))

    def cos_sin(self, text_tokens: int, grids: Sequence[Grid]) -> Tensor:
        images = [grid(at(number), range(rows), range(columns)) for number, (rows, columns) in enumerate(grids)]
        return self.rope(torch.cat([images[0].new_zeros(text_tokens, 3), *images]), self.config.axes_dims_rope, 10_000)


load = partial(load_stage, FluxEncoder, FluxTransformer)
