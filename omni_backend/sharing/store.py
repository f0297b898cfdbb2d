"""Gives the layers their weights from the server's one copy. The first worker that needs a weight makes it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from omni_backend.errors import StartError
from omni_backend.host.rundir import RunDir
from omni_backend.sharing.connect import ANSWER_SECONDS, connect
from omni_backend.sharing.memory import SharedMemory
from omni_backend.sharing.origin import Origin, derive, is_deferred, origin_of, values_of, with_origin
from omni_backend.sharing.protocol import Claim, Entry, Hello, Loaded, Put, Release
from omni_backend.sharing.segment import return_freed_memory

log = logging.getLogger(__name__)

T = TypeVar("T")

CLAIM_SECONDS = 1800.0  # another worker may be reading a whole text encoder from a slow disk
MAX_RECONNECTS = 3  # for one entry
RECONNECT_SECONDS = 1.0

_active: ContextVar["WeightStore | None"] = ContextVar("weight_store", default=None)


def shared(origin: Origin, device: torch.device, make: Callable[[], T]) -> T:
    """Returns what `make` returns, with its tensors in the server's shared memory on `device`. They are read-only.

    `origin` must cover all that the value depends on. `make` is called only if no worker has made the value yet.
    Outside `WeightStore.loading`, the value is simply made.
    """
    store = _store_for(origin, device)
    return store.get(origin, make) if store and origin else make()


def _store_for(origin: Origin, device: torch.device) -> "WeightStore | None":
    store = _active.get()
    return store if store and origin and device == store.device else None


def shared_fact(origin: Origin, make: Callable[[], T]) -> T:
    """Is like `shared`, for a value without tensors that would otherwise have to be read from the checkpoint."""
    store = _active.get()
    return shared(origin, store.device, make) if store else make()


def is_sharing() -> bool:
    return _active.get() is not None


def place(
    tensor: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Copies a saved tensor to the device, also to a CPU. A view would keep the whole checkpoint memory-mapped."""
    origin = derive(origin_of(tensor), dtype, memory_format)

    def copy() -> Tensor:
        source = values_of(tensor)
        # A deferred tensor is this process's own once it is read, and one for shared memory is copied on its way there.
        must_copy = not is_deferred(tensor) and _store_for(origin, device) is None
        copied = source.detach().to(device, dtype, copy=must_copy, memory_format=memory_format)
        return copied.contiguous(memory_format=memory_format)

    return with_origin(shared(origin, device, copy), origin)


@contextmanager
def exclusively(origin: Origin) -> Iterator[None]:
    """Keeps the other workers out of a context with the same origin, so that only one reads a large file."""
    store = _active.get()
    if store is None or origin is None:
        yield
        return
    with store.claimed(origin):
        yield


class WeightStore:
    """Connects one worker process to its server's weight holder."""

    def __init__(self, run: RunDir, hello: Hello, device: torch.device, planned_bytes: int = 0) -> None:
        self.device = device
        self._planned_bytes = planned_bytes
        self._run = run
        self._hello = hello
        self._memory = SharedMemory(device)
        self._entries: dict[str, Entry] = {}  # those that this process uses
        self._made: set[str] = set()  # the keys of those that it has not found, and so has made
        self._channel = connect(run, hello)

    @property
    def budget_bytes(self) -> int:
        """Returns what the shared weights take of this rank's memory budget. torch's allocator does not count them.

        It is never less than the plan has foreseen, since the plan has given those bytes to other ranks as well.
        """
        return max(self._memory.bytes_of(self._entries), self._planned_bytes)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Makes `shared` use this store."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def finish_loading(self) -> None:
        """Lets go of the entries that the model has not kept. If the holder dies, a new one gets the others.

        The caller runs the garbage collector first.
        """
        self._entries = {
            key: entry for key, entry in self._entries.items() if not entry.segment or self._memory.is_in_use(key)
        }
        self._memory.keep_only([entry.segment for entry in self._entries.values()])
        return_freed_memory()
        self._retrying(self._announce_loaded)
        sizes = {key: self._memory.size_of(key) for key in self._entries}
        read = sum(size for key, size in sizes.items() if key in self._made)
        log.info("has %.1f MB of shared weights, and has read %.1f MB of them", sum(sizes.values()) / 1e6, read / 1e6)
        threading.Thread(target=self._watch_holder, name="omni-weight-holder", daemon=True).start()

    def get(self, origin: str, make: Callable[[], T]) -> T:
        key = self._key(origin)
        write = cache(lambda: self._memory.write(make()))  # a second attempt must not read the checkpoint again
        return self._retrying(partial(self._get, key, write))

    @contextmanager
    def claimed(self, origin: str) -> Iterator[None]:
        key = self._key(f"turn {origin}")
        self._retrying(partial(self._claim, key))
        try:
            yield
        finally:
            self._release(key)

    def _key(self, origin: str) -> str:
        return f"{self._hello.code} {self.device} {origin}"

    def _claim(self, key: str) -> tuple[Entry | None, int | None]:
        self._channel.send(Claim(key))
        return self._channel.receive(CLAIM_SECONDS)

    def _release(self, key: str) -> None:
        with suppress(ConnectionError):  # a dead holder has no claims
            self._channel.send(Release(key))

    def _get(self, key: str, write: Callable[[], Entry]) -> Any:
        entry, descriptor = self._claim(key)
        if entry is None:
            try:
                entry = write()
            except BaseException:
                self._release(key)
                raise
            self._made.add(key)
            self._put(key, entry)
        self._entries[key] = entry
        return self._memory.read(key, entry, descriptor)

    def _put(self, key: str, entry: Entry) -> None:
        descriptor = self._memory.segments[entry.segment].descriptor if entry.segment else None
        self._channel.send(Put(key, entry), descriptor)

    def _announce_loaded(self) -> None:
        self._channel.send(Loaded(frozenset(self._entries)))
        self._channel.receive(ANSWER_SECONDS)

    def _retrying(self, exchange: Callable[[], T]) -> T:
        """Runs an exchange with the holder, and again with a new holder if that one dies meanwhile."""
        for attempt in range(1 + MAX_RECONNECTS):
            try:
                if attempt:
                    self._reconnect()
                return exchange()
            except ConnectionError:
                continue
            except TimeoutError:
                raise StartError("share_weights: the weight holder, or a worker that loads, did not answer") from None
        raise StartError("share_weights: the weight holder keeps dying")

    def _reconnect(self) -> None:
        log.warning("the weight holder has died; giving this worker's weights to a new one")
        self._channel.close()
        self._channel = connect(self._run, self._hello)
        for key, entry in self._entries.items():
            self._put(key, entry)

    def _watch_holder(self) -> None:
        while True:
            with suppress(OSError):
                self._channel.receive()  # the holder sends nothing more, so this ends only with the connection
            if not (self._run.alive and self._run.path.exists()):  # the server or its last model has gone
                return
            try:
                self._reconnect()
                self._announce_loaded()
            except (OSError, StartError) as error:  # the weights stay mapped, so the stage goes on serving
                log.warning("no new weight holder has taken this worker's weights: %r", error)
                self._channel.close()
                time.sleep(RECONNECT_SECONDS)
