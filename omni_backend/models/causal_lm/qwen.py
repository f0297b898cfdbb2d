"""Qwen2 is Llama with biases on the queries, keys and values. Qwen3 has a norm over each head instead."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from omni_backend.layers.config import ModelConfig
from omni_backend.layers.linear import TokenwiseLayer
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import SavedMLP
from omni_backend.layers.moe import FusedMoE, read_experts, read_fused_experts
from omni_backend.layers.norm import QKNorm
from omni_backend.layers.rotary import RotaryEmbedding
from omni_backend.loading.text_config import activation_named, rotary_embedding
from omni_backend.models.causal_lm.llama import LlamaAttention, LlamaForCausalLM, gated_mlp, read_qkv

DEFAULT_MROPE_SECTION = (24, 20, 20)


class Qwen2ForCausalLM(LlamaForCausalLM):
    def window(self, index: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[index] == "sliding_attention" else None

    def make_attention(self, loader: LayerLoader, index: int) -> nn.Module:
        qkv = read_qkv(loader, self.model_config, bias=True)
        return LlamaAttention(loader, self.model_config, qkv, window=self.window(index))

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        return gated_mlp(layer.at("mlp"), self.config)


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    def make_attention(self, loader: LayerLoader, index: int) -> nn.Module:
        sizes = self.model_config
        bias = self.config.attention_bias
        norm_weights = (loader.vector("q_norm", sizes.head_dim), loader.vector("k_norm", sizes.head_dim))
        return LlamaAttention(
            loader,
            sizes,
            read_qkv(loader, sizes, bias),
            o_bias=bias,
            qk_norm=QKNorm(loader, norm_weights, eps=self.config.rms_norm_eps),
            window=self.window(index),
        )


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    @classmethod
    def sizes(cls, config: Any) -> ModelConfig:
        dense = super().sizes(config)
        has_experts = [_has_experts(config, index) for index in range(config.num_hidden_layers)]
        if not any(has_experts):
            return dense
        return replace(
            dense,
            intermediate_size=0 if all(has_experts) else config.intermediate_size,
            experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            expert_size=config.moe_intermediate_size,
        )

    def window(self, index: int) -> int | None:
        return getattr(self.config, "sliding_window", None)

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        if not _has_experts(self.config, index):
            return super().make_mlp(layer, index)
        sizes = self.model_config
        loader = layer.at("mlp")
        return FusedMoE(
            loader,
            router=loader.linear("gate", sizes.experts, sizes.hidden_size),
            experts=self.saved_experts(loader.at("experts")),
            top_k=sizes.top_k,
            renormalize=self.renormalizes(),
            activation=activation_named(self.config.hidden_act),
        )

    def saved_experts(self, loader: LayerLoader) -> Sequence[SavedMLP]:
        sizes = self.model_config
        return read_experts(loader, sizes.experts, sizes.hidden_size, sizes.expert_size)

    def renormalizes(self) -> bool:
        """Tells whether the weights of a token's chosen experts add up to 1."""
        return bool(self.config.norm_topk_prob)


class Qwen3VLText(Qwen3ForCausalLM):
    """Qwen3-VL's language model. An image's tokens have a time, a row and a column as their position."""

    def window(self, index: int) -> None:
        return None

    def make_rotary(self) -> RotaryEmbedding:
        section = tuple(self.config.rope_parameters.get("mrope_section", DEFAULT_MROPE_SECTION))
        return rotary_embedding(self.config, self.model_config.head_dim, self.placement.device, section)


class Qwen3VLMoeText(Qwen3VLText, Qwen3MoeForCausalLM):
    """The language model of Qwen3-VL with experts."""

    def saved_experts(self, loader: LayerLoader) -> Sequence[SavedMLP]:
        """Also reads the published layout, whose fused experts are [experts, inputs, outputs].

        transformers saves them as [experts, outputs, inputs], under the same names. Only the shapes tell which it is.
        """
        sizes = self.model_config
        shapes = {
            "gate_up_proj": (sizes.experts, sizes.hidden_size, 2 * sizes.expert_size),
            "down_proj": (sizes.experts, sizes.expert_size, sizes.hidden_size),
        }
        if not all(_is_saved_as(loader, name, shape) for name, shape in shapes.items()):
            return super().saved_experts(loader)
        return read_fused_experts(loader, sizes.experts, sizes.hidden_size, sizes.expert_size, transposed=True)

    def renormalizes(self) -> bool:
        return True


def _is_saved_as(loader: LayerLoader, name: str, shape: tuple[int, ...]) -> bool:
    return loader.has(name) and loader.weights.tensor(loader.name(name)).shape == shape


def _has_experts(config: Any, index: int) -> bool:
    if index in config.mlp_only_layers or not config.num_experts:
        return False
    return (index + 1) % config.decoder_sparse_step == 0
