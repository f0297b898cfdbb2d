"""Cosmos3's transformer. It has two sets of blocks, called towers: one for text, and one for image or video latents.

Each stage loads only the tower that it runs.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from diffusers import Cosmos3OmniTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.errors import StartError
from omni_backend.layers.attention import Attention
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GatedMLP, read_mlp
from omni_backend.layers.model import Model
from omni_backend.layers.norm import QKNorm
from omni_backend.layers.rotary import RotaryEmbedding
from omni_backend.loading.weights import Weights, placed
from omni_backend.models.causal_lm.llama import rms_norm
from omni_backend.ops.device import Placement

DEFAULT_MAX_MODEL_LEN = 32_768
# This pattern matches the layers that a LoRA adapter may change.
ADAPTABLE = r"layers\.\d+\.(self_attn\.(to_([qkv]|out|add_out)|add_[qkv]_proj)|mlp(_moe_gen)?\.\w+_proj)"


@dataclass(frozen=True, kw_only=True)
class TowerNames:
    """Holds the names under which one tower's layers are saved."""

    q: str
    k: str
    v: str
    out: str
    q_norm: str
    k_norm: str
    suffix: str  # This is appended to the names of a block's two norms and of its MLP.
    outside_blocks: tuple[str, ...]  # These are the tower's layers before and after its blocks.


TEXT_NAMES = TowerNames(
    q="to_q",
    k="to_k",
    v="to_v",
    out="to_out",
    q_norm="norm_q",
    k_norm="norm_k",
    suffix="",
    outside_blocks=("embed_tokens",),
)
PIXEL_NAMES = TowerNames(
    q="add_q_proj",
    k="add_k_proj",
    v="add_v_proj",
    out="to_add_out",
    q_norm="norm_added_q",
    k_norm="norm_added_k",
    suffix="_moe_gen",
    outside_blocks=("proj_in", "proj_out", "norm_moe_gen", "time_proj", "time_embedder"),
)


class Cosmos3Attention(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, names: TowerNames) -> None:
        super().__init__()
        head_dim = config.head_dim
        q_size = config.num_attention_heads * head_dim
        kv_size = config.num_key_value_heads * head_dim
        bias = config.attention_bias
        self.qkv_proj = QKVParallelLinear(
            loader,
            q=loader.linear(names.q, q_size, config.hidden_size, bias),
            k=loader.linear(names.k, kv_size, config.hidden_size, bias),
            v=loader.linear(names.v, kv_size, config.hidden_size, bias),
            head_dim=head_dim,
        )
        qk_norm = None
        if names is PIXEL_NAMES or config.qk_norm_for_text:
            norm_weights = (loader.vector(names.q_norm, head_dim), loader.vector(names.k_norm, head_dim))
            qk_norm = QKNorm(loader, norm_weights, eps=config.rms_norm_eps)
        self.attn = Attention(
            loader,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            qk_norm=qk_norm,
        )
        self.o_proj = RowParallelLinear(loader, loader.linear(names.out, config.hidden_size, q_size, bias))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin, batch)
        return self.o_proj(attended, batch.tokens)


class Cosmos3DecoderLayer(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, names: TowerNames) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(loader, f"input_layernorm{names.suffix}", config)
        self.self_attn = Cosmos3Attention(loader.at("self_attn"), config, names)
        self.post_attention_layernorm = rms_norm(loader, f"post_attention_layernorm{names.suffix}", config)
        self.mlp = _mlp(loader.at(f"mlp{names.suffix}"), config)

    def forward(self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual, batch.tokens)
        hidden = self.self_attn(hidden, batch)
        hidden, residual = self.post_attention_layernorm(hidden, residual, batch.tokens)
        hidden = self.mlp(hidden, batch.tokens)
        return hidden, residual


