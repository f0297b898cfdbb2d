"""Named tensors in the pages of a row, so that they move to the next stage as any pages do."""

import numpy as np
import safetensors.torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.kv.layout import TENSOR_LAYOUT, pages_for
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.scheduler.output import ScheduledRequest

_LENGTH = 8  # the bytes before the file that say how long it is


def packed(tensors: dict[str, Tensor]) -> bytes:
    file = safetensors.torch.save({name: x.to("cpu", copy=True).contiguous() for name, x in tensors.items()})
    return len(file).to_bytes(_LENGTH, "little") + file


def seq_for(content: bytes) -> SequenceSpec:
    return SequenceSpec((0,) * pages_for(len(content), TENSOR_LAYOUT.page_bytes))


class TensorPages:
    """Good for as long as its request has its pages."""

    def __init__(self, scheduled: ScheduledRequest, cache: KVCache) -> None:
        pool = cache.memory.view(-1, TENSOR_LAYOUT.page_bytes).numpy()
        self._pages = [pool[page] for page in scheduled.seqs[0].pages]

    def read(self) -> dict[str, Tensor]:
        end = _LENGTH + int.from_bytes(self._pages[0][:_LENGTH].tobytes(), "little")
        return safetensors.torch.load(b"".join(page.data for page in self._pages)[_LENGTH:end])

    def write(self, content: bytes) -> None:
        size, source = TENSOR_LAYOUT.page_bytes, np.frombuffer(content, np.uint8)
        for number, start in enumerate(range(0, len(source), size)):
            part = source[start : start + size]
            self._pages[number][: len(part)] = part
