"""Decides which requests get pages and what each step computes."""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, TypeVar

from omni_backend.errors import Code, RequestError, invalid
from omni_backend.kv.layout import pages_for
from omni_backend.kv.pool import PagePool, Reservation, Use
from omni_backend.kv.rows import extend_hashes
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.plan import ScheduledRequest, ScheduledRow, chunk_ends
from omni_backend.scheduler.request import Job, Request, Row, State

LOOKAHEAD = 16  # how many requests that cannot run are looked past
PATIENCE = 8  # how often a request is passed over before the line stops behind it
CREDIT = 0.05  # for each token that goes first. So a drawing waits for at most twenty times its own work.

R = TypeVar("R", bound=Request)
_key = attrgetter("key")


@dataclass
class Plan(Generic[R]):
    budget: int
    scheduled: list[ScheduledRequest]
    preempted: list[R]  # those that had imported their pages have finished here
    retry_at: float | None = None  # when the admission wait is over


class Scheduler(Generic[R]):
    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.requests: dict[str, R] = {}
        # Each line is sorted by `order`.
        self._queue: list[R] = []  # WAITING and PREEMPTED
        self._ready: list[R] = []
        self._running: list[R] = []
        self._loading: list[R] = []
        self._waiting_for_chunk: list[R] = []
        self._blocked: list[R] = []
        self._lines = {
            State.WAITING: self._queue,
            State.PREEMPTED: self._queue,
            State.LOADING: self._loading,
            State.READY: self._ready,
            State.RUNNING: self._running,
            State.WAITING_FOR_CHUNK: self._waiting_for_chunk,
            State.BLOCKED: self._blocked,
        }

    def order(self, request: Request) -> tuple[float, ...]:
        """The lowest runs first and is preempted last. It is asked each time that a request joins a line."""
        return request.priority, request.arrival

    @property
    def cache_tokens(self) -> int:
        return self.pool.size * self.limits.block_size * self.limits.enable_prefix_caching

    def accept(self, request: R) -> None:
        if request.id in self.requests:
            raise invalid("id", "is still in use")
        if len(self.requests) >= self.limits.max_num_seqs + self.limits.max_queue_size:
            raise RequestError(Code.UNAVAILABLE, f"the queue is full (max_queue_size is {self.limits.max_queue_size})")
        self.requests[request.id] = request

    def enqueue(self, request: R, job: Job, now: float) -> None:
        """Also for a request that runs, which then gives up its pages and waits again."""
        self.limits.check(job, self.pool.size)
        self._release(request)
        request.job, request.since = job, now
        request.rank, request.due = job.steps * job.step_tokens, 0.0 if job.rows else now
        request.rows = [Row(spec, list(spec.tokens)) for spec in job.rows]
        self._move(request, State.WAITING)

    def start_loads(self) -> list[R]:
        """Gives pages to requests that import theirs, up to a batch ahead of those that run."""
        started = []

        def load(request: R) -> bool:
            if request.job.imported is None or self._admitted >= 2 * self.limits.max_num_seqs:
                return False
            if not self._reserve(request, prefetch=self._admitted >= self.limits.max_num_seqs):
                return False
            self._move(request, State.LOADING)
            started.append(request)
            return True

        self._serve(self._queue, load)
        return started

    def loaded(self, request: R, now: float) -> None:
        assert request.job.imported is not None
        for index, tokens in enumerate(request.job.imported):
            self._advance(request, index, tokens)
        request.since = now
        self._move(request, State.READY)

    def extend(self, request: R, tokens: Sequence[int]) -> None:
        """Appends the tokens that a chunk has brought."""
        if tokens:
            request.rows[0].tokens += tokens
            if len(request.rows[0].tokens) > self.limits.max_model_len:
                raise invalid(
                    "text_input", f"is too long for a later stage's max_model_len, {self.limits.max_model_len}"
                )

    def hold(self, request: R, reason: State | None) -> None:
        """Between steps: keeps a request out of them while it is BLOCKED or WAITING_FOR_CHUNK, or lets it go on."""
        if reason is not None:
            if request.state in (State.WAITING, State.RUNNING):
                self._move(request, reason)
        elif request.state is State.WAITING_FOR_CHUNK:
            self._move(request, State.RUNNING if request.reservation else State.WAITING)
        elif request.state is State.BLOCKED:
            self._move(request, State.READY if request.reservation else State.WAITING)

    def plan(self, now: float, admit: bool = True) -> Plan[R]:
        """The next step. The one before must be complete."""
        plan = Plan[R](self.limits.max_num_batched_tokens, [], [])
        growing = [request for request in list(self._running) if self._make_room(request, plan)]
        admit = admit and not plan.preempted and (self.limits.step_execution or not self._running)
        if self.limits.saturation:
            if admit:
                self._admit(plan, now, start=lambda request: True)
            self._most_urgent_first(plan, self.limits.saturation)
            return plan
        # Decodes go first, so that a long prompt cannot take the whole budget from them. But a span cannot be cut,
        # so one that they have starved gets a step.
        if admit and (starved := [request for request in self._queue[:LOOKAHEAD] if request.starved >= PATIENCE]):
            self._admit(plan, now, start=lambda request: request in starved and self._schedule(request, plan))
            for request in starved:
                request.starved = 0
        for request in sorted(growing, key=lambda request: (request.starved < PATIENCE, request.uncomputed > 1)):
            self._schedule(request, plan)
        if admit:
            self._admit(plan, now, start=lambda request: self._schedule(request, plan))
        return plan

    def complete(self, request: R, scheduled: ScheduledRequest, token: int | None = None, failed: bool = False) -> None:
        """Takes in a request's part of a step, and the token that it sampled."""
        request.in_step = False
        if request.state is State.DRAINING:
            self.finish(request)
        elif not failed:
            for scheduled_row in scheduled.rows:
                self._advance(request, scheduled_row.index, scheduled_row.start + len(scheduled_row.tokens))
            if token is not None:
                request.rows[0].tokens.append(token)

    def drain(self, request: R, now: float) -> None:
        """Ends a request whose pages a step or a read still touches. `finish` frees them when that is over."""
        assert request.reservation is not None
        if request.state is State.LOADING:
            request.reservation.use = Use.QUARANTINED
        request.since = now
        self._move(request, State.DRAINING)

    def finish(self, request: R) -> None:
        """The one way out."""
        self._move(request, State.FINISHED)
        self._release(request)
        del self.requests[request.id]

    def hand_over(self, request: R) -> Reservation:
        """Finishes a request and keeps its pages, which the caller must release."""
        reservation, request.reservation = request.reservation, None
        assert reservation is not None
        reservation.use = Use.HELD
        self.finish(request)
        return reservation

    def choked(self, before: float) -> bool:
        """Whether pages in quarantine since `before` leave the first in line no room, even alone."""
        if not self._queue:
            return False
        stuck = sum(
            request.reservation.size
            for request in self.requests.values()
            if request.state is State.DRAINING
            and request.reservation
            and not request.in_step
            and request.since < before
        )
        return self.limits.final_pages(self._queue[0].job) > self.pool.size - stuck

    @property
    def _admitted(self) -> int:
        return len(self._running) + len(self._ready) + len(self._loading)

    def _move(self, request: R, state: State) -> None:
        before = self._lines.get(request.state)
        request.move(state)
        if before is not None:
            del before[bisect_left(before, request.key, key=_key)]
        if state in self._lines:
            request.key = (*self.order(request), request.id)
            insort(self._lines[state], request, key=_key)

    def _serve(self, line: list[R], take: Callable[[R], bool]) -> None:
        """Offers `take` the line in order. One that it leaves blocks nobody, until it would starve."""
        skipped = 0
        while skipped < min(len(line), LOOKAHEAD):
            if take(line[skipped]):
                for request in line[:skipped]:
                    request.passed_over += 1
            else:
                skipped += 1
            if any(request.passed_over >= PATIENCE for request in line[:skipped]):
                return

    def _admit(self, plan: Plan[R], now: float, start: Callable[[R], bool]) -> None:
        imports = bool(self._queue) and self._queue[0].job.imported is not None
        line = self._ready if self._ready or imports else self._queue
        places = self.limits.places - sum(request.reservation is not None for request in self._waiting_for_chunk)
        if line and not self._running and len(line) < self.limits.max_num_seqs and self.limits.admission_wait:
            full_at = min(request.since for request in line) + self.limits.admission_wait
            if now < full_at:
                plan.retry_at = full_at
                return

        def run(request: R) -> bool:
            if len(self._running) >= places or plan.budget <= 0:
                return False
            if self._running and self._running[0].job.batch_key != request.job.batch_key:
                return False
            if not self._find_pages(request, plan):
                return False
            if not start(request):
                if request.state is not State.READY:
                    self._release(request)
                return False
            self._move(request, State.RUNNING)
            return True

        self._serve(self._ready, run)
        if not imports and not self._ready:
            self._serve(self._queue, run)

    def _find_pages(self, request: R, plan: Plan[R]) -> bool:
        """If nothing runs, no page will come back by itself, and a blocked stream may be waiting for this very one."""
        while not (
            self.pool.grow(request.reservation, self._sizes(request)) if request.reservation else self._reserve(request)
        ):
            later = [other for other in (*self._ready, *self._waiting_for_chunk) if other.key > request.key]
            holders = [other for other in (*later, *self._blocked) if other.reservation]
            if self._running or not holders:
                return False
            self._preempt(max(holders, key=_key), plan)
        return True

    def _most_urgent_first(self, plan: Plan[R], saturation: int) -> None:
        """A step beyond saturation only makes everybody in it wait.

        So the images nearest their end go alone, and the speech whose listeners will run out first.
        """
        spent = 0
        for request in sorted(self._running, key=lambda request: (request.priority, request.due, request.rank)):
            cost = request.job.step_tokens
            # One that would more than fill the step waits, or it would hold up those that are shorter.
            if (not spent or spent + cost < 1.5 * saturation) and spent < saturation and self._schedule(request, plan):
                spent += cost
        for request in self._running:
            request.rank -= request.job.step_tokens if request.in_step else CREDIT * spent

    def _sizes(self, request: R) -> list[int]:
        return [pages_for(len(row.tokens), self.limits.block_size) for row in request.rows]

    def _reserve(self, request: R, prefetch: bool = False) -> bool:
        # A prefetch leaves the others every page that they may need. An admission leaves them their next one.
        spare = 0
        for other in (*self._running, *self._ready, *self._loading):
            if other.job.max_new_tokens:
                growth = self.limits.final_pages(other.job) - sum(map(len, other.pages))
                spare += growth if prefetch else min(growth, 1)
        # A stage that computes a row needs at least its last token's output.
        usable = request.job.imported or [max(len(row.tokens) - 1, 0) for row in request.rows]
        shared = [self._cached_prefix(request, index, tokens) for index, tokens in enumerate(usable)]
        common = [self._common_prefix(request, index, tokens) for index, tokens in enumerate(usable)]
        request.reservation = self.pool.reserve(shared, self._sizes(request), spare, common)
        if request.reservation is None:
            return False
        for row, pages, borrowed in zip(request.rows, shared, common, strict=True):
            row.computed = max(len(pages), borrowed) * self.limits.block_size
        if request.state is State.WAITING:
            request.cached_tokens = sum(map(len, shared)) * self.limits.block_size
        return True

    def _common_prefix(self, request: R, index: int, tokens: int) -> int:
        """How many of the first row's pages a later row can use. They are filled before it needs them."""
        if not index:
            return 0
        size = self.limits.block_size
        pairs = zip(*(self._contents(request, at, slice(tokens // size)) for at in (0, index)), strict=False)
        return sum(first == own for first, own in pairs)  # a hash covers all before it

    def _contents(self, request: R, index: int, pages: slice) -> list[bytes]:
        """What the prefix cache knows these full pages of a row by."""
        row, lane = request.rows[index], index % self.limits.lanes
        hashes = extend_hashes(row.hashes, row.spec, row.tokens, self.limits.block_size)[pages]
        return [content + bytes([lane]) for content in hashes] if lane else hashes

    def _cached_prefix(self, request: R, index: int, tokens: int) -> list[int]:
        """It may end inside a span, since each page's hash covers the whole span's content."""
        if not self.limits.enable_prefix_caching:
            return []
        return self.pool.lookup(self._contents(request, index, slice(tokens // self.limits.block_size)))

    def _advance(self, request: R, index: int, computed: int) -> None:
        row, size = request.rows[index], self.limits.block_size
        filled = slice(row.computed // size, computed // size)
        if self.limits.enable_prefix_caching and filled.start < filled.stop:
            for page, content in zip(request.pages[index][filled], self._contents(request, index, filled), strict=True):
                self.pool.publish(page, content)
        row.computed = computed

    def _release(self, request: R) -> None:
        if request.reservation is not None:
            self.pool.release(request.reservation)
            request.reservation = None

    def _make_room(self, request: R, plan: Plan[R]) -> bool:
        """Finds pages for a running request's new token. Called in `order`, so no victim has been given any."""
        while request.state is State.RUNNING:
            assert request.reservation is not None
            if self.pool.grow(request.reservation, self._sizes(request)):
                return True
            paused = [other for other in (*self._waiting_for_chunk, *self._blocked) if other.reservation]
            victim = max((*self._running[-1:], *self._ready[-1:], *paused), key=_key)
            if victim is request and self._loading and self._loading[-1].key > request.key:
                break  # the right victim is still loading, and a read cannot be stopped
            self._preempt(victim, plan)
        return False

    def _preempt(self, victim: R, plan: Plan[R]) -> None:
        plan.preempted.append(victim)
        if victim.job.imported is not None:
            self.finish(victim)
            return
        self._release(victim)
        if victim.state in (State.RUNNING, State.READY):  # any other goes on waiting
            self._move(victim, State.PREEMPTED)

    def _schedule(self, request: R, plan: Plan[R]) -> bool:
        uncomputed = request.uncomputed
        ends = chunk_ends(request.rows, plan.budget)
        scheduled_rows = tuple(
            ScheduledRow(index, tuple(pages), row.computed, tuple(row.tokens[row.computed : end]), row.spec.adapter)
            for index, (row, pages, end) in enumerate(zip(request.rows, request.pages, ends, strict=True))
            if end > row.computed or not uncomputed
        )
        computes = sum(len(scheduled_row.tokens) for scheduled_row in scheduled_rows)
        cost = computes if uncomputed else request.job.step_tokens
        if not 0 < cost <= plan.budget:
            request.starved += uncomputed > plan.budget > 0
            return False
        plan.budget -= cost
        request.starved = 0
        plan.scheduled.append(ScheduledRequest(request.id, scheduled_rows, cost, computes == uncomputed))
        request.in_step = True
        return True
