"""Simulates a few replicas on a virtual clock.

The router, the stage cores and the schedulers are the real ones. Measured step times stand in for the model.
"""

import heapq
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from math import ceil, inf
from typing import Any

from omni_backend.config.graph import graph_of
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import PipelineConfig, TransferConfig
from omni_backend.engine.core import Entry, StageCore
from omni_backend.errors import RequestError, StartError
from omni_backend.executor.interface import Identity
from omni_backend.executor.result import Result
from omni_backend.kv.groups import LayerGroup
from omni_backend.kv.layout import Layout
from omni_backend.kv.pool import PagePool
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.messages import Command, Output
from omni_backend.pipeline.replicas import ReplicaId, Replicas
from omni_backend.pipeline.router import Router
from omni_backend.plan.times import Times, seconds_at, size_of
from omni_backend.scheduler import Scheduler
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import RequestSpec
from omni_backend.transfer.connector import Moves
from omni_backend.transfer.control import ControlMessage
from omni_backend.transfer.ticket import Shard, Ticket

# A request is simulated in at most this many steps. If it has more, each simulated step stands for several real ones.
MAX_STEPS = 16
# Random arrivals go on for at least this many requests, and for at least this many times a request's latency.
MIN_ARRIVALS = 600
MIN_LATENCIES = 6
ROUNDS = 3  # each client's requests that are measured, after one for warm-up
UNBOUNDED = 1 << 30


