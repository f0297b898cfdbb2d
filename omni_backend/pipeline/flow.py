"""Takes one request through a pipeline's graph. It has no thread, clock or I/O.

The flow starts each chain once its inputs are there, and decides what the client gets, and when. The router runs the
chains, and retries them. Each of the request's `n` outputs goes through the graph by itself.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from omni_backend.config.nodes import Node, Source
from omni_backend.config.query import Query
from omni_backend.config.roles import TEXT_TO_SPEECH_ROLES, Role
from omni_backend.config.signature import PASSED
from omni_backend.config.values import Value
from omni_backend.errors import Code, ErrorDetails, Reason, RequestError, invalid
from omni_backend.messages import (
    AudioOutput,
    FurtherOutputs,
    Payload,
    Progress,
    Report,
    TextOutput,
    TranscriptDelta,
    Values,
)
from omni_backend.pipeline import stage_outputs
from omni_backend.pipeline.call_outputs import CallOutputs
from omni_backend.pipeline.routes import Leg, Routes
from omni_backend.pipeline.runs import Run, RunBuilder

_REASONING_LEFT_OUT = Report(("separate_reasoning: the reasoning was left out, since a gate checks only the answer",))


class Delivery(NamedTuple):
    """Holds something that is to be sent to the client."""

    output_index: int
    stage: str
    payload: Payload | FurtherOutputs


@dataclass
class _Output:
    """Holds the state of one of a request's `n` outputs."""

    waiting: list[Leg]  # the chains that have not started, since their inputs are not there yet
    finished: set[str] = field(default_factory=set)
    values: dict[Source, Value] = field(default_factory=dict)  # those in `Route.kept`
    payloads: dict[str, list[Payload]] = field(default_factory=dict)  # by model stage, to be joined into its values
    calls: dict[str, CallOutputs] = field(default_factory=dict)  # by function or Triton model that is running
    skipped: set[str] = field(default_factory=set)  # the transcribe stages that got no audio


