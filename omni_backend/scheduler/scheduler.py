"""Decides which requests get pages and what each step computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from omni_backend.errors import Reason, invalid, unavailable
from omni_backend.kv.pool import PagePool, Reservation, Use
from omni_backend.scheduler.encoder import encoder_work
from omni_backend.scheduler.kv_cache_manager import KVCacheManager
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import ScheduledRequest, ScheduledSequence, chunk_ends
from omni_backend.scheduler.pace import Pace
from omni_backend.scheduler.parts import PartScheduler
from omni_backend.scheduler.queues import LOOKAHEAD, MAX_SKIPS, R, RequestQueues, sort_key, take_in_order
from omni_backend.scheduler.request import Request, RequestSpec, SequenceState, State

# Denoising requests run in the order of their `work_left`. To prevent starvation, that of a waiting request falls by
# this much for each token that other requests compute. So a request waits for at most twenty times its own work.
WAITING_CREDIT = 0.05
MAX_OVERSHOOT = 1.5  # a step with several requests stays below this multiple of `Limits.saturation`
MAX_ADMITTED_BATCHES = 2  # imports load up to one batch ahead of the batch that runs


@dataclass
class SchedulerOutput(Generic[R]):
    budget: int  # the tokens that the step still has room for
    scheduled: list[ScheduledRequest]
    preempted: list[R]  # a request that had imported its pages is finished here, and starts again at the producer
    retry_at: float | None = None  # the time at which the admission wait is over
    stalled: bool = False  # a request must be preempted, once the step in flight has ended


class Scheduler(Generic[R]):
    """Batches requests continuously. A subclass may change `order`."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.pace = Pace()
        self.requests: dict[str, R] = {}
        self._kv = KVCacheManager(pool, limits)
        self._queues = RequestQueues[R](self.order)
        self.parts = PartScheduler(pool, limits, self._queues, self.pace)
        self._has_parts = False  # whether this stage's requests consist of parts
        self._in_flight = 0  # the sum of all requests' `in_flight`

    def order(self, request: Request) -> tuple[float, ...]:
        """Returns a request's sort key. The lowest runs first and is preempted last.

        It is called whenever a request changes its state.
        """
        return request.priority, request.arrival

    @property
    def cache_tokens(self) -> int:
        """Returns the most tokens that the prefix cache can hold."""
        if not self.limits.enable_prefix_caching:
            return 0
        return self.pool.size // len(self.limits.windows) * self.limits.block_size

    # Request lifecycle.

    def accept(self, request: R) -> None:
        if request.id in self.requests:
            raise invalid("id", "is still in use")
        excess = len(self.requests) - self.limits.max_num_seqs - self.limits.max_queue_size
        if excess >= 0 and excess >= self._count_ended_in_flight():
            raise unavailable(f"the queue is full (max_queue_size is {self.limits.max_queue_size})", Reason.QUEUE_FULL)
        self.requests[request.id] = request

    def enqueue(self, request: R, job: RequestSpec, now: float) -> None:
        """Queues a request with its work. A request that is running gives up its pages and waits again."""
        self.limits.check(job, self.pool.size)
        self._kv.release(request)
        self._has_parts = job.max_parts > 0
        request.job = job
        request.since = now
        request.final_pages = self.limits.final_pages(job)
        request.work_left = job.steps * job.step_tokens
        request.due = now if job.is_real_time else 0.0
        request.seqs = [SequenceState(spec, list(spec.tokens)) for spec in job.rows]
        if self.limits.state_pages and self.limits.hands_over and len(request.seqs[0].tokens) > 1:
            # The consumer computes the last token, so it needs the recurrent state from before that token.
            request.seqs[0].tokens.pop()
        self._queues.move(request, State.WAITING)

    def start_loads(self) -> list[R]:
        """Reserves pages for the next requests that import theirs, and returns those requests."""
        started = []

        def load(request: R) -> bool:
            admitted = self._queues.num_admitted
            if request.job.imported is None or admitted >= MAX_ADMITTED_BATCHES * self.limits.max_num_seqs:
                return False
            if not self._reserve(request, prefetch=admitted >= self.limits.max_num_seqs):
                return False
            self._queues.move(request, State.LOADING)
            started.append(request)
            return True

        take_in_order(self._queues.waiting, load)
        return started

    def loaded(self, request: R, now: float) -> None:
        """Notes that a request's imported pages have arrived."""
        assert request.job.imported is not None
        for index, tokens in enumerate(request.job.imported):
            self._kv.advance(request, index, tokens)
            request.seqs[index].planned = tokens
        request.since = now
        self._queues.move(request, State.READY)

    def extend(self, request: R, tokens: Sequence[int]) -> None:
        """Appends the tokens from an input chunk to the request's sequence."""
        if not tokens:
            return
        request.seqs[0].tokens += tokens
        request.decoding = False
        if len(request.seqs[0].tokens) > self.limits.max_model_len:
            raise invalid("text_input", f"is too long for a later stage's max_model_len, {self.limits.max_model_len}")

    def hold(self, request: R, reason: State | None) -> None:
        """Keeps a request out of the steps as BLOCKED or WAITING_FOR_CHUNK, or lets it go on if `reason` is None.

        The request must not be in a step in flight.
        """
        if reason is not None:
            if request.state in (State.WAITING, State.RUNNING):
                self._queues.move(request, reason)
        elif request.state is State.WAITING_FOR_CHUNK:
            self._queues.move(request, State.RUNNING if request.reservation else State.WAITING)
        elif request.state is State.BLOCKED:
            self._queues.move(request, State.READY if request.reservation else State.WAITING)

    def suspend(self, request: R) -> None:
        """Discards the request's part of the steps in flight, and schedules it no further until `resume`.

        It keeps its pages, and still counts towards `max_num_seqs`.
        """
        request.discarded_steps = request.in_flight
        request.waits += 1
        request.decoding = False
        for seq in request.seqs:
            seq.planned = seq.computed

    def resume(self, request: R) -> None:
        request.waits -= 1

    def drain(self, request: R, now: float) -> None:
        """Ends a request whose pages a step or a read still touches. `finish` frees them when that is over."""
        assert request.reservation is not None
        if request.state is State.LOADING:
            request.reservation.use = Use.QUARANTINED
        request.since = now
        self._queues.move(request, State.DRAINING)

    def finish(self, request: R) -> None:
        """Removes a request and frees its pages. Every request leaves through here."""
        self._queues.move(request, State.FINISHED)
        self._kv.release(request)
        del self.requests[request.id]

    def hand_over(self, request: R) -> Reservation:
        """Finishes a request and keeps its pages, which the caller must release."""
        reservation = request.reservation
        request.reservation = None
        assert reservation is not None
        states = request.seqs[0].states if request.seqs else None
        if states:
            for spare in states.spares:
                self.pool.release_state(reservation, spare.pages)
        reservation.use = Use.HELD
        self.finish(request)
        return reservation

    def is_stuck_on_quarantine(self, before: float) -> bool:
        """Tells whether the first waiting request cannot fit, because of pages quarantined earlier than `before`."""
        if not self._queues.waiting:
            return False
        quarantined = 0
        for request in self.requests.values():
            if request.state is State.DRAINING and not request.in_flight and request.since < before:
                quarantined += request.num_pages
        return self._queues.waiting[0].final_pages > self.pool.size - quarantined

    def _count_ended_in_flight(self) -> int:
        """Counts the requests that have ended and that only a step still holds.

        They do not fill the queue, or else a client's next request could be refused because of its last one.
        """
        return sum(request.state is State.DRAINING and request.in_flight > 0 for request in self.requests.values())

    # A step.

    def plan(self, now: float, admit: bool = True) -> SchedulerOutput[R]:
        """Returns the next step. With `overlap`, one step may be in flight. Without it, none may."""
        running = self._queues.running
        plan = SchedulerOutput[R](self.limits.max_num_batched_tokens, [], [])
        if self._has_parts:
            self._schedule_parts(plan, now, admit)
            return plan
        decodes, others = self._runnable(plan)
        if plan.stalled:
            return plan
        if plan.preempted or (running and not self.limits.step_execution):
            admit = False
        if self.limits.saturation:
            if admit:
                self._admit(plan, now, start=lambda request: True)
            self._schedule_most_urgent(plan, self.limits.saturation)
            return plan

        # Decodes go before prompts, so that a long prompt cannot take the whole budget from them. But an image's span
        # cannot be chunked, so a prompt whose span has not fit into MAX_SKIPS steps goes before the decodes.
        if admit and self._queues.waiting:
            self._admit_starved(plan, now)
        others.sort(key=lambda request: request.unplanned > 1)
        starved = [request for request in others if request.starved >= MAX_SKIPS]
        for request in starved:
            self._schedule(request, plan)
        self._schedule_decodes(decodes, plan)
        if any(request.decoding for request in running):
            plan.budget = self.pace.prompt_budget(plan.budget, len(decodes))
        for request in others:
            if request not in starved:
                self._schedule(request, plan)
        if admit:
            self._admit(plan, now, start=lambda request: self._schedule(request, plan))
        return plan

    def complete(self, request: R, scheduled: ScheduledRequest, token: int | None = None, failed: bool = False) -> None:
        """Takes in a request's part of a step, and the token that it sampled."""
        kv = self._kv
        request.in_flight -= 1
        self._in_flight -= 1
        if kv.filling and (not request.in_flight or scheduled.catches_up):
            kv.filling.pop(request.id, None)
        if request.state is State.DRAINING:
            if not request.in_flight:
                self.finish(request)
        elif request.discarded_steps:
            request.discarded_steps -= 1
            if scheduled.seqs[0].states:
                kv.complete_state(request, counts=False)
        elif not (failed or self._has_parts):
            for seq in scheduled.seqs:
                kv.advance(request, seq.index, seq.start + len(seq.tokens))
                if seq.states:
                    kv.complete_state(request, counts=True)
            if token is not None:
                request.seqs[0].tokens.append(token)
            elif scheduled.catches_up:
                request.decoding = False

    def _runnable(self, plan: SchedulerOutput[R]) -> tuple[list[R], list[R]]:
        """Returns the running requests that have work and the pages for it: those that decode, and the others."""
        decodes: list[R] = []
        others: list[R] = []
        block_size = self.limits.block_size
        has_states = self.limits.state_pages > 0
        for request in list(self._queues.running):
            if request.in_flight and not request.overlaps:
                continue
            if has_states and request.in_flight and not self._kv.find_target(request):
                continue  # its step in flight will release a state
            if request.decoding:
                seq = request.seqs[0]
                job = request.job
                # The last sampled token is never fed back into the model, so it needs no step.
                end = self.limits.max_model_len if job.grows else len(seq.spec.tokens) + job.max_new_tokens - 1
                if request.in_flight and seq.planned >= end:
                    continue
                has_pages = seq.planned % block_size != 0 and (seq.states is None or seq.states.has_target)
                if has_pages or self._grow_or_preempt(request, plan):
                    decodes.append(request)
            elif request.discarded_steps or request.waits > 0:
                continue
            elif (request.unplanned or not request.in_flight) and self._grow_or_preempt(request, plan):
                others.append(request)
            if plan.stalled:
                break
        return decodes, others

    def _schedule_parts(self, plan: SchedulerOutput[R], now: float, admit: bool) -> None:
        queues = self._queues
        if (queues.running and not self.limits.step_execution) or self._waits_for_more(queues.waiting, plan, now):
            admit = False
        plan.scheduled = self.parts.plan(admit)
        for scheduled in plan.scheduled:
            self.requests[scheduled.request_id].in_flight += 1
        self._in_flight += len(plan.scheduled)

    def _schedule_most_urgent(self, plan: SchedulerOutput[R], saturation: int) -> None:
        """Fills a step with about `saturation` tokens. More would add latency and no throughput.

        Real-time requests are ordered by their deadlines, and others by the work that they have left.
        """
        running = self._queues.running
        spent = 0
        for request in sorted(running, key=lambda request: (request.priority, request.due, request.work_left)):
            cost = request.job.step_tokens
            # A request that would overfill the step waits, or it would hold up the shorter ones.
            fits = spent == 0 or spent + cost < MAX_OVERSHOOT * saturation
            if fits and spent < saturation and self._schedule(request, plan):
                spent += cost
        for request in running:
            request.work_left -= request.job.step_tokens if request.in_flight else WAITING_CREDIT * spent

    def _schedule(self, request: R, plan: SchedulerOutput[R]) -> bool:
        """Adds the request's next chunk of tokens, or its next denoising step, if the budget has room for it."""
        job = request.job
        if job.encoder_inputs and self._schedule_encoder(request, plan):
            return True
        unplanned = request.unplanned
        ends = chunk_ends(request.seqs, plan.budget)
        num_tokens = sum(end - seq.planned for seq, end in zip(request.seqs, ends, strict=True))
        cost = num_tokens if unplanned else job.step_tokens
        if not 0 < cost <= plan.budget:
            if unplanned > plan.budget > 0:
                request.starved += 1
            return False
        scheduled_seqs = []
        for index, (seq, end) in enumerate(zip(request.seqs, ends, strict=True)):
            if end > seq.planned or not unplanned:
                tokens = tuple(seq.tokens[seq.planned : end])
                states = seq.states.plan(end) if seq.states else b""
                scheduled_seqs.append(
                    ScheduledSequence(index, seq.block_table, seq.planned, tokens, seq.spec.adapter, states=states)
                )
                seq.planned = end
        catches_up = num_tokens == unplanned
        plan.budget -= cost
        plan.scheduled.append(ScheduledRequest(request.id, tuple(scheduled_seqs), cost, catches_up))
        request.starved = 0
        request.decoding = catches_up and bool(job.max_new_tokens or job.grows)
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
        seq = ScheduledSequence(index=0, block_table=b"", start=request.seqs[0].planned, tokens=())
        plan.scheduled.append(
            ScheduledRequest(request.id, (seq,), work.cost, catches_up=False, encoder_blocks_done=work.blocks_done)
        )
        # A request with the same image is not admitted meanwhile, and so finds this one's pages in the prefix cache.
        plan.budget = 0
        request.encoder_blocks_done = work.blocks_done
        request.starved = 0
        request.in_flight += 1
        self._in_flight += 1
        return True

    def _schedule_decodes(self, requests: list[R], plan: SchedulerOutput[R]) -> None:
        """Schedules one token of each request. This is a fast path of `_schedule`, since it runs for every token."""
        requests = requests[: plan.budget]
        for request in requests:
            seq = request.seqs[0]
            pending = request.in_flight > 0
            tokens = (0,) if pending else (seq.tokens[-1],)
            states = seq.states.plan(seq.planned + 1) if seq.states else b""
            adapter = seq.spec.adapter
            scheduled_seq = ScheduledSequence(0, seq.block_table, seq.planned, tokens, adapter, pending, states)
            plan.scheduled.append(ScheduledRequest(request.id, (scheduled_seq,), 1, True))
            seq.planned += 1
            request.in_flight += 1
        plan.budget -= len(requests)
        self._in_flight += len(requests)

    # Admission.

    def _admit_starved(self, plan: SchedulerOutput[R], now: float) -> None:
        starved = [request for request in self._queues.waiting[:LOOKAHEAD] if request.starved >= MAX_SKIPS]
        if not starved:
            return
        self._admit(plan, now, start=lambda request: request in starved and self._schedule(request, plan))
        for request in starved:
            request.starved = 0

    def _admit(self, plan: SchedulerOutput[R], now: float, start: Callable[[R], bool]) -> None:
        """Moves requests into the batch. `start` schedules one that has its pages, or returns False."""
        queues = self._queues
        imports = bool(queues.waiting) and queues.waiting[0].job.imported is not None
        candidates = queues.ready if queues.ready or imports else queues.waiting
        if not candidates or self._waits_for_more(candidates, plan, now):
            return
        paused_in_batch = sum(request.reservation is not None for request in queues.waiting_for_chunk)
        max_running = self.limits.max_running - paused_in_batch

        def run(request: R) -> bool:
            if len(queues.running) >= max_running or plan.budget <= 0:
                return False
            if queues.running and queues.running[0].job.batch_key != request.job.batch_key:
                return False
            if not self._find_pages(request, plan):
                return False
            if not start(request):
                if request.state is not State.READY:
                    self._kv.release(request)
                return False
            queues.move(request, State.RUNNING)
            return True

        take_in_order(queues.ready, run)
        if not imports and not queues.ready:
            take_in_order(queues.waiting, run)

    def _waits_for_more(self, candidates: Sequence[R], plan: SchedulerOutput[R], now: float) -> bool:
        """Tells whether `admission_wait` holds a first step back, and notes in the plan until when."""
        if not self.limits.admission_wait or self._queues.running or not 0 < len(candidates) < self.limits.max_num_seqs:
            return False
        wait_ends = min(request.since for request in candidates) + self.limits.admission_wait
        if now >= wait_ends:
            return False
        plan.retry_at = wait_ends
        return True

    # Pages and preemption.

    def _find_pages(self, request: R, plan: SchedulerOutput[R]) -> bool:
        """Finds pages for a request that is being admitted.

        It preempts only while no request runs. Waiting would then deadlock: no running request will free a page, and
        the next stage may need this request before it reads from a blocked stream.
        """
        queues = self._queues
        while True:
            has_pages = self._kv.grow(request) if request.reservation else self._reserve(request)
            if has_pages:
                return True
            later = [other for other in queues.ready + queues.waiting_for_chunk if other.key > request.key]
            holders = [other for other in later + queues.blocked if other.reservation]
            if queues.running or self._in_flight or not holders:
                return False
            self._preempt(max(holders, key=sort_key), plan)

    def _reserve(self, request: R, prefetch: bool = False) -> bool:
        return self._kv.reserve(request, spare=lambda needed: self._spare_pages(needed, prefetch))

    def _spare_pages(self, needed: int, prefetch: bool) -> int:
        """Returns how many pages must stay available for the admitted requests, when another takes `needed`.

        A prefetch, which imports pages beyond the current batch, must leave every page that they may still need.
        An ordinary admission must leave each of them one more page for each group of layers.
        """
        queues = self._queues
        groups = len(self.limits.windows)
        if not prefetch and needed + groups * queues.num_admitted <= self.pool.available:
            return 0
        admitted = queues.running + queues.ready + queues.loading
        growths = [other.final_pages - other.num_pages for other in admitted if other.job.max_new_tokens]
        if prefetch:
            return sum(growths)
        return groups * sum(growth > 0 for growth in growths)

    def _grow_or_preempt(self, request: R, plan: SchedulerOutput[R]) -> bool:
        """Finds pages for a running request's next step, and preempts if necessary.

        It is called for the requests in priority order, so a victim is never one that this step has already taken.
        """
        queues = self._queues
        while request.state is State.RUNNING:
            if self._kv.grow(request):
                return True
            paused = [other for other in queues.waiting_for_chunk + queues.blocked if other.reservation]
            victim = max(queues.running[-1:] + queues.ready[-1:] + paused, key=sort_key)
            if victim is request and queues.loading and queues.loading[-1].key > request.key:
                break  # the right victim is still loading, and a read cannot be stopped
            if self._in_flight:  # that step may write to the victim's pages, and may free other pages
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
        if victim.state in (State.RUNNING, State.READY):  # a paused stream stays in its state
            self._queues.move(victim, State.PREEMPTED)
