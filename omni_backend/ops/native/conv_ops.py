"""Checks the operands of a codec's convolution, and launches one of its two CPU kernels, as `ops.py` does."""

from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops import streaming_conv
from omni_backend.ops.native import arguments, fourier
from omni_backend.ops.native.arguments import FOURIER_OUTPUTS, FOURIER_PRODUCTS, FOURIER_TAPS
from omni_backend.ops.native.launch import empty
from omni_backend.ops.native.operands import array, pointer, require
from omni_backend.ops.native.ops import WORK_PER_WEIGHT
from omni_backend.ops.native.packing import CACHE_LINE, LANE_BYTES, PackedMatrix, round_up
from omni_backend.ops.native.recurrent_ops import NativeRecurrentOps
from omni_backend.ops.streaming_conv import ConvWeights

BLOCK_BYTES = 192 << 10  # a block of inputs of this size stays in the L2 cache, beside two panels and the outputs
MIN_BLOCK_TILES = 8
FOURIER_BLOCK_WINDOWS = 48
MIN_FOURIER_WINDOWS = 24  # with fewer, reading its larger matrix takes longer than the direct sum
FOURIER_OVERHEAD = 1.5  # the time of the whole kernel, relative to that of its products


class _Blocks(NamedTuple):
    sequences: int
    tiles: int  # of each sequence
    scratch: Tensor


class NativeConvOps(NativeRecurrentOps):
    """Adds this op to the others."""

    def streaming_conv(
        self, x: Tensor, past: Tensor | None, weights: ConvWeights, residual: Tensor | None = None
    ) -> Tensor:
        matrix = weights.matrix
        sequences, rows, channels = x.shape
        if not (isinstance(matrix, PackedMatrix) and matrix.scales is None and self.fills_vectors(x, channels)):
            return streaming_conv.streaming_conv(x, past, weights, residual, self.linear)
        taps = matrix.inputs // channels
        reach = (taps - 1) * weights.dilation
        tokens = sequences * rows
        require(tokens > 0 and matrix.inputs % channels == 0 and (past is None) == (reach == 0))

        # The kernels read and write whole SIMD vectors.
        outputs = round_up(matrix.outputs, self._lanes)
        bias = self._padded(weights.bias[None])
        x = x.reshape(tokens, channels)
        if residual is not None:
            residual = self._padded(residual.reshape(tokens, -1))
        out = empty(tokens, outputs, dtype=x.dtype)

        windows = sequences * ceil(rows / (FOURIER_OUTPUTS * weights.dilation)) * weights.dilation
        uses_fourier = False
        if isinstance(weights.fourier, PackedMatrix) and residual is None and self._fourier_is_faster(windows, tokens):
            uses_fourier = True
            matrix = weights.fourier
            require(taps == FOURIER_TAPS and matrix.inputs == FOURIER_PRODUCTS * channels)
            require(matrix.outputs == weights.matrix.outputs)
        both_bfloat16 = x.dtype is matrix.values.dtype is torch.bfloat16
        in_pairs = both_bfloat16 and self.target.has_bfloat16_dot and channels % (2 * self._lanes) == 0
        sequence_rows = rows if reach else tokens  # with one tap, a tile may have rows of several sequences
        if uses_fourier:
            blocks = self._fourier_blocks(windows, channels)
        else:
            blocks = self._direct_blocks(tokens // sequence_rows, sequence_rows, reach, channels, in_pairs)

        step_bytes = self.target.panel_outputs * LANE_BYTES
        args = arguments.StreamingConv(
            tokens=tokens,
            out=array(out, tokens, outputs),
            x=array(x, tokens, channels),
            past=array(past, sequences, reach, channels),
            residual=array(residual, tokens, outputs),
            matrix=matrix.panels(self.target, bias),
            snake=pointer(weights.snake, torch.float32, 2 * channels),
            rows=sequence_rows,
            channels=channels,
            dilation=weights.dilation,
            in_pairs=in_pairs,
            block_sequences=blocks.sequences,
            block_rows=blocks.tiles * self.target.tile_rows,
            prefetch_bytes=min(ceil(step_bytes / (blocks.sequences * blocks.tiles)), CACHE_LINE),
            scratch=blocks.scratch.data_ptr(),
        )
        work = (tokens + WORK_PER_WEIGHT) * taps * channels * outputs
        self._launch(arguments.FourierConv(windows, args, fourier.COS_SIN.data_ptr()) if uses_fourier else args, work)
        return out.view(sequences, rows, outputs)[..., : matrix.outputs]

    def _padded(self, rows: Tensor) -> Tensor:
        padding = -rows.shape[1] % self._lanes
        return F.pad(rows, (0, padding)) if padding else rows

    def _fourier_is_faster(self, windows: int, tokens: int) -> bool:
        products = round_up(windows, self.target.tile_rows) * FOURIER_PRODUCTS
        return windows >= MIN_FOURIER_WINDOWS and FOURIER_OVERHEAD * products < tokens * FOURIER_TAPS

    def _fourier_blocks(self, windows: int, channels: int) -> _Blocks:
        blocks = ceil(windows / FOURIER_BLOCK_WINDOWS)
        tiles = ceil(windows / blocks / self.target.tile_rows)
        floats_per_product = tiles * self.target.tile_rows * (channels + self.target.panel_outputs)
        return _Blocks(1, tiles, empty(self.launcher.threads, FOURIER_PRODUCTS, floats_per_product))

    def _direct_blocks(self, sequences: int, rows: int, reach: int, channels: int, in_pairs: bool) -> _Blocks:
        tile_rows = self.target.tile_rows
        row_bytes = channels * LANE_BYTES // (2 if in_pairs else 1)
        most_tiles = max(BLOCK_BYTES // (tile_rows * row_bytes), MIN_BLOCK_TILES)
        sequence_tiles = ceil(rows / tile_rows)
        tiles = ceil(sequence_tiles / ceil(sequence_tiles / most_tiles))
        count = min(sequences, max(most_tiles // (sequence_tiles + reach // tile_rows), 1))
        return _Blocks(count, tiles, empty(self.launcher.threads, count, reach + tiles * tile_rows, channels))
