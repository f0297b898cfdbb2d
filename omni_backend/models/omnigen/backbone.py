"""diffusers' OmniGen transformer, whose blocks run in our stack."""

from typing import Any

import torch
from diffusers import AutoencoderKL, OmniGenTransformer2DModel
from torch import Tensor

from omni_backend.errors import StartError
from omni_backend.layers.block import Layer, Mlp, Shape
from omni_backend.layers.linear import Linear
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.pretrained import load_pretrained
from omni_backend.loading.weights import DIFFUSERS, open_weights, placed
from omni_backend.models.omnigen.prompt import LONG_ROPE, PATCH, VAE_SCALE
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.make_stack import make_stack


def _layer(layer: Any, inner: int) -> Layer:
    attention = layer.self_attn
    q, k, v, out = map(Linear.of, (attention.to_q, attention.to_k, attention.to_v, attention.to_out[0]))
    gate, up = Linear.of(layer.mlp.gate_up_proj).split(inner, inner)
    mlp = Mlp(gate, up, Linear.of(layer.mlp.down_proj))
    return Layer(layer.input_layernorm.weight, q, k, v, out, layer.post_attention_layernorm.weight, mlp)


class Backbone:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, draws: bool) -> None:
        weights = open_weights(checkpoint, placement, "transformer", DIFFUSERS)
        settings = checkpoint.read_json("transformer/config.json")
        adapted = weights.adapt(checkpoint, r"layers\.\d+\.(self_attn\.to_([qkv]|out\.0)|mlp\.\w+_proj)")
        self.model = model = weights.module(lambda: OmniGenTransformer2DModel.from_config(settings))
        # SDXL's VAE overflows in float16.
        vae_dtype = torch.float32 if placement.dtype is torch.float16 else placement.dtype
        self.vae = load_pretrained(AutoencoderKL, checkpoint, "vae", placement.device, vae_dtype)
        self.vae_dtype, self.config = vae_dtype, model.config
        if self.config.patch_size != PATCH or 2 ** (len(self.vae.config.block_out_channels) - 1) != VAE_SCALE:
            raise StartError(f"model: OmniGen needs a patch_size of {PATCH} and a VAE that scales by {VAE_SCALE}")
        if draws:
            del model.embed_tokens, model.patch_embedding.input_image_proj, self.vae.encoder
        else:
            del model.time_token, model.t_embedder, model.norm_out, model.proj_out, self.vae.decoder
        config, modules = self.config, list(model.layers)
        del model.layers
        heads = (
            config.num_attention_heads,
            config.num_key_value_heads,
            config.hidden_size // config.num_attention_heads,
        )
        shape = Shape(
            len(modules), config.hidden_size, config.intermediate_size, *heads, config.rms_norm_eps, adapted=adapted
        )
        self.stack = make_stack(shape, lambda index: _layer(modules[index], shape.intermediate_size), placement)
        placed(model, placement.device, placement.dtype)
        self.vae.to(memory_format=torch.channels_last)
        self.device, self.dtype = placement.device, placement.dtype

    def cos_sin(self, positions: Tensor, variant: int) -> Tensor:
        """The cosines and sines, as [2, tokens, pairs]."""
        # diffusers chooses the variant by the largest position, so we add one that makes the choice.
        choice = self.config.original_max_position_embeddings * (variant == LONG_ROPE)
        both = self.model.rope(positions, torch.cat([positions, positions.new_tensor([choice])])[None])
        return upload(torch.stack(both)[:, :-1, : self.stack.shape.head_dim // 2].contiguous(), self.device)
