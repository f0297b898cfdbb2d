"""One fault at a time, at a chosen moment. The world checks its invariants after each event."""

import pytest
from msgspec.structs import replace

from omni_backend.config.params import ImageParams, TextParams
from omni_backend.config.query import Query
from omni_backend.messages import Add
from omni_backend.transfer.control import Ack, AckReply
from tests.simulation.world import TRANSFER, World

LEASE = TRANSFER.kv_lease_duration
TIMEOUT = TRANSFER.transfer_timeout
AT_ONCE = 0.2  # far less than a lease


def drawing(prompt="12121,22", steps=2, cost=1, **params):
    return Query(ImageParams(height=cost, num_inference_steps=steps, **params), 1, prompt)


def states(stage):
    return [entry.state.value for entry in stage.core.scheduler.requests.values()]


def first_then(first, rest):
    values = iter(first)
    return lambda *arguments: next(values, rest)


def tickets_of(world):
    tickets = []
    world.tamper = lambda ticket: tickets.append(ticket) or ticket
    return tickets


def test_an_idle_producer_frees_its_pages_as_soon_as_they_are_acknowledged():
    world = World()
    producer, consumer = world.stages
    call = world.submit(drawing(steps=50))
    world.run_until(lambda: states(consumer) == ["running"])
    assert producer.pool.available == producer.pool.size
    world.settle()
    assert call.outcome == "completed"


def test_a_cancel_during_the_read_frees_the_producer_at_once_and_the_consumer_when_the_read_ends():
    world = World()
    world.read_seconds = lambda: 1.0
    producer, consumer = world.stages
    call = world.submit(drawing())
    world.run_until(lambda: states(consumer) == ["loading"])
    call.cancel()
    world.run_for(AT_ONCE)
    assert (producer.idle, states(consumer), consumer.pool.counts()["quarantined"]) == (True, ["draining"], 4)
    world.settle(1.5)


def test_a_request_that_the_consumer_refuses_gets_its_error_and_the_producer_is_told():
    world = World()
    call = world.submit(drawing(cost=99))
    world.settle(AT_ONCE)
    assert "a step at this size takes 99 tokens" in call.outcome


def test_a_ticket_that_meets_a_full_queue_is_released_by_its_owner():
    world = World(max_num_seqs=1, max_queue_size=0)
    world.stages[1].core.scheduler.accept(type("Other", (), {"id": "another caller's", "state": None})())
    call = world.submit(drawing())
    world.run_until(lambda: call.outcome)
    world.run_until(lambda: world.stages[0].idle, AT_ONCE)
    assert "the queue is full" in call.outcome


@pytest.mark.parametrize("moment", ["in the step", "after the step"])
def test_a_cancel_as_prefill_ends_has_one_outcome_and_frees_each_page_once(moment):
    world = World()
    world.step_seconds = lambda: 0.1
    producer = world.stages[0]
    call = world.submit(drawing())
    world.run_until(lambda: "step" in producer.writers if moment == "in the step" else producer.core.holds)
    call.cancel()
    world.settle(AT_ONCE)
    assert (call.outcome, world.stages[1].pages_read) == ("cancelled", 0)


@pytest.mark.parametrize(
    ("second", "pages"), [("1212,22", 0), ("121211,22", 1), ("2111,22", 2)], ids=["all", "some", "one row"]
)
def test_a_consumer_reads_only_what_it_has_not_cached_and_still_acknowledges(second, pages):
    world = World()
    world.submit(drawing("1212,22"))
    world.settle()
    consumer = world.stages[1]
    consumer.pages_read = 0
    call = world.submit(drawing(second))
    world.settle(2 * AT_ONCE)
    assert (call.outcome, consumer.pages_read) == ("completed", pages)


def test_after_a_restart_the_next_request_succeeds_and_an_older_ticket_is_refused():
    world = World()
    tickets = tickets_of(world)
    world.submit(drawing())
    world.settle()
    world.kill(0)
    call = world.submit(drawing())
    world.settle()
    assert call.outcome == "completed"
    consumer = world.stages[1]
    events = []
    consumer.core._post = lambda caller, event: events.append(event)
    assert consumer.core.accept("router", Add("old", drawing(), 0, ticket=tickets[0]), world.now) is None
    assert "from before its producer's restart" in events[-1].message


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda ticket: replace(ticket, seqs=ticket.seqs[:1]), "it has 1 sequences, and the request has 2"),
        (
            lambda ticket: replace(ticket, seqs=(ticket.seqs[0], replace(ticket.seqs[1], pages=()))),
            "sequence 1 has 2 tokens in 0",
        ),
        (lambda ticket: replace(ticket, payload=b"dense"), "it carries KV that should move out of band"),
    ],
    ids=["no negative row", "no negative pages", "dense"],
)
@pytest.mark.parametrize("times", [1, 2])
def test_a_damaged_ticket_is_retried_once_under_a_new_transfer_id(damage, cause, times):
    world = World()
    transfers = []
    world.tamper = lambda ticket: (
        transfers.append(ticket.transfer_id) or (damage(ticket) if len(transfers) <= times else ticket)
    )
    call = world.submit(drawing())
    world.settle()
    assert call.outcome == "completed" if times == 1 else cause in call.outcome
    assert len(set(transfers)) == len(transfers) == 2


def test_a_consumer_renews_the_lease_while_it_queues():
    world = World(pages=(32, 4))
    world.step_seconds = lambda: 0.1
    tickets = tickets_of(world)
    calls = [world.submit(drawing(steps=int(30 * LEASE), cache_salt=salt)) for salt in ("a", "bb")]
    world.settle()
    assert ([call.outcome for call in calls], len(tickets)) == (["completed"] * 2, 2)


