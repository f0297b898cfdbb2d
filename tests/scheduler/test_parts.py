"""Requests that consist of parts, as a recording consists of windows."""

from hypothesis import given, settings
from hypothesis import strategies as st

from omni_backend.scheduler.parts import PartsUpdate
from tests.scheduler.test_scheduler import Desk

PART_TOKENS = 8
PART_PAGES = 2


class PartsDesk(Desk):
    """Plays the runner. A request is given as the number of steps that each of its parts takes."""

    def __init__(self, room, **limits):
        super().__init__(pages=room * PART_PAGES, **{"max_num_seqs": 8, "max_num_batched_tokens": 64} | limits)
        self.unstarted = {}
        self.steps_left = {}
        self.now = 0

    def add(self, name, *parts, max_parts=8, cost=10, **options):
        self.unstarted[name] = list(parts)
        self.steps_left[name] = {}
        return super().add(name, PART_TOKENS, step_tokens=cost, max_parts=max_parts, now=self.now, **options)

    def step(self):
        """Returns each request's number of parts."""
        self.now += 1
        scheduler = self.scheduler
        self.plan = scheduler.plan(self.now)
        pages = [page for scheduled in self.plan.scheduled for seq in scheduled.seqs for page in seq.pages]
        assert len(set(pages)) == len(pages) == scheduler.pool.counts()["in_use"]
        for scheduled in self.plan.scheduled:
            request = scheduler.requests[scheduled.request_id]
            unstarted = self.unstarted[request.id]
            left = self.steps_left[request.id]
            for seq in scheduled.seqs:
                left[seq.index] = (left[seq.index] if seq.index in left else unstarted.pop(0)) - 1
            running = tuple(number for number, steps in left.items() if steps)
            scheduler.complete(request, scheduled)
            scheduler.parts.update(request, PartsUpdate(running, has_next=bool(unstarted)), self.now)
            if not (running or unstarted):
                scheduler.finish(request)
        return {scheduled.request_id: len(scheduled.seqs) for scheduled in self.plan.scheduled}


def test_a_long_request_grows_by_a_part_a_step_and_leaves_room_for_a_newcomer():
    desk = PartsDesk(room=4)
    desk.add("long", *[9] * 9)
    assert [desk.step()["long"] for _ in range(4)] == [1, 2, 3, 3]
    desk.add("short", 2)
    assert [desk.step() for _ in range(3)] == [{"long": 3, "short": 1}, {"long": 3, "short": 1}, {"long": 3}]


def test_where_a_first_step_is_slow_a_long_request_does_not_grow_beside_a_short_one():
    for seconds, expected in ((0.01, [2, 3, 4]), (1, [1, 1, 2])):
        desk = PartsDesk(room=8)
        desk.add("long", *[9] * 9, cost=30)
        desk.step()
        desk.scheduler.pace.observe(desk.plan.scheduled, seconds)
        desk.add("short", 2)
        assert [desk.step()["long"] for _ in range(3)] == expected


def test_requests_take_turns_with_the_pages_of_one_part():
    desk = PartsDesk(room=1)
    desk.add("long", 2, 2, 2)
    desk.step()
    desk.add("short", 1)
    desk.add("urgent", 1, 1, priority=-1)
    assert [name for _ in range(6) for name in desk.step()] == ["long", "urgent", "urgent", "short", "long", "long"]


def test_a_step_starts_as_many_parts_as_its_budget_holds_and_the_first_parts_go_first():
    desk = PartsDesk(room=8, max_num_batched_tokens=25)
    desk.add("a", 9, 9, 9, max_parts=2)
    desk.step()
    for name in "bcd":
        desk.add(name, 9)
    assert desk.step() == {"a": 1, "b": 1, "c": 1}
    assert desk.step() == desk.step() == {"a": 2, "b": 1, "c": 1, "d": 1}


def test_a_request_that_ends_in_a_step_keeps_its_pages_until_the_step_is_over():
    desk = PartsDesk(room=4)
    request = desk.add("a", 9, 9)
    desk.step()
    (scheduled,) = desk.scheduler.plan(1).scheduled
    desk.scheduler.drain(request, 1)
    assert desk.scheduler.pool.available == 2 * PART_PAGES
    desk.scheduler.complete(request, scheduled)
    assert desk.scheduler.pool.available == 4 * PART_PAGES


def test_admission_wait_and_step_execution_hold_requests_back():
    desk = PartsDesk(room=4, admission_wait=2, step_execution=False)
    desk.add("a", 2)
    assert desk.step() == {} and desk.plan.retry_at == 2
    assert desk.step() == {"a": 1}
    desk.add("b", 1)
    assert [desk.step(), desk.step()] == [{"a": 1}, {"b": 1}]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    room=st.integers(1, 6),
    max_num_seqs=st.integers(1, 6),
    requests=st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=6), min_size=1, max_size=6),
    random=st.randoms(use_true_random=False),
)
def test_every_step_has_work_within_the_limits_and_no_page_leaks(room, max_num_seqs, requests, random):
    desk = PartsDesk(room, max_num_seqs=max_num_seqs, max_num_batched_tokens=random.choice([10, 64]))
    while requests or desk.scheduler.requests:
        if requests:
            desk.add(f"request {len(requests)}", *requests.pop(), priority=random.randint(-1, 1))
        assert 0 < sum(desk.step().values()) <= min(room, max_num_seqs)
        cancelled = desk.scheduler.requests.get(f"request {random.randint(1, 20)}")
        if cancelled:
            desk.scheduler.finish(cancelled)
    assert desk.scheduler.pool.available == desk.scheduler.pool.size
