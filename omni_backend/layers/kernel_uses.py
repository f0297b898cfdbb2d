"""Records the sizes at which a model's layers call each op, so that the kernels can be checked at those sizes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from omni_backend.ops.grouped import GroupFormat
from omni_backend.ops.plain import Activation


class RopeUse(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    pairs: int
    norm_groups: int = 0  # 0 if the queries and keys have no norm
    norm_after_rope: bool = False


class AttentionUse(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float | None = None
    soft_cap: float | None = None
    has_sinks: bool = False


class ExpertsUse(NamedTuple):
    hidden_size: int
    inner_size: int
    experts: int
    top_k: int
    normalised: bool
    activation: Activation
    gate_up_scale_width: int = 0  # 0 if the weights are not in fp8
    down_scale_width: int = 0
    has_biases: bool = False
    gate_up_format: GroupFormat | None = None  # if the weights are a `GroupedMatrix`
    down_format: GroupFormat | None = None


class ScaledLinearUse(NamedTuple):
    outputs: int
    inputs: int
    scale_width: int
    has_bias: bool


class GroupedLinearUse(NamedTuple):
    outputs: int
    inputs: int
    format: GroupFormat
    has_bias: bool


class ModulationUse(NamedTuple):
    hidden_size: int
    sandwich: bool


class DeltaNetUse(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of its convolution

    @property
    def width(self) -> int:
        """Returns the channels of one key head: its query, its key, and the values of its value heads."""
        return 2 * self.key_dim + self.value_heads // self.key_heads * self.value_dim


class SigmoidGateUse(NamedTuple):
    width: int
    gate_width: int
    adds: bool


class StreamingConvUse(NamedTuple):
    channels: int
    outputs: int
    taps: int
    dilation: int
    has_snake: bool


@dataclass
class KernelUses:
    """Each layer adds its own sizes on this rank when it is built."""

    rms_norms: set[int] = field(default_factory=set)  # widths
    norm_dtypes: set[torch.dtype] = field(default_factory=set)  # of the weights of `RMSNorm` and `QKNorm`
    modulations: set[ModulationUse] = field(default_factory=set)
    ropes: set[RopeUse] = field(default_factory=set)
    attentions: set[AttentionUse] = field(default_factory=set)  # over pages
    joint_attentions: set[AttentionUse] = field(default_factory=set)
    activations: set[tuple[int, Activation]] = field(default_factory=set)  # with the size of the result
    delta_nets: set[DeltaNetUse] = field(default_factory=set)
    gated_norms: set[int] = field(default_factory=set)  # head sizes
    sigmoid_gates: set[SigmoidGateUse] = field(default_factory=set)
    streaming_convs: set[StreamingConvUse] = field(default_factory=set)
    experts: set[ExpertsUse] = field(default_factory=set)
    scaled_linears: set[ScaledLinearUse] = field(default_factory=set)
    grouped_linears: set[GroupedLinearUse] = field(default_factory=set)
    vocabularies: set[int] = field(default_factory=set)  # sizes

    def includes(self, op: str) -> bool:
        """Tells whether the model calls an op, by its name in `Ops`."""
        uses = {
            "add_rms_norm": self.rms_norms,
            "add_modulate": self.modulations,
            "rope_store": self.ropes,
            "gated_activation": self.activations,
            "causal_conv": self.delta_nets,
            "gated_delta_rule": self.delta_nets,
            "gated_rms_norm": self.gated_norms,
            "sigmoid_gate": self.sigmoid_gates,
            "streaming_conv": self.streaming_convs,
            "experts": self.experts,
            "scaled_linear": self.scaled_linears,
            "grouped_linear": self.grouped_linears,
            "sample": self.vocabularies,
        }
        return bool(uses[op])
