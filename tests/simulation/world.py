"""The real router, mailboxes, schedulers, pools and handoff, on a virtual clock with a fake transport and model."""

import heapq
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

from omni_backend.config.graph import build_graph
from omni_backend.config.roles import KINDS, Role
from omni_backend.config.settings import StageConfig, TransferConfig
from omni_backend.engine.core import StageCore
from omni_backend.engine.mailbox import Mailboxes
from omni_backend.errors import Code, RequestError
from omni_backend.executor.interface import Identity
from omni_backend.executor.result import Result
from omni_backend.kv.groups import LayerGroup
from omni_backend.kv.layout import Layout
from omni_backend.kv.pool import PagePool
from omni_backend.kv.states import STATE_GROUP, StateLayout, StatePart
from omni_backend.messages import AudioOutput, Commands, ImageOutput, Output, Poll, Reply, Status, TextOutput
from omni_backend.pipeline.replicas import ReplicaId, Replicas
from omni_backend.pipeline.router import Router
from omni_backend.scheduler import Scheduler
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.request import State
from omni_backend.transfer.fingerprint import checkpoint_in
from omni_backend.transfer.streams import WINDOW
from omni_backend.transfer.ticket import Shard
from tests.simulation.model import TENSOR_ROLES, Task, expected, expected_sounds, state_pages

