"""Lets all `n` outputs of a request share its decoded images, and stops the decoding when the request ends."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

# Requests take turns here, an image at a time. One of the largest needs half a gigabyte until it is scaled down.
_decoders = ThreadPoolExecutor(2, "omni-image")
_reader: ContextVar[tuple[dict[Hashable, Any], Callable[[], None]]] = ContextVar("reader")


class SharedInputs:
    def __init__(self) -> None:
        self._found: dict[Hashable, Any] = {}
        self._readers = 0

    @contextmanager
    def reading(self, go_on: Callable[[], None], readers: int) -> Iterator[None]:
        """For one of `readers` at a time. `go_on` raises once this one has ended."""
        token = _reader.set((self._found, go_on))
        try:
            yield
        finally:
            _reader.reset(token)
            self._readers += 1
            if self._readers >= readers:
                self._found.clear()


def check_wanted() -> None:
    """Inside a long `read`: raises once its request has ended."""
    _reader.get(({}, lambda: None))[1]()


def read_once(key: Hashable, read: Callable[[], T]) -> T:
    """What `read` gives must be left unchanged, and must follow from the request and `key` alone."""
    found, go_on = _reader.get(({}, lambda: None))

    def in_turn() -> T:
        go_on()
        return read()

    if key not in found:
        found[key] = _decoders.submit(copy_context().run, in_turn).result()
    return found[key]
