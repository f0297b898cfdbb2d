"""The codec's transformer, whose attention has a sliding window. The keys and values in it are part of the state."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.layers.kernel_uses import RopeUse
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GatedMLP, read_mlp
from omni_backend.layers.norm import RMSNorm
from omni_backend.ops.device import upload
from omni_backend.runners.codec.config import CodecConfig
from omni_backend.runners.codec.state import StateLayout


class Window(NamedTuple):
    """Holds what the attention of every layer needs in one pass."""

    states: Tensor
    cos_sin: Tensor
    mask: Tensor  # [sequences, 1, frames, keys], which is added to the scores


class WindowAttention(nn.Module):
    def __init__(self, loader: LayerLoader, layout: StateLayout, config: CodecConfig) -> None:
        super().__init__()
        self._head_dim = config.head_size
        self._kv_heads = config.num_key_value_heads
        self._kernels = loader.kernels
        width = config.num_attention_heads * self._head_dim
        kv_width = self._kv_heads * self._head_dim
        self.qkv_proj = ReplicatedLinear(
            loader,
            loader.linear("q_proj", width, config.hidden_size, config.attention_bias),
            loader.linear("k_proj", kv_width, config.hidden_size, config.attention_bias),
            loader.linear("v_proj", kv_width, config.hidden_size, config.attention_bias),
        )
        self.o_proj = ReplicatedLinear(
            loader, loader.linear("o_proj", config.hidden_size, width, config.attention_bias)
        )
        self._past_keys = layout.reserve(config.sliding_window - 1, kv_width)
        self._past_values = layout.reserve(config.sliding_window - 1, kv_width)
        use = RopeUse(config.num_attention_heads, self._kv_heads, self._head_dim, pairs=self._head_dim // 2)
        loader.kernels.uses.ropes.add(use)

    def forward(self, hidden: Tensor, window: Window) -> Tensor:
        qkv = self.qkv_proj(hidden).unflatten(1, (-1, self._head_dim))
        rotated = self._kernels.ops.rope_store(qkv, self._kv_heads, window.cos_sin)
        q, k, v = (x.flatten(1).unflatten(0, (len(window.states), -1)) for x in rotated)
        k = self._past_keys.prepend_to(window.states, k)
        v = self._past_values.prepend_to(window.states, v)
        q, k, v = (x.unflatten(2, (-1, self._head_dim)).transpose(1, 2) for x in (q, k, v))
        attended = F.scaled_dot_product_attention(q, k, v, window.mask, enable_gqa=q.shape[1] != self._kv_heads)
        return self.o_proj(attended.transpose(1, 2).reshape(len(hidden), -1))


class TransformerLayer(nn.Module):
    attention_scale: Tensor
    mlp_scale: Tensor

    def __init__(self, loader: LayerLoader, layout: StateLayout, config: CodecConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.input_layernorm = _rms_norm(loader, "input_layernorm", config)
        self.self_attn = WindowAttention(loader.at("self_attn"), layout, config)
        self.post_attention_layernorm = _rms_norm(loader, "post_attention_layernorm", config)
        self.mlp = GatedMLP(loader, read_mlp(loader.at("mlp"), width, config.intermediate_size))
        self.register_buffer("attention_scale", loader.place(loader.tensor("self_attn_layer_scale.scale", width)))
        self.register_buffer("mlp_scale", loader.place(loader.tensor("mlp_layer_scale.scale", width)))

    def forward(self, hidden: Tensor, residual: Tensor | None, window: Window) -> tuple[Tensor, Tensor | None]:
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden = self.self_attn(hidden, window) * self.attention_scale
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        return self.mlp(hidden) * self.mlp_scale, residual


class WindowTransformer(nn.Module):
    frequencies: Tensor

    def __init__(self, loader: LayerLoader, layout: StateLayout, config: CodecConfig) -> None:
        super().__init__()
        layers = [loader.at(f"layers.{index}") for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(TransformerLayer(layer, layout, config) for layer in layers)
        self.norm = _rms_norm(loader, "norm", config)
        frequencies = 1 / config.rope_theta ** (torch.arange(0, config.head_size, 2) / config.head_size)
        self.register_buffer("frequencies", upload(frequencies, loader.placement.device))
        self._past_keys = config.sliding_window - 1

    def forward(self, hidden: Tensor, states: Tensor, starts: Tensor) -> Tensor:
        """Takes and returns [sequences, frames, channels]. `starts` has the position of each sequence's first frame."""
        sequences, frames, _ = hidden.shape
        key_positions = starts[:, None] + torch.arange(-self._past_keys, frames, device=starts.device)
        positions = key_positions[:, self._past_keys :]
        angles = positions.reshape(-1, 1) * self.frequencies
        distances = positions[:, None, :, None] - key_positions[:, None, None, :]
        is_hidden = (distances < 0) | (distances > self._past_keys) | (key_positions < 0)[:, None, None, :]
        mask = hidden.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        window = Window(states, torch.stack([angles.cos(), angles.sin()]), mask)

        hidden = hidden.flatten(0, 1)
        residual = None
        for layer in self.layers:
            hidden, residual = layer(hidden, residual, window)
        hidden, _ = self.norm(hidden, residual)
        return hidden.unflatten(0, (sequences, frames))


def _rms_norm(loader: LayerLoader, name: str, config: CodecConfig) -> RMSNorm:
    return RMSNorm(loader, loader.vector(name, config.hidden_size), eps=config.rms_norm_eps)
