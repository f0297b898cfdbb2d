"""Runs the calls of the blocking client's `map`."""

import queue
import threading
from collections.abc import Callable

from omni_client._map import Item, MapState
from omni_client._types import Result


class Senders:
    """Has a thread for each call in flight. They are daemons, so that a script's exit does not wait for requests."""

    def __init__(self, call: Callable[..., Result], state: MapState) -> None:
        self.outcomes: queue.SimpleQueue[tuple[Item, Result | BaseException]] = queue.SimpleQueue()
        self._call = call
        self._state = state
        self._items: queue.SimpleQueue[Item | None] = queue.SimpleQueue()
        self._thread_count = 0

    def start(self, item: Item) -> None:
        self._items.put(item)
        if self._thread_count < self._state.in_flight:
            self._thread_count += 1
            threading.Thread(target=self._work, name="omni-map", daemon=True).start()

    def close(self) -> None:
        for _ in range(self._thread_count):
            self._items.put(None)

    def _work(self) -> None:
        while self._send(self._items.get()):
            pass

    def _send(self, item: Item | None) -> bool:
        """Returns False at the end. It is a method of its own, so that an idle thread keeps no result in memory."""
        if item is None:
            return False
        try:
            self.outcomes.put((item, self._call(*item.args, **item.kwargs)))
        except BaseException as error:
            self.outcomes.put((item, error))
        return True
