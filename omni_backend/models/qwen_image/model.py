"""Qwen-Image's transformer blocks. All are double-stream: text tokens and image tokens have separate weights."""

from typing import Any

from torch import Tensor, nn

from omni_backend.layers.branches import Branches
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.joint_attention import IMAGE_NAMES, TEXT_NAMES, JointAttention, read_attention
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.mlp import GeluMLP
from omni_backend.layers.model import Model
from omni_backend.layers.modulation import AdaLayerNorm, ModulationLinear, Residual
from omni_backend.ops.device import Placement

EPS = 1e-6
MLP_RATIO = 4


class QwenImageBlock(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        width = sizes.hidden_size
        inner = sizes.intermediate_size
        self.modulation = ModulationLinear(
            loader,
            # The image and the text each have a shift, a scale and a gate for two layers: attention and the MLP.
            loader.linear("img_mod.1", 6 * width, width, bias=True),
            loader.linear("txt_mod.1", 6 * width, width, bias=True),
            layers=2,
        )
        self.norm = AdaLayerNorm(loader, width, EPS)
        self.attn = JointAttention(
            loader,
            read_attention(loader.at("attn"), width, sizes.head_dim, IMAGE_NAMES, bias=True),
            read_attention(loader.at("attn"), width, sizes.head_dim, TEXT_NAMES, bias=True),
            head_dim=sizes.head_dim,
            eps=EPS,
        )
        self.mlp = Branches(
            GeluMLP.load(loader.at("img_mlp"), width, inner),
            GeluMLP.load(loader.at("txt_mlp"), width, inner),
        )

    def forward(self, residual: Residual, batch: ForwardBatch) -> Residual:
        attn_modulation, mlp_modulation = self.modulation(batch)
        normed, hidden = self.norm(residual, attn_modulation, batch)
        residual = Residual(hidden, self.attn(normed, batch), attn_modulation.gate)
        normed, hidden = self.norm(residual, mlp_modulation, batch)
        return Residual(hidden, self.mlp(normed, batch.tokens), mlp_modulation.gate)


class QwenImageModel(Model):
    def __init__(self, config: Any, weights: SavedTensors, placement: Placement) -> None:
        """`config` is that of diffusers' QwenImageTransformer2DModel."""
        width = config.num_attention_heads * config.attention_head_dim
        sizes = ModelConfig(
            num_layers=config.num_layers,
            hidden_size=width,
            intermediate_size=MLP_RATIO * width,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=config.attention_head_dim,
        )
        super().__init__(sizes, placement)
        root = self.loader(weights)
        self.blocks = self.make_blocks(
            root.at("transformer_blocks"), config.num_layers, lambda loader, _: QwenImageBlock(loader, sizes)
        )
        self.norm = AdaLayerNorm(root, width, EPS)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = Residual(hidden)
        for block in self.blocks.selected(batch):
            residual = block(residual, batch)
        return self.norm.sum(residual, batch)
