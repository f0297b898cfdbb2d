"""Runs disk operations for requests in order, on threads of their own, so that a slow disk stalls no other request."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from omni_backend.errors import Reason, RequestError, as_request_error, unavailable

T = TypeVar("T")
DEADLINE_SECONDS = 30.0  # from when an operation is submitted


class DiskQueue:
    """Has two threads. One runs the operations, and the other waits for each, so it can give up on one that hangs."""

    def __init__(self, disk: str, max_waiting: int) -> None:
        """`disk` is what errors call the place that is read and written."""
        self._disk = disk
        self._max_waiting = max_waiting
        self._room = threading.Semaphore(max_waiting)
        self._operator = ThreadPoolExecutor(max_workers=1, thread_name_prefix="omni-disk")
        self._waiter = ThreadPoolExecutor(max_workers=1, thread_name_prefix="omni-disk-wait")

    def submit(
        self, operation: Callable[[], T], then: Callable[[T], None], fail: Callable[[RequestError], None]
    ) -> None:
        """Calls `then` with the operation's result, or `fail` if either raises. Raises RequestError if it is full."""
        deadline = time.monotonic() + DEADLINE_SECONDS

        def run() -> None:
            try:
                then(self._result_of(operation, deadline))
            except Exception as error:
                fail(as_request_error(error))
            finally:
                self._room.release()

        if not self._room.acquire(blocking=False):
            cause = f"the queue is full: {self._max_waiting} requests wait for {self._disk}"
            raise unavailable(cause, Reason.QUEUE_FULL)
        try:
            self._waiter.submit(run)
        except RuntimeError:  # The thread pool has been shut down.
            raise unavailable("the server is shutting down") from None

    def close(self) -> None:
        """Waits until each submitted operation has its answer."""
        self._waiter.shutdown()
        self._operator.shutdown(wait=False, cancel_futures=True)

    def _result_of(self, operation: Callable[[], T], deadline: float) -> T:
        seconds_left = deadline - time.monotonic()
        if seconds_left > 0:
            future = self._operator.submit(operation)
            try:
                return future.result(seconds_left)
            except TimeoutError:
                future.cancel()
        raise unavailable(f"{self._disk} has not answered within {DEADLINE_SECONDS:g} s")
