"""Parses a request for one pipeline: for its main stages, and for the other stages of its graph."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from omni_backend.config import structured
from omni_backend.config.fields import FieldError, checks_of, parse_fields, parse_json, unknown_in
from omni_backend.config.nodes import Chain, Graph, Source
from omni_backend.config.outputs import TEXT_DETAILS
from omni_backend.config.parameter_groups import FOR_ALL, Distributed, Group, ParameterGroups
from omni_backend.config.params import CommonParams, Params, SpeechParams, TextParams
from omni_backend.config.query import (
    ClientMessage,
    ForGraph,
    Inputs,
    LoadAdapter,
    Query,
    RequestForm,
    StageParams,
    checkpoint_defaults_in,
    parameter_values,
    parse_files,
    parse_reference,
    parse_stage_params,
    parse_string,
    parse_values,
)
from omni_backend.config.request_defaults import UNLIMITED
from omni_backend.config.roles import SPEECH_ROLES, TEXT_ROLES, Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.config.signature import Port, Type
from omni_backend.config.values import Files, Json, Tensor, Text, Value
from omni_backend.config.wiring import STANDARD_INPUTS
from omni_backend.errors import invalid, shown

MAX_TENSOR_BYTES = 32 << 20
# These parameters add something to an answer that a later stage would not get, since it gets only the text.
_BEYOND_TEXT = ("tools", "logprobs", "prompt_logprobs")


class RequestParser:
    def __init__(self, pipeline: PipelineConfig, graph: Graph, decoupled: bool) -> None:
        self.groups = ParameterGroups(pipeline, graph)
        self._graph = graph
        self._decoupled = decoupled
        main_chains = self.groups.main.chains
        text_source = graph.main_outputs.get("text_output")
        # This is false if a function or a Triton model gives `text_output`.
        self._model_answers = text_source is None or graph.nodes[text_source.stage or ""].role.is_model
        continues_text = any(chain.head.takes_the_request for chain in main_chains)
        self._form = RequestForm(
            pipeline.params,
            self.groups.main.defaults,
            needs_text=any(_takes_text(chain) for chain in graph.chains),
            always_chat=pipeline.params is TextParams and not continues_text,
            image_from_stage=any(_is_from_a_stage(chain, "image") for chain in main_chains),
            video_without_chat=pipeline.params is not TextParams and "video" in graph.request_inputs,
        )
        self._further_inputs = {
            name: port for name, port in graph.request_inputs.items() if name not in STANDARD_INPUTS
        }

    def parse(self, tensors: Inputs, parameters: str, requested: Collection[str] = ()) -> ClientMessage:
        """Parses a Triton request, from its input tensors, its parameters as JSON, and its requested outputs."""
        try:
            message = self._parse(tensors, parameters, requested)
            if isinstance(message, Query) and message.admin is None:
                return _without_unread_deltas(self._with_reference(message, tensors), requested)
            return message
        except FieldError as error:
            raise invalid(error.field, error.cause) from None

    def _parse(self, tensors: Inputs, parameters: str, requested: Collection[str]) -> ClientMessage:
        values = parameter_values(tensors, parameters)
        outputs = self._named_outputs(values.pop("outputs", None)) or self._requested_outputs(requested)
        addressed = _document("stages", values.pop("stages", None))
        needs_only_main_group = not (self.groups.others or addressed or outputs or self._further_inputs)
        if needs_only_main_group:
            return parse_values(self._form, tensors, values, self._decoupled)

        stream = values.pop("stream", None)
        distributed = self.groups.distribute(values, addressed or {})
        main_values = distributed.values[self.groups.main] | {"stream": stream}
        message = parse_values(self._form, tensors, main_values, self._decoupled, optional=distributed.shared)
        if isinstance(message, LoadAdapter):
            return replace(message, query=self._for_graph(message.query, tensors, distributed, outputs))
        if isinstance(message, Query) and message.admin is None:
            return self._for_graph(message, tensors, distributed, outputs)
        return message

    def _with_reference(self, query: Query, tensors: Inputs) -> Query:
        """Gives the pipeline's voices the request's `ref_audio`, unless a function has an input of that name."""
        if "ref_audio" not in tensors or "ref_audio" in self._further_inputs:
            return query
        if not any(node.role in SPEECH_ROLES for node in self._graph.nodes.values()):
            raise FieldError("ref_audio", "no stage of this pipeline takes it")
        recording = parse_reference(tensors)
        return query.with_speech_params(lambda params: replace(params, ref_audio=recording))

    def _for_graph(self, query: Query, tensors: Inputs, distributed: Distributed, outputs: tuple[str, ...]) -> Query:
        """Adds what the stages outside the main group need."""
        if not self._model_answers:
            _refuse_beyond_text(query.params, "a later stage makes this pipeline's answer")
        if not self._model_answers or (outputs and "text_output" not in outputs):
            query = replace(query, echo=False)
        inputs = self._inputs_outside_query(query, tensors)
        stages = {}
        for group in self.groups.others:
            stage = group.stages[0]
            try:
                stages[stage] = self._stage_params(group, distributed, query)
            except FieldError as error:
                raise FieldError(error.field, f"{error.cause} (in stage {stage})") from None
        if checked := self._graph.checked_answer_stage:
            own = stages.get(self._graph.chain_of(checked).head.name)
            _refuse_beyond_text(own.params if own else query.params, "a gate checks this pipeline's answer")
        warnings = self._without_effect(distributed)
        return replace(query, for_graph=ForGraph(outputs=outputs, inputs=inputs, stages=stages, warnings=warnings))

    def _inputs_outside_query(self, query: Query, tensors: Inputs) -> dict[str, Value]:
        """Parses the further inputs, and the audio and video of a request that has no messages to hold them."""
        inputs = {name: _value(name, port, tensors) for name, port in self._further_inputs.items() if name in tensors}
        for name in ("audio", "video"):
            if name in tensors and not query.messages:
                inputs[name] = Files(Type(name), parse_files(tensors, name))
        return inputs

    def _stage_params(self, group: Group, distributed: Distributed, query: Query) -> StageParams:
        own = distributed.values[group]
        if group.params_class is None:
            given = {name: value for name, value in own.items() if value is not None}
            return StageParams(arguments=parse_fields(group.checks, group.defaults | given))
        common = {name: getattr(query.params, name) for name in FOR_ALL}
        if group.is_checking:  # A client could otherwise try seeds until the check is wrong.
            common["seed"] = group.defaults.get("seed", 0)
        has_image = bool(query.images) or _is_from_a_stage(group.chains[0], "image")
        form = RequestForm(group.params_class, group.defaults, image_from_stage=has_image)
        params = parse_stage_params(form, common | own, query.stream, optional=distributed.shared)
        return StageParams(params=params, given=checkpoint_defaults_in(own, group.defaults))

    def _without_effect(self, distributed: Distributed) -> tuple[str, ...]:
        """Returns a warning for each parameter that only a model would take, if the main outputs need no model."""
        main = self.groups.main
        if main.chains:
            return ()
        values = distributed.values[main]
        always_taken = {*checks_of(CommonParams), "output_format", "separate_reasoning"}
        if values.get("fit_max_tokens"):  # The client has set no limit of its own.
            always_taken.update(UNLIMITED)
        return tuple(f"{name}: no stage takes it" for name in values if name not in always_taken)

    def _named_outputs(self, value: object) -> tuple[str, ...]:
        """Checks the parameter `outputs`."""
        if value is None:
            return ()
        if isinstance(value, str) and not value.startswith("["):
            names = value.split(",")
        else:
            names = _document("outputs", value)
        if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
            raise FieldError("outputs", f"must be a list of outputs' names, not {shown(value)}")
        for name in names:
            if name not in self._graph.outputs:
                raise unknown_in("outputs", name, self._graph.outputs)
        return tuple(dict.fromkeys(names))

    def _requested_outputs(self, requested: Collection[str]) -> tuple[str, ...]:
        """Returns the pipeline's outputs that a Triton request asks for, or none if it asks for all."""
        if not self._graph.further_outputs:
            return ()
        names = {"text_output" if name in TEXT_DETAILS else name for name in requested}
        outputs = tuple(name for name in self._graph.outputs if name in names)
        return () if len(outputs) == len(self._graph.outputs) else outputs


