"""Checks the operands of a codec's convolution, and launches its CPU kernel, as `ops.py` does."""

from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops import streaming_conv
from omni_backend.ops.native import arguments
from omni_backend.ops.native.launch import empty
from omni_backend.ops.native.operands import array, pointer, require
from omni_backend.ops.native.ops import WORK_PER_WEIGHT
from omni_backend.ops.native.packing import CACHE_LINE, LANE_BYTES, PackedMatrix, round_up
from omni_backend.ops.native.recurrent_ops import NativeRecurrentOps
from omni_backend.ops.streaming_conv import ConvWeights

BLOCK_BYTES = 192 << 10  # a block of inputs of this size stays in the L2 cache, beside two panels and the outputs
MIN_BLOCK_TILES = 8


class NativeConvOps(NativeRecurrentOps):
    """Adds this op to the others."""

    def streaming_conv(
        self, x: Tensor, past: Tensor | None, weights: ConvWeights, residual: Tensor | None = None
    ) -> Tensor:
        matrix = weights.matrix
        sequences, rows, channels = x.shape
        if not (isinstance(matrix, PackedMatrix) and matrix.scales is None and self.fills_vectors(x, channels)):
            return streaming_conv.streaming_conv(x, past, weights, residual, self.linear)
        reach = (matrix.inputs // channels - 1) * weights.dilation
        tokens = sequences * rows
        require(tokens > 0 and matrix.inputs % channels == 0 and (past is None) == (reach == 0))

        # The kernel reads and writes whole SIMD vectors.
        outputs = round_up(matrix.outputs, self._lanes)
        bias = self._padded(weights.bias[None])
        x = x.reshape(tokens, channels)
        if residual is not None:
            residual = self._padded(residual.reshape(tokens, -1))
        out = empty(tokens, outputs, dtype=x.dtype)

        both_bfloat16 = x.dtype is matrix.values.dtype is torch.bfloat16
        in_pairs = both_bfloat16 and self.target.has("avx512bf16") and channels % (2 * self._lanes) == 0
        sequence_rows = rows if reach else tokens  # with one tap, a tile may have rows of several sequences
        row_bytes = channels * (x.itemsize if in_pairs else LANE_BYTES)
        block_sequences, block_tiles = self._block_size(tokens // sequence_rows, sequence_rows, reach, row_bytes)
        block_rows = block_tiles * self.target.tile_rows
        scratch = empty(self.launcher.threads, block_sequences, reach + block_rows, channels)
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
            block_sequences=block_sequences,
            block_rows=block_rows,
            prefetch_bytes=min(ceil(step_bytes / (block_sequences * block_tiles)), CACHE_LINE),
            scratch=scratch.data_ptr(),
        )
        self._launch(args, work=(tokens + WORK_PER_WEIGHT) * matrix.inputs * outputs)
        return out.view(sequences, rows, outputs)[..., : matrix.outputs]

    def _padded(self, rows: Tensor) -> Tensor:
        padding = -rows.shape[1] % self._lanes
        return F.pad(rows, (0, padding)) if padding else rows

    def _block_size(self, sequences: int, rows: int, reach: int, row_bytes: int) -> tuple[int, int]:
        """Returns how many sequences a block has, and how many tiles of each."""
        tile_rows = self.target.tile_rows
        tiles = ceil(rows / tile_rows)
        most_tiles = max(BLOCK_BYTES // (tile_rows * row_bytes), MIN_BLOCK_TILES)
        if tiles > most_tiles:
            return 1, ceil(tiles / ceil(tiles / most_tiles))
        return min(sequences, max(most_tiles // (tiles + reach // tile_rows), 1)), tiles