class Flow:
    """Turns the router's events for one request into chains to start, in `runs`, and output, in `deliveries`.

    The router takes the new entries of both lists after each call. Any call may raise RequestError.
    """

    def __init__(self, routes: Routes, query: Query) -> None:
        self.route = routes.route(query)
        self.runs: list[Run] = []
        self.deliveries: list[Delivery] = []
        self._graph = routes.graph
        self._main_chains = routes.main_chains
        self._nodes = routes.nodes
        self._query = query
        self._outputs = [_Output(list(self.route.legs)) for _ in range(query.params.n)]
        self._gates_to_pass = len(self.route.gates) * query.params.n
        self._held: list[Delivery] = []  # what the client gets once every gate has passed

        self._builder = RunBuilder(routes, self.route, query)
        if self._builder.warnings:
            self._deliver(Delivery(0, "", Report(tuple(self._builder.warnings))))
        for index in range(query.params.n):
            self._start_ready_legs(index)
        if not self.route.legs:
            raise invalid("outputs", "this request gets none of them, with its other parameters")
        if not self.runs:
            raise invalid("audio", "is required, since the request asks only for its transcript")

    @property
    def stages(self) -> list[int]:
        """Returns the stages that a new request will go through, without a transcribe stage that gets no audio."""
        return sorted(self.stages_to_come.union(*(run.stages for run in self.runs)))

    @property
    def stages_to_come(self) -> set[int]:
        """Returns the stages of the chains that still wait for their inputs."""
        return {stage for output in self._outputs for leg in output.waiting for stage in leg.stages}

    @property
    def takes_streamed_text(self) -> bool:
        """Tells whether a `verbatim` request can start before its text has ended: only a voice needs that text."""
        voice, *other_legs = self.route.legs
        outputs = (*self.route.main_outputs, *self.route.further_outputs.values())
        returns_an_input = any(source.stage is None for source in outputs)
        return voice.first.role in TEXT_TO_SPEECH_ROLES and not (other_legs or returns_an_input)

    def on_attempt(self, run: Run) -> None:
        """Notes that a run starts, or starts again."""
        if call := self._outputs[run.output_index].calls.get(self._nodes[run.stages[0]].name):
            call.start_again()

    def on_payload(self, run: Run, stage: int, payload: Payload) -> None:
        node = self._nodes[stage]
        index = run.output_index
        if isinstance(payload, Report):
            self._deliver(Delivery(index, node.name, self._as_reported(node, payload)))
        elif isinstance(payload, Progress):
            shown = structs.replace(payload, preview=None) if self._gates_to_pass else payload
            self.deliveries.append(Delivery(index, node.name, shown))
        elif isinstance(payload, Values):
            self._outputs[index].calls[node.name].add(payload)
            self._stream_call(index, node.name)
        else:
            if node.name in self.route.kept_stages:
                self._outputs[index].payloads.setdefault(node.name, []).append(payload)
            if (node.name, stage_outputs.output_name(node, payload)) in self.route.main_outputs:
                self._deliver(Delivery(index, node.name, self._without_unchecked_parts(index, node, payload)))

    def on_stage_finished(self, run: Run, stage: int) -> None:
        node = self._nodes[stage]
        index = run.output_index
        output = self._outputs[index]
        if node.name in output.finished:  # A retry of its chain has run it again.
            return
        values: dict[str, Value] = {}
        if not node.role.is_model:
            values, payloads = output.calls.pop(node.name).finish()
            for payload in payloads:
                self._deliver(Delivery(index, node.name, payload))
        elif node.name in self.route.kept_stages:
            values = stage_outputs.model_values(node, output.payloads.pop(node.name, []), run.query, self._query)
        self._publish(output, node, values)
        if node.gate:
            self._judge(node, values)
        self._start_ready_legs(index)

    def on_finished(self) -> None:
        """Notes that every run has ended, and delivers the further outputs."""
        if not self.route.further_outputs:
            return
        for index, output in enumerate(self._outputs):
            values = {
                name: output.values[source]
                for name, source in self.route.further_outputs.items()
                if source in output.values and source.stage not in output.skipped
            }
            self.deliveries.append(Delivery(index, "", FurtherOutputs(values)))

    def error_from(self, stage: int, error: RequestError) -> RequestError:
        """Returns a stage's error as the client gets it."""
        node = self._nodes[stage]
        if node.gate and error.code is Code.INVALID_ARG:
            return RequestError(error.code, error.message, replace(error.details, reason=Reason.REFUSED_BY_GATE))
        if node.role.is_model and not self._is_main(node):
            return RequestError(error.code, f"{error.message} (in stage {node.name})", error.details)
        return error

    # Starting chains.

    def _start_ready_legs(self, index: int) -> None:
        output = self._outputs[index]
        for leg in list(output.waiting):  # A leg comes after those that it needs, so one pass is enough.
            if all(source.stage in output.finished for source in leg.first.sources.values() if source.stage):
                output.waiting.remove(leg)
                self._start_leg(index, leg)

    def _start_leg(self, index: int, leg: Leg) -> None:
        node = leg.first
        output = self._outputs[index]
        run = self._builder.build(index, leg, output.values)
        if node.role is Role.TRANSCRIBE and not any(message.audio for message in run.query.messages):
            output.skipped.add(node.name)
            self._publish(output, node, stage_outputs.transcribed_values(run.query.messages))
            return
        if not node.role.is_model:
            output.calls[node.name] = CallOutputs(node, self.route)
        self.runs.append(run)

    def _is_main(self, node: Node) -> bool:
        return self._graph.chain_of(node.name) in self._main_chains

    # Outputs.

    def _publish(self, output: _Output, node: Node, values: dict[str, Value]) -> None:
        """Marks a stage as finished, and keeps those of its values that are needed later."""
        output.finished.add(node.name)
        for name, value in values.items():
            if (node.name, name) in self.route.kept:
                output.values[Source(node.name, name)] = value

    def _deliver(self, delivery: Delivery) -> None:
        if self._gates_to_pass:
            self._held.append(delivery)
        else:
            self.deliveries.append(delivery)

    def _without_unchecked_parts(self, index: int, node: Node, payload: Payload) -> Payload:
        """Leaves out a model's reasoning if a gate checks its answer, since the gate gets only the text."""
        is_checked = node.name == self._graph.checked_answer_stage
        if not (is_checked and isinstance(payload, TextOutput) and payload.reasoning):
            return payload
        self._deliver(Delivery(index, node.name, _REASONING_LEFT_OUT))
        return structs.replace(payload, reasoning="")

    def _as_reported(self, node: Node, report: Report) -> Report:
        """Returns a stage's report for the client. Outside the main group it has only warnings, naming the stage."""
        if self._query.admin or self._is_main(node):
            return report
        return Report(tuple(f"{warning} (in stage {node.name})" for warning in report.warnings))

    def _judge(self, gate: Node, values: dict[str, Value]) -> None:
        """Raises if a gate has refused the request. Once the last gate has passed, releases what was held back."""
        for name in gate.outputs:
            if name.lower() == PASSED and not stage_outputs.is_true(values.get(name)):
                details = ErrorDetails(reason=Reason.REFUSED_BY_GATE)
                raise RequestError(Code.INVALID_ARG, f"stage {gate.name} has refused this request", details)
        self._gates_to_pass -= 1
        if self._gates_to_pass:
            return
        self.deliveries += self._held
        self._held = []
        for index, output in enumerate(self._outputs):
            for stage in output.calls:
                self._stream_call(index, stage)

    def _stream_call(self, index: int, stage: str) -> None:
        """Sends a streaming client the new pieces of a function's outputs."""
        if self._query.stream and stage in self.route.main_stages and not self._gates_to_pass:
            for payload in self._outputs[index].calls[stage].take_unsent():
                self.deliveries.append(Delivery(index, stage, payload))


def cannot_be_taken_back(payload: Payload | FurtherOutputs) -> bool:
    """Tells whether a streaming client that has got this payload must get the rest of the same answer."""
    return isinstance(payload, TextOutput | AudioOutput | TranscriptDelta)
