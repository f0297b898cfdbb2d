"""Replays a codec's passes from CUDA graphs, which are all captured before the stage is ready."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.metadata import Ints
from omni_backend.ops.graph import GraphPool
from omni_backend.runners.codec.model import CodecModel
from omni_backend.runners.static_arrays import StaticArrays

LENGTHS = (1, 2, 4, 8, 16, 25)  # in frames. A talker's chunks have these lengths by default, except for the last.
BATCH_SIZES = (1, 2, 4, 8, 12, 16)


class CodecGraphs:
    """Holds a graph for each length and batch size. A batch is padded to the next size, with unused slots."""

    def __init__(self, model: CodecModel, requests: int, max_frames: int) -> None:
        """A pass has at most so many requests, and so many frames in all."""
        device = model.placement.device
        sizes = BATCH_SIZES[: bisect_left(BATCH_SIZES, requests) + 1]
        self._sizes = {length: [size for size in sizes if size * length <= max_frames] for length in LENGTHS}
        self._states = torch.zeros(sizes[-1], model.layout.size, dtype=model.placement.dtype, device=device)
        most_codes = np.zeros((max_frames, model.config.num_quantizers), np.int64)
        self._inputs = StaticArrays([most_codes, np.zeros(sizes[-1], np.int64)], device)
        all_codes, starts = self._inputs.tensors
        self._replays: dict[tuple[int, int], Callable[[], Tensor]] = {}
        pool = GraphPool(model.placement)
        shapes = [(size, length) for length in LENGTHS for size in self._sizes[length]]
        for size, length in sorted(shapes, key=np.prod, reverse=True):  # the others fit in the largest one's memory
            codes = all_codes[: size * length].unflatten(0, (size, length))
            self._replays[size, length] = pool.capture(partial(model, codes, self._states[:size], starts[:size]))

    def length_for(self, frames: int, may_pad: bool) -> int:
        """Returns the length of the next pass over a chunk with so many frames left."""
        if may_pad:
            return next((length for length in LENGTHS if length >= frames), LENGTHS[-1])
        return max(length for length in LENGTHS if length <= frames)

    def max_batch(self, length: int) -> int:
        return self._sizes[length][-1]

    def replay(self, codes: Ints, states: Sequence[Tensor], starts: Ints) -> tuple[Tensor, Tensor]:
        """Returns the samples and the next states. Both are valid only until the next replay."""
        count, length, _ = codes.shape
        size = next(size for size in self._sizes[length] if size >= count)
        self._inputs.fill([codes, starts])
        torch.stack(list(states), out=self._states[:count])
        return self._replays[size, length]()[:count], self._states[:count]
