"""Takes one request through a pipeline's graph. It has no thread, clock or I/O.

The flow starts each chain once its inputs are there, and decides what the client gets, and when. The router runs the
chains, and retries them. Each of the request's `n` outputs goes through the graph by itself.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from msgspec import structs

from omni_backend.config.nodes import Node, Source, upstream
from omni_backend.config.params import ImageParams
from omni_backend.config.query import ForGraph, Query
from omni_backend.config.roles import DRAWING, TEXT_ROLES, Role
from omni_backend.config.signature import PASSED, Type
from omni_backend.config.values import Value
from omni_backend.errors import Code, ErrorDetails, Reason, RequestError, invalid, unavailable
from omni_backend.messages import AudioOutput, FurtherOutputs, Payload, Progress, Report, TextOutput, Values
from omni_backend.pipeline import stage_outputs
from omni_backend.pipeline.routes import Leg, Routes
from omni_backend.pipeline.stage_inputs import model_query, request_value, without_prompt

_NOTHING_FOR_GRAPH = ForGraph()
_FILE_INPUTS = ("image", "video", "audio")
_REASONING_LEFT_OUT = Report(("separate_reasoning: the reasoning was left out, since a gate checks only the answer",))


class Run(NamedTuple):
    """Asks the router to take one of the request's outputs through consecutive stages."""

    output_index: int
    stages: list[int]
    query: Query
    add_fields: dict[str, Any]  # for a function or a Triton model, the further fields of its `Add`


class Delivery(NamedTuple):
    output_index: int
    stage: str
    payload: Payload | FurtherOutputs


@dataclass
class _Pieces:
    """Holds what a function has given so far."""

    pieces: list[Values] = field(default_factory=list)
    count: int = 0  # of the current attempt
    sent: int = 0  # to the client. A later attempt must repeat these.


@dataclass
class _Output:
    """Holds the state of one of a request's `n` outputs."""

    waiting: list[Leg]
    finished: set[str] = field(default_factory=set)
    values: dict[Source, Value] = field(default_factory=dict)
    payloads: dict[str, list[Payload]] = field(default_factory=dict)  # of the models whose values are kept
    pieces: dict[str, _Pieces] = field(default_factory=dict)
    skipped: set[str] = field(default_factory=set)


