"""diffusers' OmniGen transformer, with paged attention plugged in."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import AutoencoderKL, OmniGenTransformer2DModel
from torch import Tensor

from omni_backend.errors import StartError
from omni_backend.models.checkpoint import Checkpoint
from omni_backend.models.omnigen.prompt import LONG_ROPE, PATCH, VAE_SCALE
from omni_backend.models.weights import load_module
from omni_backend.worker.attention import PagedAttention
from omni_backend.worker.device import Placement


class _Processor:
    """A block passes on only a mask and a rotation, so the step's attention comes in the mask's place."""

    def __init__(self, layer: int) -> None:
        self._layer = layer

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: PagedAttention,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> Any:
        cos, sin = image_rotary_emb
        q, k, v = (
            project(hidden_states).unflatten(1, (-1, cos.shape[-1])) for project in (attn.to_q, attn.to_k, attn.to_v)
        )
        q, k = ((x * cos + x.roll(x.shape[-1] // 2, -1) * sin).to(x.dtype) for x in (q, k))
        return attn.to_out[0](attention_mask(self._layer, q, k, v).flatten(1))


class Backbone:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, draws: bool) -> None:
        self.model = model = load_module(
            OmniGenTransformer2DModel, checkpoint.folder / "transformer", dtype=placement.dtype
        )
        # SDXL's VAE overflows in float16.
        vae_dtype = torch.float32 if placement.dtype is torch.float16 else placement.dtype
        self.vae = load_module(AutoencoderKL, checkpoint.folder / "vae", dtype=vae_dtype)
        self.vae_dtype, self.config = vae_dtype, model.config
        if self.config.patch_size != PATCH or 2 ** (len(self.vae.config.block_out_channels) - 1) != VAE_SCALE:
            raise StartError(f"model: OmniGen needs a patch_size of {PATCH} and a VAE that scales by {VAE_SCALE}")
        if draws:
            del model.embed_tokens, model.patch_embedding.input_image_proj, self.vae.encoder
        else:
            del model.time_token, model.t_embedder, model.norm_out, model.proj_out, self.vae.decoder
        model.to(placement.device)
        self.vae.to(placement.device)
        self.device, self.dtype = placement.device, placement.dtype
        for layer, block in enumerate(model.layers):
            block.self_attn.set_processor(_Processor(layer))

    def run(
        self, hidden: Tensor, positions: Sequence[Tensor], variants: Sequence[int], attention: PagedAttention
    ) -> Tensor:
        """`hidden` is [tokens, width]. Each row has its positions, and its variant of RoPE."""
        flat = torch.cat(list(positions)).to(self.device)
        long = torch.tensor(variants).repeat_interleave(torch.tensor([len(row) for row in positions])) == LONG_ROPE
        long = long.to(self.device)
        # diffusers chooses the variant by the largest position, so we add one that makes the choice.
        limit = self.config.original_max_position_embeddings
        short_cos, short_sin = self.model.rope(hidden, flat.masked_fill(long, 0)[None])
        long_cos, long_sin = self.model.rope(hidden, torch.cat([flat, flat.new_tensor([limit])])[None])
        cos = torch.where(long[:, None], long_cos[:-1], short_cos)[:, None]
        sin = torch.where(long[:, None], long_sin[:-1], short_sin)[:, None]
        sin[..., : sin.shape[-1] // 2] *= -1
        for block in self.model.layers:
            hidden = block(hidden, attention, (cos, sin))
        return hidden
