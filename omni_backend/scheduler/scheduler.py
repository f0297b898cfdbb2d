"""Decides which requests get pages and what each step computes."""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, TypeVar

from omni_backend.errors import Reason, invalid, unavailable
from omni_backend.kv.pool import PagePool, Reservation, Use
from omni_backend.scheduler.encoder import encoder_work
from omni_backend.scheduler.kv_cache_manager import KVCacheManager
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import ScheduledRequest, ScheduledSequence, chunk_ends
from omni_backend.scheduler.pace import Pace
from omni_backend.scheduler.request import Request, RequestSpec, SequenceState, State

LOOKAHEAD = 16  # how many requests that cannot run are looked past
PATIENCE = 8  # how often a request is passed over before the line stops behind it
CREDIT = 0.05  # for each token that goes first. So a drawing waits for at most twenty times its own work.

R = TypeVar("R", bound=Request)
_key = attrgetter("key")


@dataclass
class SchedulerOutput(Generic[R]):
    budget: int
    scheduled: list[ScheduledRequest]
    preempted: list[R]  # those that had imported their pages have finished here
    retry_at: float | None = None  # when the admission wait is over
    stalled: bool = False  # a request must be preempted, once the step in flight has ended


class Scheduler(Generic[R]):
    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.pace = Pace()
        self.requests: dict[str, R] = {}
        self._in_flight = 0  # parts of steps
        self._kv = KVCacheManager(pool, limits)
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
        if not self.limits.enable_prefix_caching:
            return 0
        return self.pool.size // len(self.limits.windows) * self.limits.block_size

    def accept(self, request: R) -> None:
        if request.id in self.requests:
            raise invalid("id", "is still in use")
        over = len(self.requests) - self.limits.max_num_seqs - self.limits.max_queue_size
        # One that has ended, and that only a step still has, must not cost its client's next request its place.
        if over >= 0 and over >= sum(r.state is State.DRAINING and r.in_flight > 0 for r in self.requests.values()):
            raise unavailable(f"the queue is full (max_queue_size is {self.limits.max_queue_size})", Reason.QUEUE_FULL)
        self.requests[request.id] = request

    def enqueue(self, request: R, job: RequestSpec, now: float) -> None:
        """Also for a request that runs, which then gives up its pages and waits again."""
        self.limits.check(job, self.pool.size)
        self._kv.release(request)
        request.job = job
        request.since = now
        request.final_pages = self.limits.final_pages(job)
        request.rank = job.steps * job.step_tokens
        request.due = 0.0 if job.rows or job.steps else now
        request.seqs = [SequenceState(spec, list(spec.tokens)) for spec in job.rows]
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
            self._kv.advance(request, index, tokens)
            request.seqs[index].planned = tokens
        request.since = now
        self._move(request, State.READY)

    def extend(self, request: R, tokens: Sequence[int]) -> None:
        """Appends the tokens that a chunk has brought."""
        if tokens:
            request.seqs[0].tokens += tokens
            request.decoding = False
            if len(request.seqs[0].tokens) > self.limits.max_model_len:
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

    def sit_out(self, request: R) -> None:
        """Takes back the request's part of the steps in flight, and plans it no other until `resume`.

        It keeps its pages and its place in the batch.
        """
        request.void_steps = request.in_flight
        request.waits += 1
        request.decoding = False
        for seq in request.seqs:
            seq.planned = seq.computed

    def resume(self, request: R) -> None:
        request.waits -= 1

    def plan(self, now: float, admit: bool = True) -> SchedulerOutput[R]:
        """The next step. With `overlap` one may be in flight, and else the one before must be complete."""
        plan = SchedulerOutput[R](self.limits.max_num_batched_tokens, [], [])
        decodes, others = self._with_room(plan)
        if plan.stalled:
            return plan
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
        others.sort(key=lambda request: request.unplanned > 1)
        fed = [request for request in others if request.starved >= PATIENCE]
        for request in fed:
            self._schedule(request, plan)
        self._schedule_decodes(decodes, plan)
        if any(request.decoding for request in self._running):
            plan.budget = self.pace.prompt_budget(plan.budget, len(decodes))
        for request in others:
            if request not in fed:
                self._schedule(request, plan)
        if admit:
            self._admit(plan, now, start=lambda request: self._schedule(request, plan))
        return plan

    def complete(self, request: R, scheduled: ScheduledRequest, token: int | None = None, failed: bool = False) -> None:
        """Takes in a request's part of a step, and the token that it sampled."""
        request.in_flight -= 1
        self._in_flight -= 1
        if self._kv.filling and (not request.in_flight or scheduled.catches_up):
            self._kv.filling.pop(request.id, None)
        if request.state is State.DRAINING:
            if not request.in_flight:
                self.finish(request)
        elif request.void_steps:
            request.void_steps -= 1
        elif not failed:
            for scheduled_seq in scheduled.seqs:
                self._kv.advance(request, scheduled_seq.index, scheduled_seq.start + len(scheduled_seq.tokens))
            if token is not None:
                request.seqs[0].tokens.append(token)
            elif scheduled.catches_up:
                request.decoding = False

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
        self._kv.release(request)
        del self.requests[request.id]

    def hand_over(self, request: R) -> Reservation:
        """Finishes a request and keeps its pages, which the caller must release."""
        reservation = request.reservation
        request.reservation = None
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
            and not request.in_flight
            and request.since < before
        )
        return self._queue[0].final_pages > self.pool.size - stuck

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

    def _admit(self, plan: SchedulerOutput[R], now: float, start: Callable[[R], bool]) -> None:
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
                    self._kv.release(request)
                return False
            self._move(request, State.RUNNING)
            return True

        self._serve(self._ready, run)
        if not imports and not self._ready:
            self._serve(self._queue, run)

    def _find_pages(self, request: R, plan: SchedulerOutput[R]) -> bool:
        """If nothing runs, no page will come back by itself, and a blocked stream may be waiting for this very one."""
        while not (self._kv.grow(request) if request.reservation else self._reserve(request)):
            later = [other for other in (*self._ready, *self._waiting_for_chunk) if other.key > request.key]
            holders = [other for other in (*later, *self._blocked) if other.reservation]
            if self._running or self._in_flight or not holders:
                return False
            self._preempt(max(holders, key=_key), plan)
        return True

    def _most_urgent_first(self, plan: SchedulerOutput[R], saturation: int) -> None:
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
            request.rank -= request.job.step_tokens if request.in_flight else CREDIT * spent

    def _reserve(self, request: R, prefetch: bool = False) -> bool:
        return self._kv.reserve(request, spare=lambda needed: self._spare(needed, prefetch))

    def _spare(self, needed: int, prefetch: bool) -> int:
        """A prefetch leaves the others every page that they may need. An admission leaves them their next one."""
        groups = len(self.limits.windows)
        if not prefetch and needed + groups * self._admitted <= self.pool.available:
            return 0
        others = (*self._running, *self._ready, *self._loading)
        growths = [other.final_pages - other.num_pages for other in others if other.job.max_new_tokens]
        return sum(growths) if prefetch else groups * sum(growth > 0 for growth in growths)

    def _with_room(self, plan: SchedulerOutput[R]) -> tuple[list[R], list[R]]:
        """The running requests that have work and pages for it: those that decode, and the others."""
        decodes: list[R] = []
        others: list[R] = []
        size = self.limits.block_size
        for request in list(self._running):
            if request.in_flight and not request.overlaps:
                continue
            if not request.decoding:
                if request.void_steps or request.waits > 0:
                    continue
                if (request.unplanned or not request.in_flight) and self._make_room(request, plan):
                    others.append(request)
            else:
                seq = request.seqs[0]
                job = request.job
                # The last token is never computed.
                end = self.limits.max_model_len if job.grows else len(seq.spec.tokens) + job.max_new_tokens - 1
                if (seq.planned < end or not request.in_flight) and (
                    seq.planned % size or self._make_room(request, plan)
                ):
                    decodes.append(request)
            if plan.stalled:
                break
        return decodes, others

    def _make_room(self, request: R, plan: SchedulerOutput[R]) -> bool:
        """Finds pages for a running request's new token. Called in `order`, so no victim has been given any."""
        while request.state is State.RUNNING:
            if self._kv.grow(request):
                return True
            paused = [other for other in (*self._waiting_for_chunk, *self._blocked) if other.reservation]
            victim = max((*self._running[-1:], *self._ready[-1:], *paused), key=_key)
            if victim is request and self._loading and self._loading[-1].key > request.key:
                break  # the right victim is still loading, and a read cannot be stopped
            if self._in_flight:  # it may write to the victim's pages, and may free others
                plan.stalled = True
                break
            self._preempt(victim, plan)
        return False

    def _preempt(self, victim: R, plan: SchedulerOutput[R]) -> None:
        plan.preempted.append(victim)
        if victim.job.imported is not None:
            self.finish(victim)
            return
        self._kv.release(victim)
        if victim.state in (State.RUNNING, State.READY):  # any other goes on waiting
            self._move(victim, State.PREEMPTED)

    def _schedule(self, request: R, plan: SchedulerOutput[R]) -> bool:
        unplanned = request.unplanned
        job = request.job
        if job.encoder_inputs and self._schedule_encoder(request, plan):
            return True
        ends = chunk_ends(request.seqs, plan.budget)
        computes = sum(end - seq.planned for seq, end in zip(request.seqs, ends, strict=True))
        cost = computes if unplanned else job.step_tokens
        if not 0 < cost <= plan.budget:
            request.starved += unplanned > plan.budget > 0
            return False
        scheduled_seqs = []
        for index, (seq, end) in enumerate(zip(request.seqs, ends, strict=True)):
            if end > seq.planned or not unplanned:
                tokens = tuple(seq.tokens[seq.planned : end])
                scheduled_seqs.append(ScheduledSequence(index, seq.block_table, seq.planned, tokens, seq.spec.adapter))
                seq.planned = end
        plan.budget -= cost
        plan.scheduled.append(ScheduledRequest(request.id, tuple(scheduled_seqs), cost, computes == unplanned))
        request.starved = 0
        request.decoding = computes == unplanned and bool(job.max_new_tokens or job.grows)
        request.in_flight += 1
        self._in_flight += 1
        if self.limits.overlap and self.limits.enable_prefix_caching:
            self._kv.note_filling(request)
        return True

    def _schedule_encoder(self, request: R, plan: SchedulerOutput[R]) -> bool:
        """Gives the rest of the step to the request's encoder, if its next tokens need that."""
        work = encoder_work(request, self.limits.max_num_batched_tokens, plan.budget)
        if work is None or plan.budget <= 0:
            return False
        seq = ScheduledSequence(0, b"", request.seqs[0].planned, ())
        plan.scheduled.append(ScheduledRequest(request.id, (seq,), work.cost, False, work.blocks_done))
        # A request with the same image is not admitted meanwhile, and so finds this one's pages in the prefix cache.
        plan.budget = 0
        request.encoder_blocks_done = work.blocks_done
        request.starved = 0
        request.in_flight += 1
        self._in_flight += 1
        return True

    def _schedule_decodes(self, requests: list[R], plan: SchedulerOutput[R]) -> None:
        """As `_schedule` does, in the few lines that run for every token."""
        requests = requests[: plan.budget]
        for request in requests:
            seq = request.seqs[0]
            pending = request.in_flight > 0
            tokens = (0,) if pending else (seq.tokens[-1],)
            scheduled_seq = ScheduledSequence(0, seq.block_table, seq.planned, tokens, seq.spec.adapter, pending)
            plan.scheduled.append(ScheduledRequest(request.id, (scheduled_seq,), 1, True))
            seq.planned += 1
            request.in_flight += 1
        plan.budget -= len(requests)
        self._in_flight += len(requests)