class Flow:
    """After each call, the router takes what is new from `runs` and `deliveries`. A call may raise RequestError."""

    def __init__(self, routes: Routes, query: Query) -> None:
        self.route = routes.route(query)
        self.runs: list[Run] = []
        self.deliveries: list[Delivery] = []
        self._graph = routes.graph
        self._main_chains = routes.main_chains
        self._nodes = routes.nodes
        self._query = query
        self._for_graph = query.for_graph or _NOTHING_FOR_GRAPH
        self._outputs = [_Output(list(self.route.legs)) for _ in range(query.params.n)]
        self._kept_stages = {source.stage for source in self.route.kept}
        self._seen_stages = {source.stage for source in self.route.main_outputs}
        self._gates_to_pass = len(self.route.gates) * query.params.n
        self._held: list[Delivery] = []  # what the client gets once every gate has passed

        if not query.admin:
            self._check_request()
        if self._for_graph.warnings:
            self._deliver(Delivery(0, "", Report(self._for_graph.warnings)))
        for index in range(query.params.n):
            self._start_ready_legs(index)
        if not self.route.legs:
            raise invalid("outputs", "this request gets none of them, with its other parameters")
        if not self.runs:
            raise invalid("audio", "is required, since the request asks only for its transcript")

    @property
    def stages(self) -> list[int]:
        """Returns the stages that a new request will go through. One that has no audio to transcribe is left out."""
        return sorted(self.stages_to_come.union(*(run.stages for run in self.runs)))

    @property
    def stages_to_come(self) -> set[int]:
        """Returns the stages of the chains that still wait for their inputs."""
        return {stage for output in self._outputs for leg in output.waiting for stage in leg.stages}

    def on_attempt(self, run: Run) -> None:
        """Notes that a run starts, or starts again."""
        if pieces := self._outputs[run.output_index].pieces.get(self._nodes[run.stages[0]].name):
            pieces.count = 0

    def on_payload(self, run: Run, stage: int, payload: Payload) -> None:
        node = self._nodes[stage]
        index = run.output_index
        if isinstance(payload, Report):
            self._deliver(Delivery(index, node.name, self._as_reported(node, payload)))
        elif isinstance(payload, Progress):
            shown = structs.replace(payload, preview=None) if self._gates_to_pass else payload
            self.deliveries.append(Delivery(index, node.name, shown))
        elif isinstance(payload, Values):
            self._add_piece(index, node, payload)
        else:
            if node.name in self._kept_stages:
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
            values = self._finish_call(index, node)
        elif node.name in self._kept_stages:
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

    def _check_request(self) -> None:
        """Refuses a request that lacks an input, or has a file that no stage takes."""
        query = self._query
        for leg in self.route.legs:
            if not self._is_plain(leg):
                for name, source in leg.first.sources.items():
                    if source.stage is None and request_value(query, source.name) is None:
                        self._check_optional(leg.first, name)
        taken = set(self._graph.request_inputs)
        if "messages" in taken or any(map(self._is_plain, self.route.legs)):
            taken.update(_FILE_INPUTS if query.messages else ("image",))
        for name in _FILE_INPUTS:
            if name not in taken and request_value(query, name) is not None:
                raise invalid(name, "no stage of this pipeline takes it")

    def _check_optional(self, node: Node, name: str) -> None:
        """Raises unless a stage can do without an input that has no value."""
        source = node.sources[name]
        if node.inputs[name].optional:
            return
        if source.stage is None:
            raise invalid(source.name, f"is required by stage {node.name}")
        raise RequestError(Code.INTERNAL, f"stage {node.name} needs {source}, and {source.stage} gave none")

    def _start_ready_legs(self, index: int) -> None:
        output = self._outputs[index]
        for leg in list(output.waiting):  # A leg comes after those that it needs, so one pass is enough.
            if all(source.stage in output.finished for source in leg.first.sources.values() if source.stage):
                output.waiting.remove(leg)
                self._start_leg(index, leg)

    def _start_leg(self, index: int, leg: Leg) -> None:
        node = leg.first
        output = self._outputs[index]
        query = self._base_query(leg)
        add_fields: dict[str, Any] = {}
        if not node.role.is_model:
            query = without_prompt(query)
            own = self._for_graph.stages.get(node.name)
            arguments = own.arguments if own else {}
            add_fields = {"inputs": self._inputs(output, node), "arguments": arguments, "formats": self._formats(node)}
        elif not self._is_plain(leg):
            keeps_history = node.name not in self._graph.checking  # A client's system prompt could steer a gate.
            query = model_query(query, node, self._inputs(output, node), keeps_history)

        if node.role is Role.TRANSCRIBE and not any(message.audio for message in query.messages):
            output.skipped.add(node.name)
            self._publish(output, node, stage_outputs.transcribed_values(query.messages))
        else:
            self.runs.append(Run(index, leg.stages, query, add_fields))

    def _is_plain(self, leg: Leg) -> bool:
        """Tells whether a main chain gets its prompt exactly as the request has it."""
        if (
            leg.first.role is Role.SPEAK and leg.first.inputs
        ):  # It gets only the text, since it would speak any message.
            return False
        return leg.chain in self._main_chains and leg.first.takes_the_request

    def _is_main(self, node: Node) -> bool:
        return self._graph.chain_of(node.name) in self._main_chains

    def _inputs(self, output: _Output, node: Node) -> dict[str, Value]:
        inputs = {}
        for name, source in node.sources.items():
            value = output.values.get(source) if source.stage else request_value(self._query, source.name)
            if value is None:
                self._check_optional(node, name)
            else:
                inputs[name] = value
        return inputs

    def _base_query(self, leg: Leg) -> Query:
        """Returns the request with the parameters that a chain has."""
        query = self._query
        if query.for_graph is None:
            return query
        query = structs.replace(query, for_graph=None)
        node = leg.first
        if not node.role.is_model:
            return structs.replace(query, adapter=None)
        query = structs.replace(query, optional_files=self._optional_files(leg))
        if own := self._for_graph.stages.get(leg.chain.head.name):
            assert own.params is not None
            seed = query.seed if own.params.seed is None else own.params.seed
            query = structs.replace(query, params=own.params, seed=seed, given=own.given, adapter=None, echo=False)
        last = self._nodes[leg.stages[-1]]
        if isinstance(query.params, ImageParams):
            return structs.replace(query, params=self._diffusion_params(last, query.params))
        is_seen = any(each.name in self._seen_stages for each in leg.chain.nodes)
        return query if is_seen else structs.replace(query, stream=False)

    def _diffusion_params(self, last: Node, params: ImageParams) -> ImageParams:
        """Keeps a file that only stages get lossless, and makes no previews that a gate would hold back."""
        if "image" in last.outputs and (last.name, "image") not in self.route.main_outputs:
            params = structs.replace(params, output_format="png")
        if (params.preview_every or params.num_previews) and last.name in upstream(self._graph.nodes, self.route.gates):
            name = "num_previews" if params.num_previews else "preview_every"
            self._deliver(Delivery(0, last.name, Report((f"{name}: a gate has to check the result first",))))
            params = structs.replace(params, preview_every=0, num_previews=0)
        return params

    def _optional_files(self, leg: Leg) -> tuple[str, ...]:
        """Returns the kinds of a language model's files that another stage takes too, or that the client gets."""
        node = leg.first
        checking = self._graph.checking
        if leg.chain.kind in DRAWING or node.role not in TEXT_ROLES or node.name in checking:
            return ()
        taken = {*self.route.main_outputs, *self.route.further_outputs.values()}
        for other in self.route.legs:
            if other is not leg and other.first.name not in checking:
                taken.update(other.first.sources.values())
        return tuple(name for name in _FILE_INPUTS if node.sources.get(name, Source(None, name)) in taken)

    def _formats(self, node: Node) -> dict[str, str]:
        params = self._query.params
        if not isinstance(params, ImageParams):
            return {}
        main_outputs = self.route.main_outputs
        files = [name for name, port in node.outputs.items() if port.type in (Type.IMAGE, Type.VIDEO)]
        return {name: params.output_format for name in files if (node.name, name) in main_outputs}

    # Outputs.

    def _publish(self, output: _Output, node: Node, values: dict[str, Value]) -> None:
        output.finished.add(node.name)
        for name, value in values.items():
            if (node.name, name) in self.route.kept:
                output.values[Source(node.name, name)] = value

    def _deliver(self, delivery: Delivery) -> None:
        (self._held if self._gates_to_pass else self.deliveries).append(delivery)

    def _without_unchecked_parts(self, index: int, node: Node, payload: Payload) -> Payload:
        """Leaves out a model's reasoning if a gate checks its answer, since the gate gets only the text."""
        if not (isinstance(payload, TextOutput) and payload.reasoning and node.name == self._graph.checked_writer):
            return payload
        self._deliver(Delivery(index, node.name, _REASONING_LEFT_OUT))
        return structs.replace(payload, reasoning="")

    def _as_reported(self, node: Node, report: Report) -> Report:
        """Leaves out the facts of a stage outside the main group, and says whose warnings they are."""
        if self._query.admin or self._is_main(node):
            return report
        return Report(tuple(f"{warning} (in stage {node.name})" for warning in report.warnings))

    def _judge(self, gate: Node, values: dict[str, Value]) -> None:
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
            for stage, state in output.pieces.items():
                self._stream_pieces(index, self._graph.nodes[stage], state)

    # The outputs of functions and Triton models.

    def _add_piece(self, index: int, node: Node, piece: Values) -> None:
        state = self._outputs[index].pieces.setdefault(node.name, _Pieces())
        state.count = piece.piece + 1
        if piece.piece < state.sent:
            if self._streamed(node, [piece]) != self._streamed(node, [state.pieces[piece.piece]]):
                raise _gave_another_answer(node)
            state.pieces[piece.piece] = piece
            return
        state.pieces[piece.piece :] = [piece]
        self._stream_pieces(index, node, state)

    def _stream_pieces(self, index: int, node: Node, state: _Pieces) -> None:
        if self._query.stream and node.name in self._seen_stages and not self._gates_to_pass:
            for payload in self._streamed(node, state.pieces[state.sent : state.count]):
                self.deliveries.append(Delivery(index, node.name, payload))
                state.sent = state.count

    def _streamed(self, node: Node, pieces: Iterable[Values]) -> list[Payload]:
        """Returns the text and the audio in these pieces that go to the client."""
        payloads = []
        for piece in pieces:
            for name, value in piece.values.items():
                if node.outputs[name].type in (Type.TEXT, Type.AUDIO):
                    names = self.route.main_outputs.get(Source(node.name, name), ())
                    payloads += [stage_outputs.client_payload(main_output, value) for main_output in names]
        return payloads

    def _finish_call(self, index: int, node: Node) -> dict[str, Value]:
        """Delivers the rest of a function's or a Triton model's main outputs, and returns all its values."""
        state = self._outputs[index].pieces.pop(node.name, _Pieces())
        if state.count < state.sent:
            raise _gave_another_answer(node)
        pieces = state.pieces[: state.count]
        values = stage_outputs.joined_pieces(node, pieces)
        payloads = self._streamed(node, pieces[state.sent :])
        for name, port in node.outputs.items():
            for main_output in self.route.main_outputs.get(Source(node.name, name), ()):
                if port.type is Type.TEXT:
                    payloads.append(stage_outputs.END_OF_TEXT)
                elif name not in values:
                    raise RequestError(Code.INTERNAL, f"{main_output}: stage {node.name} gave no {name}")
                elif port.type is not Type.AUDIO:
                    payloads.append(stage_outputs.client_payload(main_output, values[name]))
        for payload in payloads:
            self._deliver(Delivery(index, node.name, payload))
        return values


def cannot_be_taken_back(payload: Payload | FurtherOutputs) -> bool:
    """Tells whether a streaming client that has got this payload must get the rest of the same answer."""
    return isinstance(payload, TextOutput | AudioOutput)


def _gave_another_answer(node: Node) -> RequestError:
    return unavailable(f"stage {node.name} was restarted, and did not repeat what it had streamed; ask again")
