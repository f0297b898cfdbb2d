"""Our layers, each wrapped to take the place of a module of transformers and to be called as that module is."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface

from omni_backend.distributed.collectives import Collectives
from omni_backend.layers.attention import Attention
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import NO_MAPPING, TokenwiseLayer
from omni_backend.layers.moe import FusedMoE
from omni_backend.layers.norm import RMSNorm
from omni_backend.models.transformers_backend.trace import AttentionCall
from omni_backend.ops.experts import Routing

ATTENTION_IMPLEMENTATION = "omni"  # transformers builds no mask for a name that has no mask function
NO_ROTATION = slice(0, 1)  # the column of a step's `cos_sin` whose angle is 0


class Step:
    """Gives the layers the current step, which transformers' code between them does not pass on."""

    hidden: Tensor
    batch: ForwardBatch
    attention_calls = 0  # so far in this pass


def _shape_only(weight: Tensor, device: torch.device) -> Tensor:
    """Returns zeros that take no memory. transformers' code may ask a layer's weight for its dtype, device or shape."""
    return torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape)


class GivenEmbeddings(nn.Module):
    """Takes the place of the token embeddings. The runner has looked those up, and has put the images among them."""

    def __init__(self, step: Step, replaced: Any, device: torch.device) -> None:
        super().__init__()
        self.weight = _shape_only(replaced.weight, device)
        self._step = step

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._step.hidden[None].to(self.weight.dtype)


class GivenHiddenStates(nn.Module):
    """Takes the decoder's place, so that the module around it computes only its logits, with any scale or soft cap."""

    hidden: Tensor

    def __init__(self, output_class: Any) -> None:
        super().__init__()
        self._output_class = output_class

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._output_class(last_hidden_state=self.hidden)


class Tokenwise(nn.Module):
    """Takes the place of a linear layer or an MLP. Without `step`, no adapter applies to it."""

    def __init__(self, layer: TokenwiseLayer, step: Step | None, replaced: Any, device: torch.device) -> None:
        super().__init__()
        self.layer = layer
        self._step = step
        if hasattr(replaced, "weight"):
            self.weight = _shape_only(replaced.weight, device)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self._step.batch.tokens if self._step else NO_MAPPING
        y = self.layer.forward(x.reshape(-1, x.shape[-1]), tokens)
        return y.contiguous().view(*x.shape[:-1], self.layer.outputs)


class Norm(nn.Module):
    def __init__(self, norm: RMSNorm, replaced: Any, device: torch.device) -> None:
        super().__init__()
        self.norm = norm
        self.weight = _shape_only(replaced.weight, device)

    def forward(self, x: Tensor) -> Tensor:
        normed, _ = self.norm.forward(x.reshape(-1, x.shape[-1]).contiguous())
        return normed.view(x.shape)


class RoutedExperts(nn.Module):
    """Takes the place of a layer's experts. transformers' own router chooses among them."""

    def __init__(self, experts: FusedMoE, step: Step) -> None:
        super().__init__()
        self.experts = experts
        self._step = step

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = Routing(top_k_index, top_k_weights)
        return self.experts.reduce(self.experts.compute(hidden_states, self._step.batch.tokens, routing=routing))


class PagedAttention:
    """Computes the attention calls of transformers' module, each in its own layer of the KV cache.

    All layers of the cache have one shape. So smaller heads are padded with zeros, and fewer KV heads are repeated.
    """

    def __init__(
        self, step: Step, calls: list[AttentionCall], layers: list[Attention], sizes: ModelConfig, ranks: Collectives
    ) -> None:
        self._step = step
        self._calls = calls
        self._layers = layers
        self._sizes = sizes
        self._ranks = ranks

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes [1, heads, tokens, head_dim], and returns [1, tokens, heads, head_dim]."""
        step = self._step
        call = self._calls[step.attention_calls]
        layer = self._layers[step.attention_calls]
        step.attention_calls += 1
        q, k, v = (self._padded(x[0].transpose(0, 1)) for x in (query, key, value))
        if (copies := self._sizes.kv_heads // call.kv_heads) > 1:
            k = k.repeat_interleave(copies, dim=1)
            v = v.repeat_interleave(copies, dim=1)

        # A model may compute all heads on every rank, but a rank's pages hold only its own.
        own_heads = self._ranks.own_heads(call.heads)
        has_others_heads = q.shape[1] > len(own_heads)
        if has_others_heads:
            own_kv_heads = self._ranks.own_heads(self._sizes.kv_heads)
            q = q[:, own_heads.start : own_heads.stop]
            k = k[:, own_kv_heads.start : own_kv_heads.stop]
            v = v[:, own_kv_heads.start : own_kv_heads.stop]
        qkv = torch.cat([q, k, v], dim=1).flatten(1).to(step.hidden.dtype)
        attended = layer.forward(qkv, step.batch.cos_sin[:, :, NO_ROTATION], step.batch).view(q.shape)
        if has_others_heads:
            attended = self._ranks.all_reduce(F.pad(attended, (0, 0, own_heads.start, call.heads - own_heads.stop)))
        return attended[None, :, :, : call.value_dim].contiguous().to(query.dtype)

    def _padded(self, x: Tensor) -> Tensor:
        padding = self._sizes.head_dim - x.shape[-1]
        return F.pad(x, (0, padding)) if padding else x


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """The other arguments, such as the scale and the window, are known from the trace."""
    return module.paged_attention(query, key, value), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _attend)