TICK = 0.25
TRANSFER = TransferConfig(transfer_timeout=3, kv_lease_duration=2)
PIPELINES = KINDS | {
    "speech": {"ar": Role.GENERATE, "tts": Role.SPEAK},
    "speech-split": {"prefill": Role.PREFILL, "decode": Role.DECODE, "tts": Role.SPEAK},
    "tensors": {"encoder": Role.ENCODE, "diffusion": Role.DIFFUSE, "vae": Role.RENDER},
    "omni": {"thinker": Role.GENERATE, "talker": Role.TALK, "code2wav": Role.VOCODE},
    "tts": {"talker": Role.SYNTHESIZE, "code2wav": Role.VOCODE},
}
LIMITS = {"block_size": 2, "max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 99}


@dataclass
class Weather:
    """How likely each fault is, for one message or read."""

    drop: float = 0
    repeat: float = 0
    delay: float = 0  # for longer than a lease or a timeout, at worst
    read_error: float = 0
    stuck_read: float = 0
    model_error: float = 0


def cause_of_end(result):
    if result.error:
        return "a fault"
    return "a stop" if result.done or result.then else None


def layout_of(limits):
    """Each group has one layer. A recurrent layer comes last, and each of its heads fills a page."""
    layers = tuple(range(len(limits.windows)))
    layout = Layout(layers, 1, 1, limits.block_size, "float32")
    if any(limits.windows) or limits.state_pages:
        layout = replace(layout, groups=tuple(LayerGroup((layer,), limits.windows[layer]) for layer in layers))
    if limits.state_pages:
        state = StateLayout((len(layers),), (StatePart(heads=limits.state_pages, size=2 * limits.block_size),))
        layout = replace(layout, layers=layers + state.layers, state=state)
    return layout


class Process:
    """One life of a stage's process, with its mailboxes and its link to the router."""

    def __init__(self, world, index):
        self.world = world
        self.index = index
        self.replica_id = world.replica_ids[index]
        self.alive = True
        self.retiring = False
        self.frozen_until = 0
        self.incarnation = next(world.numbers)
        self.mailboxes = Mailboxes(self.incarnation)
        self._received = 0
        self._commands = count()
        self._outbox = []
        self.mailboxes.poll(Poll("router", 0, opening=True), lambda reply: self._poll(), world.now)

    def later(self, delay, action, *arguments):
        """Something that happens in this process, if it is still there and once it is not frozen."""

        def happen():
            if self.alive and self.world.now < self.frozen_until:
                self.world.later(self.frozen_until - self.world.now, happen)
            elif self.alive:
                action(*arguments)
                self._carry_on()
                for respond, reply in self.mailboxes.due(self.world.now):
                    respond(reply)
                self.check()

        self.world.later(delay, happen)

    # The link to the router. It may repeat commands and lose replies, but keeps their order.

    def command(self, command):
        self._outbox.append(command)
        if len(self._outbox) == 1:
            self.later(self.world.latency(), self._receive)

    def _receive(self):
        call = Commands("router", next(self._commands), self._outbox)
        self._outbox = []
        self._obey(call)
        if self.world.chance("repeat"):
            self.later(self.world.latency(), self._obey, call)

    def _obey(self, call):
        if self.mailboxes.receive(call, lambda reply: None, self.world.now):
            for command in call.commands:
                self.handle_command(command)

    def _post(self, caller, event):
        self.mailboxes.post(caller, event, urgent=True)

    def _poll(self):
        def respond(reply):
            self.world.later(self.world.latency(), arrive, reply)

        def arrive(reply):
            if self.world.connected[self.index] is self and not self.world.chance("drop"):
                self._received += len(reply.events)
                self.world.sender = self
                for event in reply.events:
                    self.world.on_event(self.replica_id, event)
                self.tell_news()
            self._poll()

        self.later(0, lambda: self.mailboxes.poll(Poll("router", self._received), respond, self.world.now))

    def tell_news(self):
        status = Status.RETIRING if self.retiring else Status.SERVING
        self.world.router.update_replica(self.replica_id, Reply(0, True, status=status, **self.news()))


class Stage(Process):
    """A model's stage. It is its own connector and control channel."""

    carries_pages = False

    def __init__(self, world, index, name, role):
        super().__init__(world, index)
        self.name = name
        self.role = role
        incarnation = self.incarnation
        self.size = world.limits.block_size
        self.address = f"{name} {incarnation}".encode()
        self.memory = [[None] * self.size for _ in range(world.pages[self.replica_id.stage] if role.paged else 0)]
        self.pool = PagePool(len(self.memory))
        limits = replace(world.limits, hands_over=role.produces) if role.paged else replace(world.limits, state_pages=0)
        self.layout = layout = layout_of(limits)
        shards = (Shard.of(0, layout, len(self.memory), self.address),)
        identity = Identity(f"{name} {index}", incarnation, role, world.fingerprint, layout, shards, world.cpu_of(role))
        overlap = world.limits.overlap and role.paged and role not in (Role.DENOISE, *TENSOR_ROLES)
        scheduler = world.scheduler_class(
            self.pool, replace(limits, overlap=overlap, saturation=None if overlap else world.limits.saturation)
        )
        self.core = StageCore(identity, scheduler, self, self, TRANSFER, self._post, world.record, world.mint)
        self.writers = {}  # the pages that each step and read under way may write to
        self.pages_read = 0
        self._wake_at = None
        self._steps = []
        self._ended = {}
        world.peers[self.address] = self
        self.later(0, self._tick)

    def check(self):
        assert sum(self.pool.counts().values()) == self.pool.size, "the pages do not add up"
        for stream, endpoint in self.core.outboxes._boxes.items():
            # An attempt that goes on from delivered tokens makes all their chunks in its first step.
            entry = self.core.scheduler.requests.get(stream)
            assert not entry or len(endpoint.chunks) <= WINDOW + len(entry.add.delivered), "a buffer grows"
        assert all(len(endpoint.chunks) <= WINDOW for endpoint in self.core.inboxes._boxes.values()), "a buffer grows"
        written = [page for pages in self.writers.values() for page in pages]
        assert len(written) == len(set(written)), "a page has two writers"
        for page in written:
            owners = [each for each in self.pool._live.values() if page in each.pages]
            assert len(owners) == 1, "a page that is being written is free, or another request has it"
            assert page not in self.pool._hash_of, "a page that is being written is in the cache"

    @property
    def idle(self):
        return self.core.idle and not self._outbox

    @property
    def has_leaked(self):
        return self.pool.available != self.pool.size

    def news(self):
        scheduler = self.core.scheduler
        fingerprint = self.core.identity.fingerprint
        return {"requests": len(scheduler.requests), "cache_tokens": scheduler.cache_tokens, "fingerprint": fingerprint}

    def handle_command(self, command):
        if entry := self.core.handle_command("router", command, self.world.now):
            self.later(self.world.quick(), self._prepare, entry)

    # What the engine's threads do.

    def _prepare(self, entry):
        self.core.prepared(entry, *Task.prepare(entry.add, self.role), self.world.now)

    def _tick(self):
        self.core.tick(self.world.now)
        if self.core.is_stuck_on_quarantine(self.world.now):
            self.world.seen["choked"] += 1
            self.world.end(self)
        self.later(TICK, self._tick)

    def _carry_on(self):
        while self.alive and self.core.can_plan:
            plan = self.core.plan(self.world.now)
            assert sum(scheduled.cost for scheduled in plan.scheduled) <= self.world.limits.max_num_batched_tokens
            assert len(plan.scheduled) <= self.world.limits.max_running
            self.world.seen["preemptions put off"] += plan.stalled
            if not plan.scheduled:
                if plan.preempted:
                    self.later(0, bool)
                elif plan.retry_at not in (None, self._wake_at):
                    self._wake_at = plan.retry_at
                    self.later(plan.retry_at - self.world.now + 1e-9, bool)
                break
            self._steps.append(plan.scheduled)
            self._note_writes()
            if len(self._steps) == 1:
                self.later(self.world.step_seconds(), self._finish_step)

    def _places(self, scheduled):
        """The page and the slot of each token that it writes."""
        groups = len(self.layout.windows)
        for seq in scheduled.seqs:
            for at in range(seq.start, seq.start + len(seq.tokens)):
                for group in range(groups):
                    yield seq.pages[at // self.size * groups + group], at % self.size
            _, target = state_pages(seq)
            for page in target:
                yield page, 0

    def _note_writes(self):
        pages = {(each.request_id, page) for step in self._steps for each in step for page, _ in self._places(each)}
        self.writers["step"] = [page for _, page in pages]
        if not self._steps:
            del self.writers["step"]

    def _finish_step(self):
        step = self._steps.pop(0)
        ended = self._ended
        results = [self._run(scheduled, ended.get(scheduled.request_id)) for scheduled in step]
        causes = map(cause_of_end, results)
        self._ended = {each.request_id: cause for each, cause in zip(step, causes, strict=True)} if self._steps else {}
        self._note_writes()
        if self._steps:
            self.later(self.world.step_seconds(), self._finish_step)
        for delivery in self.core.complete(step, results, self.world.now):
            post = self.mailboxes.post_text if isinstance(delivery.output, TextOutput) else self.mailboxes.post
            post("router", Output(delivery.entry.id, delivery.output, delivery.stats), True)

    def _run(self, scheduled, cause):
        """As the worker does. A step that was launched before its request had ended still writes to the pages."""
        entry = self.core.scheduler.requests[scheduled.request_id]
        if cause or (entry.state is State.DRAINING and scheduled.seqs and scheduled.seqs[0].pending):
            self.world.seen[f"{cause or 'a cancel'} met a step in flight"] += 1
            for page, slot in self._places(scheduled):
                self.memory[page][slot] = "junk"
            return Result()
        if self.world.chance("model_error"):
            return Result(error=RequestError(Code.INTERNAL, "the model failed"))
        if scheduled.seqs and scheduled.seqs[0].start:
            source, _ = state_pages(scheduled.seqs[0])
            self.world.seen["a snapshot was shared"] += bool(source) and self.pool._references[source[0]] > 1
        return entry.task.run(scheduled, self.memory, self.layout)

    # The connector.

    def export(self, ticket):
        return self.world.tamper(ticket)

    def send(self, address, message):
        peer = self.world.peers[address]
        world = self.world
        if not peer.alive and world.rng.random() < 0.5:  # a transport does not always notice
            self.later(world.quick(), lambda: self.core.imports.peer_lost(address, world.now))
        for _ in range((not world.chance("drop") and not world.intercept(message)) + world.chance("repeat")):
            peer.later(world.latency(), lambda: peer.core.message_received(self.address, message, world.now))

    def read(self, ticket, pages):
        """Pages land one by one, whatever has become of them or of their request in the meantime."""
        peer = self.world.peers[ticket.shards[0].address]
        world = self.world
        pages = list(pages)
        self.writers[ticket.transfer_id] = [move.ours for move in pages]

        def land():
            failed = not peer.alive or world.chance("read_error")
            move = pages.pop()
            theirs = ticket.state[move.state_index] if move.group == STATE_GROUP else move.theirs
            self.memory[move.ours] = ["junk"] * self.size if failed else list(peer.memory[theirs])
            self.pages_read += 1
            if pages and not failed:
                self.later(world.quick(), land)
            else:
                del self.writers[ticket.transfer_id]
                self.core.imports.read_ended(ticket.transfer_id, "broken" if failed else None, world.now)

        self.later(world.read_seconds(), land)


class Call:
    """A client. It checks what it gets."""

    def __init__(self, world, query):
        self.world = world
        self.query = query
        self.started = world.now
        self.outputs = [[] for _ in range(query.params.n)]
        self.sounds = [[] for _ in range(query.params.n)]
        self.outcome = self.request = None
        self.checkpoints = {}

    def start_over(self):
        assert not self.query.stream, "a client cannot take back what it has had"
        self.world.seen["started over on a new checkpoint"] += 1
        self.outputs = [[] for _ in self.outputs]
        self.sounds = [[] for _ in self.sounds]
        self.checkpoints = {}

    def output(self, index, stage, payload, last):
        assert self.outcome is None, "an output came after the end"
        if isinstance(payload, TextOutput | ImageOutput | AudioOutput):
            checkpoint = checkpoint_in(self.world.sender.core.identity.fingerprint)
            assert self.checkpoints.setdefault(stage, checkpoint) == checkpoint, "one answer has two checkpoints"
        if isinstance(payload, TextOutput | ImageOutput):
            self.outputs[index] += payload.tokens if isinstance(payload, TextOutput) else [payload.file]
        elif isinstance(payload, AudioOutput):
            self.sounds[index].append(payload.samples)
            right = expected_sounds(self.query, index, self.world.talks)
            assert self.sounds[index] == right[: len(self.sounds[index])], "a sound is wrong, lost or repeated"

    def finish(self, stats):
        self.stats = stats
        self._end("completed")
        assert self.outputs == [expected(self.query, index) for index in range(len(self.outputs))], "a wrong answer"
        for index, sounds in enumerate(self.sounds):
            assert sounds == expected_sounds(self.query, index, self.world.talks), "the sound was cut short"

    def fail(self, error):
        self._end(error.message)
        for index, outputs in enumerate(self.outputs):
            assert outputs == expected(self.query, index)[: len(outputs)], "a wrong part of an answer"

    def say(self, text, last=False):
        if self.request:
            was_parked = any(each.is_parked for each in self.request.stage_requests)
            self.world.seen["a parked request went on"] += was_parked
            self.world.router.add_text(self.request, text, last)

    def cancel(self):
        if self.request:
            self.world.router.fail(self.request, RequestError(Code.CANCELLED, "cancelled"))

    def _end(self, outcome):
        assert self.outcome is None, "a request ended twice"
        assert self.world.now <= self.started + (self.query.params.timeout or 60) + TICK + 1e-6, "a deadline was missed"
        self.outcome = outcome
        self.ended = self.world.now


class World:
    def __init__(
        self,
        kind="image",
        seed=0,
        pages=(32, 32),
        weather=None,
        replicas=(1, 1, 1),
        order=Scheduler,
        cpus=("", ""),
        graph=None,
        **limits,
    ):
        """`stages` has each stage's first replica, and then the others. `cpus` are the paged stages' and the rest's.

        A `graph` takes the place of the `kind`.
        """
        if graph is None:
            roles = PIPELINES[kind]
            graph = build_graph(dict.fromkeys(roles, StageConfig()), roles, edges=(), outputs={}, kind=None)
        self.cpu_of = lambda role: cpus[not role.paged]
        self.rng = random.Random(seed)
        self.weather = weather or Weather()
        self.now = 0.0
        self.limits = Limits(**LIMITS | {"max_queue_size": 99, "max_rows_per_request": 3} | limits)
        self.pages = pages
        self.numbers = count(1)
        self.peers = {}
        self.calls = []
        self.seen = Counter()
        self._agenda = []
        self._roles = [(name, node.role) for name, node in graph.nodes.items()]
        self.scheduler_class = order
        self.fingerprint = "first-format"
        self.sender = None  # the stage whose events the router is handling
        self.talks = kind == "omni"
        stages = [Replicas(*role, self.limits.max_num_seqs + self.limits.max_queue_size) for role in self._roles]
        self.replica_ids = [
            ReplicaId(at, n) for n in range(max(replicas)) for at in range(len(stages)) if n < replicas[at]
        ]
        self.router = Router(graph, stages, 60, self.send, self.mint)
        self.stages = [None] * len(self.replica_ids)
        self.connected = [None] * len(self.replica_ids)
        for index, replica_id in enumerate(self.replica_ids):
            stages[replica_id.stage].add(replica_id.replica)
            self._start(index)
        self._tick()

    # A test may replace these five.

    def step_seconds(self):
        return self.rng.uniform(0.001, 0.05)

    def read_seconds(self):
        return self.rng.uniform(5, 20) if self.chance("stuck_read") else self.latency()

    def tamper(self, ticket):
        return ticket

    def intercept(self, message):
        """True loses the message."""
        return False

    def latency(self):
        return self.rng.uniform(0, self.rng.choice((0.5, 4, 9))) if self.chance("delay") else self.quick()

    def quick(self):
        return self.rng.random() * 0.01

    def chance(self, fault):
        return self.rng.random() < getattr(self.weather, fault)

    def mint(self):
        return f"id{next(self.numbers)}"

    def record(self, metric, value, **labels):
        self.seen[metric.name] += value

    def later(self, delay, action, *arguments):
        heapq.heappush(self._agenda, (self.now + delay, next(self.numbers), action, arguments))

    def send(self, replica_id, command):
        self.connected[self.replica_ids.index(replica_id)].command(command)

    def on_event(self, replica_id, event):
        self.router.on_event(replica_id, event, self.now)

    def new_stage(self, index, name, role):
        return Stage(self, index, name, role)

    def submit(self, query):
        call = Call(self, query)
        self.calls.append(call)
        try:
            call.request = self.router.submit(query, call, self.now)
        except RequestError as error:
            call.fail(error)
        return call

    def kill(self, index, down_for=0.5):
        self.end(self.stages[index], down_for)

    def end(self, stage, down_for=0.5):
        if stage.alive and stage is self.stages[stage.index]:
            self.later(self.quick(), self._notice, stage.index, down_for)
        stage.alive = False

    def reload(self, index, overlap=1.0):
        """The old life goes on beside the new one, with its requests, its pages and its peers."""
        if (old := self.stages[index]).alive:
            self.disconnect(index, died=False)
            self._start(index)
            self.later(overlap, self.end, old)
            self.seen["reloads"] += 1

    def drain_and_reload(self, index, patience=1.0):
        """As where two copies do not fit."""
        old = self.stages[index]
        deadline = self.now + patience

        def look():
            if old.alive and old is self.stages[index] and (old.idle or self.now > deadline):
                old.alive = False
                self._notice(index, 0.5, died=False)
                self.seen["drained reloads"] += 1
            elif old.alive and old is self.stages[index]:
                self.later(0.05, look)

        if old.alive:
            old.retiring = True
            old.tell_news()
            look()

    def roll_out(self, new_checkpoint=True):
        """Rolls out a new checkpoint, or else a new format of pages. The replicas take it up in any order."""
        checkpoint = self.mint() if new_checkpoint else checkpoint_in(self.fingerprint)
        self.fingerprint = f"{checkpoint}-{self.mint()}"
        self.seen["new checkpoints"] += new_checkpoint
        for index in range(len(self.stages)):
            self.later(self.rng.uniform(0, 0.5), self.reload, index, self.rng.uniform(0, 1))

    def run_until(self, condition, seconds=100):
        deadline = self.now + seconds
        while not condition():
            self.now, _, action, arguments = heapq.heappop(self._agenda)
            assert self.now <= deadline, "something hangs or leaks"
            action(*arguments)

    def run_for(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self._agenda[0][0] > end, seconds)

    def settle(self, seconds=100):
        """Runs until every request has ended and nothing is left of any."""
        router = self.router

        def is_idle():
            has_requests = router.stage_requests or router._awaiting_text
            return not has_requests and all(stage.alive and stage.idle for stage in self.stages)

        self.run_until(is_idle, seconds)
        assert all(call.outcome for call in self.calls), "a request never ended"
        assert not any(stage.has_leaked for stage in self.stages), "pages leaked"
        assert not self.router.admitted and not any(self.router._unsent), "the router has kept a request"
        assert not any(self.router.replica(replica_id).own for replica_id in self.replica_ids), (
            "the router has lost count"
        )

    def disconnect(self, index, died):
        self.connected[index] = None
        self.router.stage_down(self.replica_ids[index], died)

    def _notice(self, index, down_for, died=True):
        self.disconnect(index, died)
        self.later(down_for, self._start, index)

    def _start(self, index):
        name, role = self._roles[self.replica_ids[index].stage]
        self.stages[index] = self.connected[index] = self.new_stage(index, name, role)
        self.stages[index].tell_news()
        self.router.stage_up(self.replica_ids[index])

    def _tick(self):
        self.router.tick(self.now)
        self.later(TICK, self._tick)
