"""Finds the modules that our fused layers compute whole: RMS norms, gated MLPs, and attention with its projections.

A module is matched by the ops that it ran in the trace, so one with a further op, such as a clamp, is left as it is.
The ops do not show how they are connected. The start-up check does, and turns fusion off if it changes the result.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers.activations import GELUTanh, NewGELUActivation, SiLUActivation
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from omni_backend.attention.metadata import Ints
from omni_backend.layers.attention import Attention
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.models.transformers_backend.layers import Step
from omni_backend.models.transformers_backend.trace import ATTEND, TOKENS, AttentionCall, Call, Trace
from omni_backend.ops.plain import Activation, gelu_tanh
from omni_backend.ops.registry import Ops

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
QK_NORMS = ("q_norm", "k_norm")
_PLAIN_LINEAR_FORWARDS = (nn.Linear.forward, Conv1D.forward, FalconLinear.forward)
# For the ops of each kind of RMS norm, what it adds to its weight. Gemma's multiply by 1 + weight.
_NORM_OFFSETS = {
    ("pow", "mean", "add", "rsqrt", "mul", "mul"): 0.0,
    ("pow", "mean", "add", "rsqrt", "mul", "add", "mul"): 1.0,
}
_ROPE_OPS = Counter(mul=4, neg=2, cat=2, add=2)  # of the queries and the keys together
_PARTIAL_ROPE_OPS = _ROPE_OPS + Counter(cat=2)
_KERNEL_ACTIVATIONS: dict[type, Activation] = {
    nn.SiLU: F.silu,
    SiLUActivation: F.silu,
    nn.ReLU: F.relu,
    GELUTanh: gelu_tanh,
    NewGELUActivation: gelu_tanh,
}


def activation_of(function: Any) -> Activation:
    """Returns the function by which the kernels know an activation, or else the activation itself."""
    return _KERNEL_ACTIVATIONS.get(type(function), function)


class NormMatch(NamedTuple):
    width: int
    eps: float
    offset: float  # is added to the weight


class MLPMatch(NamedTuple):
    gate: str
    activation: str
    up: str
    down: str


class RotaryCall(NamedTuple):
    """Holds one call of transformers' rotary embedding, which is repeated on the host before each step."""

    name: str
    module: nn.Module
    call: Call

    @property
    def pairs(self) -> int:
        return self.call.output[0].shape[-1] // 2

    def cos_sin(self, positions: Ints) -> Tensor:
        """Returns [2, tokens, pairs] in float32, from positions as [axes, tokens]."""

        def argument(traced: Any) -> Any:
            if not isinstance(traced, Tensor):
                return traced
            if traced.is_floating_point():  # the hidden states, which give only the dtype and the device
                return torch.empty(0)
            return torch.from_numpy(positions[:1] if traced.ndim == 2 else np.ascontiguousarray(positions[:, None]))

        kwargs = {name: argument(value) for name, value in self.call.kwargs.items()}
        cos, sin = self.module(*map(argument, self.call.args), **kwargs)
        return torch.cat([cos, sin])[:, :, : self.pairs]


class AttentionMatch(NamedTuple):
    norm: NormMatch | None
    rotary: int | None  # its index among the `RotaryCall`s, or None for a layer without RoPE


