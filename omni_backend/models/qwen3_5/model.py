"""Qwen3.5's language model.

Three blocks of four have a gated delta net, which is linear attention with a recurrent state. The fourth has full
attention, whose output goes through a sigmoid gate. The blocks' norms multiply by `1 + weight`, as Gemma's do.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from omni_backend.errors import StartError, shown
from omni_backend.layers.attention import Attention
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.gates import GatedRMSNorm, SharedExpertMoE, SigmoidGate, for_gates
from omni_backend.layers.linear import ColumnParallelLinear, QKVParallelLinear, RowParallelLinear, TokenwiseLayer
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.moe import FusedMoE, read_experts
from omni_backend.layers.norm import RMSNorm, zero_centered_norm, zero_centered_qk_norm
from omni_backend.layers.recurrent import GatedDeltaNet, SavedDeltaNet
from omni_backend.layers.rotary import RotaryEmbedding
from omni_backend.loading.text_config import rotary_embedding
from omni_backend.models.causal_lm.llama import LlamaDecoderLayer, LlamaForCausalLM, gated_mlp
from omni_backend.sharing.origin import select

DEFAULT_MROPE_SECTION = (11, 11, 10)


class Qwen3_5Attention(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, rotary_dim: int) -> None:
        super().__init__()
        heads = config.num_attention_heads
        head_dim = config.head_dim
        kv_size = config.num_key_value_heads * head_dim
        bias = config.attention_bias
        # The saved q_proj has each head's query, and then that head's gate.
        q_and_gate = loader.linear("q_proj", 2 * heads * head_dim, config.hidden_size, bias)
        q_outputs, gate_outputs = torch.arange(q_and_gate.outputs).view(heads, 2, head_dim).unbind(1)
        self.qkv_proj = QKVParallelLinear(
            loader,
            q=q_and_gate.select_outputs(q_outputs.flatten()),
            k=loader.linear("k_proj", kv_size, config.hidden_size, bias),
            v=loader.linear("v_proj", kv_size, config.hidden_size, bias),
            head_dim=head_dim,
        )
        self.gate_proj = ColumnParallelLinear(loader, q_and_gate.select_outputs(gate_outputs.flatten()))
        self.attn = Attention(
            loader,
            heads=heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            rotary_dim=rotary_dim,
            qk_norm=zero_centered_qk_norm(loader, head_dim, config.rms_norm_eps),
        )
        self.gate = SigmoidGate(loader, self.gate_proj.outputs)
        self.o_proj = RowParallelLinear(loader, loader.linear("o_proj", config.hidden_size, heads * head_dim, bias))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin, batch)
        gated = self.gate(attended, self.gate_proj(hidden, batch.tokens))
        return self.o_proj(gated, batch.tokens)


class Qwen3_5LinearAttention(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        value_heads = config.linear_num_value_heads
        value_dim = config.linear_value_head_dim
        value_size = value_heads * value_dim
        channels = _channels_by_key_head(config)
        conv = loader.tensor("conv1d.weight", channels.numel(), 1, config.linear_conv_kernel_dim)
        qkv = loader.linear("in_proj_qkv", channels.numel(), hidden_size).select_outputs(channels.flatten())
        self.in_proj_qkvz = ColumnParallelLinear(loader, qkv, loader.linear("in_proj_z", value_size, hidden_size))
        b = loader.linear("in_proj_b", value_heads, hidden_size)
        a = loader.linear("in_proj_a", value_heads, hidden_size)
        self.in_proj_ba = ColumnParallelLinear(for_gates(loader), b, a)
        saved = SavedDeltaNet(
            conv=select(conv[:, 0], channels),
            log_decay_rates=loader.tensor("A_log", value_heads),
            decay_bias=loader.tensor("dt_bias", value_heads),
        )
        self.delta_net = GatedDeltaNet(loader, saved, key_dim=config.linear_key_head_dim, value_dim=value_dim)
        self.norm = GatedRMSNorm(loader, loader.tensor("norm.weight", value_dim), config.rms_norm_eps)
        self.out_proj = RowParallelLinear(loader, loader.linear("out_proj", hidden_size, value_size))
        self._qkv_and_z_sizes = [self.in_proj_qkvz.outputs - self.out_proj.inputs, self.out_proj.inputs]

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv, z = self.in_proj_qkvz(hidden, batch.tokens).split(self._qkv_and_z_sizes, dim=1)
        b, a = self.in_proj_ba(hidden, batch.tokens).chunk(2, dim=1)
        attended = self.delta_net(qkv, b, a, batch)
        return self.out_proj(self.norm(attended, z), batch.tokens)


def _channels_by_key_head(config: Any) -> Tensor:
    """Returns, for each key head, the saved channels of its query, its key and its value heads.

    The checkpoint has all queries, then all keys and then all values. In our order, each rank's share is one slice.
    """
    key_heads = config.linear_num_key_heads
    key_size = key_heads * config.linear_key_head_dim
    sizes = [key_size, key_size, config.linear_num_value_heads * config.linear_value_head_dim]
    return torch.cat([part.view(key_heads, -1) for part in torch.arange(sum(sizes)).split(sizes)], dim=1)


class Qwen3_5ForCausalLM(LlamaForCausalLM):
    adaptable = (
        r"layers\.\d+\.((self_attn|mlp|mlp\.shared_expert)\.\w+_proj|linear_attn\.(in_proj_\w+|out_proj)"
        r"|mlp\.shared_expert_gate|\w+_layernorm|self_attn\.[qk]_norm)"
    )

    @classmethod
    def sizes(cls, config: Any) -> ModelConfig:
        if config.hidden_act != "silu":
            raise StartError(
                f"model: its hidden_act is {shown(config.hidden_act)}, and Qwen3.5's kernels have only silu"
            )
        return ModelConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=cls.dense_size(config),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            state_heads=config.linear_num_key_heads,
        )

    @staticmethod
    def dense_size(config: Any) -> int:
        """Returns the intermediate size of the MLP that every token goes through."""
        return int(config.intermediate_size)

    def make_rotary(self) -> RotaryEmbedding:
        rope = self.config.rope_parameters
        rotary_dim = int(self.config.head_dim * rope.get("partial_rotary_factor", 1.0))
        section = tuple(rope.get("mrope_section", DEFAULT_MROPE_SECTION))
        return rotary_embedding(self.config, rotary_dim, self.placement.device, section)

    def make_norm(self, loader: LayerLoader, name: str) -> RMSNorm:
        return zero_centered_norm(loader, name, self.config.hidden_size, self.config.rms_norm_eps)

    def make_layer(self, loader: LayerLoader, index: int) -> nn.Module:
        attention: nn.Module
        if self.config.layer_types[index] == "linear_attention":
            attention = Qwen3_5LinearAttention(loader.at("linear_attn"), self.config)
        else:
            attention = Qwen3_5Attention(loader.at("self_attn"), self.config, self.rotary_emb.rotary_dim)
        return LlamaDecoderLayer(loader, self.make_norm, attention, self.make_mlp(loader, index))

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        return gated_mlp(layer.at("mlp"), self.config)


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    @classmethod
    def sizes(cls, config: Any) -> ModelConfig:
        return replace(
            super().sizes(config),
            experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            expert_size=config.moe_intermediate_size,
        )

    @staticmethod
    def dense_size(config: Any) -> int:
        return int(config.shared_expert_intermediate_size)

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        sizes = self.model_config
        loader = layer.at("mlp")
        router = loader.linear("gate", sizes.experts, sizes.hidden_size)
        saved_experts = read_experts(loader.at("experts"), sizes.experts, sizes.hidden_size, sizes.expert_size)
        experts = FusedMoE(loader, router, saved_experts, top_k=sizes.top_k, renormalize=True)
        return SharedExpertMoE(loader, experts, shared_size=sizes.intermediate_size)
