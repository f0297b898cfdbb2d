"""Wan's transformer blocks. Each has self-attention over the video, cross attention to the text, and an MLP."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from omni_backend.layers.config import ModelConfig
from omni_backend.layers.cross_attention import CrossAttention
from omni_backend.layers.forward_batch import Context, ForwardBatch
from omni_backend.layers.joint_attention import DenseAttention, read_attention
from omni_backend.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.mlp import GeluMLP
from omni_backend.layers.model import Blocks, Model
from omni_backend.layers.modulation import (
    AdaLayerNorm,
    Modulation,
    ModulationSplit,
    Residual,
    conditioning_of,
    weights_by_row,
)
from omni_backend.layers.norm import NormWeight
from omni_backend.layers.norm_across_heads import RMSNormAcrossHeads
from omni_backend.layers.saved import SavedVector
from omni_backend.ops.device import Placement

# These are the checkpoint's names for the key projection, the value projection and the key norm of cross attention.
TEXT_CONTEXT_NAMES = ("to_k", "to_v", "norm_k")
IMAGE_CONTEXT_NAMES = ("add_k_proj", "add_v_proj", "norm_added_k")


class WanSelfAttention(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig, eps: float) -> None:
        super().__init__()
        saved = read_attention(loader, sizes.hidden_size, norm_size=sizes.hidden_size, bias=True)
        saved = saved.with_rope_pairs_apart(sizes.head_dim)
        self.to_qkv = QKVParallelLinear(loader, saved.q, saved.k, saved.v, sizes.head_dim)
        self.norm_qk = RMSNormAcrossHeads(loader, saved.q_norm, saved.k_norm, eps=eps)
        self.attn = DenseAttention(loader, heads=sizes.heads, head_dim=sizes.head_dim)
        self.to_out = RowParallelLinear(loader, saved.out)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.to_qkv(hidden, batch.tokens)
        self.norm_qk(qkv, batch.tokens)  # in place
        return self.to_out(self.attn(qkv, batch), batch.tokens)


class WanContextProjection(nn.Module):
    """Projects the text's or the input image's embeddings to the keys and values of cross attention."""

    def __init__(self, loader: LayerLoader, names: Sequence[str], width: int, inputs: int, eps: float) -> None:
        super().__init__()
        k_name, v_name, norm_name = names
        k = loader.linear(k_name, width, inputs, bias=True)
        v = loader.linear(v_name, width, inputs, bias=True)
        self.to_kv = ColumnParallelLinear(loader, k, v)
        self.norm_k = RMSNormAcrossHeads(loader, loader.vector(norm_name, width), eps=eps)

    def forward(self, context: Context) -> Sequence[Tensor]:
        kv = self.to_kv(context.values, context.tokens)
        self.norm_k(kv, context.tokens)  # in place
        return kv.chunk(2, dim=1)


class WanCrossAttention(nn.Module):
    """Attends to the text, and in some checkpoints also to the input image. The two results are added."""

    def __init__(self, loader: LayerLoader, sizes: ModelConfig, config: Any) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.to_q = ColumnParallelLinear(loader, loader.linear("to_q", width, width, bias=True))
        self.norm_q = RMSNormAcrossHeads(loader, loader.vector("norm_q", width), eps=config.eps)
        self.text = WanContextProjection(loader, TEXT_CONTEXT_NAMES, width, width, config.eps)
        self.image = None
        if config.added_kv_proj_dim is not None:
            self.image = WanContextProjection(loader, IMAGE_CONTEXT_NAMES, width, config.added_kv_proj_dim, config.eps)
        self.attn = CrossAttention(sizes.head_dim)
        self.to_out = RowParallelLinear(loader, loader.linear("to_out.0", width, width, bias=True))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        q = self.to_q(hidden, batch.tokens)
        self.norm_q(q, batch.tokens)  # in place
        k, v = self.text(batch.contexts[0])
        attended = self.attn(q, k, v, batch)
        if self.image:
            k, v = self.image(batch.contexts[1])
            attended.add_(self.attn(q, k, v, batch))
        return self.to_out(attended, batch.tokens)


class WanBlock(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig, config: Any) -> None:
        super().__init__()
        width = sizes.hidden_size
        # The table has a shift, a scale and a gate for self-attention, and the same three for the MLP.
        scale_shift_table = loader.tensor("scale_shift_table", 1, 6, width)
        self.modulation = ModulationSplit(loader, layers=2, learned_offsets=scale_shift_table)
        self.norm = AdaLayerNorm(loader, width, config.eps)
        self.self_attn = WanSelfAttention(loader.at("attn1"), sizes, config.eps)
        # Cross attention has an ordinary layer norm and no gate.
        # That norm is expressed as a modulation with a gate of 1, so that it uses the same kernel as the others.
        shift = loader.vector("norm2", width, "bias")
        scale = loader.vector("norm2", width, "weight")
        gate = SavedVector(torch.ones(width))
        self.cross_modulation = NormWeight(loader, [[shift, scale, gate]], torch.float32)
        self.cross_attn = WanCrossAttention(loader.at("attn2"), sizes, config)
        self.ffn = GeluMLP.load(loader.at("ffn"), width, sizes.intermediate_size)

    def forward(self, residual: Residual, batch: ForwardBatch) -> Residual:
        attn_modulation, ffn_modulation = self.modulation(conditioning_of(batch).values)
        cross_modulation = Modulation(*weights_by_row(self.cross_modulation, batch).contiguous())
        normed, hidden = self.norm(residual, attn_modulation, batch)
        residual = Residual(hidden, self.self_attn(normed, batch), attn_modulation.gate)
        normed, hidden = self.norm(residual, cross_modulation, batch)
        residual = Residual(hidden, self.cross_attn(normed, batch), cross_modulation.gate)
        normed, hidden = self.norm(residual, ffn_modulation, batch)
        return Residual(hidden, self.ffn(normed, batch.tokens), ffn_modulation.gate)


class WanModel(Model):
    """Holds the blocks of one transformer, or of the two that Wan 2.2 A14B calls its experts.

    The high-noise expert runs the early denoising steps, and the low-noise expert the late ones. A forward pass runs
    only the one that `batch.layers` selects. In a checkpoint with one transformer, `low_noise_blocks` is empty.
    """

    def __init__(self, config: Any, experts: Sequence[SavedTensors], placement: Placement) -> None:
        """`config` is that of diffusers' WanTransformer3DModel."""
        sizes = ModelConfig(
            num_layers=len(experts) * config.num_layers,
            hidden_size=config.num_attention_heads * config.attention_head_dim,
            intermediate_size=config.ffn_dim,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=config.attention_head_dim,
        )
        super().__init__(sizes, placement)

        def blocks(weights: SavedTensors, count: int) -> Blocks:
            root = self.loader(weights, "blocks")
            return self.make_blocks(root, count, lambda loader, _: WanBlock(loader, sizes, config))

        self.high_noise_blocks = blocks(experts[0], config.num_layers)
        self.low_noise_blocks = blocks(experts[-1], config.num_layers if len(experts) > 1 else 0)
        self.norm = AdaLayerNorm(self.loader(experts[0]), sizes.hidden_size, config.eps)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = Residual(hidden)
        for blocks in (self.high_noise_blocks, self.low_noise_blocks):
            for block in blocks.selected(batch):
                residual = block(residual, batch)
        return self.norm.sum(residual, batch)
