"""Puts the many small inputs of a CUDA graph on the device in one copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.ops.device import upload_into

ALIGNMENT = 16  # in bytes. Triton compiles a kernel again for an argument that is not aligned like this.


class StaticArrays:
    """Holds tensors that are views of one static buffer. They start as zeros."""

    def __init__(self, largest: Sequence[NDArray[Any]], device: torch.device) -> None:
        """`largest` has an array with the dtype and the shape of each tensor."""
        self._ranges = []
        size = 0
        for array in largest:
            self._ranges.append(range(size, size + array.nbytes))
            size += array.nbytes + -array.nbytes % ALIGNMENT
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        self.tensors: list[Tensor] = []
        for array, part in zip(largest, self._ranges, strict=True):
            dtype = torch.from_numpy(array).dtype
            self.tensors.append(self._buffer[part.start : part.stop].view(dtype).view(array.shape))

    def has_room_for(self, arrays: Sequence[NDArray[Any]]) -> bool:
        return all(array.nbytes <= len(part) for array, part in zip(arrays, self._ranges, strict=True))

    def fill(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Copies each array to the first rows of its tensor, and zeros to the other rows."""
        packed = np.zeros(len(self._buffer), np.uint8)
        for array, part in zip(arrays, self._ranges, strict=True):
            packed[part.start : part.start + array.nbytes] = array.reshape(-1).view(np.uint8)
        upload_into(self._buffer, packed)
