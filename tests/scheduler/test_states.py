"""Every step reads the recurrent state after exactly its earlier tokens, and writes no page that anyone else needs."""

from hypothesis import given, settings
from hypothesis import strategies as st

from omni_backend.engine.handoff import state_pages
from omni_backend.kv.pool import PagePool
from omni_backend.scheduler import Scheduler
from omni_backend.scheduler.request import State
from tests.scheduler import test_windows
from tests.scheduler.test_windows import BLOCK_SIZE

STATE_PAGES = 3
SAMPLED = 7


class Stage(test_windows.Stage):
    """Adds states to the memory. Each of a state's pages holds its index and all the tokens so far."""

    def __init__(self, windows=(None,), spare_pages=0, step_tokens=64, **limits):
        super().__init__(windows, step_tokens=step_tokens, state_pages=STATE_PAGES, **limits)
        self.pool = PagePool(self.pool.size + spare_pages)
        self.scheduler = Scheduler(self.pool, self.limits)
        self.chunks = []
        self.preemptions = 0

    def step(self, late=False):
        """With `late`, the masks of the step's decodes are late, so the step runs and is then discarded."""
        while len(self.in_flight) <= self.limits.overlap:
            plan = self.scheduler.plan(0)
            self.preemptions += len(plan.preempted)
            if not plan.scheduled:
                break
            self.in_flight.append(plan.scheduled)
        assert all(request.num_pages <= request.final_pages for request in self.scheduler.requests.values())
        assert sum(self.pool.counts().values()) == self.pool.size
        for scheduled in self.in_flight.popleft() if self.in_flight else ():
            request = self.scheduler.requests[scheduled.request_id]
            is_launched = not request.discarded_steps  # the worker leaves out the step after a late mask
            if is_launched:
                self.attend(request, scheduled.seqs[0])
                self.recur(request, scheduled.seqs[0])
            if is_launched and late and scheduled.catches_up:
                self.scheduler.suspend(request)
                self.scheduler.resume(request)
            self.scheduler.complete(request, scheduled, SAMPLED if scheduled.catches_up else None)
            if len(request.seqs[0].tokens) == len(request.job.rows[0].tokens) + request.job.max_new_tokens:
                self.scheduler.finish(request)

    def recur(self, request, seq):
        tokens = request.seqs[0].tokens
        pages = memoryview(seq.states).cast("i").tolist()
        source, target = pages[:STATE_PAGES], pages[STATE_PAGES:]
        self.chunks.append((request.id, seq.start, seq.start + len(seq.tokens)))
        if seq.start:
            assert set(source).isdisjoint(target) and set(source) <= set(request.reservation.pages)
            assert [self.memory[page, 0] for page in source] == self.state_after(tokens[: seq.start])
        for page, content in zip(target, self.state_after(tokens[: seq.start + len(seq.tokens)]), strict=True):
            assert page in request.reservation.pages
            assert self.pool._references[page] == 1 and page not in self.pool._hash_of
            self.memory |= {(page, slot): content for slot in range(BLOCK_SIZE)}

    def state_after(self, tokens):
        return [("state", index, tokens) for index in range(STATE_PAGES)]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    windows=st.sampled_from([(None,), (None,), (None, 5)]),
    spare_pages=st.sampled_from([0, 0, 7, 100]),
    step_tokens=st.sampled_from([1, 3, 8, 17, 64]),
    overlap=st.booleans(),
    caching=st.booleans(),
    requests=st.lists(
        st.tuples(
            st.sampled_from([0, 17, 33, 50]),
            st.integers(1, 19),
            st.integers(1, 30),
            st.lists(st.booleans(), max_size=20),
        ),
        max_size=7,
    ),
)
def test_every_request_ends_and_reads_its_own_state_despite_hits_preemptions_and_discarded_steps(
    windows, spare_pages, step_tokens, overlap, caching, requests
):
    stage = Stage(windows, spare_pages, step_tokens, overlap=overlap, enable_prefix_caching=caching)
    added = []
    for number, (shared, own, new, steps) in enumerate(requests):
        added.append(stage.add(list(range(shared)) + [number % 3] * own, new))
        for late in steps:
            stage.step(late)
    stage.drain()
    assert all(request.state is State.FINISHED for request in added)
    assert stage.pool.available == stage.pool.size


def test_a_decoding_sequence_holds_two_states():
    stage = Stage(overlap=True)
    request = stage.add(range(4), new=40)
    while request.state is not State.FINISHED:
        stage.step()
        assert request.reservation is None or len(request.reservation.states) == 2


def test_a_short_prompt_takes_one_step_and_a_longer_one_is_cut_at_its_last_full_page():
    stage = Stage()
    stage.run(range(100, 116))
    stage.run(range(30))
    stage.run(range(30))
    assert stage.chunks == [("1", 0, 16), ("2", 0, 28), ("2", 28, 30), ("3", 28, 30)]


def test_prompts_that_arrive_together_compute_their_common_prefix_only_twice():
    stage = Stage(spare_pages=100, overlap=True)
    added = [stage.add([*range(32), *[number] * 9]) for number in range(4)]
    stage.drain()
    assert [request.cached_tokens for request in added] == [0, 0, 32, 32]


def test_a_long_prompt_has_snapshots_at_regular_intervals():
    stage = Stage(spare_pages=100, step_tokens=8)
    stage.run(range(90))
    assert stage.run([*range(60), 99]).cached_tokens == 48  # every 24 tokens, which take two states' pages


def test_a_hit_falls_back_to_an_earlier_snapshot_if_one_page_of_the_state_is_evicted():
    stage = Stage(spare_pages=100)
    stage.run(range(21))
    stage.run(range(41))
    (page,) = (page for page in stage.pool._cached if stage.memory[page, 0] == ("state", 1, list(range(40))))
    del stage.pool._page_of[stage.pool._hash_of.pop(page)]
    del stage.pool._cached[page]
    stage.pool._free.append(page)
    assert stage.run(range(41)).cached_tokens == 20
    assert stage.run(range(41)).cached_tokens == 40


def test_a_preempted_request_computes_its_state_again():
    stage = Stage(spare_pages=6)
    stage.add(range(100, 120), new=36)
    stage.add(range(34), new=50)
    stage.drain()
    assert stage.preemptions == 1
    assert [start for request, start, _ in stage.chunks if request == "2"].count(0) == 2


def test_a_producer_hands_over_only_the_state_before_its_last_token():
    stage = Stage(hands_over=True)
    request = stage.add(range(9), new=0)
    (scheduled,) = stage.scheduler.plan(0).scheduled
    stage.recur(request, scheduled.seqs[0])
    stage.scheduler.complete(request, scheduled)
    assert scheduled.catches_up
    assert [stage.memory[page, 0] for page in state_pages(request)] == stage.state_after(list(range(8)))
    assert stage.scheduler.hand_over(request).size == 8 // BLOCK_SIZE + STATE_PAGES
