"""Phi-3 is Mistral with fused projections in its checkpoint, and with RoPE on a part of each head."""

from torch import nn

from omni_backend.layers.linear import TokenwiseLayer
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GatedMLP, SavedMLP
from omni_backend.layers.rotary import RotaryEmbedding
from omni_backend.loading.text_config import activation_named, rotary_embedding
from omni_backend.models.causal_lm.llama import LlamaAttention, LlamaForCausalLM


class Phi3ForCausalLM(LlamaForCausalLM):
    def make_rotary(self) -> RotaryEmbedding:
        share = self.config.rope_parameters.get("partial_rotary_factor", 1.0)
        return rotary_embedding(self.config, int(self.model_config.head_dim * share), self.placement.device)

    def make_attention(self, loader: LayerLoader, index: int) -> nn.Module:
        sizes = self.model_config
        q_size = sizes.heads * sizes.head_dim
        kv_size = sizes.kv_heads * sizes.head_dim
        qkv = loader.linear("qkv_proj", q_size + 2 * kv_size, sizes.hidden_size)
        return LlamaAttention(
            loader,
            sizes,
            qkv.split_outputs(q_size, kv_size, kv_size),
            window=self.config.sliding_window,
            rotary_dim=self.rotary_emb.rotary_dim,
        )

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        loader = layer.at("mlp")
        hidden_size = self.config.hidden_size
        inner_size = self.config.intermediate_size
        gate, up = loader.linear("gate_up_proj", 2 * inner_size, hidden_size).split_outputs(inner_size, inner_size)
        down = loader.linear("down_proj", hidden_size, inner_size)
        return GatedMLP(loader, SavedMLP(gate, up, down), activation_named(self.config.hidden_act))
