"""Z-Image's transformer blocks.

The text and the image first go through separate refiner blocks. They then go through the main blocks as one sequence.
"""

from typing import Any

import torch
from torch import Tensor, nn

from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.joint_attention import JointAttention, read_attention
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.mlp import GatedMLP, read_mlp
from omni_backend.layers.model import Blocks, Model
from omni_backend.layers.modulation import AdaSandwichNorm, ConditioningLinear, Modulation, Residual, weights_by_row
from omni_backend.layers.norm import NormWeight
from omni_backend.ops.device import Placement

QK_NORM_EPS = 1e-5
MAX_CONDITIONING_WIDTH = 256
NORM_NAMES = ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")


class ZImageModulation(nn.Module):
    """Computes a block's scales and gates, for its attention and for its MLP.

    Each of those two layers has an RMS norm before it and one after it. The first norm's weight is folded into the
    scale, and the second norm's weight into the gate.
    """

    def __init__(self, loader: LayerLoader, width: int, uses_timestep: bool) -> None:
        super().__init__()
        self.norm_weights = NormWeight(loader, [[loader.vector(name, width) for name in NORM_NAMES]], torch.float32)
        self.linear = None
        if uses_timestep:
            saved = loader.linear("adaLN_modulation.0", 4 * width, min(width, MAX_CONDITIONING_WIDTH), bias=True)
            self.linear = ConditioningLinear(loader, saved)

    def forward(self, batch: ForwardBatch) -> list[Modulation]:
        # `scales` and `gates` are [2, conditioning rows, width]. Index 0 is for attention, and index 1 for the MLP.
        scales, gates = weights_by_row(self.norm_weights, batch).unflatten(0, (2, 2)).unbind(1)
        if self.linear:
            time_scales, time_gates = self.linear(batch).float().unflatten(1, (2, 2, -1)).permute(2, 1, 0, 3)
            scales = torch.addcmul(scales, scales, time_scales)
            gates = gates * time_gates.tanh()
        # `stack` makes a copy, which CPU offload requires. The next block reads this block's last gate, and by then
        # another block's weights may have overwritten this block's.
        table = torch.stack([scales, gates], dim=1)
        return [Modulation(shift=None, scale=scale, gate=gate) for scale, gate in table]


class ZImageBlock(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig, eps: float, uses_timestep: bool) -> None:
        super().__init__()
        width = sizes.hidden_size
        attention = read_attention(loader.at("attention"), width, sizes.head_dim)
        mlp = read_mlp(loader.at("feed_forward"), width, sizes.intermediate_size, names=("w1", "w3", "w2"))
        self.modulation = ZImageModulation(loader, width, uses_timestep)
        self.norm = AdaSandwichNorm(loader, width, eps)
        self.attention = JointAttention(loader, attention, head_dim=sizes.head_dim, eps=QK_NORM_EPS)
        self.feed_forward = GatedMLP(loader, mlp)

    def forward(self, residual: Residual, batch: ForwardBatch) -> Residual:
        attn_modulation, ff_modulation = self.modulation(batch)
        normed, hidden = self.norm(residual, attn_modulation, batch)
        residual = Residual(hidden, self.attention(normed, batch), attn_modulation.gate)
        normed, hidden = self.norm(residual, ff_modulation, batch)
        return Residual(hidden, self.feed_forward(normed, batch.tokens), ff_modulation.gate)


class ZImageModel(Model):
    """Holds the text's refiner, the image's refiner and the main blocks. A forward pass runs only one of the three."""

    def __init__(self, config: Any, weights: SavedTensors, placement: Placement) -> None:
        """`config` is that of diffusers' ZImageTransformer2DModel."""
        sizes = ModelConfig(
            num_layers=2 * config.n_refiner_layers + config.n_layers,
            hidden_size=config.dim,
            intermediate_size=int(config.dim / 3 * 8),
            heads=config.n_heads,
            kv_heads=config.n_heads,
            head_dim=config.dim // config.n_heads,
        )
        super().__init__(sizes, placement)
        root = self.loader(weights)

        def blocks(name: str, count: int, uses_timestep: bool) -> Blocks:
            return self.make_blocks(
                root.at(name), count, lambda loader, _: ZImageBlock(loader, sizes, config.norm_eps, uses_timestep)
            )

        self.context_refiner = blocks("context_refiner", config.n_refiner_layers, uses_timestep=False)
        self.noise_refiner = blocks("noise_refiner", config.n_refiner_layers, uses_timestep=True)
        self.layers = blocks("layers", config.n_layers, uses_timestep=True)
        self.norm = AdaSandwichNorm(root, config.dim, config.norm_eps)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = Residual(hidden)
        for blocks in (self.context_refiner, self.noise_refiner, self.layers):
            for block in blocks.selected(batch):
                residual = block(residual, batch)
        return self.norm.sum(residual, batch)
