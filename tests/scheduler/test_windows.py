"""The scheduler frees the pages that a sliding window has left, and no step ever reads one of them."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from omni_backend.kv.pool import PagePool
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.scheduler import Scheduler
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.request import Request, RequestSpec, State

BLOCK_SIZE = 4


class Stage:
    """Runs a scheduler over a memory whose slots hold their group and all the tokens up to theirs."""

    def __init__(self, windows, pages=None, step_tokens=4, **limits):
        self.limits = Limits(BLOCK_SIZE, 4, step_tokens, 99, 99, 1, windows=windows, **limits)
        self.pool = PagePool(pages or self.limits.sequence_pages(self.limits.max_model_len))
        self.scheduler = Scheduler(self.pool, self.limits)
        self.memory = {}
        self.in_flight = deque()
        self.arrivals = 0

    def add(self, tokens, new=1):
        self.arrivals += 1
        request = Request(str(self.arrivals), 0, self.arrivals)
        self.scheduler.accept(request)
        self.scheduler.enqueue(request, RequestSpec((SequenceSpec(tuple(tokens)),), max_new_tokens=new), 0)
        return request

    def run(self, tokens, new=1):
        request = self.add(tokens, new)
        self.drain()
        return request

    def drain(self):
        for _ in range(10_000):
            if not self.scheduler.requests:
                return
            self.step()
        raise AssertionError("a request never ends")

    def step(self):
        while len(self.in_flight) <= self.limits.overlap and (planned := self.scheduler.plan(0).scheduled):
            self.in_flight.append(planned)
        for request in self.scheduler.requests.values():
            assert request.num_pages <= request.final_pages
        assert sum(self.pool.counts().values()) == self.pool.size
        if not self.in_flight:
            return
        for scheduled in self.in_flight.popleft():
            request = self.scheduler.requests[scheduled.request_id]
            self.attend(request, scheduled.seqs[0])
            self.scheduler.complete(request, scheduled, 7 if scheduled.catches_up else None)
            if len(request.seqs[0].tokens) == len(request.job.rows[0].tokens) + request.job.max_new_tokens:
                self.scheduler.finish(request)

    def attend(self, request, seq):
        tokens = request.seqs[0].tokens
        end = seq.start + len(seq.tokens)
        for group, window in enumerate(self.limits.windows):
            pages = seq.pages[group :: len(self.limits.windows)]
            for position in range(max(seq.start + 1 - (window or end), 0), end):
                page = pages[position // BLOCK_SIZE]
                slot = position % BLOCK_SIZE
                assert page in request.pages[group]
                if position >= seq.start:
                    self.memory[page, slot] = (group, tokens[: position + 1])
                assert self.memory[page, slot] == (group, tokens[: position + 1])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    windows=st.lists(st.sampled_from([None, 1, 4, 5, 11]), min_size=1, max_size=3),
    step_tokens=st.integers(1, 9),
    overlap=st.booleans(),
    caching=st.booleans(),
    requests=st.lists(
        st.tuples(st.integers(0, 50), st.integers(1, 19), st.integers(1, 30), st.integers(0, 20)), max_size=6
    ),
)
def test_every_request_ends_in_the_smallest_pool_and_reads_only_what_it_holds(
    windows, step_tokens, overlap, caching, requests
):
    stage = Stage(tuple(windows), step_tokens=step_tokens, overlap=overlap, enable_prefix_caching=caching)
    added = []
    for number, (shared, own, new, steps) in enumerate(requests):
        added.append(stage.add(list(range(shared)) + [number] * own, new))
        for _ in range(steps):
            stage.step()
    stage.drain()
    assert all(request.state is State.FINISHED for request in added)
    assert stage.pool.available == stage.pool.size


def test_a_window_group_holds_a_constant_number_of_pages_while_a_full_group_grows():
    stage = Stage((None, 8), pages=64)
    request = stage.add(range(4), new=90)
    held = []
    while request.seqs[0].computed < 80:
        stage.step()
        held.append(stage.pool.counts()["in_use"])
    assert held[36] == 40 // BLOCK_SIZE + 2
    assert held[76] == 80 // BLOCK_SIZE + 2


def test_a_hit_needs_only_the_pages_that_the_window_reaches():
    stage = Stage((8,), pages=6)
    stage.run(range(41))  # its first pages are evicted by its later ones
    assert stage.run(range(41)).cached_tokens == 40
    assert stage.run([*range(12), 99]).cached_tokens == 0


def test_a_hit_shrinks_to_the_longest_prefix_whose_window_is_cached():
    stage = Stage((None, 8), pages=64)
    stage.run(range(41))
    evicted = stage.run(range(41)).seqs[0]
    page = memoryview(evicted.block_table).cast("i")[2 * 8 + 1]  # the window group's ninth
    del stage.pool._page_of[stage.pool._hash_of.pop(page)]
    assert stage.run(range(41)).cached_tokens == 32
