"""Captures a function's kernel launches as a graph, which a CPU replays in one call.

Every kernel works on the first `tokens` rows of its arrays. So a graph is captured once, on buffers with room for many
tokens, and a replay only lowers that number in each instruction. Nothing is padded.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from omni_backend.ops.device import huge_pages
from omni_backend.ops.native.launch import Launcher, Program, capture

MIN_BLOCK_BYTES = 4096


class NotCapturable(Exception):
    """The function computes something in torch, or launches a kernel on other rows than the step's tokens."""


class NativeGraph:
    def __init__(self, program: Program, output: Tensor, capacity: int, work: int) -> None:
        self._program = program
        self._output = output
        self._capacity = capacity
        self._work = work  # at full capacity

    def replay(self, tokens: int) -> Tensor:
        """Runs on the first rows of the static buffers. The output is good until the pool's next replay."""
        assert 0 < tokens <= self._capacity
        self._program.set_tokens(tokens)
        self._program.run(work=self._work * tokens // self._capacity)
        return self._output[:tokens]


class NativeGraphPool:
    """Captures graphs that share their memory. A row costs no RAM until a step is large enough to reach it."""

    def __init__(self, launcher: Launcher, capacity: int) -> None:
        self._launcher = launcher
        self._capacity = capacity  # in tokens
        self._blocks: dict[int, list[Tensor]] = defaultdict(list)  # by their size in bytes, a power of two

    def capture(self, function: Callable[[], Tensor]) -> NativeGraph | None:
        """Records the launches of `function` without running them. Returns None if it does anything else.

        `function` must read only static buffers, which have a row for each token of the pool's capacity.
        """
        recording = _Recording(self._blocks, self._capacity)
        capture.recorder = recording
        try:
            with recording:
                output = function()
        except NotCapturable:
            return None
        finally:
            capture.recorder = None
        program = Program(self._launcher, recording.instructions)
        return NativeGraph(program, output, self._capacity, recording.work)


class _Recording(TorchDispatchMode):
    """Collects the launches of one capture, gives them memory, and stops at any computation by torch."""

    def __init__(self, blocks: dict[int, list[Tensor]], capacity: int) -> None:
        super().__init__()
        self.instructions: list[bytes] = []
        self.work = 0
        self._capacity = capacity
        self._blocks = blocks
        self._free = defaultdict(list, {size: list(each) for size, each in blocks.items()})
        self._is_allocating = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_allocating:
            return func(*args, **(kwargs or {}))
        if not func.is_view:
            raise NotCapturable
        result = func(*args, **(kwargs or {}))
        if not _shares_memory(result, args[0]):  # some view ops, such as `reshape`, copy where they have to
            raise NotCapturable
        return result

    def record(self, instruction: bytes, tokens: int, work: int) -> None:
        if tokens != self._capacity:
            raise NotCapturable
        self.instructions.append(instruction)
        self.work += work

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a tensor in the block that was freed last, which is the likeliest to be in the CPU's cache."""
        size = math.prod(shape) * dtype.itemsize
        block_size = max(1 << (size - 1).bit_length(), MIN_BLOCK_BYTES)
        free = self._free[block_size]
        self._is_allocating = True
        if not free:
            free.append(huge_pages(block_size))
            self._blocks[block_size].append(free[-1])
        block = free.pop()
        # The tensor and all its views keep this array alive, so the block is free again once the array is gone.
        lease = block.numpy()
        weakref.finalize(lease, free.append, block).atexit = False
        tensor = torch.from_numpy(lease)[:size].view(dtype).view(shape)
        self._is_allocating = False
        return tensor


def _shares_memory(result: Tensor | Sequence[Tensor], source: Tensor) -> bool:
    outputs = [result] if isinstance(result, Tensor) else result
    memory = source.untyped_storage().data_ptr()
    return all(output.untyped_storage().data_ptr() == memory for output in outputs)
