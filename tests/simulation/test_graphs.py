from collections import Counter

import pytest

from omni_backend.pipeline import call_outputs, flow, router, routes
from tests.simulation.graphs.schedules import COUNTED, play
from tests.simulation.schedules import play_or_name_the_seed


def test_random_graphs_keep_every_invariant_and_meet_every_fault():
    totals = sum((play_or_name_the_seed(seed, play) for seed in range(500)), Counter())
    faults = ["has refused", "function raises", "function fails", "timeout", "is gone", "queue is full", "model failed"]
    for fault in [*faults, "cancelled", "handoff was lost", "changed its checkpoint", *COUNTED]:
        assert any(fault in outcome for outcome in totals), fault


def test_a_seed_repeats_its_graph_and_its_schedule():
    assert [play(seed) for seed in range(10)] == [play(seed) for seed in range(10)]


# Each of these is a mistake that the simulation must notice. It gets the real function, and returns a wrong one.


def holds_nothing_back(real):
    return lambda self, delivery: self.deliveries.append(delivery)


def shows_previews(real):
    def on_payload(self, run, stage, payload):
        if isinstance(payload, flow.Progress):
            self.deliveries.append(flow.Delivery(run.output_index, "", payload))
        else:
            real(self, run, stage, payload)

    return on_payload


def opens_at_the_first_gate(real):
    def judge(self, gate, values):
        self._gates_to_pass = 1
        real(self, gate, values)

    return judge


def runs_every_stage(real):
    return lambda nodes, stages: set(nodes)


def waits_for_all_earlier_chains(real):
    def start_ready_legs(self, index):
        output = self._outputs[index]
        started = [leg for leg in self.route.legs if leg not in output.waiting]
        if output.waiting and all(self._nodes[leg.stages[-1]].name in output.finished for leg in started):
            self._start_leg(index, output.waiting.pop(0))

    return start_ready_legs


def joins_the_values_of_another_output(real):
    def start_leg(self, index, leg):
        self._outputs[index].values |= self._outputs[0].values
        real(self, index, leg)

    return start_leg


def keeps_the_pieces_of_a_lost_call(real):
    return lambda self, piece: real(self, flow.Values(piece.values, len(self.pieces)))


def stops_only_one_branch(real):
    def withdraw_all(self, request):
        del request.stage_requests[1:]
        real(self, request)

    return withdraw_all


def forgets_to_count_down(real):
    def end(self, request):
        real(self, request)
        self.admitted += request.query.params.n - 1

    return end


def overlooks_the_stages_to_come(real):
    return property(lambda self: set())


@pytest.mark.parametrize(
    ("owner", "name", "mistake", "noticed"),
    [
        (flow.Flow, "_deliver", holds_nothing_back, "past a gate"),
        (flow.Flow, "on_payload", shows_previews, "past a gate"),
        (flow.Flow, "_judge", opens_at_the_first_gate, "past a gate"),
        (routes, "upstream", runs_every_stage, "did not need it"),
        (flow.Flow, "_start_ready_legs", waits_for_all_earlier_chains, "its inputs are there"),
        (flow.Flow, "_start_leg", joins_the_values_of_another_output, "a wrong"),
        (call_outputs.CallOutputs, "add", keeps_the_pieces_of_a_lost_call, "a wrong"),
        (router.Router, "_withdraw_all", stops_only_one_branch, "a branch goes on"),
        (router.Router, "_end", forgets_to_count_down, "has kept a request"),
        (flow.Flow, "stages_to_come", overlooks_the_stages_to_come, "a stage that is gone"),
    ],
    ids=lambda value: value.__name__ if callable(value) else None,
)
def test_the_simulation_notices_a_mistake(monkeypatch, owner, name, mistake, noticed):
    monkeypatch.setattr(owner, name, mistake(getattr(owner, name)))
    with pytest.raises(AssertionError, match=noticed):
        for seed in range(1000):
            play(seed)
