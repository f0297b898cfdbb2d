"""Defines the causal convolution of an audio codec, which takes its input in chunks, in plain torch.

Activations are channels-last: [sequences, rows, channels], with one row for each point in time.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from omni_backend.ops import matrix
from omni_backend.ops.matrix import Matrix


class ConvWeights(NamedTuple):
    matrix: Matrix  # [outputs, taps * channels], with the tap of the oldest row first
    bias: Tensor
    dilation: int
    snake: Tensor | None  # [frequency or amplitude, channels] in float32, if the input passes through `snake` first
    fourier: Matrix | None = None  # the matrix as `native/fourier.py` transforms it. Only the CPU's kernels use it.


def snake(x: Tensor, parameters: Tensor) -> Tensor:
    """Computes `x + amplitude * sin(frequency * x) ** 2` in float32."""
    frequency, amplitude = parameters
    squared_sines = (x * frequency).sin_().square_()
    return squared_sines.mul_(amplitude).add_(x).to(x.dtype)


def streaming_conv(
    x: Tensor,
    past: Tensor | None,
    weights: ConvWeights,
    residual: Tensor | None = None,
    linear: Callable[..., Tensor] = matrix.linear,
) -> Tensor:
    """Returns one row of outputs for each row of `x`, added to `residual` if that is given.

    `past` has the `(taps - 1) * dilation` rows before `x`, and is None for one tap. It passes through the activation as
    `x` does. The convolution is a matrix product, since cuDNN would build a plan for each new shape.
    """
    sequences, rows, _ = x.shape
    if past is not None:
        x = torch.cat([past, x], dim=1)
    if weights.snake is not None:
        x = snake(x, weights.snake)
    taps = windows(x, rows, weights.dilation).reshape(sequences * rows, -1)
    out = linear(taps, weights.matrix, weights.bias).unflatten(0, (sequences, rows))
    return out if residual is None else out.add_(residual)


def windows(x: Tensor, rows: int, dilation: int = 1) -> Tensor:
    """Returns a view [sequences, rows, taps, channels] of the inputs of each of the last `rows` rows."""
    return x.unfold(1, rows, dilation).permute(0, 3, 1, 2)
