"""Shares a few threads fairly among groups of tasks."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

JOIN_SECONDS = 30


class _Task(NamedTuple):
    owner: str
    action: Callable[[], None]


class WorkQueue:
    """Runs tasks on a few threads, taking the groups in turn.

    A group's tasks run one at a time, in order, so a group occupies at most one thread however many tasks it has.
    Unlike in a ThreadPoolExecutor, an exception is not caught, and ends its thread.
    """

    def __init__(self, name: str, threads: int) -> None:
        self._waiting: dict[Hashable, deque[_Task]] = {}  # the groups are in the order of their turns
        self._started_at: dict[Hashable, float] = {}  # for each group that has a task running
        self._changed = threading.Condition()
        self._closed = False
        self._threads = [threading.Thread(target=self._run, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    @property
    def longest(self) -> float:
        """Returns for how many seconds the oldest running task has run, or has reported no progress."""
        with self._changed:
            return max((time.monotonic() - started for started in self._started_at.values()), default=0.0)

    def submit(self, group: Hashable, owner: str, action: Callable[[], None]) -> None:
        with self._changed:
            self._waiting.setdefault(group, deque()).append(_Task(owner, action))
            self._changed.notify()

    def note_progress(self, group: Hashable) -> None:
        """Records that the group's running task is only slow, and not stuck."""
        with self._changed:
            self._started_at[group] = time.monotonic()

    def drop(self, owner: str) -> None:
        """Removes an owner's tasks that have not started."""
        with self._changed:
            for group, tasks in list(self._waiting.items()):
                kept = deque(task for task in tasks if task.owner != owner)
                if kept:
                    self._waiting[group] = kept
                else:
                    del self._waiting[group]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join(JOIN_SECONDS)

    def _run(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Waits for a task and runs it. Returns False once the queue is closed."""
        with self._changed:
            while True:
                if self._closed:
                    return False
                idle_groups = [group for group in self._waiting if group not in self._started_at]
                if idle_groups:
                    break
                self._changed.wait()
            group = idle_groups[0]
            task = self._waiting[group].popleft()
            if not self._waiting[group]:
                del self._waiting[group]
            self._started_at[group] = time.monotonic()
        task.action()
        with self._changed:
            del self._started_at[group]
            if group in self._waiting:
                self._waiting[group] = self._waiting.pop(group)  # its next turn comes after all other groups'
                self._changed.notify()
        return True
