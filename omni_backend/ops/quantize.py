"""Quantizes weights with torchao, with one scale for each output."""

from typing import Any

from torch import Tensor, nn

from omni_backend.errors import StartError

# A row's fp8 scale follows from its largest value. For a row of zeros that would be 0, and dividing by it gives NaN.
FP8_FLOOR = 1e-12


def quantized(weight: Tensor, kind: str) -> Any:
    """A tensor that `linear` takes in the weight's place. int8 rounds only the weights; fp8 the inputs too."""
    try:
        from torchao import quantization as ao
    except ImportError:
        raise StartError("quantization: needs torchao; install omni-backend[quantization]") from None
    if kind == "int8":
        config = ao.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
    else:
        config = ao.Float8DynamicActivationFloat8WeightConfig(
            granularity=ao.PerRow(), activation_value_lb=FP8_FLOOR, set_inductor_config=False
        )
        # torchao has no such option for the weights. A row of zeros, as in a padded vocabulary, gets one tiny value.
        weight = weight.clone()
        weight[:, 0].masked_fill_(~weight.any(dim=1), FP8_FLOOR)
    holder = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    holder.weight = nn.Parameter(weight, requires_grad=False)
    ao.quantize_(holder, config)
    return holder.weight


def int8_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The integers, and the scales."""
    found = quantized(weight, "int8")
    return found.qdata, found.scale.flatten()


def quantized_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None, adds: bool = False
) -> Tensor:
    """As the plain `linear`. Such a weight cannot write into a given tensor."""
    y = nn.functional.linear(x, weight, bias)
    return y if out is None else out.add_(y) if adds else out.copy_(y)
