"""Lets all `n` outputs of a request share its decoded images, and stops the decoding when the request ends."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

# Requests share these threads, one image at a time. The largest image needs half a gigabyte until it is scaled down.
_decoders = ThreadPoolExecutor(2, "omni-image")
_reader: ContextVar[tuple[dict[Hashable, Any], Callable[[], None]]] = ContextVar("reader")


class SharedInputs:
    def __init__(self) -> None:
        self._found: dict[Hashable, Any] = {}
        self._readers = 0

    @contextmanager
    def reading(self, go_on: Callable[[], None], readers: int) -> Iterator[None]:
        """Lets one of the request's `readers` use the shared inputs. `go_on` raises once its request has ended."""
        token = _reader.set((self._found, go_on))
        try:
            yield
        finally:
            _reader.reset(token)
            self._readers += 1
            if self._readers >= readers:
                self._found.clear()


def check_wanted() -> None:
    """Raises if the current request has ended. A long `read` calls this now and then."""
    _, go_on = _reader.get(({}, lambda: None))
    go_on()


def read_once(key: Hashable, read: Callable[[], T], pooled: bool = True) -> T:
    """Calls `read` once per request and key. Its result must depend on nothing else, and must not be modified.

    A `read` that takes many seconds must not be `pooled`, or other requests' images would wait for it.
    """
    found, go_on = _reader.get(({}, lambda: None))

    def in_turn() -> T:
        go_on()
        return read()

    if key not in found:
        found[key] = _decoders.submit(copy_context().run, in_turn).result() if pooled else in_turn()
    return found[key]
