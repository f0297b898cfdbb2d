"""Threads that take turns among groups of work. Unlike in a pool of futures, an exception ends its thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable


class WorkQueue:
    """A group's pieces run one at a time, in order. So it takes one thread at most, however many it has."""

    def __init__(self, name: str, threads: int) -> None:
        self._waiting: dict[Hashable, deque[tuple[str, Callable[[], None]]]] = {}  # in the order of their turns
        self._started_at: dict[Hashable, float] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [threading.Thread(target=self._run, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    @property
    def longest(self) -> float:
        """For how many seconds the oldest piece under way has run."""
        with self._changed:
            return max((time.monotonic() - started for started in self._started_at.values()), default=0.0)

    def submit(self, group: Hashable, owner: str, action: Callable[[], None]) -> None:
        with self._changed:
            self._waiting.setdefault(group, deque()).append((owner, action))
            self._changed.notify()

    def note_progress(self, group: Hashable) -> None:
        """The group's piece is long, and not stuck."""
        with self._changed:
            self._started_at[group] = time.monotonic()

    def drop(self, owner: str) -> None:
        """Its pieces that have not started."""
        with self._changed:
            kept = {group: deque(x for x in pieces if x[0] != owner) for group, pieces in self._waiting.items()}
            self._waiting = {group: pieces for group, pieces in kept.items() if pieces}

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(30)

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            while not (free := [group for group in self._waiting if group not in self._started_at]) or self._closed:
                if self._closed:
                    return False
                self._changed.wait()
            _, action = self._waiting[group := free[0]].popleft()
            if not self._waiting[group]:
                del self._waiting[group]
            self._started_at[group] = time.monotonic()
        action()
        with self._changed:
            del self._started_at[group]
            if group in self._waiting:  # to the end of the line
                self._waiting[group] = self._waiting.pop(group)
                self._changed.notify()
        return True
