"""Builds what each chain gets of one request: its parameters, its prompt and its inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from omni_backend.config.nodes import Chain, Node, Source, upstream
from omni_backend.config.params import ImageParams
from omni_backend.config.query import ForGraph, Query
from omni_backend.config.roles import DRAWING, TEXT_ROLES, TEXT_TO_SPEECH_ROLES
from omni_backend.config.signature import Type
from omni_backend.config.values import Value
from omni_backend.errors import Code, RequestError, invalid
from omni_backend.pipeline.routes import Leg, Route, Routes
from omni_backend.pipeline.stage_inputs import model_query, request_value, without_prompt

_NOTHING_FOR_GRAPH = ForGraph()
_FILE_INPUTS = ("image", "video", "audio")


class Run(NamedTuple):
    """Asks the router to take one of the request's outputs through consecutive stages."""

    output_index: int
    stages: list[int]
    query: Query
    add_fields: dict[str, Any]  # for a function or a Triton model, the further fields of its `Add` message


class RunBuilder:
    def __init__(self, routes: Routes, route: Route, query: Query) -> None:
        """Raises RequestError if the request lacks an input, or has a file that no stage takes."""
        self._graph = routes.graph
        self._main_chains = routes.main_chains
        self._route = route
        self._query = query
        self._for_graph = query.for_graph or _NOTHING_FOR_GRAPH
        self.warnings = list(self._for_graph.warnings)
        if not query.admin:
            self._check_inputs()
        # A chain has the same parameters for each of the request's `n` outputs.
        self._base_queries = {leg.first.name: self._base_query(leg) for leg in route.legs}

    def build(self, index: int, leg: Leg, values: Mapping[Source, Value]) -> Run:
        """Builds a chain's run for the request's output `index`, from the `values` that earlier stages gave."""
        node = leg.first
        query = self._base_queries[node.name]
        if not node.role.is_model:
            own = self._for_graph.stages.get(node.name)
            add_fields = {
                "inputs": self._inputs(node, values),
                "arguments": own.arguments if own else {},
                "formats": self._formats(node),
            }
            return Run(index, leg.stages, without_prompt(query), add_fields)
        if not self._takes_the_request(leg):
            keeps_history = node.name not in self._graph.checking_stages  # A client's system prompt could steer a gate.
            query = model_query(query, node, self._inputs(node, values), keeps_history)
        return Run(index, leg.stages, query, {})

    def _takes_the_request(self, leg: Leg) -> bool:
        """Tells whether a main chain gets its prompt exactly as the request has it."""
        # A text-to-speech stage must get only its text, since it would speak every message of a chat.
        speaks_a_text = leg.first.role in TEXT_TO_SPEECH_ROLES and "text" in leg.first.inputs
        return leg.chain in self._main_chains and leg.first.takes_the_request and not speaks_a_text

    def _check_inputs(self) -> None:
        """Refuses a request that lacks a required input, or that has a file which no stage takes."""
        query = self._query
        taken = set(self._graph.request_inputs)
        for leg in self._route.legs:
            if self._takes_the_request(leg):
                taken.add("messages")
                continue
            for name, source in leg.first.sources.items():
                if source.stage is None and request_value(query, source.name) is None:
                    _check_optional(leg.first, name)
        if "messages" in taken:  # A stage that takes the chat also gets the files in it.
            taken.update(_FILE_INPUTS if query.messages else ("image",))
        if any(_edits_the_requests_image(chain) for chain in self._graph.chains):
            taken.add("mask")
        for name in (*_FILE_INPUTS, "mask"):
            if name not in taken and request_value(query, name) is not None:
                raise invalid(name, "no stage of this pipeline takes it")

    def _inputs(self, node: Node, values: Mapping[Source, Value]) -> dict[str, Value]:
        inputs = {}
        for name, source in node.sources.items():
            value = values.get(source) if source.stage else request_value(self._query, source.name)
            if value is None:
                _check_optional(node, name)
            else:
                inputs[name] = value
        return inputs

    def _base_query(self, leg: Leg) -> Query:
        """Returns the request with the parameters that a chain has."""
        query = self._query
        if query.for_graph is None:
            return query
        query = replace(query, for_graph=None)
        if not leg.first.role.is_model:
            return replace(query, adapter=None)
        query = replace(query, optional_files=self._optional_files(leg))
        if own := self._for_graph.stages.get(leg.chain.head.name):
            assert own.params is not None
            seed = query.seed if own.params.seed is None else own.params.seed
            query = replace(query, params=own.params, seed=seed, given=own.given, adapter=None, echo=False)
        if isinstance(query.params, ImageParams):
            return replace(query, params=self._diffusion_params(leg.chain.nodes[-1], query.params))
        reaches_the_client = any(node.name in self._route.main_stages for node in leg.chain.nodes)
        return query if reaches_the_client else replace(query, stream=False)

    def _diffusion_params(self, last: Node, params: ImageParams) -> ImageParams:
        """Asks for PNG if the image is not a main output, and turns previews off if a gate checks the result."""
        if "image" in last.outputs and (last.name, "image") not in self._route.main_outputs:
            params = replace(params, output_format="png")
        has_previews = params.preview_every or params.num_previews
        if has_previews and last.name in upstream(self._graph.nodes, self._route.gates):
            name = "num_previews" if params.num_previews else "preview_every"
            self.warnings.append(f"{name}: a gate has to check the result first")
            params = replace(params, preview_every=0, num_previews=0)
        return params

    def _optional_files(self, leg: Leg) -> tuple[str, ...]:
        """Returns the kinds of file that a language model may leave out with a warning, if it cannot read them.

        These are the files that another stage takes too, or that the client gets as an output.
        """
        node = leg.first
        checking = self._graph.checking_stages
        if leg.chain.kind in DRAWING or node.role not in TEXT_ROLES or node.name in checking:
            return ()
        taken = {*self._route.main_outputs, *self._route.further_outputs.values()}
        for other in self._route.legs:
            if other is not leg and other.first.name not in checking:
                taken.update(other.first.sources.values())
        return tuple(name for name in _FILE_INPUTS if node.sources.get(name, Source(None, name)) in taken)

    def _formats(self, node: Node) -> dict[str, str]:
        """Returns the request's `output_format` for each image or video of a call that is a main output."""
        params = self._query.params
        if not isinstance(params, ImageParams):
            return {}
        files = [name for name, port in node.outputs.items() if port.type in (Type.IMAGE, Type.VIDEO)]
        return {name: params.output_format for name in files if (node.name, name) in self._route.main_outputs}


def _edits_the_requests_image(chain: Chain) -> bool:
    """Tells whether a chain gets the request's mask, which fits only the request's own image."""
    return chain.kind in DRAWING and chain.head.sources.get("image") == Source(None, "image")


def _check_optional(node: Node, name: str) -> None:
    """Raises unless a stage can do without an input that has no value."""
    source = node.sources[name]
    if node.inputs[name].optional:
        return
    if source.stage is None:
        raise invalid(source.name, f"is required by stage {node.name}")
    raise RequestError(Code.INTERNAL, f"stage {node.name} needs {source}, and {source.stage} gave none")
