"""The recurrent layers, which keep a state of fixed size for each sequence in place of keys and values."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from omni_backend.attention.hybrid import HybridAttention
from omni_backend.kv.states import StatePart
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernel_uses import DeltaNetUse
from omni_backend.layers.loader import LayerLoader
from omni_backend.ops.recurrent import DeltaRule, StateStore


class RecurrentLayer(nn.Module):
    """The base class of a layer with a state. A block may have one in place of its `Attention`."""

    def __init__(self, loader: LayerLoader, *state_parts: StatePart) -> None:
        """`state_parts` describe the state before it is sharded. All of a model's layers must have the same."""
        super().__init__()
        self.state_parts = state_parts
        self._layer = loader.cache_layer

    def states(self, batch: ForwardBatch) -> list[StateStore]:
        """Returns where this step finds and stores each part of the state."""
        assert isinstance(batch.attention, HybridAttention)
        return batch.attention.states(self._layer)


class SavedDeltaNet(NamedTuple):
    """Holds a gated delta net's parameters for all heads, apart from its projections."""

    conv: Tensor  # [key heads, width, taps], with the channels in the order of `GatedDeltaNet`'s input
    log_decay_rates: Tensor  # for each value head
    decay_bias: Tensor


class GatedDeltaNet(RecurrentLayer):
    """Applies a short causal convolution to the queries, keys and values, and then the gated delta rule.

    With sequence parallelism, it first exchanges this rank's tokens for all tokens of some heads.
    """

    conv_weight: Tensor
    decay_rates: Tensor
    decay_bias: Tensor

    def __init__(self, loader: LayerLoader, saved: SavedDeltaNet, *, key_dim: int, value_dim: int) -> None:
        key_heads, width, taps = saved.conv.shape
        value_heads = len(saved.decay_bias)
        super().__init__(loader, StatePart(key_heads, (taps - 1) * width), StatePart(value_heads, key_dim * value_dim))
        ranks = loader.ranks
        self._ranks = ranks
        self._kernels = loader.kernels
        self._width = width
        self._key_dim = key_dim
        self._value_dim = value_dim
        conv = saved.conv[ranks.attending_slice(key_heads)].permute(2, 0, 1)
        own = ranks.attending_slice(value_heads)
        self.register_buffer("conv_weight", loader.place(conv, torch.float32))
        self.register_buffer("decay_rates", loader.place(saved.log_decay_rates[own].float().exp(), torch.float32))
        self.register_buffer("decay_bias", loader.place(saved.decay_bias[own], torch.float32))
        use = DeltaNetUse(conv.shape[1], len(self.decay_bias), key_dim, value_dim, taps)
        loader.kernels.uses.delta_nets.add(use)

    def forward(self, qkv: Tensor, b: Tensor, a: Tensor, batch: ForwardBatch) -> Tensor:
        """Takes the inputs of the op `gated_delta_rule`, with `qkv` flattened. Returns [tokens, heads * value_dim]."""
        ops = self._kernels.ops
        conv_store, rule_store = self.states(batch)
        qkv = qkv.unflatten(1, (-1, self._width))
        qkv, b, a = (self._ranks.share_heads(x, batch.num_tokens) for x in (qkv, b, a))
        qkv = ops.causal_conv(qkv, self.conv_weight, conv_store)
        rule = DeltaRule(self._key_dim, self._value_dim, self.decay_rates, self.decay_bias)
        return self._ranks.heads_to_tokens(ops.gated_delta_rule(qkv, b, a, rule, rule_store)).flatten(1)
