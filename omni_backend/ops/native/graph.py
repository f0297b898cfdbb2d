"""Captures a function's kernel launches as a graph, which a CPU replays in one call."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from omni_backend.ops.native.launch import Launcher, Program, capture

MIN_BLOCK_BYTES = 256


class NativeGraphPool:
    """Captures graphs that share their memory, so one graph's output is good only until the next replay of any."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._blocks: dict[int, list[Tensor]] = defaultdict(list)  # by their size in bytes, a power of two

    def capture(self, function: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor] | None]:
        """Runs `function`, which must read only static buffers. Returns its output, and a function that replays it.

        There is no replay if `function` has computed anything outside the native kernels.
        """
        recording = _Recording(self._blocks)
        capture.recorder = recording
        try:
            with recording:
                output = function()
        finally:
            capture.recorder = None
        if not recording.is_complete:
            return output, None
        program = Program(self._launcher.library, recording.instructions, self._launcher.threads, recording.work)

        def replay() -> Tensor:
            program.run()
            return output

        return output, replay


class _Recording(TorchDispatchMode):
    """Collects the launches of one capture, gives them memory, and notices any computation by torch."""

    def __init__(self, blocks: dict[int, list[Tensor]]) -> None:
        super().__init__()
        self.instructions: list[bytes] = []
        self.work = 0
        self.is_complete = True
        self._blocks = blocks
        self._free = defaultdict(list, {size: list(each) for size, each in blocks.items()})
        self._is_allocating = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._is_allocating and not _is_view(func, args, result):
            self.is_complete = False
        return result

    def record(self, instruction: bytes, work: int) -> None:
        self.instructions.append(instruction)
        self.work += work

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a tensor in the block that was freed last, which is the likeliest to be in the CPU's cache."""
        size = math.prod(shape) * dtype.itemsize
        block_size = max(1 << (size - 1).bit_length(), MIN_BLOCK_BYTES)
        free = self._free[block_size]
        self._is_allocating = True
        if not free:
            free.append(torch.empty(block_size, dtype=torch.uint8))
            self._blocks[block_size].append(free[-1])
        block = free.pop()
        # The tensor and all its views keep this array alive, so the block is free again once the array is gone.
        lease = block.numpy()
        weakref.finalize(lease, free.append, block).atexit = False
        tensor = torch.from_numpy(lease)[:size].view(dtype).view(shape)
        self._is_allocating = False
        return tensor


def _is_view(func: Any, args: Any, result: Any) -> bool:
    """Tells whether an op has only made views. Some view ops, such as `reshape`, copy where they have to."""
    if not func.is_view:
        return False
    outputs = result if isinstance(result, list | tuple) else [result]
    memory = args[0].untyped_storage().data_ptr()
    return all(output.untyped_storage().data_ptr() == memory for output in outputs)
