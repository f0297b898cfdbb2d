"""FLUX.2's transformer blocks.

As in FLUX.1, double-stream blocks are followed by single-stream blocks. Unlike in FLUX.1, the MLPs are gated, and all
blocks of the same type share one modulation.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.layers.branches import Branches
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.joint_attention import IMAGE_NAMES, TEXT_NAMES, JointAttention, SavedAttention, read_attention
from omni_backend.layers.linear import ColumnParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.mlp import GatedMLP, SavedMLP
from omni_backend.layers.model import Model
from omni_backend.layers.modulation import AdaLayerNorm, Modulation, ModulationSplit, Residual, conditioning_of
from omni_backend.ops.device import Placement


class Flux2DoubleStreamBlock(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig, eps: float) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.norm = AdaLayerNorm(loader, width, eps)
        self.attn = JointAttention(
            loader,
            read_attention(loader.at("attn"), width, sizes.head_dim, IMAGE_NAMES),
            read_attention(loader.at("attn"), width, sizes.head_dim, TEXT_NAMES),
            head_dim=sizes.head_dim,
            eps=eps,
        )
        self.ff = Branches(_feed_forward(loader.at("ff"), sizes), _feed_forward(loader.at("ff_context"), sizes))

    def forward(
        self, residual: Residual, attn_modulation: Modulation, ff_modulation: Modulation, batch: ForwardBatch
    ) -> Residual:
        normed, hidden = self.norm(residual, attn_modulation, batch)
        residual = Residual(hidden, self.attn(normed, batch), attn_modulation.gate)
        normed, hidden = self.norm(residual, ff_modulation, batch)
        return Residual(hidden, self.ff(normed, batch.tokens), ff_modulation.gate)


class Flux2SingleStreamBlock(nn.Module):
    """Runs attention and an MLP on the same input, and adds their outputs."""

    def __init__(self, loader: LayerLoader, sizes: ModelConfig, eps: float) -> None:
        super().__init__()
        width = sizes.hidden_size
        inner = sizes.intermediate_size
        # The checkpoint fuses the projections of attention with those of the MLP. They are split here.
        proj_in = loader.linear("attn.to_qkv_mlp_proj", 3 * width + 2 * inner, width)
        proj_out = loader.linear("attn.to_out", width, width + inner)
        q, k, v, gate, up = proj_in.split_outputs(width, width, width, inner, inner)
        attention = SavedAttention(
            q=q,
            k=k,
            v=v,
            out=proj_out.select_inputs(slice(0, width)),
            q_norm=loader.vector("attn.norm_q", sizes.head_dim),
            k_norm=loader.vector("attn.norm_k", sizes.head_dim),
        )
        self.norm = AdaLayerNorm(loader, width, eps)
        self.attn = JointAttention(loader, attention, head_dim=sizes.head_dim, eps=eps)
        self.mlp_in = ColumnParallelLinear(loader, gate, up)
        self.mlp_out = RowParallelLinear(loader, proj_out.select_inputs(slice(width, None)))
        self._kernels = loader.kernels
        loader.kernels.uses.activations.add((self.mlp_out.inputs, F.silu))

    def forward(self, residual: Residual, modulation: Modulation, batch: ForwardBatch) -> Residual:
        normed, hidden = self.norm(residual, modulation, batch)
        # With tensor parallelism, both results are partial sums. They are added first, so one all-reduce serves both.
        output = self.attn.compute(normed, batch)
        inner = self._kernels.ops.gated_activation(self.mlp_in(normed, batch.tokens), F.silu)
        self.mlp_out.add_to(output, inner, batch.tokens)
        return Residual(hidden, self.attn.reduce(output), modulation.gate)


class Flux2Model(Model):
    """Runs the blocks with modulations that the denoiser has already projected from the timestep embedding.

    Each row of `batch.conditioning` holds three modulations: for the double-stream blocks' attention, for their MLP,
    and for the single-stream blocks.
    """

    def __init__(self, config: Any, weights: SavedTensors, placement: Placement) -> None:
        """`config` is that of diffusers' Flux2Transformer2DModel."""
        width = config.num_attention_heads * config.attention_head_dim
        sizes = ModelConfig(
            num_layers=config.num_layers + config.num_single_layers,
            hidden_size=width,
            intermediate_size=int(width * config.mlp_ratio),
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=config.attention_head_dim,
        )
        super().__init__(sizes, placement)
        root = self.loader(weights)
        self.modulations = ModulationSplit(root, layers=3)
        self.double_blocks = self.make_blocks(
            root.at("transformer_blocks"),
            config.num_layers,
            lambda loader, _: Flux2DoubleStreamBlock(loader, sizes, config.eps),
        )
        self.single_blocks = self.make_blocks(
            root.at("single_transformer_blocks"),
            config.num_single_layers,
            lambda loader, _: Flux2SingleStreamBlock(loader, sizes, config.eps),
        )
        self.norm = AdaLayerNorm(root, width, config.eps)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        attn_modulation, ff_modulation, single_modulation = self.modulations(conditioning_of(batch).values)
        residual = Residual(hidden)
        for block in self.double_blocks.selected(batch):
            residual = block(residual, attn_modulation, ff_modulation, batch)
        for block in self.single_blocks.selected(batch):
            residual = block(residual, single_modulation, batch)
        return self.norm.sum(residual, batch)


def _feed_forward(loader: LayerLoader, sizes: ModelConfig) -> GatedMLP:
    width = sizes.hidden_size
    inner = sizes.intermediate_size
    gate, up = loader.linear("linear_in", 2 * inner, width).split_outputs(inner, inner)
    return GatedMLP(loader, SavedMLP(gate=gate, up=up, down=loader.linear("linear_out", width, inner)))
