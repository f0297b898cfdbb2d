"""Implements the CPU counterpart of CUDA graphs: captures a function once, and replays it without its Python code.

Consecutive kernel launches are merged into one `Program`, which is replayed with a single call. A few torch ops that
copy or add tensors are recorded too, and are replayed between the programs.

Any other torch op that is not a view makes the capture fail. Kernels do not run during a capture, so such an op could
read results that have not been computed.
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
# These ops write into an existing tensor, so a replay can call them again with the same arguments.
REPLAYED_OPS = {aten.add.out, aten.add_.Tensor, aten.copy_.default, aten.index_copy_.default}

Node = Callable[[], object]  # a program, or a torch op with its arguments


class _NotCapturable(Exception):
    pass


class NativeGraph:
    """Replays a captured function when it is called.

    The graphs of a pool share their memory, so the output is valid only until any of them is next replayed.
    """

    def __init__(self, nodes: Sequence[Node], output: Tensor, blocks: list[Tensor]) -> None:
        self._nodes = nodes
        self._output = output
        self._blocks = blocks  # keeps the pool's memory alive, because the programs hold only raw addresses

    def __call__(self) -> Tensor:
        for node in self._nodes:
            node()
        return self._output

    def is_resizable(self) -> bool:
        """Tells whether `replay_first` can run this graph with fewer tokens than it was captured with.

        That requires a graph without torch ops, in which every kernel's token count equals the output's row count.
        """
        tokens = len(self._output)
        return all(isinstance(node, Program) and node.token_counts() == {tokens} for node in self._nodes)

    def replay_first(self, tokens: int) -> Tensor:
        """Replays a resizable graph on only the first `tokens` rows of its buffers."""
        assert 0 < tokens <= len(self._output)
        for program in self._nodes:
            assert isinstance(program, Program)
            program.run_first(tokens)
        return self._output[:tokens]


class NativeGraphPool:
    """Captures graphs that share one pool of memory blocks for their intermediate tensors and outputs.

    A block holds one tensor at a time. It uses no physical memory until a replay touches it.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._blocks: list[Tensor] = []  # uint8 tensors whose sizes are powers of two

    def capture(self, function: Callable[[], Tensor]) -> NativeGraph | None:
        """Captures `function` as a graph, or returns None if it uses a torch op that cannot be replayed.

        As with a CUDA graph, the function's inputs must be static buffers, because a replay reads the same addresses.
        """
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
    """Records one capture's kernel launches and torch ops without running them, and allocates their outputs."""

    def __init__(self, launcher: Launcher, blocks: list[Tensor]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._launcher = launcher
        self._instructions: list[Instruction] = []  # the launches since the last recorded torch op
        self._blocks = blocks
        self._free_blocks: dict[int, list[Tensor]] = defaultdict(list)  # by size
        for block in blocks:
            self._free_blocks[len(block)].append(block)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # With the default of True, torch imports Dynamo to exclude this mode from tracing. That import takes seconds.
        return False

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
        # torch marks `lift_fresh` as a view, but it comes from `torch.tensor(...)` and similar calls. The new tensor
        # would be freed after the capture, while the graph still had its address.
        if not func.is_view or func is aten.lift_fresh.default:
            raise _NotCapturable
        result = func(*args, **kwargs)
        if not _shares_memory(result, args[0]):  # some view ops, such as `reshape`, may return a copy
            raise _NotCapturable
        return result

    def record(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)

    def end_program(self) -> None:
        """Merges the pending kernel launches into one program, and appends it to the graph."""
        if self._instructions:
            self.nodes.append(Program(self._launcher, self._instructions))
            self._instructions = []

    def _record_op(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.end_program()
        args = [self._untracked_view(value) for value in args]
        kwargs = {name: self._untracked_view(value) for name, value in kwargs.items()}
        self.nodes.append(partial(func, *args, **kwargs))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocates a tensor in a block of the pool. The block is free again when the tensor and its views are deleted.

        The most recently freed block is reused first, because it is the most likely to be in the CPU's cache.
        """
        size = math.prod(shape) * dtype.itemsize
        next_power_of_two = 1 << (size - 1).bit_length()
        block_size = max(next_power_of_two, MIN_BLOCK_BYTES)
        free = self._free_blocks[block_size]
        with torch._C._DisableTorchDispatch():
            if not free:
                free.append(huge_pages(block_size))
                self._blocks.append(free[-1])
            block = free.pop()
            # The tensor and all its views hold a reference to this NumPy array.
            # So the array's finalizer runs when the last of them is deleted, and returns the block to the free list.
            tracked_array = block.numpy()
            finalizer = weakref.finalize(tracked_array, free.append, block)
            finalizer.atexit = False
            return torch.from_numpy(tracked_array[:size]).view(dtype).view(shape)

    def _untracked_view(self, value: Any) -> Any:
        """Returns a view of a pool tensor's memory that does not keep its block allocated. Other values pass through.

        The graph stores the arguments of each torch op. If it stored the tensors from `empty`, their blocks would never
        become free for later ops.
        """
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
