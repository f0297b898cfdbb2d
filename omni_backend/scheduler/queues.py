"""Keeps a stage's requests in sorted queues, one for each state."""

from bisect import bisect_left, insort
from collections.abc import Callable
from operator import attrgetter
from typing import Generic, TypeVar

from omni_backend.scheduler.request import Request, State

LOOKAHEAD = 16  # admission skips at most this many requests that cannot run
MAX_SKIPS = 8  # once a request has been skipped this often, no later one may overtake it

R = TypeVar("R", bound=Request)
sort_key = attrgetter("key")


class RequestQueues(Generic[R]):
    """Holds a queue for each state. Each is sorted by `order`, with the request that should run first at its front."""

    def __init__(self, order: Callable[[Request], tuple[float, ...]]) -> None:
        self._order = order
        self.waiting: list[R] = []  # also the preempted requests
        self.loading: list[R] = []
        self.ready: list[R] = []
        self.running: list[R] = []
        self.waiting_for_chunk: list[R] = []
        self.blocked: list[R] = []
        self._by_state = {
            State.WAITING: self.waiting,
            State.PREEMPTED: self.waiting,
            State.LOADING: self.loading,
            State.READY: self.ready,
            State.RUNNING: self.running,
            State.WAITING_FOR_CHUNK: self.waiting_for_chunk,
            State.BLOCKED: self.blocked,
        }

    @property
    def num_admitted(self) -> int:
        """Counts the requests that run, or that have their pages and will run soon."""
        return len(self.running) + len(self.ready) + len(self.loading)

    def move(self, request: R, state: State) -> None:
        """Changes a request's state, and puts it into that state's queue."""
        old_queue = self._by_state.get(request.state)
        request.move(state)
        if old_queue is not None:
            del old_queue[bisect_left(old_queue, request.key, key=sort_key)]
        if state in self._by_state:
            request.key = (*self._order(request), request.id)
            insort(self._by_state[state], request, key=sort_key)


def take_in_order(queue: list[R], take: Callable[[R], bool]) -> None:
    """Offers a queue's requests to `take`, which moves a request out of the queue if it returns True.

    A request that `take` leaves does not block those behind it, until it has been passed over too often.
    """
    skipped = 0
    while skipped < min(len(queue), LOOKAHEAD):
        if take(queue[skipped]):
            for request in queue[:skipped]:
                request.passed_over += 1
        else:
            skipped += 1
        if any(request.passed_over >= MAX_SKIPS for request in queue[:skipped]):
            return
