import pickle

import pytest

from omni_backend.errors import Code, RequestError
from omni_backend.kv.pool import PagePool
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.scheduler import Scheduler
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import chunk_ends
from omni_backend.scheduler.queues import MAX_SKIPS
from omni_backend.scheduler.request import Request, RequestSpec, SequenceState, State

LIMITS = {"block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 64}


class Desk:
    def __init__(self, pages=32, cls=Scheduler, **limits):
        limits = LIMITS | {"max_queue_size": 100, "max_rows_per_request": 2} | limits
        self.scheduler = cls(PagePool(pages), Limits(**limits))
        self.arrivals = 0

    def add(self, name, *lengths, priority=0, new=0, spans=(), salt=None, now=0, **job):
        self.arrivals += 1
        request = Request(name, priority, self.arrivals)
        self.scheduler.accept(request)
        seqs = tuple(SequenceSpec(tuple(range(n)), spans, f"{salt or name}{i}") for i, n in enumerate(lengths))
        self.scheduler.enqueue(request, RequestSpec(seqs, max_new_tokens=new, **job), now)
        return request

    def drawing(self, name, cost, length=4, load=True, **job):
        request = self.add(
            name, length, imported=(length - (not cost),), step_tokens=cost, **job
        )  # no cost: it decodes
        for started in self.scheduler.start_loads():
            if load:
                self.scheduler.loaded(started, 0)
        return request

    def step(self, now=0):
        """Each request's cost."""
        self.plan = self.scheduler.plan(now)
        for scheduled in self.plan.scheduled:
            request = self.scheduler.requests[scheduled.request_id]
            writes = scheduled.catches_up and request.job.max_new_tokens
            self.scheduler.complete(request, scheduled, 7 if writes else None)
            written = len(request.seqs[0].tokens) - len(request.job.rows[0].tokens)
            if scheduled.catches_up and not request.job.step_tokens and written == request.job.max_new_tokens:
                self.scheduler.finish(request)
        return {scheduled.request_id: scheduled.cost for scheduled in self.plan.scheduled}


def test_an_id_is_refused_while_it_is_in_use_or_draining():
    desk = Desk()
    request = desk.add("a", 4)
    (scheduled,) = desk.scheduler.plan(0).scheduled
    desk.scheduler.drain(request, 0)
    with pytest.raises(RequestError, match="still in use"):
        desk.add("a", 4)
    assert desk.scheduler.pool.counts()["in_use"] == 1  # the step still writes there
    desk.scheduler.complete(request, scheduled)
    assert (request.state, desk.scheduler.pool.available) == (State.FINISHED, 32)
    with pytest.raises(RuntimeError, match="cannot go from finished"):
        desk.scheduler.finish(request)


def test_requests_join_and_leave_at_any_step_and_long_prompts_prefill_beside_decodes():
    desk = Desk(max_num_seqs=2)
    desk.add("short", 3, new=3)
    assert desk.step() == {"short": 3}
    desk.add("long", 40, new=1, priority=-1)
    desk.add("third", 2, new=1)
    assert [desk.step() for _ in range(3)] == [
        {"short": 1, "long": 15},
        {"short": 1, "long": 15},
        {"long": 10, "third": 2},
    ]
    assert pickle.loads(pickle.dumps(desk.plan.scheduled)) == desk.plan.scheduled


def test_drawings_share_a_step_whatever_their_size_unless_their_batch_keys_differ():
    desk = Desk()
    first = [desk.drawing("a", 9), desk.drawing("other", 1, batch_key="x"), desk.drawing("b", 3)]
    assert desk.step() == {"a": 9, "b": 3}
    desk.scheduler.finish(first[0])
    desk.scheduler.finish(first[2])
    assert desk.step() == {"other": 1}


def test_a_request_that_cannot_run_blocks_nobody_and_does_not_starve():
    desk = Desk()
    small = desk.drawing("small", 4)
    desk.step()
    desk.drawing("large", 14)
    for number in range(MAX_SKIPS + 1):  # small ones overlap, so there is never room by chance
        previous = small
        small = desk.drawing(f"small{number}", 4)
        assert (small.id in desk.step()) == (number < MAX_SKIPS)
        desk.scheduler.finish(previous)
    assert desk.step() == {"large": 14}


def test_no_row_gets_pages_unless_all_do():
    desk = Desk(pages=5)
    desk.add("first", 8, new=2)
    desk.add("two rows", 4, 12)
    assert desk.step() == {"first": 8}
    assert desk.scheduler.pool.counts()["in_use"] == 2


@pytest.mark.parametrize(
    ("lengths", "job", "message"),
    [
        ((20, 20), {}, "needs 10 pages, and the whole pool has 8"),
        ((4,), {"new": 30}, "needs 9 pages"),
        ((1, 1, 1), {}, "max_rows_per_request: is 2"),
        ((4,), {"imported": (4,), "step_tokens": 17}, "takes 17 tokens"),
        ((20,), {"spans": (Span(1, 18, b""),)}, "image: takes 17 tokens"),
    ],
)
def test_what_can_never_fit_is_refused_at_once(lengths, job, message):
    with pytest.raises(RequestError, match=message):
        Desk(pages=8).add("a", *lengths, **job)


@pytest.mark.parametrize(("priorities", "victim"), [((0, 0, 0), "c"), ((0, 5, 0), "b"), ((1, 0, 0), "a")])
def test_the_lowest_priority_and_then_the_newest_is_preempted_and_later_resumes(priorities, victim):
    desk = Desk(pages=8)
    requests = [desk.add(name, 4, new=9, priority=priority) for name, priority in zip("abc", priorities, strict=True)]
    preempted = []
    for _ in range(30):
        desk.step()
        preempted += [request.id for request in desk.plan.preempted]
    assert preempted == [victim]
    assert [request.seqs[0].tokens[4:] for request in requests] == [[7] * 9] * 3
    assert not desk.scheduler.requests


def test_a_loading_request_is_never_preempted_and_one_that_has_loaded_starts_again_at_the_producer():
    desk = Desk(pages=4)
    running = desk.drawing("running", 0, new=12)
    desk.step()
    late = desk.drawing("late", 0, length=8, new=1, load=False)
    while desk.step():
        pass
    assert (running.state, late.state, desk.plan.preempted) == (State.RUNNING, State.LOADING, [])
    desk.scheduler.loaded(late, 0)
    assert desk.step() == {"running": 1}
    assert (desk.plan.preempted, late.state) == ([late], State.FINISHED)


def test_prefetch_follows_the_order_and_leaves_running_requests_all_they_may_need():
    for pages, expected in ((4, State.WAITING), (5, State.LOADING)):
        desk = Desk(pages=pages, max_num_seqs=1)
        desk.drawing("running", 0, new=12)  # ends with 4 pages
        later = desk.add("later", 4, imported=(4,), step_tokens=1)
        urgent = desk.drawing("urgent", 1, priority=-1, load=False)
        assert (urgent.state, later.state) == (expected, State.WAITING)


def test_a_full_queue_refuses_at_once():
    desk = Desk(max_num_seqs=1, max_queue_size=1)
    desk.add("a", 1)
    desk.add("b", 1)
    with pytest.raises(RequestError, match="the queue is full") as error:
        desk.add("c", 1)
    assert error.value.code is Code.UNAVAILABLE


def test_the_admission_wait_holds_back_only_a_first_step_that_is_not_full():
    desk = Desk(admission_wait=1.0, max_num_seqs=2)
    desk.add("a", 2, new=2, now=5)
    assert (desk.step(5.9), desk.plan.retry_at) == ({}, 6)
    assert desk.step(6) == {"a": 2}
    desk.add("b", 2, now=6)
    assert desk.step(6) == {"a": 1, "b": 2}
    desk.add("c", 2, now=6)
    desk.add("d", 2, now=6)
    assert desk.step(6) == {"c": 2, "d": 2}


def test_without_step_execution_a_batch_runs_to_its_end_first():
    desk = Desk(step_execution=False)
    desk.add("a", 2, new=2)
    desk.step()
    desk.add("b", 2)
    assert [desk.step(), desk.step()] == [{"a": 1}, {"b": 2}]


def test_a_subclass_chooses_the_order():
    class ShortestFirst(Scheduler):
        def order(self, request):
            return (len(request.job.rows[0].tokens),)

    desk = Desk(cls=ShortestFirst, max_num_seqs=1)
    desk.add("long", 9)
    desk.add("short", 2)
    assert desk.step() == {"short": 2}


def test_a_cache_hit_leaves_the_last_token_to_compute_in_a_page_of_its_own():
    desk = Desk()
    desk.add("a", 12, salt="same")
    desk.step()
    again = desk.add("b", 12, salt="same")
    assert (desk.step(), again.cached_tokens) == ({"b": 4}, 8)

    desk = Desk(enable_prefix_caching=False)
    for name in "ab":
        desk.add(name, 12, salt="same")
        assert desk.step() == {name: 12}


def test_a_cache_hit_may_end_inside_a_span_and_a_chunk_may_not():
    desk = Desk()
    spans = (Span(6, 19, b"image"),)
    desk.add("a", 20, spans=spans, salt="same")
    assert [desk.step() for _ in range(2)] == [{"a": 6}, {"a": 14}]
    again = desk.add("b", 20, spans=spans, salt="same")
    assert desk.step() == {"b": 4}
    assert again.cached_tokens == 16


def test_a_row_that_starts_inside_a_span_waits_for_a_budget_that_reaches_its_end():
    seq = SequenceState(SequenceSpec(tuple(range(20)), (Span(6, 19, b"image"),)), list(range(20)), planned=8)
    assert [chunk_ends([seq], budget) for budget in (10, 11)] == [[8], [19]]


def test_beyond_saturation_the_drawings_nearest_their_end_go_first_unless_priority_says_otherwise():
    desk = Desk(saturation=4)
    desk.drawing("long", 8, steps=9)
    assert desk.step() == {"long": 8}
    desk.drawing("short", 2, steps=3)
    assert desk.step() == {"short": 2}
    desk.drawing("another", 3, steps=3)
    assert desk.step() == {"short": 2, "another": 3}
    desk.drawing("urgent", 8, steps=99, priority=-1)
    assert desk.step() == {"urgent": 8}


def test_a_long_drawing_does_not_starve_behind_short_ones():
    desk = Desk(saturation=4)
    desk.drawing("long", 4, steps=10)
    for number in range(20 * 10):
        short = desk.drawing(str(number), 4, steps=1)
        if "long" in desk.step():
            break
        desk.scheduler.finish(short)
    assert desk.plan.scheduled[0].request_id == "long"


def test_an_order_that_follows_the_job_may_change_when_a_request_goes_on_with_another():
    class ShortestFirst(Scheduler):
        def order(self, request):
            return request.priority, sum(len(seq.tokens) for seq in request.job.rows), request.arrival

    desk = Desk(cls=ShortestFirst)
    first = desk.add("first", 2, new=9)
    _ = desk.add("second", 4, new=9)
    desk.step()
    desk.scheduler.enqueue(first, RequestSpec((SequenceSpec(tuple(range(9))),), max_new_tokens=9), 0)
    desk.step()
    assert list(desk.step()) == ["second", "first"]


@pytest.mark.parametrize("start", [0, 2])
def test_a_span_as_large_as_the_budget_gets_its_step_beside_a_steady_flow_of_decodes(start):
    desk = Desk(pages=64)
    desk.add("long", 1, new=60)
    desk.step()
    desk.add("image", start + 17, new=1, spans=(Span(start, start + 16, b"pixels"),))
    for number in range(MAX_SKIPS + 4):
        desk.add(f"short {number}", 1, new=2)
        if desk.step().get("image") == 16:
            return
    raise AssertionError("it starves")
