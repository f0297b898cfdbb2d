"""Schedules requests that consist of independent parts, such as the windows of a recording.

Each running part has a sequence of its own. Its pages are reserved whole when it starts, and the runner fills them. So
a part is never preempted. Instead, requests take turns: a part's pages go to the request that has waited the longest.
"""

from heapq import merge
from typing import Generic, NamedTuple

from omni_backend.kv.pool import PagePool
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import ScheduledRequest, ScheduledSequence, block_table
from omni_backend.scheduler.pace import Pace
from omni_backend.scheduler.queues import R, RequestQueues
from omni_backend.scheduler.request import Part, Request, State


class PartsUpdate(NamedTuple):
    """Tells the scheduler, after a step, what has become of a request's parts."""

    running: tuple[int, ...]  # the numbers of the parts that go on. The others give up their pages.
    has_next: bool  # a further part could start now


class PartScheduler(Generic[R]):
    """Starts parts, and puts every running part into each step. `max_num_seqs` bounds both requests and parts."""

    def __init__(self, pool: PagePool, limits: Limits, queues: RequestQueues[R], pace: Pace) -> None:
        self._pool = pool
        self._limits = limits
        self._queues = queues
        self._pace = pace

    def plan(self, admit: bool) -> list[ScheduledRequest]:
        """Returns the next step. Without `admit`, no waiting request joins it."""
        started = self._start_parts(admit)
        return [_scheduled(request, request in started) for request in self._queues.running if request.parts]

    def update(self, request: R, update: PartsUpdate, now: float) -> None:
        assert request.reservation is not None
        for number in request.parts.keys() - update.running:
            self._pool.release_state(request.reservation, request.parts.pop(number).pages)
        request.has_next_part = update.has_next
        request.since = now

    def _start_parts(self, admit: bool) -> set[R]:
        """Starts a part for as many requests as the step has room for, and returns those requests.

        The requests without a running part go first. Only if all of them have got one does a request get a further
        part, and it leaves room for the next request that arrives.
        """
        running = self._queues.running
        num_parts = sum(len(request.parts) for request in running)
        budget = self._limits.max_num_batched_tokens - num_parts
        joining = self._queues.waiting[: self._limits.max_running - len(running)] if admit else []
        idle = sorted((request for request in running if not request.parts), key=_turn)
        growing = sorted(filter(_can_grow, running), key=lambda request: (request.priority, len(request.parts)))
        started: set[R] = set()
        for request in [*merge(joining, idle, key=_turn), *growing]:
            room = 2 if request.parts else 1
            if num_parts + room > self._limits.max_num_seqs or room * request.final_pages > self._pool.available:
                break
            if request.parts and self._would_delay_short_request(request.job.step_tokens):
                break
            if started and request.job.step_tokens > budget:
                break
            self._start_part(request)
            started.add(request)
            num_parts += 1
            budget -= request.job.step_tokens
        return started

    def _would_delay_short_request(self, cost: int) -> bool:
        """Tells whether a first step of this cost is slow here, while a request runs that seems to have one part."""
        if self._pace.prompt_budget(cost, decodes=0) >= cost:
            return False
        return any(request.parts_started == 1 and not request.has_next_part for request in self._queues.running)

    def _start_part(self, request: R) -> None:
        if request.state is State.WAITING:
            request.reservation = self._pool.reserve(shared=[], sizes=[])
            self._queues.move(request, State.RUNNING)
        assert request.reservation is not None
        pages = self._pool.add_state(request.reservation, request.final_pages)
        number = request.parts_started
        request.parts[number] = Part(pages, block_table(pages))
        request.parts_started += 1


def _turn(request: Request) -> tuple[int, float]:
    return request.priority, request.since


def _can_grow(request: Request) -> bool:
    return request.has_next_part and 0 < len(request.parts) < request.job.max_parts


def _scheduled(request: Request, starts_part: bool) -> ScheduledRequest:
    seqs = [ScheduledSequence(number, part.block_table, start=0, tokens=()) for number, part in request.parts.items()]
    cost = len(seqs) + (request.job.step_tokens if starts_part else 0)
    return ScheduledRequest(request.id, tuple(seqs), cost, catches_up=True)
