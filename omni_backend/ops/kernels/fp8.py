"""Multiplies by weights that stay in 8 bits, so that a decode step reads half as many bytes."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.fp8 import Scale
from omni_backend.ops.kernels.launch import launch

FEW_TOKENS = 16


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    inputs: int


def tiling(few_tokens: bool, itemsize: int) -> Tiling:
    """Chooses a tile. A step of few tokens waits for the weights, so it gets narrow tiles, and more programs."""
    if few_tokens:
        return Tiling(tokens=FEW_TOKENS, outputs=32, inputs=256 // itemsize)
    return Tiling(tokens=64, outputs=64, inputs=128 // itemsize)


def weight_arguments(weight: Tensor, scale: Scale | None) -> dict[str, Any]:
    """Returns the arguments that a kernel passes on to `load_weights`."""
    if scale is None:
        return {"weight": weight, "scale": None, "SCALE_WIDTH": 0}
    if weight.is_floating_point():  # Triton has no fp8 type on older GPUs, so the kernel decodes the bits
        weight = weight.view(torch.uint8)
    return {"weight": weight, "scale": scale.values, "SCALE_WIDTH": scale.width}


@triton.jit
def load_weights(
    weight: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    row_exists: tl.tensor,
    start: tl.tensor,
    SCALE_WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, TILE_INPUTS] of a matrix, from the input `start` on. Quantized weights come back in float32."""
    column = start + tl.arange(0, TILE_INPUTS)[None, :]
    inside = row_exists[:, None] & (column < INPUTS)
    tile = tl.load(weight + row[:, None] * INPUTS + column, inside, 0)
    if scale is not None:
        SCALES_PER_ROW: tl.constexpr = (INPUTS + SCALE_WIDTH - 1) // SCALE_WIDTH
        if SCALES_PER_ROW == 1 or SCALE_WIDTH % TILE_INPUTS == 0:
            factor = tl.load(scale + row * SCALES_PER_ROW + start // SCALE_WIDTH, row_exists, 0.0)[:, None]
        else:
            factor = tl.load(scale + row[:, None] * SCALES_PER_ROW + column // SCALE_WIDTH, inside, 0.0)
        if tile.dtype == tl.int8:
            tile = tile.to(tl.float32) * factor
        else:
            # Moved into a float16, an fp8's bits mean a 256th of its value. That holds for subnormals too.
            bits = tile.to(tl.uint16)
            half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
            tile = half.to(tl.float32) * (256 * factor)
    return tile


@triton.jit(do_not_specialize=["tokens"])
def _scaled_linear(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    SCALE_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]).to(tl.int64)
    output = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
    total = tl.zeros((TILE_TOKENS, TILE_OUTPUTS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        column = start + tl.arange(0, TILE_INPUTS)[None, :]
        inputs = tl.load(x + token * INPUTS + column, (token < tokens) & (column < INPUTS), 0.0)
        tile = load_weights(weight, scale, output, output < OUTPUTS, start, SCALE_WIDTH, INPUTS, TILE_INPUTS)
        total = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output, output < OUTPUTS, 0.0).to(tl.float32)[None, :]
    tl.store(out + token * OUTPUTS + output[None, :], total, (token < tokens) & (output < OUTPUTS)[None, :])


def scaled_linear(x: Tensor, weight: Tensor, scale: Scale, bias: Tensor | None) -> Tensor:
    tokens = len(x)
    outputs, inputs = weight.shape
    out = x.new_empty(tokens, outputs)
    tile = tiling(tokens <= 2 * FEW_TOKENS, x.itemsize)
    launch(
        _scaled_linear,
        (triton.cdiv(tokens, tile.tokens), triton.cdiv(outputs, tile.outputs)),
        x=x.contiguous(),
        bias=bias,
        out=out,
        tokens=tokens,
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE_TOKENS=tile.tokens,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        **weight_arguments(weight, scale),
    )
    return out
