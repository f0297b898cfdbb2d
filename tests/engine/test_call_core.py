"""The decisions of a function's stage, with simulated workers and a simulated clock."""

import random
from dataclasses import dataclass, field

import pytest

from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.config.values import Text
from omni_backend.engine.calls.core import MAX_WORKERS, CallCore
from omni_backend.errors import Code, Reason, RequestError
from omni_backend.executor.calls import BatchFailed, CallWorkerInfo
from omni_backend.messages import Abort, Add, Failed, Output, Values

TICK = 0.25
LOAD_SECONDS = 0.5
KINDS = {
    "plain": {},
    "batched": {"max_batch": 64},
    "async": {"max_calls": 64, "sends_heartbeats": True},
}


@dataclass
class Process:
    ready_at: float | None
    calls: dict = field(default_factory=dict)  # by id: the requests' ids, and when the call ends


class Stage:
    """A request's id says what the function does with it: `hang`, `block`, `crash`, `raise`, `slow` or anything else.

    An async function can be cancelled in a `hang`, and holds its event loop in a `block`.
    """

    def __init__(self, kind, has_room=True, **settings):
        pipeline = PipelineConfig(1, "p", "text", "m", {"s": StageConfig(function="m.f", **settings)})
        self.info = CallWorkerInfo({}, **KINDS[kind])
        self.core = CallCore(pipeline, "s", self.info, LOAD_SECONDS, self, self.post, lambda *_, **__: None)
        self.has_room = lambda: has_room
        self.timeout = pipeline.request_timeout
        self.now = 0.0
        self.processes = {0: Process(None)}
        self.started = 1
        self.batches = []
        self.arrivals = {}
        self.ends = {}  # by request: its last event, or None after a timeout
        self.waits = {}

    def post(self, caller, event):
        assert event.id not in self.ends
        self.ends[event.id] = event
        self.waits[event.id] = self.now - self.arrivals[event.id]

    def start_worker(self, number):
        self.processes[number] = Process(self.now + LOAD_SECONDS)
        self.started += 1
        assert len(self.processes) <= (MAX_WORKERS if self.has_room() else 1)

    def kill_worker(self, number):
        del self.processes[number]

    def run(self, number, call_id, adds):
        ids = [add.id for add in adds]
        process = self.processes[number]
        assert process.ready_at is None and len(process.calls) < self.info.max_calls
        assert len(ids) <= self.info.max_batch and not self.ends.keys() & ids
        assert all(add.arguments == adds[0].arguments for add in adds)
        seconds = float("inf") if does(ids, "hang") or does(ids, "block") else 100 if does(ids, "slow") else 0
        process.calls[call_id] = ids, self.now + seconds
        self.batches.append(ids)

    def cancel(self, number, call_id):
        ids, _ = self.processes[number].calls[call_id]
        if self.info.sends_heartbeats:
            self.processes[number].calls[call_id] = ids, self.now

    def add(self, *ids, arguments=None, **params):
        for each in ids:
            self.arrivals[each] = self.now
            add = Add(each, Query(TextParams(**params), seed=0), self.now, arguments=arguments or {})
            self.core.handle_command("caller", add, self.now)
        self.core.dispatch(self.now)

    def abort(self, request_id):
        self.ends[request_id] = None
        self.core.handle_command("caller", Abort(request_id), self.now)

    def advance(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for number, process in list(self.processes.items()):
                self.step(number, process)
            for request_id in list(self.core.entries):
                if self.now > self.arrivals[request_id] + self.timeout:
                    self.abort(request_id)
            self.core.tick(self.now)

    def step(self, number, process):
        running = [each for ids, _ in process.calls.values() for each in ids]
        if process.ready_at is not None:
            if self.now >= process.ready_at:
                process.ready_at = None
                self.core.worker_ready(number, self.now)
        elif does(running, "crash"):
            self.core.worker_died(number, "it crashed", self.now)
        elif not does(running, "block"):
            if self.info.sends_heartbeats and running:
                self.core.heartbeat(number, self.now)
            for call_id, (ids, ends_at) in list(process.calls.items()):
                if self.now >= ends_at:
                    del process.calls[call_id]
                    self.core.finished(number, call_id, outcomes(ids), self.now)

    def succeeded(self, request_id):
        event = self.ends.get(request_id)
        return isinstance(event, Output) and event.payload.values["text"].text == request_id

    def assert_clean(self):
        assert not self.core.entries and not self.core.needs_ticks
        assert [process.calls for process in self.processes.values()] == [{}]


def does(ids, what):
    return any(each.startswith(what) for each in ids)


def outcomes(ids):
    if does(ids, "raise"):
        return [BatchFailed()] * len(ids) if len(ids) > 1 else [RequestError(Code.INTERNAL, "it raised")]
    return [Values({"text": Text(each)}) for each in ids]


def named(what, count):
    return [f"{what}{number}" for number in range(count)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["hang", "block"])
@pytest.mark.parametrize(
    ("hangs", "has_room", "longest_wait"), [(1, True, 10), (5, True, 20), (30, True, 150), (5, False, 100)]
)
def test_requests_behind_hangs_are_served_long_before_their_deadline(kind, fault, hangs, has_room, longest_wait):
    stage = Stage(kind, has_room)
    stage.add(*named(fault, hangs), *named("good", 5))
    stage.advance(longest_wait)
    assert all(map(stage.succeeded, named("good", 5)))
    stage.advance(700)
    assert not any(map(stage.succeeded, named(fault, hangs)))
    stage.assert_clean()


@pytest.mark.parametrize("kind", KINDS)
def test_a_hang_fails_at_the_step_timeout(kind):
    stage = Stage(kind, has_room=False, step_timeout=5)
    stage.add("block", "good")
    stage.advance(20)
    assert "step_timeout of 5 s" in stage.ends["block"].message and stage.succeeded("good")
    stage.assert_clean()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_slow_function_fails_no_request_and_soon_needs_no_further_worker(has_room):
    stage = Stage("plain", has_room)
    stage.add(*named("slow", 3))
    stage.advance(500)
    started = stage.started
    stage.add(*named("slower", 5))
    stage.advance(550)
    assert all(map(stage.succeeded, named("slow", 3) + named("slower", 5)))
    assert stage.started == started
    stage.assert_clean()


def test_a_batch_has_one_set_of_arguments_and_waits_to_fill():
    stage = Stage("batched", admission_wait_ms=1000)
    stage.add("a")
    stage.add("b", arguments={"scale": 2})
    stage.advance(0.5)
    stage.add("c")
    stage.advance(2)
    assert stage.batches == [["a", "c"], ["b"]]


def test_the_queue_is_bounded_and_goes_by_priority():
    stage = Stage("plain", max_num_seqs=1, max_queue_size=2)
    stage.add("first", "second")
    stage.add("urgent", "refused", priority=-1)
    stage.advance(1)
    assert stage.batches == [["first"], ["urgent"], ["second"]]
    assert stage.ends["refused"].details.reason is Reason.QUEUE_FULL


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_random_faults_fail_only_the_requests_that_cause_them(kind, seed):
    rng = random.Random(seed)
    stage = Stage(kind, has_room=seed % 2 == 0)
    cancelled = set()
    for number in range(60):
        what = rng.choices(["good", "hang", "block", "crash", "raise"], [20, 1, 1, 1, 2])[0]
        stage.add(f"{what}{number}")
        if rng.random() < 0.1 and stage.core.entries:
            victim = rng.choice(sorted(stage.core.entries))
            cancelled.add(victim)
            stage.abort(victim)
        if number % 30 == 29:
            ready = [number for number, process in stage.processes.items() if process.ready_at is None]
            for killed in ready[:1]:
                stage.core.worker_died(killed, "it was killed", stage.now)
        stage.advance(rng.choice([0, 0, 0.25, 3, 20]))
    stage.advance(700)
    for request_id in stage.arrivals.keys() - cancelled:
        assert stage.succeeded(request_id) == request_id.startswith("good"), request_id
        if request_id.startswith(("crash", "raise")):
            assert isinstance(stage.ends[request_id], Failed), request_id
    stage.assert_clean()