def _without_unread_deltas(query: Query, requested: Collection[str]) -> Query:
    """Turns streaming off for a transcript whose deltas would reach the client as empty responses.

    That is so if the request's outputs leave out `transcript_delta`, or if the model was exported without it.
    """
    transcribes = isinstance(query.params, SpeechParams) and query.params.transcribe
    if transcribes and requested and "transcript_delta" not in requested:
        return replace(query, stream=False)
    return query


def _refuse_beyond_text(params: Params | None, cause: str) -> None:
    for name in _BEYOND_TEXT:
        if getattr(params, name, None) not in (None, ""):
            raise FieldError(name, f"{cause}, and it gets only the text")


def _takes_text(chain: Chain) -> bool:
    """Tells whether a chain needs the request to have a text."""
    head = chain.head
    needed = {source for name, source in head.sources.items() if not head.inputs[name].optional}
    if Source(None, "text") in needed:
        return True
    # These stages take `messages` only as the chat's history, which may be empty.
    transcribes_a_stages_audio = head.role is Role.TRANSCRIBE and _is_from_a_stage(chain, "audio")
    if head.role in TEXT_ROLES or transcribes_a_stages_audio:
        return False
    return Source(None, "messages") in needed


def _is_from_a_stage(chain: Chain, name: str) -> bool:
    source = chain.head.sources.get(name)
    return source is not None and source.stage is not None


def _document(field: str, value: object) -> Any:
    """Returns a parameter's value. Triton's own parameters have no lists or mappings, so it may be their JSON."""
    try:
        return structured.document(value)
    except ValueError as error:
        raise FieldError(field, str(error)) from None


def _value(name: str, port: Port, tensors: Mapping[str, Any]) -> Value:
    """Parses one of the request's further input tensors."""
    if port.type is Type.TEXT:
        return Text(parse_string(tensors, name))
    if port.type is Type.JSON:
        source = parse_string(tensors, name)
        parse_json(name, source)
        return Json(source)
    if port.type is not Type.TENSOR:
        return Files(port.type, parse_files(tensors, name))
    array = np.asarray(tensors[name])
    size = sum(map(len, array.flat)) if array.dtype == object else array.nbytes
    if size > MAX_TENSOR_BYTES:
        raise FieldError(name, f"has {size} bytes, and the limit is {MAX_TENSOR_BYTES}")
    return Tensor.of(array)
