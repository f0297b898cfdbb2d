"""Keeps blocks' weights in host memory, and copies each block to the GPU while the one before it runs."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from omni_backend.ops.device import CopyStream

ALIGNMENT = 256  # in bytes, of each tensor within a block's memory


class BlockOffloader:
    """The GPU has two buffers. Even blocks always run from the first, and odd blocks from the second."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = CopyStream(device)
        self._blocks: dict[int, nn.Module] = {}
        self._on_host: dict[int, Tensor] = {}
        self._buffers: Tensor | None = None
        self._held: list[int | None] = [None, None]  # the block that each buffer has, or is receiving
        self._following: dict[int, int] = {}  # the block that ran after each block the last time
        self._previous: int | None = None

    def add(self, index: int, block: nn.Module) -> None:
        """Moves a block that has just been built from the GPU to the host."""
        size = sum(_aligned(tensor.nbytes) for _, _, tensor in _tensors(block))
        memory = self._stream.host_memory(size)
        for module, name, tensor, view in _views(block, memory):
            setattr(module, name, view.copy_(tensor))
        self._blocks[index] = block
        self._on_host[index] = memory

    def allocate(self) -> None:
        """Makes the GPU's buffers, once all blocks are known, and points each block's tensors into its buffer."""
        largest = max(len(memory) for memory in self._on_host.values())
        self._buffers = torch.empty(2, largest, dtype=torch.uint8, device=self._device)
        for index, block in self._blocks.items():
            for module, name, _, view in _views(block, self._buffers[index % 2]):
                setattr(module, name, view)

    def prepare(self, index: int) -> None:
        """Makes what is launched from now on find this block's weights, and starts to copy the next block's."""
        if self._previous is not None:
            self._following[self._previous] = index
        self._previous = index
        self._fetch(index)
        self._stream.join()
        expected = self._following.get(index, index + 1)
        if expected in self._blocks and expected % 2 != index % 2:
            self._fetch(expected)

    def _fetch(self, index: int) -> None:
        assert self._buffers is not None
        if self._held[index % 2] != index:
            source = self._on_host[index]
            self._stream.copy(self._buffers[index % 2, : len(source)], source)
            self._held[index % 2] = index


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _tensors(block: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    return [
        (module, name, tensor) for module in block.modules() for name, tensor in module.named_buffers(recurse=False)
    ]


def _views(block: nn.Module, memory: Tensor) -> Iterator[tuple[nn.Module, str, Tensor, Tensor]]:
    """Yields each of a block's tensors with its owner, its name, and a view of the same shape into `memory`."""
    start = 0
    for module, name, tensor in _tensors(block):
        view = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        yield module, name, tensor, view
        start += _aligned(tensor.nbytes)
