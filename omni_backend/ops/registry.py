"""Lists the ops that layers call, and chooses each one's implementation for a stage."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from omni_backend.ops import (
    experts,
    fp8,
    gates,
    grouped,
    joint_attention,
    lora,
    matrix,
    modulation,
    plain,
    recurrent,
    sampling,
    streaming_conv,
)
from omni_backend.ops.dense_attention import DenseAttention, cudnn_attention, dense_kernels
from omni_backend.ops.device import Placement

if TYPE_CHECKING:
    from omni_backend.ops.native.ops import NativeOps

# The GPU's kernels are imported by name, since torch's CPU build comes without the Triton language.
KERNELS = {
    "add_rms_norm": "omni_backend.ops.kernels.norm:add_rms_norm",
    "add_modulate": "omni_backend.ops.kernels.modulation:add_modulate",
    "rope_store": "omni_backend.ops.kernels.rope:rope_store",
    "gated_activation": "omni_backend.ops.kernels.activation:gated_activation",
    "causal_conv": "omni_backend.ops.kernels.causal_conv:causal_conv",
    "gated_delta_rule": "omni_backend.ops.kernels.delta_rule:gated_delta_rule",
    "gated_rms_norm": "omni_backend.ops.kernels.gates:gated_rms_norm",
    "sigmoid_gate": "omni_backend.ops.kernels.gates:sigmoid_gate",
    "streaming_conv": "omni_backend.ops.kernels.streaming_conv:streaming_conv",
    "experts": "omni_backend.ops.kernels.experts:experts",
    "scaled_linear": "omni_backend.ops.kernels.fp8:scaled_linear",
    "grouped_linear": "omni_backend.ops.kernels.grouped:grouped_linear",
    "sample": "omni_backend.ops.kernels.sample:sample",
}
# These ops have a native CPU kernel, which is the method of `NativeOps` or its subclass with the same name.
NATIVE_OPS = (
    "add",
    "add_rms_norm",
    "add_modulate",
    "rope_store",
    "gated_activation",
    "gelu_",
    "causal_conv",
    "gated_delta_rule",
    "gated_rms_norm",
    "sigmoid_gate",
    "streaming_conv",
    "joint_attention",
    "linear",
    "add_linear",
    "grouped_linear",
    "add_lora",
    "experts",
    "sample",
)


@dataclass(frozen=True)
class Ops:
    """Holds one implementation of each op. The defaults are the plain ops, which run in torch on any device."""

    add: Callable[..., Tensor] = torch.add
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = plain.add_rms_norm
    add_modulate: Callable[..., tuple[Tensor, Tensor]] = modulation.add_modulate
    rope_store: Callable[..., tuple[Tensor, Tensor, Tensor]] = plain.rope_store
    gated_activation: Callable[[Tensor, plain.Activation], Tensor] = plain.gated_activation
    gelu_: Callable[..., Tensor] = plain.gelu_
    causal_conv: Callable[..., Tensor] = recurrent.causal_conv
    gated_delta_rule: Callable[..., Tensor] = recurrent.gated_delta_rule
    gated_rms_norm: Callable[..., Tensor] = gates.gated_rms_norm
    sigmoid_gate: Callable[..., Tensor] = gates.sigmoid_gate
    streaming_conv: Callable[..., Tensor] = streaming_conv.streaming_conv
    joint_attention: Callable[..., Tensor] = joint_attention.joint_attention
    pack: Callable[[matrix.Matrix], matrix.Matrix] = matrix.pack
    linear: Callable[..., Tensor] = matrix.linear
    add_linear: Callable[[Tensor, Tensor, matrix.Matrix], None] = matrix.add_linear
    add_lora: Callable[..., None] = lora.add_lora
    experts: Callable[..., Tensor] = experts.experts
    scaled_linear: Callable[..., Tensor] = fp8.scaled_linear
    grouped_linear: Callable[..., Tensor] = grouped.grouped_linear
    sample: sampling.Sample = sampling.sample
    dense_attention: DenseAttention | None = None
    native: "NativeOps | None" = None  # set with the native CPU ops. Their attention backend and their graphs need it.


def choose_ops(placement: Placement, head_dim: int, left_out: Collection[str] = ()) -> Ops:
    """Returns the ops for a placement. The GPU's kernels that `left_out` names are replaced by plain ops."""
    if placement.uses_native:
        native = resolve_name("omni_backend.ops.native.conv_ops:NativeConvOps")(placement.threads)
        methods = {op: getattr(native, op) for op in NATIVE_OPS}
        return Ops(**methods, pack=native.pack, native=native)
    if not placement.uses_triton:
        return Ops()
    dense = [kernel for kernel in dense_kernels(placement, head_dim) if kernel.__name__ not in left_out]
    fast = {op: resolve_name(name) for op, name in KERNELS.items() if op not in left_out}
    if cudnn_attention in dense:
        fast["joint_attention"] = joint_attention.cudnn_joint_attention
    return Ops(**fast, dense_attention=dense[0] if dense else None)
