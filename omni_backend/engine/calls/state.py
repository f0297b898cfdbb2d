"""Defines the requests, calls and workers that a `CallCore` keeps track of."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from omni_backend.messages import Add, Stats

MIN_PATIENCE_SECONDS = 1.0
PATIENCE_FACTOR = 3
USUAL_QUANTILE = 0.9
REMEMBERED_CALLS = 32


@dataclass(eq=False)
class Entry:
    """Holds one request. It is queued, or in a call, or both if it shares a call or a worker that seems to hang."""

    add: Add
    caller: str
    accepted_at: float
    stats: Stats = field(default_factory=Stats)
    call: "Call | None" = None  # the call whose outcome counts for it
    place: tuple[bool, int, int] | None = None  # its sort key, while it is queued
    turn: int = 0  # orders the requests of one priority
    alone: bool = False  # whether it must have a call and a worker to itself, to show whether it causes a fault
    preempted: bool = False  # whether its call was stopped to let others run. That happens once at most.
    deaths: int = 0  # of workers that had only this request


@dataclass(eq=False)
class Call:
    id: int
    worker: "Worker"
    entries: list[Entry]  # as the worker got them
    started_at: float
    progress_at: float  # its start, or its latest piece
    abandoned_at: float | None = None  # since when no request wants it

    @property
    def wanted_by(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.call is self]


@dataclass(eq=False)
class Worker:
    number: int
    started_at: float
    ready: bool = False
    calls: dict[int, Call] = field(default_factory=dict)
    active_at: float = 0.0  # when it last sent anything, or got a call while it had none

    @property
    def entries(self) -> list[Entry]:
        return [entry for call in self.calls.values() for entry in call.wanted_by]

    @property
    def is_shared(self) -> bool:
        """Tells whether several requests' work is in the worker, so that a fault cannot be put down to one."""
        return sum(len(call.entries) for call in self.calls.values()) > 1


class Queue:
    """Orders the waiting requests by priority, and then by arrival. Those that were preempted come last."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._turns = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    @property
    def first(self) -> Entry:
        return self._entries[0]

    def add_last(self, entry: Entry) -> None:
        entry.turn = next(self._turns)
        self.put_back(entry)

    def put_back(self, entry: Entry) -> None:
        """Queues a request at the turn that it had before."""
        self.discard(entry)
        entry.place = (entry.preempted, entry.add.query.params.priority, entry.turn)
        insort(self._entries, entry, key=_place_of)

    def discard(self, entry: Entry) -> None:
        if entry.place is not None:
            del self._entries[bisect_left(self._entries, entry.place, key=_place_of)]
            entry.place = None


def _place_of(entry: Entry) -> tuple[bool, int, int]:
    assert entry.place is not None
    return entry.place


class Patience:
    """Learns after how many seconds a call is overdue, which means that it may hang."""

    def __init__(self, load_seconds: float) -> None:
        self.load_seconds = load_seconds  # Waiting for less than this is cheaper than starting another worker.
        self._durations: deque[float] = deque(maxlen=REMEMBERED_CALLS)

    def observe(self, seconds: float) -> None:
        self._durations.append(seconds)

    @property
    def seconds(self) -> float:
        durations = sorted(self._durations) or [0.0]
        usual = durations[int(USUAL_QUANTILE * (len(durations) - 1))]
        return max(MIN_PATIENCE_SECONDS, self.load_seconds, PATIENCE_FACTOR * usual)