def test_the_router_renews_a_ticket_that_no_consumer_has_accepted():
    world = World()
    tickets = tickets_of(world)
    world.kill(1, down_for=3 * LEASE)
    world.run_for(AT_ONCE)
    call = world.submit(drawing())
    world.settle()
    assert (call.outcome, len(tickets)) == ("completed", 1)


def test_a_read_of_pages_whose_lease_ran_out_does_not_count():
    world = World(pages=(4, 32), enable_prefix_caching=False)
    world.intercept = lambda message: not isinstance(message, Ack | AckReply)  # no renewal arrives
    world.read_seconds = first_then([LEASE + 0.7], 0.01)
    late = world.submit(drawing("11111,33"))
    usurper = world.submit(drawing("22222,44"))
    world.settle()
    assert (late.outcome, usurper.outcome) == ("completed", "completed")
    assert world.stages[1].pages_read == 12  # one of them twice


def test_a_lost_answer_is_asked_for_again_and_costs_no_second_read():
    world = World()
    lose = first_then([True], False)
    world.intercept = lambda message: isinstance(message, AckReply) and lose()
    call = world.submit(drawing())
    world.settle()
    assert (call.outcome, world.stages[1].pages_read) == ("completed", 4)


def test_timed_out_pages_stay_quarantined_until_the_read_ends():
    world = World()
    world.read_seconds = first_then([3 * TIMEOUT], 0.01)
    consumer = world.stages[1]
    call = world.submit(drawing())
    world.run_until(lambda: call.outcome)
    assert (call.outcome, consumer.pool.counts()["quarantined"]) == ("completed", 4)
    assert TIMEOUT <= call.ended < TIMEOUT + 1
    world.settle()


def test_a_stage_that_quarantine_leaves_no_room_restarts():
    world = World(pages=(32, 6))
    world.read_seconds = first_then([1e9], 0.01)
    call = world.submit(drawing())
    world.settle()
    assert (call.outcome, world.seen["choked"]) == ("completed", 1)


def test_reads_start_while_a_request_waits_its_turn():
    world = World(max_num_seqs=1)
    for _ in range(4):
        world.submit(drawing(steps=50))
    world.run_until(lambda: sorted(states(world.stages[1])) == ["ready", "running", "waiting", "waiting"], 1)
    world.settle()


def test_above_the_cap_on_held_pages_the_producer_admits_nothing():
    world = World(pages=(20, 32), max_num_seqs=1, enable_prefix_caching=False)
    world.kill(1, down_for=5)
    world.run_for(AT_ONCE)
    calls = [world.submit(drawing()) for _ in range(6)]
    world.run_for(3)
    assert world.stages[0].pool.counts() | {"cached": 0} == {
        "free": 4,
        "cached": 0,
        "in_use": 0,
        "held": 16,
        "quarantined": 0,
    }
    world.settle()
    assert {call.outcome for call in calls} == {"completed"}


@pytest.mark.parametrize(("kind", "stage"), [("text", 0), ("text-split", 1)])
def test_after_a_death_a_stream_goes_on_from_the_tokens_already_delivered(kind, stage):
    world = World(kind)
    call = world.submit(Query(TextParams(max_tokens=12), 1, "121"))
    world.run_until(lambda: len(call.outputs[0]) >= 5)
    world.kill(stage)
    world.settle()
    assert call.outcome == "completed"
    assert world.seen["omni_batch_size"] <= 12 + 4


@pytest.mark.parametrize(("deaths", "outcome"), [(2, "completed"), (3, "a stage died 3 times under this request")])
def test_a_request_that_was_present_at_three_deaths_fails(deaths, outcome):
    world = World()
    call = world.submit(drawing(steps=20))
    for _ in range(deaths):
        world.run_until(lambda: world.stages[1].alive and states(world.stages[1]) == ["running"])
        world.kill(1)
    world.settle()
    assert call.outcome == outcome


def test_the_death_of_a_consumer_frees_the_producer_without_waiting_for_the_lease():
    world = World()
    world.read_seconds = first_then([1.0], 0.01)
    tickets = tickets_of(world)
    world.submit(drawing())
    world.run_until(lambda: states(world.stages[1]) == ["loading"])
    world.run_for(AT_ONCE)
    world.kill(1)
    world.run_until(lambda: tickets[0].transfer_id not in world.stages[0].core.holds, AT_ONCE)
    world.settle()


def test_a_frozen_stage_costs_a_request_no_more_than_its_deadline():
    world = World()
    world.stages[1].frozen_until = 20
    call = world.submit(drawing(timeout=1))
    world.settle()
    assert call.outcome == "timeout: 1 s ran out in stage diffusion"


def test_a_stage_that_will_not_come_back_fails_its_requests_and_refuses_new_ones():
    world = World()
    waiting = world.submit(drawing(steps=99))
    world.run_for(AT_ONCE)
    world.kill(1, down_for=5)
    world.run_for(AT_ONCE)
    world.router.stage_gone(world.replica_ids[1], "has died")
    assert waiting.outcome == world.submit(drawing()).outcome == "stage diffusion has died"
    world.settle()
    later = world.submit(drawing())
    world.settle()
    assert later.outcome == "completed"


def test_the_door_refuses_the_excess_before_any_stage_works_on_it():
    world = World(max_num_seqs=1, max_queue_size=1)
    calls = [world.submit(drawing()) for _ in range(3)]
    assert [bool(call.outcome) for call in calls] == [False, False, True]
    world.settle()
