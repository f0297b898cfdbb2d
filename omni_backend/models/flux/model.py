"""FLUX.1's transformer blocks.

A double-stream block has separate weights for text tokens and image tokens. A single-stream block has one set for both.
"""

from typing import Any

from torch import Tensor, nn

from omni_backend.layers.branches import Branches
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.joint_attention import IMAGE_NAMES, TEXT_NAMES, JointAttention, SavedAttention, read_attention
from omni_backend.layers.linear import ColumnParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.mlp import GeluMLP
from omni_backend.layers.model import Model
from omni_backend.layers.modulation import AdaLayerNorm, ModulationLinear, Residual
from omni_backend.ops.device import Placement

EPS = 1e-6
MLP_RATIO = 4


class FluxDoubleStreamBlock(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        width = sizes.hidden_size
        inner = sizes.intermediate_size
        self.modulation = ModulationLinear(
            loader,
            # The image and the text each have a shift, a scale and a gate for two layers: attention and the MLP.
            loader.linear("norm1.linear", 6 * width, width, bias=True),
            loader.linear("norm1_context.linear", 6 * width, width, bias=True),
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
        self.ff = Branches(
            GeluMLP.load(loader.at("ff"), width, inner),
            GeluMLP.load(loader.at("ff_context"), width, inner),
        )

    def forward(self, residual: Residual, batch: ForwardBatch) -> Residual:
        attn_modulation, ff_modulation = self.modulation(batch)
        normed, hidden = self.norm(residual, attn_modulation, batch)
        residual = Residual(hidden, self.attn(normed, batch), attn_modulation.gate)
        normed, hidden = self.norm(residual, ff_modulation, batch)
        return Residual(hidden, self.ff(normed, batch.tokens), ff_modulation.gate)


class FluxSingleStreamBlock(nn.Module):
    """Runs attention and an MLP on the same input, and adds their outputs."""

    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        width = sizes.hidden_size
        inner = sizes.intermediate_size
        # The checkpoint has one output projection for attention and the MLP together. It is split by its inputs here.
        proj_out = loader.linear("proj_out", width, width + inner, bias=True)
        attention = SavedAttention(
            q=loader.linear("attn.to_q", width, width, bias=True),
            k=loader.linear("attn.to_k", width, width, bias=True),
            v=loader.linear("attn.to_v", width, width, bias=True),
            out=proj_out.select_inputs(slice(0, width)),
            q_norm=loader.vector("attn.norm_q", sizes.head_dim),
            k_norm=loader.vector("attn.norm_k", sizes.head_dim),
        )
        # Attention and the MLP share one shift, one scale and one gate.
        self.modulation = ModulationLinear(loader, loader.linear("norm.linear", 3 * width, width, bias=True), layers=1)
        self.norm = AdaLayerNorm(loader, width, EPS)
        self.attn = JointAttention(loader, attention, head_dim=sizes.head_dim, eps=EPS)
        self.mlp_in = ColumnParallelLinear(loader, loader.linear("proj_mlp", inner, width, bias=True))
        self.mlp_out = RowParallelLinear(loader, proj_out.select_inputs(slice(width, None)))
        self._kernels = loader.kernels

    def forward(self, residual: Residual, batch: ForwardBatch) -> Residual:
        (modulation,) = self.modulation(batch)
        normed, hidden = self.norm(residual, modulation, batch)
        # With tensor parallelism, both results are partial sums. They are added first, so one all-reduce serves both.
        output = self.attn.compute(normed, batch)
        inner = self._kernels.ops.gelu_(self.mlp_in(normed, batch.tokens))
        self.mlp_out.add_to(output, inner, batch.tokens)
        return Residual(hidden, self.attn.reduce(output), modulation.gate)


class FluxModel(Model):
    def __init__(self, config: Any, weights: SavedTensors, placement: Placement) -> None:
        """`config` is that of diffusers' FluxTransformer2DModel."""
        width = config.num_attention_heads * config.attention_head_dim
        sizes = ModelConfig(
            num_layers=config.num_layers + config.num_single_layers,
            hidden_size=width,
            intermediate_size=MLP_RATIO * width,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=config.attention_head_dim,
        )
        super().__init__(sizes, placement)
        root = self.loader(weights)
        self.double_blocks = self.make_blocks(
            root.at("transformer_blocks"), config.num_layers, lambda loader, _: FluxDoubleStreamBlock(loader, sizes)
        )
        self.single_blocks = self.make_blocks(
            root.at("single_transformer_blocks"),
            config.num_single_layers,
            lambda loader, _: FluxSingleStreamBlock(loader, sizes),
        )
        self.norm = AdaLayerNorm(root, width, EPS)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = Residual(hidden)
        for block in self.double_blocks.selected(batch):
            residual = block(residual, batch)
        for block in self.single_blocks.selected(batch):
            residual = block(residual, batch)
        return self.norm.sum(residual, batch)