class Cosmos3Tower(Model):
    """The architecture of both towers. The pixel tower also attends to the text tower's keys and values."""

    names: ClassVar[TowerNames]

    def __init__(self, settings: dict[str, Any], weights: Weights, placement: Placement) -> None:
        diffusers_model = weights.module(lambda: _diffusers_transformer(settings, self.names))
        config = diffusers_model.config
        sizes = ModelConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
        )
        super().__init__(sizes, placement)
        self.config = config
        self.max_model_len: int = settings.get("max_position_embeddings") or DEFAULT_MAX_MODEL_LEN
        self.rotary_emb = RotaryEmbedding(
            diffusers_model.rotary_emb.inv_freq, placement.device, mrope_section=config.rope_axes_dim
        )
        loader = self.loader(weights)
        self.layers = self.make_blocks(loader.at("layers"), sizes.num_layers, self._make_layer)
        # `outer` holds the layers outside the blocks, which are diffusers' own modules.
        self.outer: Any = nn.ModuleDict()
        device = loader.for_first_rank().placement.device
        for name in self.names.outside_blocks:
            dtype = torch.float32 if name == "time_embedder" else placement.dtype  # as in diffusers
            self.outer[name] = placed(getattr(diffusers_model, name), device, dtype)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        return self.kernels.ops.add(hidden, residual)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """Returns RoPE's cosines and sines. `positions` is [tokens], or [3, tokens] with time, row and column."""
        return self.rotary_emb(positions.numpy())

    def _make_layer(self, loader: LayerLoader, index: int) -> nn.Module:
        return Cosmos3DecoderLayer(loader, self.config, self.names)


class TextTower(Cosmos3Tower):
    names = TEXT_NAMES

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.outer.embed_tokens(tokens)


class PixelTower(Cosmos3Tower):
    """Denoises latents of shape [channels, height, width], or [channels, frames, height, width] for a video."""

    names = PIXEL_NAMES

    def embed_times(self, timesteps: Tensor) -> Tensor:
        """Returns, for each timestep, the embedding that is added to every patch."""
        time = self.outer.time_proj(timesteps * self.config.timestep_scale)
        return self.outer.time_embedder(time).to(self.placement.dtype)

    def embed_latents(self, latents: Tensor, time: Tensor) -> Tensor:
        """Pads the latents to whole patches, and turns those into [tokens, hidden_size]."""
        side = self.config.latent_patch_size
        channels, *_, height, width = latents.shape
        padded = F.pad(latents.to(self.placement.dtype), (0, -width % side, 0, -height % side))
        columns = padded.shape[-1] // side
        patches = padded.reshape(channels, -1, side, columns, side).permute(1, 3, 2, 4, 0)
        return self.outer.proj_in(patches.reshape(-1, side * side * channels)) + time

    def predict(self, hidden: Tensor, latent_shape: tuple[int, ...]) -> Tensor:
        """Turns the last block's [sequences, tokens, hidden_size] into velocities of [sequences, *latent_shape]."""
        side = self.config.latent_patch_size
        channels, *frames, height, width = latent_shape
        padded_width = width + -width % side
        patches = self.outer.proj_out(self.outer.norm_moe_gen(hidden))
        patches = patches.reshape(len(hidden), -1, padded_width // side, side, side, channels)
        padded = patches.permute(0, 5, 1, 3, 2, 4).reshape(len(hidden), channels, *frames, -1, padded_width)
        return padded[..., :height, :width]


def _mlp(loader: LayerLoader, config: Any) -> GatedMLP:
    sizes = (config.hidden_size, config.intermediate_size)
    if config.hidden_act == "relu2":
        # A squared ReLU equals relu(up(x)) * up(x), which is a gated MLP whose gate is also `up`.
        return GatedMLP(loader, read_mlp(loader, *sizes, names=("up_proj", "up_proj", "down_proj")), F.relu)
    return GatedMLP(loader, read_mlp(loader, *sizes))


def _diffusers_transformer(settings: dict[str, Any], names: TowerNames) -> Any:
    """Builds diffusers' transformer, and removes the layers outside the blocks that this tower does not use.

    diffusers' blocks are never run. They are kept so that loading the module reports any missing block weights.
    """
    model = Cosmos3OmniTransformer.from_config(settings)
    if model.config.use_und_k_norm_for_gen and not model.config.qk_norm_for_text:
        raise StartError(
            "model: use_und_k_norm_for_gen is not supported, because it gives each tower its own text keys"
        )
    for name, _ in [*model.named_children(), *model.named_parameters(recurse=False)]:
        if name not in ("layers", "rotary_emb", *names.outside_blocks):
            delattr(model, name)
    return model
