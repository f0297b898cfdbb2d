"""SenseNova's two transformers, called towers: one for the prompt, and one for the generated image.

Both have Qwen3's blocks, with RoPE over time, row and column. In the checkpoint, the names of the image tower's layers
have a suffix, which is `TowerConfig.suffix`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from omni_backend.layers.attention import Attention
from omni_backend.layers.causal_lm import load_embedding_and_head
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear, TokenwiseLayer
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GatedMLP, read_mlp
from omni_backend.layers.model import Model
from omni_backend.layers.moe import FusedMoE, read_experts
from omni_backend.layers.norm import QKNorm, RMSNorm
from omni_backend.layers.saved import SavedLinear, SavedVector
from omni_backend.loading.modules import load_module
from omni_backend.loading.weights import Weights
from omni_backend.models.sensenova.config import TowerConfig, cell_size, tower_config
from omni_backend.models.sensenova.pixels import ConvolutionHead, PatchEmbedding, ScalarEmbedding, TokenHead
from omni_backend.models.sensenova.rope import axis_frequencies, channel_order
from omni_backend.ops.device import Placement, upload

PREFIX = "language_model.model"
# This pattern matches the layers that a LoRA adapter may change.
ADAPTABLE = r"language_model\.model\.layers\.\d+\.(self_attn\.[qkvo]_proj(_mot_gen)?|mlp(_mot_gen)?\.\w+_proj)"


class SenseNovaAttention(nn.Module):
    def __init__(self, loader: LayerLoader, config: TowerConfig) -> None:
        super().__init__()
        sizes = config.sizes
        q_size = sizes.heads * sizes.head_dim
        kv_size = sizes.kv_heads * sizes.head_dim
        q = loader.linear(f"q_proj{config.suffix}", q_size, sizes.hidden_size)
        k = loader.linear(f"k_proj{config.suffix}", kv_size, sizes.hidden_size)
        v = loader.linear(f"v_proj{config.suffix}", kv_size, sizes.hidden_size)
        self.qkv_proj = QKVParallelLinear(
            loader, _in_rope_order(q, sizes.head_dim), _in_rope_order(k, sizes.head_dim), v, sizes.head_dim
        )
        norm_weights = (_head_norm_weight(loader, "q_norm", config), _head_norm_weight(loader, "k_norm", config))
        # Half of a head's channels rotate with time, and half with row and column. Each half is normalized separately.
        qk_norm = QKNorm(loader, norm_weights, eps=config.rms_norm_eps, groups=2)
        self.attn = Attention(
            loader, heads=sizes.heads, kv_heads=sizes.kv_heads, head_dim=sizes.head_dim, qk_norm=qk_norm
        )
        self.o_proj = RowParallelLinear(loader, loader.linear(f"o_proj{config.suffix}", sizes.hidden_size, q_size))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin, batch)
        return self.o_proj(attended, batch.tokens)


class SenseNovaDecoderLayer(nn.Module):
    def __init__(self, loader: LayerLoader, config: TowerConfig, mlp: TokenwiseLayer) -> None:
        super().__init__()
        self.input_layernorm = _rms_norm(loader, "input_layernorm", config)
        self.self_attn = SenseNovaAttention(loader.at("self_attn"), config)
        self.post_attention_layernorm = _rms_norm(loader, "post_attention_layernorm", config)
        self.mlp = mlp

    def forward(self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual, batch.tokens)
        hidden = self.self_attn(hidden, batch)
        hidden, residual = self.post_attention_layernorm(hidden, residual, batch.tokens)
        hidden = self.mlp(hidden, batch.tokens)
        return hidden, residual


class SenseNovaTower(Model):
    """Holds the blocks and the final norm of one tower."""

    def __init__(self, config: TowerConfig, weights: Weights, placement: Placement) -> None:
        super().__init__(config.sizes, placement)
        self.config = config
        self._frequencies = axis_frequencies(config.sizes.head_dim, config.rope_theta, config.rope_theta_hw)
        loader = self.loader(weights, PREFIX)

        def make_layer(layer: LayerLoader, index: int) -> nn.Module:
            mlp = _make_mlp(layer.at(f"mlp{config.suffix}"), config, weights)
            return SenseNovaDecoderLayer(layer, config, mlp)

        self.layers = self.make_blocks(loader.at("layers"), config.sizes.num_layers, make_layer)
        self.norm = _rms_norm(loader.for_first_rank(), "norm", config)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        return self.kernels.ops.add(hidden, residual)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """Turns each token's time, row and column into RoPE's cosines and sines, as [2, tokens, pairs]."""
        angles = positions.float() @ self._frequencies
        return upload(torch.stack([angles.cos(), angles.sin()]), self.placement.device)


class SenseNovaTextModel(SenseNovaTower):
    """Prefills the prompt and its input images, and generates text."""

    def __init__(self, config: dict[str, Any], weights: Weights, placement: Placement) -> None:
        super().__init__(tower_config(config, denoises=False), weights, placement)
        root = self.loader(weights).for_first_rank()
        self.embed_tokens, self.lm_head = load_embedding_and_head(
            root, PREFIX, self.config, has_head=True, head_name="language_model.lm_head"
        )
        self.embed_pixels = load_module(
            weights, root.placement, lambda: PatchEmbedding(config), "vision_model.embeddings."
        )

    def compute_logits(self, hidden: Tensor) -> Tensor:
        assert self.lm_head is not None
        normed, _ = self.norm(hidden)
        return self.lm_head(normed)


class SenseNovaImageModel(SenseNovaTower):
    """Predicts the clean pixels of a noisy image."""

    def __init__(self, config: dict[str, Any], weights: Weights, placement: Placement) -> None:
        super().__init__(tower_config(config, denoises=True), weights, placement)
        first_rank = self.loader(weights).for_first_rank().placement
        hidden_size = self.config.hidden_size
        head_class = ConvolutionHead if config["use_pixel_head"] else TokenHead

        def scalar_embedding(name: str) -> ScalarEmbedding:
            return load_module(weights, first_rank, lambda: ScalarEmbedding(hidden_size), f"fm_modules.{name}.")

        self.embed_pixels = load_module(
            weights, first_rank, lambda: PatchEmbedding(config), "fm_modules.vision_model_mot_gen.embeddings."
        )
        self.embed_time = scalar_embedding("timestep_embedder")
        self.embed_noise_scale = None
        if config["add_noise_scale_embedding"]:
            self.embed_noise_scale = scalar_embedding("noise_scale_embedder")
        self.head = load_module(
            weights, first_rank, lambda: head_class(hidden_size, cell_size(config)), "fm_modules.fm_head."
        )

    def predict(self, hidden: Tensor, rows: int) -> Tensor:
        """Predicts the clean images, as [sequences, 3, height, width].

        `hidden` is the last block's output, as [sequences, tokens, hidden_size].
        `rows` is the image's height in tokens.
        """
        normed, _ = self.norm(hidden.flatten(0, 1))
        return self.head(normed.unflatten(0, (len(hidden), rows, -1)))


def _rms_norm(loader: LayerLoader, name: str, config: TowerConfig) -> RMSNorm:
    return RMSNorm(loader, loader.vector(name + config.suffix, config.hidden_size), eps=config.rms_norm_eps)


def _in_rope_order(saved: SavedLinear, head_dim: int) -> SavedLinear:
    """Reorders each head's output channels into the layout that the RoPE kernel expects."""
    outputs_by_head = torch.arange(saved.outputs).view(-1, head_dim)
    return saved.select_outputs(outputs_by_head[:, channel_order(head_dim)].flatten())