class _Replica:
    """Simulates one replica of a stage.

    It also stands in for the control channel and the connector of its `StageCore`, and both take no time.
    """

    carries_pages = False

    def __init__(self, simulation: "Simulation", replica_id: ReplicaId, timed: bool) -> None:
        self.simulation = simulation
        self.replica_id = replica_id
        self.timed = timed
        self.address = simulation.new_id().encode()
        self.times = simulation.times.stages[replica_id.stage]
        self.role = simulation.pipeline.role(self.times.name)
        # A stage that both prefills and decodes samples its first token in the prefill.
        self.tokens_from_prefill = 1 if self.role is Role.GENERATE else 0
        real_steps = 0 if self.role.produces else simulation.times.steps - self.tokens_from_prefill
        self.steps = min(real_steps, MAX_STEPS if timed else 1)
        self.stride = real_steps / self.steps if real_steps else 1  # the real steps in a simulated one
        self.core = self._make_core(real_steps)
        self.stepping = False
        self.wake_at = -1.0

    def _limits(self) -> Limits:
        config = self.simulation.pipeline.stages[self.times.name]
        token_budget = self.times.max_num_batched_tokens
        if self.role is Role.GENERATE:  # each of the real steps in a simulated one could prefill a full budget
            token_budget = int(token_budget * self.stride)
        return Limits(
            block_size=self.simulation.times.block_size,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=token_budget,
            max_model_len=UNBOUNDED,
            max_queue_size=UNBOUNDED,
            max_rows_per_request=UNBOUNDED,
            enable_prefix_caching=config.enable_prefix_caching,
            admission_wait=config.admission_wait_ms / 1000 if self.timed else 0.0,
            step_execution=config.step_execution,
            saturation=self.times.saturation,
            windows=self.times.windows or (None,),
            state_pages=self.times.state_pages,
            hands_over=self.role.produces,
        )

    def _make_core(self, real_steps: int) -> StageCore:
        limits = self._limits()
        seqs = self.simulation.seqs(0)
        real = self._request_spec(seqs, real_steps)
        shortened = self._request_spec(seqs, self.steps)
        try:
            replace(limits, max_num_batched_tokens=self.times.max_num_batched_tokens).check(real, self.times.pages)
        except RequestError as error:
            raise StartError(f"stage {self.times.name} cannot take the request: {error}") from None
        # The pool is scaled so that it holds as many shortened requests as the real pool holds real ones. That counts
        # what a request holds while it decodes, without the pages that a chunk or a snapshot needs for a step or two.
        held = replace(limits, max_num_batched_tokens=1, enable_prefix_caching=False).final_pages
        pool = PagePool(max(self.times.pages * held(shortened) // held(real), limits.final_pages(shortened)))
        groups = tuple(LayerGroup((layer,), window) for layer, window in enumerate(self.times.windows))
        layers = tuple(range(len(limits.windows)))
        layout = Layout(layers, heads=1, head_dim=1, block_size=limits.block_size, dtype="float32", groups=groups)
        shards = (Shard.of(0, layout, pool.size, b""),)
        identity = Identity(self.address.decode(), 1, self.role, "", layout, shards)
        scheduler = Scheduler[Entry](pool, limits)
        return StageCore(identity, scheduler, self, self, TransferConfig(), self._post, _ignore, self.simulation.new_id)

    def _request_spec(self, seqs: tuple[SequenceSpec, ...], steps: int) -> RequestSpec:
        lengths = tuple(len(seq.tokens) for seq in seqs)
        if self.role is Role.DENOISE:
            return RequestSpec(seqs, imported=lengths, step_tokens=self.simulation.times.step_tokens, steps=steps)
        imported = (lengths[0] - 1,) if self.role.consumes else None
        return RequestSpec(seqs, imported=imported, max_new_tokens=steps + self.tokens_from_prefill)

    def later(self, delay: float, action: Callable[..., object], *arguments: Any) -> None:
        """Runs `action` after `delay`, and then wakes this replica's loop."""

        def happen() -> None:
            action(*arguments)
            if not self.stepping:
                self.stepping = True
                self.simulation.later(0, self._step, late=self.timed)

        self.simulation.later(delay, happen)

    def handle_command(self, command: Command) -> None:
        now = self.simulation.now
        entry = self.core.handle_command("", command, now)
        if entry:
            seqs = entry.add.seqs or self.simulation.seqs(entry.add.query.seed)
            self.core.prepared(entry, self._request_spec(seqs, self.steps), count(1), now)

    def _post(self, caller: str, event: Any, delay: float = 0) -> None:
        simulation = self.simulation
        simulation.later(delay, lambda: simulation.router.on_event(self.replica_id, event, simulation.now))

    def _step(self) -> None:
        plan = self.core.plan(self.simulation.now)
        self.stepping = bool(plan.scheduled)
        if plan.scheduled:
            seconds = 0.0
            if self.timed:
                self.simulation.batch_sizes.append(len(plan.scheduled))
                seconds = self._seconds(plan.scheduled)
            self.simulation.later(seconds, partial(self._complete, plan.scheduled))
        elif plan.preempted:
            self.later(0, _ignore)
        elif plan.retry_at is not None and plan.retry_at != self.wake_at:
            self.wake_at = plan.retry_at
            self.later(plan.retry_at - self.simulation.now + 1e-9, _ignore)

    def _seconds(self, step: Sequence[ScheduledRequest]) -> float:
        times = self.times
        prompt_tokens, requests = size_of(step, self.role)
        seconds = self.stride * seconds_at(times.step, requests) if requests else 0.0
        if prompt_tokens:
            curve = times.prefill or times.step
            passes = ceil(prompt_tokens / times.max_num_batched_tokens)
            # A step that both prefills and decodes reads the weights only once.
            # That time is estimated as the shorter of the two curves' first points.
            shared = min(curve[0][1], times.step[0][1]) if requests else 0
            seconds += passes * (seconds_at(curve, prompt_tokens / passes) - shared)
        return seconds

    def _result(self, scheduled: ScheduledRequest) -> Result:
        if not scheduled.catches_up:
            return Result()
        token = None if self.role is Role.DENOISE or self.role.produces else 0
        steps_done = next(self.core.scheduler.requests[scheduled.request_id].task)
        return Result(token, steps_done >= self.steps + self.tokens_from_prefill)

    def _complete(self, step: Sequence[ScheduledRequest]) -> None:
        results = [self._result(scheduled) for scheduled in step]
        render_seconds = 0.0  # rendering occupies the device, so the next step waits for it
        for delivery in self.core.complete(step, results, self.simulation.now):
            if self.timed:
                render_seconds += self.times.render_seconds
            self._post("", Output(delivery.entry.id, None, delivery.stats), render_seconds)
        self.simulation.later(render_seconds, self._step, late=self.timed)

    def export(self, ticket: Ticket) -> Ticket:
        return ticket

    def read(self, ticket: Ticket, pages: Moves) -> None:
        self.simulation.read_sizes.append(len(pages) * self.times.page_bytes)
        self.later(0, self.core.imports.read_ended, ticket.transfer_id, None, self.simulation.now)

    def send(self, address: bytes, message: ControlMessage) -> None:
        peer = self.simulation.peers[address]
        peer.later(0, peer.core.message_received, self.address, message, self.simulation.now)


def _ignore(*arguments: Any, **labels: Any) -> None:
    pass


class _Call:
    """Receives the router's events for one simulated request."""

    output = staticmethod(_ignore)
    start_over = staticmethod(_ignore)

    def __init__(self, done: Callable[[], None]) -> None:
        self._done = done

    def finish(self, stats: object) -> None:
        self._done()

    def fail(self, error: RequestError) -> None:
        raise StartError(f"a simulated request failed: {error}")


class Simulation:
    """Simulates a pipeline for one run. No failures are simulated, so there are no timeouts or queue limits."""

    def __init__(self, pipeline: PipelineConfig, times: Times, replicas: Sequence[int], timed: Collection[int]) -> None:
        """`replicas` has each stage's count. Only the stages whose indices are in `timed` take any time."""
        self.pipeline = pipeline
        self.times = times
        self.now = 0.0
        self.batch_sizes: list[int] = []  # the requests in each timed step
        self.read_sizes: list[int] = []  # the bytes of each KV read
        self._numbers = count(1)
        self._events: list[tuple[float, bool, int, Callable[[], object]]] = []
        by_cache = pipeline.routing == "cache"
        stages = [Replicas(name, pipeline.role(name), UNBOUNDED, by_cache) for name in pipeline.stages]
        self._replicas: dict[ReplicaId, _Replica] = {}
        for stage, amount in enumerate(replicas):
            for number in range(amount):
                replica_id = ReplicaId(stage, number)
                self._replicas[replica_id] = _Replica(self, replica_id, timed=stage in timed)
                stages[stage].add(number).up = True
        self.peers = {replica.address: replica for replica in self._replicas.values()}
        self.router = Router(graph_of(pipeline), stages, inf, self._send, self.new_id)

    def new_id(self) -> str:
        return f"{next(self._numbers):09}"

    def seqs(self, number: int) -> tuple[SequenceSpec, ...]:
        """Makes up a request's sequences. Each has a prefix that all requests share, and then tokens of its own."""
        seqs = []
        for index, lengths in enumerate(self.times.rows):
            shared = (-index,) * lengths.shared
            own = (number + 1,) * lengths.own
            seqs.append(SequenceSpec(shared + own))
        return tuple(seqs)

    def later(self, delay: float, action: Callable[[], object], late: bool = False) -> None:
        """Schedules an action.

        A `late` action runs after all others that are due at the same time, so that requests which arrive together
        share a step.
        """
        heapq.heappush(self._events, (self.now + delay, late, next(self._numbers), action))

    def with_clients(self, clients: int) -> tuple[float, list[float]]:
        """Runs clients that each ask again as soon as they are answered. Returns requests a second, and latencies."""
        latencies: list[list[float]] = [[] for _ in range(clients)]
        unfinished = set(range(clients))

        def ask(client: int) -> None:
            self.later(0, lambda: self._submit(partial(answered, client)))

        def answered(client: int, latency: float) -> None:
            latencies[client].append(latency)
            if len(latencies[client]) > ROUNDS:
                unfinished.discard(client)
            ask(client)

        for client in range(clients):
            ask(client)
        self._run(until=lambda: not unfinished)
        warm = [each[1:] for each in latencies]
        rate = sum(len(each) / sum(each) for each in warm)
        return rate, [latency for each in warm for latency in each]

    def at_rate(self, rate: float) -> list[float]:
        """Runs random arrivals, and returns their latencies. The first third is left out as warm-up."""
        rng = random.Random(0)
        latencies: list[float] = []

        def arrive() -> None:
            self._submit(latencies.append)
            self.later(rng.expovariate(rate), arrive)

        arrive()
        self._run(until=lambda: len(latencies) >= MIN_ARRIVALS and self.now >= MIN_LATENCIES * latencies[-1])
        return latencies[len(latencies) // 3 :]

    def _send(self, replica_id: ReplicaId, command: Command) -> None:
        replica = self._replicas[replica_id]
        replica.later(0, replica.handle_command, command)

    def _submit(self, report_latency: Callable[[float], None]) -> None:
        query = Query(self.pipeline.params(), next(self._numbers))
        started = self.now
        self.router.submit(query, _Call(lambda: report_latency(self.now - started)), started)

    def _run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now, _, _, action = heapq.heappop(self._events)
            action()
