"""Mistral is Llama with a sliding window and no biases. Mixtral also has experts in place of the MLP."""

from dataclasses import replace
from typing import Any

from torch import nn

from omni_backend.layers.config import ModelConfig
from omni_backend.layers.linear import TokenwiseLayer
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import MLP_NAMES
from omni_backend.layers.moe import FusedMoE, read_experts
from omni_backend.loading.text_config import activation_named
from omni_backend.models.causal_lm.llama import LlamaAttention, LlamaForCausalLM, gated_mlp, read_qkv

PUBLISHED_EXPERT_NAMES = ("w1", "w3", "w2")  # the gate, up and down projections


class MistralForCausalLM(LlamaForCausalLM):
    def make_attention(self, loader: LayerLoader, index: int) -> nn.Module:
        qkv = read_qkv(loader, self.model_config, bias=False)
        return LlamaAttention(loader, self.model_config, qkv, window=self.config.sliding_window)

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        return gated_mlp(layer.at("mlp"), self.config)


class MixtralForCausalLM(MistralForCausalLM):
    @classmethod
    def sizes(cls, config: Any) -> ModelConfig:
        return replace(
            super().sizes(config),
            intermediate_size=0,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            expert_size=config.intermediate_size,
        )

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        sizes = self.model_config
        is_published = layer.has("block_sparse_moe.gate.weight")  # else it has the names of transformers' modules
        loader = layer.at("block_sparse_moe" if is_published else "mlp")
        names = PUBLISHED_EXPERT_NAMES if is_published else MLP_NAMES
        return FusedMoE(
            loader,
            router=loader.linear("gate", sizes.experts, sizes.hidden_size),
            experts=read_experts(loader.at("experts"), sizes.experts, sizes.hidden_size, sizes.expert_size, names),
            top_k=sizes.top_k,
            renormalize=True,
            activation=activation_named(self.config.hidden_act),
        )
