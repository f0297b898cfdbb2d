"""A few replicas on a virtual clock: the real router, cores and schedulers, with step times in place of a model."""

import heapq
import random
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count
from math import ceil, inf
from typing import Any

from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import PipelineConfig, TransferConfig
from omni_backend.engine.core import Entry, StageCore
from omni_backend.errors import RequestError, StartError
from omni_backend.executor.interface import Identity
from omni_backend.executor.result import Result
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

MAX_STEPS = 16  # of a request. With more, a simulated step stands for several.
ARRIVALS = 600  # random arrivals go on for at least so many requests
LIFETIMES = 6  # and for at least so many latencies
ROUNDS = 3  # of each client, after its first
UNBOUNDED = 1 << 30


class _Replica:
    """It is its own channel and connector, whose reads take no time."""

    carries_pages = False

    def __init__(self, cell: "Cell", replica_id: ReplicaId, timed: bool) -> None:
        self.cell = cell
        self.replica_id = replica_id
        self.timed = timed
        self.address = cell.mint().encode()
        self.times = cell.times.stages[replica_id.stage]
        size = cell.times.block_size
        self.role = cell.pipeline.role(self.times.name)
        config = cell.pipeline.stages[self.times.name]
        self.first = int(self.role is Role.GENERATE)  # its first token comes with the prompt
        steps = 0 if self.role.produces else cell.times.steps - self.first
        self.steps = min(steps, MAX_STEPS if timed else 1)
        self.stride = steps / self.steps if steps else 1
        limits = Limits(
            size,
            config.max_num_seqs,
            int(self.times.max_num_batched_tokens * (self.stride if self.first else 1)),
            max_model_len=UNBOUNDED,
            max_queue_size=UNBOUNDED,
            max_rows_per_request=UNBOUNDED,
            enable_prefix_caching=config.enable_prefix_caching,
            admission_wait=config.admission_wait_ms / 1000 * timed,
            step_execution=config.step_execution,
            saturation=self.times.saturation,
        )
        whole, shortened = (self._job(cell.seqs(0), each) for each in (steps, self.steps))
        try:
            limits.check(whole, self.times.pages)
        except RequestError as error:
            raise StartError(f"stage {self.times.name} cannot take the request: {error}") from None
        # As many shortened answers fit in the pool as whole ones would.
        pool = PagePool(self.times.pages * limits.final_pages(shortened) // limits.final_pages(whole))
        layout = Layout((0,), 1, 1, size, "float32")
        identity = Identity(self.address.decode(), 1, self.role, "", layout, (Shard.of(0, layout, pool.size, b""),))
        self.core = StageCore(
            identity, Scheduler[Entry](pool, limits), self, self, TransferConfig(), self._post, _ignore, cell.mint
        )
        self.stepping = False
        self.wake_at = -1.0

    def _job(self, seqs: tuple[SequenceSpec, ...], steps: int) -> RequestSpec:
        lengths = tuple(len(seq.tokens) for seq in seqs)
        if self.role is Role.DENOISE:
            return RequestSpec(seqs, lengths, step_tokens=self.cell.times.step_tokens, steps=steps)
        return RequestSpec(seqs, (lengths[0] - 1,) if self.role.consumes else None, steps + self.first)

    def later(self, delay: float, action: Callable[..., object], *arguments: Any) -> None:
        def happen() -> None:
            action(*arguments)
            if not self.stepping:
                self.stepping = True
                self.cell.later(0, self._step, late=self.timed)

        self.cell.later(delay, happen)

    def handle_command(self, command: Command) -> None:
        if entry := self.core.handle_command("", command, self.cell.now):
            job = self._job(entry.add.seqs or self.cell.seqs(entry.add.query.seed), self.steps)
            self.core.prepared(entry, job, count(1), self.cell.now)

    def _post(self, caller: str, event: Any, delay: float = 0) -> None:
        self.cell.later(delay, lambda: self.cell.router.on_event(self.replica_id, event, self.cell.now))

    def _step(self) -> None:
        plan = self.core.plan(self.cell.now)
        self.stepping = bool(plan.scheduled)
        if plan.scheduled:
            self.cell.batches += [len(plan.scheduled)] * self.timed
            self.cell.later(self._seconds(plan.scheduled) * self.timed, partial(self._complete, plan.scheduled))
        elif plan.preempted:
            self.later(0, _ignore)
        elif plan.retry_at is not None and plan.retry_at != self.wake_at:
            self.wake_at = plan.retry_at
            self.later(plan.retry_at - self.cell.now + 1e-9, _ignore)

    def _seconds(self, step: Sequence[ScheduledRequest]) -> float:
        times = self.times
        (tokens, requests) = size_of(step, self.role)
        seconds = self.stride * seconds_at(times.step, requests) if requests else 0.0
        if tokens:
            curve = times.prefill or times.step
            passes = ceil(tokens / times.max_num_batched_tokens)
            shared = min(curve[0][1], times.step[0][1]) if requests else 0  # the weights are read once for both
            seconds += passes * (seconds_at(curve, tokens / passes) - shared)
        return seconds

    def _complete(self, step: Sequence[ScheduledRequest]) -> None:
        token = None if self.role is Role.DENOISE or self.role.produces else 0
        last = self.steps + self.first
        results = [
            Result(token, next(self.core.scheduler.requests[scheduled.request_id].task) >= last)
            if scheduled.catches_up
            else Result()
            for scheduled in step
        ]
        rendering = 0.0  # it takes the device from the steps
        for delivery in self.core.complete(step, results, self.cell.now):
            rendering += self.times.render_seconds * self.timed
            self._post("", Output(delivery.entry.id, None, delivery.stats), rendering)
        self.cell.later(rendering, self._step, late=self.timed)

    def export(self, ticket: Ticket) -> Ticket:
        return ticket

    def read(self, ticket: Ticket, pages: Moves) -> None:
        self.cell.reads.append(len(pages) * self.times.page_bytes)
        self.later(0, self.core.imports.read_ended, ticket.transfer_id, None, self.cell.now)

    def send(self, address: bytes, message: ControlMessage) -> None:
        peer = self.cell.peers[address]
        peer.later(0, peer.core.message_received, self.address, message, self.cell.now)


def _ignore(*arguments: Any, **labels: Any) -> None:
    pass


class _Call:
    output = staticmethod(_ignore)
    start_over = staticmethod(_ignore)

    def __init__(self, done: Callable[[], None]) -> None:
        self._done = done

    def finish(self, stats: object) -> None:
        self._done()

    def fail(self, error: RequestError) -> None:
        raise StartError(f"a simulated request failed: {error}")


class Cell:
    """For one run. Nothing fails in it, so it needs no ticks, and its queues have no bound."""

    def __init__(self, pipeline: PipelineConfig, times: Times, replicas: Sequence[int], timed: Collection[int]) -> None:
        """The stages that are not `timed` take no time."""
        self.pipeline = pipeline
        self.times = times
        self.now = 0.0
        self.batches: list[int] = []  # the requests in each timed step
        self.reads: list[int] = []  # the bytes of each
        self._numbers = count(1)
        self._agenda: list[tuple[float, bool, int, Callable[[], object]]] = []
        by_cache = pipeline.routing == "cache"
        stages = [Replicas(name, pipeline.role(name), UNBOUNDED, by_cache) for name in pipeline.stages]
        replica_ids = [ReplicaId(stage, number) for stage, amount in enumerate(replicas) for number in range(amount)]
        self._seated = {replica_id: _Replica(self, replica_id, replica_id.stage in timed) for replica_id in replica_ids}
        self.peers = {replica.address: replica for replica in self._seated.values()}
        for replica_id in replica_ids:
            stages[replica_id.stage].add(replica_id.replica).up = True
        self.router = Router(stages, inf, self._send, self.mint)

    def mint(self) -> str:
        return f"{next(self._numbers):09}"

    def seqs(self, number: int) -> tuple[SequenceSpec, ...]:
        seqs = enumerate(self.times.rows)
        return tuple(SequenceSpec((-index,) * seq.shared + (number + 1,) * seq.own) for index, seq in seqs)

    def later(self, delay: float, action: Callable[[], object], late: bool = False) -> None:
        """What is `late` follows all else of its instant, so that requests which come together share a step."""
        heapq.heappush(self._agenda, (self.now + delay, late, next(self._numbers), action))

    def with_clients(self, clients: int) -> tuple[float, list[float]]:
        """Each asks again as soon as it has its answer. Gives requests a second, and the latencies."""
        latencies: list[list[float]] = [[] for _ in range(clients)]
        short = set(range(clients))

        def ask(client: int, latency: float | None = None) -> None:
            latencies[client] += [] if latency is None else [latency]
            if len(latencies[client]) > ROUNDS:
                short.discard(client)
            self.later(0, lambda: self._submit(partial(ask, client)))

        for client in range(clients):
            ask(client)
        self._run(lambda: not short)
        settled = [each[1:] for each in latencies]
        return sum(len(each) / sum(each) for each in settled), [latency for each in settled for latency in each]

    def at_rate(self, rate: float) -> list[float]:
        """The latencies of random arrivals, but for the first third."""
        rng = random.Random(0)
        latencies = list[float]()

        def arrive() -> None:
            self._submit(latencies.append)
            self.later(rng.expovariate(rate), arrive)

        arrive()
        self._run(lambda: len(latencies) >= ARRIVALS and self.now >= LIFETIMES * latencies[-1])
        return latencies[len(latencies) // 3 :]

    def _send(self, replica_id: ReplicaId, command: Command) -> None:
        self._seated[replica_id].later(0, self._seated[replica_id].handle_command, command)

    def _submit(self, done: Callable[[float], None]) -> None:
        query = Query(self.pipeline.params(), next(self._numbers))
        started = self.now
        self.router.submit(query, _Call(lambda: done(self.now - started)), started)

    def _run(self, done: Callable[[], bool]) -> None:
        while not done():
            self.now, _, _, action = heapq.heappop(self._agenda)
            action()