def _head_norm_weight(loader: LayerLoader, name: str, config: TowerConfig) -> SavedVector:
    """Joins the checkpoint's norm weights for a head's time channels and space channels, in the RoPE kernel's order."""
    head_dim = config.sizes.head_dim
    time_weight = loader.tensor(f"{name}{config.suffix}.weight", head_dim // 2)
    space_weight = loader.tensor(f"{name}_hw{config.suffix}.weight", head_dim // 2)
    return SavedVector(torch.cat([time_weight, space_weight])).select(channel_order(head_dim))


def _make_mlp(loader: LayerLoader, config: TowerConfig, weights: Weights) -> TokenwiseLayer:
    """Builds a mixture of experts if the checkpoint has a router for this layer, and a dense MLP otherwise."""
    sizes = config.sizes
    router_shape = (sizes.experts, sizes.hidden_size)
    if weights.optional(loader.name("gate.weight"), *router_shape, expected=sizes.experts > 0) is None:
        return GatedMLP(loader, read_mlp(loader, sizes.hidden_size, sizes.intermediate_size))
    return FusedMoE(
        loader,
        router=loader.linear("gate", *router_shape),
        experts=read_experts(loader.at("experts"), sizes.experts, sizes.hidden_size, sizes.expert_size),
        top_k=sizes.top_k,
        renormalize=config.norm_topk_prob,
    )
