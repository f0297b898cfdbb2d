"""FLUX.2's transformer. All its blocks of one kind have the same modulation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import diffusers
import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch import Tensor

from omni_backend.layers.block import Shape
from omni_backend.layers.dit.block import Branch, DitLayer
from omni_backend.layers.linear import Linear
from omni_backend.layers.sharding import part_of_inputs
from omni_backend.models.flux2.encoder import KleinEncoder
from omni_backend.runners.dit.joint import Grid, JointTransformer, branch_of
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.dit.transformer import at, grid

REFERENCE_SPACING = 10  # on the first axis


class KleinTransformer(JointTransformer):
    model_class = diffusers.Flux2Transformer2DModel
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    patch = 1

    def shape(self, layers: int) -> Shape:
        config = self.config
        width = self.model.inner_dim
        heads = config.num_attention_heads
        inner = int(width * config.mlp_ratio)
        return Shape(
            layers, width, inner, heads, heads, config.attention_head_dim, config.eps, qk_norm=True, branched=True
        )

    def layer(self, block: Any) -> DitLayer:
        attention = block.attn
        width = self.model.inner_dim
        inner = int(width * self.config.mlp_ratio)
        if hasattr(block, "ff"):
            branches = []
            for text, mlp in ((False, block.ff), (True, block.ff_context)):
                gate, up = Linear.of(mlp.linear_in).split(inner, inner)
                branches.append(branch_of(attention, text, up, Linear.of(mlp.linear_out), gate=gate))
            return DitLayer(branches[0], branches[1], columns=(0, 6 * width))
        q, k, v, gate, up = Linear.of(attention.to_qkv_mlp_proj).split(width, width, width, inner, inner)
        out, down = (
            part_of_inputs(Linear.of(attention.to_out), part) for part in (slice(0, width), slice(width, None))
        )
        branch = Branch(q, k, v, out, attention.norm_q.weight, attention.norm_k.weight, up, down, gate)
        return DitLayer(branch, parallel=True, columns=(6 * width, 9 * width))

    def shift(self, task: DitState, tokens: int) -> float:
        return compute_empirical_mu(tokens, task.drawing.steps)

    def embed_text(self, text: Tensor) -> Tensor:
        return self.model.context_embedder(text)

    def embed_image(self, patches: Tensor) -> Tensor:
        return self.model.x_embedder(patches)

    def embed_times(self, task: DitState, seq: int, times: Tensor) -> Tensor:
        return self.model.time_guidance_embed(times * 1000, None)

    def conditioning(self, time: Tensor, has_references: bool) -> Tensor:
        model = self.model
        text = model.double_stream_modulation_txt(time)
        image = model.double_stream_modulation_img(time)
        double = torch.cat([text, image, image] if has_references else [text, image])
        return torch.cat([double, model.single_stream_modulation(time).expand(len(double), -1)], dim=1)

    def cos_sin(self, text_tokens: int, grids: Sequence[Grid]) -> Tensor:
        images = [grid(at(REFERENCE_SPACING * n), range(h), range(w), at(0)) for n, (h, w) in enumerate(grids)]
        text = grid(at(0), at(0), at(0), range(text_tokens))
        return self.rope(torch.cat([text, *images]), self.config.axes_dims_rope, self.config.rope_theta)


load = partial(load_stage, KleinEncoder, KleinTransformer)
