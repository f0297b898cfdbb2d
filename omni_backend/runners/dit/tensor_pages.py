"""Stores named tensors in a sequence's pages, so that they move to the next stage as KV pages do.

The pages hold the length of a safetensors file, and then the file.
"""

import numpy as np
import safetensors.torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.kv.layout import TENSOR_LAYOUT, pages_for
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.scheduler.output import ScheduledRequest

LENGTH_BYTES = 8


def serialize(tensors: dict[str, Tensor]) -> bytes:
    # They are copied, since safetensors refuses tensors that share memory.
    on_host = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    file = safetensors.torch.save(on_host)
    return len(file).to_bytes(LENGTH_BYTES, "little") + file


def seq_for(content: bytes) -> SequenceSpec:
    """Returns a sequence that is long enough for `content`. In a pool of tensors, each token has one page."""
    return SequenceSpec((0,) * pages_for(len(content), TENSOR_LAYOUT.page_bytes))


class TensorPages:
    """Reads and writes a request's pages. It is valid only while the request has them."""

    def __init__(self, scheduled: ScheduledRequest, cache: KVCache) -> None:
        pool = cache.memory.view(-1, TENSOR_LAYOUT.page_bytes).numpy()
        self._pages = [pool[page] for page in scheduled.seqs[0].pages]

    def read(self) -> dict[str, Tensor]:
        content = b"".join(page.data for page in self._pages)
        length = int.from_bytes(content[:LENGTH_BYTES], "little")
        return safetensors.torch.load(content[LENGTH_BYTES : LENGTH_BYTES + length])

    def write(self, content: bytes) -> None:
        page_bytes = TENSOR_LAYOUT.page_bytes
        source = np.frombuffer(content, np.uint8)
        for number, start in enumerate(range(0, len(source), page_bytes)):
            part = source[start : start + page_bytes]
            self._pages[number][: len(part)] = part
