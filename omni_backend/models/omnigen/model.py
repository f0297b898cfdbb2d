"""OmniGen's transformer. It has Phi-3's blocks, and diffusers' own modules for the layers before and after them."""

from functools import partial
from typing import Any

import torch
from diffusers import OmniGenTransformer2DModel
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.layers.attention import Attention
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GatedMLP, SavedMLP
from omni_backend.layers.model import Model
from omni_backend.loading.weights import Weights, placed
from omni_backend.models.causal_lm.llama import LlamaDecoderLayer, rms_norm
from omni_backend.models.omnigen.prompt import LONG_ROPE, PATCH
from omni_backend.ops.device import Placement, upload

# This pattern matches the layers that a LoRA adapter may change.
ADAPTABLE = r"layers\.\d+\.(self_attn\.to_([qkv]|out\.0)|mlp\.\w+_proj)"


class OmniGenAttention(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        q_size = sizes.heads * sizes.head_dim
        kv_size = sizes.kv_heads * sizes.head_dim
        self.qkv_proj = QKVParallelLinear(
            loader,
            q=loader.linear("to_q", q_size, sizes.hidden_size),
            k=loader.linear("to_k", kv_size, sizes.hidden_size),
            v=loader.linear("to_v", kv_size, sizes.hidden_size),
            head_dim=sizes.head_dim,
        )
        self.attn = Attention(loader, heads=sizes.heads, kv_heads=sizes.kv_heads, head_dim=sizes.head_dim)
        self.to_out = RowParallelLinear(loader, loader.linear("to_out.0", sizes.hidden_size, q_size))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin, batch)
        return self.to_out(attended, batch.tokens)


class OmniGenModel(Model):
    """Holds the blocks, which both stages run, and only those input and output layers that this stage needs."""

    def __init__(self, settings: dict[str, Any], weights: Weights, placement: Placement, denoises: bool) -> None:
        diffusers_model = weights.module(lambda: _without_blocks(settings, denoises))
        config = diffusers_model.config
        sizes = ModelConfig(
            num_layers=config.num_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.hidden_size // config.num_attention_heads,
        )
        super().__init__(sizes, placement)
        self.config = config
        loader = self.loader(weights)
        self.layers = self.make_blocks(loader.at("layers"), config.num_layers, self._make_layer)
        # `outer` holds the layers outside the blocks.
        self.outer: Any = placed(diffusers_model, loader.for_first_rank().placement.device, placement.dtype)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        return self.kernels.ops.add(hidden, residual)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.outer.embed_tokens(tokens)

    def embed_latents(self, latents: Tensor, is_input_image: bool) -> Tensor:
        """Turns latents of [1, channels, height, width] into [tokens, hidden_size]."""
        return self.outer.patch_embedding(latents.to(self.placement.dtype), is_input_image=is_input_image)[0]

    def embed_times(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each timestep's time token, and the shift and scale that `predict` takes as its `modulation`."""
        time = self.outer.time_proj(timesteps).to(self.placement.dtype)
        norm_out = self.outer.norm_out
        modulations = norm_out.linear(norm_out.silu(self.outer.t_embedder(time)))
        return self.outer.time_token(time)[:, None], modulations.unflatten(1, (2, -1))

    def predict(self, hidden: Tensor, modulation: Tensor, latent_shape: tuple[int, ...]) -> Tensor:
        """Turns the image's [sequences, tokens, hidden_size] into velocities of [sequences, *latent_shape]."""
        shift, scale = modulation
        channels, height, width = latent_shape
        hidden = F.rms_norm(hidden, hidden.shape[2:], self.outer.norm.weight, self.outer.norm.eps)
        hidden = shift.addcmul(self.outer.norm_out.norm(hidden), 1 + scale)
        patches = self.outer.proj_out(hidden).reshape(-1, height // PATCH, width // PATCH, PATCH, PATCH, channels)
        return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, height, width)

    def cos_sin(self, positions: Tensor, variant: int) -> Tensor:
        """Returns RoPE's cosines and sines as [2, tokens, pairs]. `variant` picks LongRoPE's short or long factors."""
        # diffusers takes the long factors if the largest position reaches the original context length.
        # An extra position is appended to force the long factors, and is dropped from the result.
        extra_position = self.config.original_max_position_embeddings if variant == LONG_ROPE else 0
        extended = torch.cat([positions, positions.new_tensor([extra_position])])
        cos_sin = torch.stack(self.outer.rope(positions, extended[None]))
        return upload(cos_sin[:, :-1, : self.cos_sin_pairs].contiguous(), self.placement.device)

    def _make_layer(self, loader: LayerLoader, index: int) -> nn.Module:
        sizes = self.model_config
        inner_size = sizes.intermediate_size
        gate_up = loader.linear("mlp.gate_up_proj", 2 * inner_size, sizes.hidden_size)
        gate, up = gate_up.split_outputs(inner_size, inner_size)
        down = loader.linear("mlp.down_proj", sizes.hidden_size, inner_size)
        return LlamaDecoderLayer(
            loader,
            make_norm=partial(rms_norm, config=self.config),
            self_attn=OmniGenAttention(loader.at("self_attn"), sizes),
            mlp=GatedMLP(loader, SavedMLP(gate, up, down)),
        )


def _without_blocks(settings: dict[str, Any], denoises: bool) -> Any:
    """Builds diffusers' transformer with only those layers outside the blocks that this stage runs."""
    model = OmniGenTransformer2DModel.from_config(settings)
    del model.layers
    if denoises:
        del model.embed_tokens, model.patch_embedding.input_image_proj
    else:
        del model.time_token, model.t_embedder, model.norm_out, model.proj_out
    return model
