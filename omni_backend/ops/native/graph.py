"""Captures a function as a graph, which a CPU replays without running the function's Python code.

Consecutive kernel launches become one program, and so one call. The few torch ops that copy tensors are replayed
between the programs. A function that computes anything else in torch has no graph, since it may read the results.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from omni_backend.ops.device import huge_pages
from omni_backend.ops.native.launch import Instruction, Launcher, Program, capture

MIN_BLOCK_BYTES = 4096

aten = torch.ops.aten
# These write into a tensor that they are given, so a replay can call them again with the same arguments.
REPLAYED_OPS = {aten.add.out, aten.add_.Tensor, aten.copy_.default, aten.index_copy_.default}

Node = Callable[[], object]  # a program, or a torch op with its arguments


class _NotCapturable(Exception):
    pass


class NativeGraph:
    """Calling a graph replays it. Its output is valid only until the next replay of any graph of its pool."""

    def __init__(self, nodes: Sequence[Node], output: Tensor, blocks: list[Tensor]) -> None:
        self._nodes = nodes
        self._output = output
        self._blocks = blocks  # the kernels have only their addresses

    def __call__(self) -> Tensor:
        for node in self._nodes:
            node()
        return self._output

    def is_resizable(self) -> bool:
        """Tells whether the graph has only kernels, and each of them works on one row for each row of the output."""
        tokens = len(self._output)
        return all(isinstance(node, Program) and node.token_counts() == {tokens} for node in self._nodes)

    def replay_first(self, tokens: int) -> Tensor:
        """Replays a resizable graph on only the first rows of its buffers."""
        assert 0 < tokens <= len(self._output)
        for program in self._nodes:
            assert isinstance(program, Program)
            program.run_first(tokens)
        return self._output[:tokens]


class NativeGraphPool:
    """Captures graphs that share their memory. That memory costs no RAM until a replay touches it."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._blocks: list[Tensor] = []  # each has a power of two of bytes

    def capture(self, function: Callable[[], Tensor]) -> NativeGraph | None:
        """Records what `function` would compute, or returns None if it cannot. It must read only static buffers."""
        recording = _Recording(self._launcher, self._blocks)
        capture.recorder = recording
        try:
            with recording:
                output = function()
        except _NotCapturable:
            return None
        finally:
            capture.recorder = None
        recording.end_program()
        return NativeGraph(recording.nodes, output, self._blocks)


class _Recording(TorchDispatchMode):
    """Collects the launches and torch ops of one capture, without running them, and gives them memory."""

    def __init__(self, launcher: Launcher, blocks: list[Tensor]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._launcher = launcher
        self._instructions: list[Instruction] = []  # since the last torch op
        self._blocks = blocks
        self._free_blocks: dict[int, list[Tensor]] = defaultdict(list)  # by size
        for block in blocks:
            self._free_blocks[len(block)].append(block)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in REPLAYED_OPS:
            self._record_op(func, args, kwargs)
            return kwargs.get("out", args[0])
        if func is aten.new_empty.default:
            source, shape = args
            return self.empty(shape, kwargs.get("dtype") or source.dtype)
        if func is aten.index_select.default:
            source, axis, index = args
            shape = list(source.shape)
            shape[axis] = len(index)
            out = self.empty(shape, source.dtype)
            self._record_op(aten.index_select.out, args, {"out": out})
            return out
        # `lift_fresh` counts as a view, but it brings in a new tensor, which would be freed after the capture.
        if not func.is_view or func is aten.lift_fresh.default:
            raise _NotCapturable
        result = func(*args, **kwargs)
        if not _shares_memory(result, args[0]):  # some view ops, such as `reshape`, copy where they have to
            raise _NotCapturable
        return result

    def record(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)

    def end_program(self) -> None:
        if self._instructions:
            self.nodes.append(Program(self._launcher, self._instructions))
            self._instructions = []

    def _record_op(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.end_program()
        args = [self._without_lease(value) for value in args]
        kwargs = {name: self._without_lease(value) for name, value in kwargs.items()}
        self.nodes.append(partial(func, *args, **kwargs))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a tensor in the block that was freed last, which is the likeliest to be in the CPU's cache."""
        size = math.prod(shape) * dtype.itemsize
        block_size = max(1 << (size - 1).bit_length(), MIN_BLOCK_BYTES)
        free = self._free_blocks[block_size]
        with torch._C._DisableTorchDispatch():
            if not free:
                free.append(huge_pages(block_size))
                self._blocks.append(free[-1])
            block = free.pop()
            # The tensor and all its views keep this array alive, so the block is free again once the array is gone.
            lease = block.numpy()
            weakref.finalize(lease, free.append, block).atexit = False
            return torch.from_numpy(lease[:size]).view(dtype).view(shape)

    def _without_lease(self, value: Any) -> Any:
        """Returns the same view of a block, but one that the graph can keep while later ops use the block again."""
        if not isinstance(value, Tensor):
            return value
        memory = value.untyped_storage().data_ptr()
        for block in self._blocks:
            if block.data_ptr() == memory:
                return block.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())
        return value


def _shares_memory(result: Tensor | Sequence[Tensor], source: Tensor) -> bool:
    outputs = [result] if isinstance(result, Tensor) else result
    memory = source.untyped_storage().data_ptr()
    return all(output.untyped_storage().data_ptr() == memory for output in outputs)