class Matcher:
    def __init__(self, module: nn.Module, trace: Trace) -> None:
        self._modules = dict(module.named_modules())
        self._trace = trace
        self.rotary_calls = [
            RotaryCall(name, layer, call)
            for name, layer in self._modules.items()
            if type(layer).__name__.endswith("RotaryEmbedding")
            for call in trace.calls[name]
        ]

    def is_linear(self, name: str) -> bool:
        """Tells whether a module is a plain linear layer whose weight no other module reads."""
        is_plain = getattr(type(self._modules.get(name)), "forward", None) in _PLAIN_LINEAR_FORWARDS
        return is_plain and self._trace.readers[f"{name}.weight"] <= {name}

    def norm(self, name: str) -> NormMatch | None:
        layer: Any = self._modules[name]
        offset = _NORM_OFFSETS.get(tuple(self._trace.ops[name]))
        eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
        if offset is None or eps is None or not self._is_function_of_one_tensor(name):
            return None
        width = self._trace.calls[name][0].output.shape[-1]
        if {own: each.shape for own, each in layer.named_parameters()} != {"weight": (width,)}:
            return None
        return NormMatch(width, eps, offset) if self._trace.readers[f"{name}.weight"] == {name} else None

    def mlp(self, name: str) -> MLPMatch | None:
        ops = self._trace.ops[name]
        children = [op[1:] for op in ops if op.startswith("@")]
        if len(ops) != 5 or len(children) != 4 or ops[3] != "mul" or not self._is_function_of_one_tensor(name):
            return None
        match = MLPMatch(*children)
        if not all(self.is_linear(f"{name}.{child}") for child in (match.gate, match.up, match.down)):
            return None
        activation = self._modules.get(f"{name}.{match.activation}")
        return match if activation is not None and not activation.state_dict() else None

    def attention(self, call: AttentionCall) -> AttentionMatch | None:
        name = call.module
        ops = Counter(self._trace.ops[name])
        required = Counter([ATTEND, *(f"@{child}" for child in PROJECTIONS)])
        if not ops >= required or not all(self.is_linear(f"{name}.{child}") for child in PROJECTIONS):
            return None
        ops -= required
        norm = None
        if ops >= (norm_calls := Counter(f"@{child}" for child in QK_NORMS)):
            ops -= norm_calls
            norm, key_norm = (self.norm(f"{name}.{child}") for child in QK_NORMS)
            if norm is None or norm != key_norm or norm.width != call.key_dim:
                return None
        if not ops:
            return AttentionMatch(norm, rotary=None)
        if ops not in (_ROPE_OPS, _PARTIAL_ROPE_OPS):
            return None
        arguments = self._trace.calls[name][0].arguments
        for index, rotary in enumerate(self.rotary_calls):
            if any(argument is rotary.call.output for argument in arguments) and _is_plain_rope(rotary, call):
                return AttentionMatch(norm, index)
        return None

    def _is_function_of_one_tensor(self, name: str) -> bool:
        (call,) = self._trace.calls[name]
        if len(call.args) != 1 or call.kwargs or not isinstance(call.output, Tensor):
            return False
        return (call.args[0].shape, call.args[0].dtype) == (call.output.shape, call.output.dtype)


def _is_plain_rope(rotary: RotaryCall, attention: AttentionCall) -> bool:
    output = rotary.call.output
    if not isinstance(output, tuple) or [each.shape[:-1] for each in output] != [(1, TOKENS)] * 2:
        return False
    return 2 * rotary.pairs <= attention.key_dim


class FusedAttention(nn.Module):
    """Takes the place of an attention module that is like Llama's or Qwen3's."""

    def __init__(
        self, step: Step, qkv_proj: QKVParallelLinear, attention: Attention, o_proj: RowParallelLinear, pairs: slice
    ) -> None:
        """`pairs` are the columns of the step's `cos_sin` by which this layer rotates."""
        super().__init__()
        self.qkv_proj = qkv_proj
        self.o_proj = o_proj
        self._attend = attention.forward  # the layer itself is among the model's blocks
        self._step = step
        self._pairs = pairs

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        batch = self._step.batch
        qkv = self.qkv_proj.forward(hidden_states[0], batch.tokens)
        attended = self._attend(qkv, batch.cos_sin[:, :, self._pairs], batch)
        return self.o_proj.forward(attended, batch.tokens)[None], None


class NoRotaryEmbedding(nn.Module):
    """Takes the place of the rotary embedding, whose result no `FusedAttention` reads."""

    def __init__(self, replaced: nn.Module) -> None:
        super().__init__()
        self.config = getattr(replaced, "config", None)  # a decoder with several of them may tell them apart by it

    def forward(self, *args: Any, **kwargs: Any) -> tuple[None, None]:
        return None, None


class NativeSums(TorchFunctionMode):
    """Sends the sums of the residual stream to our CPU kernel. A CPU's graph can hold only our kernels."""

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self._ops = ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.add and not kwargs:
            first, second = args
            if isinstance(second, Tensor) and first.shape == second.shape and first.shape[:-2] == (1,):
                return self._ops.add(first[0], second[0])[None]
        return func(*args, **(kwargs or {}))
