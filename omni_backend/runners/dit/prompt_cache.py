"""Keeps the most recently used encoded prompts in host memory."""

from collections import OrderedDict

from omni_backend.runners.dit.state import Inputs

CACHE_BYTES = 256 << 20


class PromptCache:
    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, Inputs] = OrderedDict()  # the least recently used first
        self._bytes = 0

    def get(self, key: bytes) -> Inputs | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def add(self, key: bytes, encoded: Inputs) -> None:
        """Adds a prompt that `get` has not found."""
        self._entries[key] = encoded
        self._bytes += _size(encoded)
        while self._bytes > CACHE_BYTES:
            _, oldest = self._entries.popitem(last=False)
            self._bytes -= _size(oldest)


def _size(encoded: Inputs) -> int:
    return sum(tensor.nbytes for tensor in encoded.values())
