"""Walks through transformers' module, puts our layers in, and loads the weights of the modules that stay."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from omni_backend.layers.attention import Attention
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.linear import ColumnParallelLinear, QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GatedMLP, SavedMLP
from omni_backend.layers.moe import FusedMoE
from omni_backend.layers.norm import QKNorm, RMSNorm
from omni_backend.layers.saved import SavedLinear, SavedVector
from omni_backend.models.transformers_backend.fusion import (
    PROJECTIONS,
    QK_NORMS,
    FusedAttention,
    Matcher,
    NormMatch,
    activation_of,
)
from omni_backend.models.transformers_backend.layers import Norm, RoutedExperts, Step, Tokenwise
from omni_backend.models.transformers_backend.library import is_within, join
from omni_backend.models.transformers_backend.trace import TOKENS, AttentionCall, Trace, is_experts
from omni_backend.models.transformers_backend.weights import LibraryWeights, float32_pattern, load_own_tensors

# Every other style of a `tp_plan` takes and gives whole tensors, so each rank can compute such a layer whole.
_SHARDED_STYLES = {"colwise": ColumnParallelLinear, "rowwise": RowParallelLinear}


def has_plain_experts(layer: Any) -> bool:
    """Tells whether a module holds experts that `FusedMoE` computes: gated MLPs, with no bias, clamp or norm."""
    if not is_experts(layer) or layer.is_transposed or not layer.is_concatenated:
        return False
    if type(layer)._apply_gate is not _default_apply_gate:
        return False
    return layer.state_dict().keys() == {"gate_up_proj", "down_proj"}


def top_k_of(name: str, trace: Trace) -> int:
    _, top_k_index, *_ = trace.calls[name][0].arguments
    return int(top_k_index.shape[1])


class Replacer:
    def __init__(
        self, module: Any, trace: Trace, loader: LayerLoader, sizes: ModelConfig, step: Step, fuses: bool
    ) -> None:
        """`loader` points to the whole module, and reads from `LibraryWeights`."""
        self._modules: dict[str, Any] = dict(module.named_modules())
        self._tp_plan: Mapping[str, str] = module.tp_plan
        self._float32_names = float32_pattern(module, loader.placement.dtype)
        self._trace = trace
        self._loader = loader
        self._device = loader.placement.device
        self._sizes = sizes
        self._step = step
        self._fuses = fuses
        self.matcher = Matcher(module, trace)
        self.adaptable: dict[str, torch.Size] = {}  # the linear layers that an adapter may change
        self.kept: list[str] = []  # the modules that stay transformers' own

    def convert(self, name: str, given: Mapping[str, nn.Module]) -> nn.Module:
        """Returns the module `name`, ready to run. `given` has the replacements that the caller has made itself."""
        if name in given:
            return given[name]
        if ours := self._replacement(name):
            return ours
        layer: nn.Module = self._modules[name]
        self.kept.append(name)
        load_own_tensors(layer, self._loader.at(name), self._float32_names)
        for child, _ in list(layer.named_children()):
            if join(name, child) in self._modules:  # a module that has two parents is known under its first name
                setattr(layer, child, self.convert(join(name, child), given))
        return layer

    def attention(self, loader: LayerLoader, call: AttentionCall, rotary_dim: int, norm: NormMatch | None) -> Attention:
        """Builds the layer that stores one call's keys and values, and attends to them."""
        qk_norm = None
        if norm:
            query_weight, key_weight = (self._norm_weight(f"{call.module}.{name}", norm) for name in QK_NORMS)
            qk_norm = QKNorm(loader, (query_weight, key_weight), eps=norm.eps, dtype=_norm_dtype(norm))
        return Attention(
            loader,
            heads=call.heads,
            kv_heads=self._sizes.kv_heads,
            head_dim=self._sizes.head_dim,
            rotary_dim=rotary_dim,
            qk_norm=qk_norm,
            window=call.window,
            scale=call.scale,
            soft_cap=call.soft_cap,
            sinks=self._loader.tensor(call.sinks, call.heads) if call.sinks else None,
        )

    def fused_attention(self, call: AttentionCall, attention: Attention, pairs: slice) -> FusedAttention:
        q, k, v, o = self._read_adaptable(call.module, PROJECTIONS)
        qkv_proj = QKVParallelLinear(self._loader, q, k, v, call.key_dim)
        return FusedAttention(self._step, qkv_proj, attention, RowParallelLinear(self._loader, o), pairs)

    def read_linear(self, name: str) -> SavedLinear:
        layer = self._modules[name]
        outputs, inputs = layer.weight.T.shape if isinstance(layer, Conv1D) else layer.weight.shape
        return self._loader.linear(name, outputs, inputs, bias=layer.bias is not None)

    def _replacement(self, name: str) -> nn.Module | None:
        layer = self._modules[name]
        if self._float32_names and self._float32_names.search(name):
            return None
        if self.matcher.is_linear(name) and not self._is_router(name):
            return self._linear(name)
        if has_plain_experts(layer) and self._trace.calls[name]:
            return self._experts(name)
        if not self._fuses:
            return None
        if norm := self.matcher.norm(name):
            weight = self._norm_weight(name, norm)
            return Norm(RMSNorm(self._loader, weight, eps=norm.eps, dtype=_norm_dtype(norm)), layer, self._device)
        if (mlp := self.matcher.mlp(name)) and self._has_all_tokens(f"{name}.{mlp.gate}"):
            saved = SavedMLP(*self._read_adaptable(name, (mlp.gate, mlp.up, mlp.down)))
            activation = activation_of(getattr(layer, mlp.activation))
            return Tokenwise(GatedMLP(self._loader, saved, activation), self._step, layer, self._device)
        return None

    def _is_router(self, name: str) -> bool:
        """Tells whether a linear layer may choose the experts. Quantizing it would change which ones a token gets."""
        layer = self._modules[name]
        return isinstance(layer, nn.Linear) and layer.out_features == self._sizes.experts and "proj" not in name

    def _has_all_tokens(self, name: str) -> bool:
        """Tells whether a linear layer's input always has one row for each of the step's tokens, as adapters need."""
        calls = self._trace.calls[name]
        if not calls or ".experts." in name or not is_within(name, self._trace.parts.decoder):
            return False
        return all(call.output.shape[:-1].numel() == TOKENS for call in calls)

    def _linear(self, name: str) -> Tokenwise:
        saved = self.read_linear(name)
        style = self._tp_plan.get(re.sub(r"\.\d+(?=\.)", ".*", name), "")
        is_sharded = style in _SHARDED_STYLES and is_within(name, self._trace.parts.decoder)
        loader = self._loader.outside_blocks() if name == self._trace.parts.lm_head else self._loader
        linear = (_SHARDED_STYLES[style] if is_sharded else ReplicatedLinear)(loader, saved)
        if not self._has_all_tokens(name):
            return Tokenwise(linear, None, self._modules[name], self._device)
        self.adaptable[name] = saved.shape
        return Tokenwise(linear, self._step, self._modules[name], self._device)

    def _read_adaptable(self, parent: str, children: Sequence[str]) -> list[SavedLinear]:
        linears = [self.read_linear(f"{parent}.{child}") for child in children]
        self.adaptable |= {linear.source.layer: linear.shape for linear in linears}
        return linears

    def _experts(self, name: str) -> RoutedExperts:
        layer = self._modules[name]
        count, hidden_size, inner_size = layer.down_proj.shape
        weights = self._loader.weights
        assert isinstance(weights, LibraryWeights)
        experts = FusedMoE(
            self._loader,
            SavedLinear.of(name, torch.zeros(count, hidden_size)),  # this router is never used
            weights.experts(self._loader.at(name), count, hidden_size, inner_size),
            top_k=top_k_of(name, self._trace),
            renormalize=False,
            activation=activation_of(layer.act_fn),
        )
        return RoutedExperts(experts, self._step)

    def _norm_weight(self, name: str, norm: NormMatch) -> SavedVector:
        weight = self._loader.tensor(f"{name}.weight", norm.width)
        if norm.offset:
            weight = weight.to(self._loader.placement.dtype).float() + norm.offset
        return SavedVector(weight)


def _norm_dtype(norm: NormMatch) -> torch.dtype | None:
    """Returns float32 for a weight with an offset, since 16 bits would round the sum."""
    return torch.float32 if norm.offset else None
