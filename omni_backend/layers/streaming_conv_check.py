"""Runs a codec's convolution on random inputs, for `kernel_check.py`."""

from collections.abc import Iterator

from torch import Tensor

from omni_backend.layers.kernel_uses import KernelUses
from omni_backend.layers.recurrent_check import Random
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.registry import Ops
from omni_backend.ops.streaming_conv import ConvWeights

SEQUENCES = 3
ROWS = 47


def streaming_conv(uses: KernelUses, ops: Ops, random: Random) -> Iterator[Tensor]:
    for use in uses.streaming_convs:
        inputs = use.taps * use.channels
        matrix = ops.pack(Matrix(random(use.outputs, inputs) * inputs**-0.5))
        snake = random(2, use.channels).float() if use.has_snake else None
        weights = ConvWeights(matrix, random(use.outputs), use.dilation, snake)
        past = random(SEQUENCES, (use.taps - 1) * use.dilation, use.channels) if use.taps > 1 else None
        residual = random(SEQUENCES, ROWS, use.outputs) if use.taps == 1 else None  # as in a residual unit
        out = ops.streaming_conv(random(SEQUENCES, ROWS, use.channels), past, weights, residual)
        yield out.flatten(1)  # a row of one output has too small a norm to measure an error against
