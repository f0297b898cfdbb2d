"""The layers that multiply an output by a gate."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.layers.kernel_uses import SigmoidGateUse
from omni_backend.layers.linear import NO_MAPPING, ReplicatedLinear, TokenwiseLayer
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GatedMLP, read_mlp
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.plain import Activation


def for_gates(loader: LayerLoader) -> LayerLoader:
    """Returns a loader whose layers are not quantized. A gate's few weights would save little, and cost precision."""
    return replace(loader, placement=replace(loader.placement, quantization=None))


class GatedRMSNorm(nn.Module):
    """Applies an RMS norm to each head, and multiplies by the SiLU of a gate."""

    weight: Tensor

    def __init__(self, loader: LayerLoader, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.register_buffer("weight", loader.place(weight, torch.float32))
        self._eps = eps
        self._kernels = loader.kernels
        loader.kernels.uses.gated_norms.add(len(weight))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._kernels.ops.gated_rms_norm(x, gate, self.weight, self._eps)


class SigmoidGate(nn.Module):
    """Multiplies each of `width` channels by the sigmoid of its gate."""

    def __init__(self, loader: LayerLoader, width: int) -> None:
        super().__init__()
        self._kernels = loader.kernels
        loader.kernels.uses.sigmoid_gates.add(SigmoidGateUse(width, gate_width=width, adds=False))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self._kernels.ops.sigmoid_gate(x, gate)


class SharedExpertMoE(TokenwiseLayer):
    """Adds to a mixture of experts a shared expert, which every token takes, scaled by a sigmoid gate."""

    def __init__(
        self, loader: LayerLoader, experts: TokenwiseLayer, shared_size: int, activation: Activation = F.silu
    ) -> None:
        """Loads `shared_expert`, whose intermediate size is `shared_size`, and `shared_expert_gate`."""
        super().__init__()
        self.outputs = experts.outputs
        self.experts = experts
        saved = read_mlp(loader.at("shared_expert"), self.outputs, shared_size)
        self.shared_expert = GatedMLP(loader, saved, activation)
        gate = loader.linear("shared_expert_gate", 1, self.outputs)
        self.shared_expert_gate = ReplicatedLinear(for_gates(loader), gate)
        self._kernels = loader.kernels
        loader.kernels.uses.sigmoid_gates.add(SigmoidGateUse(self.outputs, gate_width=1, adds=True))

    def compute(self, x: Tensor, tokens: TokenMapping = NO_MAPPING, out: Tensor | None = None) -> Tensor:
        routed = self.experts.compute(x, tokens)
        shared = self.shared_expert.compute(x, tokens)
        y = self._kernels.ops.sigmoid_gate(shared, self.shared_expert_gate(x, tokens), routed)
        return y if out is None else out.copy_(y)

    def reduce(self, y: Tensor) -> Tensor:
        return self.experts.reduce(y)
